"""A whole run in the panel, with cancel and resume, in real JupyterLab under Chromium."""

import os
import re
from pathlib import Path

import pytest
from browser import Lab, chromium, jupyterlab
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

# Its updates are slow for as long as the file `hold` exists, so there is no race with Cancel.
CELL = """
import os, time
from dataclasses import replace
import tiny
from test_experiments import trained
from miralib.book.panel import panel
from miralib.experiments import Arm

def held(prediction):
    time.sleep(os.path.exists("hold"))
    return 0 * prediction.velocity.sum()

pixels = {"codec": {"features": "pixels", "channels": tiny.CODEC.token_values}}
pixels["stages"] = {"single": {"fit": {"steps": 200}}}
mine = trained(pixels=Arm(recipe=pixels, loss=held)).only(["pixels"])
panel(replace(mine, scale="smoke"), "cpu", tiny.model())
"""


def test_a_cancelled_run_goes_on_to_its_report(tmp_path, home, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    with jupyterlab(tmp_path, [CELL]) as (address, folder), chromium() as browser:
        (folder / "hold").touch()
        board = Lab(browser, address).run(0).first
        train, cancel = (board.get_by_role("button", name=name) for name in ("Train", "Cancel"))
        expect(board).to_contain_text("Models to train, unless the cache has them: 1.")
        train.click()
        expect(board).to_contain_text(re.compile(r"pixels, seed 0: single [2-9]/200"))
        expect(train).to_be_disabled()
        expect(board.locator("img")).to_be_visible()
        cancel.click()
        expect(board).to_contain_text("Cancelled. Train goes on after update")
        saved = int(re.search(r"after update (\d+) of single", board.inner_text())[1])

        train.click()
        expect(board).to_contain_text(re.compile(r"single \d+/200"))
        assert int(re.search(r"single (\d+)/200", board.inner_text())[1]) > saved
        (folder / "hold").unlink()
        expect(board).to_contain_text("Finished.")
        expect(board).to_contain_text("Smoke scale only proves that the code runs")
