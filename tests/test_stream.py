import gc
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from miralib.codec import to_pixels, to_uint8
from miralib.errors import MiraError
from miralib.layers import Stack
from miralib.model import Opening, encode_clip
from miralib.stream import Runtime, Stream, engine
from miralib.stream.stream import Streams
from miralib.world import flow

pytestmark = pytest.mark.usefixtures("seeded")
NO_KEYS = np.zeros((4, 9), bool)


def alike(a, b):
    """Equal frames, but for a rare value that rounds the other way."""
    gap = np.abs(a.astype(int) - b)
    return a.shape == b.shape and gap.max() <= 1 and gap.mean() < 0.01


def run(stream, keys, absent=()):
    return np.concatenate([stream.step(rows, absent) for rows in keys], 1)


@torch.no_grad()
def uncached(model, keys, absent, seed):
    """The frames after the opening, with the whole past computed again for every sampling step."""
    world, sampling, opening = model.world, model.sampling, model.opening
    rng, shape = torch.Generator().manual_seed(seed), opening.z.shape[1:]
    keys = torch.cat([opening.keys, keys])
    absent = torch.cat([torch.zeros(opening.keys.shape[:2], dtype=torch.bool), absent])
    times, kept_at = (
        flow.linear_quadratic(sampling.steps, sampling.knee),
        1 - sampling.context_noise,
    )
    clean, context, previous = [], [], []

    def noise():
        return torch.randn(shape, generator=rng)

    for t in range(len(keys)):
        last = clean[-1] if clean else getattr(world, "start", 0)
        previous.append(last + sampling.previous_noise * noise())
        z = opening.z[t] if t < len(opening.z) else noise()
        for s, end in zip(times, times[1:], strict=False) if t >= len(opening.z) else ():
            v = world(
                torch.stack([*context, z])[None],
                torch.tensor([[kept_at] * t + [s]]),
                torch.tensor([[0.0] * t + [end - s]]),
                previous=torch.stack(previous)[None],
                keys=keys[None, : t + 1],
                absent=absent[None, : t + 1],
            )
            z = z + (end - s) * v[0, -1]
        clean.append(z)
        context.append(kept_at * z + (1 - kept_at) * noise())
    frames = to_uint8(model.codec.decode(torch.stack(clean, 1)))
    return frames[:, 2 * len(opening.z) :].numpy()


@pytest.mark.parametrize("kernels", ["reference", "torch", "numba"])
@pytest.mark.parametrize(
    "options, sampling",
    [
        ({}, {"steps": 1}),
        ({"players": 1, "previous": 1}, {"steps": 4, "context_noise": 0.3}),
        (tiny.EXTRAS, {"steps": 3, "knee": 0.2, "context_noise": 0.2, "previous_noise": 0.3}),
        ({"stack": {"layers": 3, "time_every": 2, "window": 4}}, {}),
        ({"stack": {"width": 36, "heads": 3, "kv_heads": 3, "window": 1, "registers": 2}}, {}),
    ],
)
def test_a_stream_equals_the_uncached_computation_also_after_its_rings_wrap(
    options, sampling, kernels
):
    model = replace(tiny.model(options=options, **sampling), runtime=Runtime(kernels=kernels))
    keys, absent = tiny.keys(9, model.players, 2), torch.rand(9, model.players) < 0.3
    stream = model.start(seed=5)
    steps = [stream.step(k, a.nonzero()[:, 0].tolist()) for k, a in zip(keys, absent, strict=True)]
    frames = np.concatenate(steps, 1)
    assert frames.shape == (model.players, 18, *tiny.SIZE, 3) and frames.dtype == np.uint8
    assert np.isin(frames, (0, 255)).mean() < 0.1 and stream.frames is steps[-1]
    assert alike(frames, uncached(model, keys, absent, 5))


def test_a_seed_gives_one_match_whatever_else_draws_or_streams():
    model, keys = tiny.model(), tiny.keys(3, 4, 2)
    state = torch.get_rng_state()
    alone = run(model.start(1), keys)
    assert torch.equal(torch.get_rng_state(), state)
    a, b = model.start(np.int64(1)), model.start(2)
    for t, rows in enumerate(keys):
        torch.rand(3)
        assert not alike(b.step(rows), alone[:, 2 * t : 2 * t + 2])
        assert np.array_equal(a.step(rows), alone[:, 2 * t : 2 * t + 2])


@pytest.mark.parametrize("row", [0, 1])
def test_a_key_changes_its_own_step_and_no_earlier_frame(row):
    model, keys = tiny.model(), tiny.keys(4, 4, 2)
    other = keys.clone()
    other[2, 1, row] ^= True
    a, b = run(model.start(), keys), run(model.start(), other)
    assert np.array_equal(a[:, :4], b[:, :4])
    assert not alike(a[:, 4:6], b[:, 4:6]) and not alike(a[:, 6:], b[:, 6:])


