"""The members of one chunk, such as `p0.mp4`, to and from bytes."""

import json
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import compress

import numpy as np

from miralib.data.checks import Size
from miralib.data.clip import Clip, Row
from miralib.data.keynames import key_name, keyboard_key
from miralib.errors import MiraError
from miralib.keys import KEYS

# Video code is imported inside the functions, so that training on rendered matches needs no PyAV.

VIDEO, KEY_ROWS, PHYSICS, MASKS = "p{}.mp4", "p{}.jsonl", "p{}.physics.jsonl", "p{}.mask.npz"
META = "meta.json"

# Full-resolution colour, because a car is a few pixels wide and is known by its colour.
PIXEL_FORMAT = "yuv444p"
X264 = {"crf": "12", "preset": "veryfast", "tune": "psnr"}


def member_name(match_id: str, chunk: int, member: str) -> str:
    return f"{match_id}_c{chunk:05d}.{member}"


def encode_chunk(clip: Clip, meta: Row, names: Sequence[str] = KEYS) -> Iterator[tuple[str, bytes]]:
    """Yield each member's name and content."""
    from miralib.data.video import encode_h264

    yield META, json.dumps(meta).encode()
    for player, (frames, keys) in enumerate(zip(clip.frames, clip.keys, strict=True)):
        video = BytesIO()
        encode_h264(video, frames, clip.fps, PIXEL_FORMAT, X264)
        yield VIDEO.format(player), video.getvalue()
        held = [{"keys": [*compress(names, row)]} for row in keys]
        yield KEY_ROWS.format(player), _jsonl(held)
        if clip.physics is not None:
            yield PHYSICS.format(player), _jsonl([_seen_by(row, player) for row in clip.physics])
        if clip.masks is not None:
            masks = BytesIO()
            np.savez_compressed(masks, mask=clip.masks[player])
            yield MASKS.format(player), masks.getvalue()


def _jsonl(rows: list[Row]) -> bytes:
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows).encode()


def _seen_by(row: Row, player: int) -> Row:
    return row | {"cars": [car | {"is_local": i == player} for i, car in enumerate(row["cars"])]}


# Each decoder takes a member's bytes and the frames wanted from it. Where the member is bad it
# raises, and the reader adds the names of the shard and the member.


def decode_frames(data: bytes, wanted: range, size: Size | None) -> np.ndarray:
    """uint8 [T, H, W, 3]"""
    from av import FFmpegError

    from miralib.data.decoding import decode

    try:
        frames = list(decode(BytesIO(data), wanted.start, len(wanted), size, as_played=False))
    except FFmpegError as error:
        raise ValueError(error) from error
    if len(frames) < len(wanted):
        raise ValueError("it has fewer frames than the index says")
    return np.stack(frames)


def decode_masks(data: bytes, wanted: range, size: Size | None) -> np.ndarray:
    """uint8 [T, H, W]"""
    from miralib.data.decoding import fit

    with np.load(BytesIO(data), allow_pickle=False) as archive:
        masks = archive["mask"]
    if masks.dtype != np.uint8 or masks.ndim != 3 or len(masks) < wanted.stop:
        raise ValueError(f"it holds {masks.dtype} {masks.shape}, not a uint8 mask for each frame")
    masks = masks[wanted.start : wanted.stop]
    return np.stack([fit(mask, size) for mask in masks]) if size else masks


def decode_lines(data: bytes, wanted: range) -> list[bytes]:
    """T lines of JSON, not yet parsed. A blank line is a row too."""
    lines = data.removeprefix(b"\xef\xbb\xbf").splitlines()
    if len(lines) < wanted.stop:
        raise ValueError(f"it has {len(lines)} rows, fewer than the index says")
    return lines[wanted.start : wanted.stop]


def decode_keys(
    data: bytes, wanted: range, names: Sequence[str] = KEYS, ignored: Sequence[str] = ()
) -> np.ndarray:
    """bool [T, K]. Each key in a row is one of the `names` or the `ignored`, in any spelling."""
    keys = np.zeros((len(wanted), len(names)), bool)
    for t, line in enumerate(decode_lines(data, wanted)):
        row = (json.loads(line) if line.strip() else None) or {}
        held = (row.get("keys") or []) if isinstance(row, dict) else None
        # A row with no "keys" holds none, unless it has them elsewhere, as {"W": true} does.
        misplaced = held == [] and "keys" not in row and any(map(_names_a_key, row))
        if misplaced or not isinstance(held, list) or not all(isinstance(x, str) for x in held):
            raise ValueError(f'row {wanted[t]} is not like {{"keys": ["W"]}}')
        for key in held:
            if key in names:
                keys[t, names.index(key)] = True
            elif key_name(key) in (known := [*map(key_name, names)]):
                keys[t, known.index(key_name(key))] = True
            elif key_name(key) not in map(key_name, ignored):
                raise MiraError(
                    f"row {wanted[t]} has the key {key!r:.40}, which is not one of "
                    f'{" ".join(names)}. List it under "keys" or "ignored_keys" in index.json.'
                )
    return keys


def _names_a_key(field: str) -> bool:
    return field.casefold() in ("key", "keys") or (field != "t" and bool(keyboard_key(field)))


def decode_goals(line: bytes) -> int:
    """One physics row -> how many goals both teams have scored."""
    game = dict(json.loads(line)["game"])
    return int(game.get("score_blue", 0) + game.get("score_orange", 0))


def decode_physics(views: list[bytes]) -> Row:
    """One frame's line from each view -> the row that they share, cars in player order."""
    row = json.loads(views[0])
    row["cars"].sort(key=lambda car: car["player_id"])
    for car in row["cars"]:
        car.pop("is_local", None)
    if not row["game"]["time_remaining"]:  # in the released data, maybe just one view has a clock
        row["game"]["time_remaining"] = max(json.loads(v)["game"]["time_remaining"] for v in views)
    return row
