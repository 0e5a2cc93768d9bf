"""The player and the rollout, on a small fake model. test_browser.py plays the real one."""

import gc
import io
import queue
import re
import subprocess
import sys
import threading
import time
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from miralib import table
from miralib.arena import Match
from miralib.data import record
from miralib.data.video import read_video, tile, write_video
from miralib.errors import MiraError
from miralib.game import get_game
from miralib.keys import BOOST, JUMP, KEYS, A, D, W
from miralib.play import Player, controller, pump
from miralib.play.game import Game
from miralib.play.keyboard import Keyboard, key_row, script_rows
from miralib.play.page import describe
from miralib.play.rollout import rollout
from miralib.play.wire import encode

PATIENCE = 60  # seconds: a bound that keeps a broken test from hanging, never a measure of speed
SIZE = (16, 28)


class FakeModel:
    """Frame `t` of a stream is flat grey, of level 4t. It keeps what it is given."""

    players, key_streams, size, fps, key_names = 4, 4, SIZE, 20, KEYS
    game, opening = "arena", SimpleNamespace(match_seed=1, frames=16)

    def __init__(self):
        self.starts = []
        self.before_step = lambda: None

    def start(self, seed=0):
        return self.stream(None, seed=seed)

    def stream(self, frames, keys=None, seed=0):
        self.starts.append((frames, seed))
        self.keys, self.absent = [], []
        self.frames = np.zeros((4, 2, *self.size, 3), np.uint8)
        return self

    def step(self, keys, absent=()):
        self.before_step()
        self.keys.append(np.array(keys))
        self.absent.append(list(absent))
        levels = 4 * (2 * len(self.keys) + np.array([-1, 0]))
        return self.frames + levels.astype(np.uint8)[:, None, None, None]

    def rows(self):
        return np.concatenate(self.keys, 1)


class PerfectModel(FakeModel):
    """It follows the stream's contract to the letter: rows T-1 and T give frames T and T+1."""

    def start(self, seed=0):
        self.match = get_game(self.game).match(self.opening.match_seed, False)
        opening = [self.match.render(self.size)]
        opening += [self.advance(None) for _ in range(self.opening.frames - 1)]
        self.frames = np.stack(opening[-2:], 1)
        return self

    def advance(self, keys):
        self.match.step(keys)
        return self.match.render(self.size)

    def step(self, keys, absent=()):
        assert not absent
        return np.stack([self.advance(keys[:, 0]), self.advance(keys[:, 1])], 1)


class FakeTable(FakeModel):
    game, size, key_names = "table", table.VIEW_SIZE, table.KEYS


class PerfectTable(PerfectModel, FakeTable):
    pass


class Client:
    """Stands where the browser does."""

    def __init__(self):
        self.model = FakeModel()
        self.inbox = queue.Queue()
        self.controller = controller.Controller(self.model, lambda *sent: self.inbox.put(sent))

    def send(self, type, **fields):
        self.controller.receive({"type": type, **fields})

    def until(self, wanted):
        while True:
            message, jpeg = self.inbox.get(timeout=PATIENCE)
            if wanted(message):
                return message if jpeg is None else message | {"jpeg": jpeg}

    def frame(self, ack=True):
        frame = self.until(lambda message: message.get("number"))
        if ack:
            self.send("ack", number=frame["number"])
        return frame


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("mira-")]


def threads_end():
    for thread in threads():
        thread.join(PATIENCE)
    return not threads()


def levels(path):
    """The numbers of the fake model's frames in a video."""
    return np.round(read_video(path).mean((1, 2, 3)) / 4).astype(int).tolist()


@pytest.fixture
def client():
    client = Client()
    yield client
    client.controller.close()
    assert not threads()


@pytest.mark.parametrize("cores, wanted", [(1, 1), (2, 1), (8, 2)])
def test_play_leaves_a_core_to_the_browser(client, monkeypatch, request, cores, wanted):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setattr(controller, "cores", lambda: cores)
    used = []
    client.model.before_step = lambda: used.append(torch.get_num_threads())
    client.controller._step(Game(client.model, 0), {})
    assert used == [wanted] and torch.get_num_threads() == 2


# ---- Keys


def presses(column):
    return int(np.sum(np.diff(np.array(column, int), prepend=0) == 1))


