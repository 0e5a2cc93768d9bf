"""Open a model's folder, and put together its parts: the paper's, a guide, and a reader's code."""

from pathlib import Path

import torch

from miralib import hub, limits
from miralib.codec import Codec, CodecConfig
from miralib.config import config, parse
from miralib.data.split import TrainingData
from miralib.device import choose
from miralib.errors import MiraError
from miralib.formats import MODEL
from miralib.game import ARENA, GameName, check_game, check_learned
from miralib.guide.guide import GuideConfig, make_guide
from miralib.guide.network import NetworkConfig
from miralib.guide.sketch import Sketch, SketchConfig
from miralib.layers.stack import Block
from miralib.model import CONFIG, SHIPPED, TRAINED_ON, Model, Opening, choose_runtime, load_weights
from miralib.names import name_of
from miralib.store import SUMS, read_json, read_settings, read_tensors
from miralib.stream import Sampling
from miralib.world import WorldConfig, WorldModel, flow

PARTS = ("codec", "world", "guide", "opening")  # each is a file of tensors
SMALL = 10**7  # weights, which are quicker built than checked


@config
class ModelConfig:
    """What model.json holds."""

    codec: CodecConfig  # the shapes of codec.safetensors
    world: WorldConfig  # and of world.safetensors
    sampling: Sampling  # how its streams draw a latent
    game: GameName | None = None  # None for recorded data of a game with no simulator
    sketch: SketchConfig | None = None  # its weights are among the world model's
    guide: GuideConfig | None = None  # the shapes of guide.safetensors
    block: str | None = None  # the name of a reader's class, which `load` must be given
    sampler: str | None = None  # and of a reader's sampler

    def __post_init__(self) -> None:
        limits.check_model(self.codec, self.world)


def load(
    path: str | Path | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    compile: bool = False,
    guide: bool = True,
    *,
    game: str | None = None,
    block: type[Block] | None = None,
    sampler: flow.Sampler | None = None,
) -> Model:
    """Load a model's folder, or its Hugging Face name. With no path: a shipped model.

    `game` chooses that one: "arena", the default, or "table". With a path it must be that model's.

    `precision` is that of its streams: "fp32", "bf16", or "auto" for bf16 where the hardware has
    it. With `compile` they go through torch.compile, which pays on a GPU. `guide=False` leaves
    out its guide, if it has one, so that the transformer works alone, as in the paper.

    No code is ever read from the files. A model that was saved with a `block` or a `sampler` of
    your own must be given it again.
    """
    where = choose(device)
    runtime = choose_runtime(where, precision, compile)
    folder, cfg = read_config(shipped(game or ARENA) if path is None else path)
    _check_code(folder, cfg, block, sampler)
    _check_sizes(folder, cfg, where)
    opening = _read_opening(folder / "opening.safetensors", cfg)
    learned = None if opening.match_seed is None else cfg.game
    check_learned(learned, game, f"The model in {folder}")
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        codec, world = Codec(cfg.codec), WorldModel(cfg.world, cfg.codec, block)
        if cfg.sketch:
            world.attach("sketch", Sketch(cfg.sketch, cfg.codec, cfg.world.stack.width))
        networks = make_guide(cfg.guide, world) if guide and cfg.guide else None
    load_weights(codec, folder / "codec.safetensors")
    load_weights(world, folder / "world.safetensors")
    if networks:
        load_weights(networks.to(where), folder / "guide.safetensors")
    record = folder / TRAINED_ON
    trained_on = parse(TrainingData, read_json(record), record) if record.exists() else None
    codec, world = codec.to(where), world.to(where)
    return Model(
        codec, world, cfg.sampling, opening, runtime, networks, sampler, trained_on, learned
    )


def shipped(game: str) -> Path:
    """The folder of that game's shipped model."""
    return SHIPPED if check_game(game) == ARENA else SHIPPED / game


def take_shipped_encoder(codec: Codec) -> None:
    """Give `codec` the latents of the arena's shipped model. Its decoder stays as it is."""
    theirs = read_config(SHIPPED)[1].codec
    decoding = ("decoder", "place_embedding", "upsample_last")
    other = [n for n, x in vars(theirs).items() if n not in decoding and x != vars(codec.cfg)[n]]
    if other:
        raise MiraError(
            f"The shipped encoder has another codec.{other[0]}. To train an encoder of your own, "
            'give --recipe a file with {"guide": {"shipped_encoder": false}}.'
        )
    weights = read_tensors(SHIPPED / "codec.safetensors")[0]
    codec.load_state_dict({name: weights[name] for name in codec.encoder_weights()}, strict=False)


def read_config(path: str | Path) -> tuple[Path, ModelConfig]:
    """The folder of the model at `path`, as `load` takes it, and its config."""
    folder = Path(path).expanduser()
    if hub.is_name(folder):
        files = [CONFIG, TRAINED_ON, SUMS, *(f"{x}.safetensors" for x in PARTS)]
        folder = hub.download(folder, files, "model")
    if folder.is_file() and folder.name == CONFIG:
        folder = folder.parent
    if not (folder / CONFIG).is_file():
        raise MiraError(f"There is no model at {folder}: a model is a folder with a {CONFIG}.")
    return folder, parse(ModelConfig, read_settings(folder / CONFIG, format=MODEL), folder / CONFIG)


def _check_code(
    folder: Path, cfg: ModelConfig, block: type[Block] | None, sampler: flow.Sampler | None
) -> None:
    """The block must be the one that was trained, or a subclass of it. Any sampler will do."""
    names = [name_of(each) for each in getattr(block, "__mro__", [block])]
    for kind, name, lacking in (
        ("block", cfg.block, block is None or block is Block or cfg.block not in names),
        ("sampler", cfg.sampler, sampler is None),
    ):
        if name and lacking:
            raise MiraError(
                f"The model in {folder} was made with the {kind} {name}, and its files hold no "
                f"code. Define that in Python, and pass it: miralib.load(folder, {kind}={name})."
            )


def _check_sizes(folder: Path, cfg: ModelConfig, device: torch.device) -> None:
    """Before the networks are built, which for a slip in a size could take all the memory."""
    weights = {
        "codec": limits.codec_weights(cfg.codec),
        "world": limits.world_weights(cfg.world, cfg.codec),
    }
    if cfg.guide:
        networks = [each for each in vars(cfg.guide).values() if isinstance(each, NetworkConfig)]
        weights["guide"] = sum(3 * each.layers * each.width**2 for each in networks)
    for part, count in weights.items():
        path = folder / f"{part}.safetensors"
        # A weight takes two bytes, but a reader's block may have fewer than the stock one.
        if count > SMALL and path.is_file() and count > 8 * path.stat().st_size:
            raise MiraError(f"The weights in {path} do not fit their config: there are too few.")
    cache = limits.cache_values(cfg.world.stack, limits.tokens(cfg.codec, cfg.world.players))
    limits.check_memory(f"The model in {folder}", 4 * sum(weights.values()) + 2 * cache, device)


def _read_opening(path: Path, cfg: ModelConfig) -> Opening:
    tensors, about = read_tensors(path)
    try:
        opening = Opening(tensors["z"], tensors["keys"], **about)
    except (KeyError, TypeError) as error:
        raise MiraError(f"{path} does not hold an opening: {error}") from error
    if opening.z.shape[1:] != (cfg.world.players, *cfg.codec.grid, cfg.codec.channels):
        raise MiraError(f"{path} is the opening of a model of another shape.")
    return opening
