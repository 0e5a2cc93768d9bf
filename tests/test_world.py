import math
from itertools import pairwise

import pytest
import tiny
import torch
from tiny import apart, close

from miralib.config import changed
from miralib.errors import MiraError
from miralib.world import WorldModel, flow
from miralib.world.conditioning import keys_by_latent
from miralib.world.objective import Batch, ObjectiveConfig, flow_times, world_loss
from miralib.world.transformer import Neighbourhood, neighbours, warm_start

pytestmark = pytest.mark.usefixtures("seeded")
OPTIONS = {
    "paper": {},
    "one view": {"players": 1},
    "previous 1": {"previous": 1},
    "previous 3": {"previous": 3},
    "own keys": {"own_keys": True},
    "places": {"place_embedding": True},
    "registers": {"stack": {"registers": 2}},
    "modulated attention": {"stack": {"modulate_attention": True}},
    "sparse time": {"stack": {"layers": 3, "time_every": 4, "time_last": True}},
    "all": tiny.EXTRAS,
}
every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def inputs(players=4, steps=4):
    return {
        "z": tiny.latents(2, steps, players),
        "tau": torch.rand(2, steps),
        "delta": torch.rand(2, steps),
        "previous": tiny.latents(2, steps, players),
        "keys": tiny.keys(2, steps, players, 2),
        "absent": torch.zeros(2, steps, players, dtype=torch.bool),
    }


def altered(given, name, where):
    value = given[name].clone()
    value[where] = ~value[where] if value.dtype == torch.bool else value[where] + 0.5
    return given | {name: value}


def without_attention(model):
    for name, weight in model.named_parameters():
        if name.endswith(("space.out.weight", "time.out.weight")):
            torch.nn.init.zeros_(weight)
    return model


# The transformer


@every_option
def test_every_input_reaches_its_own_latent_and_later_ones_but_no_earlier_one(options):
    model = tiny.world(**options)
    given = inputs(model.cfg.players)
    v = model(**given)
    assert v.shape == given["z"].shape
    for name in given:
        other = model(**altered(given, name, (0, 2)))
        assert torch.equal(other[0, :2], v[0, :2]) and torch.equal(other[1], v[1]), name
        read = name != "previous" or model.cfg.previous > 0
        assert apart(other[0, 2], v[0, 2]) == apart(other[0, 3], v[0, 3]) == read, name


@every_option
def test_every_weight_is_used(options):
    model = tiny.world(**options)
    given = altered(inputs(model.cfg.players), "absent", (0, 1))
    model(**given | {"previous": model.shifted(given["z"])}).square().sum().backward()
    assert [name for name, p in model.named_parameters() if p.numel() and not p.grad.any()] == []


@pytest.mark.parametrize("own_keys", [False, True])
def test_each_players_keys_reach_every_view_unless_the_player_is_absent(own_keys):
    model, given = tiny.world(own_keys=own_keys), inputs()
    for row in (0, 1):
        pressed = altered(given, "keys", (0, 1, 2, row, 4))
        a, b = model(**given), model(**pressed)
        assert all(apart(a[0, 1, view], b[0, 1, view]) for view in range(4))
    a, b = (model(**altered(x, "absent", (0, 1, 2))) for x in (given, pressed))
    assert torch.equal(a, b)
    assert apart(model(**given), model(**given | {"keys": given["keys"].flip(2)}))


@pytest.mark.parametrize("own_keys, views", [(False, [0, 1, 2, 3]), (True, [2])])
def test_which_views_a_players_keys_modulate(own_keys, views):
    model, given = without_attention(tiny.world(own_keys=own_keys)), inputs()
    a, b = model(**given), model(**altered(given, "keys", (0, 1, 2)))
    assert [view for view in range(4) if apart(a[0, 1, view], b[0, 1, view])] == views


@pytest.mark.parametrize("size, rows, columns", [(1, 1, 1), (3, 2, 2), (5, 2, 3)])
def test_a_token_reads_the_cells_around_it_in_its_own_previous_view(size, rows, columns):
    model, given = without_attention(tiny.world(previous=size)), inputs()
    other = model(**altered(given, "previous", (0, 1, 2, 0, 0)))
    wanted = torch.zeros(other.shape[:-1], dtype=torch.bool)
    wanted[0, 1, 2, :rows, :columns] = True
    assert torch.equal((other != model(**given)).any(-1), wanted)


