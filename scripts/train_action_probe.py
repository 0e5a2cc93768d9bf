"""Train the action probe. docs/instruments.md has the command that made the shipped one."""

import sys

import tyro

from miralib.errors import MiraError
from miralib.metrics.action_probe_training import train

if __name__ == "__main__":
    try:
        tyro.cli(train)
    except MiraError as error:
        sys.exit(str(error))
