"""Point at a token and see where it looks. The page holds all the weights that it shows."""

from collections.abc import Mapping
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
from miralib.metrics.attention import best_head, cover, read_attention, same_object, token_on
from miralib.model import Model

Token = tuple[int, int, int]  # view, row and column
Head = tuple[int, int]  # layer and head
TINT = 0.65  # how much of a shaded pixel is the shade
LEAST_TOP = 4  # a colour scale goes up to this many even shares at least, so nothing faint glows
_HERE = Path(__file__).parent
_shown: list["AttentionMap"] = []


class AttentionMap(anywidget.AnyWidget):
    """The attention at the end of `clip`, from the token `query`, in the (layer, head) `head`.

    By default it opens on the ball, in the head that finds the ball best in the other views. That
    needs a clip with masks. Without them it opens on the first token, and the mean of all heads.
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
        head = best_head(same_object(looks.space[:1], ball)) if head is None else head
        for name, given, counts in [("query", query, tokens), ("head", head, [layers, heads])]:
            if given is not None and tuple(given) not in np.ndindex(*counts):
                raise MiraError(f"{name} must be an index into {counts}, not {given}.")
        about = {
            "shape": [ages, layers, heads, *tokens, *model.size],
            "timed": list(looks.time),
            "names": view_names(model),
            "seconds": stride / model.fps,
            "query": int(np.ravel_multi_index(query, tokens)),
            "head": ["all", "all"] if head is None else [*map(int, head)],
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


def _packed(weights: np.ndarray) -> bytes:
    return (65535 * weights).round().astype("<u2").tobytes()
