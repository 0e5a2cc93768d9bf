"""The gallery, the bank, memory attention, and driving with them."""

import math
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from miralib import MiraError, bodies, memory
from miralib.arena import Match
from miralib.config import changed
from miralib.memory import Gallery, Memory, tour
from miralib.memory.attention import MemoryConfig, MemoryWorld, Recalled, plucker
from miralib.memory.bank import MemoryBank, Retrieval, in_view, shown_by
from miralib.memory.training import MemoryStage
from miralib.metrics.pixels import psnr
from miralib.training.optimiser import FitConfig
from scripts.train_papers import fit_probe

pytestmark = pytest.mark.usefixtures("seeded", "home")
CONFIG = MemoryConfig(
    world=changed(tiny.WORLD, {"players": 1, "stack": {"registers": 1}}), after=(0, 1)
)


def pose(x=0.0, y=0.0, yaw=0.0):
    row = torch.zeros(bodies.FIELDS)
    row[:2], row[bodies.CAMERA] = torch.tensor([x, y]), torch.tensor([math.cos(yaw), math.sin(yaw)])
    return row


def filled(yaws, **options):
    bank = MemoryBank(Retrieval(**{"recent": 0} | options))
    for yaw in yaws:
        bank.add(torch.zeros(1), pose(yaw=yaw))
    return bank


def times(bank, yaw, rng=None):
    return [entry.time for entry in bank.recall(pose(yaw=yaw), rng)]


def network():
    return tiny.randomised(MemoryWorld(CONFIG, tiny.CODEC))


def test_the_gallery_is_the_same_match_with_other_walls():
    seed = next(s for s in range(2, 99) if Match(s).arena == Match(1).arena)
    plain, hung = Match(1), Gallery(1)
    for _ in range(30):
        plain.step(), hung.step()
    assert np.array_equal(plain.bodies(), hung.bodies())
    assert np.array_equal(plain.render()[:, 40:], hung.render()[:, 40:])
    assert psnr(plain.render(), hung.render()).max() < 25
    assert np.array_equal(hung.branch().render(), hung.render())
    assert not np.array_equal(Gallery(seed).art, hung.art)


def test_a_tour_comes_back_to_what_it_saw_long_before():
    views = in_view(torch.from_numpy(tour(3, 200, (16, 28)).poses))
    best = np.array([shown_by(car[120:], car[:100]).max(1) for car in views])
    assert (best > 0.8).mean() > 0.9


def test_overlap_falls_as_the_camera_turns_away():
    ahead, *others = in_view(torch.stack([pose(yaw=yaw) for yaw in (0, 0, 0.4, 0.8, math.pi)]))
    same, near, far, behind = shown_by(ahead[None], np.array(others))[0]
    assert same == 1 and same > near > far > behind and behind < 0.02


def test_retrieval_takes_the_best_view_then_the_newest_and_skips_their_likes():
    bank = filled([0, 3, 0.8, 0, 2], count=2)
    assert times(bank, 0) == [3, 2]
    assert times(filled([0, 3, 0.8, 0, 2], count=2, threshold=1), 0) == [3, 0]
    assert times(filled([0, 3, 0.3], count=1, time_penalty=0), 0) == [0]
    assert times(filled([0, 3, 0.3], count=1, time_penalty=1), 0) == [2]
    assert times(filled([3, 0, 0], recent=2), 0) == [0] and times(filled([]), 0) == []
    assert len({tuple(times(bank, 0, np.random.default_rng(n))) for n in range(9)}) > 3


def test_a_full_bank_forgets_what_it_has_twice():
    bank = filled([3, 1.5, *[0] * 500], capacity=4)
    assert len(bank.entries) == 4 and times(bank, 3)[0] == 0 and times(bank, 0)[0] == 501


def test_rays_are_relative_to_the_frame_that_asks():
    points = torch.tensor([[0.0, 0.0], [0.3, -0.1]])
    own = plucker(pose(1, 2, 0.7), pose(1, 2, 0.7), points)
    assert tiny.close(own, plucker(pose(), pose(), points)) and not own[:, 3:].any()
    aside = plucker(pose(0, 1), pose(), points)
    assert tiny.close(aside, plucker(pose(2, 5, math.pi / 2), pose(3, 5, math.pi / 2), points))
    assert tiny.close(aside[0, 3:], torch.tensor([-math.sin(0.25), 0, -math.cos(0.25)]))


