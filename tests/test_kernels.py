"""The Triton kernels against their twins, and as compiled for an H100.

They run on CUDA where there is a GPU, and in Triton's interpreter elsewhere.
"""

import inspect
import os
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from miralib.book import roofline
from miralib.errors import MiraError
from miralib.files import PACKAGE
from miralib.kernels import hopper, plain
from miralib.layers import Stack, StackConfig
from miralib.layers.attention import Attention
from miralib.layers.rope import time_angles
from miralib.layers.stack import window_mask
from miralib.recipes import load_recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":  # too late if Triton is imported already, and then the kernels say so
    os.environ["TRITON_INTERPRET"] = "1"
try:
    from miralib.kernels import gpu
except ModuleNotFoundError as error:
    if error.name != "triton":
        raise
    gpu = None

pytestmark = pytest.mark.usefixtures("seeded")
needs_triton = pytest.mark.skipif(gpu is None, reason="Triton is not installed")
NAMES = ["adaln", "swiglu", "ring_attention"]
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {FP32: 2e-5, FP16: 4e-3, BF16: 3e-2}


def randn(*shape, dtype=FP32):
    return torch.randn(shape).to(DEVICE, dtype)


def turn(position, head):
    angles = time_angles(position, 1, 10, head)[0].to(DEVICE)
    return angles.cos(), angles.sin()


def adaln_inputs(shape=(2, 3, 24), dtype=FP32, branch=True, modulated=True):
    groups, _, width = shape
    scale, shift = randn(groups, 3, width, dtype=dtype)[:, 1], randn(groups, width, dtype=dtype)
    modulation = [scale, shift] if modulated else [None, None]
    return [randn(*shape), randn(*shape, dtype=dtype) if branch else None, *modulation, dtype]


def ring_inputs(
    sequences=3, kv_heads=2, group=2, head=8, window=3, registers=1, position=4, dtype=FP32
):
    heads = kv_heads * group
    ring = randn(2, sequences, kv_heads, window, head, dtype=dtype)
    ring[..., position + 1 :, :] *= 1e3  # an unfilled slot that leaks in cannot be missed
    return [
        randn(sequences, (heads + 2 * kv_heads) * head + heads, dtype=dtype),
        ring,
        randn(2, kv_heads, registers, head, dtype=dtype),
        1 + 0.3 * randn(head, dtype=dtype),
        *turn(position, head),
        torch.tensor(position, device=DEVICE),
    ]


def inputs(name):
    swiglu_inputs = lambda: [randn(5, 14)]  # noqa: E731
    return {"adaln": adaln_inputs, "swiglu": swiglu_inputs, "ring_attention": ring_inputs}[name]()


def copies(given, device=DEVICE):
    return [x.to(device, copy=True) if torch.is_tensor(x) else x for x in given]


def agree(name, given):
    """The kernel returns what its twin does, and leaves each argument as its twin does."""
    twins = copies(given)
    found, wanted = getattr(gpu, name)(*given), getattr(plain, name)(*twins)
    for ours, theirs in zip([found, *given], [wanted, *twins], strict=True):
        if torch.is_tensor(ours):
            tolerance = TOLERANCE.get(ours.dtype, 0)
            assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@needs_triton
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (3, 7, 256), (2, 2, 1152), (1, 2, 4096)])
@pytest.mark.parametrize("branch", [False, True])
@pytest.mark.parametrize("modulated", [False, True])
def test_adaln_matches_its_twin(shape, branch, modulated):
    agree("adaln", adaln_inputs(shape, FP32, branch, modulated))


@needs_triton
def test_adaln_takes_one_modulation_for_all_groups():
    x, branch, scale, shift, dtype = adaln_inputs()
    agree("adaln", [x, branch, scale[:1].expand_as(scale), shift[:1].expand_as(shift), dtype])


@needs_triton
def test_adaln_bears_a_large_mean_and_a_flat_token():
    x = 1000 + randn(1, 3, 24)
    x[0, 0] = 5
    wanted = F.layer_norm(x.double(), (24,)).float()
    assert_close(gpu.adaln(x, None, None, None, FP32), wanted, rtol=0, atol=1e-3)


@needs_triton
@pytest.mark.parametrize(("rows", "hidden"), [(1, 1), (5, 7), (7, 640), (2, 4608)])
def test_swiglu_matches_its_twin(rows, hidden):
    agree("swiglu", [5 * randn(rows, 2 * hidden)])


@needs_triton
@pytest.mark.parametrize("group", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("position", "registers"), [(0, 0), (0, 1), (2, 0), (4, 2), (7, 0), (1_000_000, 1)]
)
def test_ring_attention_matches_its_twin(group, position, registers):
    given = ring_inputs(group=group, head=12, window=5, registers=registers, position=position)
    agree("ring_attention", given)


