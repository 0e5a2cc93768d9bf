"""The feature extractor: DINOv2, DINOv3 or a plain ViT, read at several depths."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn

from miralib import hub
from miralib.codec.pixels import for_imagenet
from miralib.errors import MiraError

FINAL_NORMS = ("layernorm", "norm")  # what DINOv2 and ViT call it, and what DINOv3 does


class Extractor(nn.Module):
    """`name` is a Hugging Face model or a folder. Block 0 is the patch embedding.

    It is frozen. If it is not `pretrained`, it has that model's shape and weights to be trained.
    With `normalise`, each block's features go through the model's final LayerNorm. Features grow
    with depth, so without it the deepest block drowns the others when they are mixed.
    """

    def __init__(
        self,
        name: str,
        blocks: tuple[int, ...],
        size: tuple[int, int],
        pretrained: bool = True,
        normalise: bool = True,
    ) -> None:
        from transformers import AutoConfig, AutoModel  # slow to import, and playing needs neither

        super().__init__()
        try:
            self.net = (
                hub.pretrained(name)
                if pretrained
                else AutoModel.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
            )
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            raise MiraError(f"Cannot load the feature extractor {name!r}: {error}") from error
        self.blocks, self.size, self.normalise = sorted(blocks), size, normalise
        if normalise and self.final_norm is None:
            raise MiraError(f"{name!r} has no final LayerNorm. Set normalise_blocks to false.")
        if max(blocks) > len(self.layers):
            raise MiraError(f"{name!r} has {len(self.layers)} blocks, so no block {max(blocks)}.")
        del self.layers[max(*blocks, 1) :]  # deeper blocks would be computed for nothing
        self.width, self.patch = self.net.config.hidden_size, self.net.config.patch_size
        # DINO stretches its position code to any picture. A plain ViT must be asked to.
        self.options = (
            {"interpolate_pos_encoding": True} if self.net.config.model_type == "vit" else {}
        )
        unused = ("pooler",) if normalise else ("pooler", *FINAL_NORMS)
        for path, weight in self.net.named_parameters():
            unread = path.split(".")[0] in unused or path.endswith("mask_token")
            weight.requires_grad_(not pretrained and not unread)
        self.eval()

    @property
    def layers(self) -> nn.ModuleList:
        return next(m for m in self.net.modules() if isinstance(m, nn.ModuleList))

    @property
    def final_norm(self) -> nn.Module | None:
        return next((m for name, m in self.net.named_children() if name in FINAL_NORMS), None)

    def forward(self, pixels: Tensor) -> Tensor:
        """[N, H, W, 3] to the patch features of each chosen block, [L, N, rows, columns, width]."""
        images = for_imagenet(pixels)
        if images.shape[-2:] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        states: list[Tensor] = []
        hooks = [self.layers[0].register_forward_pre_hook(lambda _, x: states.append(x[0]))]
        hooks += [m.register_forward_hook(lambda _, x, y: states.append(y)) for m in self.layers]
        try:
            self.net(images, **self.options)
        finally:
            for hook in hooks:
                hook.remove()
        rows, columns = (side // self.patch for side in self.size)
        # The class token and any registers come first.
        patches = torch.stack(
            [states[block][:, -rows * columns :].float() for block in self.blocks]
        )
        if self.normalise and (norm := self.final_norm):
            patches = norm(patches)
        return patches.unflatten(2, (rows, columns))


def aggregate(features: Tensor) -> Tensor:
    """[L, ...] to [...]: the mean of the blocks, plus the deepest."""
    return features.mean(0) + features[-1]


@lru_cache(maxsize=2)
def extractor(
    name: str, blocks: tuple[int, ...], size: tuple[int, int], normalise: bool, device: torch.device
) -> Extractor:
    """Loaded on first use, and shared by all codecs that are built on it."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        return Extractor(name, blocks, size, normalise=normalise).to(device)
