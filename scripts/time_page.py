"""Time the page that `miralib export` wrote, under Chromium: its start, its size and its speed."""

from pathlib import Path

import tyro
from browser import chromium, static_server

# Steps of the page's own model, with no pacing and no drawing, in milliseconds.
STEPS = """async (count) => {
  const about = await (await fetch("page.json")).json();
  const stream = (await (await import("./stream.js")).load(about))(0);
  const [players, rows, keys] = about.keys_shape;
  const times = [];
  while (times.length < count) {
    const began = performance.now();
    await stream.step(Array(players * rows * keys).fill(false), Array(players).fill(true));
    times.push(performance.now() - began);
  }
  return times.sort((a, b) => a - b);
}"""


def main(folder: Path, /, seconds: float = 10) -> None:
    """Serve the folder on loopback, open it with an empty cache, and play for so many seconds."""
    size = sum(path.stat().st_size for path in folder.iterdir())
    with static_server(folder) as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(address)
        page.wait_for_selector(".mira-player[data-frame]")
        print(f"{size / 1e6:.1f} MB, ready after {page.evaluate('performance.now()') / 1e3:.1f} s")
        page.locator(".mira-stage").click()
        now = "[document.querySelector('.mira-player').dataset.frame, performance.now()]"
        page.wait_for_function(f"{now}[0] > 0")
        first, began = page.evaluate(now)
        page.wait_for_timeout(1000 * seconds)
        last, ended = page.evaluate(now)
        print(f"{1000 * (int(last) - int(first)) / (ended - began):.1f} frames a second in play")
        page.keyboard.press("KeyP")
        times = page.evaluate(STEPS, 50)
        print(f"A step of two frames: {times[0]:.0f} ms at best, and {times[25]:.0f} ms typically")


if __name__ == "__main__":
    tyro.cli(main)
