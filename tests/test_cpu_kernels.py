"""The Numba kernels, forwards and backwards, against the plain operations."""

import numba
import numpy as np
import pytest
import tiny
import torch

from miralib.config import changed
from miralib.device import autocast
from miralib.kernels import cpu, ops, plain
from miralib.kernels.cpu import scalars
from miralib.layers import Stack
from miralib.training.optimiser import orthogonalise

pytestmark = pytest.mark.usefixtures("seeded")
CPU = torch.device("cpu")


def test_the_kernels_were_written_for_this_plain_file():
    assert ops.plain_digest() == ops.PLAIN_DIGEST


def agree(name, *arguments):
    """The kernel returns what `plain` does, and leaves each argument as `plain` does."""
    assert cpu.can_run(name, *arguments)
    twins = [x.clone() if torch.is_tensor(x) else x for x in arguments]
    found, wanted = cpu.run(name, *arguments), getattr(plain, name)(*twins)
    pairs = zip([found, *arguments], [wanted, *twins], strict=True)
    assert all(tiny.close(a.float(), b.float()) for a, b in pairs if torch.is_tensor(a))


def test_they_equal_the_plain_operations_on_random_shapes():
    rng = np.random.default_rng(0)
    for tokens in [*range(1, 20), 300]:
        count, kv, group, window = (int(n) for n in rng.integers(1, 6, 4))
        head, slots = 16 * int(rng.integers(1, 6)), int(rng.integers(3))
        packed = 3 * torch.randn(count, tokens, kv * (group * (head + 1) + 2 * head))
        gain, angles = 1 + torch.rand(head), 6 * torch.rand(tokens, head // 2)
        weights = torch.randn(2, kv, slots, head), gain
        mask = (torch.rand(tokens, tokens) < 0.5) | torch.eye(tokens, dtype=torch.bool)
        for each in (None, mask):
            agree("attention", packed, *weights, angles.cos(), angles.sin(), each)

        ring, position = torch.randn(2, count, kv, window, head), rng.integers(2 * window)
        turn = angles[0].cos(), angles[0].sin()
        agree("ring_attention", packed[:, 0], ring, *weights, *turn, torch.tensor(position))
        agree("swiglu", 30 * torch.randn(count, 2 * tokens) * torch.rand(2 * tokens))
        x = 10 + torch.randn(count, tokens, head + 1)
        for modulation in torch.randn(2, count, head + 1), (None, None):
            agree("adaln", x, None, *modulation, x.dtype)


def test_a_shape_that_does_not_fit_is_refused_before_any_memory_is_read():
    packed, weights = torch.randn(2, 3, 49), (torch.randn(2, 1, 1, 16), torch.ones(16))
    turn = torch.randn(2, 3, 8)
    with pytest.raises(ValueError, match="does not fit"):
        cpu.run("attention", packed[..., :-1], *weights, *turn, None)
    with pytest.raises(RuntimeError, match="size"):
        cpu.run("attention", packed, *weights, *turn[:, :2], None)
    ring, position = torch.zeros(2, 1, 1, 3, 16), torch.tensor(0)
    with pytest.raises(ValueError, match="does not fit"):
        cpu.run("ring_attention", packed[:, 0], ring, *weights, *turn[:, 0], position)


def stack(conditioned=True, grid=(2, 3), **changes):
    return tiny.randomised(
        Stack(changed(tiny.STACK, {"width": 32} | changes), 2, grid, 10, conditioned)
    )


def outcome(net, fast, dtype=torch.float32, views=2, cached=False):
    """The output, and the gradient of everything that went into it."""
    torch.manual_seed(1)
    width, tokens = net.cfg.width, net.space.shape[1] // 2 - net.cfg.registers
    x = torch.randn(3, 1 if cached else 5, 2, tokens, width, requires_grad=True)
    c = torch.randn(*x.shape[:2], views, width, requires_grad=True)
    cache = net.new_cache(3) if cached else None
    if cached:
        cache.rings.normal_()
        cache.position = 7
    with ops.using("numba" if fast else "torch"), autocast(CPU, dtype):
        y = net(x, c, cache).float()
    inputs = [x, c, *net.parameters()]
    gradients = torch.autograd.grad(y, inputs, torch.randn(y.shape), materialize_grads=True)
    return [y, *gradients]


def error(found, wanted):
    """The largest relative error of any tensor."""
    return max((a - b).norm() / (b.norm() + 1e-6) for a, b in zip(found, wanted, strict=True))


@pytest.mark.parametrize(
    "changes, options",
    [
        ({}, {}),
        ({"conditioned": False, "time_every": 2}, {}),
        ({"registers": 2, "modulate_attention": True}, {"views": 1}),
        ({"width": 144, "heads": 3, "kv_heads": 3, "mlp": 1.3}, {}),
        ({"width": 96, "heads": 6, "kv_heads": 2, "registers": 1}, {"cached": True}),
        ({"grid": (12, 11), "layers": 1}, {}),
        ({"width": 24}, {}),  # heads that the attention kernel leaves to PyTorch
    ],
)
def test_outputs_and_gradients_equal_those_of_the_modules(changes, options):
    net = stack(**changes)
    assert 0 < error(outcome(net, True, **options), outcome(net, False, **options)) < 1e-4


def test_bf16_is_as_near_to_fp32_as_it_is_without_the_kernels():
    net = stack(width=64, registers=1, modulate_attention=True)
    exact = outcome(net, False)
    without, fast = (error(outcome(net, fast, torch.bfloat16), exact) for fast in (False, True))
    assert 1e-3 < fast < 1.5 * without


def test_bf16_bits_are_read_and_rounded_as_pytorch_does():
    @numba.njit
    def round_trip(x, bits, back):
        for i in range(len(x)):
            bits[i] = scalars.like(bits, x[i])
            back[i] = scalars.load(bits[i])

    x = torch.cat([100 * torch.randn(500), torch.tensor([0, torch.inf, -torch.inf, 0])])
    x.view(torch.int32)[-1] = -1  # a NaN whose bits are all set
    bits, back = torch.empty(len(x), dtype=torch.bfloat16), np.empty(len(x), np.float32)
    round_trip(x.numpy(), scalars.array(bits), back)
    np.testing.assert_array_equal(back, x.bfloat16().float())
    np.testing.assert_array_equal(back, bits.float())


def test_a_later_latent_gets_no_gradient_at_all():
    net, x = stack(False, width=64), torch.randn(16, 4, 2, 6, 64, requires_grad=True)
    (gradient,) = torch.autograd.grad(net(x)[0, 1, 0, 0, 0], x)
    assert gradient[0, :2].all() and not gradient[0, 2:].any()


def test_the_result_is_the_same_on_any_number_of_threads():
    net, before, found = stack(registers=1), torch.get_num_threads(), []
    packed = torch.randn(5, 7, 66, requires_grad=True)
    layer, turn = net.blocks[0].time, torch.randn(2, 7, 8)
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            y = cpu.run("attention", packed, layer.registers, layer.q_gain, *turn, None)
            found.append([y, *torch.autograd.grad(y.sum(), [packed, layer.q_gain])])
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


def test_a_large_batch_uses_them_unasked(monkeypatch):
    used, run = [], cpu.run
    monkeypatch.setattr(cpu, "run", lambda name, *rest: used.append(name) or run(name, *rest))
    stack(False, width=128, heads=4)(torch.randn(8, 4, 2, 6, 128))
    assert {*used} == {"adaln", "attention", "swiglu"}
    used.clear()
    stack(False, width=32, mlp=2.5)(torch.randn(1, 2, 2, 6, 32))
    assert not used


@pytest.mark.parametrize("use", ["gradient penalty", "jvp", "vmap", "learned angles"])
def test_what_they_cannot_differentiate_goes_to_pytorch(use):
    net, x = stack(False), torch.randn(2, 2, 2, 6, 32, requires_grad=True)

    net.space.requires_grad_(use == "learned angles")

    def result(backend):
        with ops.using(backend):
            if use == "jvp":
                return torch.func.jvp(net, (x,), (x.cos(),))
            if use == "vmap":
                return [torch.vmap(net)(x[:, None])]
            if use == "learned angles":
                return torch.autograd.grad(net(x).sin().sum(), net.space)
            (slope,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), net.blocks[0].mlp.up.weight)

    assert error(result("numba"), result("torch")) < 1e-4


