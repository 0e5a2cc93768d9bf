"""Compile the kernels for an H100 (sm_90) in bf16, which needs no GPU, and read what came out.

`python -m miralib.kernels.hopper` prints a line for each kernel at the paper's shapes.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from miralib.errors import MiraError

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}


class Shape(NamedTuple):
    """Of one step of a stack."""

    tokens: int  # in four views, registers included
    width: int
    hidden: int  # of SwiGLU
    heads: int
    kv_heads: int
    window: int
    registers: int
    conditioned: bool


PAPER = {
    "world": Shape(580, 4096, 16384, 32, 8, 20, 1, conditioned=True),
    "decoder": Shape(2304, 1152, 3072, 16, 16, 3, 0, conditioned=False),
}


class Build(NamedTuple):
    programs: int
    warps: int  # in a program
    registers: int  # of a thread, which may have 255
    spilled: int  # bytes of a thread that did not fit in its registers
    shared: int  # bytes of a program's shared memory
    ttir: str  # Triton's own form of the kernel
    ptx: str  # NVIDIA's assembly language


def build() -> dict[str, Build]:
    """The kernels of the paper's world model and decoder, by names such as "world swiglu".

    A process can interpret Triton or compile it, but not both, so a new process does the work.
    """
    done = subprocess.run(
        [sys.executable, "-c", "from miralib.kernels import hopper; hopper._print_builds()"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise MiraError(f"The kernels did not compile for sm_90:\n{done.stderr}")
    found = json.loads(done.stdout.splitlines()[-1])
    return {name: Build(*fields) for name, fields in found.items()}


def _print_builds() -> None:
    builds = {
        f"{stack} {name}": _compile(launch)
        for stack, shape in PAPER.items()
        for name, launch in _launches(shape).items()
    }
    print(json.dumps(builds))


def _launches(cfg: Shape) -> dict[str, Any]:
    from miralib.kernels import gpu

    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    tokens, head = cfg.tokens, cfg.width // cfg.heads
    x, angles = empty(1, tokens, cfg.width, dtype=torch.float32), empty(head // 2).float()
    scale = empty(1, cfg.width).float() if cfg.conditioned else None
    return {
        "ring_attention": gpu.plan_ring_attention(
            empty(tokens, cfg.width + 2 * cfg.kv_heads * head + cfg.heads),
            empty(2, tokens, cfg.kv_heads, cfg.window, head),
            empty(2, cfg.kv_heads, cfg.registers, head).float(),
            empty(head).float(),
            angles,
            angles,
            empty(dtype=torch.int64),
        ),
        "adaln": gpu.plan_adaln(x, None, scale, scale, torch.bfloat16),
        "swiglu": gpu.plan_swiglu(empty(tokens, 2 * cfg.hidden)),
    }


def _compile(launch: Any) -> Build:
    """Specialise as a launch would: None is a constant, and multiples of 16 are marked."""
    import triton
    from triton.backends.compiler import GPUTarget

    signature, constants, aligned = {}, dict(launch.constants), {}
    for index, value in enumerate((launch.out, *launch.arguments)):
        name = launch.kernel.arg_names[index]
        if value is None:
            signature[name], constants[name] = "constexpr", None
            continue
        signature[name] = "i32" if isinstance(value, int) else TYPES[value.dtype]
        if (value if isinstance(value, int) else value.storage_offset() * value.itemsize) % 16 == 0:
            aligned[(index,)] = [["tt.divisibility", 16]]
    signature |= dict.fromkeys(launch.constants, "constexpr")
    kernel = triton.compile(
        triton.compiler.ASTSource(launch.kernel, signature, constants, aligned),
        target=GPUTarget("cuda", 90, 32),
        options={"num_warps": launch.warps},
    )
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(dump, text=True)))
    return Build(
        launch.programs,
        launch.warps,
        registers=int(usage["REG"]),
        spilled=int(usage["STACK"]) + int(usage["LOCAL"]),
        shared=kernel.metadata.shared,
        ttir=kernel.asm["ttir"],
        ptx=kernel.asm["ptx"],
    )


if __name__ == "__main__":
    for name, each in build().items():
        print(
            f"{name}: {each.programs} programs of {each.warps} warps, {each.registers} registers, "
            f"{each.spilled} bytes spilled, {each.shared} bytes shared"
        )
