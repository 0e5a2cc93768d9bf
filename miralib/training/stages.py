"""The small file that each stage leaves, from which a run goes on with or without its checkpoint.

`stages/NAME.safetensors` holds the stage's weights at 16 bits, its history and its settings. A
checkpoint is six times as large, and may not survive the machine that wrote it.
"""

import json
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn

from miralib import ranks
from miralib.files import atomic
from miralib.locks import locked
from miralib.store import write_json
from miralib.training.checkpoint import History, State, restore, save
from miralib.training.loop import OutOfTime
from miralib.training.optimiser import FitConfig

CHECKPOINTS, STAGES = "checkpoints", "stages"  # folders of a run


@dataclass(frozen=True)
class Stage:
    """One stage of the run in `out`. A file with other `settings` is refused."""

    out: Path
    name: str
    cfg: FitConfig
    settings: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.out / STAGES / f"{self.name}.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.out / CHECKPOINTS / f"{self.name}.safetensors"

    def finished(self) -> bool:
        return self.path.exists() and len(self._read(self.path)) == self.cfg.steps

    def run(self, model: nn.Module, train: Callable[[FitConfig], History]) -> History:
        """Leave the stage's stored weights in `model`, once `train` has made any missing steps.

        If another run is at this stage, it waits for that one.
        """
        if not self.finished():
            with nullcontext() if ranks.rank() else locked(self.checkpoint.with_suffix(".lock")):
                ranks.barrier()
                if not self.finished():
                    self._train(model, train)
        history = self._read(self.path, model)
        ranks.on_rank_zero(
            write_json, self.out / "history" / f"{self.name}.json", {"steps": history}
        )
        return history

    def _train(self, model: nn.Module, train: Callable[[FitConfig], History]) -> None:
        # The weights from which the checkpoint began, if the stage was begun on another machine.
        carried = self.checkpoint.parent / "carried" / self.path.name
        ranks.on_rank_zero(self._carry, carried)
        earlier = self._read(carried, model) if carried.exists() else []
        if earlier:
            news = f"goes on from its weights after step {len(earlier)}, with a new optimiser"
            ranks.on_rank_zero(print, f"Stage {self.name!r} {news}")
        try:
            self._write(model, earlier, train(remainder(self.cfg, len(earlier))))
        except OutOfTime as stop:
            with safe_open(self.checkpoint, "np") as file:
                later = json.loads(file.get_tensor("history").tobytes())
            self._write(model, earlier, later)
            done = f"{len(earlier) + len(later)} of {self.cfg.steps}"
            raise OutOfTime(f"Out of time at step {done} in {self.name}.") from stop

    def _carry(self, carried: Path) -> None:
        if not self.checkpoint.exists():
            carried.unlink(missing_ok=True)
            if self.path.exists():
                with atomic(carried) as partial:
                    shutil.copyfile(self.path, partial)

    def _read(self, path: Path, model: nn.Module | None = None) -> History:
        weights = {} if model is None else model.state_dict()
        return restore(path, json.loads(json.dumps(self.settings)), State(weights, {}, [], {}))

    def _write(self, model: nn.Module, earlier: History, later: History) -> None:
        history = earlier + [row | {"step": row["step"] + len(earlier)} for row in later]
        weights = {name: tensor.half() for name, tensor in model.state_dict().items()}
        save(self.path, self.settings, history, State(weights, {}, [], {}))


def remainder(cfg: FitConfig, done: int) -> FitConfig:
    """The steps after the first `done`: a new warm-up to the same rates, and new batches.

    A cosine that has begun to fall starts again from the rate that it had reached.
    """
    if not done:
        return cfg
    steps, share = cfg.steps - done, replace(cfg, warmup=0).schedule(done)
    return replace(
        cfg,
        steps=steps,
        learning_rate=cfg.learning_rate * share,
        decay=min(1.0, cfg.decay * cfg.steps / steps),
        final_rate=min(1.0, cfg.final_rate / share),
        seed=cfg.seed + (done << 32),
    )
