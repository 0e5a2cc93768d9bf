"""`generalisation`: every model on every kind of play, and what fine-tuning makes it forget."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from miralib.arena import VIEW_SIZE
from miralib.config import Count, config
from miralib.data import Clip, record
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.common import each_clip
from miralib.experiments.paper.others.common import schedule
from miralib.experiments.scores import SAMPLE, Score, Subject, higher
from miralib.experiments.videos import draw
from miralib.generalisation import Cycle, Reverse, Walk, partners, to_actions, to_keys
from miralib.generalisation.tuning import FineTune
from miralib.metrics.clips import CONTEXT, next_play, unseen_clip
from miralib.metrics.pixels import psnr
from miralib.training import load_recipe
from miralib.world.objective import ObjectiveConfig

SETS = {"bots": "bot play", "walker": "the walker", "repeats": "cycles and reverses"}
STEPS = 1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 40  # at which the curves are kept
SETTLED = 50  # frames, after which the cars are in their stride
SAME = 0.5  # dB: a smaller loss counts as none


class HeldOut(NamedTuple):
    clips: list[Clip]
    partners: np.ndarray  # [M, 4, n]: the earlier drawn frame that each must repeat, or -1


@lru_cache(maxsize=len(SETS))
def held_out(kind: str, clips: range, frames: int) -> HeldOut:
    """CONTEXT frames and then `frames` more, of one of `SETS`."""
    played, earlier = [], np.full((len(clips), 4, frames), -1)
    for number, seed in enumerate(clips):
        if kind == "bots":
            played.append(unseen_clip(seed, CONTEXT + frames, VIEW_SIZE))
            continue
        match = (Walk if kind == "walker" else (Cycle, Reverse)[seed % 2])(seed)
        for _ in range(SETTLED):
            match.step()
        if kind == "walker":
            played.append(next_play(match, CONTEXT + frames, VIEW_SIZE, 4))
            continue
        twin, poses = match.branch(), []
        played.append(record(match, CONTEXT + frames))
        for _ in range(CONTEXT + frames):
            poses.append(twin.bodies()[1:])
            twin.step()
        earlier[number] = [partners(own[CONTEXT:]) for own in np.stack(poses, 1)]
    return HeldOut(played, earlier)


@config
class Transfer:
    steps: Count = STEPS[-1]  # latents that are drawn
    coarse: bool = False  # the keys go through the walker's format and back

    scores: ClassVar[Mapping[str, Score]] = {
        **{kind: higher(f"Mean PSNR on {about}", "dB") for kind, about in SETS.items()},
        "itself": higher("PSNR between drawn frames that must be the same", "dB"),
        **{
            f"{kind}_{n}": higher(f"PSNR on {about}, at step {n}", "dB")
            for kind, about in SETS.items()
            for n in STEPS
        },
    }

    def identity(self) -> Any:
        return 1

    def __call__(self, subject: Subject, clips: range, seed: int) -> dict[str, np.ndarray]:
        found, samples = {}, []
        for kind in ["bots"] if self.coarse else SETS:
            played, earlier = held_out(kind, clips, 2 * self.steps)
            frames, keys = (np.stack([getattr(c, x) for c in played]) for x in ("frames", "keys"))
            true = drawn = frames[:, :, CONTEXT:]
            if self.coarse:
                keys[:, :, 1:-1] = to_keys(to_actions(keys[:, :, 1:-1]))
            if not isinstance(subject, str):
                drawn = draw(subject, played, keys, seed)
            elif subject == "frozen":
                drawn = frames[:, :, [CONTEXT - 1] * true.shape[2]]
            each = np.stack([psnr(*pair).mean(0) for pair in zip(drawn, true, strict=True)])
            found[kind] = each.mean(1)
            found |= {f"{kind}_{n}": each[:, 2 * n - 1] for n in STEPS if n <= self.steps}
            samples.append(drawn[0, 0])
            if kind == "repeats":
                before = np.take_along_axis(drawn, earlier[..., None, None, None], 2)
                found["itself"] = each_clip(np.where(earlier >= 0, psnr(drawn, before), np.nan))
        return found | {SAMPLE: np.concatenate(samples)}


def generalisation(scale: str) -> Experiment:
    def tuned(*kinds: Any) -> Arm:
        stage = FineTune(
            on=kinds,
            fit=schedule(scale, 400, 2, 0.0005),
            matches={"smoke": 1, "cpu": 12, "gpu": 64}[scale],
            seconds=1 if scale == "smoke" else 20,
            objective=ObjectiveConfig(
                absent_steps=0.03, noise_shift=2.5, previous_noise=0.4, loss_on="clean"
            ),
        )
        return Arm(further=(stage,))

    def lead(says: str, arm: str, other: str, score: str, **more: Any) -> Claim:
        budget: Any = "varied" if "base" in (arm, other) else "steps"
        return Claim(says, {(arm, score): 1, (other, score): -1}, budget=budget, **more)

    claims = (
        Claim(
            "A model does worse on the simpler walker.",
            {("base", "bots"): 1, ("base", "walker"): -1},
        ),
        lead("Tuning on the walker helps there.", "walker", "base", "walker"),
        lead("But it forgets the bots' play.", "base", "walker", "bots"),
        lead("And does worse on cycles and reverses.", "base", "walker", "repeats"),
        lead("Tuning on both forgets less.", "both", "walker", "bots"),
        lead("And gains as much on the walker.", "both", "walker", "walker", above=-SAME),
        lead(
            "Forgetting, beside as much tuning on the bots.", "bots", "walker", "bots", aside=True
        ),
        lead("The coarse format alone costs some.", "base", "base, coarse", "bots", aside=True),
    )
    arms = {"base": Arm(), "base, coarse": Arm(prompt={"coarse": True})}
    arms |= {"walker": tuned("walker"), "both": tuned("bots", "walker"), "bots": tuned("bots")}
    return Experiment(
        name="generalisation",
        paper="Table 1 (Savva)",
        scale=scale,
        baseline=load_recipe(scale),
        arms=arms,
        measure=Transfer(steps=2) if scale == "smoke" else Transfer(),
        clips={"smoke": 2, "cpu": 12, "gpu": 128}[scale],
        claims=claims,
        notes=(
            "An arm is named for what it was tuned on. The paper recommends 'both' and does not "
            "test it. Tuning has no critic and so blurs, which raises PSNR. 'bots' is the control "
            "for that.",
        ),
    )
