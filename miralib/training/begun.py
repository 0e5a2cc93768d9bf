"""Go on with a run as it was begun, where a default has changed since."""

from dataclasses import replace
from pathlib import Path

from miralib import ranks
from miralib.codec import CodecConfig
from miralib.data import Dataset
from miralib.formats import CHECKPOINT
from miralib.store import TensorFile
from miralib.training.identity import data_identity
from miralib.training.stages import CHECKPOINTS, STAGES

CODEC = "codec.safetensors"


def codec_as_begun(cfg: CodecConfig, out: Path) -> CodecConfig:
    """`cfg`, but with raw blocks if the codec in the folder `out` was trained on those."""
    if not cfg.normalise_blocks or not _has_raw_blocks(out):
        return cfg
    ranks.on_rank_zero(print, f"The codec in {out} keeps its codec.normalise_blocks=false.")
    return replace(cfg, normalise_blocks=False)


def began_on(data: Dataset, out: Path) -> bool:
    """Whether the run in `out` learns from all of `data`, as every run of 0.1.0 did."""
    for path in sorted(
        [*out.glob(f"{STAGES}/*.safetensors"), *out.glob(f"{CHECKPOINTS}/*.safetensors")]
    ):
        if stored := TensorFile(path, CHECKPOINT).header.get("data"):
            return data_identity(data).startswith(stored)  # 0.1.0 stored only the first part
    return False


def has_codec(out: Path) -> bool:
    """Whether the run in `out` has begun to train a codec."""
    return any((out / folder / CODEC).exists() for folder in (STAGES, CHECKPOINTS))


def _has_raw_blocks(out: Path) -> bool:
    for path in (out / STAGES / CODEC, out / CHECKPOINTS / CODEC):
        if path.exists():
            return not TensorFile(path, CHECKPOINT).header["codec"]["normalise_blocks"]
    # Weights alone hold no settings. Only 0.1.0, which knew no other way, wrote no checksums.
    return (out / CODEC).exists() and TensorFile(out / CODEC).checksums is None
