"""What an agent on the table knows. It is all read from the player's own pictures."""

import numpy as np

from miralib.table.finder import find_bodies
from miralib.table.layout import KICKOFF, PIXEL

PUCK, OWN = 0, 1  # rows of `Sight.places`. The team-mate and the two opponents follow.
FEATURES = 30
PLACE_UNIT, STEP_UNIT = 20, 2  # in pixels, so that features are of about unit size
JUMP = 6  # pixels. No body goes this far in one step, except back to its kickoff spot.


class Sight:
    """It is shown the same N views at every step, each uint8 [48, 80, 3].

    A body that is not in a picture stays where it was last seen.
    """

    places: np.ndarray  # [N, 5, 2], in pixels. In every view its own team attacks to the right.
    seen: np.ndarray  # bool [N, 5]: whether each body is in the latest picture
    moves: np.ndarray  # [N, 5, 2], since the last look. A jump counts as no move.

    def __init__(self, views: np.ndarray) -> None:
        self.places = np.broadcast_to(np.divide(KICKOFF, PIXEL), (len(views), 5, 2))
        self.look(views)
        self.moves = np.zeros_like(self.places)

    def look(self, views: np.ndarray) -> None:
        found = find_bodies(views[None])[0]
        self.seen = np.isfinite(found[..., 0])
        found = np.where(self.seen[..., None], found, self.places)
        moves = found - self.places
        jumped = np.linalg.norm(moves, axis=-1, keepdims=True) > JUMP
        self.places, self.moves = found, np.where(jumped, 0, moves)

    def features(self) -> np.ndarray:
        """[N, 30]: places, moves, the others' offsets from its own disc, and the puck's bearing."""
        offsets = np.delete(self.places - self.places[:, [OWN]], OWN, 1)
        to_puck = offsets[:, [PUCK]]
        bearing = to_puck / np.linalg.norm(to_puck, axis=-1, keepdims=True).clip(1)
        parts = self.places / PLACE_UNIT, self.moves / STEP_UNIT, offsets / PLACE_UNIT, bearing
        return np.concatenate(parts, 1).reshape(-1, FEATURES).astype(np.float32)
