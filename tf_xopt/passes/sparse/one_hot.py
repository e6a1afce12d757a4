"""sum(one_hot(ids)) is a scatter, and one_hot(ids)·w is a gather. An id out of range adds nothing."""

from __future__ import annotations

import math

from tf_xopt.graph.extents import has_extents, number
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import INT64
from tf_xopt.passes.context import Context
from tf_xopt.rules import Kind, rule_for
from tf_xopt.rules.combiners import reduced_axes
from tf_xopt.rules.rule import index_type

_LEAST_DEPTH = 64  # below this, comparing with every class is as fast
_MOST_EXACT = 2**24  # float32 counts no further


def without_one_hots(graph: Graph, context: Context) -> Graph:
    found = {}
    for hot in filter(_is_wide_one_hot, graph.nodes):
        for reader in graph.consumers[hot.output]:
            if _is_row_sum(reader) or (
                _is_lookup(reader, hot.output)
                and (context.options.fast_math or reader.output.dtype.is_integer)
            ):
                found[reader] = hot
            elif _is_lookup(reader, hot.output):
                reason = "a gather would not spread infinity or NaN from other rows, so that needs fast_math"
                context.left_alone(
                    f"{reader.output.describe()} stays a product with a one-hot: {reason}", reader
                )
    if not found:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in found:
            return None
        hot = found[node]
        rewriter.stand_for(node, [hot])
        ids, _, on, _ = (rewriter.values[x] for x in hot.inputs)
        ids = rewriter.cast(ids, INT64)
        safe = rewriter.clip(ids, 0, number(hot.output.shape[-1]) - 1)
        is_valid = rewriter.map("Equal", ids, safe)
        is_sum = node.op == "Sum"
        context.rewrote(f"computed {node.output.describe()} by a {'scatter' if is_sum else 'gather'}", node)
        if is_sum:
            return _scattered(rewriter, node, safe, is_valid, on)
        rows, weights = rewriter.gather(inputs[1], safe, 0), rewriter.select(is_valid, on, 0)
        return rewriter.map(
            "Mul", rows, rewriter.reshape(weights, (*ids.shape, *[1] * (rows.rank - ids.rank)))
        )

    return rewriter.run(visit)


def _is_wide_one_hot(node: Node) -> bool:
    if (
        node.op != "OneHot"
        or not rule_for(node)
        or node.output.dtype == "bool"
        or has_extents(node.output.shape)
    ):
        return False
    off, result = node.inputs[3].contents, node.output
    # The back ends differ on classes that the ids' type cannot hold.
    is_wide = result.shape[-1] >= _LEAST_DEPTH and node.inputs[0].dtype.can_index(result.shape[-1])
    return off == 0 and node.attrs["axis"] in (-1, result.rank - 1) and is_wide


def _is_row_sum(node: Node) -> bool:
    return node.op == "Sum" and bool(rule_for(node)) and node.inputs[0].rank - 1 not in reduced_axes(node)


def _is_lookup(node: Node, hot: Value) -> bool:
    rule = rule_for(node)
    if not rule or rule.kind is not Kind.CONTRACTION or node.inputs[:1] != (hot,) or any(rule.conjugated):
        return False
    left, right = rule.operands[0], rule.operands[-1]
    is_plain = len(node.inputs) == 2 and None not in (*left, *right) and right[:1] == left[-1:]
    indices = (*left, *right[1:])
    return is_plain and len(set(indices)) == len(indices) and rule.results[0] == (*left[:-1], *right[1:])


def _scattered(builder: Builder, node: Node, ids: Value, is_valid: Value, on: Value) -> Value:
    """Counts each class exactly and then multiplies, as a scatter adds its terms one after another."""
    result, depth = node.output, node.inputs[0].shape[-1]
    kept = [1 if axis in reduced_axes(node) else n for axis, n in enumerate(ids.shape)]
    starts = builder.reshape(builder.times(builder.iota(math.prod(kept), INT64), depth), kept)
    most, dtype = ids.size // starts.size, result.dtype.accumulator
    ones = builder.cast(is_valid, dtype if most <= _MOST_EXACT else index_type(most))
    places = builder.map("AddV2", ids, starts)
    total = builder.cast(builder.op("UnsortedSegmentSum", ones, places, builder.ints(result.size)), dtype)
    if on.contents != 1:
        scaled = builder.map("Mul", total, builder.cast(on, dtype))
        total = builder.select(builder.map("NotEqual", total, 0), scaled, 0)  # `on` may be infinite
    return builder.reshape(builder.cast(total, result.dtype), result.shape)
