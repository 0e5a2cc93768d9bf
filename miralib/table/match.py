"""The rules: kickoffs, the clock and goals. The picture shows all that decides what comes next."""

import pickle
from random import Random
from typing import Any

import numpy as np

from miralib.action_noise import Noise, noise_kinds
from miralib.game import TABLE, Event, check_keys, check_seed
from miralib.table import drawing, physics
from miralib.table.bots import Bot, random_keys
from miralib.table.layout import BLOW, FPS, KICKOFF, PIXEL, TEAMS, VIEW_SIZE
from miralib.table.physics import Body

# In frames. A round ends with a goal's celebration, or else with a curtain when its time is up.
ROUND, CELEBRATION, CURTAIN = 12 * FPS, 16, 8
NUDGES = [(x, y) for x in range(-5, 6) for y in range(-5, 6) if x * x + y * y == 25]  # in tenths


class Match:
    """A two-a-side match: an exact function of its seed and of the keys given to `step`."""

    game = TABLE
    arena: str = TABLE
    phase: str  # "play", and then "goal" or "time"
    _age: int  # the frames for which the phase has shown
    _clock: int  # the frames left in the round

    def __init__(self, seed: int, noise: bool = True) -> None:
        self.seed, self.frame = check_seed(seed), 0
        rng = Random(self.seed)
        self.noise = noise_kinds(rng, 4, noise)
        self.events: list[Event] = []
        self.score = [0, 0]
        self._bots = [Bot(player, Random(rng.getrandbits(64))) for player in range(4)]
        self._noise = [Noise(kind, Random(rng.getrandbits(64)), random_keys) for kind in self.noise]
        self._kick_off()
        self._choose_keys()

    def bot_keys(self) -> np.ndarray:
        """Bool [4, 6]: what the bots, noise included, hold down at this frame."""
        return self._keys.copy()

    def noisy(self) -> np.ndarray:
        """Bool [4]: whose row of `bot_keys` is noise."""
        return np.array([noise.active for noise in self._noise])

    def step(self, keys: np.ndarray | None = None) -> None:
        """Go on by one frame with bool `keys` [4, 6] held down, or with the bots' keys."""
        held = (self._keys if keys is None else check_keys(keys, self._keys.shape)).tolist()
        self.frame += 1
        physics.advance(self.bodies, held, puck_held=self.phase == "goal")
        self._blowing = [row[BLOW] for row in held]
        self._age += 1
        if self.phase == "play":
            self._clock -= 1
            if physics.in_goal(self.bodies[0]):
                self.score[self.bodies[0].x < 0] += 1
                self.events.append(Event("GoalScored", self.frame))
                self.phase, self._age = "goal", 1
            elif not self._clock:
                self.phase, self._age = "time", 1
        elif self._age > (CELEBRATION if self.phase == "goal" else CURTAIN) and self.frame % 2 == 0:
            self._kick_off()  # on an even frame, so that the cut falls between latent frames
        self._choose_keys()

    def branch(self) -> "Match":
        """An independent copy, bots included."""
        return pickle.loads(pickle.dumps(self))  # which is far quicker than deepcopy

    def nudged(self, seed: int = 0) -> "Match":
        """A branch in which each body is half a pixel away, in a direction drawn from `seed`."""
        other, rng = self.branch(), Random(check_seed(seed))
        for body in other.bodies:
            x, y = rng.choice(NUDGES)
            body.x += physics.divide(x * PIXEL, 10)
            body.y += physics.divide(y * PIXEL, 10)
        return other

    def places(self) -> np.ndarray:
        """[5, 2]: x and y of the puck and the players, in pixels from the centre spot."""
        return np.array([(body.x, body.y) for body in self.bodies]) / PIXEL

    def render(self, size: tuple[int, int] = VIEW_SIZE) -> np.ndarray:
        """The four players' views, uint8 [4, H, W, 3]."""
        return self.render_with_masks(size)[0]

    def render_with_masks(self, size: tuple[int, int] = VIEW_SIZE) -> tuple[np.ndarray, np.ndarray]:
        """The views, and uint8 labels [4, H, W]: 0 scenery, 1 the puck, 2 to 5 the players."""
        clock = drawing.WIDTH * self._clock // ROUND
        wave = drawing.WIDTH * self._age // CELEBRATION if self.phase == "goal" else 0
        curtain = drawing.HEIGHT // 2 * self._age // (CURTAIN + 1) if self.phase == "time" else 0
        return drawing.draw(self.bodies, self._blowing, clock, wave, curtain, size)

    def physics_row(self) -> dict[str, Any]:
        """This frame's state as a row of the dataset format, in pixels and seconds."""
        puck, *discs = map(_body_row, self.bodies)
        game = {
            "time_remaining": self._clock / FPS,
            "score_blue": self.score[0],
            "score_orange": self.score[1],
            "is_overtime": False,
        }
        cars = [
            {"player_id": player, "team": TEAMS[player], **disc, "attacker_player_id": -1}
            for player, disc in enumerate(discs)
        ]
        still = {
            "rotation": {"x": 0.0, "y": 0.0, "z": 0.0, "w": 1.0},
            "angular_velocity": {"x": 0.0, "y": 0.0, "z": 0.0},
        }
        return {"game": game, "ball": puck | still, "cars": cars}

    def _kick_off(self) -> None:
        """Always the same picture, so a model that has lost a body gets it back."""
        self.bodies = [Body(x, y) for x, y in KICKOFF]
        self.phase, self._age, self._clock = "play", 0, ROUND
        self._blowing = [False] * 4
        self.events += [Event("KickoffStarted", self.frame), Event("KickoffEnded", self.frame)]
        for noise in self._noise:
            noise.restart()

    def _choose_keys(self) -> None:
        pairs = zip(self._bots, self._noise, strict=True)
        self._keys = np.array([noise.apply(bot.keys(self.bodies)) for bot, noise in pairs])


def _body_row(body: Body) -> dict[str, Any]:
    def vector(x: int, y: int) -> dict[str, float]:
        return {"x": round(x / PIXEL, 3), "y": round(y / PIXEL, 3), "z": 0.0}

    return {"location": vector(body.x, body.y), "velocity": vector(FPS * body.vx, FPS * body.vy)}
