"""Attention in Numba, from QK-norm to the gate, with the arguments that `plain` describes.

The unit of work is one key head of one sequence, with its group of query heads. All that it needs
stays in the processor's cache. Every kernel does the units `first` to `last`.
"""

import math
from typing import Any

import numpy as np

from miralib.kernels.cpu.scalars import f32, inner, like, load, loops, sigmoid
from miralib.kernels.cpu.vectors import (
    LANES,
    copy,
    exp,
    filled,
    largest,
    maximum,
    read,
    total,
    write,
)

Array = np.ndarray
TILE_ROWS, TILE_COLUMNS = 4, 2 * LANES  # of a matrix product. Scratch is padded to whole tiles.
HIDDEN = f32(-1e30)  # added to the score of a key that a query may not see
ZERO, ONE = np.int64(0), np.int64(1)  # for a plain number, Numba would compile a function anew


@inner
def _scratch(rows: int, columns: int) -> Array:
    return np.zeros((rows + -rows % TILE_ROWS, columns + -columns % TILE_COLUMNS), f32)


@inner
def _multiply(a: Array, b: Array, out: Array, depth: int) -> None:
    """`out = a[:, :depth] @ b[:depth]`, a tile at a time."""
    for j in range(0, out.shape[1], TILE_COLUMNS):
        for i in range(np.uint64(0), np.uint64(out.shape[0]), np.uint64(TILE_ROWS)):
            i1, i2, i3 = i + np.uint64(1), i + np.uint64(2), i + np.uint64(3)
            l0 = l1 = l2 = l3 = r0 = r1 = r2 = r3 = filled(0)
            for k in range(np.uint64(depth)):
                left, right = read(b, (k, j)), read(b, (k, j + LANES))
                l0, r0 = left * a[i, k] + l0, right * a[i, k] + r0
                l1, r1 = left * a[i1, k] + l1, right * a[i1, k] + r1
                l2, r2 = left * a[i2, k] + l2, right * a[i2, k] + r2
                l3, r3 = left * a[i3, k] + l3, right * a[i3, k] + r3
            write(out, (i, j), l0), write(out, (i, j + LANES), r0)
            write(out, (i1, j), l1), write(out, (i1, j + LANES), r1)
            write(out, (i2, j), l2), write(out, (i2, j + LANES), r2)
            write(out, (i3, j), l3), write(out, (i3, j + LANES), r3)


@inner
def _transpose(x: Array, out: Array, rows: int) -> None:
    for m in range(rows):
        for d in range(x.shape[1]):
            out[d, m] = x[m, d]


@inner
def _inverse_rms(packed: Array, s: int, n: int, at: int, head: int) -> np.float32:
    power = filled(0)
    for d in range(0, head, LANES):
        x = read(packed, (s, n, at + d))
        power += x * x
    return f32(1) / math.sqrt(total(power) / f32(head) + f32(1e-6))


@inner
def _turn(
    packed: Array, s: int, n: int, at: int, gain: Array, rope: Any, out: Array, row: int
) -> None:
    """QK-norm and RoPE, from the head at `packed[s, n, at]` to `out[row]`."""
    half, size = len(gain) // 2, _inverse_rms(packed, s, n, at, len(gain))
    for d in range(0, half, LANES):
        a = read(packed, (s, n, at + d)) * read(gain, (d,)) * size
        b = read(packed, (s, n, at + half + d)) * read(gain, (half + d,)) * size
        cos, sin = read(rope[0], (n, d)), read(rope[1], (n, d))
        write(out, (row, d), a * cos - b * sin)
        write(out, (row, half + d), a * sin + b * cos)


@inner
def _turn_gradient(
    packed: Array,
    s: int,
    n: int,
    at: int,
    gain: Array,
    rope: Any,
    d_out: Array,
    row: int,
    d_packed: Array,
    d_gain: Array,
) -> None:
    """Sets the head's part of `d_packed`, adds to `d_gain` [head], and uses up `d_out[row]`."""
    head, half = len(gain), len(gain) // 2
    for d in range(0, half, LANES):
        a, b = read(d_out, (row, d)), read(d_out, (row, half + d))
        cos, sin = read(rope[0], (n, d)), read(rope[1], (n, d))
        write(d_out, (row, d), a * cos + b * sin)
        write(d_out, (row, half + d), b * cos - a * sin)
    size, along = _inverse_rms(packed, s, n, at, head), filled(0)
    for d in range(0, head, LANES):
        both = read(packed, (s, n, at + d)) * read(d_out, (row, d))
        write(d_gain, (d,), read(d_gain, (d,)) + both * size)
        along += both * read(gain, (d,))
    pull = total(along) * size * size / f32(head)
    for d in range(0, head, LANES):
        own = read(d_out, (row, d)) * read(gain, (d,))
        write(d_packed, (s, n, at + d), (own - read(packed, (s, n, at + d)) * pull) * size)


