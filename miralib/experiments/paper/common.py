"""What the experiments on the shipped model share."""

from dataclasses import replace

import numpy as np

from miralib.experiments.definition import Arm, Claim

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
