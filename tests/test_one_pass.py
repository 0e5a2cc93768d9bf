"""What a reader changes is what trains and what plays, at the widths of the cpu scale."""

import copy
import gc
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace

import gymnasium
import numpy as np
import pytest
import tiny
import torch

import miralib
from miralib.envs import ParallelWorldEnv
from miralib.kernels import plain
from miralib.layers import Block, stack
from miralib.layers.stack import SwiGLU
from miralib.stream import Runtime, cuda
from miralib.stream.recording import Unrecordable, record
from miralib.training import load_recipe
from miralib.training.loop import fit
from miralib.training.optimiser import FitConfig
from miralib.world import flow, objective

pytestmark = [pytest.mark.usefixtures("seeded"), pytest.mark.filterwarnings("ignore:kernels/plain")]
KEYS = np.eye(4, 9, dtype=bool)


@pytest.fixture
def model():
    return tiny.model(options=tiny.EXTRAS | {"stack": asdict(load_recipe("cpu").world.stack)})


def is_replayed(stream):
    """Whether a step enters none of the modules."""
    entered = []
    sys.setprofile(lambda frame, *_: entered.append(frame.f_code is Block.forward.__code__))
    try:
        stream.step(KEYS)
    finally:
        sys.setprofile(None)
    return not any(entered)


def gap(a, b):
    return np.abs(a.astype(int) - b).mean()


class Halved(Block):
    def forward(self, x, c, context):
        return (x + super().forward(x, c, context)) / 2


def subclass(world, patch):
    patch.setattr(world.stack.blocks[1], "__class__", Halved)


def hook(world, patch):
    world.stack.blocks[1].mlp.up.register_forward_hook(lambda _, x, y: 2 * y)


def zeros(world, patch):
    patch.setattr(Block, "forward", lambda self, x, c, context: 0 * x)


def swiglu(world, patch):
    patch.setattr(SwiGLU, "forward", lambda self, x: self.out(self.up(x).chunk(2, -1)[0].relu()))


def one_instance(world, patch):
    patch.setattr(world.stack.blocks[0].space, "forward", lambda x, turn: x)


def operation(world, patch):
    patch.setattr(plain, "merge_heads", lambda y, gates: y.transpose(1, 2).flatten(2))


def attribute(world, patch):
    patch.setattr(world.stack.blocks[0], "timed", False)


def module(world, patch):
    world.stack.blocks[2].mlp = torch.nn.Identity()


def weight(world, patch):
    with torch.no_grad():
        world.head.weight[0, 1] += 5


def weight_data(world, patch):
    world.stack.blocks[0].mlp.out.weight.data.zero_()


def sampler(world, patch):
    patch.setattr(flow, "integrate", lambda v, z, times, shape: z)


EDITS = [subclass, hook, zeros, swiglu, one_instance, operation, attribute, module, weight]


@pytest.mark.parametrize("edit", [*EDITS, weight_data, sampler])
def test_an_edit_reaches_a_running_stream_and_a_new_one(model, monkeypatch, edit):
    stream, first = model.start(), model.start().step(KEYS)
    slow = replace(model, runtime=Runtime(kernels="reference"))
    twin = slow.start()
    assert is_replayed(stream) and not is_replayed(twin)
    unedited = stream.fork().step(KEYS)
    edit(model.world, monkeypatch)
    frames, new = stream.step(KEYS), model.start().step(KEYS)
    assert gap(frames, unedited) > 0.5 and gap(frames, twin.step(KEYS)) < 0.01
    assert gap(new, first) > 0.5 and gap(new, slow.start().step(KEYS)) < 0.01


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_training(model, monkeypatch, edit):
    z = tiny.latents(4, 5, 4)
    batch = objective.Batch(z[:, 1:], z[:, :1], tiny.keys(4, 4, 4, 2), z[:, 1:, ..., 0] > 9)

    def loss_of(world):
        def loss(step):
            return objective.world_loss(world, batch, objective.ObjectiveConfig())

        return fit(world, loss, FitConfig(steps=1, batch=4))[0]["loss"]

    usual = loss_of(copy.deepcopy(model.world))
    edit(model.world, monkeypatch)
    assert abs(loss_of(model.world) - usual) > 1e-4


