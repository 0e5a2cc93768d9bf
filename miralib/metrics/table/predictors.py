"""A model, and its codec alone, as predictors for the table's instruments."""

from collections.abc import Iterator, Sequence

import numpy as np

from miralib.errors import MiraError
from miralib.game import TABLE
from miralib.metrics.clips import reconstruct
from miralib.model import Model, reach
from miralib.table.layout import FPS, TEAMS, VIEW_SIZE
from miralib.table.moments import CONTEXT, Moment, Predictor, no_keys, simulated, video_of

VIEWS = len(TEAMS)


def check_table(model: Model) -> None:
    """Refuse a model whose video the instruments cannot read."""
    if model.game != TABLE:
        raise MiraError("The table's instruments need a model of the table.")
    if (tuple(model.size), model.fps) != (VIEW_SIZE, FPS) or model.players not in (1, VIEWS):
        raise MiraError(
            f"The table's instruments read 1 or {VIEWS} views of {VIEW_SIZE[0]}x{VIEW_SIZE[1]} at "
            f"{FPS} fps, and this model draws {model.players} of {model.size[0]}x{model.size[1]} "
            f"at {model.fps}."
        )


def rollouts(model: Model, seed: int = 0) -> Predictor:
    """What `model` draws. Its noise depends on `seed` and on the match's, and not on the batch.

    A model of one view draws each of the four by itself. Only the wanted frames are decoded.
    """
    check_table(model)
    stride, streams = model.codec.cfg.time_stride, model.key_streams
    # [clips of a moment, streams]: whose keys each clip gets, in the order of training.
    order = np.array(model.world.cfg.keys_of_views(VIEWS)[: VIEWS // model.players])

    def predict(moments: Sequence[Moment], frames: Sequence[int]) -> Iterator[np.ndarray]:
        absent = {x.future is None for x in moments}
        if len(absent) > 1:
            raise MiraError("The players must be absent in all moments of a batch, or in none.")
        length = (frames[-1] // stride + 1) * stride
        keys = np.concatenate([_key_rows(x, length)[order] for x in moments])
        context = np.concatenate([np.split(x.video, len(order)) for x in moments])
        seeds = [
            (seed << 32) + VIEWS * x.match.seed + n for x in moments for n in range(len(order))
        ]
        wanted, shown = set(frames), sorted({frame // stride for frame in frames})
        away = range(streams if absent.pop() else 0)
        steps = model._steps(context, keys, seeds, away, set(shown))
        for latent, video in zip(shown, steps, strict=True):
            views = video.reshape(len(moments), VIEWS, *video.shape[2:])
            yield from (
                views[:, :, t].copy() for t in range(stride) if latent * stride + t in wanted
            )

    return predict


def reconstructions(model: Model) -> Predictor:
    """The true frames through the codec: the best that its world model could draw."""
    check_table(model)
    stride, past = model.codec.cfg.time_stride, range(reach(model.codec) + 1)

    def predict(moments: Sequence[Moment], frames: Sequence[int]) -> np.ndarray:
        # The decoder sees only a few latents back, so those between need not be encoded.
        latents = sorted({frame // stride - back for frame in frames for back in past})
        times = [t for n in latents for t in range(n * stride, (n + 1) * stride) if t >= -CONTEXT]
        before, after = [t for t in times if t < 0], [t for t in times if t >= 0]
        chosen, videos = np.searchsorted(times, frames), []
        for moment in moments:
            true = [moment.video[:, before], video_of(simulated, [moment], after)[0]]
            videos.append(reconstruct(model, np.concatenate(true, 1))[:, chosen])
        return np.moveaxis(np.stack(videos), 2, 0)

    return predict


def _key_rows(moment: Moment, frames: int) -> np.ndarray:
    """[4, CONTEXT + frames, 6], as `Model.rollouts` takes them. The last row causes nothing."""
    rows = no_keys(CONTEXT + frames)
    rows[:, : CONTEXT - 1] = moment.keys
    if moment.future is not None:
        future = moment.future[:, :frames]
        rows[:, CONTEXT - 1 :][:, : future.shape[1]] = future
    return rows