@inner
def _softmax(scores: Array, row: int, bias: Array, n: int, factor: np.float32) -> None:
    """Of `scores[row] + bias[n]`, in place, times `factor`."""
    columns, tops, sums = scores.shape[1], filled(HIDDEN), filled(0)
    for m in range(0, columns, LANES):
        tops = maximum(tops, read(scores, (row, m)) + read(bias, (n, m)))
    top = largest(tops)
    for m in range(0, columns, LANES):
        weight = exp(read(scores, (row, m)) + read(bias, (n, m)) - top)
        write(scores, (row, m), weight)
        sums += weight
    factor /= total(sums)
    for m in range(0, columns, LANES):
        write(scores, (row, m), read(scores, (row, m)) * factor)


@inner
def _layout(packed: Array, registers: Array) -> tuple[int, int, int, int]:
    """The query heads in a group, and where the keys, values and gates begin in `packed`."""
    _, kv_heads, _, head = registers.shape
    heads = (packed.shape[2] - 2 * kv_heads * head) // (head + 1)
    return heads // kv_heads, heads * head, (heads + kv_heads) * head, packed.shape[2] - heads


@inner
def _gains(gain: Array) -> tuple[Array, Array]:
    """Of queries, with the scores' scale in it, and of keys."""
    both = _scratch(ONE + ONE, len(gain))
    for d in range(len(gain)):
        both[0, d], both[1, d] = gain[d] / math.sqrt(len(gain)), 1
    return both[0], both[1]


@inner
def _workspace(packed: Array, registers: Array, gain: Array, mask: Array) -> Any:
    """Scratch for `_weights`. Rows of queries go by head, then token. The registers come last."""
    tokens, head = packed.shape[1], len(gain)
    rows, slots = _layout(packed, registers)[0] * tokens, tokens + registers.shape[2]
    bias = _scratch(max(len(mask), ONE), slots)  # with no mask, its rows are all alike
    for n in range(len(bias)):
        for m in range(bias.shape[1]):
            if m >= slots or (n < len(mask) and m < tokens and not mask[n, m]):
                bias[n, m] = HIDDEN
    q, k, v = _scratch(rows, head), _scratch(slots, head), _scratch(slots, head)
    return q, k, v, _scratch(head, slots), _scratch(rows, slots), bias, *_gains(gain)


@inner
def _weights(packed: Array, registers: Array, rope: Any, s: int, g: int, work: Any) -> None:
    """Fill `work` with one unit's queries, keys and values, and its gated attention weights."""
    q, k, v, columns, weights, bias, q_gain, k_gain = work
    group, keys_at, values_at, gates_at = _layout(packed, registers)
    tokens, head = packed.shape[1], len(q_gain)
    for n in range(tokens):
        for h in range(group):
            _turn(packed, s, n, (g * group + h) * head, q_gain, rope, q, h * tokens + n)
        _turn(packed, s, n, keys_at + g * head, k_gain, rope, k, n)
        copy(packed, (s, n, values_at + g * head), v, (n, 0), head)
    for r in range(registers.shape[2]):
        copy(registers, (0, g, r, 0), k, (tokens + r, 0), head)
        copy(registers, (1, g, r, 0), v, (tokens + r, 0), head)
    _transpose(k, columns, tokens + registers.shape[2])
    _multiply(q, columns, weights, head)
    for h in range(group):
        for n in range(tokens):
            gate = sigmoid(load(packed[s, n, gates_at + g * group + h]))
            _softmax(weights, h * tokens + n, bias, min(n, len(bias) - 1), gate)


@loops
def attention(
    first: int,
    last: int,
    packed: Array,
    registers: Array,
    gain: Array,
    cos: Array,
    sin: Array,
    mask: Array,
    out: Array,
) -> None:
    """An empty `mask` hides nothing."""
    work, group = _workspace(packed, registers, gain, mask), _layout(packed, registers)[0]
    y, _, v, _, weights = work[:5]  # the answers take the queries' place
    tokens, head = packed.shape[1], len(gain)
    for unit in range(first, last):
        s, g = divmod(unit, registers.shape[1])
        _weights(packed, registers, (cos, sin), s, g, work)
        _multiply(weights, v, y, tokens + registers.shape[2])
        for h in range(group):
            for n in range(tokens):
                copy(y, (h * tokens + n, 0), out, (s, n, (g * group + h) * head), head)


