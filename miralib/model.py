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
from miralib.codec import Codec, to_pixels
from miralib.data.split import TrainingData
from miralib.device import training_dtype
from miralib.errors import MiraError
from miralib.files import PACKAGE
from miralib.formats import MODEL
from miralib.names import name_of
from miralib.store import PLAIN, Format, read_tensors, write_json, write_tensors
from miralib.stream import Runtime, Sampling, Stream
from miralib.stream.inputs import as_absent, as_frames, as_future_keys, as_keys
from miralib.stream.stream import Streams
from miralib.world import WorldModel, flow
from miralib.world.conditioning import keys_by_latent

SHIPPED = PACKAGE / "weights"
CONFIG, TRAINED_ON = "model.json", "training-data.json"
ENCODED_VALUES = 2**24  # of the video that a batch of rollouts encodes at a time


class Opening(NamedTuple):
    """The first `frames` frames of its game's match with that seed, already encoded."""

    z: Tensor  # [T, P, rows, columns, channels]
    keys: Tensor  # bool [T, P, 2, 9]
    match_seed: int | None  # None when it was cut from recorded data instead
    frames: int


@dataclass(frozen=True, repr=False)
class Model:
    codec: Codec
    world: WorldModel
    sampling: Sampling
    opening: Opening
    runtime: Runtime = Runtime()
    # Its streams' `Conditioner`. To be saved it must be a module, with its config as `cfg`.
    guide: Any = None
    sampler: flow.Sampler | None = None  # None is `flow.integrate`
    trained_on: TrainingData | None = None  # known only if that was recorded, and not generated
    game: str | None = None  # whose simulator made its data and its opening, if one did

    @property
    def players(self) -> int:
        return self.world.cfg.players

    @property
    def key_streams(self) -> int:
        """How many players' keys it reads. A model of one view may read everybody's."""
        return self.world.cfg.key_streams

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

    def __repr__(self) -> str:
        millions = sum(p.numel() for p in self.world.parameters()) / 1e6
        height, width = self.size
        return f"Model({self.players} views of {height}x{width}, {millions:.1f}M world parameters)"

    def start(self, seed: int = 0) -> Stream:
        """A stream primed on the opening. This needs no feature extractor, and so no download."""
        return self.primed(self.opening.z, self.opening.keys, seed)

    def stream(self, frames: Any, keys: Any = None, seed: int = 0) -> Stream:
        """A stream primed on uint8 `frames` [P, T, H, W, 3] and their `keys` [P, T, 9], if known.

        Of a long clip only the end is read: as much as can still affect the next frame.
        """
        frames = as_frames(frames, self.players, self.size)
        return self.primed(*self.encode(frames, keys), seed, frames)

    def primed(
        self, z: Tensor, keys: Tensor | None, seed: int, frames: np.ndarray | None = None
    ) -> Stream:
        """A stream that is primed on latents `z` [T, P, ...] and the `keys` that caused them.

        Without their `frames` [P, F, H, W, 3], a guide takes them for the opening of a match.
        """
        return Stream(
            self.codec,
            self.world,
            self.sampling,
            z,
            keys,
            seed,
            runtime=self.runtime,
            conditioner=self.guide,
            sampler=self.sampler,
            frames=frames,
        )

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
        rows = as_future_keys(keys, self.key_streams, context, stride, len(self.key_names))
        if any(clip.shape[1] != context for clip in clips):
            raise MiraError("The clips of one batch must have the same length.")
        away = as_absent(absent, self.key_streams).expand(len(clips), -1)
        z, causes = self._encode_batch(clips, rows[:, :, :context])
        batch = self.streams(z, causes, seeds, np.stack(clips) if self.guide else None)
        ahead = range(1, 1 + reach(self.codec))  # the decoder must have seen a latent's past
        for n, held in enumerate(rows[:, :, context - 1 : -1].split(stride, 2)):
            latent = batch.draw(held, away)
            if shown is None or n in shown:
                yield batch.show(latent)
            elif any(n + later in shown for later in ahead):
                batch.show(latent)

    def streams(
        self, z: Tensor, keys: Tensor | None, seeds: Sequence[int], frames: np.ndarray | None = None
    ) -> Streams:
        """As `primed`, for a batch: `z` is [B, T, P, ...] and `frames` [B, P, F, H, W, 3]."""
        return Streams(
            self.codec,
            self.world,
            self.sampling,
            z,
            keys,
            seeds,
            runtime=self.runtime,
            conditioner=self.guide,
            sampler=self.sampler,
            frames=frames,
        )

    def encode(self, frames: Any, keys: Any) -> tuple[Tensor, Tensor | None]:
        """What `stream` takes, as the latents and key rows that `primed` takes."""
        frames = as_frames(frames, self.players, self.size)
        shape = self.key_streams, frames.shape[1], len(self.key_names)
        rows = None if keys is None else as_keys(keys, shape)
        return encode_clip(self.codec, frames, rows, self._context)

    def _encode_batch(self, clips: Sequence[np.ndarray], keys: Tensor) -> tuple[Tensor, Tensor]:
        """Latents and key rows [B, T, P, ...]. Small clips go through the codec together."""
        count, encoded = max(1, ENCODED_VALUES // clips[0].size), []
        for at in range(0, len(clips), count):
            some, rows = clips[at : at + count], keys[at : at + count].flatten(0, 1)
            z, causes = encode_clip(self.codec, np.concatenate(some), rows, self._context)
            assert causes is not None
            encoded.append([x.unflatten(1, (len(some), -1)).transpose(0, 1) for x in (z, causes)])
        z, causes = (torch.cat(part) for part in zip(*encoded, strict=True))
        return z, causes

    @property
    def _context(self) -> int:
        """How many latents of a clip can still affect the next one."""
        return 2 + max(reach(self.world), reach(self.codec))

    def save(self, folder: str | Path) -> None:
        """Write the folder that `load` reads. Weights are stored at 16 bits."""
        folder, opening = Path(folder).expanduser(), self.opening
        save_weights(self.codec, folder / "codec.safetensors")
        save_weights(self.world, folder / "world.safetensors")
        about = {"match_seed": opening.match_seed, "frames": opening.frames}
        write_tensors(folder / "opening.safetensors", {"z": opening.z, "keys": opening.keys}, about)
        configs: dict[str, Any] = {
            "codec": self.codec.cfg,
            "world": self.world.cfg,
            "sampling": self.sampling,
        }
        if self.guide:
            save_weights(self.guide, folder / "guide.safetensors")
            configs["guide"] = self.guide.cfg
        settings: dict[str, Any] = {"game": self.game}
        settings |= {name: asdict(cfg) for name, cfg in configs.items()}
        # Of a reader's code only the names are kept, so that loading never runs any.
        if self.world.block:
            settings["block"] = name_of(self.world.block)
        if self.sampler not in (None, flow.integrate):
            settings["sampler"] = name_of(self.sampler)
        if self.trained_on:
            write_json(folder / TRAINED_ON, asdict(self.trained_on))
        else:
            (folder / TRAINED_ON).unlink(missing_ok=True)
        write_json(folder / CONFIG, settings | self.world.attached_settings(), MODEL)

    def push(self, name: str, private: bool = True) -> None:
        """Save it on Hugging Face as `owner/name`, which `load` takes too. Log in there first."""
        trained_on = self.trained_on and replace(self.trained_on, path=None)  # a path is private
        with TemporaryDirectory() as folder:
            replace(self, trained_on=trained_on).save(folder)
            hub.upload(Path(folder), name, private)


def reach(net: Codec | WorldModel) -> int:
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


def load_weights(module: nn.Module, path: Path, format: Format = PLAIN) -> None:
    try:
        module.load_state_dict(read_tensors(path, format)[0])
    except RuntimeError as error:
        raise MiraError(f"The weights in {path} do not fit their config: {error}") from error


def choose_runtime(device: torch.device, precision: str = "auto", compile: bool = False) -> Runtime:
    half = training_dtype(precision, device) == torch.bfloat16
    return Runtime(precision="bf16" if half else "fp32", compile=compile)