def test_a_double_tap_between_two_reads_is_two_presses():
    keyboard = Keyboard()
    for names in [["Space"], [], ["Space"], []]:
        keyboard.hold(key_row(names))
    assert [keyboard.read()[JUMP] for _ in range(5)] == [True, False, True, False, False]


def test_no_press_is_lost_or_made_up_and_no_key_sticks():
    rng = np.random.default_rng(0)
    keyboard, held, rows = Keyboard(), [], []
    for _ in range(200):
        for _ in range(rng.integers(4)):
            held.append(rng.random(9) < 0.5)
            keyboard.hold(held[-1])
        rows += [keyboard.read() for _ in range(5)]
        assert not held or (rows[-1] == held[-1]).all()
    for key in range(9):
        assert presses(np.array(rows)[:, key]) == presses(np.array(held)[:, key])


def test_mashing_a_key_does_not_build_up_lag():
    keyboard = Keyboard()
    for names in [["W"], []] * 50:
        keyboard.hold(key_row(names))
    assert presses([keyboard.read()[W] for _ in range(100)]) == 2


def test_a_script_keeps_time_and_its_shortest_taps():
    rows = script_rows([("w Shift", 0.33), ["Space", 0.001], ("", 0.33), ("D", 0.34)], 20, 60)
    assert rows.shape == (20, 9)
    assert rows.sum(0)[[W, BOOST, JUMP, D]].tolist() == [7, 7, 1, 7]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ([], "empty"),
        ([("W", 1), ("X", 1)], "Unknown key 'X'"),
        ([("W", 0)], "above 0"),
        ([("W", float("nan"))], "above 0"),
        ([("W", float("inf"))], "60 seconds"),
        ([("W", 40), ("A", 21)], "60 seconds"),
        (("W", 1.0), "list of"),
        (None, "list of"),
    ],
)
def test_a_bad_script_is_refused_before_any_of_it_is_played(script, cause):
    model = FakeModel()
    with pytest.raises(MiraError, match=cause):
        Player(model).drive(script)
    assert not model.starts


# ---- The simulator beside the model


@pytest.mark.parametrize("car", [None, 0, 3])
@pytest.mark.parametrize("model", [PerfectModel, PerfectTable])
def test_a_perfect_model_equals_the_simulator_beside_it(model, car):
    game, rng = Game(model(), 0, compare=True), np.random.default_rng(0)
    frames = [game.latest]
    for _ in range(8):
        frames += game.step(
            {} if car is None else {car: rng.random((2, len(model.key_names))) < 0.4}
        )
    assert [frame.index for frame in frames] == list(range(17))
    assert (frames[-1].picture != frames[-2].picture).any()
    for frame in frames:
        np.testing.assert_array_equal(*np.hsplit(frame.picture, 2))


def test_the_model_gets_the_rows_that_the_simulator_plays():
    model = FakeModel()
    game, mine = Game(model, 0, compare=True), np.stack([key_row("WA"), key_row("SD")])
    frames = game.step({1: mine}) + game.step({1: mine})
    match = Match(1, noise=False)
    while match.frame < model.opening.frames - 1:
        match.step()
    for row, frame in enumerate(frames):
        keys = match.bot_keys()
        keys[1] = mine[row % 2]
        np.testing.assert_array_equal(model.rows()[:, row], keys)
        match.step(keys)
        np.testing.assert_array_equal(np.hsplit(frame.picture, 2)[1], tile(match.render(SIZE)))
    assert model.absent == [[], []]


# ---- The table's page


@pytest.mark.parametrize("car", [None, 0, 1, 2, 3])
def test_a_seat_has_the_colour_of_its_disc_in_ones_own_view(car):
    views, labels = table.Match(0).render_with_masks()
    state = describe(FakeTable(), car)
    for player, seat in enumerate(state["cars"]):
        disc = views[car or 0][labels[car or 0] == 2 + player]
        assert np.median(disc, 0).tolist() == seat["colour"]
    assert tuple(key["name"] for key in state["keys"]) == table.KEYS
    words = [state["title"], state["hint"], *(key["does"] for key in state["keys"])]
    assert not re.search("car|boost|ball|driv", " ".join(words), re.IGNORECASE)


