"""Real JupyterLab and static pages under Chromium, for the tests and the other scripts."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import nbformat
from playwright.sync_api import Browser, Locator, expect, sync_playwright

PATIENCE = 180  # seconds: a bound on a busy machine, never a measure of speed


@contextmanager
def jupyterlab(
    home: Path, notebook: Sequence[str] | nbformat.NotebookNode, whole: bool = False
) -> Iterator[tuple[str, Path]]:
    """Serve a notebook, or one of these cells, on loopback. Gives its address and its folder.

    With `whole`, even the cells that are out of sight are drawn, and the page has `jupyterapp`.
    """
    folder = home / "notebooks"
    folder.mkdir()
    if not isinstance(notebook, nbformat.NotebookNode):
        cells = [nbformat.v4.new_code_cell(source) for source in notebook]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, folder / "play.ipynb")
    settings = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    offline = {"fetchNews": "false", "checkForUpdates": False}
    (settings / "notification.jupyterlab-settings").write_text(json.dumps(offline))
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    names += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    token = uuid.uuid4().hex
    env = os.environ | {name: str(home / name) for name in names} | {"JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"]
    if whole:
        command.append("--expose-app-in-browser")
        tracker = settings.with_name("notebook-extension") / "tracker.jupyterlab-settings"
        tracker.parent.mkdir()
        tracker.write_text(json.dumps({"windowingMode": "none"}))
    with (home / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE
        while not (
            found := re.search(r"http://127\.0\.0\.1:[1-9]\d*/", (home / "log").read_text())
        ):
            assert process.poll() is None, (home / "log").read_text()
            assert time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        yield f"{found[0]}lab/tree/play.ipynb?token={token}", folder
    finally:
        process.terminate()
        process.wait(PATIENCE)


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *args: object) -> None:
        pass


@contextmanager
def static_server(folder: Path) -> Iterator[str]:
    """Serve a folder on loopback, as `python -m http.server` does. Gives its address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def chromium() -> Iterator[Browser]:
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "This needs Chromium on PATH. pytest leaves it out with -m 'not browser'."
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as it:
        yield it


class Lab:
    """A page with the notebook open."""

    def __init__(self, browser: Browser, address: str) -> None:
        self.browser, self.address = browser, address
        self.errors: list[str] = []
        self.open()

    def open(self) -> None:
        self.page = self.browser.new_page(viewport={"width": 1440, "height": 1000})
        self.page.set_default_timeout(PATIENCE * 1000)
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or ""))
        self.page.goto(self.address)
        self.cells = self.page.locator(".jp-Notebook .jp-Cell")
        self.player = self.page.locator(".mira-player")
        self.keyboard = self.page.keyboard
        expect(self.page.locator("#jp-main-statusbar")).to_contain_text("| Idle")

    def run(self, number: int) -> Locator:
        """Run a cell, and wait until it has returned."""
        cell = self.cells.nth(number)
        prompt = cell.locator(".jp-InputPrompt")
        before = prompt.inner_text()
        cell.locator(".cm-content").click()
        self.keyboard.press("Control+Enter")
        expect(prompt).not_to_have_text(before)
        expect(prompt).to_have_text(re.compile(r"\[\d+\]"))
        return cell.locator(".jp-OutputArea")

    def click(self, name: str) -> None:
        self.player.get_by_role("button", name=name, exact=True).click()

    def expect(self, **data: object) -> None:
        for name, value in data.items():
            expect(self.player).to_have_attribute(f"data-{name}", str(value))

    def frame(self) -> int:
        return int(self.player.get_attribute("data-frame") or "")

    def wait_for_frame(self, index: int) -> None:
        self.page.wait_for_function(
            "(index) => document.querySelector('.mira-player').dataset.frame >= index", arg=index
        )

    def play(self) -> None:
        self.player.locator(".mira-stage").click()
        self.expect(status="playing")

    def rewind(self) -> None:
        self.player.focus()
        if self.player.get_attribute("data-status") == "playing":
            self.click("Pause")
        self.expect(status="paused")
        self.click("Reset")
        self.expect(frame=0, status="paused")
