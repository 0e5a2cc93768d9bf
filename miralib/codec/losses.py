"""What the codec is trained on: L1, a perceptual loss and P-DINO, with adaptive weights."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib import ranks
from miralib.codec.codec import Codec
from miralib.codec.pixels import for_imagenet
from miralib.codec.resnet import pretrained_trunk
from miralib.config import Amount, Share, config
from miralib.errors import MiraError

Distance = Callable[[Tensor, Tensor], Tensor]  # between two batches of pixels [N, H, W, 3]


@config
class CodecLossConfig:
    perceptual: Literal["lpips", "resnet18", "none"] = "lpips"  # the network that compares frames
    perceptual_weight: Amount = 1.0  # of that comparison
    dino_weight: Amount = 1.0  # of P-DINO, the distance between the extractor's features
    adaptive: bool = True  # the two weights are relative to the reconstruction's gradient
    perceptual_frames: Share = 0.25  # the share of frames that the two networks see
    l2_weight: Amount = 0.0  # of the squared error of pixels, beside the absolute one
    latent_noise: Amount = 0.0  # the most noise added to latents, in their standard deviations


def feature_distance(a: Tensor, b: Tensor, channels: int) -> Tensor:
    """The mean squared distance between feature vectors, each scaled to unit length."""

    def unit(x: Tensor) -> Tensor:  # the constant is inside the root, for finite gradients at 0
        return x.float() * (x.float().square().sum(channels, keepdim=True) + 1e-6).rsqrt()

    return (unit(a) - unit(b)).square().sum(channels).mean()


class ResNetDistance(nn.Module):
    """A perceptual loss on ResNet-18's first stages. It is not LPIPS: nothing is calibrated."""

    def __init__(self) -> None:
        super().__init__()
        self.net = pretrained_trunk()

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        pairs = zip(self.net(for_imagenet(a)), self.net(for_imagenet(b)), strict=True)
        return torch.stack([feature_distance(x, y, 1) for x, y in pairs]).mean()


class LPIPS(nn.Module):
    def __init__(self, random_trunk: bool = False) -> None:
        import lpips

        super().__init__()
        self.net = lpips.LPIPS(net="vgg", pnet_rand=random_trunk, verbose=False)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.net(a.permute(0, 3, 1, 2), b.permute(0, 3, 1, 2)).mean()  # it takes -1 to 1


def dino_distance(codec: Codec, a: Tensor, b: Tensor) -> Tensor:
    """P-DINO: how differently the codec's own extractor sees two pictures."""
    return feature_distance(codec.extractor(a), codec.extractor(b), -1)


class CodecLoss:
    def __init__(self, cfg: CodecLossConfig, codec: Codec) -> None:
        self.cfg, self.codec = cfg, codec
        self.terms: dict[str, tuple[float, Distance]] = {}
        if cfg.perceptual != "none" and cfg.perceptual_weight:
            try:
                net = LPIPS() if cfg.perceptual == "lpips" else ResNetDistance()
            except (OSError, RuntimeError) as error:
                raise MiraError(f"Cannot load the weights of {cfg.perceptual}: {error}") from error
            net.requires_grad_(False).eval().to(codec.latent_std.device)
            self.terms[cfg.perceptual] = cfg.perceptual_weight, net
        if cfg.dino_weight:
            self.terms["p-dino"] = cfg.dino_weight, partial(dino_distance, codec)

    def reconstruction(self, decoded: Tensor, pixels: Tensor, weights: Tensor | None) -> Tensor:
        """L1 and L2 between [N, H, W, 3], with each pixel counted `weights` [N, H, W] times."""
        error = (decoded - pixels).abs()
        error = error + self.cfg.l2_weight * error.square()
        return (error if weights is None else error * weights[..., None]).mean()

    def __call__(self, pixels: Tensor, weights: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """For `pixels` [B, T, H, W, 3]: a scalar whose gradient is the loss's, and each term.

        `weights` [B, T, H, W] are those of each pixel's error. With several ranks, their mean is
        what one process gets for the whole batch.
        """
        cfg, z = self.cfg, self.codec.encode(pixels)
        taught = self.distillation(z, pixels) if self.codec.cfg.features == "distilled" else None
        if cfg.latent_noise:
            level = cfg.latent_noise * ranks.rand(len(z), 1, 1, 1, 1, device=z.device)
            z = z + level * ranks.var(z.flatten(0, -2)).mean().sqrt() * ranks.randn_like(z)
        decoded, pixels = self.codec.decode(z).flatten(0, 1).float(), pixels.flatten(0, 1)

        def size_at_last_layer(gradient: Tensor) -> Tensor:
            weight = self.codec.head.weight
            (at_weight,) = torch.autograd.grad(decoded, weight, gradient, retain_graph=True)
            return ranks.mean(at_weight).norm()

        # Each term's gradient is taken once, with respect to the picture. It serves both to
        # measure the term at the last layer and to train, which saves a pass through each network.
        picture = decoded.detach().requires_grad_()
        weights = None if weights is None else weights.flatten(0, 1)
        loss = self.reconstruction(picture, pixels, weights)
        (total,) = torch.autograd.grad(loss, picture)
        report = {"loss": loss.detach(), "mse": F.mse_loss(picture.detach(), pixels)}
        one = loss.new_ones(())
        reference = size_at_last_layer(total) if cfg.adaptive and self.terms else one
        seen, part = self._seen(len(pixels), pixels.device)
        for name, (weight, distance) in self.terms.items():
            loss = part * distance(picture[seen], pixels[seen])
            (gradient,) = torch.autograd.grad(loss, picture)
            balance = reference / (size_at_last_layer(gradient) + 1e-6) if cfg.adaptive else one
            total = total + weight * balance * gradient
            report |= {name: loss.detach(), f"{name} weight": weight * balance}
        if taught is None:
            return (decoded * total).sum(), report
        return (decoded * total).sum() + taught, report | {"distillation": taught.detach()}

    def distillation(self, z: Tensor, pixels: Tensor) -> Tensor:
        """How badly a linear map of `z` gives the pretrained features, which are standardised."""
        codec = self.codec
        features = codec.features(pixels, pretrained=True)
        each = features.flatten(0, -2)
        target = (features - ranks.mean(each.mean(0))) * (ranks.var(each) + 1e-6).rsqrt()
        guess = codec.teach(z.unflatten(-1, (codec.cfg.folds, -1)))
        return F.mse_loss(guess.float(), codec.cells(target))

    def _seen(self, frames: int, device: torch.device) -> tuple[Tensor, float]:
        """Which of this rank's `frames` the networks see, and how much their mean counts.

        They are drawn from the whole batch. A rank that gets none looks at one, for nothing.
        """
        total = frames * ranks.world_size()
        count = max(1, round(self.cfg.perceptual_frames * total))
        drawn = torch.randperm(total, device=device)[:count]
        if not ranks.is_distributed():
            return drawn, 1.0
        mine = drawn[drawn // frames == ranks.rank()] % frames
        return mine if len(mine) else mine.new_zeros(1), len(mine) * ranks.world_size() / count