def test_a_script_calls_the_tables_keys_by_what_they_do():
    model = FakeTable()
    Player(model).drive([("D Sprint", 0.05), ("blow", 0.05)])
    held = [[table.KEYS[key] for key in np.flatnonzero(row)] for row in model.rows()[0]]
    assert held == [["D", "LShiftKey"], ["Space"]]
    with pytest.raises(MiraError, match="The keys are W A S D Sprint Blow"):
        Player(model).drive([("Boost", 0.1)])


# ---- The wire


def test_a_picture_keeps_its_finest_colours_on_the_wire():
    picture = tile(Match(1).render())
    received = Image.open(io.BytesIO(encode(picture)))
    error = np.asarray(received, float) - picture
    assert received.format == "JPEG"
    assert np.sqrt(np.mean(error**2)) < 2 and abs(error).max() < 16


def test_the_wire_loads_nothing_of_the_notebook():
    code = "import sys, miralib.play.wire; print({'anywidget', 'IPython'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


# ---- Live play


def test_nothing_runs_until_a_view_opens_and_then_only_the_warm_up(client):
    assert not client.model.starts and not threads()
    client.send("hello")
    assert client.until(lambda message: True)["warming"]
    still = client.until(lambda message: "index" in message)
    assert (still["index"], still["number"]) == (0, None)
    assert threads_end() and client.model.keys == []


def test_frames_arrive_whole_and_in_order_across_a_pause(client):
    client.send("hello")
    client.send("play")
    frames = [client.frame() for _ in range(3)]
    client.send("pause")
    assert threads_end()
    client.send("play")
    frames += [client.frame() for _ in range(6)]
    for index, frame in enumerate(frames, 1):
        picture = np.asarray(Image.open(io.BytesIO(frame["jpeg"])))
        assert frame["index"] == index
        np.testing.assert_array_equal(picture, np.full((32, 56, 3), 4 * index))


def test_keys_drive_the_chosen_car_and_the_model_drives_the_rest(client):
    client.send("hello")
    client.send("car", car=2)
    client.send("keys", down=["W", "LShiftKey"])
    client.send("play")
    assert client.frame()["keys"] == ["W", "LShiftKey"]
    assert np.argwhere(client.model.keys[0][:, 0]).tolist() == [[2, W], [2, BOOST]]
    assert client.model.absent[0] == [0, 1, 3]
    client.send("car", car=None)
    for _ in range(pump.WINDOW + 6):
        client.frame()
    assert client.model.absent[-1] == [0, 1, 2, 3] and len(client.model.starts) == 1


def test_taps_made_while_paused_are_not_played_later(client):
    client.send("hello")
    client.send("keys", down=["Space"])
    client.send("keys", down=[])
    client.send("play")
    assert [client.frame()["keys"] for _ in range(2)] == [[], []]


def test_a_step_waits_until_it_is_needed_so_that_its_keys_are_fresh(monkeypatch):
    made, sent, over = [], threading.Event(), threading.Event()
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda wait: wait and over.wait())
    monkeypatch.setattr(pump, "time", clock)
    hourly = pump.Pump(lambda: made.append(1) or "ab", lambda *_: sent.set(), print, 1 / 3600)
    hourly.start()
    try:
        assert sent.wait(PATIENCE)
        time.sleep(0.2)  # a producer that did not wait would have its chance
        assert len(made) == 1
    finally:
        hourly.stop()
        over.set()
        hourly.join()


def test_a_slow_client_slows_the_model(client):
    client.send("hello")
    client.send("play")
    for _ in range(8):
        frame = client.frame(ack=False)
        time.sleep(0.15)  # three frames' time
        assert 2 * len(client.model.keys) - frame["index"] < pump.WINDOW + pump.REFILL + 2
        client.send("ack", number=frame["number"])


def test_a_silent_client_ends_the_threads_and_releases_its_keys(client, monkeypatch):
    client.send("hello")
    client.send("keys", down=["W"])
    with monkeypatch.context() as patch:
        patch.setattr(pump, "PATIENCE", 0.05)
        client.send("play")
        state = client.until(lambda message: message.get("notice"))
    assert "nobody was watching" in state["notice"] and not state["playing"]
    assert threads_end()
    assert 2 * len(client.model.keys) <= pump.WINDOW + pump.REFILL + 2
    client.send("play")
    assert [client.frame()["keys"] for _ in range(6)][-1] == []


