"""Print the table of docs/evaluation.md: how each distance answers to damaged real play."""

import numpy as np
import tyro

import miralib
from miralib.arena import FPS
from miralib.markdown import markdown_table, table_row
from miralib.metrics.bank import Bank
from miralib.metrics.card import QUICK
from miralib.metrics.damage import blurred, frozen, noisy, shuffled
from miralib.metrics.frechet import unpaired
from miralib.metrics.networks import features
from miralib.metrics.perceptual import perceptual
from miralib.metrics.pixels import psnr, ssim


def main(matches: int = QUICK.matches) -> None:
    """Damage one second from each of `matches`, as many as the quick card has."""
    bank = Bank(miralib.load(device="cpu"), matches)
    real = np.stack([clip.frames[:, -FPS:] for clip in bank.clips])
    others = {
        name: [features(name, x, QUICK.every) for x in bank.others] for name in QUICK.networks
    }
    versions = {
        "None": real,
        "Blur of 1 pixel": blurred(real, 2),
        "Blur of 2 pixels": blurred(real, 8),
        "Noise of 8 levels": noisy(real, 8),
        "Noise of 24 levels": noisy(real, 24),
        "Frames shuffled": shuffled(real),
        "Frozen": frozen(real),
    }
    print(markdown_table(["Damage", "PSNR", "SSIM", *QUICK.perceptual, *others]))
    for damage, video in versions.items():
        a, b = video[:, :, -1], real[:, :, -1]
        row = [psnr(a, b).mean(), ssim(a, b).mean()]
        row += [perceptual(name, a, b) for name in QUICK.perceptual]
        row += [unpaired(features(name, video, QUICK.every), x) for name, x in others.items()]
        print(table_row([damage, *(f"{float(x):.3g}" for x in row)]), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
