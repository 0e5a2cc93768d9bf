"""Turn key presses, live or scripted, into rows of keys: one row for each frame."""

from collections.abc import Iterable

import numpy as np

from miralib import table
from miralib.data.keynames import key_name
from miralib.errors import MiraError
from miralib.keys import KEYS

Script = Iterable[tuple[str, float]]

# By a game's keys, what a script may call some of them too.
_NICKNAMES: dict[tuple[str, ...], dict[str, str]] = {
    KEYS: {"Space": "Jump", "LShiftKey": "Boost", "LControlKey": "Slide"},
    table.KEYS: {"LShiftKey": "Sprint", "Space": "Blow"},
}


def key_row(names: Iterable[str], known: tuple[str, ...] = KEYS) -> np.ndarray:
    """The row, bool [K], in which the named keys are down. Any of their spellings will do."""
    row, index = np.zeros(len(known), bool), {key_name(name): n for n, name in enumerate(known)}
    nicknames = _NICKNAMES.get(known, {})
    index |= {key_name(nickname): known.index(name) for name, nickname in nicknames.items()}
    for name in names:
        if not isinstance(name, str) or key_name(name) not in index:
            listed = " ".join(nicknames.get(key, key) for key in known)
            raise MiraError(f"Unknown key {name!r:.80}. The keys are {listed}.")
        row[known.index(name) if name in known else index[key_name(name)]] = True
    return row


def script_rows(
    script: Script, fps: float, max_seconds: float, known: tuple[str, ...] = KEYS
) -> np.ndarray:
    """The rows, bool [T, K], of a script such as `[("W", 1.0), ("W A", 0.5), ("", 0.2)]`."""
    rows: list[np.ndarray] = []
    elapsed = 0.0
    for entry in script if isinstance(script, Iterable) else [script]:
        match entry:
            case (str(names), int() | float() | np.number() as seconds) if seconds > 0:
                elapsed += float(seconds)
            case _:
                raise MiraError(
                    "A script is a list of (keys, seconds above 0), such as "
                    f'[("W", 1.0), ("W A", 0.5)]; found {entry!r}.'
                )
        # Rounding the running total keeps a long script from drifting, and no tap rounds away.
        end = max(len(rows) + 1, round(min(elapsed, 2 * max_seconds) * fps))
        if end > max_seconds * fps:
            raise MiraError(f"A script may last {max_seconds:g} seconds at most.")
        rows += [key_row(names.split(), known)] * (end - len(rows))
    if not rows:
        raise MiraError("The script is empty.")
    return np.stack(rows)


class Keyboard:
    """One person's keys. A press lasts at least one row, even if it ends between two reads."""

    def __init__(self, keys: int = len(KEYS)) -> None:
        self._held = np.zeros(keys, bool)
        self._last = np.zeros(keys, bool)  # the row read last
        self._presses = np.zeros(keys, int)  # presses that no row has shown yet

    def hold(self, row: np.ndarray) -> None:
        """From now on, exactly the keys of `row`, bool [K], are down."""
        # Two presses make a double jump. Keeping more would only replay stale input.
        self._presses = np.minimum(self._presses + (row & ~self._held), 2)
        self._held = row

    def forget_taps(self) -> None:
        """Drop the presses that have not been read. Keys that are still down stay down."""
        self._presses[:] = 0
        self._last = self._held

    def read(self) -> np.ndarray:
        """The next row, bool [K]."""
        waiting = self._presses > 0
        # A key that was down comes up for one row first, so that the game sees a new press.
        self._last = np.where(waiting, ~self._last, self._held)
        self._presses -= waiting & self._last
        return self._last
