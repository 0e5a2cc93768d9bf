"""A recipe is all that decides a trained model. Each scale has one, in `miralib/recipes`."""

from dataclasses import asdict
from pathlib import Path

from miralib.codec import CodecConfig
from miralib.config import Count, Positive, Whole, changed, config, parse
from miralib.data import Dataset
from miralib.errors import MiraError
from miralib.files import PACKAGE
from miralib.formats import RECIPE
from miralib.store import read_json
from miralib.stream import Sampling
from miralib.training.codec import CodecStage
from miralib.training.guide import GUIDE_STAGES, GuideRecipe
from miralib.training.world import WorldStage
from miralib.world import WorldConfig

NAMES = ("smoke", "cpu", "gpu", "paper", "shipped")


@config
class DataConfig:
    """The matches that are generated when no dataset is given."""

    matches: Count
    seconds: Positive
    seed: Whole = 0
    render: bool = False  # render them straight into training, and write no video
    noise: bool = True  # the paper's action noise, on top of the bots' keys


@config
class Recipe:
    data: DataConfig | None
    codec: CodecConfig
    codec_stage: CodecStage
    world: WorldConfig
    stages: tuple[WorldStage, ...]  # each begins with the weights that the one before it left
    sampling: Sampling
    guide: GuideRecipe | None = None
    decoder_stage: CodecStage | None = None  # follows the codec's, and changes no latent

    def __post_init__(self) -> None:
        names, views = [s.name for s in self.stages], [s.players for s in self.stages]
        taken = ("codec", *list(self.codec_stages)[1:], *(GUIDE_STAGES if self.guide else ()))
        if len({*names, *taken}) != len(names) + len(taken):
            raise ValueError(f"each stage needs a name of its own, other than {', '.join(taken)}")
        if self.world.other_keys and any(stage.critic for stage in self.stages):
            raise ValueError("a critic cannot judge a model with other_keys")
        if self.world.sketch:
            raise ValueError("a recipe's sketch belongs in guide.sketch")
        if self.guide and not (views[-1:] == [4] and self.stages[-1].objective.guided):
            raise ValueError("with a guide, the last stage needs four views and objective.guided")
        if any(stage.objective.guided and not stage.skip_replays for stage in self.stages):
            raise ValueError("a guided stage needs skip_replays: a replay does not show the state")
        if (
            views[-1:] != [self.world.players]
            or views != sorted(views)
            or {*views} - {1, views[-1]}
        ):
            raise ValueError("stages of one view come first, and the rest have world.players views")

    @property
    def codec_stages(self) -> dict[str, CodecStage]:
        if self.codec.features == "pixels":
            return {}
        last = {"decoder": self.decoder_stage} if self.decoder_stage else {}
        return {"codec": self.codec_stage} | last


def load_recipe(
    scale: str = "cpu", changes: str | Path | None = None, data: Dataset | None = None
) -> Recipe:
    """The recipe of a scale, or "shipped", with the settings in the JSON file `changes` on top.

    Before those, it takes on the players, keys, rate and shape of any `data` that was imported.
    """
    if scale not in NAMES:
        raise MiraError(f"Unknown scale {scale!r}. Choose one of: {', '.join(NAMES)}.")
    path = PACKAGE / "recipes" / f"{scale}.json"
    recipe = parse(Recipe, read_json(path, format=RECIPE), path)
    if data is not None and data.imported:
        recipe = _fitted(recipe, data)
    if changes is None:
        return recipe
    settings = read_json(Path(changes).expanduser(), versioned=False, format=RECIPE)
    return changed(recipe, settings, changes)


def _fitted(recipe: Recipe, data: Dataset) -> Recipe:
    """Views keep the recipe's height. A guide knows only the arena, and so is left out."""
    first, codec = data.matches[0], recipe.codec
    height, width = data.clip(0, 0, 1, players=[0]).frames.shape[2:4]
    rows = codec.grid[0]
    columns = max(1, round(rows * width / height))
    shapes = {x: getattr(codec, x)[0] for x in ("size", "extractor_size")}
    sizes = {name: (side, side // rows * columns) for name, side in shapes.items()}
    stages = [asdict(stage) for stage in recipe.stages]
    for stage in stages:
        if stage["players"] > 1:  # as many views in a batch as before
            views = stage["players"] * stage["fit"]["batch"]
            stage["players"] = first.n_players
            stage["fit"]["batch"] = max(1, round(views / first.n_players))
        stage["objective"]["guided"] = 0
    world = {"players": first.n_players, "key_names": data.key_names}
    changes = {"codec": sizes | {"fps": round(first.fps)}, "world": world, "stages": stages}
    return changed(recipe, changes | {"guide": None}, data.path)
