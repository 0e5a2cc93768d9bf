"""Write the losses for TensorBoard as they come."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from miralib import ranks
from miralib.errors import needs
from miralib.training.loop import History, Watcher


@contextmanager
def logged(folder: str | Path) -> Iterator[Watcher]:
    """A watcher that makes each stage a run in `folder`. A resumed one replaces its old curves."""
    with needs("tensorboard"):
        from torch.utils.tensorboard import SummaryWriter
    runs: dict[str, tuple[Any, int]] = {}

    def write(name: str, history: History, steps: int) -> None:
        if ranks.rank():
            return
        if name not in runs:
            runs[name] = stack.enter_context(SummaryWriter(Path(folder) / name, purge_step=0)), 0
        writer, written = runs[name]
        for row in history[written:]:
            for key in row.keys() - {"step"}:
                writer.add_scalar(key, row[key], row["step"])
        runs[name] = writer, len(history)

    with ExitStack() as stack:
        yield write
