"""The player as a Jupyter widget: it carries the controller's messages over the kernel's comm."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
from IPython import get_ipython

import miralib
from miralib.errors import MiraError
from miralib.play.controller import Controller
from miralib.play.keyboard import Script

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionResult

    from miralib.model import Model

_HERE = Path(__file__).parent


class Player(anywidget.AnyWidget):
    """Take one seat in a generated match while the model plays the others.

    `model` is the arena's shipped one by default, and the page follows its game. `car` is the seat,
    0 to 3, or None to watch. `seed` fixes the model's noise: the same seed and keys give the same
    match.
    """

    _esm = (_HERE / "player.js").read_text(encoding="utf-8")
    _css = (_HERE / "player.css").read_text(encoding="utf-8")
    _controller: Controller | None = None

    def __init__(self, model: "Model | None" = None, car: int | None = 0, seed: int = 0) -> None:
        controller = Controller(miralib.load() if model is None else model, self._post, car, seed)
        super().__init__()
        self._controller = controller
        self.on_msg(self._receive)
        _close_on_rerun(self)

    @property
    def car(self) -> int | None:
        """The car that the keys drive, or None to watch."""
        return self._live().car

    @car.setter
    def car(self, car: int | None) -> None:
        self._live().choose(car)

    @property
    def compare(self) -> bool:
        """Whether the simulator plays beside the model. Setting it restarts the match."""
        return self._live().compare

    @compare.setter
    def compare(self, on: bool) -> None:
        self._live().reset(compare=bool(on))

    def reset(self) -> None:
        """Go back to the opening, with a new recording."""
        self._live().reset()

    def drive(self, script: Script) -> None:
        """Hold keys for so many seconds each, as in `[("W", 1.0), ("W A Boost", 0.5)]`.

        It goes on from where the match stands, needs no browser, and returns when it is done.
        """
        self._live().drive(script)

    def save(self, path: str | Path) -> Path:
        """Write the last minute of the match as an mp4, and return the file's path.

        No file is overwritten: if `match.mp4` exists, the video goes to `match-2.mp4`.
        """
        return self._live().save(path)

    def close(self) -> None:
        """End the threads, let go of the model and the recording, and remove the widget."""
        controller, self._controller = self._controller, None
        if controller is not None:
            controller.close()
        super().close()

    def _live(self) -> Controller:
        if self._controller is None:
            raise MiraError("This player is closed. Make a new one.")
        return self._controller

    def _post(self, message: dict[str, Any], jpeg: bytes | None) -> None:
        self.send(message, None if jpeg is None else [jpeg])

    def _receive(self, _widget: object, message: object, _buffers: object) -> None:
        if self._controller is not None:
            self._controller.receive(message)


_made_by_cell: dict[str, list[tuple["ExecutionResult", Player]]] = {}


def _close_on_rerun(player: Player) -> None:
    """Close `player` when a later run of its cell makes another.

    ipywidgets and `Out` would otherwise keep every run's model and recording for good.
    """
    shell = get_ipython()
    if shell is None:
        return

    def cell_ended(run: "ExecutionResult | None") -> None:
        shell.events.unregister("post_run_cell", cell_ended)
        if run is None or run.info is None or run.info.cell_id is None:
            return
        made = [*_made_by_cell.get(run.info.cell_id, []), (run, player)]
        _made_by_cell[run.info.cell_id] = [entry for entry in made if entry[0] is run]
        for its_run, other in made:
            if its_run is not run:
                other.close()

    shell.events.register("post_run_cell", cell_ended)