@needs_triton
@pytest.mark.parametrize(
    "shape",
    [
        {"kv_heads": 8, "group": 4, "head": 128, "window": 20, "position": 33, "sequences": 1},
        {"kv_heads": 3, "group": 1, "head": 72, "window": 3, "registers": 0},
        {"kv_heads": 2, "group": 2, "head": 64, "window": 4, "sequences": 5},
        {"kv_heads": 1, "group": 9, "window": 1, "sequences": 1},
        {"position": 2**31 + 2},
    ],
    ids=["paper", "decoder", "shipped", "one slot", "past int32"],
)
def test_ring_attention_at_other_shapes(shape):
    agree("ring_attention", ring_inputs(**shape))


@needs_triton
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_sixteen_bits(dtype):
    agree("adaln", adaln_inputs(dtype=dtype))
    agree("swiglu", [randn(5, 14, dtype=dtype)])
    agree("ring_attention", ring_inputs(dtype=dtype))


@needs_triton
def test_scores_too_large_for_a_naive_softmax():
    given = ring_inputs()
    given[3] *= 200
    wanted = plain.ring_attention(*copies(given))
    assert_close(gpu.ring_attention(*given), wanted, rtol=0, atol=1e-3)


@needs_triton
def test_one_slot_of_one_layer_is_written_and_a_rerun_repeats_itself():
    packed, ring, *rest = ring_inputs(window=3, position=4)
    rings = torch.stack([ring] * 3)
    first = gpu.ring_attention(packed, rings[1], *rest)
    changed = torch.zeros_like(rings, dtype=torch.bool)
    changed[1, ..., 1, :] = True
    assert torch.equal(rings != ring, changed)
    assert torch.equal(gpu.ring_attention(packed, rings[1], *rest), first)


@pytest.mark.parametrize("kernels", [plain, pytest.param(gpu, marks=needs_triton)])
@pytest.mark.parametrize(("heads", "kv_heads", "registers"), [(2, 2, 0), (6, 2, 2)])
@torch.no_grad()
def test_ring_attention_is_the_attention_layer_over_a_window(kernels, heads, kv_heads, registers):
    sequences, window, head = 3, 3, 8
    layer = Attention(heads * head, heads, kv_heads, registers).to(DEVICE)
    layer.q_gain.normal_(1, 0.3)
    layer.registers.normal_()
    x, extra = randn(sequences, 7, heads * head), layer.registers * layer.used
    angles = time_angles(0, 7, 10, head).to(DEVICE)
    wanted = layer(x, (angles.cos(), angles.sin()), window_mask(7, window, DEVICE))
    ring = torch.zeros(2, sequences, kv_heads, window, head, device=DEVICE)
    for position in [0, 1, 1, 2, 3, 4, 4, 5, 6]:  # a latent may be run more than once
        packed, now = layer.project(x[:, position]), torch.tensor(position, device=DEVICE)
        y = kernels.ring_attention(packed, ring, extra, layer.q_gain, *turn(position, head), now)
        assert_close(layer.out(y), wanted[:, position])


@needs_triton
@pytest.mark.parametrize(
    ("name", "index", "spoil", "word"),
    [
        ("adaln", 0, lambda x: x.half(), "x must be"),
        ("adaln", 1, lambda x: x.mT.contiguous().mT, "branch must be"),
        ("adaln", 2, lambda x: x[:1], "scale and shift"),
        ("adaln", 3, lambda x: None, "scale and shift"),
        ("swiglu", 0, lambda x: x[:, 1:].contiguous(), "h must be"),
        ("ring_attention", 0, lambda x: x[1:], "packed must be"),
        ("ring_attention", 0, lambda x: x[:, 1:].contiguous(), "does not fit"),
        ("ring_attention", 1, lambda x: x.half(), "ring must be"),
        ("ring_attention", 2, lambda x: x[:, :1], "registers must be"),
        ("ring_attention", 4, lambda x: x[1:], "cos must be"),
        ("ring_attention", 6, lambda x: x.float(), "position must be"),
    ],
)
def test_a_wrong_layout_is_refused(name, index, spoil, word):
    given = inputs(name)
    given[index] = spoil(given[index])
    with pytest.raises(ValueError, match=word):
        getattr(gpu, name)(*given)


@needs_triton
def test_a_compiled_kernel_refuses_cpu_tensors(monkeypatch):
    monkeypatch.setattr(gpu, "swiglu_kernel", gpu.triton.JITFunction(gpu.swiglu_kernel.fn))
    with pytest.raises(MiraError, match="TRITON_INTERPRET"):
        gpu.swiglu(torch.ones(1, 2))


@needs_triton
@pytest.mark.parametrize("name", NAMES)
def test_the_operators_declare_what_they_do(name):
    kernel, given = getattr(gpu, name), inputs(name)
    assert set(torch.library.opcheck(kernel, given).values()) == {"SUCCESS"}
    parameters = inspect.signature(getattr(plain, name)).parameters
    found = kernel(**dict(zip(parameters, copies(given, "meta"), strict=True)))
    wanted = getattr(plain, name)(*given)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)