def test_the_first_latent_follows_the_start_token_or_the_one_given():
    model, z, before = tiny.world(previous=1), tiny.latents(2, 3, 4), tiny.latents(2, 1, 4)
    assert torch.equal(model.shifted(z, before), torch.cat([before, z[:, :2]], 1))
    assert (model.shifted(z)[:, 0] == model.start).all()


def test_a_model_that_was_never_distilled_ignores_the_step_size():
    model = WorldModel(tiny.WORLD, tiny.CODEC)
    tiny.randomised(model.stack)
    given = inputs()
    assert torch.equal(model(**given), model(**altered(given, "delta", ...)))
    model(**given | {"delta": 0 * given["delta"]}).square().sum().backward()
    assert model.time.tau.weight.grad.any() and not model.time.delta.weight.grad.any()


def test_each_latent_gets_the_rows_that_cause_its_frames():
    rows = torch.arange(6)[None, :, None].expand(4, 6, 9)
    assert keys_by_latent(rows, 2)[:, 3, :, 0].tolist() == [[0, 0], [1, 2], [3, 4]]
    assert keys_by_latent(rows, 3)[:, 3, :, 0].tolist() == [[0, 0, 1], [2, 3, 4]]


@every_option
def test_a_warm_start_on_four_copies_of_a_view_computes_what_one_view_did(options):
    single, given = tiny.world(**options | {"players": 1}), inputs(1)
    four = warm_start(single, 4)
    for model in (single, four):  # the views differ by their places in RoPE alone
        model.stack.space[0], model.stack.space[1] = 1, 0
    copies = {k: v.repeat_interleave(4, 2) if v.ndim > 2 else v for k, v in given.items()}
    assert close(four(**copies), single(**given).repeat_interleave(4, 2))
    with torch.no_grad():
        four.head.weight.zero_()
    assert single.cfg.players == 1 and single.head.weight.any()


def test_a_warm_start_needs_one_view():
    with pytest.raises(MiraError, match="one view, not of 4"):
        warm_start(tiny.world(), 4)


@pytest.mark.parametrize("changes", [{"previous": 2}, {"previous": -1}, {"players": 0}])
def test_a_bad_config_is_refused(changes):
    with pytest.raises(MiraError, match=next(iter(changes))):
        changed(tiny.WORLD, changes)


# Flow matching


def towards(z1):
    """The exact velocity when the data is the one point `z1`."""
    return lambda z, tau, delta: (z1 - z) / flow.broadcast(1 - tau, z)


def test_time_runs_from_noise_to_data_for_each_latent():
    z0, z1 = torch.randn(2, 1, 3, 5)
    z = flow.interpolate(z0, z1, torch.tensor([[0, 0.25, 1]]))
    assert torch.equal(z[0, 0], z0[0, 0]) and torch.equal(z[0, 2], z1[0, 2])
    assert close(z[0, 1], 0.75 * z0[0, 1] + 0.25 * z1[0, 1])


def test_the_exact_velocity_has_no_error_and_standing_still_has():
    z1, tau = torch.full((50, 4, 50), 2.0), 0.9 * torch.rand(50, 4)
    assert flow.flow_matching_error(towards(z1), z1, tau).max() < 1e-8
    still = flow.flow_matching_error(lambda z, tau, delta: 0 * z, z1, tau)
    assert still.mean() == pytest.approx(2**2 + 1, abs=0.15)


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_any_number_of_steps_follows_a_straight_path(steps):
    z0, z1 = torch.randn(2, 3, 2, 5)
    assert close(flow.integrate(towards(z1), z0, flow.linear_quadratic(steps, 0.2), (3, 2)), z1)


def test_many_steps_carry_noise_to_a_gaussian():
    def v(z, tau, delta, mean=3.0, std=0.5):
        gain = (tau * std**2 - (1 - tau)) / ((tau * std) ** 2 + (1 - tau) ** 2)
        return mean + gain * (z - tau * mean)

    z0 = torch.randn(20)
    z1 = flow.integrate(v, z0, flow.linear_quadratic(400, 0.3), (20,))
    assert torch.allclose(z1, 3 + 0.5 * z0, atol=0.02)


def test_each_step_is_told_its_time_and_its_size():
    told = []
    flow.integrate(lambda z, *t: told.append(t) or z, torch.ones(1), [0, 0.25, 1], (1,))
    assert told == [(0, 0.25), (0.25, 0.75)]


