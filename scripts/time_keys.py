"""Print the time from a key press in JupyterLab to the first frame drawn that the key caused."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tyro
from browser import Lab, chromium, jupyterlab

LOAD = "import miralib\nfrom miralib.play import Player\n\nmodel = miralib.load()\n"
SLEEP = """import time
from types import SimpleNamespace as Fake

frames = model.start().frames
stream = Fake(frames=frames, step=lambda keys, absent: time.sleep({seconds}) or frames)
model = Fake(players=4, size=model.size, fps=model.fps, start=lambda seed: stream)
"""
# The player lights a key's cap as it draws a frame that the key caused. The page's clock stamps a
# press when the browser gets it, so a busy page counts as lag.
WATCH = """(root) => {
  const log = (window.log = { lags: [], frames: [] });
  let press = null, answer = null;
  root.addEventListener("keydown", (event) => {
    press = { key: event.code.at(-1), time: event.timeStamp };
    log.answered = new Promise((resolve) => (answer = resolve));
  });
  new MutationObserver(() => {
    const now = performance.now();
    log.frames.push(now);
    if (!press || !root.querySelector(`.mira-applied[data-key=${press.key}]`)) return;
    log.lags.push(now - press.time);
    press = null;
    answer();
  }).observe(root, { attributeFilter: ["data-frame"] });
}"""
# Waiting on a promise costs the page nothing, as polling would.
ANSWERED = """() => Promise.race([
  log.answered.then(() => true), new Promise((resolve) => setTimeout(resolve, 30000, false))])"""
WARM_UP_FRAMES = 60


def main(presses: int = 30, step_ms: float | None = None) -> None:
    """Play the shipped model under Chromium, and press keys at random moments.

    Args:
        presses: How many presses to time.
        step_ms: Sleep this long in place of each step of the model, to time the player alone.
    """
    if presses < 1 or (step_ms is not None and not 0 <= step_ms <= 1000):
        sys.exit("Give at least 1 press, and a step of 0 to 1000 ms.")
    cell = LOAD + ("" if step_ms is None else SLEEP.format(seconds=step_ms / 1000))
    rng = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as home,
        jupyterlab(Path(home), [cell + "Player(model)"]) as (address, _),
        chromium() as browser,
    ):
        lab = Lab(browser, address)
        if "Traceback" in (output := lab.run(0).inner_text()):
            sys.exit(output)
        lab.expect(frame=0, status="paused")
        lab.play()
        lab.wait_for_frame(WARM_UP_FRAMES)
        lab.player.evaluate(WATCH)
        for press in range(presses):
            # Keys take turns, so that a frame of an earlier press can't pass for this one's.
            key = f"Key{'WAD'[press % 3]}"
            lab.page.wait_for_timeout(rng.uniform(200, 700))
            lab.keyboard.down(key)
            if not lab.page.evaluate(ANSWERED):
                sys.exit(f"No frame answered a press. The player shows: {lab.player.inner_text()}")
            lab.keyboard.up(key)
        lags, frames = lab.page.evaluate("[log.lags, log.frames]")
    median, high, most = np.percentile(lags, [50, 95, 100])
    gaps = np.diff(frames)
    print(
        f"Key to frame, over {len(lags)} presses: "
        f"median {median:.0f} ms, 95th percentile {high:.0f} ms, maximum {most:.0f} ms"
    )
    print(
        f"{1000 / gaps.mean():.1f} frames a second; "
        f"95% of the gaps between them are under {np.percentile(gaps, 95):.0f} ms"
    )


if __name__ == "__main__":
    tyro.cli(main)
