"""A stream's step as one ONNX graph, recorded from the modules that train and play."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from miralib.errors import MiraError, needs
from miralib.layers import Cache
from miralib.model import Model
from miralib.stream import Runtime
from miralib.stream.engine import Engine
from miralib.stream.sampling import StepInputs

with needs("onnx", "onnxscript"):
    import onnx
    import onnxscript  # noqa: F401  PyTorch would ask for it only half way through an export.
    from onnx import helper, numpy_helper

INPUTS, OUTPUTS = ("past", "steps", "keys", "absent", "noise"), ("frames", "next_past")
SMALL = 256  # values, with which a tensor is not worth storing at 16 bits


def _past(engine: Engine) -> list[Tensor]:
    """All that a step reads of the steps before it, but for their number."""
    return [engine.world_cache.rings, engine.decoder_cache.rings, *engine.latest]


def _packed(engine: Engine) -> Tensor:
    return torch.cat([part.flatten().float() for part in _past(engine)])


class Step(nn.Module):
    """`Engine.draw` and `Engine.decode` as a pure function, whose past is one vector."""

    def __init__(self, model: Model, seed: int = 0) -> None:
        super().__init__()
        self.codec, self.world = copy.deepcopy(model.codec).cpu(), copy.deepcopy(model.world).cpu()
        plain = replace(
            model, codec=self.codec, world=self.world, runtime=Runtime(kernels="reference")
        )
        primed = plain.streams(model.opening.z[None], model.opening.keys[None], [seed])
        self.engine = primed.engine
        self.opening_frames = primed.frames[0]  # uint8 [P, 2, H, W, 3]
        self.requires_grad_(False).eval()

    def first_inputs(self) -> tuple[Tensor, ...]:
        """Those of `forward` just after the opening, with no keys and no noise."""
        latent, _, keys, absent, *_ = self.engine.latest
        return (
            _packed(self.engine),
            torch.tensor(0),
            torch.zeros(keys.shape[2:], dtype=torch.bool),
            torch.zeros(absent.shape[2:], dtype=torch.bool),
            torch.zeros(3, *latent.shape[2:]),
        )

    def forward(
        self, past: Tensor, steps: Tensor, keys: Tensor, absent: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The next frames, uint8 [P, 2, H, W, 3], and the `past` for the step after them.

        `steps` have been made since the opening. `keys` is bool [P, 2, K], `absent` bool [P], and
        `noise` [3, P, rows, columns, channels] is in the order in which a stream draws it.
        """
        engine, like = copy.copy(self.engine), _past(self.engine)
        parts = past.split([x.numel() for x in like])
        world, decoder, *latest = (
            part.view(x.shape).to(x.dtype, copy=True) for part, x in zip(parts, like, strict=True)
        )
        engine.world_cache = Cache(world, engine.world_cache.position + steps)
        folded = steps * self.codec.cfg.time_fold
        engine.decoder_cache = Cache(decoder, engine.decoder_cache.position + folded)
        engine.latest = tuple(latest)

        previous, start, context = noise[None].split(1, 1)
        nothing = noise.new_zeros(1, 1, 1, 1, 1, 1)
        inputs = StepInputs(keys[None, None], absent[None, None], previous, context, nothing)
        frames = engine.decode(engine.draw(start, inputs))
        return frames, _packed(engine)


def record(step: Step) -> bytes:
    """The ONNX file of a `step`."""
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                step, step.first_inputs(), input_names=INPUTS, output_names=OUTPUTS, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise MiraError(f"PyTorch cannot record this model's step for ONNX: {cause}") from error
    assert program is not None
    recorded = program.model_proto
    _forget_sources(recorded.graph)
    _store_at_16_bits(recorded.graph)
    return recorded.SerializeToString()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, such as the operators that it does not need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


def _forget_sources(graph: onnx.GraphProto) -> None:
    """Each node comes with a traceback, which would publish the paths of this machine."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")


def _store_at_16_bits(graph: onnx.GraphProto) -> None:
    """Halve the weights that lose nothing by it, as a saved model's. Loading widens them."""
    for weight in graph.initializer:
        values, name = numpy_helper.to_array(weight), weight.name
        if values.dtype != np.float32 or values.size < SMALL:
            continue
        half = torch.tensor(values).half().numpy()
        if np.array_equal(half, values):
            weight.CopyFrom(numpy_helper.from_array(half, f"{name}.half"))
            widen = helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, widen)
