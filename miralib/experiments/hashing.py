"""Hashes of settings and of weights. Those of code are in `miralib.fingerprint`."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import nn

from miralib.model import Model
from miralib.names import name_of
from miralib.training.identity import weights_identity


def essentials(value: Any) -> Any:
    """Plain JSON values, without the fields of configs that are at their defaults.

    So an option that is added later changes no hash, provided that its default is the old way.
    A function or a class is given by its name.
    """
    if is_dataclass(value) and not isinstance(value, type):
        given = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: essentials(x) for field, x in given if x != field.default}
    if callable(value):
        return name_of(value)
    if isinstance(value, Mapping):
        return {key: essentials(x) for key, x in value.items()}
    return [essentials(x) for x in value] if isinstance(value, list | tuple) else value


def digest(*values: Any) -> str:
    text = json.dumps(essentials(values), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def model_hash(model: Model) -> str:
    """Of its networks' shapes and weights. Its sampling, opening and runtime are left out."""
    parts = {field.name: getattr(model, field.name) for field in fields(model)}
    networks = {name: x for name, x in parts.items() if isinstance(x, nn.Module)}
    return digest({name: digest(x.cfg, weights_identity(x)) for name, x in networks.items()})