@pytest.mark.parametrize("message", [{"type": "reset"}, {"type": "compare", "on": True}])
def test_a_restart_drops_the_step_that_was_under_way(client, message):
    entered, release = threading.Event(), threading.Event()
    client.model.before_step = lambda: (entered.set(), release.wait(PATIENCE))
    client.send("hello")
    client.send("play")
    assert entered.wait(PATIENCE)
    client.send(**message)
    release.set()
    frames = [client.frame() for _ in range(4)]
    assert [frame["index"] for frame in frames] == [1, 2, 3, 4] and len(client.model.starts) == 2
    assert Image.open(io.BytesIO(frames[0]["jpeg"])).width == (112 if "on" in message else 56)


def test_an_error_in_the_model_is_shown_and_the_recording_survives_it(client, tmp_path):
    client.model.before_step = lambda: 1 / (2 - len(client.model.keys))
    client.send("hello")
    client.send("play")
    state = client.until(lambda message: message.get("error"))
    assert "ZeroDivisionError" in state["error"] and not state["playing"]
    assert threads_end()
    assert levels(client.controller.save(tmp_path / "a.mp4")) == [1, 2, 3, 4]
    client.model.before_step = lambda: None
    client.send("play")
    assert client.frame()["index"] == 1


def test_an_error_in_the_warm_up_is_shown_once(client):
    client.model.start = lambda seed: 1 / 0
    client.send("hello")
    assert not client.until(lambda message: message.get("error"))["warming"]
    assert threads_end() and client.inbox.empty()


@pytest.mark.parametrize(
    "message",
    [
        None,
        {"type": "fly"},
        {"type": "car", "car": 4},
        {"type": "keys", "down": [3]},
        {"type": "ack", "number": "1"},
        {"type": "save"},
    ],
)
def test_a_message_that_cannot_be_met_is_reported_and_play_goes_on(client, message):
    client.send("hello")
    client.controller.receive(message)
    assert client.until(lambda message: message.get("error"))["notice"] == ""
    client.send("play")
    assert client.frame()["index"] == 1


# ---- Scripts and saving


def test_drive_plays_the_script_row_by_row_and_goes_on_from_there(tmp_path):
    model = FakeModel()
    player = Player(model, car=1, seed=7)
    player.drive([("W", 0.15), ("W A", 0.1)])
    player.drive([("D", 0.1)])
    assert [np.flatnonzero(row).tolist() for row in model.rows()[1]] == (
        [[W]] * 3 + [[W, A]] * 2 + [[]] + [[D]] * 2
    )
    assert model.starts == [(None, 7)] and model.absent == [[0, 2, 3]] * 4 and not threads()
    assert levels(player.save(tmp_path / "a.mp4")) == list(range(1, 9))
    player.compare = True
    player.drive([("", 0.1)])
    assert read_video(player.save(tmp_path / "b.mp4")).shape == (2, 4 * 32, 4 * 112, 3)


def test_drive_takes_over_from_live_play(client):
    client.send("hello")
    client.send("play")
    client.frame()
    client.controller.drive([("D", 0.2)])
    assert threads_end() and client.model.rows()[0, -4:, D].all()
    last = 2 * len(client.model.keys)
    client.until(lambda message: message.get("index") == last)
    client.send("play")
    assert client.frame()["index"] == last + 1


def test_the_recording_keeps_only_the_latest_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "RECORDED_SECONDS", 0.5)
    player = Player(FakeModel())
    for _ in range(3):
        player.drive([("W", 0.4)])
    assert levels(player.save(tmp_path / "a.mp4")) == list(range(15, 25))
    player.reset()
    with pytest.raises(MiraError, match="nothing to save"):
        player.save(tmp_path / "b.mp4")


