"""From a sentence to the vector that AdaLN is told, one clause at a time."""

import re
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib.errors import MiraError
from miralib.hub import pretrained
from miralib.metrics import networks

LONGEST = 128  # tokens
BETWEEN_CLAUSES = re.compile(r"[,;.]|\b(?:and|while|as|then)\b", re.IGNORECASE)


def _encoder(source: str, device: torch.device) -> tuple[Any, Any]:
    from transformers import AutoTokenizer  # slow to import

    with torch.inference_mode(False):
        net = pretrained(source)
    return AutoTokenizer.from_pretrained(source), net.to(device)


@lru_cache(maxsize=2**14)
@torch.no_grad()
def _read(clause: str, source: str, layer: int, device: torch.device) -> Tensor:
    tokenizer, net = networks.load(_encoder, source, device)
    tokens = tokenizer(clause, return_tensors="pt").to(device)
    words = net(**tokens, output_hidden_states=True).hidden_states[layer][0, 1:-1]
    return F.layer_norm(words.sum(0), words.shape[1:])


@lru_cache(maxsize=2**14)
def clauses(text: str, source: str, layer: int, device: torch.device) -> Tensor:
    """[L, D]: for each clause, its words after that `layer` of the frozen encoder, pooled."""
    tokenizer, _ = networks.load(_encoder, source, device)
    if (count := len(tokenizer(text)["input_ids"])) > LONGEST:
        raise MiraError(f"An intention may have {LONGEST} tokens, and this one has {count}.")
    parts = [part.strip() for part in BETWEEN_CLAUSES.split(text) if part.strip()] or [text]
    return torch.stack([_read(part, source, layer, device) for part in parts])


class TextEmbedding(nn.Module):
    """It reads each clause before it adds them up, so that "left" stays with its verb."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.clause = nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width))
        self.absent = nn.Parameter(0.02 * torch.randn(width))

    def forward(self, text: Tensor, absent: Tensor) -> Tensor:
        """`text` [B, T, 1, L, D], alike at all times, and `absent` [B, T, 1] to [B, T, 1, W]."""
        each = text[:, :1]
        summed = (self.clause(each) * each.any(-1, keepdim=True)).sum(-2)  # padding is zero
        return torch.where(absent[..., None], self.absent, summed)
