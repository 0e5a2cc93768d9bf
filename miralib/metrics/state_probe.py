"""The game-state probe: read the ball and the players from the world model's last layer.

A state is [5, V], for the ball and then each player. In the arena V is 10: the position, the
rotation as a quaternion (x, y, z, w) with w of 0 or more, and the velocity, in Unreal units. On
the table V is 4: the position and the velocity, in pixels. The names are the dataset format's, in
which the puck is the ball and the discs are cars.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import trange

from miralib.config import Count, config
from miralib.data import Clip, record
from miralib.data.checks import whole
from miralib.data.generate import match_seed
from miralib.disk_cache import cached
from miralib.errors import MiraError
from miralib.game import ARENA, TABLE, Match, game_of
from miralib.metrics.activations import encode, plain, velocity
from miralib.metrics.clips import CONTEXT
from miralib.model import Model, load_weights
from miralib.training import loop
from miralib.training.optimiser import FitConfig
from miralib.world import flow

POSITION, ROTATION, VELOCITY = slice(0, 3), slice(3, 7), slice(7, 10)
BODIES, VALUES, HIDDEN = 5, 10, 1024
# Where each quantity lies in a body's values, by how many those are.
PARTS = {
    VALUES: {"position": POSITION, "rotation": ROTATION, "velocity": VELOCITY},
    4: {"position": slice(0, 2), "velocity": slice(2, 4)},
}
# A body's values, the means of a view, and the probe's hidden width. With so few examples, three
# layers read the table worse than one does.
SHAPES: dict[str, tuple[int, int, int]] = {ARENA: (VALUES, 1, HIDDEN), TABLE: (4, 3, 0)}
DATA_SEED = 7  # the world model trains on dataset 0
CLIPS_A_MATCH, LATENTS, GAP = 8, 4, 24  # a match gives clips of 4 latents, 24 frames apart
BATCH = 128
PENALTIES = [10.0**power for power in range(-1, 7)]  # on a linear probe's squared weights


def true_states(clip: Clip) -> np.ndarray:
    """Float32 [T, 5, V], one for each frame."""
    if clip.physics is None:
        raise MiraError("This needs a clip with physics rows, which hold the true state.")
    fields = {"location": "xyz", "rotation": "xyzw", "velocity": "xyz"}
    if "rotation" not in clip.physics[0]["cars"][0]:  # a disc has no front, and stays on the floor
        fields = {"location": "xy", "velocity": "xy"}
    rows = [
        [[body[name][axis] for name, axes in fields.items() for axis in axes] for body in bodies]
        for bodies in ([row["ball"], *row["cars"]] for row in clip.physics)
    ]
    states = np.array(rows, np.float32)
    if "rotation" in fields:
        rotation = states[..., ROTATION]
        rotation[rotation[..., 3] < 0] *= -1  # q and -q are one rotation
    return states


def errors(read: np.ndarray, truth: np.ndarray) -> dict[str, np.ndarray]:
    """How far states [..., 5, V] are from the `truth`, each [...]. Those of the cars are means.

    Positions and velocities are off by a distance, and rotations by an angle in degrees.
    """
    parts, found = PARTS[truth.shape[-1]], {}
    for quantity in ("position", "velocity"):
        off = np.linalg.norm((read - truth)[..., parts[quantity]], axis=-1)
        found[f"ball_{quantity}"], found[f"car_{quantity}"] = off[..., 0], off[..., 1:].mean(-1)
    if "rotation" in parts:
        q, true = read[..., 1:, ROTATION], truth[..., 1:, ROTATION]
        cosine = abs((q * true).sum(-1)) / np.linalg.norm(q, axis=-1).clip(1e-9)
        found["car_rotation"] = np.degrees(2 * np.arccos(cosine.clip(0, 1))).mean(-1)
    return dict(sorted(found.items()))


def pool(model: Model, tokens: Tensor) -> Tensor:
    """Tokens [B, T, P, cells, width] to features [B, T, F]: each view's mean, as in the paper.

    A view of the table always holds the same five bodies, so its mean hardly changes as they move.
    There it also gets two means that are weighted by a token's row and by its column.
    """
    means = [tokens.mean(3)]
    if model.game == TABLE:
        places = torch.cartesian_prod(*(torch.linspace(-1, 1, n) for n in model.codec.cfg.grid))
        cells = tokens[:, :, :, : len(places)]  # without any registers
        means += [(weights[:, None] * cells).mean(3) for weights in places.T.to(tokens)]
    return torch.cat(means, -1).flatten(2)


@contextmanager
def pooled(model: Model) -> Iterator[list[Tensor]]:
    """A list that gets the `pool` of each pass's last layer."""
    passes: list[Tensor] = []
    with model.world.stack.register_forward_hook(
        lambda _stack, _inputs, tokens: passes.append(pool(model, tokens).float().cpu())
    ):
        yield passes


