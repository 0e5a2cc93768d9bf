"""Matches on disk in the MIRA format: `generate` writes them, and `open_dataset` reads them."""

from miralib.data.clip import Clip
from miralib.data.dataset import Dataset, open_dataset
from miralib.data.generate import generate, record

__all__ = ["Clip", "Dataset", "generate", "open_dataset", "record"]
