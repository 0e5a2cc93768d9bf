"""The `miralib` command."""

import sys

import tyro

from miralib.commands.book import fetch, handout, lab, serve
from miralib.commands.data import generate, import_
from miralib.commands.experiments import experiment, experiments
from miralib.commands.model import bench, evaluate, rollout, train
from miralib.errors import MiraError

COMMANDS = (
    *(lab, serve, handout, fetch),
    *(generate, import_),
    *(train, rollout, evaluate, bench),
    *(experiments, experiment),
)


def main(args: list[str] | None = None) -> None:
    commands = {command.__name__.rstrip("_"): command for command in COMMANDS}
    try:
        tyro.extras.subcommand_cli_from_dict(commands, prog="miralib", args=args)
    except (MiraError, OSError) as error:
        sys.exit(f"miralib: {error}")
    except KeyboardInterrupt:
        print("miralib: interrupted", file=sys.stderr)
        sys.exit(130)