@torch.no_grad()
def real_features(model: Model, clip: Clip, seed: int = 0) -> Tensor:
    """[latents, F], as the model reads a real clip with the noise that a stream adds."""
    model, rng = plain(model), torch.Generator().manual_seed(seed)
    z, keys = encode(model, clip)
    noise, blur = torch.randn((2, *z.shape), generator=rng).to(z)
    tau = z.new_full(z.shape[:2], 1 - model.sampling.context_noise)
    with pooled(model) as passes:
        field = velocity(model, z + model.sampling.previous_noise * blur, keys)
        field(flow.interpolate(noise, z, tau), tau, 0 * tau)
    return passes[0][0]


def rollout_features(model: Model, clip: Clip, seed: int = 0) -> tuple[Tensor, np.ndarray]:
    """Prime on the first CONTEXT frames of `clip`, and draw the rest with its keys.

    The result is the features [latents, F] of the passes in which the model remembers each
    latent that it has drawn, and the frames of those, uint8 [P, T - CONTEXT, H, W, 3].
    """
    stride, length = model.codec.cfg.time_stride, clip.keys.shape[1]
    if length <= CONTEXT or (length - CONTEXT) % stride:
        raise MiraError(
            f"The clip must have {CONTEXT} frames and then a multiple of {stride}, not {length}."
        )
    stream = plain(model).stream(clip.frames[:, :CONTEXT], clip.keys[:, :CONTEXT], seed)
    features, frames = [], []
    for row in range(CONTEXT - 1, length - 1, stride):
        with pooled(model) as passes:
            frames.append(stream.step(clip.keys[:, row : row + stride]))
            stream.remember_latest()
        features.append(passes[-1][0, 0])
    return torch.stack(features), np.concatenate(frames, 1)


class StateProbe(nn.Module):
    """The paper's three layers, between fixed scales that give features and states unit size.

    With no `hidden` width it is one linear layer.
    """

    feature_mean: Tensor
    feature_std: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self, features: int, bodies: int = BODIES, hidden: int = HIDDEN, values: int = VALUES
    ) -> None:
        super().__init__()
        self.layers: nn.Module
        if hidden:
            self.layers = nn.Sequential(
                *(nn.Dropout(0.2), nn.Linear(features, hidden), nn.GELU()),
                *(nn.Dropout(0.2), nn.Linear(hidden, hidden), nn.GELU()),
                nn.Linear(hidden, bodies * values),
            )
        else:
            self.layers = nn.Linear(features, bodies * values)
        for name in ("feature_mean", "feature_std"):
            self.register_buffer(name, torch.ones(features))
        for name in ("mean", "std"):
            self.register_buffer(name, torch.ones(bodies, values))

    def forward(self, features: Tensor) -> Tensor:
        """[..., F] to states [..., 5, V]."""
        guess = self.layers((features - self.feature_mean) / self.feature_std)
        return self.mean + self.std * guess.unflatten(-1, self.mean.shape)

    def loss(self, features: Tensor, states: Tensor) -> Tensor:
        return F.mse_loss(self(features) / self.std, states / self.std)

    @torch.no_grad()
    def read(self, features: Tensor) -> np.ndarray:
        return self(features).numpy()


def examples(model: Model, matches: int) -> tuple[Tensor, Tensor]:
    """Features [N, F] of real latents, and their last frames' states, match by match."""
    game = game_of(model, "The state probe")
    features: list[Tensor] = []
    stride, states = model.codec.cfg.time_stride, []
    for number in trange(matches, desc="state probe", leave=False):
        match = game.match(match_seed(DATA_SEED, number), True)
        for _ in range(CLIPS_A_MATCH):
            clip = _next_play(match, LATENTS * stride, model)
            # The first latent has no past, which a stream's latents always have.
            features.append(real_features(model, clip, len(features))[1:])
            states.append(torch.from_numpy(true_states(clip)[stride - 1 :: stride][1:]))
    return torch.cat(features), torch.cat(states)


def _next_play(match: Match, frames: int, model: Model) -> Clip:
    while True:
        for _ in range(GAP):
            match.step()
        if match.phase == "play":
            clip = record(match, frames, model.size)
            if match.phase == "play":
                views, keys = clip.frames[: model.players], clip.keys[: model.key_streams]
                return Clip(views, keys, None, clip.physics, clip.fps)


@config
class EpochSchedule(FitConfig):
    epochs: Count  # of equal length. The rate falls after each, in a line towards 0.

    def schedule(self, step: int) -> float:
        return 1 - (step * self.epochs // self.steps) / self.epochs


def fit(
    features: Tensor, states: Tensor, epochs: int = 20, seed: int = 0, hidden: int = HIDDEN
) -> StateProbe:
    """Learn from seven eighths of the examples, and keep the epoch that is best on the rest.

    A linear probe is solved for, and the rest chooses its penalty.
    """
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        probe = StateProbe(features.shape[1], states.shape[1], hidden, states.shape[2])
        probe.feature_std, probe.feature_mean = torch.std_mean(features, 0)
        probe.feature_std += 1e-6
        probe.mean = states.mean(0)
        for part in PARTS[states.shape[2]].values():  # one scale for each, so that distances count
            probe.std[:, part] = (states - probe.mean)[..., part].square().mean().sqrt() + 1e-6
        if hidden:
            return _best_epoch(probe, features, states, epochs)
        return _best_ridge(probe, features, states)


@torch.no_grad()
def _best_ridge(probe: StateProbe, features: Tensor, states: Tensor) -> StateProbe:
    x = ((features - probe.feature_mean) / probe.feature_std).double()
    y, cut = ((states - probe.mean) / probe.std).flatten(1).double(), len(features) * 7 // 8
    u, s, vh = torch.linalg.svd(x[:cut], full_matrices=False)
    fits = [vh.T * (s / (s**2 + penalty)) @ (u.T @ y[:cut]) for penalty in PENALTIES]
    # Velocities are harder to read than positions, so each value takes its own best.
    best = torch.stack([(x[cut:] @ w - y[cut:]).square().mean(0) for w in fits]).argmin(0)
    weight = torch.stack([fits[n][:, value] for value, n in enumerate(best.tolist())])
    probe.layers.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight))})
    return probe


