"""The shipped model, played with real keys in real JupyterLab under Chromium.

Set MIRALIB_SCREENSHOTS to a folder to keep a picture of each stage.
"""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from browser import Lab, chromium, jupyterlab
from playwright.sync_api import expect

import miralib
from miralib.arena import CAR_NAMES, Match
from miralib.data.video import read_video
from miralib.keys import KEYS, A, D, W

pytestmark = pytest.mark.browser

JPEG_ERROR = 4  # the mean squared error that the wire may add
POSITIONS = ["KeyW", "KeyA", "KeyS", "KeyD", "KeyQ", "KeyE", "Space", "ShiftLeft", "KeyC"]
CELLS = [
    "from miralib.play import Player\n\nplayer = Player()\nplayer",
    # It reports once the player's threads have ended.
    "import gc, threading\n"
    "from miralib.play.controller import Controller\n"
    "[t.join() for t in threading.enumerate() if t.name.startswith('mira-')]\n"
    "gc.collect()\n"
    "print('idle, games:', sum(type(x) is Controller for x in gc.get_objects()))",
]
# Keeps what the canvases hold when frame `index` is drawn.
CAPTURE = """(root, index) => {
  window.captured = null;
  const observer = new MutationObserver(() => {
    if (root.dataset.frame !== String(index)) return;
    observer.disconnect();
    window.captured = [...root.querySelectorAll("canvas")].map((canvas) =>
      [...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data]);
  });
  observer.observe(root, { attributeFilter: ["data-frame"] });
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("jupyter"), CELLS) as served:
        yield served


class CapturingLab(Lab):
    def views_after(self, positions, index, size):
        """Hold keys from the opening to frame `index`. Returns [model or truth, P, H, W, 3]."""
        self.rewind()
        self.player.evaluate(CAPTURE, index)
        for position in positions:
            self.keyboard.down(position)
        self.keyboard.press("KeyP")
        self.page.wait_for_function("window.captured !== null")
        self.screenshot("-".join(["holding", *positions]))
        for position in positions:
            self.keyboard.up(position)
        pixels = json.loads(self.page.evaluate("JSON.stringify(window.captured)"))
        return np.array(pixels, float).reshape(2, 4, *size, 4)[..., :3]

    def screenshot(self, name):
        if folder := os.environ.get("MIRALIB_SCREENSHOTS"):
            compare = "mira-compare" in self.player.get_attribute("class")
            self.page.screenshot(path=Path(folder) / f"{name}{'-simulator' * compare}.png")


@pytest.fixture(scope="module")
def opened(server):
    with chromium() as browser:
        lab = CapturingLab(browser, server[0])
        lab.run(0)
        lab.expect(frame=0, status="paused")
        lab.screenshot("opening")
        yield lab


@pytest.fixture
def lab(opened):
    """The player at the opening, paused, on the first car and without the simulator."""
    opened.rewind()
    opened.click(CAR_NAMES[0])
    if "mira-compare" in opened.player.get_attribute("class"):
        opened.click("Simulator")
        expect(opened.player.locator("canvas:visible")).to_have_count(4)
        opened.expect(frame=0, status="paused")
    yield opened
    assert opened.player.locator(".mira-error").text_content() == ""
    assert not [stack for stack in opened.errors if "blob:" in stack]  # the widget's own script


@pytest.fixture(scope="module")
def model():
    return miralib.load()


def error(a, b):
    return float(np.mean((a - b) ** 2))


def test_the_frames_are_the_models_answer_to_the_keys(lab, model):
    def generated(turn):
        stream, keys = model.start(seed=0), np.zeros((4, 9), bool)
        keys[2, [W, turn]] = True
        return [stream.step(keys, absent=(0, 1, 3)) for _ in range(5)][-1][:, 1]

    lab.click(CAR_NAMES[2])
    expect(lab.player.locator(".mira-driven:visible")).to_contain_text(CAR_NAMES[2])
    left, right = (lab.views_after(["KeyW", key], 10, model.size)[0] for key in ("KeyA", "KeyD"))
    apart = error(left[2], right[2])
    assert apart > 1
    assert error(left[2], generated(A)[2]) < apart / 20
    assert error(right[2], generated(D)[2]) < apart / 20


def test_the_model_turns_the_way_the_simulator_does(lab, model):
    def simulated(turn):
        match = Match(model.opening.match_seed, noise=False)
        for row in range(model.opening.frames - 1 + 12):
            keys = match.bot_keys()
            if row >= model.opening.frames - 1:
                keys[0] = np.isin(range(9), [W, turn])
            match.step(keys)
        return match.render(model.size).astype(float)

    lab.click("Simulator")
    expect(lab.player.locator("canvas:visible")).to_have_count(8)
    left, true_left = lab.views_after(["KeyW", "KeyA"], 12, model.size)
    right, true_right = lab.views_after(["KeyW", "KeyD"], 12, model.size)
    assert error(simulated(A), simulated(D)) > 20 * JPEG_ERROR
    assert error(true_left, simulated(A)) < JPEG_ERROR
    assert error(true_right, simulated(D)) < JPEG_ERROR
    matched = error(left[0], true_left[0]) + error(right[0], true_right[0])
    crossed = error(left[0], true_right[0]) + error(right[0], true_left[0])
    assert matched < crossed


def test_all_nine_keys_reach_the_game_and_none_reaches_lab(lab):
    lab.play()
    applied = lab.player.locator(".mira-applied")
    for position, name in zip(POSITIONS, KEYS, strict=True):
        lab.keyboard.down(position)
        expect(applied).to_have_attribute("data-key", name)
        lab.keyboard.up(position)
        expect(applied).to_have_count(0)
    # In Lab these add, delete and cut cells, and turn one into a heading.
    for position in ["KeyA", "KeyB", "KeyD", "KeyD", "KeyX", "Digit1"]:
        lab.keyboard.press(position)
    lab.wait_for_frame(lab.frame() + 10)
    expect(lab.player.locator(".mira-fps")).to_have_text(re.compile(r"\d+ fps"))
    assert lab.cells.count() == lab.page.locator(".jp-CodeCell").count() == len(CELLS)


def test_keys_go_by_position_and_the_shortest_tap_counts(lab):
    lab.play()
    lab.player.evaluate(
        """(root) => {
          const key = root.querySelector("[data-key=W]");
          new MutationObserver(() => { if (key.matches(".mira-applied")) window.tapped = true; })
            .observe(key, { attributes: true });
          for (const type of ["keydown", "keyup"])  // AZERTY has Z where QWERTY has W
            root.dispatchEvent(new KeyboardEvent(type, { code: "KeyW", key: "z", bubbles: true }));
        }"""
    )
    lab.wait_for_frame(lab.frame() + 20)
    assert lab.page.evaluate("window.tapped")


def test_losing_the_focus_releases_the_keys(lab):
    lab.play()
    lab.keyboard.down("KeyW")
    lab.keyboard.down("ShiftLeft")
    expect(lab.player.locator(".mira-applied")).to_have_count(2)
    lab.cells.nth(0).locator(".cm-content").focus()
    expect(lab.player.locator(".mira-applied")).to_have_count(0)
    expect(lab.player.locator(".mira-banner")).to_have_text("Click to take the keys")
    lab.expect(status="playing")
    lab.screenshot("blurred")
    lab.keyboard.up("KeyW")
    lab.keyboard.up("ShiftLeft")


def test_pause_save_and_reset(lab, server, model):
    lab.click("Watch")
    expect(lab.player.locator(".mira-driven")).to_have_count(0)
    lab.play()
    lab.wait_for_frame(10)
    lab.click("Pause")
    lab.expect(status="paused")
    for name in ["mira-play.mp4", "mira-play-2.mp4"]:
        lab.player.get_by_role("button", name="Save mp4").dblclick()
        expect(lab.player.locator(".mira-notice")).to_contain_text(name)
        expect(lab.player.locator(".mira-notice")).to_be_in_viewport()
    lab.screenshot("saved")
    first, second = (read_video(server[1] / name) for name in ["mira-play.mp4", "mira-play-2.mp4"])
    assert first.shape[1:] == (8 * model.size[0], 8 * model.size[1], 3)
    assert lab.frame() <= len(first) <= len(second) <= lab.frame() + 10
    lab.click("Reset")
    lab.expect(frame=0)
    assert len(list(server[1].glob("*.mp4"))) == 2
    lab.play()
    lab.keyboard.press("Escape")
    expect(lab.player).not_to_be_focused()
    lab.expect(status="paused")


def test_a_player_out_of_sight_stops(lab):
    lab.play()
    lab.player.evaluate("(root) => { root.hidden = true; }")
    expect(lab.player.locator(".mira-notice")).to_contain_text("nobody was watching")
    lab.player.evaluate("(root) => { root.hidden = false; }")
    lab.play()
    lab.wait_for_frame(lab.frame() + 10)


def test_rerunning_the_cell_frees_the_last_player(lab):
    lab.play()
    lab.wait_for_frame(4)
    lab.run(0)
    lab.expect(frame=0, status="paused")
    expect(lab.run(1)).to_contain_text("idle, games: 1")


def test_closing_the_page_ends_the_threads(lab):
    lab.play()
    lab.wait_for_frame(4)
    lab.page.close()
    lab.open()
    expect(lab.run(1)).to_contain_text("idle, games: 1")
    lab.run(0)
    lab.expect(frame=0, status="paused")


def test_a_player_whose_kernel_was_restarted_says_so(lab):
    lab.play()
    lab.wait_for_frame(4)
    lab.page.get_by_role("button", name=re.compile("^Restart the kernel( \\(|$)")).click()
    with lab.page.expect_response(re.compile("/restart")):  # the server cannot stop before that
        lab.page.get_by_role("button", name="Confirm Kernel Restart").click()
    expect(lab.player.locator(".mira-banner")).to_contain_text("Run this player's cell again")
    expect(lab.player.locator(".mira-fps")).to_have_text("– fps")
    expect(lab.player.get_by_role("button", name="Play", exact=True)).to_be_disabled()
