"""`miralib export`: the page is played under Chromium, and its frames are PyTorch's."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from browser import chromium, static_server
from playwright.sync_api import expect

from miralib.cli import main
from miralib.errors import MiraError
from miralib.files import PACKAGE
from miralib.layers.stack import Block
from miralib.play.web import export as exporting
from miralib.play.web import runtime
from miralib.play.web.export import export
from miralib.stream import Sampling
from miralib.world.transformer import with_block

SEED, FRAMES = 7, 12
# Keeps the canvases of each frame as it is drawn, by the frame's index.
KEEP = """(root) => {
  const pixels = (view) => view.getContext("2d").getImageData(0, 0, view.width, view.height);
  const keep = () => {
    const views = [...root.querySelectorAll(".mira-board:first-child canvas")];
    if (root.dataset.frame <= FRAMES) kept[root.dataset.frame] ??= views.map(pixels);
  };
  window.kept = [];
  window.keeper ??= new MutationObserver(keep);
  keeper.observe(root, { attributeFilter: ["data-frame"] });
  keep();
}""".replace("FRAMES", str(FRAMES))
KEPT = "JSON.stringify(kept.map((views) => views.map((image) => [...image.data])))"
NOISE = "async ([seed, count]) => [...(await import('./stream.js')).normals(seed)(count)].join()"


class Halved(Block):
    """A reader's own block, which the page must follow."""

    def forward(self, x, c, context):
        return (x + super().forward(x, c, context)) / 2


@pytest.fixture(scope="module")
def model():
    """With a ring that wraps, and with noise wherever a stream can add it."""
    torch.manual_seed(0)
    order = [[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]]
    stack = {"layers": 1, "registers": 1, "modulate_attention": True}
    made = tiny.table_model("none", key_order=order, predict="clean", stack=stack)
    world = with_block(made.world, Halved)
    for weight in world.parameters():  # the codec's stay at 32 bits
        weight.data = weight.data.half().float()
    opening = made.opening._replace(z=torch.randn_like(made.opening.z))
    sampling = Sampling(steps=2, knee=0.4, context_noise=0.3, previous_noise=0.2)
    return replace(made, world=world, opening=opening, sampling=sampling)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    export(model, path := tmp_path_factory.mktemp("page"))
    return path


@pytest.fixture(scope="module")
def opened(folder):
    """A page, and its address in a folder of the server's."""
    with static_server(folder.parent) as address, chromium() as browser:
        yield browser.new_page(), f"{address}{folder.name}/?seed={SEED}"


def in_pytorch(model, page, seat, names):
    """The same match from a real stream, with the page's noise: [FRAMES + 1, P, H, W, 3]."""
    stream, shape = model.start(), (FRAMES // 2, 1, 3, *model.opening.z.shape[1:])
    numbers = page.evaluate(NOISE, [SEED, int(np.prod(shape))]).split(",")
    noise = torch.tensor([float(x) for x in numbers]).view(shape)
    assert abs(noise.mean()) < 0.05 and abs(noise.std() - 1) < 0.05
    draws = iter(noise)
    stream._batch._noise = lambda count: next(draws)
    keys = np.zeros((4, len(model.key_names)), bool)
    keys[seat] = np.isin(model.key_names, names)
    absent = [other for other in range(4) if other != seat]
    frames = [stream.frames[:, -1:], *(stream.step(keys, absent) for _ in noise)]
    return np.concatenate(frames, 1).swapaxes(0, 1).astype(int)


@pytest.mark.browser
def test_the_page_shows_the_frames_of_pytorch(model, opened):
    page, address = opened
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(address)
    player = page.locator(".mira-player")
    expect(player.get_by_role("button", name="Save mp4")).to_be_hidden()
    for seat, codes, names in [
        (0, ["KeyD"], ["D"]),
        (2, ["ArrowUp", "Space"], ["W", "Space"]),  # and after a reset
    ]:
        expect(player).to_have_attribute("data-frame", "0")
        player.evaluate(KEEP)
        player.focus()
        page.keyboard.press(f"Digit{seat + 1}")
        for code in codes:
            page.keyboard.down(code)
        page.keyboard.press("KeyP")
        page.wait_for_function(f"kept[{FRAMES}]")
        page.keyboard.press("KeyP")
        for code in codes:
            page.keyboard.up(code)
        shown = np.array(json.loads(page.evaluate(KEPT))).reshape(-1, 4, *model.size, 4)[..., :3]
        assert np.abs(shown - in_pytorch(model, page, seat, names)).max() <= 1
        assert np.abs(shown - in_pytorch(model, page, seat, [])).max() > 5
        player.get_by_role("button", name="Reset").click()
    assert asked and all(url.startswith(address.partition("?")[0]) for url in asked)


@pytest.mark.browser
@pytest.mark.parametrize("name", ["step.onnx", "page.json"])
def test_a_page_that_lacks_a_file_says_so(opened, name):
    page, address = opened
    with page.route(f"**/{name}", lambda route: route.fulfill(status=404)):
        page.goto(address)
        expect(page.locator("body")).to_contain_text(f"{name} could not be loaded")


def test_the_files_tell_nothing_of_this_machine(folder):
    for path in folder.iterdir():
        for private in (PACKAGE, Path(torch.__file__).parent, Path(__file__).name):
            assert str(private).encode() not in path.read_bytes(), path


def test_what_cannot_be_exported_is_refused_at_once(model, tmp_path, monkeypatch):
    (tmp_path / "mine.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "mine.txt"):
        with pytest.raises(MiraError, match="exists already"):
            export(model, taken)
    with pytest.raises(SystemExit, match="--no-guide"):
        main(["export", str(tmp_path / "page"), "--game", "arena"])
    monkeypatch.setattr(exporting, "MAX_WEIGHTS", 10)
    with pytest.raises(MiraError, match="can hold 10 weights"):
        export(model, tmp_path / "page")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    "npm, status, words",
    [(None, 0, "Install Node.js"), ("npm", 1, "could not download"), ("npm", 0, "checksum")],
)
def test_a_failed_download_leaves_nothing(model, home, tmp_path, monkeypatch, npm, status, words):
    def pack(command, cwd, **options):
        Path(cwd, f"{runtime.PACKAGE}-{runtime.VERSION}.tgz").write_text("something else")
        return subprocess.CompletedProcess(command, status, "", "no network\n")

    monkeypatch.setattr(runtime.shutil, "which", lambda name: npm)
    monkeypatch.setattr(runtime.subprocess, "run", pack)
    with pytest.raises(MiraError, match=words):
        export(model, tmp_path / "page")
    assert not list(tmp_path.iterdir())
