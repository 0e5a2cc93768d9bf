import math

import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import apart, close

from miralib.config import changed
from miralib.errors import MiraError
from miralib.kernels.plain import SHORT, attend, rotate
from miralib.layers import Stack
from miralib.layers.attention import Attention
from miralib.layers.rope import angles, grid_angles, time_angles
from miralib.layers.stack import AdaLN, window_mask

pytestmark = pytest.mark.usefixtures("seeded")
OPTIONS = [
    {},
    {"window": 1},
    {"kv_heads": 2, "registers": 2, "modulate_attention": True},
    {"layers": 4, "time_every": 2, "time_last": True, "window": 4},
]


def stack(**changes):
    return tiny.randomised(Stack(changed(tiny.STACK, changes), 2, (2, 3), 10, True))


def inputs(steps):
    return torch.randn(2, steps, 2, 6, 16), torch.randn(2, steps, 2, 16)


@torch.no_grad()
def streamed(net, x, c, cache):
    outputs = []
    for t in range(x.shape[1]):
        net(torch.randn_like(x[:, :1]), c[:, :1], cache)  # a draft, which must leave no trace
        outputs.append(net(x[:, t : t + 1], c[:, t : t + 1], cache))
        cache.advance()
    return torch.cat(outputs, 1)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
@pytest.mark.parametrize("queries, keys", [(1, 4), (5, 7), (3, SHORT), (3, SHORT + 1)])
def test_attend_equals_pytorchs_attention(queries, keys, kv_heads, masked):
    q = torch.randn(2, queries, 6, 8).transpose(1, 2).requires_grad_()
    k, v = (torch.randn(2, kv_heads, keys, 8, requires_grad=True) for _ in "kv")
    mask = (torch.rand(queries, keys) < 0.5) | (torch.arange(keys) == 0) if masked else None
    shared = (x.repeat_interleave(6 // kv_heads, 1) for x in (k, v))
    plain, fast = F.scaled_dot_product_attention(q, *shared, mask), attend(q, k, v, mask)
    assert close(fast, plain)
    pull = torch.randn(plain.shape)
    gradients = (torch.autograd.grad(y, (q, k, v), pull) for y in (fast, plain))
    assert all(map(close, *gradients))


def test_rope_keeps_lengths_and_leaves_only_offsets():
    q, k = torch.randn(2, 1, 16)

    def turned(x, position):
        angle = time_angles(position, 1, 10, 16)
        return rotate(x, angle.cos(), angle.sin())

    def score(a, b):
        return turned(q, a) @ turned(k, b).T

    assert close(turned(q, 7).norm(), q.norm())
    assert close(score(3, 0), score(8, 5)) and close(score(3, 0), score(10**9 + 3, 10**9))
    assert apart(score(3, 0), score(2, 0)) and apart(score(3, 0), score(0, 3))


def test_angles_have_the_wavelengths_asked_for():
    assert close(angles(torch.tensor([1]), 3, 4, 16), math.tau / torch.tensor([[4.0, 8, 16]]))


def test_views_are_stacked_in_height():
    tall = grid_angles(1, 8, 3, 0, 16)
    assert torch.equal(grid_angles(4, 2, 3, 0, 16), tall) and len(tall.unique(dim=0)) == 24
    views = grid_angles(2, 3, 3, 1, 16).view(2, 10, 8)
    assert torch.equal(views[:, 9], views[:, 4])  # a register sits at its view's centre


def test_qk_norm_ignores_the_size_of_queries_and_keys_and_the_gate_shuts_a_head():
    net, x = tiny.randomised(Attention(16, 2, 1)), torch.randn(3, 5, 16)
    turn = torch.ones(5, 4), torch.zeros(5, 4)
    x[..., 0] = 1
    with torch.no_grad():
        before = net(x, turn)
        net.project.weight[: 16 + 8] *= 50
        assert close(net(x, turn), before)
        net.project.weight[-2:, 0] = -100
        assert before.abs().max() > 0.1 and net(x, turn).abs().max() < 1e-6


def test_adaln_starts_as_a_plain_norm_and_modulates_each_view():
    norm, x, c = AdaLN(16, True), *inputs(2)
    plain = F.layer_norm(x, (16,))
    assert close(norm(x, c), plain) and close(AdaLN(16, False)(x, None), plain)
    gamma, beta = tiny.randomised(norm).modulation(c)[..., None, :].chunk(2, -1)
    assert close(norm(x, c), (1 + gamma) * plain + beta)


def test_the_window_mask():
    assert window_mask(3, 2).int().tolist() == [[1, 0, 0], [1, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize(
    "changes, timed",
    [
        ({}, [0, 1, 2, 3]),
        ({"time_every": 2}, [0, 2]),
        ({"time_every": 9, "time_last": True}, [0, 3]),
    ],
)
def test_which_layers_attend_over_time(changes, timed):
    net = stack(layers=4, **changes)
    assert [i for i, block in enumerate(net.blocks) if hasattr(block, "time")] == timed


@pytest.mark.parametrize("changes", OPTIONS)
def test_a_latent_reaches_its_window_in_each_timed_layer_and_nothing_else(changes):
    net, (x, c) = stack(**changes), inputs(14)
    x.requires_grad_()
    (gradient,) = torch.autograd.grad(net(x, c)[0, 11, 0, 0, 0], x)
    reached, oldest = gradient.abs().sum(-1) > 0, 11 - len(net.timed) * (net.cfg.window - 1)
    assert reached[0, oldest:12].all()  # every token of both views
    assert not reached[0, :oldest].any() and not reached[0, 12:].any() and not reached[1].any()


@pytest.mark.parametrize("changes", OPTIONS)
def test_cached_equals_uncached_also_after_the_ring_wraps(changes):
    net, (x, c) = stack(**changes), inputs(13)
    assert close(streamed(net, x, c, net.new_cache(2)), net(x, c))


@pytest.mark.parametrize("changes", OPTIONS)
@pytest.mark.parametrize("position", [1_000_000, 10**9 + 1])
def test_a_late_position_is_as_exact_as_an_early_one(changes, position):
    net, (x, c) = stack(**changes), inputs(13)
    cache = net.new_cache(2)
    cache.position = position
    reach = len(net.timed) * (net.cfg.window - 1)  # until then, it sees the empty slots
    assert close(streamed(net, x, c, cache)[:, reach:], net(x, c)[:, reach:])


@pytest.mark.parametrize("changes", OPTIONS)
@torch.no_grad()
def test_a_cache_takes_several_latents_at_a_time(changes):
    net, (x, c) = stack(**changes), inputs(13)
    cache, outputs = net.new_cache(2), []
    for some, conditions in zip(x.split(5, 1), c.split(5, 1), strict=True):
        outputs.append(net(some, conditions, cache))
        cache.advance(some.shape[1])
    assert close(torch.cat(outputs, 1), net(x, c))


@torch.no_grad()
def test_the_cache_holds_the_latest_window_in_memory_that_never_moves():
    net = stack(layers=1)
    cache, values = net.new_cache(2), []
    place = cache.rings.data_ptr(), cache.rings.shape
    net.blocks[0].time.project.register_forward_hook(lambda *io: values.append(io[2][..., 24:32]))
    for t in range(10):
        net(*inputs(1), cache)
        for seen in range(max(0, t - 2), t + 1):
            assert torch.equal(cache.rings[0, 1, :, :, seen % 3], values[seen])
        cache.advance()
    assert (cache.rings.data_ptr(), cache.rings.shape) == place


def test_a_pass_that_is_being_trained_leaves_the_cache_alone():
    net = stack()
    cache = net.new_cache(2)
    assert net(*inputs(1), cache).requires_grad and not cache.rings.any()


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"width": 20}, "multiple of 4 \\* heads"),
        ({"kv_heads": 3}, "heads of kv_heads"),
        ({"window": 0}, "window"),
        ({"mlp": float("nan")}, "mlp"),
        ({"widht": 16}, "widht"),
    ],
)
def test_a_bad_config_is_refused(changes, cause):
    with pytest.raises(MiraError, match=cause):
        changed(tiny.STACK, changes)
