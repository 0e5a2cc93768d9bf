"""One match that many people share. It takes the messages of `controller.py`, from each guest.

The match never waits for a guest. One who falls behind misses frames, and the model drives the car
of one who has paused or fallen silent.
"""

import logging
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from miralib.errors import MiraError
from miralib.play.controller import Send
from miralib.play.game import ROWS, Frame, Game
from miralib.play.keyboard import Keyboard, key_row
from miralib.play.page import announce, check_car, describe
from miralib.play.pump import Pump
from miralib.play.wire import encode

if TYPE_CHECKING:
    from miralib.model import Model

WINDOW = 12  # frames that a guest has been sent and has not yet shown
SILENCE = 3.0  # seconds


@dataclass(eq=False)
class Guest:
    send: Send
    keyboard: Keyboard
    car: int | None = None
    playing: bool = True
    sent: int = 0
    shown: int = 0
    heard: float = field(default_factory=time.monotonic)
    error: str = ""


class Room:
    """It runs while any guest plays or watches."""

    def __init__(self, model: "Model", seed: int = 0) -> None:
        self._model, self._seed = model, seed
        self._game: Game | None = Game(model, seed)
        self._game.step({})  # so that no guest waits for the kernels to compile
        self._guests: list[Guest] = []
        self._pump = Pump(self._produce, self._show, self._halted, model.fps)
        self._lock = self._pump.lock

    def join(self, send: Send) -> Guest:
        """`send` is called from several threads, and must not block."""
        with self._lock:
            self._guests.append(guest := Guest(send, Keyboard(len(self._model.key_names))))
            self._tell(guest)
            self._pump.start()
        return guest

    def leave(self, guest: Guest) -> None:
        with self._lock:
            self._guests.remove(guest)
            self._tell(*self._guests)

    def close(self) -> None:
        self._pump.stop()
        self._pump.join()

    def receive(self, guest: Guest, message: object) -> None:
        """A fault is shown to that guest alone."""
        with self._lock:
            guest.heard = time.monotonic()
            try:
                self._dispatch(guest, message)
            except MiraError as error:
                guest.error = str(error)
                self._tell(guest)

    def _dispatch(self, guest: Guest, message: object) -> None:
        match message:
            case {"type": "ack", "number": int(number)}:
                guest.shown = max(guest.shown, min(number, guest.sent))
            case {"type": "keys", "down": list(names)}:
                guest.keyboard.hold(key_row(names, self._model.key_names))
            case {"type": "hello"}:
                self._tell(guest)
            case {"type": "play" | "pause" as kind}:
                guest.playing, guest.error, guest.shown = kind == "play", "", guest.sent
                guest.keyboard.forget_taps()
                self._tell(guest)
                self._pump.start()
            case {"type": "car", "car": car}:
                car = check_car(car, self._model.players)
                if car is not None and any(g.car == car and g is not guest for g in self._guests):
                    raise MiraError("Somebody else has that seat.")
                guest.car, guest.error = car, ""
                guest.keyboard.forget_taps()
                self._tell(*self._guests)
            case {"type": "reset"}:
                if guest.car is None:
                    raise MiraError("Only a player can restart the match.")
                self._game = None
            case _:
                raise MiraError(f"The room does not understand {message!r:.80}.")

    def _produce(self) -> list[Frame]:
        with self._lock:
            game, recent = self._game, time.monotonic() - SILENCE
            if not (active := [guest for guest in self._guests if guest.playing]):
                self._pump.stop()
                return []
            driven = {
                guest.car: np.stack([guest.keyboard.read() for _ in range(ROWS)])
                for guest in active
                if guest.car is not None and guest.heard > recent
            }
        if game is None:
            self._seed += 1
            game = self._game = Game(self._model, self._seed)
        return game.step(driven)

    def _show(self, number: int, frame: Frame) -> None:
        self._pump.ack(number)
        jpeg, names = encode(frame.picture), self._model.key_names
        for guest in self._guests:
            if guest.playing and guest.sent - guest.shown < WINDOW:
                guest.sent += 1
                guest.send(announce(frame, guest.sent, guest.car, names), jpeg)

    def _halted(self, error: Exception | None) -> None:
        logging.getLogger(__name__).error("The match stopped.", exc_info=error)
        self._game = None
        for guest in self._guests:
            guest.playing, guest.error = False, "The match stopped. Press Play to begin another."
        self._tell(*self._guests)

    def _tell(self, *guests: Guest) -> None:
        taken = [guest.car for guest in self._guests if guest.car is not None]
        state = {"taken": taken, "compare": False, "warming": False}
        state["notice"] = f"{len(taken)} playing, {len(self._guests) - len(taken)} watching."
        for guest in guests:
            own = {"playing": guest.playing, "error": guest.error}
            guest.send(describe(self._model, guest.car) | state | own, None)
