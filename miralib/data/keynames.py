"""The one table of key spellings, for key logs, shards' rows, scripts and the player's bindings."""

import re
from functools import lru_cache
from string import ascii_uppercase, digits

# Each key's name here: its code in a browser, then what else pynput, pygame, Tk, Windows and
# Minecraft call it. A shifted symbol is the key that types it on a US keyboard.
_TABLE: dict[str, tuple[str, ...]] = {
    **{letter: (f"Key{letter}",) for letter in ascii_uppercase},
    **{n: (f"Digit{n}", shifted) for n, shifted in zip(digits, ")!@#$%^&*(", strict=True)},
    **{f"NUMPAD{n}": (f"Numpad{n}", f"[{n}]", f"keypad {n}", f"kp {n}") for n in digits},
    **{f"F{n}": (f"F{n}",) for n in range(1, 13)},
    **{
        way.upper(): (f"Arrow{way}", f"{way} arrow", arrow)
        for way, arrow in zip(("Up", "Left", "Down", "Right"), "↑←↓→", strict=True)
    },
    "Space": ("Space", " ", "space bar"),
    "LShiftKey": ("ShiftLeft", "shift", "left shift", "shift l", "l shift", "shift key"),
    "RShiftKey": ("ShiftRight", "right shift", "shift r", "r shift"),
    "LControlKey": (
        *("ControlLeft", "control", "left control", "control l", "l control", "control key"),
        *("ctrl", "left ctrl", "ctrl l", "l ctrl", "ctrl key"),
    ),
    "RControlKey": ("ControlRight", "right control", "control r", "right ctrl", "ctrl r", "r ctrl"),
    "ALT": ("AltLeft", "left alt", "alt l", "l alt", "alt key", "l menu"),
    "RALT": ("AltRight", "right alt", "alt r", "alt gr", "alt graph", "r menu"),
    "META": ("MetaLeft", "left meta", "l meta", "left win", "left windows", "cmd", "cmd l"),
    "ENTER": ("Enter", "return"),
    "ESCAPE": ("Escape", "esc"),
    "TAB": ("Tab",),
    "BACKSPACE": ("Backspace",),
    "CAPSLOCK": ("CapsLock",),
    "INSERT": ("Insert",),
    "DELETE": ("Delete", "del"),
    "HOME": ("Home",),
    "END": ("End",),
    "PAGEUP": ("PageUp",),
    "PAGEDOWN": ("PageDown",),
    "[": ("BracketLeft", "{", "left bracket"),
    "]": ("BracketRight", "}", "right bracket"),
    ";": ("Semicolon", ":"),
    "'": ("Quote", '"', "apostrophe"),
    ",": ("Comma", "<"),
    ".": ("Period", ">"),
    "/": ("Slash", "?"),
    "\\": ("Backslash", "|"),
    "`": ("Backquote", "~", "grave", "grave accent"),
    "-": ("Minus", "_"),
    "=": ("Equal", "+", "equals"),
    **{
        f"MOUSE_{side.upper()}": ("", f"button {side}", f"{side} mouse", f"{side} click", short)
        for side, short in (("left", "lmb"), ("middle", "mmb"), ("right", "rmb"))
    },
}
# As in key.keyboard.w and key.mouse.left (Minecraft), Key.left (pynput) and K_LEFT (pygame).
_PREFIX = re.compile(r"^(key\.keyboard\.|key[._]|(pygame\.)?k_|vk_)(?=.)", re.IGNORECASE)


def _folded(spelling: str) -> str:
    """Without case, and without what stands between its words."""
    return re.sub(r"(?<=[^\W_])[ ._-](?=[^\W_])", "", spelling.casefold())


_NAMES = {_folded(x): name for name, spellings in _TABLE.items() for x in (name, *spellings) if x}


@lru_cache(maxsize=4096)
def keyboard_key(spelling: str) -> str | None:
    """The name of the key or mouse button that is spelt so, if the table has it."""
    text = spelling.strip() or spelling[:1]
    if quoted := re.fullmatch(r"""(['"])\\?(.)\1""", text):  # pynput prints a character so
        text = quoted[2]
    elif control := re.fullmatch(r"'\\x(0[1-9a-f]|1[0-9a])'", text):  # and a letter under Ctrl so
        text = ascii_uppercase[int(control[1], 16) - 1]
    elif len(text) == 1 and "\x01" <= text <= "\x1a":
        text = {"\t": "tab", "\r": "enter", "\n": "enter"}.get(text, chr(ord(text) + 64))
    return _NAMES.get(_folded(_PREFIX.sub("", text)))


def key_name(spelling: str) -> str:
    """A key's one name: the table's, or for a game's own word such as "fire", that in capitals."""
    return keyboard_key(spelling) or spelling.strip().upper()


def browser_code(spelling: str) -> str:
    """Its `KeyboardEvent.code`, or "" for what is not on a keyboard."""
    name = keyboard_key(spelling)
    return _TABLE[name][0] if name else ""
