"""Film the scenes of a study: every model goes on from the same frames, with the same noise."""

from collections.abc import Iterator, Mapping

import numpy as np
from tqdm.auto import tqdm

from miralib.data import Clip
from miralib.data.checks import positive, whole
from miralib.errors import MiraError
from miralib.game import check_arena
from miralib.metrics.clips import CONTEXT, TEST_SEED, reconstruct, unseen_clip
from miralib.model import Model
from miralib.study import protocols
from miralib.study.folder import Scene

ANCHOR = "context"  # the arm of an adherence study that takes no notice of the keys
MAX_SCENES, MAX_SECONDS = 10_000, 300


def film(
    models: Mapping[str, Model],
    protocol: str,
    scenes: int = 12,
    seconds: float = 4,
    seed: int = TEST_SEED,
) -> Iterator[Scene]:
    """One player's view of each of `scenes` unseen matches, whose seeds begin at `seed`.

    "adherence" takes its keys from as many further matches, and adds the arm "context": what
    truly followed, with the scene's own keys. That goes through the first model's codec, or its
    sharpness would give it away.
    """
    protocols.find(protocol)
    scenes, seed = whole("scenes", scenes, 1, MAX_SCENES), whole("seed", seed, 0)
    hybrid = protocol == "adherence"
    if len(models) + hybrid < 2:
        raise MiraError(f"A study of {protocol} needs more models than {len(models)}.")
    if hybrid and ANCHOR in models:
        raise MiraError(f"An adherence study has its own arm {ANCHOR!r}. Rename that model.")
    for model in models.values():
        check_arena(model, "Filming a study")
    first = next(iter(models.values()))
    if any((model.size, model.fps) != (first.size, first.fps) for model in models.values()):
        raise MiraError("The models of a study must have one view size and one frame rate.")
    stride = int(np.lcm.reduce([model.codec.cfg.time_stride for model in models.values()]))
    length = stride * max(1, round(positive("seconds", seconds, MAX_SECONDS) * first.fps / stride))
    context = max(CONTEXT, length) if protocol == "plausibility" else CONTEXT

    for number in tqdm(range(scenes), "scenes"):
        clip = unseen_clip(seed + number, context + length, first.size)
        source = (
            unseen_clip(seed + scenes + number, len(clip.keys[0]), first.size) if hybrid else clip
        )
        keys = np.concatenate([clip.keys[:, : context - 1], source.keys[:, context - 1 :]], 1)
        view = number % len(keys)
        arms = {name: _go_on(m, clip, keys, context, view, number) for name, m in models.items()}
        if hybrid:
            arms[ANCHOR] = reconstruct(first, clip.frames[view][None])[0, context:]
        start = context - length if protocol == "plausibility" else context
        yield Scene(source.frames[view, start : start + length], arms, keys[view, context - 1 : -1])


def _go_on(
    model: Model, clip: Clip, keys: np.ndarray, context: int, view: int, seed: int
) -> np.ndarray:
    """[T, H, W, 3]: what `view` sees after the context. A model of one view is given only that."""
    seats = [view] if model.players == 1 else list(range(model.players))
    frames = model.rollouts([clip.frames[seats, :context]], [keys[seats]], [seed])
    return frames[0, seats.index(view)]
