"""Go on recording experiments on another machine: `pack` and commit here, `unpack` there."""

import sys
from typing import Literal

import tyro

from miralib.errors import MiraError
from miralib.experiments import handover
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.paper import define, unrecorded
from miralib.files import bundled
from miralib.loading import load


def main(
    action: Literal["pack", "unpack"],
    /,
    scale: Literal["cpu", "gpu"] = "cpu",
    device: str = "auto",
    precision: Literal["auto", "bf16", "fp32"] = "auto",
) -> None:
    """Move the finished seeds of all that is not recorded yet. The options are the recording's."""
    folder = bundled("notebooks") / "results" / scale / "unfinished"
    experiments = [define(name, scale) for name in unrecorded(scale)]
    count = getattr(handover, action)(
        experiments, ExperimentCache(load(None, device, precision)), folder
    )
    print(f"{count} jobs are {action}ed. Their folder is {folder}")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except MiraError as error:
        sys.exit(str(error))
