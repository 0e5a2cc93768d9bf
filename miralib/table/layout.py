"""The table's dimensions, keys and colours.

Places are measured from the centre spot, with x to the right and y down as player 0 sees them.
Body 0 is the puck, and body `1 + p` is player `p`.
"""

# It changes whenever a seed would give another match or other pictures, and is never the arena's.
WORLD_VERSION = "table-1"
FPS = 20
VIEW_SIZE = (48, 80)
TEAMS = (0, 0, 1, 1)

KEYS = ("W", "A", "S", "D", "LShiftKey", "Space")
UP, LEFT, DOWN, RIGHT, SPRINT, BLOW = range(len(KEYS))

# Lengths are whole numbers of this many to a pixel, so that every processor gets the same ones.
PIXEL = 4096
HALF_LENGTH, HALF_WIDTH = 38 * PIXEL, 22 * PIXEL  # inside the rail
CORNER = 10 * PIXEL  # the radius of the rail's corners
GOAL_HALF_WIDTH = HALF_WIDTH - CORNER  # a goal is all of the straight part of an end
PUCK_RADIUS, DISC_RADIUS = 5 * PIXEL, 6 * PIXEL
RADII = (PUCK_RADIUS, *[DISC_RADIUS] * 4)

# Each view is mirrored, by these signs of x and y, so that its player starts at the top left.
MIRRORS = ((1, 1), (1, -1), (-1, 1), (-1, -1))
KICKOFF = ((0, 0), *((-20 * PIXEL * sx, -14 * PIXEL * sy) for sx, sy in MIRRORS))
# Colours go by role. Each is near a corner of the RGB cube, so none is a mix of two others.
COLOURS = (
    (255, 255, 255),  # the puck
    (30, 110, 255),  # the view's own disc
    (20, 235, 120),  # its team-mate
    (255, 45, 60),  # the opponent who starts opposite
    (255, 210, 20),  # the other opponent
)
FLOOR, NEON = (14, 16, 38), (225, 50, 255)  # all else is a dim shade, or a mix of these two
# ROLES[view][body] is that body's colour in that view.
ROLES = tuple((0, *(1 + (player ^ view) for player in range(4))) for view in range(4))