def step(kernels, x, rings, packed, *rest):
    """All three in a row, on a view of a larger cache, as a stream has it."""
    y = kernels.ring_attention(packed, rings[1], *rest)
    return kernels.swiglu(kernels.adaln(x, y[None], None, None, FP32)[0])


def follow(run, given):
    """`run` works on `given` in place. It must keep up with the twins as the position moves on."""
    twins = copies(given)
    for _ in range(4):
        assert_close(run(), step(plain, *twins), rtol=1e-4, atol=1e-4)
        assert_close(given, twins, rtol=1e-4, atol=1e-4)
        given[-1] += 1
        twins[-1] += 1


def step_inputs():
    packed, ring, *rest = ring_inputs(position=0)
    return [randn(1, 3, 32), torch.stack([ring, ring]), packed, *rest]


@needs_triton
def test_one_traced_graph_serves_every_position():
    # On a CPU the default backend needs a C++ compiler. This one traces in the same way.
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled, given = torch.compile(step, fullgraph=True, backend=backend), step_inputs()
    with torch._dynamo.config.patch(error_on_recompile=True):
        follow(lambda: compiled(gpu, *given), given)


@needs_triton
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_one_cuda_graph_serves_every_position():
    given, graph = step_inputs(), torch.cuda.CUDAGraph()
    step(gpu, *copies(given))  # compiles the kernels
    with torch.cuda.graph(graph):
        out = step(gpu, *given)

    def replay():
        graph.replay()
        return out

    follow(replay, given)


@pytest.fixture(scope="module")
def builds():
    return hopper.build()


@needs_triton
@pytest.mark.parametrize("stack", ["world", "decoder"])
@pytest.mark.parametrize("name", NAMES)
def test_the_papers_shapes_compile_well_for_an_h100(builds, stack, name):
    build = builds[f"{stack} {name}"]
    assert re.search(r"\.target sm_90", build.ptx)
    assert build.spilled == 0
    assert 0 < build.registers <= 168  # so that 12 warps fit a multiprocessor
    assert build.programs >= 4 * 132  # it has 132 of them
    for move in ("ld", "st"):  # 16 bytes at a time
        assert f"{move}.global.v4.b32" in build.ptx
    assert ("cp.async" in build.ptx) == (name == "ring_attention")  # slots are fetched ahead


@needs_triton
def test_offsets_cannot_overflow_32_bits(builds):
    for build in builds.values():
        (program,) = re.findall(r"(%\w+) = tt\.get_program_id", build.ttir)
        (use,) = re.findall(rf"= (.*{program}\b.*)", build.ttir)
        assert use.startswith(f"arith.extsi {program} : i32 to i64")


def test_no_other_module_needs_triton_to_be_imported():
    needs = re.compile(r"^(import|from) (triton|miralib\.kernels.*\bgpu)\b", re.MULTILINE)
    found = [p.name for p in PACKAGE.rglob("*.py") if needs.search(p.read_text(encoding="utf-8"))]
    assert found == ["gpu.py"]


@pytest.mark.parametrize("time_last", [False, True])
def test_the_roofline_counts_the_products_that_a_stack_makes(time_last):
    cfg = StackConfig(
        width=32, layers=4, heads=4, kv_heads=2, window=3, time_every=2, time_last=time_last
    )
    stack, made = Stack(cfg, 2, (2, 3), 10, conditioned=False), []

    def count(layer, given, out):
        moved = given[0].nbytes + layer.weight.nbytes + out.nbytes
        made.append(roofline.Cost(2 * out.numel() * layer.in_features, moved))

    for layer in stack.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(count)
    stack(torch.randn(5, 1, 2, 6, 32))
    assert roofline.one_pass(cfg, 5, 12, 4)["matrix products"] == sum(made, roofline.Cost(0, 0))


def test_the_roofline_counts_the_bytes_that_the_decode_kernel_touches():
    cfg = StackConfig(width=32, layers=1, heads=4, kv_heads=2, window=3)
    given = ring_inputs(registers=0)
    touched = given[0].nbytes + given[1].nbytes + plain.ring_attention(*given).nbytes
    assert roofline.decode_attention(cfg, 3, 4).moved == touched


def test_the_shapes_that_are_compiled_are_the_paper_recipes():
    paper = load_recipe("paper")
    rows, columns = paper.codec.decoder_grid
    for name, cfg, tokens in [
        ("world", paper.world.stack, roofline.world_tokens(paper.world, paper.codec)),
        ("decoder", paper.codec.decoder, paper.world.players * rows * columns),
    ]:
        sizes = cfg.width, round(cfg.mlp * cfg.width), cfg.heads, cfg.kv_heads, cfg.window
        assert hopper.PAPER[name] == (tokens, *sizes, cfg.registers, name == "world")