def test_the_save_button_tells_its_progress(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client.controller.drive([("W", 2)])
    client.send("hello")
    client.send("save")
    assert client.until(lambda message: message.get("notice") == "Saving… 50%")["saving"]
    assert not client.until(lambda message: "mira-play.mp4" in message.get("notice", ""))["saving"]


def test_save_never_overwrites_and_a_refusal_leaves_nothing(tmp_path):
    (tmp_path / "a.mp4").write_text("mine")
    player = Player(FakeModel())
    player.drive([("W", 0.1)])
    for bad, cause in [("b.txt", "must end in"), ("a.mp4/b.mp4", "Cannot write")]:
        with pytest.raises(MiraError, match=cause):
            player.save(tmp_path / bad)
    assert [player.save(tmp_path / "a.mp4").name for _ in range(2)] == ["a-2.mp4", "a-3.mp4"]
    assert (tmp_path / "a.mp4").read_text() == "mine" and len(list(tmp_path.iterdir())) == 3


def test_a_closed_player_lets_go_of_its_model():
    model = FakeModel()
    player, alive = Player(model), weakref.ref(model)
    player.drive([("W", 0.1)])
    del model
    player.close()
    gc.collect()
    assert alive() is None
    with pytest.raises(MiraError, match="closed"):
        player.drive([("W", 0.1)])


@pytest.mark.parametrize("bad", [{"car": 4}, {"car": -1}, {"car": "Blue"}, {"seed": -1}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(MiraError, match=next(iter(bad))):
        Player(FakeModel(), **bad)


def test_keys_need_a_car():
    with pytest.raises(MiraError, match="no car"):
        Player(FakeModel(), car=None).drive([("W", 0.1)])


# ---- Rollout


def test_a_rollout_has_the_length_asked_and_the_model_drives_every_car(tmp_path):
    model = FakeModel()
    path = rollout(tmp_path / "new" / "a.mp4", 0.35, model, seed=3, zoom=2)
    assert levels(path) == list(range(1, 8)) and read_video(path).shape[1:] == (64, 112, 3)
    assert model.starts == [(None, 3)] and model.absent == [[0, 1, 2, 3]] * 4


@pytest.mark.parametrize(("frames", "fps", "primed"), [(1, 20, 2), (7, 20, 8), (90, 30, 20)])
def test_any_video_primes_a_rollout(tmp_path, frames, fps, primed):
    clip = [np.full((79, 105, 3), 20 + 2 * frame, np.uint8) for frame in range(frames)]
    write_video(tmp_path / "mine.mp4", clip, fps=fps)
    model = FakeModel()
    rollout(tmp_path / "a.mp4", 0.1, model, video=tmp_path / "mine.mp4")
    given = model.starts[0][0]
    assert given.shape == (4, primed, *SIZE, 3) and (given == given[0]).all()
    last = min(frames - 1, 19 * fps / 20)
    assert given[0, -1].mean() == pytest.approx(20 + 2 * last, abs=3)


def test_the_table_is_primed_on_its_four_views_and_on_nothing_else(tmp_path):
    views, model = record(table.Match(0), 80).frames[:, 60:], FakeTable()
    grid = tile(views)
    for name, frames in {"one view": views[0], "equal views": tile(views[[0] * 4])}.items():
        with pytest.raises(MiraError, match="does not begin with a match on the table"):
            rollout(
                tmp_path / "a.mp4", 0.1, model, video=write_video(tmp_path / f"{name}.mp4", frames)
            )
    rollout(tmp_path / "a.mp4", 0.1, model, video=write_video(tmp_path / "grid.mp4", grid, zoom=2))
    ((given, _),) = model.starts
    assert np.abs(table.find_bodies(given) - table.find_bodies(views)).max() < 0.5


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"seconds": 0}, "seconds"),
        ({"seconds": float("nan")}, "seconds"),
        ({"seconds": 1e9}, "at most"),
        ({"zoom": 0}, "zoom"),
        ({"zoom": 100}, "zoom"),
        ({"seed": -1}, "seed"),
        ({"out": "a.txt"}, "must end in"),
        ({"out": "mine.mp4"}, "exists already"),
        ({"video": "mine.mp4"}, "mine.mp4"),
        ({"video": "missing.mp4"}, "missing.mp4"),
    ],
)
def test_a_bad_rollout_is_refused_before_the_model_runs(tmp_path, monkeypatch, bad, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.mp4").write_text("mine")
    model = FakeModel()
    with pytest.raises(MiraError, match=cause):
        rollout(**{"out": "a.mp4", "seconds": 1, "model": model} | bad)
    assert not model.starts and [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_interrupted_rollout_leaves_no_file(tmp_path):
    def interrupt():
        if len(model.keys) == 3:
            raise KeyboardInterrupt

    model = FakeModel()
    model.before_step = interrupt
    with pytest.raises(KeyboardInterrupt):
        rollout(tmp_path / "a.mp4", 1, model)
    assert not list(tmp_path.iterdir())