def test_an_edit_reaches_the_decoder_and_bf16(model):
    stream = replace(model, runtime=Runtime(precision="bf16")).start()
    unedited = stream.fork().step(KEYS)
    model.codec.stack.blocks[0].mlp.out.weight.data.zero_()
    assert gap(stream.step(KEYS), unedited) > 0.5


def test_a_new_stream_sees_one_value_that_was_changed_through_data(model):
    before = model.start().step(KEYS)
    model.world.head.weight.data[0, 1] += 5
    assert gap(model.start().step(KEYS), before) > 0.5


def test_a_hook_sees_every_pass_and_the_replay_comes_back_after_it(model):
    stream, calls = model.start(), []
    stream.step(KEYS)
    with model.world.stack.blocks[-1].register_forward_hook(lambda *_: calls.append(1)):
        stream.step(KEYS), stream.step(KEYS)
    assert len(calls) == 2 * (model.sampling.steps + 1) and is_replayed(stream)


def test_the_shipped_model_is_replayed_even_once_an_extractor_is_loaded(dino):
    assert tiny.codec(extractor=dino).extractor
    stream = miralib.load().start()
    stream.step(KEYS)
    assert is_replayed(stream)


@pytest.mark.parametrize(
    "line, reason",
    [
        ("self.calls = getattr(self, 'calls', 0) + 1", "its own modules"),
        ("SEEN.append(x)", "keeps one of its tensors"),
        ("x = x * (x.abs().max().item() > 0)", "depends on a tensor's values"),
        ("x = x + 0 * x.numpy().sum()", "values in Python"),
        ("x = x + 0 * random.random()", "random numbers"),
    ],
)
def test_an_edit_of_the_source_that_no_replay_could_repeat_is_run(monkeypatch, line, reason):
    """As if typed into layers/stack.py."""
    names = {"__name__": stack.__name__, "SEEN": [], "random": random, "usual": SwiGLU.forward}
    exec(f"def forward(self, x):\n    {line}\n    return usual(self, x)", names)
    model = tiny.model()
    wanted = model.start().step(KEYS)
    monkeypatch.setattr(SwiGLU, "forward", names["forward"])
    stream = model.start()
    with pytest.warns(match=reason):
        assert gap(stream.step(KEYS), wanted) < 0.01
    assert not is_replayed(stream)


# Recording


def test_a_recording_repeats_random_programs():
    """With views, writes in place, repeats, constants and results that nothing reads."""
    weight, recorded = torch.randn(4, 4), 0
    moves = [
        lambda a, b: a + b,
        lambda a, b: (a @ weight.T).tanh(),
        lambda a, b: a.cos() @ weight.T,
        lambda a, b: a.T,
        lambda a, b: a * weight.exp().mean(),
        lambda a, b: torch.cat([a[2:], b[:2]]),
        lambda a, b: a.mul_(0.5),
        lambda a, b: (a[0].copy_(b[1].clone()), a)[1],
        lambda a, b: a.softmax(-1).double().float(),
        lambda a, b: a + torch.zeros_like(b),
        lambda a, b: a.sort().values,
    ]
    for seed in range(100):
        rng = random.Random(seed)
        plan = [(rng.choice(moves), rng.randrange(n), rng.randrange(n)) for n in range(2, 14)]

        def step(*values, plan=plan):
            for move, a, b in plan:
                values += (move(values[a], values[b]),)
            return values[-1] + values[-2]

        inputs = [torch.randn(4, 4) for _ in "ab"]
        try:
            program = record(step, inputs, [weight])
        except Unrecordable:
            continue
        recorded += 1
        for _ in range(2):
            twins = [x.normal_().clone() for x in inputs]
            assert tiny.close(program.run(), step(*twins)) and all(map(tiny.close, inputs, twins))
    assert recorded > 70


