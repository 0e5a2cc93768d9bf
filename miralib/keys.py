"""The nine keys, in the order of every key array's last axis."""

KEYS = ("W", "A", "S", "D", "Q", "E", "Space", "LShiftKey", "LControlKey")
W, A, S, D, Q, E, JUMP, BOOST, SLIDE = range(len(KEYS))
