"""Batches of single-view clips for the codec. A batch is a function of its step's number."""

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from miralib import ranks
from miralib.codec import CodecConfig, to_pixels
from miralib.data import Clip, Dataset
from miralib.data.dataset import Piece
from miralib.errors import MiraError

# The most that a pool holds, and how often a frame of it serves, which keeps loading under 5% of
# a step on a CPU. Rendered frames feed GPUs too, so their pool may last for a whole stage.
POOL_BYTES, USES = 400 * 2**20, 4
RENDERED_BYTES, RENDERED_USES = 8 * 2**30, 10
PIECE_FRAMES = 40
View = tuple[np.ndarray, np.ndarray | None]  # frames [T, H, W, 3], and masks [T, H, W]


def check_rate(data: Dataset, cfg: CodecConfig) -> None:
    for match in data.matches:
        if round(match.fps) != cfg.fps:
            raise MiraError(f"Match {match.match_id} has {match.fps:.4g} fps, not {cfg.fps}.")


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which does not wait for a GPU to finish the step before."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Clips:
    """Frames are slow to get, so clips come from a pool of pieces that is replaced now and then.

    A rank gets its share of each batch, and decodes only the pieces that those clips are from.
    """

    def __init__(
        self,
        data: Dataset,
        cfg: CodecConfig,
        frames: int,
        batch: int,
        steps: int,
        seed: int,
        device: torch.device | str = "cpu",
        uses: int | None = None,
    ) -> None:
        check_rate(data, cfg)
        self.device = torch.device(device)
        self.data, self.size, self.frames, self.batch, self.seed = (
            data,
            cfg.size,
            frames,
            batch,
            seed,
        )
        length = max(frames, PIECE_FRAMES)
        self.pieces = [
            (match, chunk[start : start + length])
            for match in data.matches
            for chunk in data.chunks(match)
            for start in range(0, len(chunk) - frames + 1, length)
        ]
        if not self.pieces:
            raise MiraError(f"No chunk in {data} has the {frames} frames that a clip needs.")
        room, usual = (RENDERED_BYTES, RENDERED_USES) if data.rendered else (POOL_BYTES, USES)
        uses = uses or usual
        fitting = max(batch, room // (length * cfg.size[0] * cfg.size[1] * 4))
        self.count = min(fitting, max(batch, -(-steps * batch * frames // (uses * length))))
        self.lifetime = max(1, uses * self.count * length // (batch * frames))
        self.number = -1
        self.chosen: list[tuple[int, int]] = []  # each piece of the pool, and its view
        self.pool: dict[int, View] = {}

    def __call__(self, step: int) -> tuple[Tensor, Tensor | None]:
        """Pixels [B, T, H, W, 3], and masks [B, T, H, W] if all of the clips have them."""
        if step // self.lifetime != self.number:
            self._fill(step // self.lifetime)
        rng = np.random.default_rng([self.seed, 0, step])
        places = []
        for index in rng.integers(self.count, size=self.batch).tolist():
            _, piece = self.pieces[self.chosen[index][0]]
            places.append((index, rng.integers(len(piece) - self.frames + 1)))
        frames, masks = [], []
        for index, start in places[ranks.share(self.batch)]:
            pictures, labels = self._piece(index)
            frames.append(pictures[start : start + self.frames])
            if labels is not None:
                masks.append(labels[start : start + self.frames])
        pixels = to_pixels(send(torch.from_numpy(np.stack(frames)), self.device))
        (lacking,) = ranks.all_reduce_max(len(masks) < len(frames))
        return pixels, None if lacking else torch.from_numpy(np.stack(masks))

    def _fill(self, number: int) -> None:
        rng = np.random.default_rng([self.seed, 1, number])
        self.number, self.pool = -1, {}
        if self.data.rendered:
            self._render(rng)
        else:
            pieces = rng.integers(len(self.pieces), size=self.count).tolist()
            self.chosen = [(i, int(rng.integers(self.pieces[i][0].n_players))) for i in pieces]
        self.number = number

    def _render(self, rng: np.random.Generator) -> None:
        """Fill the whole pool at once, with all views of a quarter of some matches' pieces.

        A match is played from its start, so taking less of each would spend the time on physics.
        """
        views, total = self.data.matches[0].n_players, len(self.pieces)
        wanted = min(-(-self.count // views), total)
        among = (rng.integers(total) + np.arange(min(4 * wanted, total))) % total
        numbers = np.sort(rng.choice(among, wanted, replace=False)).tolist()
        asked = [Piece(m, part.start, len(part)) for m, part in (self.pieces[i] for i in numbers)]
        clips = self.data.clips(asked, self.size)
        made = list(tqdm(clips, "rendering", wanted, unit="piece", disable=ranks.rank() > 0))
        self.chosen = []
        for index in range(self.count):
            place, view = divmod(index % (wanted * views), views)
            self.chosen.append((numbers[place], view))
            self.pool[index] = _view(made[place], view)

    def _piece(self, index: int) -> View:
        if index not in self.pool:
            piece, view = self.chosen[index]
            match, frames = self.pieces[piece]
            clip = self.data.clip(match, frames.start, len(frames), players=[view], size=self.size)
            self.pool[index] = _view(clip, 0)
        return self.pool[index]


def _view(clip: Clip, view: int) -> View:
    return clip.frames[view], None if clip.masks is None else clip.masks[view]
