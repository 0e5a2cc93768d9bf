import pytest
import tiny
import torch
from tiny import apart, close

from miralib.bodies import FIELDS
from miralib.store import write_tensors
from miralib.stream import Sampling
from miralib.training.critic import Critic, CriticConfig, critic_loss
from miralib.training.latents import Latents
from miralib.training.rollouts import Move, Rollouts
from miralib.world.objective import ObjectiveConfig, world_loss

pytestmark = pytest.mark.usefixtures("seeded")
SAMPLING, LIFE = Sampling(steps=2, knee=0.3), 6
CRITIC = CriticConfig(sampling=SAMPLING, noise=0, width=8, layers=1)


@pytest.fixture
def match(tmp_path):
    """Just long enough for one life."""
    steps = LIFE + 1
    tensors = {
        "z": tiny.latents(steps, 4),
        "keys": tiny.keys(steps, 4, 2),
        "ball": torch.zeros(steps, 4, *tiny.GRID, dtype=torch.bool),
        "replay": torch.zeros(steps, dtype=torch.bool),
        "state": torch.rand(steps, 4, 6, FIELDS),
    }
    write_tensors(tmp_path / "match", tensors)
    return tensors["z"], tensors["keys"], Latents([tmp_path / "match"], 4, LIFE, False)


def move(z):
    absent = torch.zeros(z.shape[:3], dtype=torch.bool)
    return Move(torch.zeros_like(z), z, absent[..., None, None].expand(-1, -1, -1, 2, 9), absent)


def test_a_rollout_is_primed_on_real_play_feeds_on_itself_and_begins_again(match):
    (z, keys, clips), model = match, tiny.world(**tiny.EXTRAS)
    rollouts = Rollouts(model, clips, 2, SAMPLING)
    moves = [rollouts.advance(model, step) for step in range(3 * LIFE)]
    for slot, born in enumerate([LIFE, LIFE // 2]):
        for age in range(LIFE):
            last, now = moves[born + age - 1], moves[born + age]
            primed = age < model.cfg.stack.window
            assert torch.equal(now.before[slot, 0], z[age] if primed else last.z[slot, 0])
            assert torch.equal(now.keys[slot, 0], keys[age + 1])
            assert age == 0 or torch.equal(now.absent[slot], last.absent[slot])
    assert 0 < torch.stack([m.absent for m in moves]).float().mean() < 1


@pytest.mark.parametrize("options", [{}, tiny.EXTRAS])
def test_a_rollout_draws_what_the_uncached_model_would(match, monkeypatch, options):
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    model = tiny.world(**options)
    rollouts = Rollouts(model, match[2], 1, Sampling(steps=1))
    moves = [rollouts.advance(model, step) for step in range(LIFE)]
    previous, _, keys, absent = (torch.cat(part, 1) for part in zip(*moves, strict=True))
    z = torch.cat([previous[:, 1:], torch.ones_like(previous[:, :1])], 1)
    tau = torch.tensor([[1.0] * (LIFE - 1) + [0.0]])
    plain = (z + model(z, tau, 1 - tau, previous=previous, keys=keys, absent=absent))[:, -1:]
    assert close(moves[-1].z, plain)
    (gradient,) = torch.autograd.grad(moves[-1].z.sum(), model.stack.blocks[0].time.project.weight)
    assert gradient.any() and not any(buffer.requires_grad for buffer in rollouts.buffers())


def test_guided_rollouts_get_the_sketch_of_each_true_state_and_more_noise(match, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    model, calls = tiny.guided().world, []
    model.register_forward_pre_hook(lambda _, args, given: calls.append(given), with_kwargs=True)
    sampling = Sampling(steps=1, previous_noise=0.3, guided_noise=0.4)
    rollouts = Rollouts(model, match[2], 2, sampling, conditioned=0.5)
    before = [rollouts.advance(model, step) for step in range(2)][-1].before
    states = match[2].sample(1, torch.device("cpu")).state
    plain, guided = calls[-1]["extra"]
    assert not plain.any() and close(guided, model.sketch(states[0, 1 + LIFE // 2, None]))
    assert close((calls[-1]["previous"] - before).flatten(1).mean(1), torch.tensor([0.3, 0.5]))


def test_real_moves_are_neighbouring_latents_with_the_keys_between_them(match):
    (z, keys, clips), model = match, tiny.world()
    real = Rollouts(model, clips, 3, SAMPLING).real()
    assert real.z.shape == (3, 1, *z.shape[1:]) and real.absent.shape == (3, 1, 4)
    assert (real.before == z[0]).all() and (real.z == z[1]).all() and (real.keys == keys[1]).all()


@pytest.mark.parametrize("distil", [0, 1])
def test_no_loss_reads_a_value_from_the_device(match, distil):
    """That would stall a GPU. The meta device has no values, so there it is an error."""
    meta, clips = torch.device("meta"), match[2]
    model, critic = tiny.world(**tiny.EXTRAS).to(meta), Critic(CRITIC, tiny.CODEC).to(meta)
    rollouts = Rollouts(model, clips, 2, SAMPLING)
    value, report = world_loss(model, clips.sample(2, meta), ObjectiveConfig(distil=distil))
    more, verdict = critic_loss(critic, rollouts.real(), rollouts.advance(model, 0))
    assert all(x.is_meta for x in [value, more, *report.values(), *verdict.values()])


def test_the_critic_does_not_see_an_absent_players_keys():
    critic, seen = Critic(CRITIC, tiny.CODEC), move(tiny.latents(1, 1, 4))
    seen = seen._replace(absent=torch.tensor([[[True, False, False, False]]]))
    a, b = critic(seen), critic(seen._replace(keys=~seen.keys))
    assert close(a[:, :, 0], b[:, :, 0]) and apart(a[:, :, 1], b[:, :, 1])


def test_the_critic_learns_to_judge_and_pushes_fakes_towards_the_real():
    critic, shift = Critic(CRITIC, tiny.CODEC), torch.tensor(-2.0, requires_grad=True)
    solver = torch.optim.Adam(critic.parameters(), 0.02)
    for _ in range(30):
        real, fake = move(tiny.latents(4, 1, 4)), move(tiny.latents(4, 1, 4) + shift)
        fake.z.retain_grad()
        loss, report = critic_loss(critic, real, fake)
        solver.zero_grad()
        shift.grad = None
        loss.backward()
        solver.step()
    assert report["critic"] < 0.3 and critic(real).mean() > 0 > critic(fake).mean()
    assert shift.grad < 0
    size = fake.z.grad.square().mean().sqrt() * fake.z.numel()
    assert size.item() == pytest.approx(CRITIC.weight, rel=1e-3)