def _best_epoch(probe: StateProbe, features: Tensor, states: Tensor, epochs: int) -> StateProbe:
    cut, least, best = len(features) * 7 // 8, torch.inf, probe

    def losses(rng: Tensor) -> Iterator[tuple[Tensor, loop.Report]]:
        """On one run of random numbers, as for the recorded results. `loop.fit` seeds each step."""
        nonlocal least, best
        torch.set_rng_state(rng)
        for _ in range(epochs):
            for batch in torch.randperm(cut).split(BATCH):
                loss, rng = (
                    probe.train().loss(features[batch], states[batch]),
                    torch.get_rng_state(),
                )
                yield loss, {"loss": loss.detach()}
                torch.set_rng_state(rng)
            if (held_out := probe.eval().loss(features[cut:], states[cut:]).item()) < least:
                least, best = held_out, deepcopy(probe)

    steps, updates = epochs * -(-cut // BATCH), losses(torch.get_rng_state())
    cfg = EpochSchedule(steps=steps, epochs=epochs, batch=BATCH, clip_norm=1e9, ema=0)
    adam = torch.optim.AdamW(probe.parameters(), 1e-3, weight_decay=0.1, fused=True)
    loop.fit(probe, lambda _: next(updates), cfg, solvers=[adam], monitor=loop.Monitor(bar=False))
    next(updates, None)  # judges the last epoch
    return best


class Probes(NamedTuple):
    true: StateProbe
    shuffled: StateProbe  # the control: it learnt from other examples' states


def state_probes(model: Model, matches: int = 48) -> Probes:
    """The probes of `model`. They are fitted on the first call, and kept under `home()`."""
    values, means, hidden = SHAPES[game_of(model, "The state probe").name]
    features = means * model.players * model.world.cfg.stack.width
    make = partial(_fitted, plain(model), whole("matches", matches, 1), hidden)
    (path,) = cached("state_probes", make, [0])
    with torch.random.fork_rng(devices=[]):
        probes = Probes(*(StateProbe(features, BODIES, hidden, values) for _ in "ab"))
    load_weights(nn.ModuleList(probes).eval(), path)
    return probes


def _fitted(model: Model, matches: int, hidden: int, seed: int) -> dict[str, Tensor]:
    features, states = examples(model, matches)
    order = torch.randperm(len(states), generator=torch.Generator().manual_seed(seed))
    probes = (fit(features, x, seed=seed, hidden=hidden) for x in (states, states[order]))
    return nn.ModuleList(probes).state_dict()


class Reading(NamedTuple):
    """What became of one clip after its first CONTEXT frames. States are [latents, 5, V]."""

    truth: np.ndarray
    states: dict[str, np.ndarray]  # by arm
    frames: np.ndarray  # of the rollout, uint8 [P, T - CONTEXT, H, W, 3]


def read_state(model: Model, probes: Probes, clip: Clip, seed: int = 0) -> Reading:
    """The states that the probe reads in a "rollout" and in the "real" clip, and three baselines.

    They are a "frozen" clip, in which the last real frame stays and only the keys go on, the probe
    that learnt "shuffled" labels, on the real clip, and the "mean" state.
    """
    stride = model.codec.cfg.time_stride
    truth = true_states(clip)[CONTEXT + stride - 1 :: stride]
    drawn, frames = rollout_features(model, clip, seed)
    held = clip.frames[:, np.arange(clip.keys.shape[1]).clip(max=CONTEXT - 1)]
    clips = clip, Clip(held, clip.keys, None, None, clip.fps)
    real, frozen = (real_features(model, each, seed)[-len(truth) :] for each in clips)
    states = {
        "rollout": probes.true.read(drawn),
        "real": probes.true.read(real),
        "frozen": probes.true.read(frozen),
        "shuffled": probes.shuffled.read(real),
        "mean": np.broadcast_to(probes.true.mean.numpy(), truth.shape),
    }
    return Reading(truth, states, frames)


def state_errors(readings: Sequence[Reading]) -> dict[str, dict[str, np.ndarray]]:
    """`errors` [clips, latents] by arm and measure, for readings of one length."""
    truth = np.stack([reading.truth for reading in readings])
    return {
        arm: errors(np.stack([reading.states[arm] for reading in readings]), truth)
        for arm in readings[0].states
    }
