"""The operations between a block's matrix products: AdaLN, attention and SwiGLU.

`plain` defines them in PyTorch. `cpu` (Numba) and `gpu` (Triton) compute the same, faster. The
modules call `ops`, which picks one of the three.
"""

from miralib.kernels import ops, plain

__all__ = ["ops", "plain"]
