"""The ways in which a stream can compute. What needs a GPU is skipped without one."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import miralib
from miralib.device import choose
from miralib.errors import MiraError
from miralib.kernels import plain
from miralib.layers.stack import window_mask
from miralib.stream import Runtime, runtime
from miralib.stream.engine import Engine
from miralib.stream.sampling import StepInputs

pytestmark = pytest.mark.usefixtures("seeded")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no interpreter")


def play(model, steps=5, **settings):
    stream = replace(model, runtime=Runtime(**settings)).start()
    keys = torch.rand(steps, model.players, 9, generator=torch.Generator().manual_seed(0)) < 0.5
    return np.stack([stream.step(row, [t % model.players]) for t, row in enumerate(keys)]).astype(
        int
    )


@pytest.mark.parametrize("kernels", ["torch", "numba"])
def test_bf16_rounds_the_frames_and_no_more(kernels):
    model = tiny.model()
    gap = np.abs(play(model, kernels=kernels, precision="bf16") - play(model))
    assert 0 < gap.mean() < 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, [a.shape for a in args if torch.is_tensor(a)]))
        return func(*args, **(kwargs or {}))


def test_a_step_has_static_shapes_and_never_reads_a_value():
    """Meta tensors have no values, so anything that would wait for the device raises."""
    model = tiny.model()
    model.codec.to("meta"), model.world.to("meta")
    z, keys = model.opening.z[None].to("meta"), model.opening.keys[None].to("meta")
    given = StepInputs(keys, keys[..., 0, 0], z, z, z[..., :1, :1, :1, :1])
    now = StepInputs(*(part[:, :1] for part in given))
    settings = Runtime(kernels="torch")
    steps = []
    with torch.inference_mode():
        engine = Engine(model.codec, model.world, model.sampling, 1, settings)
        engine.prime(z, given)
        for _ in range(2 * model.world.cfg.stack.window):
            with Operations() as operations:
                frames = engine.decode(engine.draw(z[:, :1], now))
            steps.append(operations.seen)
    assert frames.shape == (4, 2, *tiny.SIZE, 3) and len(steps[0]) > 100
    assert all(step == steps[0] for step in steps)


@interpreted
@pytest.mark.filterwarnings("error:.*slower than a replay")
@pytest.mark.parametrize("precision, most", [("fp32", 0.01), ("bf16", 1)])
def test_a_triton_step_is_recorded_and_replayed(precision, most):
    pytest.importorskip("triton")
    model = tiny.model(options=tiny.EXTRAS | {"players": 1}, steps=1)
    found = play(model, 2, kernels="triton", precision=precision)
    assert np.abs(found - play(model, 2, kernels="reference")).mean() < most


@interpreted
def test_a_compiled_triton_step_is_two_whole_graphs_that_are_never_compiled_again(monkeypatch):
    pytest.importorskip("triton")
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def counted(step, **settings):
        assert settings["fullgraph"]
        return compile(step, backend=backend, **settings)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", counted)
    model = tiny.model(options=tiny.EXTRAS | {"players": 1})
    found = play(model, 4, kernels="triton", compile=True)
    assert np.abs(found - play(model, 4, kernels="reference")).max() <= 1
    assert len(graphs) == 2  # one draws, and one decodes


@needs_gpu
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("precision, most", [("fp32", 0.05), ("bf16", 1)])
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_cuda_graphs_equal_the_reference_on_a_cpu(kernels, precision, most, compile):
    model = tiny.model()
    wanted = play(model, 8, kernels="reference")
    model.codec.cuda(), model.world.cuda()
    found = play(model, 8, kernels=kernels, precision=precision, compile=compile)
    assert np.abs(found - wanted).mean() < most


@needs_gpu
@pytest.mark.parametrize("heads, head", [(2, 8), (3, 32), (4, 32), (6, 64)])
@pytest.mark.parametrize("tokens, masked", [(2, True), (15, False), (116, False), (300, True)])
def test_attention_in_bf16_on_a_gpu_equals_that_on_a_cpu(seeded, heads, head, tokens, masked):
    """The gates make a projected row no multiple of 16 bytes, which fused kernels assume."""
    packed, angles = torch.randn(5, tokens, (heads + 2) * head + heads), torch.randn(tokens, 1)
    turn = (f(angles).expand(-1, head // 2) for f in (torch.cos, torch.sin))
    rest = torch.zeros(2, 1, 0, head), torch.ones(head), *turn
    found = []
    for device, dtype in (("cpu", torch.float32), ("cuda", torch.bfloat16)):
        x, mask = packed.to(device, dtype).requires_grad_(), window_mask(tokens, 2, device)
        y = plain.attention(x, *(each.to(device) for each in rest), mask if masked else None)
        found.append(
            [each.float().cpu() for each in (y, *torch.autograd.grad(y.square().sum(), x))]
        )
        packed = packed.detach()
    for wanted, got in zip(*found, strict=True):
        assert (got - wanted).norm() < 0.03 * wanted.norm()


def test_auto_takes_the_best_kernels_that_the_machine_has(monkeypatch, tmp_path):
    def chosen(device, **settings):
        return Runtime(**settings).on(torch.device(device)).kernels

    assert (chosen("cpu"), chosen("cpu", compile=True), chosen("mps")) == (
        "numba",
        "torch",
        "torch",
    )
    monkeypatch.setattr(runtime, "find_spec", lambda name: True)
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(runtime.sysconfig, "get_paths", lambda scheme: {"include": tmp_path})
    assert chosen("cuda") == "torch"
    (tmp_path / "Python.h").touch()
    assert chosen("cuda") == "triton"
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert chosen("cuda") == "torch"


@pytest.mark.parametrize(
    "settings",
    [{"kernels": "numba", "compile": True}, {"kernels": "reference", "precision": "bf16"}],
)
def test_a_runtime_that_cannot_be_is_refused(settings):
    with pytest.raises(MiraError, match=settings["kernels"]):
        play(tiny.model(), **settings)


def test_load_takes_a_precision(tmp_path):
    tiny.model().save(tmp_path)
    assert miralib.load(tmp_path, precision="bf16").runtime.precision == "bf16"
    assert miralib.load(tmp_path, precision="fp32").runtime.precision == "fp32"
    with pytest.raises(MiraError, match="int4"):
        miralib.load(tmp_path, precision="int4")


@pytest.mark.parametrize(
    "cards, chosen",
    [
        ([(8, 9)], "cuda"),
        ([(13, 0)], "cuda"),  # through PTX
        ([(6, 1), (9, 0)], "cuda:1"),
        ([(6, 1)], "cpu"),
        ([(7, 0)], "cpu"),
        ([(10, 0)], "cpu"),
    ],
)
def test_auto_takes_only_a_card_that_pytorch_has_kernels_for(monkeypatch, recwarn, cards, chosen):
    monkeypatch.delenv("MIRALIB_DEVICE", raising=False)
    for name, answer in {
        "is_available": lambda: True,
        "device_count": lambda: len(cards),
        "get_arch_list": lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"],
        "get_device_capability": lambda index: cards[index or 0],
        "get_device_name": lambda index: "old card",
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    assert str(choose("auto")) == chosen
    assert any("no kernels for the old card" in str(w.message) for w in recwarn) == (
        chosen == "cpu"
    )
    if chosen != "cuda":
        with pytest.raises(MiraError, match="no kernels"):
            choose("cuda")
    monkeypatch.setenv("MIRALIB_DEVICE", "cpu")
    assert str(choose("auto")) == "cpu"