def test_poses_reach_the_queries_and_keys_but_not_the_values():
    layer, (x, state, states) = network().layers[0], torch.randn(3, 1, 6, 16)
    alike, at = torch.randn(1, 1, 16).expand(1, 6, 16), torch.ones(1, 6, dtype=torch.bool)
    assert tiny.apart(layer(x, state, x, states, at), layer(x, state, x, -states, at))
    assert tiny.apart(layer(x, state, x, states, at), layer(x, -state, x, states, at))
    assert not layer(x, state, 0 * alike, states, at).any()


def test_each_latent_reads_its_own_memories_and_no_empty_place():
    net, z, tau = network(), tiny.latents(1, 3, 1), torch.rand(1, 3)
    given = {"previous": z, "keys": tiny.keys(1, 3, 1, 2), "absent": torch.zeros(1, 3, 1).bool()}
    gaps = torch.tensor([[[0, 0], [5, 0], [5, 9]]])
    recalled = Recalled(
        pose().expand(1, 3, -1), tiny.latents(1, 3, 2), pose(1).expand(1, 3, 2, -1), gaps
    )

    def velocity(place=None):
        other = recalled.z.clone()
        other[(0, *place) if place else slice(0)] += 1
        with net.recalling(recalled._replace(z=other)):
            return net.world(z, tau, 0 * tau, **given)

    assert tiny.close(velocity((1, 1)), velocity())
    assert tiny.close(velocity((2, 1))[:, :2], velocity()[:, :2])
    assert tiny.apart(velocity((2, 1)), velocity())
    assert tiny.close(velocity()[:, 0], net.world(z, tau, 0 * tau, **given)[:, 0])


def test_the_probe_learns_the_pose_that_comes_next():
    yaws = 0.3 * torch.arange(40) + 6 * torch.rand(60, 1)
    poses = torch.stack([torch.stack([pose(yaw=yaw) for yaw in track]) for track in yaws.tolist()])
    z = poses[..., bodies.CAMERA]
    error = fit_probe(z, poses, 8)(z)[:, :-1] - poses[:, 1:]
    assert error[..., bodies.CAMERA].norm(dim=-1).mean() < 0.15


def test_a_stage_trains_resumes_saves_and_drives(dino, tmp_path):
    model, fit = tiny.model(dino), FitConfig(steps=2, batch=2, warmup=0)
    stage = MemoryStage(net=CONFIG, fit=fit, matches=1, seconds=1)
    trained = stage(model, tmp_path / "run")
    assert tiny.same_weights(trained.net, stage(model, tmp_path / "run").net)
    trained.save(tmp_path / "memory.safetensors")
    again = memory.load(tmp_path / "memory.safetensors", model)
    laps = tour(0, 14, tiny.SIZE)

    def driven(it: Memory, seed=3):
        drive = it.start(laps.frames[:, :12], laps.keys[:, :12], laps.poses[:, :12], seed)
        return drive, drive.step(laps.keys[:, 11:13], laps.poses[:, 13])

    drive, frames = driven(trained)
    assert frames.shape == (4, 2, *tiny.SIZE, 3) and np.array_equal(frames, driven(again)[1])
    assert not any(np.array_equal(frames, driven(again, seed)[1]) for seed in (4, 3 + 2**32))
    assert all(0 < len(entries) and entries[0].time < 3 for entries in drive.recalled)
    with pytest.raises(MiraError, match="another codec"):
        memory.load(tmp_path / "memory.safetensors", replace(model, codec=tiny.codec(channels=2)))
    with pytest.raises(MiraError, match="poses must be"):
        drive.step(laps.keys[:, 11:13], laps.poses)
    with pytest.raises(MiraError, match="multiple of 2"):
        trained.start(laps.frames[:, :3], laps.keys[:, :3])


def test_a_latent_is_remembered_with_its_own_memories_and_no_others():
    net, passes = network(), []
    z, keys = tiny.latents(1, 6), tiny.keys(1, 6, 2)
    poses = torch.stack([pose(yaw=0.1 * n) for n in range(6)])[None]
    drive = memory.Drive(Memory(tiny.codec(), net), z, keys, poses, 0, False)

    def listen(_, args, rest):
        passes.append((int(rest["cache"].position), float(args[1][0, 0])))

    net.world.register_forward_pre_hook(listen, with_kwargs=True)
    for _ in range(2):
        passes.clear()
        drive.step(tiny.keys(1, 2), pose()[None])
        assert len({position for position, _ in passes}) == 1
        assert passes[-1][1] == pytest.approx(1 - memory.drive.SAMPLING.context_noise)
