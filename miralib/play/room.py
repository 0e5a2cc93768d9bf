"""One match that many people share. It takes the messages of `controller.py`, from each guest.

The match never waits for a guest. One who falls behind misses frames, and the model plays for one
who has paused or fallen silent. Only a teacher may send `reset`, and two more messages:

    free                  every seat is given up
    length   minutes      of a match, after which the next begins; None for no end
"""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from miralib.data.checks import positive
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
SILENCE = 3.0  # seconds without a message, after which the model plays for a guest
HOLD = 30.0  # seconds for which a seat is kept for one who has paused, fallen silent or left
NEWS = 5.0  # seconds for which news, or a guest's mistake, is shown
MAX_MINUTES = 24 * 60


@dataclass(eq=False)
class Guest:
    send: Send
    keyboard: Keyboard
    name: str  # a page's secret, by which it gets its seat back. Without one it is empty.
    teacher: bool
    playing: bool = True
    sent: int = 0
    shown: int = 0
    heard: float = field(default_factory=time.monotonic)
    error: str = ""
    error_ends: float = math.inf
    told: dict[str, Any] | None = None  # the part of its last state that can change


@dataclass
class Seat:
    guest: Guest  # who may have left
    used: float = field(default_factory=time.monotonic)


class Room:
    """It runs while any guest plays or watches."""

    def __init__(self, model: "Model", seed: int = 0) -> None:
        self._model, self._seed = model, seed
        self._game: Game | None = Game(model, seed)
        self._game.step({})  # so that no guest waits for the kernels to compile
        self._guests: list[Guest] = []
        self._seats: dict[int, Seat] = {}
        self._minutes: float | None = None
        self._news, self._news_ends = "", 0.0
        self._pump = Pump(self._produce, self._show, self._halted, model.fps)
        self._lock = self._pump.lock

    def join(self, send: Send, name: str = "", teacher: bool = False) -> Guest:
        """`send` is called from several threads, and must not block."""
        guest = Guest(send, Keyboard(len(self._model.key_names)), name, teacher)
        with self._lock:
            self._review()
            self._guests.append(guest)
            for seat in self._seats.values():
                if name and seat.guest.name == name:
                    seat.guest = guest
                    break
            self._review()
            self._pump.start()
        return guest

    def leave(self, guest: Guest) -> None:
        with self._lock:
            self._guests.remove(guest)
            guest.playing = False
            if not guest.name:  # it cannot come back
                self._stand_up(guest)
            self._review()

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
                guest.error, guest.error_ends, guest.told = str(error), guest.heard + NEWS, None
            if not guest.playing or guest.told is None:  # or else the next step reviews
                self._review()

    def _dispatch(self, guest: Guest, message: object) -> None:
        match message:
            case {"type": "ack", "number": int(number)}:
                guest.shown = max(guest.shown, min(number, guest.sent))
            case {"type": "keys", "down": list(names)}:
                guest.keyboard.hold(key_row(names, self._model.key_names))
            case {"type": "hello"}:
                guest.told = None
            case {"type": "play" | "pause" as kind}:
                guest.playing, guest.error, guest.shown = kind == "play", "", guest.sent
                guest.keyboard.forget_taps()
                self._pump.start()
            case {"type": "car", "car": car}:
                self._sit_down(guest, check_car(car, self._model.players))
            case {"type": "reset" | "free" | "length"} if not guest.teacher:
                raise MiraError("Only the teacher can do that.")
            case {"type": "reset"}:
                self._game = None
                self._report("The teacher has restarted the match.")
            case {"type": "free"}:
                self._seats.clear()
                self._report("The teacher has freed all seats.")
            case {"type": "length", "minutes": length}:
                self._minutes = None if length is None else positive("minutes", length, MAX_MINUTES)
            case _:
                raise MiraError(f"The room does not understand {message!r:.80}.")

    def _sit_down(self, guest: Guest, car: int | None) -> None:
        self._review()  # its holder's time may be up
        if car in self._seats and self._seats[car].guest is not guest:
            raise MiraError("Somebody else has that seat.")
        self._stand_up(guest)
        if car is not None:
            self._seats[car] = Seat(guest)
        guest.error, guest.told = "", None
        guest.keyboard.forget_taps()

    def _stand_up(self, guest: Guest) -> None:
        self._seats = {car: seat for car, seat in self._seats.items() if seat.guest is not guest}

    def _report(self, news: str) -> None:
        self._news, self._news_ends = news, time.monotonic() + NEWS

    def _players(self) -> dict[int, Guest]:
        """By seat, those whose keys count."""
        recent = time.monotonic() - SILENCE
        seated = ((car, seat.guest) for car, seat in self._seats.items())
        return {car: guest for car, guest in seated if guest.playing and guest.heard > recent}

    def _produce(self) -> list[Frame]:
        with self._lock:
            if self._game and self._game.latest.index >= self._frames():
                self._game = None
                self._report("Time is up. This is a new match.")
            self._review()
            if not any(guest.playing for guest in self._guests):
                self._pump.stop()
                return []
            game = self._game
            driven = {
                car: np.stack([guest.keyboard.read() for _ in range(ROWS)])
                for car, guest in self._players().items()
            }
        if game is None:
            self._seed += 1
            game = self._game = Game(self._model, self._seed)
        return game.step(driven)

    def _frames(self) -> float:
        """In a whole match."""
        return math.inf if self._minutes is None else 60 * self._minutes * self._model.fps

    def _show(self, number: int, frame: Frame) -> None:
        self._pump.ack(number)
        jpeg, names = encode(frame.picture), self._model.key_names
        cars = {seat.guest: car for car, seat in self._seats.items()}
        for guest in self._guests:
            if guest.playing and guest.sent - guest.shown < WINDOW:
                guest.sent += 1
                guest.send(announce(frame, guest.sent, cars.get(guest), names), jpeg)

    def _halted(self, error: Exception | None) -> None:
        logging.getLogger(__name__).error("The match stopped.", exc_info=error)
        self._game = None
        for guest in self._guests:
            guest.playing, guest.error_ends = False, math.inf
            guest.error = "The match stopped. Press Play to begin another."
        self._review()

    def _review(self) -> None:
        """End whatever has had its time, and send its state to each guest for whom that changed."""
        now, players = time.monotonic(), self._players()
        for number in players:
            self._seats[number].used = now
        self._seats = {car: seat for car, seat in self._seats.items() if now - seat.used <= HOLD}
        cars = {seat.guest: car for car, seat in self._seats.items()}
        counts = f"{len(players)} playing, {len(self._guests) - len(players)} watching."
        shared = {
            "taken": sorted(self._seats),
            "players": sorted(players),
            "minutes": self._minutes,
            "notice": f"{self._news} {counts}" if now < self._news_ends else counts,
        }
        for guest in self._guests:
            car, error = cars.get(guest), guest.error if now < guest.error_ends else ""
            state = shared | {"car": car, "playing": guest.playing, "error": error}
            if state != guest.told:
                guest.told = state
                fixed = {"teacher": guest.teacher, "compare": False, "warming": False}
                guest.send(describe(self._model, car) | fixed | state, None)
