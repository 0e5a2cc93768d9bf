"""The factorised space-time transformer that both the decoder and the world model are made of."""

from miralib.layers.cache import Cache
from miralib.layers.stack import Stack, StackConfig

__all__ = ["Cache", "Stack", "StackConfig"]