@pytest.mark.parametrize("knee", [0.025, 0.2, 0.5, 0.9])
@pytest.mark.parametrize("steps", [1, 2, 3, 8, 25])
def test_the_schedule_is_linear_to_the_knee_and_then_quadratic(steps, knee):
    times, half = flow.linear_quadratic(steps, knee), steps // 2
    sizes = [t - s for s, t in pairwise(times)]
    assert (times[0], times[-1], len(sizes)) == (0, 1, steps) and min(sizes) > 0
    assert all(size == pytest.approx(knee / half) for size in sizes[:half])
    growth = [b - a for a, b in pairwise(sizes[half:])]
    assert all(more > -1e-12 and more == pytest.approx(growth[0]) for more in growth)


def test_the_schedule_on_a_known_case():
    assert flow.linear_quadratic(4, 0.2) == pytest.approx([0, 0.1, 0.2, 0.45, 1])


def test_a_field_that_knows_its_mean_velocity_has_no_distillation_error():
    def instant(z, tau, delta):  # dz = z dtau
        return z

    def mean(z, tau, delta):
        return z * flow.broadcast(delta.expm1() / delta, z)

    z1, s = torch.randn(4, 3, 5), 0.4 * torch.rand(4, 3)
    assert flow.distillation_error(mean, z1, s, s + 0.5).max() < 1e-10
    assert flow.distillation_error(instant, z1, s, s + 0.5).mean() > 1e-3


def test_distillation_trains_the_long_step_and_not_the_two_short_ones():
    w = torch.tensor(2.0, requires_grad=True)

    def v(z, tau, delta):
        return w * (tau + delta) + 0 * z

    s, t = torch.tensor([0.2]), torch.tensor([0.6])
    error = flow.distillation_error(v, torch.zeros(1), s, t)  # (0.6 w - (0.4 w + 0.6 w) / 2)^2
    error.backward()
    assert math.isclose(error.item(), 0.2**2, rel_tol=1e-5)
    assert math.isclose(w.grad.item(), 2 * 0.2 * 0.6, rel_tol=1e-5)


# The objective


def batch(clips=3, steps=4):
    z = tiny.latents(clips, steps, 4)
    ball = torch.rand(z.shape[:-1]) < 0.3
    return Batch(z, tiny.latents(clips, 1, 4), tiny.keys(clips, steps, 4, 2), ball)


class Oracle(WorldModel):
    """Knows the clip, errs by `error`, and keeps what it was asked."""

    def __init__(self, clip, error=0):
        super().__init__(changed(tiny.WORLD, {"previous": 1}), tiny.CODEC)
        self.clip, self.error, self.calls = clip, error, []

    def forward(self, z, tau, delta, **rest):
        self.calls.append({"tau": tau, "delta": delta, **rest})
        return towards(self.clip.z)(z, tau, delta) + self.error


def asked(clip, **changes):
    model = Oracle(clip)
    world_loss(model, clip, ObjectiveConfig(**changes))
    return model.calls[-1]


def test_every_latent_has_its_own_flow_time_and_a_shift_favours_noise():
    z = torch.zeros(500, 8, 1)
    even, shifted = flow_times(z, 1), flow_times(z, 3)
    assert even.shape == (500, 8) and even.std(1).min() > 0.05
    assert 0 <= shifted.min() and shifted.max() < 1
    assert (even.median(), shifted.median()) == pytest.approx((0.5, 0.25), abs=0.03)


def test_the_loss_is_the_mean_error_with_the_ball_counted_more():
    clip = batch()
    model, share = Oracle(clip, 2.0 * clip.ball[..., None]), clip.ball.float().mean().item()
    for weight in (1, 3):
        loss, report = world_loss(model, clip, ObjectiveConfig(ball_weight=weight))
        wanted = 4 * weight * share / (weight * share + 1 - share)
        assert report == {"loss": loss.item()} and loss.item() == pytest.approx(wanted, rel=1e-3)
    assert torch.equal(model.calls[0]["keys"], clip.keys) and not model.calls[0]["delta"].any()