@loops
def attention_gradient(
    first: int,
    last: int,
    packed: Array,
    registers: Array,
    gain: Array,
    cos: Array,
    sin: Array,
    mask: Array,
    d_out: Array,
    d_packed: Array,
    d_registers: Array,
    d_gain: Array,
) -> None:
    """It works the weights out again. `d_registers` has a first axis of S; `d_gain`, of units."""
    work, rope = _workspace(packed, registers, gain, mask), (cos, sin)
    q, k, v, columns, weights, _, q_gain, k_gain = work
    group, keys_at, values_at, gates_at = _layout(packed, registers)
    tokens, head = packed.shape[1], len(gain)
    rows, slots = group * tokens, tokens + registers.shape[2]
    d_y, d_q, d_scores = _scratch(rows, head), _scratch(rows, head), _scratch(rows, slots)
    d_k, d_v, unused = _scratch(slots, head), _scratch(slots, head), _scratch(ONE, head)[0]
    for unit in range(first, last):
        s, g = divmod(unit, registers.shape[1])
        _weights(packed, registers, rope, s, g, work)
        for h in range(group):
            for n in range(tokens):
                copy(d_out, (s, n, (g * group + h) * head), d_y, (h * tokens + n, 0), head)
        _transpose(v, columns, slots)
        _multiply(d_y, columns, d_scores, head)
        for h in range(group):
            for n in range(tokens):
                row, at, both = h * tokens + n, gates_at + g * group + h, filled(0)
                for m in range(0, weights.shape[1], LANES):
                    both += read(weights, (row, m)) * read(d_scores, (row, m))
                along, gate = total(both), sigmoid(load(packed[s, n, at]))
                d_packed[s, n, at] = like(d_packed, along * (f32(1) - gate))
                for m in range(0, weights.shape[1], LANES):
                    change = read(d_scores, (row, m)) - along / gate
                    write(d_scores, (row, m), change * read(weights, (row, m)))
        _multiply(weights.T, d_y, d_v, rows)
        _multiply(d_scores.T, q, d_k, rows)
        _multiply(d_scores, k, d_q, slots)

        own = d_gain[unit]
        for n in range(tokens):
            for h in range(group):
                at, row = (g * group + h) * head, h * tokens + n
                _turn_gradient(packed, s, n, at, q_gain, rope, d_q, row, d_packed, own)
            _turn_gradient(packed, s, n, keys_at + g * head, k_gain, rope, d_k, n, d_packed, unused)
            copy(d_v, (n, 0), d_packed, (s, n, values_at + g * head), head)
        for r in range(registers.shape[2]):
            copy(d_k, (tokens + r, 0), d_registers, (s, 0, g, r, 0), head)
            copy(d_v, (tokens + r, 0), d_registers, (s, 1, g, r, 0), head)


@loops
def ring_attention(
    first: int,
    last: int,
    packed: Array,
    registers: Array,
    gain: Array,
    cos: Array,
    sin: Array,
    position: Array,
    ring: Array,
    out: Array,
) -> None:
    """`packed` is [S, 1, ...], `cos` and `sin` [1, head / 2], and `position` [1]."""
    _, _, kv_heads, window, head = ring.shape
    group, keys_at, values_at, gates_at = _layout(packed, registers)
    newest, seen = position[0] % window, min(position[0] + 1, window)
    slots, rope = seen + registers.shape[2], (cos, sin)
    x, weights, bias = _scratch(ONE, head), _scratch(ONE, slots), _scratch(ONE, slots)
    q_gain, k_gain = _gains(gain)
    for m in range(slots, bias.shape[1]):
        bias[0, m] = HIDDEN
    for unit in range(first, last):
        s, g = divmod(unit, kv_heads)
        _turn(packed, s, ZERO, keys_at + g * head, k_gain, rope, x, ZERO)
        copy(x, (0, 0), ring, (0, s, g, newest, 0), head)
        copy(packed, (s, 0, values_at + g * head), ring, (1, s, g, newest, 0), head)
        for h in range(g * group, (g + 1) * group):
            _turn(packed, s, ZERO, h * head, q_gain, rope, x, ZERO)
            for m in range(slots):  # the registers follow the ring's filled slots
                score = filled(0)
                for d in range(0, head, LANES):
                    k = (
                        read(ring, (0, s, g, m, d))
                        if m < seen
                        else read(registers, (0, g, m - seen, d))
                    )
                    score += read(x, (0, d)) * k
                weights[0, m] = total(score)
            _softmax(weights, ZERO, bias, ZERO, sigmoid(load(packed[s, 0, gates_at + h])))
            for d in range(0, head, LANES):
                y = filled(0)
                for m in range(seen):
                    y += read(ring, (1, s, g, m, d)) * weights[0, m]
                for m in range(seen, slots):
                    y += read(registers, (1, g, m - seen, d)) * weights[0, m]
                write(out, (s, h * head + d), y)
