"""Reorder a recording so that matrix products with the same weight become one.

With so few tokens, fetching a weight takes much of a product's time. Passes that do not wait for
each other can share that: they go side by side, and their rows lie end to end in memory.
"""

import math
from collections import defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import pairwise

from miralib.stream.calls import PRODUCTS, Call, Memory, View, map_nested

Places = dict[Memory, tuple[Memory, int]]  # the larger block that each lies in, and at which byte


def batched(calls: list[Call], result: View) -> tuple[list[Call], View]:
    """The same work, and where its `result` now is."""
    sorter, places, ordered = TopologicalSorter(_dependencies(calls)), Places(), []
    sorter.prepare()
    others: list[int] = []  # heaps of the calls that are ready
    products: list[int] = []
    while sorter.is_active():
        for n in sorter.get_ready():
            heappush(products if calls[n].operator in PRODUCTS else others, n)
        if others:  # they go first, so that as many products as possible are ready together
            group = [heappop(others)]
        else:
            first = _without_rows(calls[products[0]])
            group = [n for n in sorted(products) if _without_rows(calls[n]) == first]
            products = sorted({*products} - {*group})
        joined = _joined([calls[n] for n in group], places) if len(group) > 1 else None
        ordered += [joined] if joined else [calls[n] for n in group]
        sorter.done(*group)

    def moved(view: View) -> View:
        block, start = places.get(view.memory, (view.memory, 0))
        return replace(view, memory=block, offset=view.offset + start // view.dtype.itemsize)

    def relocated(call: Call) -> Call:
        arguments, results = map_nested(moved, (call.arguments, call.results), View)
        return call._replace(arguments=arguments, results=results)

    return [relocated(call) for call in ordered], moved(result)


def _dependencies(calls: list[Call]) -> dict[int, set[int]]:
    """For each call, the earlier ones that use the same bytes, where either writes to them."""
    uses: dict[Memory, list[tuple[int, range, bool]]] = defaultdict(list)
    needs: dict[int, set[int]] = {n: set() for n in range(len(calls))}
    for n, call in enumerate(calls):
        for view in call.views():
            span, writes = view.span(), view.memory in call.writes
            for m, other, wrote in uses[view.memory]:
                overlap = span.start < other.stop and other.start < span.stop
                if m != n and overlap and (writes or wrote):
                    needs[n].add(m)
            uses[view.memory].append((n, span, writes))
    return needs


def _without_rows(product: Call) -> object:
    (*bias, _, weight), options = product.arguments
    return product.operator, bias, weight, options


def _joined(products: list[Call], places: Places) -> Call | None:
    """One product for the rows of all, unless those cannot be put end to end."""
    (*bias, _, weight), options = products[0].arguments
    if any(len(view.shape) > 1 for view in bias):  # it has a row for each of the product's
        return None
    rows = _end_to_end([call.arguments[0][-2] for call in products], places)
    results = [view for call in products for view in call.results if view]
    if not rows or not (out := _end_to_end(results, places)):
        return None
    return products[0]._replace(arguments=((*bias, rows, weight), options), results=(out,))


def _end_to_end(matrices: list[View], places: Places) -> View | None:
    """All their rows as one matrix, if they lie so or can still be given such `places`."""
    memories = [view.memory for view in matrices]
    if not all(map(_fills_scratch, matrices)) or len({*memories}) < len(memories):
        return None
    if not places.keys() & memories:
        block = Memory(0, memories[0].device)
        for memory in memories:
            places[memory] = block, block.size
            block.size += memory.size
    for first, second in pairwise(memories):
        block, start = places.get(first, (first, 0))
        if places.get(second) != (block, start + first.size):
            return None
    return replace(matrices[0], shape=(sum(x.shape[0] for x in matrices), matrices[0].shape[1]))


def _fills_scratch(view: View) -> bool:
    whole = math.prod(view.shape) * view.dtype.itemsize == view.memory.size
    return whole and view.stride == (view.shape[1], 1) and view.memory.storage is None