def test_keys_are_withheld_by_the_latent_and_by_the_clip():
    clip = batch(300)
    assert not asked(clip, absent_steps=0)["absent"].any()
    steps = asked(clip, absent_steps=0.2)["absent"]
    assert steps.float().mean() == pytest.approx(0.2, abs=0.03)
    assert steps.all(1).float().mean() < 0.02
    clips = asked(clip, absent_steps=0, absent_clips=0.3)["absent"]
    assert clips.float().mean() == pytest.approx(0.3, abs=0.05)
    assert torch.equal(clips.all(1), clips.any(1)) and not torch.equal(clips.all(2), clips.any(2))


def test_the_previous_latent_is_the_true_one_and_a_few_clips_begin_with_the_start_token():
    clip = batch(300)
    previous = asked(clip)["previous"]
    assert torch.equal(previous[:, 1:], clip.z[:, :-1])
    fresh = ~previous[:, 0].flatten(1).any(1)
    assert 0 < fresh.float().mean() < 0.15 and torch.equal(
        previous[~fresh, :1], clip.before[~fresh]
    )
    levels = (asked(clip, previous_noise=0.4)["previous"][:, 1:] - clip.z[:, :-1]).flatten(2).std(2)
    assert levels.min() < 0.02 and 0.3 < levels.max() < 0.55


def test_a_spoiled_view_has_a_noisy_past_and_another_clips_previous_latents():
    clip = batch(300)
    seen = asked(clip, spoiled_views=0.25)
    true, other = clip.z[:, :-1], clip.z.roll(1, 0)[:, 1:]
    change, way = seen["previous"].detach()[:, 1:] - true, other - true
    blend = (change * way).sum((1, 3, 4, 5)) / way.square().sum((1, 3, 4, 5))
    assert tiny.close(change, blend[:, None, :, None, None, None] * way)
    spoiled, tau = blend > 0, seen["tau"].transpose(1, 2)
    assert spoiled.float().mean() == pytest.approx(0.25, abs=0.04)
    assert blend[spoiled].mean() == pytest.approx(2 / 3, abs=0.05)
    assert tau[spoiled].max() < 0.15 and tau[~spoiled].mean() == pytest.approx(0.5, abs=0.02)
    assert (tau[:, 0] != tau[:, 1]).all()


def test_spoiling_draws_nothing_when_it_is_off_or_there_is_one_view(monkeypatch):
    monkeypatch.setattr("miralib.world.objective.spoil_views", None)
    clip = batch()
    single = Batch(*(part[:, :, :1] for part in clip[:4]))
    assert asked(clip)["tau"].shape == asked(single, spoiled_views=1)["tau"].shape == (3, 4)


@every_option
def test_a_view_can_have_its_own_flow_time(options):
    model = tiny.world(**options)
    clip = Batch(*(part[:, :, : model.cfg.players] for part in batch()[:4]))
    given = {"previous": clip.z, "keys": clip.keys, "absent": clip.keys[..., 0, 0]}
    tau = torch.rand(3, 4) / 2
    each = tau[..., None].repeat(1, 1, model.cfg.players)
    shared = model(clip.z, tau, tau, **given)
    assert tiny.close(model(clip.z, each, each, **given), shared)
    each[..., -1] /= 2
    assert tiny.apart(model(clip.z, each, each, **given), shared)
    for distil in (0, 1):
        loss, _ = world_loss(model, clip, ObjectiveConfig(spoiled_views=0.5, distil=distil))
        assert loss.isfinite() and loss.requires_grad


def test_a_distilling_update_never_steps_past_the_data():
    clip = batch(100)
    model = Oracle(clip)
    loss, report = world_loss(model, clip, ObjectiveConfig(distil=1))
    assert list(report) == ["distillation"] and loss < 1e-4 and len(model.calls) == 3
    assert all((c["delta"] > 0).all() and (c["tau"] + c["delta"] <= 1).all() for c in model.calls)


@every_option
def test_a_new_model_learns_a_clip(options):
    model = WorldModel(changed(tiny.WORLD, options), tiny.CODEC)
    clip = Batch(*(part[:, :, : model.cfg.players] for part in batch(1, 2)[:4]))
    solver, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(8):
        torch.manual_seed(1)
        loss, _ = world_loss(model, clip, ObjectiveConfig(previous_noise=0.1))
        solver.zero_grad()
        loss.backward()
        solver.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("size", [1, 3])
def test_a_neighbourhood_is_a_linear_layer_on_the_neighbours(size):
    layer, x = Neighbourhood(6, size, 4), torch.randn(2, 3, 2, 4, 5, 6)
    torch.testing.assert_close(layer(x), neighbours(x, size) @ layer.weight.T)
