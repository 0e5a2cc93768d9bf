"""Cached latents together with their frames, for the stages that learn from pixels."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from miralib import ranks
from miralib.codec import Codec
from miralib.data import Dataset
from miralib.data.dataset import Piece
from miralib.limits import check_memory
from miralib.store import TensorFile
from miralib.training.latents import PIECE


class Pool(NamedTuple):
    """Latents, with all that belongs to each. Every part is [latents, views, ...]."""

    z: Tensor
    state: Tensor
    frames: Tensor  # uint8 [..., 2, H, W, 3]
    masks: Tensor  # uint8 [..., 2, H, W]


def hold(codec: Codec, data: Dataset, files: list[Path], stage: str) -> Pool:
    """The cached latents in `files`, on the codec's device, with their frames from `data`."""
    cfg, device, pieces = codec.cfg, codec.latent_std.device, []
    parts = [[TensorFile(path).read(name) for name in ("z", "state")] for path in files]
    for path, (z, _) in zip(files, parts, strict=True):
        number, start = map(int, path.stem.split("-"))
        span, size = range(start, start + len(z) * cfg.time_stride), PIECE * cfg.time_stride
        pieces += [Piece(number, at, min(size, span.stop - at)) for at in span[::size]]
    z, state = (torch.cat(part).to(device) for part in zip(*parts, strict=True))
    shape = torch.Size((*z.shape[:2], cfg.time_stride, *cfg.size))
    check_memory(f"With these `matches`, stage {stage!r}", 4 * shape.numel(), device)
    frames, masks = (z.new_empty(s, dtype=torch.uint8) for s in ((*shape, 3), shape))
    done, clips = 0, data.clips(pieces, cfg.size)
    quiet = ranks.rank() > 0
    for clip in tqdm(clips, "frames", len(pieces), unit="piece", leave=False, disable=quiet):
        for whole, part in ((frames, clip.frames), (masks, clip.masks)):
            latents = torch.from_numpy(part).to(device).unflatten(1, (-1, cfg.time_stride))
            whole[done : done + latents.shape[1]] = latents.transpose(0, 1)
        done += latents.shape[1]
    return Pool(z, state, frames, masks)
