"""A trained model: a codec, a world model, how to sample from them, and an opening to start on."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from miralib import hub
from miralib.codec import Codec, CodecConfig, to_pixels
from miralib.config import config, parse
from miralib.device import choose, training_dtype
from miralib.errors import MiraError
from miralib.files import PACKAGE
from miralib.formats import MODEL
from miralib.guide import Guide, GuideConfig
from miralib.layers.stack import Block
from miralib.names import name_of
from miralib.store import read_json, read_tensors, write_json, write_tensors
from miralib.stream import Runtime, Sampling, Stream
from miralib.stream.inputs import as_absent, as_frames, as_future_keys, as_keys
from miralib.stream.stream import Streams
from miralib.world import WorldConfig, WorldModel, flow
from miralib.world.conditioning import keys_by_latent

SHIPPED = PACKAGE / "weights"
CONFIG, PARTS = "model.json", ("codec", "world", "guide", "opening")


class Opening(NamedTuple):
    """The first `frames` frames of `Match(match_seed, noise=False)`, already encoded."""

    z: Tensor  # [T, P, rows, columns, channels]
    keys: Tensor  # bool [T, P, 2, 9]
    match_seed: int | None  # None when it was cut from recorded data instead
    frames: int


@config
class ModelConfig:
    codec: CodecConfig
    world: WorldConfig
    sampling: Sampling
    guide: GuideConfig | None = None
    block: str | None = None  # the name of a reader's class, which `load` must be given
    sampler: str | None = None  # and of a reader's sampler


@dataclass(frozen=True, repr=False)
class Model:
    codec: Codec
    world: WorldModel
    sampling: Sampling
    opening: Opening
    runtime: Runtime = Runtime()
    # It serves a world model that has a sketch. Without it, the transformer alone keeps track.
    guide: Guide | None = None
    sampler: flow.Sampler | None = None  # None is `flow.integrate`

    @property
    def players(self) -> int:
        return self.world.cfg.players

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of one view."""
        return self.codec.cfg.size

    @property
    def fps(self) -> int:
        return self.codec.cfg.fps

    @property
    def key_names(self) -> tuple[str, ...]:
        """Along the last axis of its keys: `miralib.KEYS`, unless it learned another game."""
        return self.world.cfg.key_names

    @property
    def _how(self) -> tuple[Runtime, Guide | None, flow.Sampler | None]:
        return self.runtime, self.guide, self.sampler

    def __repr__(self) -> str:
        millions = sum(p.numel() for p in self.world.parameters()) / 1e6
        height, width = self.size
        return f"Model({self.players} views of {height}x{width}, {millions:.1f}M world parameters)"

    def start(self, seed: int = 0) -> Stream:
        """A stream primed on the opening. This needs no feature extractor, and so no download."""
        z, keys = self.opening.z, self.opening.keys
        return Stream(self.codec, self.world, self.sampling, z, keys, seed, *self._how)

    def stream(self, frames: Any, keys: Any = None, seed: int = 0) -> Stream:
        """A stream primed on uint8 `frames` [P, T, H, W, 3] and their `keys` [P, T, 9], if known.

        Of a long clip only the end is read: as much as can still affect the next frame.
        """
        z, causes = self._encode(frames, keys)
        return Stream(self.codec, self.world, self.sampling, z, causes, seed, *self._how)

    def rollouts(
        self, frames: Any, keys: Any, seeds: Sequence[int], absent: Iterable[int] = ()
    ) -> np.ndarray:
        """Several streams in one batch: the frames [B, P, n, H, W, 3] that follow `frames`.

        `frames` is [B, P, T, H, W, 3]. `keys` [B, P, T + n, 9] go on past them, for an even n.
        """
        return np.concatenate(list(self._steps(frames, keys, seeds, absent)), 2)

    def _steps(
        self,
        frames: Any,
        keys: Any,
        seeds: Sequence[int],
        absent: Iterable[int] = (),
        shown: Container[int] | None = None,
    ) -> Iterator[np.ndarray]:
        """`rollouts`, one latent's frames at a time. Or only those of the latents in `shown`."""
        if not len(frames) == len(keys) == len(seeds) > 0:
            raise MiraError("rollouts needs one or more clips, with keys and a seed for each.")
        clips = [as_frames(clip, self.players, self.size) for clip in frames]
        context, stride = clips[0].shape[1], self.codec.cfg.time_stride
        rows = as_future_keys(
            keys, self.world.cfg.key_streams, context, stride, len(self.key_names)
        )
        if any(clip.shape[1] != context for clip in clips):
            raise MiraError("The clips of one batch must have the same length.")
        away = as_absent(absent, self.world.cfg.key_streams).expand(len(clips), -1)
        encoded = [self._encode(c, k[:, :context]) for c, k in zip(clips, rows, strict=True)]
        z, causes = (torch.stack(part) for part in zip(*encoded, strict=True))
        batch = Streams(self.codec, self.world, self.sampling, z, causes, seeds, *self._how)
        ahead = range(1, 1 + _reach(self.codec))  # the decoder must have seen a latent's past
        for n, held in enumerate(rows[:, :, context - 1 : -1].split(stride, 2)):
            latent = batch.draw(held, away)
            if shown is None or n in shown:
                yield batch.show(latent)
            elif any(n + later in shown for later in ahead):
                batch.show(latent)

    def _encode(self, frames: Any, keys: Any) -> tuple[Tensor, Tensor | None]:
        frames = as_frames(frames, self.players, self.size)
        shape = self.world.cfg.key_streams, frames.shape[1], len(self.key_names)
        rows = None if keys is None else as_keys(keys, shape)
        reach = 2 + max(_reach(self.world), _reach(self.codec))
        return encode_clip(self.codec, frames, rows, reach)

    def save(self, folder: str | Path) -> None:
        """Write the folder that `load` reads. Weights are stored at 16 bits."""
        folder, opening = Path(folder).expanduser(), self.opening
        save_weights(self.codec, folder / "codec.safetensors")
        save_weights(self.world, folder / "world.safetensors")
        about = {"match_seed": opening.match_seed, "frames": opening.frames}
        write_tensors(folder / "opening.safetensors", {"z": opening.z, "keys": opening.keys}, about)
        cfg = ModelConfig(codec=self.codec.cfg, world=self.world.cfg, sampling=self.sampling)
        if self.guide:
            save_weights(self.guide, folder / "guide.safetensors")
            cfg = replace(cfg, guide=self.guide.cfg)
        settings = asdict(cfg)
        for kind, code, stock in (
            ("block", self.world.block, Block),
            ("sampler", self.sampler, flow.integrate),
        ):
            del settings[kind]
            if code not in (None, stock):
                settings[kind] = name_of(code)
        write_json(folder / CONFIG, settings, MODEL)

    def push(self, name: str, private: bool = True) -> None:
        """Save it on Hugging Face as `owner/name`, which `load` takes too. Log in there first."""
        with TemporaryDirectory() as folder:
            self.save(folder)
            hub.upload(Path(folder), name, private)


