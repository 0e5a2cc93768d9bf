"""What several measures and experiments share."""

from dataclasses import replace

import numpy as np

from miralib.data import Clip
from miralib.experiments.definition import Arm, Claim
from miralib.metrics import state_probe
from miralib.model import Model

PLAIN_AND_GUIDED = {"plain": Arm(), "guided": Arm(guide=True)}
NOTE = (
    "The paper's claims are judged on the plain transformer. The guided model is shown beside it."
)


def with_guided(*claims: Claim) -> tuple[Claim, ...]:
    """Each claim on the arm "plain", followed by the same on "guided", which has no say."""
    both = []
    for claim in claims:
        terms = {("guided" if a == "plain" else a, s): w for (a, s), w in claim.terms.items()}
        both += [claim, replace(claim, says="The same, with the guide.", terms=terms, aside=True)]
    return tuple(both)


def each_clip(trials: np.ndarray) -> np.ndarray:
    """[B, ...] to [B]: the mean of each clip's trials that are not NaN, or NaN with none."""
    flat = np.ma.masked_invalid(np.reshape(trials, (len(trials), -1)).astype(float))
    return flat.mean(1).filled(np.nan)


def ball_errors(model: Model, played: list[Clip], matches: int) -> np.ndarray:
    """On the real clips, so that they tell what the features hold and not how a rollout strays."""
    probe, stride = state_probe.state_probes(model, matches).true, model.codec.cfg.time_stride
    views, found = slice(model.players), []
    for clip in played:
        own = Clip(clip.frames[views], clip.keys[: model.key_streams], None, None, clip.fps)
        read = probe.read(state_probe.real_features(model, own))
        states = state_probe.true_states(clip)[stride - 1 :: stride]
        found.append(state_probe.errors(read, states)["ball_position"][1:].mean())
    return np.array(found)
