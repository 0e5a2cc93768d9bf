"""What the assignments import: `check` for each step, and `report` for a trained model."""

from miralib.assignments.checking import check
from miralib.assignments.scoring import report

__all__ = ["check", "report"]