def test_the_keys_of_absent_players_are_ignored():
    model, keys = tiny.model(), tiny.keys(3, 4, 2)
    other = keys.clone()
    other[:, [1, 3]] ^= True
    frames = run(model.start(), keys, (1, 3))
    for absent in ([3, 1, 1], {1, 3}, range(1, 4, 2), np.array([1, 3]), torch.tensor([1, 3])):
        assert np.array_equal(run(model.start(), other, absent), frames)
    assert not alike(run(model.start(), other, [1]), run(model.start(), keys, [1]))
    assert not alike(model.start().step(NO_KEYS, [0]), model.start().step(NO_KEYS))


def test_one_row_is_held_over_both_frames_in_any_kind_of_array():
    model, held = tiny.model(), tiny.keys(4)
    wanted = model.start().step(torch.stack([held, held], 1))
    backwards, frozen = held.numpy()[::-1].copy()[::-1], held.numpy().copy()
    frozen.flags.writeable = False
    floats = held.float().requires_grad_()
    for keys in (held, held.numpy(), held.tolist(), held.long(), floats, backwards, frozen):
        assert np.array_equal(model.start().step(keys), wanted)


def test_memory_stays_flat():
    def tensors():
        gc.collect()
        return [x.untyped_storage().nbytes() for x in gc.get_objects() if type(x) is torch.Tensor]

    stream = tiny.model(steps=1).start()
    run(stream, tiny.keys(4, 4))
    early = tensors()
    run(stream, tiny.keys(40, 4))
    assert sorted(tensors()) == sorted(early)


def test_step_one_million_is_as_exact_as_step_ten(monkeypatch):
    model, keys = tiny.model(), tiny.keys(4, 4, 2)
    model = replace(model, opening=Opening(tiny.latents(8, 4), tiny.keys(8, 4, 2), None, 16))
    early, create = run(model.start(), keys), Stack.new_cache

    def late(*args):  # the opening is long enough for the empty slots to be forgotten
        return replace(create(*args), position=1_000_000)

    monkeypatch.setattr(Stack, "new_cache", late)
    assert alike(run(model.start(), keys), early)


# Priming


@pytest.fixture
def model(dino, monkeypatch):
    """It is primed with one call of the world model for each latent."""
    monkeypatch.setattr(engine, "PRIMED_TOKENS", 1)
    return tiny.model(dino)


def calls_of(model):
    calls = []
    model.world.register_forward_pre_hook(lambda _, x, rest: calls.append(rest), with_kwargs=True)
    return calls


def test_priming_shows_the_codecs_picture_of_the_last_two_frames(model):
    frames = tiny.frames(4, 6)
    with torch.no_grad():
        decoded = to_uint8(model.codec.decode(model.codec.encode(to_pixels(frames))))
    assert alike(model.stream(frames).frames, decoded[:, -2:].numpy())


def test_numpy_and_torch_prime_alike_and_are_left_unchanged(model):
    frames, keys = tiny.frames(4, 4), tiny.keys(4, 4)
    arrays = frames.numpy()[:, ::-1].copy()[:, ::-1], keys.numpy().astype(np.uint8)
    wanted = model.stream(frames, keys).step(NO_KEYS)
    assert np.array_equal(model.stream(*arrays).step(NO_KEYS), wanted)
    assert np.array_equal(arrays[0], frames) and np.array_equal(arrays[1], keys)


@pytest.mark.parametrize(
    "length, rows", [(1, [[0, 0]]), (2, [[0, 0]]), (3, [[0, 0], [0, 1]]), (4, [[0, 0], [1, 2]])]
)
def test_a_clip_of_any_length_ends_on_a_whole_latent(model, length, rows):
    frames, calls = tiny.frames(4, length), calls_of(model)
    model.stream(frames, torch.eye(9, dtype=torch.bool)[:length].expand(4, -1, -1))
    assert [call["keys"][0, 0, 0].int().argmax(-1).tolist() for call in calls] == rows
    assert not any(call["absent"].any() for call in calls)
    z, _ = encode_clip(model.codec, frames.numpy(), None, 9)
    last = frames[:, [max(length - 2, 0), length - 1]]
    assert tiny.close(z[-1], model.codec.encode(to_pixels(last))[:, 0])


def test_without_keys_everybody_is_absent_while_priming(model):
    calls = calls_of(model)
    stream = model.stream(tiny.frames(4, 4))
    assert len(calls) == 2 and all(call["absent"].all() for call in calls)
    stream.step(NO_KEYS)
    assert not calls[-1]["absent"].any()


@pytest.mark.parametrize("decoder_window", [2, 6])
def test_reading_only_the_end_of_a_long_clip_changes_nothing(model, monkeypatch, decoder_window):
    codec = tiny.codec(extractor=model.codec.cfg.extractor, decoder={"window": decoder_window})
    model, frames, keys = replace(model, codec=codec), tiny.frames(4, 30), tiny.keys(4, 30)
    noise = tiny.latents(1, 1, 4)  # the same for both, though one draws more often
    monkeypatch.setattr(Streams, "_noise", lambda self, count: noise.repeat(1, count, 1, 1, 1, 1))
    z, causes = encode_clip(codec, frames.numpy(), keys, 15)
    whole = Stream(codec, model.world, model.sampling, z, causes, 0)
    calls = calls_of(model)
    cut = model.stream(frames, keys)
    assert len(calls) < 15 and alike(cut.frames, whole.frames)
    assert alike(cut.step(NO_KEYS), whole.step(NO_KEYS))


