"""Eight float32s as one value, for Numba. LLVM maps it to the processor's vector registers.

Numba vectorises long loops by itself, but a head has too few channels for that.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from miralib.kernels.cpu.scalars import f32, inner, intrinsic, narrowed, widened

LANES = 8
FLOATS, INTEGERS = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), ir.IntType(32)))
FAST = ("contract", "reassoc", "nsz")


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


VECTOR = Vector()
extending.register_model(Vector)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, FLOATS)
)


def _address(context: Any, builder: Any, kinds: Any, args: Any) -> Any:
    """Of `array[index]`, given those two first."""
    kind, index = kinds[:2]
    parts = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
    at = [context.cast(builder, value, each, types.intp) for value, each in parts]
    array = context.make_array(kind)(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, kind, array, at)


def _load(context: Any, builder: Any, address: Any, stored: Any) -> Any:
    lanes = ir.VectorType(context.get_value_type(stored), LANES)
    value = builder.load(builder.bitcast(address, lanes.as_pointer()), align=1)
    return widened(builder, value, stored)


def _store(builder: Any, value: Any, address: Any, stored: Any) -> None:
    value = narrowed(builder, value, stored)
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == VECTOR:
        return value
    number = context.cast(builder, value, kind, types.float32)
    one = builder.insert_element(FLOATS(ir.Undefined), number, INTEGERS.element(0))
    return builder.shuffle_vector(one, one, INTEGERS([0] * LANES))


@intrinsic
def read(context: Any, array: Any, index: Any) -> Any:
    """The eight elements from `array[index]` on, along the last axis."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(
            context, builder, _address(context, builder, signature.args, args), array.dtype
        )

    return VECTOR(array, index), code


@intrinsic
def write(context: Any, array: Any, index: Any, value: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _store(builder, args[2], _address(context, builder, signature.args, args), array.dtype)
        return context.get_dummy_value()

    return types.void(array, index, VECTOR), code


@intrinsic
def copy(context: Any, source: Any, start: Any, target: Any, at: Any, count: Any) -> Any:
    """`count` elements, a multiple of eight, from `source[start]` on to `target[at]` on."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, to = (_address(context, builder, signature.args[n:], args[n:]) for n in (0, 2))
        number = args[4].type
        with cgutils.for_range_slice(builder, number(0), args[4], number(LANES)) as (d, _):
            value = _load(context, builder, builder.gep(first, [d]), source.dtype)
            _store(builder, value, builder.gep(to, [d]), target.dtype)
        return context.get_dummy_value()

    return types.void(source, start, target, at, types.intp), code


@intrinsic
def filled(context: Any, number: Any) -> Any:
    return VECTOR(number), lambda context, builder, _, args: _as_vector(
        context, builder, args[0], number
    )


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b, flags=FAST)


def _lane_by_lane(combine: Any) -> Any:
    """An operation on a vector and either another or a number."""

    def typed(context: Any, a: Any, b: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return combine(builder, args[0], _as_vector(context, builder, args[1], b))

        return VECTOR(a, b), code

    return intrinsic(typed)


def _across_lanes(combine: Any) -> Any:
    def typed(context: Any, vector: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            x = args[0]
            for step in (4, 2, 1):
                partners = INTEGERS([lane ^ step for lane in range(LANES)])
                x = combine(builder, x, builder.shuffle_vector(x, x, partners))
            return builder.extract_element(x, INTEGERS.element(0))

        return types.float32(vector), code

    return intrinsic(typed)


def _overload(operators: tuple[Any, ...], combine: Any) -> None:
    function = _lane_by_lane(combine)
    for each in operators:
        extending.overload(each)(
            lambda a, b: (lambda a, b: function(a, b)) if a == VECTOR else None
        )


maximum, total, largest = _lane_by_lane(_larger), _across_lanes(_add), _across_lanes(_larger)
_overload((operator.add, operator.iadd), _add)
_overload((operator.sub,), lambda builder, a, b: builder.fsub(a, b, flags=FAST))
_overload((operator.mul,), lambda builder, a, b: builder.fmul(a, b, flags=FAST))


@intrinsic
def _split_power(context: Any, x: Any) -> Any:
    """For x from -127 to 0: 2 to the nearest whole number, which is 0 at -127, and what is left."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        biased = builder.fptosi(builder.fadd(args[0], FLOATS([127.5] * LANES)), INTEGERS)
        whole = builder.sitofp(builder.sub(biased, INTEGERS([127] * LANES)), FLOATS)
        power = builder.bitcast(builder.shl(biased, INTEGERS([23] * LANES)), FLOATS)
        parts = power, builder.fsub(args[0], whole)
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(VECTOR, 2)(x), code


@inner
def exp(x: Any) -> Any:
    """For x of 0 or less, to within 2e-7 of itself. It is exactly 0 below -88."""
    power, rest = _split_power(maximum(x * f32(1.4426950408889634), -127))
    t = rest * f32(0.6931471805599453)
    series = ((t * f32(1 / 720) + f32(1 / 120)) * t + f32(1 / 24)) * t + f32(1 / 6)
    return power * (((series * t + f32(1 / 2)) * t + 1) * t + 1)
