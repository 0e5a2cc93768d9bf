"""The rules: kickoffs, goals, replays, demolitions, the clock and the score."""

import math
from collections import deque
from random import Random
from typing import Any

import numpy as np

from miralib import bodies
from miralib.action_noise import Noise, noise_kinds
from miralib.arena import field, scene
from miralib.arena.bots import Bot, random_keys
from miralib.arena.looks import LOOKS, Textures, textures
from miralib.arena.physics import Physics, heading
from miralib.arena.rows import body_rows, physics_row
from miralib.errors import MiraError
from miralib.game import ARENA, Event, check_keys, check_seed
from miralib.keys import KEYS

MATCH_SECONDS = 300  # then overtime, which goes on for as long as the match is stepped
# In frames. They are short so that most of a dataset is play.
COUNTDOWN, CELEBRATION, REPLAY, RESPAWN = 10, 20, 40, 30
KICKOFF_SPOTS = ((-1500, 2000), (1500, 2000), (-450, 2800), (450, 2800), (0, 3300))


class Match:
    """A two-a-side match: an exact function of its seed and of the keys given to `step`."""

    game = ARENA

    def __init__(self, seed: int, noise: bool = True) -> None:
        self.seed, self.frame, self._with_noise = check_seed(seed), 0, noise
        self._rng = Random(self.seed)
        self.arena = self._rng.choice(list(LOOKS))
        self.noise = noise_kinds(self._rng, 4, noise)
        self.events: list[Event] = []
        self.score = [0, 0]
        self._bots = [Bot(car, Random(self._rng.random())) for car in range(4)]
        self._noise = [Noise(kind, Random(self._rng.random()), random_keys) for kind in self.noise]
        self._physics = Physics()
        self._played = 0  # frames for which the clock has run
        self._history: list[bytes] = []
        self._recent: deque[scene.Scene] = deque(maxlen=REPLAY + CELEBRATION // 2)
        self._kick_off()
        self._observe()

    def bot_keys(self) -> np.ndarray:
        """Bool [4, 9]: what the bots, noise included, hold down at this frame."""
        return self._keys.copy()

    def noisy(self) -> np.ndarray:
        """Bool [4]: whose row of `bot_keys` is noise."""
        return np.array([noise.active for noise in self._noise])

    def step(self, keys: np.ndarray | None = None) -> None:
        """Go on by one frame with bool `keys` [4, 9] held down, or with the bots' keys."""
        keys = self._keys if keys is None else check_keys(keys, self._keys.shape)
        self._history.append(keys.tobytes())
        self.frame += 1
        age = self.frame - self._phase_start
        if self._phase == "countdown":
            if age == COUNTDOWN:
                self._enter("play", "KickoffEnded")
        elif self._phase == "replay":
            if age == REPLAY:
                self.events.append(Event("GoalReplayEnded", self.frame))
                self._kick_off()
        else:
            self._simulate(keys)
            if self._phase == "play":
                self._played += 1
                self._check_goal()
            elif age >= CELEBRATION and self.frame % 2 == 0:  # cuts fall between latent frames
                self._enter("replay", "GoalReplayStarted")
        self._observe()

    def branch(self, frame: int | None = None) -> "Match":
        """An independent copy of this match as it was at `frame` (default: now).

        It is played again from the seed, since a copy of RocketSim's state leaves out its contacts.
        """
        frame = self.frame if frame is None else frame
        if not isinstance(frame, int | np.integer) or not 0 <= frame <= self.frame:
            raise MiraError(f"Cannot branch at frame {frame}: the match has 0 to {self.frame}.")
        other = type(self)(self.seed, self._with_noise)
        for row in self._history[:frame]:
            other.step(np.frombuffer(row, bool).reshape(4, len(KEYS)))
        return other

    def render(self, size: tuple[int, int] = field.VIEW_SIZE) -> np.ndarray:
        """The four players' views, uint8 [4, H, W, 3]."""
        return self.render_with_masks(size)[0]

    def render_with_masks(
        self, size: tuple[int, int] = field.VIEW_SIZE
    ) -> tuple[np.ndarray, np.ndarray]:
        """The views, and uint8 labels [4, H, W]: 0 scenery, 1 ball, 2 to 5 the cars, 6 the HUD."""
        clock, replay = abs(MATCH_SECONDS - self._played // field.FPS), self._phase == "replay"
        return scene.draw(self._shown(), self._textures(), size, self.score, clock, replay)

    def physics_row(self) -> dict[str, Any]:
        """This frame's state, as a row of the dataset format."""
        return physics_row(self.state, self.score, MATCH_SECONDS - self._played / field.FPS)

    @property
    def phase(self) -> str:
        """One of "countdown", "play", "goal" and "replay"."""
        return self._phase

    @property
    def ball_shown(self) -> bool:
        return self._phase != "goal"

    @property
    def cameras(self) -> np.ndarray:
        """[4]: where each chase camera points, in radians."""
        return self._yaw.copy()

    def bodies(self) -> np.ndarray:
        """This frame's state as `miralib.bodies` lays it out, float32 [5, FIELDS]."""
        since = {1 + car: frame for car, frame in self._wrecked.items()}
        if self._phase == "goal":
            since[0] = self._phase_start
        rows = body_rows(self.state, self._yaw, self._turn * field.FPS)
        for body, frame in since.items():
            rows[body, bodies.AWAY] = (self.frame - frame + 1) / field.FPS
            rows[body, bodies.VELOCITY] = 0
        if 0 in since:
            rows[0, bodies.POSITION] = self._goal / bodies.UNIT
        return rows

    def board(self) -> np.ndarray:
        """This frame's scoreboard as `miralib.bodies` lays it out, float32 [FIELDS]."""
        row = np.zeros(bodies.FIELDS, np.float32)
        row[bodies.SCORE], row[bodies.PLAYED] = self.score, self._played
        row[bodies.REPLAYING] = self._phase == "replay"
        return row

    @property
    def shown_frame(self) -> int:
        """The frame whose state the views show: this one, or in a replay an earlier one."""
        return self._shown().frame

    def _shown(self) -> scene.Scene:
        if self._phase != "replay":
            return self._recent[-1]
        return self._recent[min(self.frame - self._phase_start, len(self._recent) - 1)]

    def _textures(self) -> Textures:
        return textures(self.arena)

    def _enter(self, phase: str, event: str) -> None:
        self._phase, self._phase_start = phase, self.frame
        self.events.append(Event(event, self.frame))

    def _kick_off(self) -> None:
        self._enter("countdown", "KickoffStarted")
        self._physics.place_ball(0, 0)
        spots = self._rng.sample(KICKOFF_SPOTS, 2)
        self._yaw = np.zeros(4)  # where each chase camera points
        self._turn = np.zeros(4)  # and how far it turned in the last frame
        for car, team in enumerate(field.TEAMS):
            x, y = ((2 * team - 1) * value for value in spots[car % 2])
            self._place(car, x, y)
            self._noise[car].restart()
        self._wrecked: dict[int, int] = {}  # car: the frame of its demolition
        self._blasts: list[scene.Blast] = []
        self._recent.clear()
        self.state = self._physics.snapshot()

    def _place(self, car: int, x: float, y: float) -> None:
        self._yaw[car] = math.atan2(-y, -x)
        self._physics.place_car(car, x, y, self._yaw[car])

    def _simulate(self, keys: np.ndarray) -> None:
        self._physics.step(keys)
        for car, frame in list(self._wrecked.items()):
            if self.frame - frame >= RESPAWN:
                del self._wrecked[car]
                self._place(car, 3000.0 * (car % 2) - 1500, 3300.0 * (2 * field.TEAMS[car] - 1))
        now = self.state = self._physics.snapshot()
        for car in range(4):
            if now.attacker[car] >= 0 and car not in self._wrecked:
                self._wrecked[car] = self.frame
                self.events.append(Event("Demolition", self.frame))
                self._blasts.append(
                    scene.Blast(now.position[1 + car], 450, (255, 190, 60), self.frame)
                )
            turn = math.remainder(heading(now.axes[1 + car]) - self._yaw[car], math.tau)
            upright = now.axes[1 + car, 2, 2] > 0.7  # the camera does not follow a flip
            self._turn[car] = min(max(0.3 * turn, -0.16), 0.16) if upright else 0
        self._yaw += self._turn

    def _check_goal(self) -> None:
        ball = self.state.position[0]
        if abs(ball[1]) > field.HALF_LENGTH + field.BALL_RADIUS:
            team = int(ball[1] < 0)
            self.score[team] += 1
            self._enter("goal", "GoalScored")
            self._goal = ball
            self._blasts.append(scene.Blast(ball, 1500, field.TEAM_COLOURS[team], self.frame))

    def _choose_keys(self) -> np.ndarray:
        pairs = zip(self._bots, self._noise, strict=True)
        return np.array([noise.apply(bot.keys(self.state)) for bot, noise in pairs])

    def _observe(self) -> None:
        """Keep this frame for the renderer, and let the bots choose their keys."""
        if self._phase != "replay":
            self._blasts = [b for b in self._blasts if self.frame - b.frame < scene.BLAST_FRAMES]
            shown = self.state, self.cameras, self.ball_shown, tuple(self._blasts), self.frame
            self._recent.append(scene.Scene(*shown))
        if self._phase in ("play", "goal"):
            self._keys = self._choose_keys()
        else:
            self._keys = np.zeros((4, len(KEYS)), bool)
            for noise in self._noise:
                noise.active = False