def test_a_recording_leaves_out_what_need_not_be_done_again():
    weight = torch.randn(3)

    def step(x):
        x.cos()
        return x.sin() * weight.exp() + x.sin().view(3)

    assert len(record(step, [torch.randn(3)], [weight]).calls) == 3  # sin, *, +


def test_products_with_one_weight_become_one_unless_one_needs_the_other():
    weight = torch.randn(3, 3)

    def step(a, b):
        return (a.sin() @ weight + b.sin() @ weight) @ weight

    inputs = [torch.randn(2, 3), torch.randn(2, 3)]
    program = record(step, inputs, [weight])
    assert len(program.calls) == 5 and tiny.close(program.run(), step(*inputs))


def test_a_model_and_its_replays_are_freed_without_the_collector():
    model = tiny.model()
    stream = model.start()
    stream.step(KEYS)
    gone = [weakref.ref(x) for x in (model.world, *stream._batch.engine.replays.values())]
    gc.collect()
    gc.disable()
    try:
        del model, stream
        assert not any(each() for each in gone)
    finally:
        gc.enable()


def test_the_collector_rests_while_a_cuda_graph_is_captured(monkeypatch):
    """With stand-ins for CUDA, which show only the order of events."""
    events = []

    class StandIn:
        def wait_stream(self, other):
            pass

        def replay(self):
            events.append("replay")

    @contextmanager
    def graph(*args, **settings):
        events.append("capture")
        yield

    for name in ("Stream", "CUDAGraph", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, StandIn)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    cuda.captured(lambda network: events.append(gc.isenabled()), None, None)(None)
    assert events == [True, True, "capture", False, "replay"] and gc.isenabled()


# Forks


@pytest.mark.parametrize("fork", [copy.deepcopy, lambda stream: stream.fork()])
@pytest.mark.parametrize("guided", [False, True])
def test_a_fork_goes_on_exactly_and_leaves_the_original_alone(model, fork, guided):
    model = tiny.guided() if guided else model
    stream, unforked = model.start(3), model.start(3)
    stream.step(KEYS), unforked.step(KEYS)
    same, other = fork(stream), fork(stream)
    assert np.array_equal(same.frames, stream.frames)
    assert same._batch.engine.world is model.world
    for _ in range(5):
        apart, wanted = other.step(~KEYS, [1]), unforked.step(KEYS)
        assert np.array_equal(same.step(KEYS), wanted) and gap(apart, wanted) > 0.5
        assert np.array_equal(stream.step(KEYS), wanted)


def test_a_fork_with_a_seed_has_noise_of_its_own():
    stream = tiny.model().start()
    a, b, c = (stream.fork(seed).step(KEYS) for seed in (1, 1, 2))
    assert np.array_equal(a, b) and gap(a, c) > 0.5 and gap(a, stream.step(KEYS)) > 0.5


def test_forks_can_be_stepped_from_several_threads(model):
    def play(stream):
        return np.stack([stream.step(KEYS) for _ in range(6)])

    stream = model.start()
    wanted = [play(stream.fork(seed)) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        assert np.array_equal(list(threads.map(play, map(stream.fork, range(3)))), wanted)


def test_an_environment_is_forked_with_its_wrappers_and_its_count_of_steps():
    model = tiny.model()
    env = gymnasium.make("MIRA-v0", model=model, steps=2)
    env.reset(seed=0)
    env.step(KEYS[0])
    same, other, bare = copy.deepcopy(env), copy.deepcopy(env), env.unwrapped.fork()
    apart = other.step(~KEYS[0])[0]
    view, _, _, truncated, _ = env.step(KEYS[0])
    assert truncated and gap(apart, view) > 0.5
    for each in (same, bare):
        assert np.array_equal(each.step(KEYS[0])[0], view)
    assert np.array_equal(same.reset()[0], env.reset()[0])

    match = ParallelWorldEnv(model)
    match.reset(seed=0)
    fork = match.fork()
    assert fork.model is match.model
    assert np.array_equal(fork.step({})[0]["player_0"], match.step({})[0]["player_0"])
