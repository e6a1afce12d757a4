"""Top-k in two levels: the best k elements lie in the k groups with the best maxima.

XLA's top-k looks at one element at a time on a CPU, and on a GPU often sorts the whole row, where a maximum
runs on vectors. Groups are runs of neighbours, ranked in the op's own total order, so ties, signed zeros and
NaN come out as they did.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tf_xopt.backends.backend import Lowering, Place, Site
from tf_xopt.graph.extents import has_extents, number, numbers
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import FLOAT32, INT32, DType
from tf_xopt.rules import rule_for

_LEAST_GROUP = 16
_LARGEST_GROUP = 32  # XLA makes a longer reduction in two steps, and stores the first
_LEAST_ELEMENTS = 2**16
_MOST_GROUPS = 2**24  # their numbers are sorted as float32, the one type with a fast kernel


def two_levels(is_slow: Callable[[Node], bool]) -> Lowering:
    """For the top-k ops that are slow as written."""
    return Lowering(functools.partial(_with_two_levels, is_slow), Place.FINISHED, takes_memory=True)


def _with_two_levels(is_slow: Callable[[Node], bool], graph: Graph, site: Site) -> Graph:
    groups = {node: group for node in graph.nodes if (group := _group_size(node)) and is_slow(node)}
    if not groups:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in groups:
            return None
        site.rewrote(f"selected from {inputs[0].describe()} by the maxima of groups of {groups[node]}", node)
        x, k = inputs[0], number(node.output.shape[-1])
        values, positions = _select(
            rewriter, rewriter.reshape(x, (x.size // x.shape[-1], x.shape[-1])), k, groups[node]
        )
        return [
            rewriter.reshape(rewriter.cast(new, old.dtype), old.shape)
            for new, old in zip((values, positions), node.outputs)
        ]

    return rewriter.run(visit)


def _group_size(node: Node) -> int | None:
    if (
        node.op != "TopKV2"
        or not rule_for(node)
        or has_extents([node.inputs[0].shape[-1], node.output.shape[-1]])
    ):
        return None
    x = node.inputs[0]
    length, k = numbers([x.shape[-1], node.output.shape[-1]])
    ideal = math.isqrt(length // k)
    if not x.dtype.is_float or ideal < _LEAST_GROUP or not _LEAST_ELEMENTS <= x.size < 2**31:
        return None
    sizes = range(_LEAST_GROUP, _LARGEST_GROUP + 1)
    group = min(sizes, key=lambda size: (length % size > 0, abs(size - ideal)))
    return group if length // group <= _MOST_GROUPS else None


def _select(builder: Builder, x: Value, k: int, group: int) -> tuple[Value, Value]:
    rows, length = x.shape[0], number(x.shape[1])
    count = length // group
    grouped = builder.reshape(builder.slice_axis(x, 1, 0, count * group), (rows, count, group))
    ranks = _ordered(builder, builder.bitcast(grouped, DType(f"int{8 * x.dtype.size}")))
    maxima = builder.bitcast(_ordered(builder, builder.reduce("Max", ranks, [2])), x.dtype)
    _, best = builder.top_k(maxima, k)
    # Back into their own order, so that the first of equal elements wins.
    in_order = builder.map("Neg", builder.top_k(builder.map("Neg", builder.cast(best, FLOAT32)), k)[0])
    chosen = builder.cast(in_order, INT32)
    candidates = builder.reshape(builder.gather(grouped, chosen, 1, batch_dims=1), (rows, k * group))
    if left := length - count * group:
        candidates = builder.concat([candidates, builder.slice_axis(x, 1, count * group, left)], 1)
        chosen = builder.concat([chosen, builder.broadcast(builder.ints(count), (rows, 1))], 1)
    values, places = builder.top_k(candidates, k)
    starts = builder.times(
        builder.gather(chosen, builder.map("FloorDiv", places, group), 1, batch_dims=1), group
    )
    return values, builder.map("AddV2", starts, builder.map("FloorMod", places, group))


def _ordered(builder: Builder, bits: Value) -> Value:
    """Makes a float's bits sort as the float does, and undoes that."""
    width = 8 * bits.dtype.size
    flips = builder.map("BitwiseAnd", builder.map("RightShift", bits, width - 1), 2 ** (width - 1) - 1)
    return builder.map("BitwiseXor", bits, flips)
