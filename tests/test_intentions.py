"""The drone, its words, the clip pipeline, the judge, the critics and both phases of training."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from miralib import MiraError, intentions
from miralib.arena import Match
from miralib.config import changed
from miralib.data.video import write_video
from miralib.intentions import Pilot, clips, critics, drone, judge, training, words
from miralib.intentions.pilot import PilotConfig, PilotWorld
from miralib.stream import Sampling
from miralib.training.optimiser import FitConfig

pytestmark = pytest.mark.usefixtures("seeded", "home")
CONFIG = PilotConfig(world=changed(tiny.WORLD, {"players": 1, "previous": 1}))
FIT = FitConfig(steps=2, batch=2, warmup=0)
ABOVE = np.array([0, -2000, 900, np.pi / 2, -0.3, 0])  # the ball is straight ahead


def ball(pose):
    """Its row, column and size in pixels, and how much higher the sky ends on the right."""
    view = drone.view(Match(3), pose)[8:-8].astype(int)
    rows, columns = np.nonzero(view.min(-1) > 195)
    grass = (view[..., 1] > view[..., 2] + 50).sum(0)
    return np.array([rows.mean(), columns.mean(), len(rows), grass[-1] - grass[0]])


@pytest.mark.parametrize(
    "axis, reading, sign",
    [("forward", 2, 1), ("right", 1, -1), ("up", 0, 1)]
    + [("turn right", 1, -1), ("look up", 0, 1), ("roll right", 3, 1)],
)
def test_each_axis_moves_the_picture_as_its_name_says(axis, reading, sign):
    poses = drone.path(ABOVE, np.eye(6)[drone.AXES.index(axis)], 9)
    assert sign * (ball(poses[-1]) - ball(ABOVE))[reading] > 3


def test_a_paths_motion_is_read_back_from_its_poses():
    rng = np.random.default_rng(0)
    for family, (moves, turns) in [*drone.FAMILIES.items()] * 5:
        motion = drone.motion_of(drone.random_path(rng, family))
        assert (abs(motion) > 0.69).reshape(2, 3).sum(1).tolist() == [moves, turns]
        assert np.sort(abs(motion))[-1 - moves - turns] < 1e-9


def test_every_wording_has_one_meaning_and_the_unseen_ones_are_never_taught():
    each = [w for pair in words.WORDINGS for w in pair]
    phrases = [phrase for w in each for phrase in w.taught + w.unseen]
    assert len(set(phrases)) == len(phrases) and min(len(w.taught) for w in each) >= 25
    known = {word for w in each for phrase in (*w.taught, w.outcome) for word in phrase.split()}
    strange = [bool({*phrase.split()} - known) for w in each for phrase in w.unseen]
    assert (sum(strange), len(strange)) == (12, 48)
    asked = words.intend(np.array([0.1, 0, 0.8, -1, 0, 0]), np.random.default_rng(0))
    assert asked.motion.tolist() == [0, 0, 1, -1, 0, 0] and "left" in asked.text
    assert "falls away" in words.expand(asked, np.random.default_rng(0))


def test_the_pipeline_drops_still_clips_and_cuts_and_captions_the_rest(tmp_path):
    moving = drone.film(Match(3), drone.path(ABOVE, np.eye(6)[3], drone.FRAMES))
    video = np.concatenate([moving[[0] * 17], moving, moving[:9], 255 - moving[9:], moving[:5]])
    assert clips.cut(video) == [slice(17, 34)]
    vlm = SimpleNamespace(answer=lambda clip, question, words: f"{len(clip)} frames.")
    (example,) = clips.from_videos([write_video(tmp_path / "my flight.mp4", video, zoom=2)], vlm)
    assert example.captions == ["17 frames. 17 frames."]
    assert np.abs(example.frames - moving.astype(int)).mean() < 6
    with pytest.raises(MiraError, match="No clip is left"):
        training.lessons(tiny.codec(), [])


def test_the_judge_passes_the_true_flight_and_no_still_or_other_one():
    for trial in judge.trials(2, ["rotation", "compound"]):
        assert trial.aligned(trial.video) and not trial.aligned(trial.video[[0] * drone.FRAMES])
        assert not trial._replace(options=np.roll(trial.options, 1, 0)).aligned(trial.video)
        assert len({tuple(x + 0) for x in judge.rivals(trial.intention.motion)}) == 12


def test_a_sentence_is_read_clause_by_clause_in_any_order():
    net = PilotWorld(CONFIG, tiny.CODEC)
    texts = "Rise, and turn left.", "turn left while rise", "rise left and turn", "..."
    read = net.read(texts, 1)
    assert read[:, 0, 0].any(-1).sum(-1).tolist() == [2, 2, 2, 1]
    a, b, c, _ = net.world.keys(read, torch.zeros(4, 1, 1, dtype=torch.bool))
    assert tiny.close(a, b) and not tiny.close(a, c)


def test_before_any_training_the_pilot_draws_the_last_latent_give_or_take_its_change():
    net = PilotWorld(CONFIG, tiny.CODEC)
    torch.nn.init.zeros_(net.world.head.weight), torch.nn.init.zeros_(net.world.head.bias)
    still = tiny.latents(8, 1)

    def changes(steps):
        pilot = Pilot(tiny.codec(), net, Sampling(steps=steps, knee=0.5))
        return pilot.draw(still, ["rise"] * 8, 1, 0, 1).diff(dim=1)

    assert changes(1).abs().max() < 1e-5
    assert changes(40).std() == pytest.approx(CONFIG.change, rel=0.15)
    with pytest.raises(ValueError, match="previous latent"):
        PilotConfig(world=replace(CONFIG.world, previous=0))


def test_guidance_of_zero_ignores_the_words_and_more_does_not(dino):
    pilot = Pilot(tiny.codec(extractor=dino), tiny.randomised(PilotWorld(CONFIG, tiny.CODEC)))
    frame = tiny.frames().numpy()

    def same(guidance):
        a, b = (
            pilot.imagine(frame, x, 0.3, guidance=guidance) for x in ("rise", "turn to the left")
        )
        assert a.shape == (7, *tiny.SIZE, 3)
        return np.abs(a - b.astype(int)).max() <= 1

    assert same(0) and not same(1)
    still = tiny.latents(2, 1)
    alone, padded = (pilot.draw(still, ["rise", x], 1, 0, 2)[0] for x in ("sink", "go " * 9))
    assert tiny.close(alone, padded)
    assert not tiny.close(alone, pilot.draw(still, ["rise", "sink"], 1, 2**32, 2)[0])
    for text, fault in {" ": "Say what", "up " * 200: "128 tokens"}.items():
        with pytest.raises(MiraError, match=fault):
            pilot.imagine(frame, text)


def test_self_play_keeps_the_critics_favourite_under_the_basic_wording():
    pilot = Pilot(tiny.codec(), tiny.randomised(PilotWorld(CONFIG, tiny.CODEC)))
    stage, stills, asked = (
        training.SelfPlay(fit=FIT, matches=1, intentions=2),
        tiny.latents(3, 1),
        [],
    )

    def brightness(sign):
        def critic(video, intention, criterion):
            asked.append(criterion)
            return sign * video.mean()

        found = stage.winners(pilot, stills, critic, np.random.default_rng(0))
        assert all("so that" not in text for (text,) in found.captions)
        return pilot.show(found.z.float()).mean((1, 2, 3, 4))

    assert (brightness(1) > brightness(-1)).all()
    assert asked == [*critics.CRITERIA] * 2 * 2 * stage.wordings * stage.seeds


def test_both_phases_train_and_the_pilot_is_saved(dino, tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "FLIGHTS", 3)
    monkeypatch.setattr(critics, "critic", lambda *_: lambda video, *_: float(video.mean()))
    model = tiny.model(dino)
    first = training.Supervised(net=CONFIG, fit=FIT, matches=1)(model, tmp_path / "1")
    rounds = training.SelfPlay(
        fit=replace(FIT, learning_rate=0.01), matches=1, intentions=1, seeds=1
    )
    second = rounds(first, tmp_path / "2")
    assert not tiny.same_weights(first.net, second.net)
    second.save(tmp_path / "pilot.safetensors")
    assert tiny.same_weights(intentions.load(tmp_path / "pilot.safetensors", model).net, second.net)


def test_the_shipped_critic_notices_a_wrong_motion_and_each_damage():
    rate, rng, wins = critics.critic("motion"), np.random.default_rng(0), []
    for family in [*drone.FAMILIES] * 2:
        poses = drone.random_path(rng, family)
        video, asked = drone.film(Match(5), poses), words.intend(drone.motion_of(poses), rng)
        bad = [(video, asked._replace(motion=-asked.motion))]
        bad += [
            (critics.damaged(torch.tensor(video), x, rng).numpy(), asked) for x in critics.DAMAGES
        ]
        wins.append(
            [
                rate(video, asked, x) > rate(*pair, x)
                for x, pair in zip(critics.CRITERIA, bad, strict=True)
            ]
        )
    assert (np.sum(wins, 0) >= 5).all()


def test_a_sentence_that_was_never_taught_gets_a_remark():
    from miralib.intentions.words import expand, intend, remark

    rng = np.random.default_rng(0)
    for motion in rng.integers(-1, 2, (50, 6)):
        asked = intend(motion, rng)
        assert remark(asked.text) == remark(expand(asked, rng).upper()) == ""
    assert "a guess" in remark("make the drone dance") and "a guess" in remark("上へ")
    assert remark("do a barrel roll").endswith(": barrel, do.")
