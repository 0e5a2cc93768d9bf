"""Train a guide, in four stages. The first two do not depend on the codec or the dataset."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from miralib.config import Matches, Seconds, Whole, config
from miralib.guide import Guide, GuideConfig
from miralib.guide.played import Played, played
from miralib.guide.sketch import SketchConfig
from miralib.guide.training.motion import MotionStage, train_motion
from miralib.guide.training.reader import ReaderStage, train_reader, train_tracker
from miralib.training.identity import weights_identity
from miralib.training.loop import UNWATCHED, History, Monitor
from miralib.training.optimiser import FitConfig
from miralib.training.stages import Stage

GUIDE_STAGES = ("dynamics", "driver", "reader", "tracker")


@config
class GuideRecipe:
    networks: GuideConfig  # their sizes
    matches: Matches  # that the dynamics and the driver learn from
    seconds: Seconds  # the length of each
    dynamics: MotionStage  # the first stage, on those matches' states
    driver: MotionStage  # the second, on their keys
    reader: ReaderStage  # the third, on the dataset's latents
    tracker: ReaderStage  # the last, which needs the other three
    seed: Whole = 1  # of those matches, as in `generate`
    sketch: SketchConfig = SketchConfig()  # the world model gains it at its first guided stage


def fit_part(
    guide: Guide,
    name: str,
    plan: MotionStage | ReaderStage,
    moves: Callable[[], Played],
    latents: Callable[[int | None], list[Path]],
    checkpoint: Path | None = None,
    settings: dict[str, Any] | None = None,
    monitor: Monitor = UNWATCHED,
) -> History:
    """Train one of the four networks. Only the data that it needs is asked for."""
    if isinstance(plan, MotionStage):
        return train_motion(
            getattr(guide, name), moves(), guide.rows, plan, checkpoint, settings, monitor=monitor
        )
    files = latents(plan.matches)
    if name == "reader":
        return train_reader(
            guide.reader, guide.camera, files, plan, checkpoint, settings, monitor=monitor
        )
    return train_tracker(guide, files, plan, checkpoint, settings, monitor=monitor)


def train_guide(
    guide: Guide,
    recipe: GuideRecipe,
    out: Path,
    latents: Callable[[int | None], list[Path]],
    source: dict[str, Any],
    started: bool,
    names: tuple[str, ...] = GUIDE_STAGES,
    monitor: Monitor = UNWATCHED,
) -> dict[str, History]:
    """Train `guide` in place, in the run `out`. `source` names the codec and data of `latents`."""
    matches = {"matches": recipe.matches, "seconds": recipe.seconds, "seed": recipe.seed}
    moves = cache(partial(played, recipe.matches, recipe.seconds, recipe.seed))

    def run(name: str) -> History:
        net, plan = getattr(guide, name), getattr(recipe, name)
        settings = asdict(plan) | (matches if isinstance(plan, MotionStage) else source)
        if name == "tracker":
            settings |= {
                other: weights_identity(getattr(guide, other)) for other in GUIDE_STAGES[:3]
            }
        settings["network"] = asdict(getattr(guide.cfg, name))
        settings["start"] = weights_identity(net) if started else None
        stage = Stage(out, name, plan.fit, settings)

        def steps(cfg: FitConfig) -> History:
            rest = replace(plan, fit=cfg)
            return fit_part(
                guide, name, rest, moves, latents, stage.checkpoint, settings, monitor=monitor
            )

        return stage.run(net, steps)

    return {name: run(name) for name in names}
