"""A vision-language model that answers questions about a short video."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from miralib.data.video import tile
from miralib.hub import pretrained
from miralib.metrics.networks import load

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LAYOUT = "These are four frames of one video, in reading order. "


def _build(source: str, device: torch.device) -> tuple[Any, Any]:
    from transformers import AutoProcessor  # slow to import

    net = pretrained(source, "AutoModelForImageTextToText")
    return AutoProcessor.from_pretrained(source, do_image_splitting=False), net.to(device)


class VLM:
    """`source` is a Hugging Face name or a folder.

    It is shown four evenly spaced frames as one picture, since each picture costs seconds on a CPU.
    """

    def __init__(self, source: str = SMOLVLM, device: str | torch.device = "cpu") -> None:
        self.processor, self.net = load(_build, source, torch.device(device))

    @torch.no_grad()
    def leaning(self, video: np.ndarray, question: str, answers: Sequence[str]) -> float:
        """The logit of the first of two `answers` less that of the second, for [T, H, W, 3]."""
        logits = self.net(**self._inputs(video, question), logits_to_keep=1).logits[0, -1]
        first, second = (logits[self._tokens(answer)].logsumexp(0) for answer in answers)
        return float(first - second)

    @torch.no_grad()
    def answer(self, video: np.ndarray, question: str, words: int = 40) -> str:
        """At most about that many `words`. The likeliest token is taken each time."""
        inputs = self._inputs(video, question)
        tokens = self.net.generate(**inputs, max_new_tokens=words, do_sample=False)
        new = tokens[0, inputs["input_ids"].shape[1] :]
        return " ".join(self.processor.decode(new, skip_special_tokens=True).split())

    def _inputs(self, video: np.ndarray, question: str) -> Any:
        sheet = Image.fromarray(tile(video[np.linspace(0, len(video) - 1, 4).round().astype(int)]))
        content = [{"type": "image"}, {"type": "text", "text": LAYOUT + question}]
        chat = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        return self.processor(text=text, images=[sheet], return_tensors="pt").to(self.net.device)

    def _tokens(self, answer: str) -> list[int]:
        """With a space before it and without, where that is one token."""
        forms = (
            self.processor.tokenizer.encode(x, add_special_tokens=False)
            for x in (answer, f" {answer}")
        )
        return [tokens[0] for tokens in forms if len(tokens) == 1]
