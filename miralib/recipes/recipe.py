"""A recipe is all that decides a trained model. Each scale has one, in a JSON file here."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from miralib.codec import CodecConfig
from miralib.config import Share, changed, config, parse
from miralib.data import Dataset
from miralib.errors import MiraError
from miralib.files import PACKAGE
from miralib.formats import RECIPE
from miralib.game import ARENA, TABLE, check_game
from miralib.guide.training.stages import GuideRecipe
from miralib.recipes.matches import DataConfig
from miralib.recipes.sizes import check_limits
from miralib.store import read_json, read_settings
from miralib.stream import Sampling
from miralib.training.codec import CodecStage
from miralib.training.world import WorldStage
from miralib.world import WorldConfig

NAMES = ("smoke", "cpu", "gpu", "paper", "shipped")
# Those for which each game has a recipe.
SCALES: dict[str, tuple[str, ...]] = {ARENA: NAMES, TABLE: ("smoke", "cpu", "shipped")}


@config
class Recipe:
    data: DataConfig | None  # None needs a dataset to be given
    codec: CodecConfig  # its shapes
    codec_stage: CodecStage  # and its training
    world: WorldConfig  # the world model's shapes, with all its views
    stages: tuple[WorldStage, ...]  # each begins with the weights that the one before it left
    sampling: Sampling  # of the model's streams. It changes no weight.
    guide: GuideRecipe | None = None  # not in the paper. Its stages follow the world model's.
    decoder_stage: CodecStage | None = None  # follows the codec's, and changes no latent
    held_out: Share = 0.1  # of another game's matches, the last, which are kept for `evaluate`

    def __post_init__(self) -> None:
        names, views = [s.name for s in self.stages], [s.players for s in self.stages]
        taken = ("codec", *list(self.codec_stages)[1:], *(self.guide.stages if self.guide else ()))
        if len({*names, *taken}) != len(names) + len(taken):
            raise ValueError(f"each stage needs a name of its own, other than {', '.join(taken)}")
        others = self.world.other_keys or self.world.key_order
        if others and any(stage.critic and stage.players == 1 for stage in self.stages):
            raise ValueError("a critic cannot judge one view that reads other players' keys")
        if not self.world.previous and any(stage.own_past for stage in self.stages):
            raise ValueError("own_past replaces the previous latent, and so needs world.previous")
        if self.guide and not (views[-1:] == [4] and self.stages[-1].objective.guided):
            raise ValueError("with a guide, the last stage needs four views and objective.guided")
        if self.guide and self.guide.drawing and self.codec.features == "pixels":
            raise ValueError("a codec of pixels has no decoder for the guide's `drawing`")
        replays = any(stage.objective.guided and not stage.skip_replays for stage in self.stages)
        if replays and not (self.guide and self.guide.sketch.scoreboard):
            raise ValueError(
                "a guided stage needs skip_replays, unless its sketch has a scoreboard"
            )
        if (
            views[-1:] != [self.world.players]
            or views != sorted(views)
            or {*views} - {1, views[-1]}
        ):
            raise ValueError("stages of one view come first, and the rest have world.players views")
        check_limits(self)

    @property
    def codec_stages(self) -> dict[str, CodecStage]:
        if self.codec.features == "pixels":
            return {}
        last = {"decoder": self.decoder_stage} if self.decoder_stage else {}
        return {"codec": self.codec_stage} | last


def load_recipe(
    scale: str = "cpu",
    changes: str | Path | None = None,
    data: Dataset | None = None,
    *,
    game: str | None = None,
) -> Recipe:
    """The recipe of a scale, or "shipped", with the settings in the JSON file `changes` on top.

    Each `game` has recipes of its own. The default is the table for its `data`, or else the arena.
    An arena's recipe first takes on the players, keys, rate and shape of `data` of another game.
    """
    of_table = data is not None and data.game == TABLE
    game = (TABLE if of_table else ARENA) if game is None else game
    check_game(game)
    if data is not None and of_table != (game == TABLE):
        raise MiraError(f"The data is not of the {game}. Leave out the game, to follow the data.")
    if scale not in (scales := SCALES[game]):
        raise MiraError(
            f"Unknown scale {scale!r} for the {game}. Choose from: {', '.join(scales)}."
        )
    recipe = _bundled(scale if game == ARENA else f"{game}/{scale}")
    if data is not None and not of_table and (data.imported or data.game not in (None, ARENA)):
        recipe = _fitted(recipe, data)
    if changes is None:
        return recipe
    settings = read_settings(Path(changes).expanduser(), versioned=False, format=RECIPE)
    return changed_recipe(recipe, settings, changes)


def _bundled(name: str) -> Recipe:
    """A file that names a `parent` says only what differs from that one."""
    path = PACKAGE / "recipes" / f"{name}.json"
    settings = read_json(path, format=RECIPE)
    if parent := settings.pop("parent", None):
        return changed_recipe(_bundled(parent), settings, path)
    return parse(Recipe, settings, path)


def changed_recipe(
    recipe: Recipe, changes: Mapping[str, Any], source: object = "the changes"
) -> Recipe:
    """`changed`, where `stages` may also be the changes to some stages by their names.

    Those under "*" come first, and are for every stage. None leaves a stage out. A new name
    adds a stage at the end, if its changes say which stage it is `"like"`.
    """
    if not isinstance(edits := changes.get("stages"), Mapping):
        return changed(recipe, changes, source)
    names = [stage.name for stage in recipe.stages]
    edits, plans = dict(edits), list(recipe.stages)
    for name, edit in edits.items():
        like = name
        if name not in ("*", *names) and isinstance(edit, Mapping) and "like" in edit:
            like, edits[name] = edit["like"], {k: v for k, v in edit.items() if k != "like"}
        if like not in names and name != "*":
            raise MiraError(f"The recipe has no stage {like!r} for {source}. It has {names}.")
        if like != name:
            plans.append(changed(plans[names.index(like)], {"name": name}, source))
        if not isinstance(edit, Mapping) and (edit is not None or name == "*"):
            raise MiraError(f"Bad settings in {source}. stages.{name}: Input should be an object")
    stages = []
    for stage in plans:
        if (own := edits.get(stage.name, {})) is not None:
            where = f"{source}, stage {stage.name!r}"
            stages.append(asdict(changed(changed(stage, edits.get("*", {}), where), own, where)))
    return changed(recipe, {**changes, "stages": stages}, source)


def _fitted(recipe: Recipe, data: Dataset) -> Recipe:
    """Views shrink to the recipe's height, and are never enlarged, unless smaller than one token.

    A guide knows only the arena, and so is left out.
    """
    first, codec = data.matches[0], recipe.codec
    height, width = data.clip(0, 0, 1, players=[0]).frames.shape[2:4]
    cells = {name: getattr(codec, name)[0] // codec.grid[0] for name in ("size", "extractor_size")}
    rows = max(1, min(codec.grid[0], height // cells["size"]))
    columns = max(1, min(round(rows * width / height), width // cells["size"]))
    sizes = {name: (rows * side, columns * side) for name, side in cells.items()}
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
