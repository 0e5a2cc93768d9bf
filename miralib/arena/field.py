"""The dimensions of the world, in Unreal units with z up, and the mesh that encloses it.

The field is smaller than the real game's, and the ball and cars are larger, so that they cover
several pixels from the far end of a 64x112 view. Blue defends the goal at negative y.
"""

import numpy as np

WORLD_VERSION = 1  # goes up whenever a seed would give another match or other pictures
FPS = 20
TICKS_PER_FRAME = 6  # physics runs at 120 Hz
VIEW_SIZE = (64, 112)

TEAMS = (0, 0, 1, 1)
CAR_NAMES = ("Blue", "Cyan", "Orange", "Pink")
CAR_COLOURS = ((40, 95, 255), (20, 225, 240), (255, 140, 15), (255, 55, 135))
TEAM_COLOURS = ((45, 110, 240), (245, 125, 25))

HALF_WIDTH, HALF_LENGTH, CEILING = 2900.0, 3900.0, 2048.0
CORNER = 900.0  # each corner is cut off this far along both walls
GOAL_HALF_WIDTH, GOAL_HEIGHT, GOAL_DEPTH = 950.0, 850.0, 750.0
BALL_RADIUS = 240.0
CAR_SIZE = (290.0, 200.0, 100.0)  # of the box that collides
CAR_CENTRE = (10.0, 0.0, 50.0)  # of the body, in the car's frame
PADS = tuple((x, y) for x in (-2100.0, 2100.0) for y in (-2600.0, 0.0, 2600.0))


def mesh() -> tuple[np.ndarray, np.ndarray]:
    """The walls and goals as vertices [V, 3] and triangles [F, 3]. RocketSim adds the rest."""
    x, y, g, back = HALF_WIDTH, HALF_LENGTH, GOAL_HALF_WIDTH, HALF_LENGTH + GOAL_DEPTH
    half = [(x, CORNER - y), (x, y - CORNER), (x - CORNER, y), (g, y), (g, back)]
    half += [(-g, back), (-g, y), (CORNER - x, y)]
    outline = half + [(-a, -b) for a, b in half]
    low, high = -100.0, CEILING + 100.0
    quads = [
        [(*p, low), (*p, high), (*q, high), (*q, low)]
        for p, q in zip(outline, outline[1:] + outline[:1], strict=True)
    ]
    for s, h in ((1, GOAL_HEIGHT), (-1, GOAL_HEIGHT)):
        a, b = (s * g, s * y, h), (-s * g, s * y, h)
        quads.append([a, (s * g, s * y, high), (-s * g, s * y, high), b])  # over the crossbar
        quads.append([a, b, (-s * g, s * back, h), (s * g, s * back, h)])  # the goal's roof
    corners = 4 * np.arange(len(quads))[:, None, None] + np.array([[0, 1, 2], [0, 2, 3]])
    vertices, index = np.unique(np.reshape(quads, (-1, 3)), axis=0, return_inverse=True)
    return vertices, index.ravel()[corners.reshape(-1, 3)]
