"""The player without its transport: it takes messages from a client and sends messages back.

From the client, as `type` and fields:

    hello                 a view has opened; it is sent the state and the picture
    play, pause, reset, save
    keys     down         the names of all keys that are down now
    car      car          its number, or None to watch
    compare  on           show the simulator too
    ack      number       the frames up to that one have been shown

To the client: `state`, whenever it changes, and `frame`, with a JPEG.
"""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from miralib.data.checks import whole
from miralib.data.workers import cores
from miralib.device import at_most_threads
from miralib.errors import MiraError
from miralib.play.game import ROWS, Frame, Game
from miralib.play.keyboard import Keyboard, Script, key_row, script_rows
from miralib.play.page import announce, check_car, describe
from miralib.play.pump import Pump
from miralib.play.saving import free_name, write_new
from miralib.play.wire import encode

if TYPE_CHECKING:
    from miralib.model import Model

Send = Callable[[dict[str, Any], bytes | None], None]

RECORDED_SECONDS = 60
SAVE_NAME = "mira-play.mp4"


class Controller:
    """One person's game. `send` is called from several threads, in order, and must not block."""

    def __init__(self, model: "Model", send: Send, car: int | None = 0, seed: int = 0) -> None:
        self._model, self._send, self._seed = model, send, whole("seed", seed, 0)
        self.car, self._names = check_car(car, model.players), model.key_names
        self.compare = False
        self.playing = False
        self._notice = self._error = ""
        self._keyboard = Keyboard(len(self._names))
        self._game: Game | None = None  # made on first use, because priming takes a moment
        self._restarts = 0
        self._shown: Frame | None = None
        self._recording: deque[np.ndarray] = deque(maxlen=round(RECORDED_SECONDS * model.fps))
        self._pump = Pump(self._produce, self._show, self._halted, model.fps)
        self._lock = self._pump.lock  # guards all of the above, and is never held for long
        self._computing = threading.RLock()  # held while the model runs; taken before `_lock`
        self._watched = self._closed = self._saving = False

    def receive(self, message: object) -> None:
        """Act on a message from the client. A fault is shown to the client, not raised."""
        try:
            self._dispatch(message)
        except (MiraError, OSError) as error:
            with self._lock:
                self._error = str(error)
                self._send_state()

    def _dispatch(self, message: object) -> None:
        match message:
            case {"type": "ack", "number": int(number)}:
                self._pump.ack(number)
            case {"type": "keys", "down": list(names)}:
                with self._lock:
                    self._keyboard.hold(key_row(names, self._names))
            case {"type": "hello"}:
                with self._lock:
                    self._watched = True
                    self._refresh()
                    if self._shown is not None:
                        self._show(None, self._shown)
            case {"type": "play"}:
                self.play()
            case {"type": "pause"}:
                self.pause()
            case {"type": "reset"}:
                self.reset()
            case {"type": "car", "car": car}:
                self.choose(car)
            case {"type": "compare", "on": bool(on)}:
                self.reset(compare=on)
            case {"type": "save"}:
                self._save_with_progress()
            case _:
                raise MiraError(f"The player does not understand {message!r:.80}.")

    def play(self) -> None:
        with self._lock:
            if self._closed:
                return
            self.playing, self._notice, self._error = True, "", ""
            self._keyboard.forget_taps()
            self._pump.start()
            self._send_state()

    def pause(self, notice: str = "") -> None:
        with self._lock:
            self.playing, self._notice = False, notice
            if self._game is not None:  # a warm-up runs to its end, and then stops the pump
                self._pump.stop()
            self._send_state()

    def choose(self, car: int | None) -> None:
        """Take another car, or None to watch. The match goes on."""
        with self._lock:
            self.car = check_car(car, self._model.players)
            self._send_state()

    def reset(self, compare: bool | None = None) -> None:
        """Go back to the opening, with a new recording.

        Turning `compare` on or off restarts too: no state of the simulator matches a picture that
        the model has made up, so the two can only set off together.
        """
        with self._lock:
            self.compare = self.compare if compare is None else compare
            self._drop_game()
            self._recording.clear()
            self._keyboard.forget_taps()
            self._notice = self._error = ""
            self._refresh()

    def drive(self, script: Script) -> None:
        """Pause, then play the script from where the match stands, as fast as the model runs."""
        rows = script_rows(script, self._model.fps, RECORDED_SECONDS, self._names)
        car = self.car
        if car is None and rows.any():
            raise MiraError("The script presses keys, but no car is chosen. Set `car` to a number.")
        rows = np.pad(rows, ((0, -len(rows) % ROWS), (0, 0)))
        self.pause()
        with self._computing:
            game = self._game or self._warm_up()
            try:
                for pair in rows.reshape(-1, ROWS, len(self._names)):
                    self._step(game, {} if car is None else {car: pair})
            except BaseException:  # an interrupt too can leave half a step
                with self._lock:
                    self._drop_game()
                raise
            with self._lock:
                if game is self._game:
                    self._pump.clear()
                    self._show(None, game.latest)

    def save(self, path: str | Path) -> Path:
        """Write the recording to `path`, or beside it if that exists. Returns the file written."""
        return write_new(free_name(path), self._recorded(), self._model.fps)

    def _recorded(self) -> list[np.ndarray]:
        with self._lock:
            if not self._recording:
                raise MiraError("There is nothing to save yet. Play first.")
            return list(self._recording)

    def _save_with_progress(self) -> None:
        def counted(pictures: list[np.ndarray]) -> Iterator[np.ndarray]:
            for done, picture in enumerate(pictures):
                if done % self._model.fps == 0:
                    self.pause(f"Saving… {done / len(pictures):.0%}")
                yield picture

        self._saving, self._error, notice = True, "", ""
        try:
            self.pause("Saving…")
            path = write_new(free_name(SAVE_NAME), counted(self._recorded()), self._model.fps)
            notice = f"Saved {path.absolute()}"
        finally:
            self._saving = False
            self.pause(notice)

    def close(self) -> None:
        """End the threads and let go of the match and its recording."""
        with self._lock:
            self._closed, self.playing = True, False
            self._pump.stop()
            self._drop_game()
            self._recording.clear()
        self._pump.join()

    def _drop_game(self) -> None:
        self._game = self._shown = None
        self._restarts += 1
        self._pump.clear()

    def _refresh(self) -> None:
        """Send the state, and warm up in the background if a view is waiting for a picture."""
        if self._game is None and self._watched and not (self._error or self._closed):
            self._pump.start()
        self._send_state()

    def _warm_up(self) -> Game:
        with self._lock:
            restarts, compare = self._restarts, self.compare
        game = Game(self._model, self._seed, compare)
        with self._lock:
            if restarts == self._restarts:
                self._game = game
                self._recording.clear()
                self._send_state()
                self._show(None, game.latest)
        return game

    def _step(self, game: Game, driven: dict[int, np.ndarray]) -> list[Frame]:
        # The browser needs a core too, and torch's threads all wait for one that has to share.
        with at_most_threads(cores() - 1):
            frames = game.step(driven)
        with self._lock:
            if game is self._game:
                self._recording.extend(frame.picture for frame in frames)
        return frames

    def _produce(self) -> list[Frame]:
        with self._computing:
            with self._lock:
                game = self._game
                if self._closed or (game is not None and not self.playing):
                    self._pump.stop()
                    return []
                driven = {}
                if game is not None:
                    rows = np.stack([self._keyboard.read() for _ in range(ROWS)])
                    driven = {} if self.car is None else {self.car: rows}
            if game is None:
                self._warm_up()
                return []
            return self._step(game, driven)

    def _halted(self, error: Exception | None) -> None:
        self._keyboard = Keyboard(len(self._names))  # a page that has gone releases no keys
        if error is None:
            self.pause("Paused, because nobody was watching.")
            return
        self._error = str(error)
        if not isinstance(error, MiraError):
            self._error = f"{error!r}\n\n{''.join(traceback.format_exception(error))}"
        self._drop_game()  # it may be half way through a step; its recording can still be saved
        self.pause()

    def _show(self, number: int | None, frame: Frame) -> None:
        """Send a frame. A still has no `number`, and needs no ack."""
        self._shown = frame
        if not self._watched:
            return
        self._send(announce(frame, number, self.car, self._names), encode(frame.picture))

    def _send_state(self) -> None:
        if not self._watched:
            return
        state = describe(self._model, self.car) | {
            "recorded_seconds": RECORDED_SECONDS,
            "compare": self.compare,
            "playing": self.playing,
            "warming": self._game is None and not self._error,
            "saving": self._saving,
            "notice": self._notice,
            "error": self._error,
        }
        self._send(state, None)