def test_a_replaced_or_edited_plain_operation_is_the_one_that_runs(monkeypatch):
    net, x = stack(False, width=128, heads=4), torch.randn(8, 4, 2, 6, 128)
    before = net(x)
    with monkeypatch.context() as patch, pytest.warns(match="plain.py has changed"):
        patch.setattr(plain, "rotate", lambda x, cos, sin: x)
        assert tiny.apart(net(x), before)
    monkeypatch.setattr(ops, "_EDITED", True)
    monkeypatch.setattr(cpu, "run", None)
    with pytest.warns(match="plain.py has changed"):
        assert tiny.close(net(x), before)


@pytest.mark.parametrize("shape", [(3, 640, 128), (3, 128, 320)])
def test_muon_on_the_gram_matrix_gives_what_it_does_on_the_matrix(shape):
    """Also for a gradient of low rank, whose smallest directions grow 500 times."""
    x = torch.randn(*shape[:2], 8) @ torch.randn(3, 8, shape[2]) + 1e-3 * torch.randn(shape)
    u, sizes, v = torch.linalg.svd(x.double(), full_matrices=False)
    sizes /= sizes.norm(dim=1, keepdim=True)
    for _ in range(5):
        sizes = 3.4445 * sizes - 4.775 * sizes**3 + 2.0315 * sizes**5
    assert error([orthogonalise(x)], [u * sizes[:, None] @ v]) < 1e-3
