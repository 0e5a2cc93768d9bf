"""The bottleneck and the decoder: all that the paper's codec learns."""

import torch
from einops import rearrange
from torch import Tensor, nn

from miralib.codec.config import UPSAMPLE, CodecConfig
from miralib.codec.extractor import Extractor, aggregate, extractor
from miralib.codec.pixels import patches, pictures
from miralib.errors import MiraError
from miralib.layers import Cache, Stack


class Codec(nn.Module):
    """Codes each view on its own. Pixels are floats from -1 to 1."""

    feature_mean: Tensor
    feature_std: Tensor
    latent_mean: Tensor
    latent_std: Tensor

    def __init__(self, cfg: CodecConfig) -> None:
        super().__init__()
        self.cfg, width, channels = cfg, cfg.decoder.width, cfg.channels // cfg.folds
        # Fixed shifts and scales, measured on data, which leave the bottleneck linear. The world
        # model mixes latents with unit noise, so they leave the codec with unit variance.
        self.register_buffer("feature_mean", torch.zeros(cfg.extractor_width))
        self.register_buffer("feature_std", torch.ones(cfg.extractor_width))
        self.register_buffer("latent_mean", torch.zeros(cfg.channels))
        self.register_buffer("latent_std", torch.ones(()))
        self.raw = cfg.features == "pixels"
        if self.raw:
            return

        rows, columns = cfg.decoder_grid
        self.patch = (cfg.size[0] // rows, cfg.size[1] // columns)
        self.finer = rows // (cfg.grid[0] * cfg.space_fold)
        cell = cfg.time_stride * cfg.space_stride**2 * cfg.extractor_width // cfg.folds
        frames = cfg.time_stride // cfg.time_fold
        self.bottleneck = nn.Linear(cell, channels, bias=False)
        self.upsample = nn.Linear(channels, self.finer**2 * width)
        self.places = nn.Parameter(torch.zeros(rows * columns, width)) if cfg.place_embedding else 0
        self.stack = Stack(cfg.decoder, 1, (rows, columns), cfg.fps / frames, False)
        late = UPSAMPLE**2 if cfg.upsample_last else 1
        self.late = nn.Linear(width, late * width) if cfg.upsample_last else nn.Identity()
        self.head = nn.Linear(width, frames * self.patch[0] * self.patch[1] * 3 // late)
        nn.init.normal_(self.head.weight, std=0.1 / width**0.5)
        if cfg.features != "frozen":
            untrained = Extractor(
                cfg.extractor,
                cfg.blocks,
                cfg.extractor_size,
                pretrained=False,
                normalise=cfg.normalise_blocks,
            )
            self.encoder = self._fitting(untrained)
        if cfg.features == "distilled":
            self.teach = nn.Linear(channels, cell)

    @property
    def extractor(self) -> Extractor:
        """The pretrained one. Not a submodule: it is never saved, and decoding never loads it."""
        cfg, device = self.cfg, self.latent_std.device
        net = extractor(cfg.extractor, cfg.blocks, cfg.extractor_size, cfg.normalise_blocks, device)
        return self._fitting(net)

    def _fitting(self, net: Extractor) -> Extractor:
        if (net.width, net.patch) != (self.cfg.extractor_width, self.cfg.extractor_patch):
            wanted = f"extractor_width={net.width}, extractor_patch={net.patch}"
            raise MiraError(f"{self.cfg.extractor!r} needs {wanted}.")
        return net

    def encoder_weights(self) -> dict[str, Tensor]:
        """The part of its `state_dict` that decides the latents."""
        parts = ("feature_", "latent_", "bottleneck.", "encoder.")
        return {name: x for name, x in self.state_dict().items() if name.startswith(parts)}

    def features(self, pixels: Tensor, pretrained: bool = False) -> Tensor:
        """[B, T, H, W, 3] to aggregated DINO features [B, T, patch rows, patch columns, width].

        A codec that trains its own extractor uses that, unless the `pretrained` one is asked for.
        """
        frozen = pretrained or self.cfg.features == "frozen"
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            blocks = (self.extractor if frozen else self.encoder)(pixels.flatten(0, 1))
            return aggregate(blocks).unflatten(0, pixels.shape[:2])

    def cells(self, features: Tensor) -> Tensor:
        """Those of each latent, side by side: [B, T / 2, rows, columns, folds, patches * width]."""
        cfg, fold = self.cfg, self.cfg.space_fold
        pattern = "b (t f k) (h g i) (w e j) d -> b t h w (f g e) (k i j d)"
        k, i = cfg.time_stride // cfg.time_fold, cfg.space_stride // fold
        return rearrange(features, pattern, f=cfg.time_fold, g=fold, e=fold, k=k, i=i, j=i)

    def compress(self, features: Tensor) -> Tensor:
        """Features to latents [B, T / 2, rows, columns, channels]."""
        z = self.bottleneck(self.cells((features - self.feature_mean) / self.feature_std))
        return (z.flatten(-2).float() - self.latent_mean) / self.latent_std

    def encode(self, pixels: Tensor) -> Tensor:
        """[B, T, H, W, 3] to [B, T / 2, rows, columns, channels]."""
        return patches(pixels, self.cfg) if self.raw else self.compress(self.features(pixels))

    def decode(self, z: Tensor, cache: Cache | None = None, extra: Tensor | None = None) -> Tensor:
        """[B, T, rows, columns, channels] to [B, 2 T, H, W, 3]. They go on from any `cache`.

        `extra` is added to the `tokens`. The paper has none.
        """
        if self.raw:
            return pictures(z, self.cfg)
        x = self.tokens(z)
        return self.paint(self.stack(x if extra is None else x + extra, cache=cache))

    def tokens(self, z: Tensor) -> Tensor:
        """Latents to the decoder's input, [B, T * time_fold, 1, places, width]."""
        cfg, n = self.cfg, self.finer
        x = self.upsample((z * self.latent_std + self.latent_mean).unflatten(-1, (cfg.folds, -1)))
        pattern = "b t h w (f g e) (i j d) -> b (t f) 1 (h g i w e j) d"
        return rearrange(x, pattern, f=cfg.time_fold, g=cfg.space_fold, i=n, j=n) + self.places

    def paint(self, x: Tensor) -> Tensor:
        """The decoder's output to pixels. Time is upsampled only here, after all attention."""
        n = UPSAMPLE if self.cfg.upsample_last else 1
        x = self.head(self.late(x).unflatten(-1, (n * n, -1)))
        pattern = "b t 1 (h w) (m n) (k i j c) -> b (t k) (h m i) (w n j) c"
        rows, (i, j) = self.cfg.decoder_grid[0], self.patch
        return rearrange(x, pattern, h=rows, m=n, i=i // n, j=j // n, c=3)
