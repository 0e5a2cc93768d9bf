"""A match's state as an array [5, FIELDS]: the ball, then the cars. These name its last axis.

Lengths are in thousands of Unreal units and times in seconds. The ball's fields end at SPIN, but
for AWAY.
"""

POSITION, VELOCITY, SPIN = slice(0, 3), slice(3, 6), slice(6, 9)  # spin is in radians a second
FORWARD, UP = slice(9, 12), slice(12, 15)
CAMERA = slice(15, 17)  # the cosine and sine of where the chase camera points
TURN = slice(17, 18)  # how fast that turns, in radians a second
TANK, BOOSTING, GROUNDED = slice(18, 19), slice(19, 20), slice(20, 21)  # each from 0 to 1
AWAY = slice(21, 22)  # the time since a goal or a demolition took the body away, or 0
FIELDS = 22
UNIT = 1000.0

# The scoreboard is one more row of that length.
SCORE = slice(0, 2)  # Blue's goals, and Orange's
PLAYED = slice(2, 3)  # the frames for which the clock has run
REPLAYING = slice(3, 4)  # 1 while a goal is shown again
