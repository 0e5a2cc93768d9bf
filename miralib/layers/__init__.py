"""The factorised space-time transformer that both the decoder and the world model are made of."""

from miralib.layers.cache import Cache
from miralib.layers.stack import Block, Context, Stack, StackConfig

__all__ = ["Block", "Cache", "Context", "Stack", "StackConfig"]