def _reach(net: Codec | WorldModel) -> int:
    """How many latents back its attention can carry anything. A codec of pixels has none."""
    return len(net.stack.timed) * (net.stack.cfg.window - 1) if hasattr(net, "stack") else 0


@torch.no_grad()
def encode_clip(
    codec: Codec, frames: np.ndarray, keys: Tensor | None, most: int
) -> tuple[Tensor, Tensor | None]:
    """The last `most` latents [T, P, ...] of a clip, and the key rows [T, P, 2, 9] that cause them.

    The last latent ends on the last frame. The first frame is repeated if it lacks a partner.
    """
    stride, length = codec.cfg.time_stride, frames.shape[1]
    latents = -(-length // stride)
    times = np.arange(length - latents * stride, length).clip(0)
    views = torch.from_numpy(frames[:, times[-most * stride :]]).to(codec.latent_std.device)
    z = codec.encode(to_pixels(views)).transpose(0, 1)
    return z, None if keys is None else keys_by_latent(keys[:, times], stride)[-most:]


def save_weights(module: nn.Module, path: Path) -> None:
    write_tensors(path, {name: tensor.half() for name, tensor in module.state_dict().items()})


def load_weights(module: nn.Module, path: Path) -> None:
    try:
        module.load_state_dict(read_tensors(path)[0])
    except RuntimeError as error:
        raise MiraError(f"The weights in {path} do not fit their config: {error}") from error


def make_guide(cfg: GuideConfig, world: WorldModel) -> Guide:
    if not world.cfg.sketch or world.cfg.players != 4:
        raise MiraError("A guide needs a world model of four views that has a `sketch`.")
    return Guide(cfg, world.codec_cfg, world.cfg.sketch.camera)


def choose_runtime(device: torch.device, precision: str = "auto", compile: bool = False) -> Runtime:
    half = training_dtype(precision, device) == torch.bfloat16
    return Runtime(precision="bf16" if half else "fp32", compile=compile)


def load(
    path: str | Path | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    compile: bool = False,
    guide: bool = True,
    *,
    block: type[Block] | None = None,
    sampler: flow.Sampler | None = None,
) -> Model:
    """Load a model's folder, or its Hugging Face name. With no path: the shipped model.

    `precision` is that of its streams: "fp32", "bf16", or "auto" for bf16 where the hardware has
    it. With `compile` they go through torch.compile, which pays on a GPU. `guide=False` leaves
    out its guide, if it has one, so that the transformer works alone, as in the paper.

    No code is ever read from the files. A model that was saved with a `block` or a `sampler` of
    your own must be given it again.
    """
    where = choose(device)
    runtime = choose_runtime(where, precision, compile)
    folder, cfg = read_config(path)
    _check_code(folder, cfg, block, sampler)
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        codec, world = Codec(cfg.codec), WorldModel(cfg.world, cfg.codec, block)
        helper = make_guide(cfg.guide, world) if guide and cfg.guide else None
    load_weights(codec, folder / "codec.safetensors")
    load_weights(world, folder / "world.safetensors")
    if helper:
        load_weights(helper.to(where), folder / "guide.safetensors")
    opening = _read_opening(folder / "opening.safetensors", cfg)
    return Model(codec.to(where), world.to(where), cfg.sampling, opening, runtime, helper, sampler)


def read_config(path: str | Path | None) -> tuple[Path, ModelConfig]:
    """The folder of the model at `path`, as `load` takes it, and its config."""
    folder = SHIPPED if path is None else Path(path).expanduser()
    if hub.is_name(folder):
        folder = hub.download(folder, [CONFIG, *(f"{x}.safetensors" for x in PARTS)], "model")
    if folder.is_file() and folder.name == CONFIG:
        folder = folder.parent
    if not (folder / CONFIG).is_file():
        raise MiraError(f"There is no model at {folder}: a model is a folder with a {CONFIG}.")
    return folder, parse(ModelConfig, read_json(folder / CONFIG, format=MODEL), folder / CONFIG)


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


def _read_opening(path: Path, cfg: ModelConfig) -> Opening:
    tensors, about = read_tensors(path)
    try:
        opening = Opening(tensors["z"], tensors["keys"], **about)
    except (KeyError, TypeError) as error:
        raise MiraError(f"{path} does not hold an opening: {error}") from error
    if opening.z.shape[1:] != (cfg.world.players, *cfg.codec.grid, cfg.codec.channels):
        raise MiraError(f"{path} is the opening of a model of another shape.")
    return opening
