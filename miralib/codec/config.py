"""A codec's shapes and options."""

from typing import Annotated, Literal

import pydantic

from miralib.config import Few, Side, Whole, Width, config
from miralib.layers import StackConfig

UPSAMPLE = 2  # the decoder's grid is this much finer than the latent's, each way
Rate = Annotated[int, pydantic.Field(gt=0, le=240)]


@config
class CodecConfig:
    decoder: StackConfig  # the transformer that turns latents back into frames
    size: tuple[Side, Side] = (64, 112)  # the height and width of one view
    fps: Rate = 20  # frames a second, which the data must have too
    extractor: str = "facebook/dinov2-small"  # a model on Hugging Face, or its folder
    extractor_size: tuple[Side, Side] = (56, 98)  # views are resized to this for the extractor
    extractor_patch: Side = 14  # the side of its patches, in pixels
    extractor_width: Width = 384  # its features for each patch
    blocks: tuple[Whole, ...] = (0, 1)  # whose features are mixed; 0 is the patch embedding
    normalise_blocks: bool = True  # each goes through the extractor's final LayerNorm first
    space_stride: Few = 1  # a latent token covers this many patches each way
    time_stride: Few = 2  # and this many frames
    channels: Width = 32  # of a latent token
    place_embedding: bool = False  # a learned vector for each place on the decoder's grid

    # The rest are the arms of the paper's ablations. Each default is the paper's own choice.

    # "scratch" trains the extractor from random weights. "distilled" also has the latents predict
    # the pretrained one's features. With "pixels" a latent is its pixels, and nothing is learned.
    features: Literal["frozen", "scratch", "distilled", "pixels"] = "frozen"
    # "pca" and "pool" average a token's patches, and "pool" then keeps every channel.
    # "least_squares", which is not in the paper, is solved for the best linear reconstruction.
    bottleneck: Literal["learned", "random", "pca", "pool", "least_squares"] = "learned"
    upsample_last: bool = False  # the decoder attends on the latent's own, coarser grid
    # A token is this many finer latents side by side, in time and each way in space. They share its
    # channels and its strides, so it is the world model's embedding that mixes them.
    time_fold: Few = 1
    space_fold: Literal[1, 2] = 1  # as `time_fold`, each way in space

    def __post_init__(self) -> None:
        if not self.blocks:
            raise ValueError("blocks must name at least one block")
        if any(side % (self.extractor_patch * self.space_stride) for side in self.extractor_size):
            raise ValueError("extractor_size must be a multiple of extractor_patch * space_stride")
        if any(side % (UPSAMPLE * n) for side, n in zip(self.size, self.grid, strict=True)):
            raise ValueError(f"size must be a multiple of twice the latent's grid, {self.grid}")
        if self.time_stride % self.time_fold or self.space_stride % self.space_fold:
            raise ValueError("each stride must be a multiple of its fold")
        if self.channels % self.folds:
            raise ValueError(f"channels must be a multiple of the {self.folds} folded latents")
        if self.upsample_last and self.space_fold > 1:
            raise ValueError("with a space_fold there is nothing to upsample")
        every = self.folds * self.extractor_width
        if self.features == "pixels":
            if self.channels != self.token_values:
                raise ValueError(f"a token of pixels has {self.token_values} channels")
        elif self.bottleneck == "pool" and self.channels != every:
            raise ValueError(f"pooling keeps all {every} channels")
        elif self.bottleneck == "pca" and self.channels > every:
            raise ValueError(f"PCA can keep at most {every} channels")
        elif self.bottleneck == "least_squares":
            most = min(self.token_values, self.time_stride * self.extractor_width)
            if self.folds > 1 or self.channels > most:
                raise ValueError(f"least_squares takes no folds, and at most {most} channels")

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of one view's latent."""
        cell = self.extractor_patch * self.space_stride
        return self.extractor_size[0] // cell, self.extractor_size[1] // cell

    @property
    def decoder_grid(self) -> tuple[int, int]:
        """On which it attends."""
        finer = 1 if self.upsample_last else UPSAMPLE
        return finer * self.grid[0], finer * self.grid[1]

    @property
    def folds(self) -> int:
        return self.time_fold * self.space_fold**2

    @property
    def token_values(self) -> int:
        """How many values of the video one token stands for."""
        return self.time_stride * self.size[0] * self.size[1] * 3 // (self.grid[0] * self.grid[1])
