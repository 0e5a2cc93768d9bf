"""The `miralib` command."""

import sys

import tyro

from miralib.commands.book import export, fetch, handout, lab, mark, serve
from miralib.commands.data import generate, import_
from miralib.commands.experiments import experiment, experiments
from miralib.commands.model import bench, evaluate, rollout, train
from miralib.errors import MiraError

COMMANDS = (
    *(lab, serve, export, handout, mark, fetch),
    *(generate, import_),
    *(train, rollout, evaluate, bench),
    *(experiments, experiment),
)
NO_MEMORY = ("can't allocate memory", "not enough memory", "out of memory")


def main(args: list[str] | None = None) -> None:
    commands = {command.__name__.rstrip("_"): command for command in COMMANDS}
    try:
        tyro.extras.subcommand_cli_from_dict(commands, prog="miralib", args=args)
    except (MiraError, OSError) as error:
        sys.exit(f"miralib: {error}")
    except (MemoryError, RuntimeError) as error:
        # PyTorch's failed allocations have a class of their own only on a GPU.
        if isinstance(error, RuntimeError) and not any(x in str(error) for x in NO_MEMORY):
            raise
        sys.exit(f"miralib: Out of memory. Choose a smaller batch, model or count. {error}")
    except KeyboardInterrupt:
        print("miralib: interrupted", file=sys.stderr)
        sys.exit(130)
