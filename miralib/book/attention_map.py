"""Point at a token and see where it looks. The page holds all the weights that it shows."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import anywidget
import numpy as np
import traitlets
from IPython.display import display
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle

from miralib.arena import CAR_NAMES
from miralib.book.canvas import SHADES, panels, show
from miralib.data import Clip
from miralib.errors import MiraError
from miralib.game import ARENA, TABLE
from miralib.metrics.attention import cover, read_attention, token_on
from miralib.model import Model

Token = tuple[int, int, int]  # view, row and column
Head = tuple[int | None, int | None]  # layer and head. None is the mean of all.
TINT = 0.65  # how much of a shaded pixel is the shade
LEAST_TOP = 4  # a colour scale goes up to this many even shares at least, so nothing faint glows
_HERE = Path(__file__).parent
_shown: list["AttentionMap"] = []


class AttentionMap(anywidget.AnyWidget):
    """The attention at the end of `clip`, from the token `query`, in the (layer, head) `head`.

    By default it opens on the ball, in its `clearest` head. That needs a clip with masks. Without
    them it opens on the first token, and the mean of all heads.
    """

    _esm = (_HERE / "attention_map.js").read_text(encoding="utf-8")
    _css = (_HERE / "attention_map.css").read_text(encoding="utf-8")
    about = traitlets.Dict().tag(sync=True)
    frames = traitlets.Bytes().tag(sync=True)  # uint8 [ages, P, H, W, 3]
    space = traitlets.Bytes().tag(sync=True)  # `Looks.space`, in 65535ths
    time = traitlets.Bytes().tag(sync=True)  # `Looks.time`, stacked, in 65535ths

    def __init__(
        self, model: Model, clip: Clip, query: Token | None = None, head: Head | None = None
    ) -> None:
        looks, stride = read_attention(model, clip), model.codec.cfg.time_stride
        ages, layers, heads, *tokens = looks.space.shape[:6]
        ball = np.zeros(tokens) if clip.masks is None else cover(model, clip)
        query = token_on(ball) if query is None else query
        _check_index("query", query, tokens)
        head = clearest(looks.space[0], ball, query) if head is None else head
        _check_index("head", head, [layers, heads])
        about = {
            "shape": [ages, layers, heads, *tokens, *model.size],
            "timed": list(looks.time),
            "names": view_names(model),
            "seconds": stride / model.fps,
            "query": int(np.ravel_multi_index(query, tokens)),
            "head": ["all" if number is None else int(number) for number in head],
            "ball": {"name": ball_name(model), "tokens": np.flatnonzero(ball).tolist()},
            "shades": colormaps[SHADES](np.arange(256), bytes=True)[:, :3].tolist(),
            "tint": TINT,
            "leastTop": LEAST_TOP,
        }
        super().__init__(
            about=about,
            frames=clip.frames[:, ::-stride][:, :ages].swapaxes(0, 1).tobytes(),
            space=_packed(looks.space),
            time=_packed(np.array(list(looks.time.values()))),
        )


def explore(model: Model, clip: Clip, query: Token | None = None, head: Head | None = None) -> None:
    """Show an `AttentionMap`, and close the last one that was shown this way."""
    widget = AttentionMap(model, clip, query, head)
    while _shown:
        _shown.pop().close()
    _shown.append(widget)
    display(widget)


def clearest(space: np.ndarray, ball: np.ndarray, query: Token) -> Head:
    """Where `query` attends most to the `ball` in *every* other view that shows it.

    `space` is `Looks.space` at one age. A head often serves one view alone, so the means of a
    layer's heads and of all layers compete too, and each is judged by its worst view.
    """
    others = [view for view in np.flatnonzero(ball.any((1, 2))) if view != query[0]]
    if not others:
        return None, None
    found = (space[:, :, *query] * (ball > 0)).sum((-2, -1))[..., others]  # [layers, heads, views]
    choices: dict[Head, np.ndarray] = {(None, None): found.mean((0, 1))}
    for layer, heads in enumerate(found):
        choices[layer, None] = heads.mean(0)
        choices |= {(layer, head): views for head, views in enumerate(heads)}
    return max(choices, key=lambda choice: choices[choice].min())


def heat_maps(
    model: Model, clip: Clip, rows: Mapping[str, tuple[np.ndarray, Token]], caption: str
) -> None:
    """The end of `clip`, with a row for each named attention [P, rows, columns] * 2 and query.

    The query's own view is not shaded. All rows share one colour scale.
    """
    views, (height, width) = clip.frames[:, -1], model.size
    heats = [100 * space[query] for space, query in rows.values()]
    away = [np.delete(x, query[0], 0) for x, (_, query) in zip(heats, rows.values(), strict=True)]
    scale = Normalize(0, np.max(away, initial=100 * LEAST_TOP / heats[0].size))
    figure, axes = panels(len(rows), len(views), 0.4 + len(rows) * 2 * height / width)
    for row, (name, (_, (own, down, across))) in enumerate(rows.items()):
        tall, wide = np.divide(model.size, heats[row].shape[1:])
        for view, title in enumerate(view_names(model)):
            ax, extent = axes[row * len(views) + view], (0, width, height, 0)
            if view == own:
                ax.imshow(views[view], extent=extent)
                corner = across * wide, down * tall
                ax.add_patch(Rectangle(corner, wide, tall, fill=False, color="white", lw=2))
            else:
                ax.imshow(views[view].mean(-1), "gray", extent=extent, vmin=0, vmax=255)
                ax.imshow(heats[row][view], SHADES, scale, alpha=TINT, extent=extent)
            ax.set(xticks=[], yticks=[], frame_on=False, ylabel="" if view else name)
            ax.set_title("" if row else title, fontsize=10)
    figure.colorbar(ScalarMappable(scale, SHADES), ax=axes, label="share of its attention (%)")
    show(figure, caption)


def view_names(model: Model) -> list[str]:
    numbered = [f"Player {view + 1}" for view in range(model.players)]
    return [*CAR_NAMES[: model.players]] if model.game == ARENA else numbered


def ball_name(model: Model) -> str:
    return "puck" if model.game == TABLE else "ball"


def _check_index(name: str, index: Sequence[int | None], counts: Sequence[int]) -> None:
    if tuple(number or 0 for number in index) not in np.ndindex(*counts):
        raise MiraError(f"{name} must be an index into {counts}, not {index}.")


def _packed(weights: np.ndarray) -> bytes:
    return (65535 * weights).round().astype("<u2").tobytes()