@pytest.mark.parametrize("latents, at_a_time", [(1, 9), (7, 9), (7, 3), (6, 3), (4, 1)])
def test_priming_in_pieces_equals_priming_latent_by_latent(monkeypatch, latents, at_a_time):
    monkeypatch.setattr(engine, "PRIMED_TOKENS", at_a_time * 4 * 6)
    opening = Opening(tiny.latents(latents, 4), tiny.keys(latents, 4, 2), None, 2 * latents)
    model = replace(tiny.model(context_noise=0.2, previous_noise=0.3), opening=opening)
    a = model.start()
    monkeypatch.setattr(engine, "PRIMED_TOKENS", 1)
    b = replace(model, runtime=Runtime(kernels="reference")).start()
    keys = tiny.keys(3, 4, 2)
    assert alike(a.frames, b.frames) and alike(run(a, keys), run(b, keys))


# Batches


@pytest.mark.parametrize("kernels", ["reference", "torch", "numba"])
@pytest.mark.parametrize("options", [{}, tiny.EXTRAS])
def test_a_batch_of_rollouts_equals_its_streams(dino, options, kernels):
    model = replace(tiny.model(dino, options, context_noise=0.2), runtime=Runtime(kernels=kernels))
    frames, keys, seeds = tiny.frames(3, 4, 5), tiny.keys(3, 4, 13), [7, 0, 7]
    together = model.rollouts(frames, keys, seeds, absent=[2])
    assert together.shape == (3, 4, 8, *tiny.SIZE, 3)
    for clip, rows, seed, found in zip(frames, keys, seeds, together, strict=True):
        stream = model.stream(clip, rows[:, :5], seed)
        assert alike(found, run(stream, rows[:, 4:-1].split(2, 1), [2]))


@pytest.mark.parametrize(
    "clips, rows, seeds, cause",
    [
        ([2, 2], (2, 4, 4), [0], "a seed for each"),
        ([], (0, 4, 4), [], "one or more"),
        ([2], (1, 4, 2), [0], r"2 \+ n"),
        ([2], (1, 4, 5), [0], r"2 \+ n"),
        ([2], (1, 3, 4), [0], r"\[1, 4, 4, 9\]"),
        ([2, 4], (2, 4, 6), [0, 1], "same length"),
    ],
)
def test_a_bad_batch_is_refused(clips, rows, seeds, cause):
    with pytest.raises(MiraError, match=cause):
        tiny.model().rollouts([tiny.frames(4, n) for n in clips], tiny.keys(*rows), seeds)


# Bad input


@pytest.mark.parametrize(
    "keys, absent, cause",
    [
        (np.zeros(9), (), r"\[4, 2, 9\] or \[4, 9\], not \[9\]"),
        (np.zeros((4, 3, 9)), (), "shape"),
        (None, (), "shape"),
        ([[0] * 9] * 3 + [[0]], (), "NumPy or torch"),
        (np.full((4, 9), 0.5), (), "0 or 1"),
        (np.full((4, 9), np.nan), (), "0 or 1"),
        (np.full((4, 9), "W"), (), "0 or 1"),
        (NO_KEYS, [4], "players from 0 to 3"),
        (NO_KEYS, [-1], "absent"),
        (NO_KEYS, 1, "absent"),
        (NO_KEYS, np.array(1), "absent"),
        (NO_KEYS, None, "absent"),
        (NO_KEYS, "1", "absent"),
        (NO_KEYS, [1.0], "absent"),
        (NO_KEYS, [True, False, False, False], "absent"),
    ],
)
def test_a_bad_step_is_refused_and_leaves_the_stream_as_it_was(keys, absent, cause):
    model = tiny.model()
    stream = model.start()
    with pytest.raises(MiraError, match=cause):
        stream.step(keys, absent)
    assert np.array_equal(stream.step(NO_KEYS), model.start().step(NO_KEYS))


@pytest.mark.parametrize(
    "shape, dtype, keys, cause",
    [
        ((4, 2, 16, 24, 3), np.float32, None, "uint8"),
        ((4, 2, 3, 16, 24), np.uint8, None, r"\[4, T, 16, 24, 3\], not \[4, 2, 3, 16, 24\]"),
        ((1, 2, 16, 24, 3), np.uint8, None, "shape"),
        ((4, 0, 16, 24, 3), np.uint8, None, "shape"),
        ((4, 16, 24, 3), np.uint8, None, "shape"),
        ((), np.uint8, None, "shape"),
        ((4, 2, 16, 24, 3), np.uint8, np.zeros((4, 3, 9)), r"\[4, 2, 9\], not \[4, 3, 9\]"),
    ],
)
def test_a_bad_clip_is_refused_before_the_extractor_is_loaded(shape, dtype, keys, cause):
    with pytest.raises(MiraError, match=cause):
        tiny.model().stream(np.zeros(shape, dtype), keys)


@pytest.mark.parametrize("seed", [-1, 2**64, 0.5, None, "0"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(MiraError, match="seed"):
        tiny.model().start(seed)
