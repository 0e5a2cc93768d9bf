"""Print how many views a second one core renders, with the bots and the physics running."""

import time

from miralib.arena import Match

matches = [Match(seed) for seed in (0, 1, 5)]  # one in each arena
for match in matches:
    match.render()  # compiles the ray caster and paints the textures
began, frames = time.perf_counter(), 400
for match in matches:
    for _ in range(frames):
        match.step()
        match.render()
print(f"{4 * frames * len(matches) / (time.perf_counter() - began):.0f} views a second")
