"""The guide: it reads a state from the primed latents, and carries it on from the keys."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from miralib.arena import hud
from miralib.bodies import FIELDS, PLAYED, SCORE
from miralib.codec import CodecConfig
from miralib.config import config
from miralib.errors import MiraError
from miralib.guide.camera import Camera
from miralib.guide.contacts import ContactsConfig
from miralib.guide.driver import Driver
from miralib.guide.dynamics import Dynamics
from miralib.guide.lens import Lens, LensConfig
from miralib.guide.marks import Marks, MarksConfig
from miralib.guide.mirror import merged, mirrored_keys, mirrored_reading
from miralib.guide.network import NetworkConfig
from miralib.guide.reader import Reader, Reading
from miralib.guide.referee import Referee
from miralib.guide.scoreboard import COUNTDOWN, Progress, clock_seconds
from miralib.guide.sketch import BOARD, Sketch, seen, shown
from miralib.guide.tracker import Tracker, settled
from miralib.stream.conditioner import Unreadable
from miralib.stream.inputs import as_array
from miralib.world import WorldModel

ALIKE = 0.05  # latents whose values differ by less show the same picture
STOPPED = (
    "The frames that the guide was primed on end in a goal or its replay, where it cannot read the "
    "state. It goes on from the next kickoff."
)
NO_BALL = (
    "No view shows the ball in the frames that the guide was primed on, so its place is a guess. "
    "If a goal has just been scored, the guide does not know it."
)
BLURRED = (
    "The guide may have misread the scoreboard, which is blurred in the frames that primed it."
)


@config
class GuideConfig:
    reader: NetworkConfig  # from one view's latent to its car and the ball
    dynamics: NetworkConfig  # from a state and keys to the next state
    driver: NetworkConfig  # presses the keys of absent players
    tracker: NetworkConfig  # weighs the reader against the dynamics while a stream is primed
    cell: NetworkConfig = NetworkConfig(width=64, layers=2)  # the reader's, for each of its tokens
    referee: NetworkConfig | None = None  # spots goals. Without it no score is kept.
    marks: MarksConfig | None = None  # what the decoder is shown
    lens: LensConfig | None = None  # sharpens what the reader sees, against the primed frames
    contacts: ContactsConfig | None = None  # the shapes whose gaps the dynamics are told
    mirror: bool = False  # in play, it also tracks and moves the mirrored match, and averages

    def __post_init__(self) -> None:
        if self.marks and not self.referee:
            raise ValueError("marks show the scoreboard, and so need a referee")


class Belief(NamedTuple):
    state: Tensor  # [B, 5, FIELDS], at a latent's last frame
    held: Tensor  # bool [B, 4, rows, 9]: the keys that led to it
    progress: Progress | None = None  # the clock and the score, if the guide has a referee


class Guide(nn.Module):
    """A stream's `Conditioner`, whose memory is a `Belief`."""

    def __init__(self, cfg: GuideConfig, codec: CodecConfig, camera: Camera) -> None:
        super().__init__()
        self.cfg, self.camera = cfg, camera
        self.rows = rows = codec.time_stride
        self.seconds = rows / codec.fps
        self.reader = Reader(
            codec, cfg.reader.width, cfg.reader.layers, cfg.cell.width, cfg.cell.layers
        )
        self.dynamics = Dynamics(cfg.dynamics, rows, self.seconds, cfg.contacts)
        self.driver = Driver(cfg.driver.width, cfg.driver.layers, rows)
        self.tracker = Tracker(camera, cfg.tracker.width, cfg.tracker.layers, bool(cfg.lens))
        self.referee = (
            Referee(codec, cfg.referee.width, cfg.referee.layers) if cfg.referee else None
        )
        self.marks = cfg.marks and Marks(cfg.marks, codec, camera)
        self.lens = cfg.lens and Lens(cfg.lens, codec, camera)

    def read(self, z: Tensor, frames: np.ndarray | None = None) -> Reading:
        """What each of the latents `z` [B, T, 4, ...] shows, by itself.

        A lens looks at the uint8 `frames` [B, 4, F, H, W, 3] too, which end where `z` does.
        """
        reading = self.reader(z)
        if not self.lens:
            return reading
        latents, count = [], 0 if frames is None else frames.shape[2]
        for t in range(z.shape[1]):
            last, pair = count - 1 - self.rows * (z.shape[1] - 1 - t), None
            if frames is not None and last >= 0:
                pair = torch.from_numpy(frames[:, :, [max(last - 1, 0), last]]).to(z.device)
            latents.append(self.lens(Reading(*(part[:, t] for part in reading)), pair))
        return Reading(*(torch.stack(parts, 1) for parts in zip(*latents, strict=True)))

    def estimates(self, parts: Reading, keys: Tensor, absent: Tensor) -> tuple[Tensor, Tensor]:
        """The state [B, T, 5, FIELDS] at each latent that the reader has read, and the last keys.

        `keys` is bool [B, T, 4, rows, 9] and `absent` bool [B, T, 4]. A gradient goes back through
        the dynamics, so that an estimate is also judged by what follows from it.
        """
        readings = [Reading(*(part[:, t] for part in parts)) for t in range(keys.shape[1])]
        state, memory = self.tracker.first(readings[0])
        held = keys[:, 0] & ~absent[:, 0, :, None, None]
        luck, states = state.new_full((len(state), 4, 1), 0.5), []
        for t, reading in enumerate(readings):
            if t:
                before = Belief(settled(state), held)
                with torch.no_grad():
                    held = self._keys(before, keys[:, t], absent[:, t], luck)
                state, _ = self.dynamics(before.state, torch.cat([before.held, held], 2))
            state, memory = self.tracker(state, memory, reading)
            states.append(state)
        return torch.stack(states, 1), held

    def track(
        self, z: Tensor, keys: Tensor, absent: Tensor, frames: np.ndarray | None = None
    ) -> tuple[Tensor, Belief]:
        """The `estimates` for what it can `read`, and the belief after the last of them."""
        return self._follow(self.read(z, frames), keys, absent)

    def _follow(self, reading: Reading, keys: Tensor, absent: Tensor) -> tuple[Tensor, Belief]:
        if self.cfg.mirror:
            both = Reading(*map(torch.cat, zip(reading, mirrored_reading(reading), strict=True)))
            pressed = torch.cat([keys, mirrored_keys(keys)])
            states, held = self.estimates(both, pressed, absent.repeat(2, 1, 1))
            states, held = merged(states), held[: len(keys)]
        else:
            states, held = self.estimates(reading, keys, absent)
        states = settled(states.detach())
        return states, Belief(states[:, -1], held)

    def step(self, belief: Belief, keys: Tensor, absent: Tensor, luck: Tensor) -> Belief:
        """One latent on. Uniform `luck` [B, 4, 1] picks absent players' keys and kickoffs."""
        keys = self._keys(belief, keys, absent, luck)
        rows = torch.cat([belief.held, keys], 2)
        state = self.dynamics.step(belief.state, rows, luck[:, 0, 0], self.cfg.mirror)
        if belief.progress is None:
            return Belief(state, keys)
        state, progress = belief.progress.step(belief.state, state, self.rows)
        return Belief(state, keys, progress)

    def prime(
        self, z: Tensor, keys: Tensor, absent: Tensor, frames: np.ndarray | None = None
    ) -> tuple[Tensor, Belief]:
        if self.referee is None:
            states, belief = self.track(z, keys, absent, frames)
            return seen(states), belief
        reading, times = self.read(z, frames), torch.arange(z.shape[1], device=z.device)
        ruling = self.referee(z, frames, reading.cells.amax((2, 3)))
        stopped = ruling.stopped[:, -1:]
        alike = z[:, -1].std(1).mean((1, 2, 3)) < ALIKE
        if (alike & ~stopped[:, 0]).any():
            raise Unreadable(
                "The guide was primed on one picture for all four players, and needs the view of "
                "each. So the transformer plays without it."
            )
        # What came before a kickoff says nothing of it, so its first latent stands in for that.
        first = ((times + 1) * ruling.stopped).amax(1, keepdim=True).clamp(max=z.shape[1] - 1)
        since = torch.arange(len(z), device=z.device)[:, None], times.maximum(first)
        reading = Reading(*(part[since] for part in reading))
        keys = keys & (times >= first)[..., None, None, None]
        states, belief = self._follow(reading, keys, absent)
        unseen = (reading.cells.flatten(1).amax(1) < 0) & ~stopped[:, 0]
        troubles = {STOPPED: stopped.any(), NO_BALL: unseen.any(), BLURRED: ruling.doubtful}
        for message, happened in troubles.items():
            if happened and frames is not None:
                warnings.warn(message, stacklevel=1)
        state = torch.where(stopped[..., None], self.dynamics.kickoffs[0], belief.state)
        # The clock ticks between latents, since the decoder blends two digits within one.
        played = ruling.played // self.rows * self.rows + self.rows - 1
        progress = Progress.at(state, ruling.score, played, self.rows)
        boards = progress.shown(state, self.rows)[1][:, None].repeat(1, len(times), 1)
        boards[..., PLAYED] -= self.rows * times.flip(0)[:, None]
        progress = progress._replace(pause=stopped.float() * COUNTDOWN)
        return shown(states, boards, self.camera), Belief(state, belief.held, progress)

    def advance(
        self, memory: Belief, keys: Tensor, absent: Tensor, rngs: Sequence[torch.Generator]
    ) -> tuple[Tensor, Belief]:
        luck = torch.stack([torch.rand(4, 1, generator=rng) for rng in rngs]).to(keys.device)
        belief = self.step(memory, keys[:, 0], absent[:, 0], luck)
        if belief.progress is None:
            return seen(belief.state[:, None]), belief
        return shown(*belief.progress.shown(belief.state, self.rows), self.camera)[:, None], belief

    def for_decoder(self, states: Tensor) -> Tensor | None:
        return self.marks(states.transpose(1, 2).flatten(0, 1)) if self.marks else None

    def overlay(self, frames: np.ndarray, states: Tensor) -> None:
        """Paste a scoreboard that has a score of two digits. Matches have too few to learn from."""
        if self.referee is None:
            return
        for views, board in zip(frames, states[:, -1, 0, BOARD].cpu(), strict=True):
            if board[SCORE].max() >= 10:
                score = board[SCORE].clamp(max=99).long().tolist()
                hud.paste_scoreboard(views, score, int(clock_seconds(board[PLAYED])))

    def get_state(self, memory: Belief) -> np.ndarray:
        """A copy, float32 [5, FIELDS]."""
        return memory.state[0].cpu().numpy().copy()

    def set_state(self, memory: Belief, values: Any) -> Belief:
        state = as_array(values, "state")
        fits = state.shape == (5, FIELDS) and state.dtype.kind in "iuf"
        if not fits or not np.isfinite(state).all():
            raise MiraError(f"state must be finite numbers of shape [5, {FIELDS}].")
        return memory._replace(state=memory.state.new_tensor(state.astype(np.float32))[None])

    def _keys(self, belief: Belief, keys: Tensor, absent: Tensor, luck: Tensor) -> Tensor:
        chosen = self.driver.choose(belief.state, belief.held, luck)
        return torch.where(absent[..., None, None], chosen[:, :, None], keys)


def make_guide(cfg: GuideConfig, world: WorldModel) -> Guide:
    if not isinstance(world.conditioning, Sketch) or world.cfg.players != 4:
        raise MiraError("A guide needs a world model of four views that has a `sketch`.")
    if world.conditioning.cfg.scoreboard != bool(cfg.referee):
        raise MiraError("A guide has a `referee` if its sketch has a `scoreboard`, and only then.")
    return Guide(cfg, world.codec_cfg, world.conditioning.cfg.camera)
