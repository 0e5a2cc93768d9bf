"""`intentions`: does the drone do as it is told, in words that it has never read?"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch

from miralib.config import Amount, Count, config
from miralib.errors import MiraError
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.others.common import (
    CPU,
    distance,
    distance_score,
    one_view,
    schedule,
)
from miralib.experiments.scores import SAMPLE, Score, higher
from miralib.extras import encode
from miralib.files import file_hash
from miralib.intentions import Pilot, critics
from miralib.intentions.drone import FAMILIES, FRAMES
from miralib.intentions.judge import Trial, trials
from miralib.intentions.pilot import GUIDANCE, PilotConfig
from miralib.intentions.training import SelfPlay, Supervised
from miralib.intentions.words import intend
from miralib.metrics.networks import features
from miralib.training import load_recipe

TARGET = 0.8
NETWORKS = {"frames": "resnet50", "clips": "resnet50-motion"}
SEES = {"frames": "frames", "clips": "motion"}


@lru_cache(maxsize=1)
def _trials(clips: range, flights: int) -> list[list[Trial]]:
    return [trials(seed, [*FAMILIES] * flights) for seed in clips]


@config
class Alignment:
    flights: Count = 2  # of each family, over each match
    guidance: Amount = GUIDANCE  # the scale of classifier-free guidance
    taught: bool = False  # use the wordings of training
    critic: str | None = None  # test this critic on real flights, and draw nothing

    scores: ClassVar[Mapping[str, Score]] = {
        "aligned": higher("Flights that do as they were told", "share"),
        **{x: higher(f"Flights that do as they were told: {x}", "share") for x in FAMILIES},
        **{
            name: distance_score(f"Distance from the true flights' {SEES[name]}", network)
            for name, network in NETWORKS.items()
        },
        **{
            f"{name}_{x}": distance_score(f"Distance from the true {SEES[name]}: {x}", network)
            for name, network in NETWORKS.items()
            for x in FAMILIES
        },
        **{
            f"critic_{name}": higher(f"Pairs that the critic of {name} ranks rightly", "share")
            for name in critics.CRITERIA
        },
    }

    def identity(self) -> Any:
        return 1, self.critic == "motion" and file_hash(critics.PATH)

    def __call__(self, subject: Any, clips: range, seed: int) -> dict[str, np.ndarray]:
        every = _trials(clips, self.flights)
        device = CPU if isinstance(subject, str) else subject.codec.latent_std.device
        if self.critic:
            return _tested(critics.critic(self.critic, device), every, seed)
        true = drawn = np.array([[trial.video for trial in each] for each in every])
        if isinstance(subject, Pilot):
            drawn = np.stack([self._fly(subject, x, (seed << 32) + n) for n, x in enumerate(every)])
        elif subject == "frozen":
            drawn = true[:, :, [0] * FRAMES]
        elif subject != "real":
            raise MiraError("This arm's model reads no words. Give it `further` training.")
        flat = zip(sum(every, []), drawn.reshape(-1, *drawn.shape[2:]), strict=True)
        aligned = np.reshape([trial.aligned(video) for trial, video in flat], drawn.shape[:2])
        found = {"aligned": aligned.mean(1), SAMPLE: np.concatenate(drawn[0])}
        parts = {"": slice(None)} | {f"_{x}": slice(n, None, 3) for n, x in enumerate(FAMILIES)}
        for name, network in NETWORKS.items():
            a, b = (
                features(network, videos[:, :, 1:], FRAMES // 2, device) for videos in (drawn, true)
            )
            a, b = (x.reshape(*drawn.shape[:2], -1, x.shape[-1]) for x in (a, b))
            found |= {name + end: distance(a[:, some], b[:, some]) for end, some in parts.items()}
        return found | {x: aligned[:, parts[f"_{x}"]].mean(1) for x in FAMILIES}

    def _fly(self, pilot: Pilot, flights: list[Trial], seed: int) -> np.ndarray:
        rng, stride = np.random.default_rng(seed), pilot.codec.cfg.time_stride
        asked = [intend(x.intention.motion, rng) if self.taught else x.intention for x in flights]
        still = encode(pilot.codec, np.stack([x.video[[0] * stride] for x in flights]))
        texts = [intention.text for intention in asked]
        return pilot.show(pilot.draw(still, texts, FRAMES // stride, seed, self.guidance))


def _tested(critic: critics.Critic, every: list[list[Trial]], seed: int) -> dict[str, np.ndarray]:
    """On one flight of each match: against the opposite intention, and against damaged copies."""
    rng, rows = np.random.default_rng(seed), []
    for number, flights in enumerate(every):
        asked, video, _ = flights[number % len(flights)]
        worse = [(video, intend(-asked.motion, rng, unseen=True))]
        worse += [
            (critics.damaged(torch.from_numpy(video), x, rng).numpy(), asked)
            for x in critics.DAMAGES
        ]
        pairs = zip(critics.CRITERIA, worse, strict=True)
        rows.append(
            [np.sign(critic(video, asked, name) - critic(*bad, name)) for name, bad in pairs]
        )
    right = (np.transpose(rows) + 1) / 2
    found = {f"critic_{name}": row for name, row in zip(critics.CRITERIA, right, strict=True)}
    return found | {SAMPLE: every[0][0].video[:1] * 0}


def stages(scale: str) -> tuple[Supervised, SelfPlay]:
    matches = {"smoke": 1, "cpu": 384, "gpu": 2048}[scale]
    stack = one_view(scale).stack
    # Many single steps teach a steady motion sooner than a few whole clips do.
    stack = replace(stack, window=1, time_every=stack.layers)
    first = Supervised(
        net=PilotConfig(world=one_view(scale, stack=stack, previous=3)),
        fit=schedule(scale, 4000, 64, 0.004, muon=True),
        matches=matches,
    )
    brief: dict[str, Any] = {"intentions": 1, "seeds": 1} if scale == "smoke" else {}
    return first, SelfPlay(
        fit=schedule(scale, 100, 64, 0.0005, muon=True), matches=matches, **brief
    )


def intentions(scale: str) -> Experiment:
    first, second = stages(scale)
    more = replace(first, fit=replace(second.fit, steps=second.steps, seed=1))
    arms = {
        "phase 1": Arm(further=(first,)),
        "longer": Arm(further=(first, more)),
        "self-play": Arm(further=(first, second)),
        "self-play, taught words": Arm(further=(first, second), prompt={"taught": True}),
        "self-play, no words": Arm(further=(first, second), prompt={"guidance": 0}),
        "SmolVLM": Arm(prompt={"critic": "smolvlm"}),
        "motion critic": Arm(prompt={"critic": "motion"}),
    }

    def over_chance(says: str, arm: str, aside: bool) -> Claim:
        return Claim(says, {(arm, "critic_alignment"): 1}, above=0.5, aside=aside)

    told = {("self-play", "aligned"): 1, ("self-play, no words", "aligned"): -1}
    claims: tuple[Claim, ...] = (
        Claim("The drone follows its intention.", told),
        Claim(
            "Self-play aligns it better.", {("self-play", "aligned"): 1, ("longer", "aligned"): -1}
        ),
        Claim(
            "And makes it look more real.", {("longer", "frames"): 1, ("self-play", "frames"): -1}
        ),
        Claim("Our target: 80%.", {("self-play", "aligned"): 1}, above=TARGET, aside=True),
        over_chance("SmolVLM can tell a motion from its opposite.", "SmolVLM", True),
        over_chance("So can the motion critic.", "motion critic", True),
    )
    if scale == "smoke":  # it takes seconds for each answer
        del arms["SmolVLM"]
        claims = tuple(
            claim for claim in claims if ("SmolVLM", "critic_alignment") not in claim.terms
        )
    return Experiment(
        name="intentions",
        paper="Table 1 (AirScape)",
        scale=scale,
        baseline=load_recipe(scale),
        arms=arms,
        measure=Alignment(flights=1) if scale == "smoke" else Alignment(),
        clips={"smoke": 3, "cpu": 32, "gpu": 128}[scale],
        claims=claims,
        notes=(
            "Self-play uses the motion critic. 'longer' has as many more updates, on real flights. "
            "The simulator judges alignment, where the paper asks people; chance is one in 13.",
        ),
    )
