"""What a model in which the ball can be played should score, and whether a figure does."""

import math
from typing import NamedTuple

LONG = 300  # seconds
ABOVE_ZERO = math.ulp(0)  # as a target's `least`
DINO = "It needs a DINO among --networks."
LASTS = f"It needs --full or --seconds {LONG}, and a DINO among --networks."
STEPS = "It needs --full, and a DINO among --networks."


class Target(NamedTuple):
    section: str  # of the card, which has a row of the target's name
    measure: str
    least: float = -math.inf
    most: float = math.inf
    percent: bool = False
    needs: str = ""  # for its section to have that row

    def __str__(self) -> str:
        if self.least == ABOVE_ZERO:
            return "above 0"
        least, most = (f"{x:.0%}" if self.percent else f"{x:g}" for x in (self.least, self.most))
        if self.least == -math.inf:
            return f"{most} at most"
        return f"{least} or more" if self.most == math.inf else f"{least} to {most}"

    def verdict(self, score: dict[str, float] | None) -> str:
        """By the value. It is "unsure" unless the whole 95% interval lies on the same side."""
        if score is None:
            return "can't tell"
        mean, margin = score["mean"], score.get("margin", math.inf)
        low, high = score.get("low", mean - margin), score.get("high", mean + margin)
        if self.least <= mean <= self.most:
            return "met" if self.least <= low and high <= self.most else "met, unsure"
        return "missed" if high < self.least or low > self.most else "missed, unsure"


TARGETS = {
    "codec_psnr": Target("basics", "Codec PSNR (dB)", 29.7),
    "gain_over_frozen": Target("basics", "PSNR at 0.5 s, over a frozen frame (dB)", 3.5),
    "gain_over_wrong_keys": Target("basics", "PSNR at 0.5 s, over wrong keys (dB)", 2.5),
    "probe_map": Target("keys", "Action probe's mAP on real clips", 0.75),
    "arr": Target("keys", "ARR", 0.85),
    "steering_ratio": Target(
        "steering", "Steering is right, over the simulator", 0.95, percent=True
    ),
    "ball_there_1": Target("objects", "The ball is there at 1 s", 0.9, percent=True),
    "ball_there_4": Target("objects", "The ball is there at 4 s", 0.75, percent=True),
    "hits_right": Target("hits", "Hit or miss is right after 1 s", 0.75, percent=True),
    "speed_ratio": Target("driving", "Speed, over the bots'", 0.7, 1.3),
    "ball_in_view_ratio": Target("driving", "Time with the ball in view, over the bots'", 0.7, 1.3),
    "generation_ratio": Target(
        "distances", "Fréchet DINO at 4 s, over reconstructions", most=2, needs=DINO
    ),
    "drift_ratio": Target("drift", "Fréchet DINO at five minutes, over 4 s", most=1.3, needs=LASTS),
    "drift_ratio_above_floor": Target(
        "drift", "... with the floor taken off both", most=1.3, needs=LASTS
    ),
    "steps_ratio": Target(
        "distances", "Fréchet DINO with two steps, over ten", most=1.1, needs=STEPS
    ),
    "steps_ratio_above_floor": Target(
        "distances", "... with the floor taken off both", most=1.1, needs=STEPS
    ),
    "fps": Target(
        "basics", "Frames a second, on this machine", 20, needs="It needs --rollouts 1 or more."
    ),
}
