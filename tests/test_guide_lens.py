"""The lens: its geometry, and what the shipped one makes of frames that it has never seen."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F

import miralib
from miralib import bodies as B
from miralib.arena import FPS, VIEW_SIZE, Match
from miralib.data import record
from miralib.data.video import encode_h264, read_video
from miralib.guide.atlas import Atlas, AtlasConfig
from miralib.guide.camera import Camera, direction, turned, unturned


def test_the_scenery_flows_as_a_small_move_of_the_car_would_carry_it():
    atlas, car = Atlas(AtlasConfig(texels=4), VIEW_SIZE, Camera()).double(), torch.zeros(B.FIELDS)
    car[B.POSITION], car[B.CAMERA] = torch.tensor([0.3, 0.5, 0.1]), direction(torch.tensor([0.7]))
    car, depth = car.double(), 0.5 + torch.rand(1, *atlas.blind.shape).double()
    camera = atlas.camera
    places = camera.eye(car) + depth[..., None] * camera.ray(car, atlas.points)
    flows = torch.cat(atlas._flow(depth), 2)[0].movedim(1, -1)
    for move, flow in zip(1e-6 * torch.eye(4).double(), flows, strict=True):
        moved = car.clone()
        moved[B.POSITION] += turned(move[:3], car[B.CAMERA])
        moved[B.CAMERA] = turned(car[B.CAMERA], direction(move[3:]))
        wanted = (camera.project(moved, places)[0] - camera.project(car, places)[0]) / 1e-6
        assert torch.allclose(flow, wanted[0], atol=1e-3)


@pytest.mark.parametrize("count, sharpened", [(9, 3), (6, 3), (5, 3), (4, 2), (1, 1)])
def test_each_latent_is_read_with_its_own_frames_and_one_that_has_none_without(count, sharpened):
    guide, z = tiny.guide(random=False, lens=tiny.LENS), tiny.latents(1, 3, 4)
    tiny.randomised(guide.lens)
    frames = np.random.default_rng(0).integers(0, 256, (1, 4, count, *tiny.CODEC.size, 3), np.uint8)
    plain, sharp = guide.read(z), guide.read(z, frames)
    assert plain.ball[..., :3].equal(guide.reader(z).ball) and not plain.ball[..., 3:].any()
    changed = [tiny.apart(plain.ball[:, t], sharp.ball[:, t]) for t in range(3)]
    assert changed == [False] * (3 - sharpened) + [True] * sharpened
    frames[:, :, -1] //= 2
    other = guide.read(z, frames)
    assert other.ball[:, :2].equal(sharp.ball[:, :2]) and tiny.apart(other.ball, sharp.ball)


@pytest.fixture(scope="module")
def moments():
    """Two frames [N, 4, 2, H, W, 3] of play in each of some matches, and the last state."""
    frames, states = [], []
    for seed in range(100, 124):
        match = Match(seed)
        while match.frame < 50 + 15 * (seed - 100) or match.phase != "play":
            match.step()
        frames.append(record(match.branch(match.frame - 1), 2).frames)
        states.append(match.bodies())
    return np.stack(frames), torch.from_numpy(np.stack(states))


@pytest.mark.parametrize("compressed", [False, True])
def test_the_shipped_lens_halves_the_readers_errors(moments, compressed, tmp_path):
    model, (frames, truth) = miralib.load(device="cpu", precision="fp32"), moments
    if compressed:
        video = frames.reshape(-1, *frames.shape[3:])
        encode_h264(tmp_path / "a.mp4", video, FPS, "yuv420p", {"crf": "18"})
        frames = read_video(tmp_path / "a.mp4").reshape(frames.shape)
    cars, ball = truth[:, None, 1:], truth[:, None, :1]
    point, depth = Camera().project(cars, ball[..., B.POSITION])
    near = (point.abs() < torch.tensor([0.45, 0.2])).all(-1) & ((depth[..., 0] - 1.5).abs() < 1)
    with torch.no_grad():
        z = torch.stack([model.encode(views, None)[0] for views in frames])
        plain, sharp = model.guide.read(z), model.guide.read(z, frames)

    def errors(reading):
        facing = unturned(F.normalize(reading.car[..., B.CAMERA], dim=-1), cars[..., B.CAMERA])
        spin = unturned(ball[..., B.SPIN], cars[..., B.CAMERA]) - F.pad(cars[..., B.TURN], (2, 0))
        gaps = [reading.car[..., B.POSITION] - cars[..., B.POSITION], facing[..., 1:]]
        gaps += [(reading.ball[..., :2] - point)[near], (reading.ball[..., 3:] - spin)[near]]
        return torch.stack([gap.norm(dim=-1).median() for gap in gaps])

    assert near.sum() >= 10 and (errors(sharp) < 0.5 * errors(plain)).all()
