"""The frozen networks that judge video, by name. Each turns a short clip into feature vectors."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor

from miralib.codec.pixels import for_imagenet, to_pixels, to_uint8
from miralib.data.checks import whole
from miralib.errors import MiraError
from miralib.files import home
from miralib.hub import pretrained

Network = Callable[[Tensor], Tensor]  # from pixels [N, H, W, 3], or [N, T, H, W, 3] of clips
RESNET, I3D_FILE = "microsoft/resnet-50", "i3d_torchscript.pt"
DINOS = {
    "dinov2-small": "facebook/dinov2-small",
    "dinov2-base": "facebook/dinov2-base",
    "dinov3-base": "facebook/dinov3-vitb16-pretrain-lvd1689m",
}
BATCH = 64  # frames


def _pretrained(source: str, device: torch.device) -> Any:
    return pretrained(source).to(device)


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def dino_patches(source: str, device: torch.device) -> Network:
    """Frames to the last layer's patch features [N, patches, D], at the nearest size that fits."""
    net = _pretrained(source, device)
    patch = net.config.patch_size

    def patches(pixels: Tensor) -> Tensor:
        rows, columns = (max(1, side // patch) for side in pixels.shape[1:3])
        images = _resized(for_imagenet(pixels), (rows * patch, columns * patch))
        return net(images).last_hidden_state[:, -rows * columns :]  # other tokens come first

    return patches


def _dino(source: str, device: torch.device) -> Network:
    patches = load(dino_patches, source, device)
    return lambda pixels: patches(pixels).mean(1)


def _resnet(source: str, device: torch.device) -> Network:
    net = load(_pretrained, source, device)
    return lambda pixels: net(for_imagenet(pixels)).pooler_output.flatten(1)


def _motion(source: str, device: torch.device) -> Network:
    """How strong each feature of a ResNet's first stage is, how fast it changes, and how jerkily.

    It reads frames at half size. A clip and its reverse look the same to it.
    """
    net = load(_pretrained, source, device)

    def motion(pixels: Tensor) -> Tensor:
        images = F.avg_pool2d(for_imagenet(pixels.flatten(0, 1)), 2)
        maps = net.encoder.stages[0](net.embedder(images)).unflatten(0, pixels.shape[:2])
        change = maps.diff(dim=1)
        return torch.cat([x.abs().mean((1, 3, 4)) for x in (maps, change, change.diff(dim=1))], 1)

    return motion


def _inception(source: str, device: torch.device) -> Network:
    from torch_fidelity import FeatureExtractorInceptionV3

    net = FeatureExtractorInceptionV3(source, ["2048"]).to(device)  # it resizes, and takes uint8
    return lambda pixels: net(to_uint8(pixels).permute(0, 3, 1, 2))[0]


def _i3d(source: str, device: torch.device) -> Network:
    net = torch.jit.load(home() / "networks" / source, device).eval()

    def logits(pixels: Tensor) -> Tensor:
        images = _resized(pixels.flatten(0, 1).permute(0, 3, 1, 2), (224, 224))
        videos = images.unflatten(0, pixels.shape[:2]).transpose(1, 2).contiguous()
        return net(videos, rescale=False, resize=False, return_features=True)

    return logits


def _vjepa(source: str, device: torch.device) -> Network:
    net = _pretrained(source, device)
    side = net.config.crop_size  # its position code holds for this square only

    def tokens(pixels: Tensor) -> Tensor:
        images = _resized(for_imagenet(pixels.flatten(0, 1)), (side, side))
        return net.get_vision_features(images.unflatten(0, pixels.shape[:2])).mean(1)

    return tokens


class Judge(NamedTuple):
    build: Callable[[str, torch.device], Network]
    source: str
    clips: bool = False  # it reads a clip whole, and not frame by frame


JUDGES = {name: Judge(_dino, source) for name, source in DINOS.items()} | {
    "resnet50": Judge(_resnet, RESNET),
    "inception": Judge(_inception, "inception-v3-compat"),
    "resnet50-motion": Judge(_motion, RESNET, clips=True),
    "i3d": Judge(_i3d, I3D_FILE, clips=True),
    "vjepa2": Judge(_vjepa, "facebook/vjepa2-vitl-fpc64-256", clips=True),
}


@lru_cache(maxsize=12)
def load(build: Callable[[str, torch.device], Any], source: str, device: torch.device) -> Any:
    """What `build` makes of `source`, kept for the next call."""
    try:
        with torch.random.fork_rng(devices=[]):
            return build(source, device)
    except MiraError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise MiraError(f"Cannot load the network {source!r}: {error}") from error


def network(name: str, device: str | torch.device = "cpu") -> Network:
    """The network of that name, downloaded on first use."""
    if name not in JUDGES:
        raise MiraError(f"Unknown network {name!r}. Choose one of: {', '.join(JUDGES)}.")
    return load(JUDGES[name].build, JUDGES[name].source, torch.device(device))


@torch.no_grad()
def features(
    name: str, videos: np.ndarray, every: int = 1, device: str | torch.device = "cpu"
) -> np.ndarray:
    """Uint8 `videos` [M, P, T, H, W, 3] of M matches to the samples [M, S, D] of each.

    A network of frames gives a sample for each view's last frame, and each `every`-th before it.
    A network of clips gives one for each view.
    """
    net, every = network(name, device), whole("every", every, 1)
    if videos.ndim != 6 or videos.shape[-1] != 3 or videos.dtype != np.uint8 or not videos.size:
        given = f"{videos.dtype} {list(videos.shape)}"
        raise MiraError(f"videos must be uint8 [matches, views, T, H, W, 3], not {given}.")
    length = videos.shape[2]
    if JUDGES[name].clips:
        if length < 3:
            raise MiraError(f"{name} reads clips of 3 frames or more, not {length}.")
        items, batch = videos.reshape(-1, *videos.shape[2:]), max(1, BATCH // length)
    else:
        chosen = videos[:, :, (length - 1) % every :: every]
        items, batch = chosen.reshape(-1, *videos.shape[3:]), BATCH
    parts = torch.from_numpy(np.ascontiguousarray(items)).split(batch)
    found = torch.cat([net(to_pixels(part.to(device))).cpu() for part in parts])
    return found.unflatten(0, (len(videos), -1)).numpy()
