"""Train a guide, one network at a time. The first two depend on neither codec nor dataset."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, partial

import torch
from torch import nn

from miralib.codec import Codec
from miralib.config import Matches, Seconds, Whole, config
from miralib.guide import Guide, GuideConfig
from miralib.guide.played import played
from miralib.guide.sketch import SketchConfig
from miralib.guide.training.drawing import DrawingStage, train_drawing
from miralib.guide.training.lens import LensStage, train_lens
from miralib.guide.training.motion import MotionStage, train_motion
from miralib.guide.training.pool import hold
from miralib.guide.training.reader import ReaderStage, train_reading
from miralib.guide.training.tracker import train_tracker
from miralib.training.identity import data_identity, weights_identity
from miralib.training.loop import History
from miralib.training.optimiser import FitConfig
from miralib.training.run import Run
from miralib.training.stages import Stage

DRAWING_STAGES = ("drawing", "lettering")  # they need the codec's decoder
GUIDE_STAGES = ("dynamics", "driver", "reader", "lens", "tracker", "referee", *DRAWING_STAGES)
# The earlier stages that each one needs, of those that a recipe has.
NEEDS = {"tracker": ("dynamics", "driver", "reader", "lens"), "lettering": ("drawing",)}


@config
class GuideRecipe:
    networks: GuideConfig  # their sizes
    matches: Matches  # that the dynamics and the driver learn from
    seconds: Seconds  # the length of each
    dynamics: MotionStage  # the first stage, on those matches' states
    driver: MotionStage  # the second, on their keys
    reader: ReaderStage  # the third, on the dataset's latents
    tracker: ReaderStage  # which needs those three, and any lens
    seed: Whole = 1  # of those matches, as in `generate`
    sketch: SketchConfig = SketchConfig()  # the world model gains it at its first guided stage
    lens: LensStage | None = None  # for the network of that name, if there is one
    referee: ReaderStage | None = None  # for the network of that name, if there is one
    drawing: DrawingStage | None = None  # for the marks, and the codec's decoder with them
    lettering: DrawingStage | None = None  # for the marks' letters alone, on random scoreboards
    # Keep the encoder of the package's model, and let `drawing` train a new decoder for it. There
    # is then no stage for the codec, and the other papers' networks can read the latents.
    shipped_encoder: bool = False

    def __post_init__(self) -> None:
        if not bool(self.referee) == bool(self.networks.referee) == self.sketch.scoreboard:
            raise ValueError("referee, networks.referee and sketch.scoreboard go together")
        if bool(self.lens) != bool(self.networks.lens):
            raise ValueError("lens and networks.lens go together")
        if bool(self.drawing) != bool(self.networks.marks):
            raise ValueError("drawing and networks.marks go together")
        if bool(self.lettering) != bool(self.networks.marks and self.networks.marks.lettering):
            raise ValueError("lettering and networks.marks.lettering go together")
        if self.shipped_encoder and not self.drawing:
            raise ValueError("shipped_encoder needs drawing, which trains its decoder")

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(name for name in GUIDE_STAGES if getattr(self, name))


def train_guide(
    guide: Guide, codec: Codec, recipe: GuideRecipe, run: Run, names: Sequence[str], started: bool
) -> dict[str, History]:
    """Train the parts of `guide` with those `names` in place. `started`: its weights are not new.

    "drawing" trains the decoder of `codec` too. It comes late, so that the earlier stages and
    their cached latents know the codec as it was.
    """
    matches = {"matches": recipe.matches, "seconds": recipe.seconds, "seed": recipe.seed}
    source = {"codec": weights_identity(codec), "data": data_identity(run.data)}
    moves = cache(partial(played, recipe.matches, recipe.seconds, recipe.seed))

    def train(name: str) -> History:
        part, plan = "marks" if name in DRAWING_STAGES else name, getattr(recipe, name)
        net = getattr(guide, part)
        settings = asdict(plan) | (matches if isinstance(plan, MotionStage) else source)
        needed = {n: getattr(guide, n) for n in NEEDS[name]} if name == "tracker" else {}
        settings |= {other: weights_identity(x) for other, x in needed.items() if x}
        if name == "reader":
            settings["cell"] = asdict(guide.cfg.cell)
        if name == "dynamics" and guide.cfg.contacts:
            settings["contacts"] = asdict(guide.cfg.contacts)
        settings["network"] = asdict(getattr(guide.cfg, part))
        settings["start"] = weights_identity(net) if started or name == "lettering" else None
        stage = Stage(run.out, name, plan.fit, settings)

        def steps(cfg: FitConfig) -> History:
            rest, files = replace(plan, fit=cfg), (stage.checkpoint, settings)
            if name not in (*DRAWING_STAGES, "lens"):
                run.prepare(net, needed.get("dynamics"), needed.get("driver"))
            if isinstance(rest, MotionStage):
                dtype = run.dtype if name == "dynamics" else torch.float32
                return train_motion(net, moves(), guide.rows, rest, *files, run.monitor, dtype)
            cached = run.latents(codec, plan.matches)
            if name == "lens":
                pool = hold(codec, run.data, cached, name)
                return train_lens(net, pool, rest, *files, run.monitor)
            if name == "tracker":
                return train_tracker(guide, codec, run.data, cached, rest, *files, run.monitor)
            if name not in DRAWING_STAGES:
                return train_reading(guide, name, cached, rest, *files, run.monitor)
            if name == "drawing":
                run.prepare(net, *codec.stack.blocks)
            draw = partial(train_drawing, lettering=name == "lettering")
            return draw(codec, net, run.data, cached, rest, *files, run.dtype, run.monitor)

        both = nn.ModuleDict({"codec": codec, "marks": net})
        return stage.run(both if name in DRAWING_STAGES else net, steps)

    return {name: train(name) for name in names if _has(guide, name)}


def _has(guide: Guide, stage: str) -> bool:
    """A guide that a run starts from keeps its own parts, which may be fewer than the recipe's."""
    if stage == "lettering":
        return bool(guide.cfg.marks and guide.cfg.marks.lettering)
    return getattr(guide, "marks" if stage == "drawing" else stage) is not None
