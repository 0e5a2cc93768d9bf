"""A guide that keeps the score: its rules against the simulator's, its marks, and its priming."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file

import miralib
from miralib import bodies as B
from miralib.arena import FPS, VIEW_SIZE, Match, hud, match
from miralib.arena.hud_reading import ILLEGIBLE, read_scoreboard, shows_replay
from miralib.codec import Codec, CodecConfig
from miralib.config import changed, parse
from miralib.data.video import encode_h264, read_video
from miralib.errors import MiraError
from miralib.guide import Guide, GuideConfig, scoreboard
from miralib.guide.camera import Camera, picture_points
from miralib.guide.marks import Marks, MarksConfig
from miralib.guide.referee import Referee, Ruling
from miralib.guide.scoreboard import Progress
from miralib.guide.sketch import SketchConfig, shown, with_sketch
from miralib.guide.training.lettering import with_random_boards
from miralib.guide.training.stages import DRAWING_STAGES, GUIDE_STAGES
from miralib.guide.truth import watch
from miralib.labels import BALL_LABEL, HUD_LABEL
from miralib.loading import take_shipped_encoder
from miralib.stream import Runtime
from miralib.training import load_recipe, train
from miralib.training.identity import encoder_identity, weights_identity

SEED, FRAMES = 3, 800
NETWORKS = tiny.GUIDE | {"referee": {"width": 16, "layers": 1}, "marks": {"spots": 2}}
ARENA_CODEC = CodecConfig(decoder=tiny.STACK)


@pytest.fixture(scope="module")
def watched():
    """The states that a match with a goal shows, its boards, and the first frame of a replay."""
    states, boards, _ = watch(Match(SEED), FRAMES)
    return states, boards, int(boards[:, B.REPLAYING].nonzero()[0, 0])


def board_row(blue, orange, played):
    row = torch.zeros(B.FIELDS)
    row[:3] = torch.tensor([blue, orange, played])
    return row


def drawn_board(blue, orange, clock, replay=False):
    views, labels = np.full((4, *VIEW_SIZE, 3), 90, np.uint8), np.zeros((4, *VIEW_SIZE), np.uint8)
    hud.draw(views, labels, [blue, orange], clock, np.ones(4), replay)
    return views[0], labels[0]


def scoring_model():
    plain = tiny.model()
    world = tiny.randomised(with_sketch(plain.world, SketchConfig(texels=4, scoreboard=True)))
    guide = tiny.randomised(Guide(parse(GuideConfig, NETWORKS, "tiny"), tiny.CODEC, Camera()))
    for weight in guide.dynamics.parameters():
        weight.data *= 0.5
    guide.referee.scene.head.bias.data[:] = -100  # it never sees a goal
    return replace(plain, world=world, guide=guide)


def frames_of(stream):
    return np.stack([stream.step(np.ones((4, 9), bool), [1]) for _ in range(3)]).astype(int)


def test_the_rules_are_the_arenas():
    ours = scoreboard.SECOND, scoreboard.MATCH, scoreboard.COUNTDOWN, scoreboard.REPLAY
    assert ours == (FPS, FPS * match.MATCH_SECONDS, match.COUNTDOWN, match.REPLAY)
    assert Match(0)._recent.maxlen == scoreboard.REMEMBERED


def test_given_true_motion_it_shows_a_goal_its_replay_and_the_kickoff_as_the_arena_does(watched):
    states, boards, replay = watched
    start, kickoff = replay - 81, replay + scoreboard.REPLAY + 1
    state, board = states[[start]], boards[[start]]
    progress = Progress.at(state, board[:, B.SCORE], board[:, B.PLAYED], 2)
    for frame in range(start + 2, kickoff + 30, 2):
        # The dynamics go from a celebration straight to a kickoff, and never stand still.
        waiting = replay + 1 < frame < kickoff + scoreboard.COUNTDOWN
        moved = states[[kickoff if frame == replay + 1 else frame]] + 9 * waiting
        state, progress = progress.step(state, moved, 2)
        found, board = progress.shown(state, 2)
        assert found[0].equal(states[frame]), frame - replay
        assert (board[0] - boards[frame]).abs().le(board_row(0, 0, 2)).all(), frame - replay
    assert progress.score.sum() == boards[start, B.SCORE].sum() + 1


def test_a_replays_camera_puts_the_ball_where_the_renderer_does(watched):
    states, boards, replay = watched
    game, frame = Match(SEED), replay + 10
    while game.frame < frame:
        game.step()
    view = shown(states[frame], boards[frame], Camera())[2]
    at, _ = Camera().project(view[0], view[1, B.POSITION])
    pictures, masks = game.render_with_masks()
    ball = picture_points(VIEW_SIZE, *VIEW_SIZE)[torch.from_numpy(masks[2] == BALL_LABEL)]
    assert (ball.mean(0) - at).abs().max() < 1 / VIEW_SIZE[1] and shows_replay(pictures).all()


@pytest.mark.parametrize("blue, orange", [(0, 7), (12, 3), (9, 10), (25, 18)])
@pytest.mark.parametrize("played, clock", [(0, 300), (2599, 171), (6260, 13)])
def test_digits_are_marked_and_read_where_the_arena_draws_them(blue, orange, played, clock):
    picture = drawn_board(blue, orange, clock)[0]
    assert read_scoreboard(picture).tolist() == [blue, clock, orange] and not shows_replay(picture)

    # With the game's own letters for glyphs, the marks are its ink, but for the colon.
    marks = Marks(MarksConfig(channels=1), ARENA_CODEC, Camera()).requires_grad_(False)
    marks.glyphs[:, 0] = (
        torch.tensor(np.stack([hud.text(str(n), (0, 0, 0)) for n in range(10)]))[..., 0] > 0
    )
    marks.panels.zero_()
    view = shown(torch.zeros(5, B.FIELDS), board_row(blue, orange, played), Camera())
    ink, covered = (x[-1, 0].numpy() > 0 for x in marks._board(marks.read(view[:1])))
    picture, labels = drawn_board(blue % 10, orange % 10, clock)
    assert np.array_equal(ink, (picture[:7] == hud.INK).all(-1) & covered)
    assert ((labels[0] == HUD_LABEL) != covered[0]).sum() == 3


def test_a_random_scoreboard_is_the_same_in_the_state_and_in_its_pictures(watched):
    marks = Marks(MarksConfig(), ARENA_CODEC, Camera())
    state = shown(watched[0][40:44:2], watched[1][40:44:2], Camera())[None, :, 0].expand(
        8, -1, -1, -1
    )
    frames = torch.zeros(8, 2, 2, *VIEW_SIZE, 3, dtype=torch.uint8)
    torch.manual_seed(0)
    state, frames = with_random_boards(marks, state, frames, frames[..., 0])
    found, board = read_scoreboard(frames[:, :, -1].numpy()), state[:, :, -1].numpy()
    assert np.array_equal(found[..., ::2], board[..., B.SCORE]) and len({*found[:, 0, 1]}) > 4
    assert np.array_equal(found[..., 1:2], 300 - board[..., B.PLAYED] // 20)
    banners = shows_replay(frames[:, :, -1].numpy())
    assert np.array_equal(banners[..., None], board[..., B.REPLAYING]) and 0 < banners.mean() < 1


def test_a_picture_with_no_scoreboard_or_a_smeared_one_is_illegible():
    picture = drawn_board(1, 2, 100)[0]
    smeared = np.mean([np.roll(picture, shift, 1) for shift in (-1, 0, 1)], 0).astype(np.uint8)
    assert (read_scoreboard(np.stack([picture[::-1], smeared])) == ILLEGIBLE).all()


def test_marks_are_nothing_until_trained_and_then_only_near_their_body(watched):
    marks = Marks(MarksConfig(), ARENA_CODEC, Camera()).requires_grad_(False)
    states = watched[0][[0, 0]]
    states[1, 0, B.POSITION] = 2 * states[1, 1, B.POSITION]  # behind the first car's camera
    views = shown(states, watched[1][[0, 0]], Camera())[:, :1]
    assert not marks(views).any()
    marks.embed.weight.normal_()
    with_ball, without = marks(views)[:, 0, 0]
    moved = (with_ball - without).abs().amax(-1).view(ARENA_CODEC.decoder_grid) > 0.5
    assert moved[2:4, 6:8].any() and not moved[:, :4].any() and not moved[:, -4:].any()


def filmed(boards):
    """Uint8 [1, 4, F, H, W, 3], for Blue's goals, Orange's, the frames played and any replay."""
    pictures = [drawn_board(b, o, abs(300 - t // 20), *replay)[0] for b, o, t, *replay in boards]
    return np.stack(pictures)[None, None].repeat(4, 1)


def ruling_on(frames, celebrating=(), ball=-9.0):
    referee, scenes = Referee(tiny.CODEC, 16, 1), -torch.ones(1, 8, 2)
    scenes[:, list(celebrating), 0] = 1
    referee.read_scene = lambda _: scenes
    return referee(tiny.latents(1, 8, 4), frames, torch.full((1, 8), ball))


@pytest.mark.parametrize("played", [1234, 5990, 6404])
@pytest.mark.parametrize("goal", [False, True])
def test_the_referee_times_a_tick_and_takes_a_new_score_for_a_goal(played, goal):
    ruling = ruling_on(filmed([(11, 2 + goal * (t > 9), played + t - 15) for t in range(16)]))
    assert ruling.score.tolist() == [[11, 2 + goal]] and ruling.stopped[0, -1] == goal
    assert ruling.played == played and not ruling.doubtful


def test_the_referee_remembers_a_goal_that_has_left_the_views_until_its_replay_ends():
    assert ruling_on(filmed([(1, 3, 100)] * 16), [3, 4]).stopped[0, -1]
    assert ruling_on(filmed([(1, 2 + (t > 0), 100) for t in range(21)])).stopped[0, -1]
    kickoff = ruling_on(filmed([(1, 3, 100, t < 6) for t in range(16)]), [1])
    assert kickoff.stopped[0].tolist() == [True] * 3 + [False] * 5


def test_what_looks_like_a_celebration_is_none_while_the_ball_is_in_plain_view():
    assert not ruling_on(filmed([(1, 3, 100)] * 16), [3, 7], ball=9.0).stopped.any()
    assert ruling_on(filmed([(1, 3, 100, True)] * 16), ball=9.0).stopped.all()


def test_the_referee_reads_a_compressed_video_and_doubts_a_blurred_one(tmp_path):
    frames = filmed([(7, 12, 1234)] * 4)
    encode_h264(tmp_path / "view.mp4", frames[0, 0], FPS, "yuv420p", {"crf": "23"})
    stored = ruling_on(read_video(tmp_path / "view.mp4")[None, None])
    smeared = 0.6 * frames + 0.2 * (np.roll(frames, 1, -2) * 1.0 + np.roll(frames, -1, -2))
    blurred = ruling_on(smeared.astype(np.uint8))
    assert stored.score.tolist() == blurred.score.tolist() == [[7, 12]]
    assert (stored.doubtful, blurred.doubtful) == (False, True)


@pytest.mark.parametrize("size", [(64, 112), (96, 161), (128, 224)])
def test_the_scoreboard_is_read_at_any_size(size):
    views, labels = np.zeros((4, *size, 3), np.uint8), np.zeros((4, *size), np.uint8)
    hud.draw(views, labels, [3, 14], 159, np.ones(4), True)
    assert (read_scoreboard(views) == [3, 159, 14]).all() and shows_replay(views).all()


def test_its_stream_is_the_same_on_both_paths_and_its_marks_reach_the_picture(tmp_path):
    scoring_model().save(tmp_path)
    model = miralib.load(tmp_path, precision="fp32")
    model = replace(model, opening=model.opening._replace(z=tiny.latents(2, 4)))
    fast = frames_of(model.start())
    slow = frames_of(replace(model, runtime=Runtime(kernels="reference")).start())
    assert abs(fast - slow).max() <= 1
    model.guide.marks = None
    assert abs(fast - frames_of(model.start())).max() > 10


@pytest.mark.parametrize("why", ["no scoreboard", "one picture"])
def test_what_it_cannot_read_is_played_without_it_and_it_says_so(why):
    model, z, frames = scoring_model(), tiny.latents(2, 4), filmed([(0, 0, 0)] * 4)[0]
    if why == "no scoreboard":
        frames = frames[:, :, ::-1]
    else:
        z = z[:, :1].expand_as(z)
    with pytest.warns(UserWarning, match=why):
        stream = model.primed(z, None, 0, frames)
    alone = replace(model, guide=None).primed(z, None, 0, frames)
    assert np.array_equal(frames_of(stream), frames_of(alone))
    with pytest.raises(MiraError, match="no guide"):
        _ = stream.state


def test_it_says_so_if_no_view_shows_the_ball():
    model = scoring_model()
    model.guide.reader.offsets.data[:, 6] = -100
    with pytest.warns(UserWarning, match="No view shows the ball"):
        model.primed(tiny.latents(2, 4), None, 0, filmed([(0, 0, 0)] * 4)[0])


def test_a_replay_leads_to_a_kickoff_and_is_left_out_of_the_reading_of_one(monkeypatch):
    guide, z, keys = scoring_model().guide, tiny.latents(2, 3, 4), tiny.keys(2, 3, 4, 2)
    guide.dynamics.kickoffs.normal_()
    stopped = torch.tensor([[False, False, True], [True, False, False]])
    ruling = Ruling(stopped, torch.ones(2, 2), torch.full((2, 1), 50.0), False)
    monkeypatch.setattr(guide.referee, "forward", lambda *_: ruling)
    other, rest = torch.cat([z[:, :1] + 1, z[:, 1:]], 1), (keys[..., 0, 0] & False, np.zeros(0))
    with pytest.warns(UserWarning, match="next kickoff"):
        first, second = (guide.prime(x, keys, *rest)[1] for x in (z, other))
    assert first.state[0].equal(guide.dynamics.kickoffs[0]) and first.state.equal(second.state)
    assert first.progress.pause.tolist() == [[scoreboard.COUNTDOWN], [0]]


def test_drawing_trains_the_decoder_changes_no_latent_and_resumes(dino, tmp_path):
    changes, fit = (
        tiny.recipe(dino),
        {"fit": {"steps": 2, "batch": 2, "warmup": 0, "learning_rate": 0.01}},
    )
    changes["stages"][1] |= {"objective": {"guided": 0.5}, "skip_replays": False}
    changes["data"] = {"matches": 1, "seconds": 1, "render": True}
    changes["guide"] = dict.fromkeys(GUIDE_STAGES, fit) | {"drawing": fit | {"matches": 1}}
    changes["guide"]["lettering"] = fit | {"matches": 1, "guided": 1}
    changes["guide"]["lens"] = fit | {"matches": 1}
    networks = NETWORKS | {"marks": {"spots": 2, "lettering": True}, "lens": tiny.LENS}
    changes["guide"] |= {"networks": networks, "matches": 1, "seconds": 5}
    changes["guide"]["sketch"] = {"scoreboard": True}
    recipe = changed(load_recipe("smoke"), changes)
    train(recipe, tmp_path, "codec")
    train(recipe, tmp_path, "world")
    before = miralib.load(tmp_path)
    assert not before.guide.marks.embed.weight.any()

    histories = train(recipe, tmp_path)
    after = miralib.load(tmp_path)
    assert list(histories) == ["codec", "single", "multi", *GUIDE_STAGES]
    assert after.guide.marks.embed.weight.any() and after.world.sketch.board.weight.any()
    drawn, lettered = (load_file(tmp_path / f"stages/{x}.safetensors") for x in DRAWING_STAGES)
    moved = {name for name in drawn if not drawn[name].equal(lettered[name])} - {"history"}
    assert moved and all(name.startswith("weights/marks.lettering.") for name in moved)
    assert encoder_identity(after.codec) == encoder_identity(before.codec)
    assert weights_identity(after.codec) != weights_identity(before.codec)
    assert train(recipe, tmp_path) == histories
    assert tiny.same_weights(miralib.load(tmp_path).codec, after.codec)


def test_only_a_codec_of_its_shape_takes_the_shipped_encoder():
    theirs = miralib.load(device="cpu").codec
    take_shipped_encoder(codec := Codec(changed(theirs.cfg, {"decoder": asdict(tiny.STACK)})))
    assert encoder_identity(codec) == encoder_identity(theirs)
    with pytest.raises(MiraError, match="another codec.channels.*shipped_encoder"):
        take_shipped_encoder(Codec(changed(theirs.cfg, {"channels": 16})))


def test_a_recipe_that_the_first_release_wrote_gains_no_new_part(tmp_path):
    old = asdict(load_recipe("shipped"))
    for name in ("referee", "drawing", "lettering", "lens", "shipped_encoder"):
        del old["guide"][name]
    for name in ("cell", "referee", "marks", "lens"):
        del old["guide"]["networks"][name]
    del old["guide"]["sketch"]["scoreboard"]
    old["stages"] = [stage | {"skip_replays": True} for stage in old["stages"]]
    (tmp_path / "recipe.json").write_text(json.dumps(old | {"format_version": 1}))
    guide = load_recipe("shipped", tmp_path / "recipe.json").guide
    assert guide.stages == ("dynamics", "driver", "reader", "tracker")
    assert guide.networks.cell.width == 64 and not guide.networks.lens
