"""`miralib export`: the folder of files that makes the page."""

import gzip
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from miralib.errors import MiraError
from miralib.model import Model
from miralib.play.page import describe
from miralib.play.web.graph import Step, record
from miralib.play.web.runtime import runtime

MAX_WEIGHTS = 100_000_000  # WebAssembly has 4 GB, and holds each weight several times while loading
_HERE = Path(__file__).parent
_SOURCES = (
    *(_HERE / name for name in ("index.html", "local.js", "stream.js", "NOTICE.txt")),
    *(_HERE.parent / name for name in ("player.js", "player.css")),
)


def export(model: Model, folder: str | Path) -> int:
    """Write a page that plays `model` into a new or empty `folder`, and return its size in bytes.

    The folder appears whole, or not at all.
    """
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MiraError(f"{folder} exists already. Choose a new folder.")
    _check(model)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as beside:
        files, partial = _files(model), Path(beside, "page")
        partial.mkdir()
        for name, content in files.items():
            (partial / name).write_bytes(content)
        if folder.exists():
            folder.rmdir()
        partial.rename(folder)
    return sum(map(len, files.values()))


def _check(model: Model) -> None:
    if model.guide:
        raise MiraError(
            "A page cannot run this model's guide. To export its transformer alone, add "
            "--no-guide, or load it with guide=False."
        )
    if model.key_streams != model.players:
        raise MiraError("A page needs a model that draws a view for each player.")
    weights = sum(x.numel() for net in (model.codec, model.world) for x in net.parameters())
    if weights > MAX_WEIGHTS:
        raise MiraError(f"A page can hold {MAX_WEIGHTS:,} weights, and this model has {weights:,}.")


def _files(model: Model) -> dict[str, bytes]:
    script, wasm = runtime()
    step = Step(model)
    past, _, keys, _, noise = step.first_inputs()
    about = {
        # What the player is told in each seat, and last of all as a watcher.
        "states": [describe(model, car) for car in (*range(model.players), None)],
        "key_names": model.key_names,
        "keys_shape": keys.shape,
        "noise_shape": noise.shape,
    }
    return {path.name: path.read_bytes() for path in _SOURCES} | {
        "page.json": json.dumps(about).encode(),
        "step.onnx": record(step),
        "past.bin": past.numpy().astype("<f4").tobytes(),
        "opening.bin": step.opening_frames.tobytes(),
        # Some servers give .mjs no type, and would unpack .gz on the way.
        "onnxruntime.js": script,
        "onnxruntime.wasm.gzipped": gzip.compress(wasm, compresslevel=6, mtime=0),
    }
