"""Short hashes that tell whether a checkpoint or a cache belongs to this data and these weights."""

import hashlib
import re
from collections.abc import Mapping

from torch import Tensor, nn

from miralib.codec import Codec
from miralib.data import Dataset


def data_identity(data: Dataset) -> str:
    """OUTLINE+CONTENT. It is the same for a dataset that has been moved or copied."""
    parts = data.outline(), data.fingerprint()
    return "+".join(hashlib.sha256(repr(part).encode()).hexdigest()[:16] for part in parts)


def as_in_version_1(setting: object) -> object:
    """A run's setting as 0.1.0 stored it, which knew data by its outline alone."""
    return re.sub(r"\+[0-9a-f]{16}", "", setting) if isinstance(setting, str) else setting


def weights_identity(model: nn.Module) -> str:
    """The same for weights that have been saved, at 16 bits, and loaded."""
    return _digest(model.state_dict())


def encoder_identity(codec: Codec) -> str:
    """The same for codecs that make the same latents, whatever their decoders."""
    return _digest(codec.encoder_weights())


def _digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(name.encode() + tensor.half().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
