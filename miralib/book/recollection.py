"""A drive with memory as its chapter shows it: the view, what was recalled, and from where."""

import numpy as np
import torch
from PIL import ImageDraw

from miralib import bodies
from miralib.book.canvas import GREY, PALETTE
from miralib.book.minimap import pitch
from miralib.book.pictures import beside
from miralib.codec import Codec, to_uint8
from miralib.data.video import tile
from miralib.memory import Drive

SIGHT = 900  # units: how long a field of view is drawn
SHOWN = 4  # of the recalled latents


@torch.inference_mode()
def recollection(codec: Codec, drive: Drive, frames: np.ndarray) -> np.ndarray:
    """For the first car's last `frames` [T, H, W, 3]: them, its memories, and the map.

    On the map the bank is grey, the camera white, and each memory has the colour of its frame.
    """
    recalled, height = drive.recalled[0][:SHOWN], 2 * frames.shape[1]
    picture, at, _ = pitch(height)
    pen, seen = ImageDraw.Draw(picture), np.zeros((SHOWN, *frames.shape[1:]), np.uint8)
    for entry in drive.banks[0].entries:
        pen.circle(at(bodies.UNIT * entry.pose[:2].cpu().numpy()), 2, GREY)

    def wedge(pose: torch.Tensor, colour: str) -> None:
        place, facing = (pose[part].cpu().numpy() @ [1, 1j] for part in (slice(2), bodies.CAMERA))
        corners = bodies.UNIT * place + SIGHT * facing * np.array([1 - 1j, 0, 1 + 1j])
        pen.line(at(*zip(corners.real, corners.imag, strict=True)), colour, 4)

    for view, entry, colour in zip(seen, recalled, PALETTE, strict=False):
        view[:] = to_uint8(codec.decode(entry.z[None, None]))[0, -1].cpu().numpy()
        view[[0, -1]] = view[:, [0, -1]] = list(bytes.fromhex(colour[1:]))
        wedge(entry.pose, colour)
    wedge(drive.poses[0], "white")
    rest = tile(seen), np.array(picture.reduce(2))
    return np.stack([beside(frame.repeat(2, 0).repeat(2, 1), *rest) for frame in frames])
