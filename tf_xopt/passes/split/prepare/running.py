"""Rewrites that let a loop cut the axis that a softmax, a log-sum-exp or a variance runs along."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tf_xopt.graph.extents import Size, number
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import TensorType
from tf_xopt.passes.same_bits.meetings import is_meeting
from tf_xopt.passes.split.prepare.self_reference import keeps_values, path_from_reduction
from tf_xopt.rules import rule_for, traits
from tf_xopt.rules.combiners import reduced_axes
from tf_xopt.rules.rule import index_type
from tf_xopt.rules.slicing import split_operands
from tf_xopt.rules.softmax import is_at, spelled_out
from tf_xopt.rules.statistics import EXP_SUM, SPREAD, finite_or_zero


def _is_one_long_row(node: Node, most_bytes: float) -> bool:
    """Whether a composite op is too large, and has no axis to cut unless it is spelled out."""
    rule = rule_for(node) if node.op in traits.COMPOSITE else None
    if rule is None or max(value.nbytes for value in node.inputs) <= most_bytes:
        return False
    return all(label is None or n == 1 for label, n in zip(rule.results[0], node.output.shape))


def with_cuttable_statistics(
    graph: Graph, blockers: Collection[Node], reducing: Collection[Node], most_bytes: float, is_compiled: bool
) -> Graph:
    """Spells out the composite ops that are in a loop's way, and those with one row above `most_bytes`.

    `reducing` holds the sinks that loops reduce tile by tile. Where one is the first pass of a statistic,
    such as the mean of a variance, the second pass is fused with it.
    """
    composites = {
        *filter(rule_for, blockers),
        *(node for node in graph.nodes if _is_one_long_row(node, most_bytes)),
    }
    subjects = {node.inputs[0] for node in reducing if node.op in ("Max", "Mean")}
    if not composites and not subjects:
        return graph
    rewriter = Rewriter(graph, is_compiled)
    changed = bool(composites)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        nonlocal changed
        if node in composites:
            return (
                _slices(rewriter, node)
                if node.op.startswith("Split")
                else _softmax_family(rewriter, node, inputs)
            )
        if not rule_for(node) or not node.output.dtype.is_float:
            return None
        result = None
        if node.op in ("Sum", "Mean"):
            result = _one_pass_sum(rewriter, node, subjects)
        elif node.op == "Sub" and node.inputs[0] in subjects and not is_meeting(node):
            path = path_from_reduction(node.inputs[0], node.inputs[1], ["Max"])
            if path and path[0].inputs[0] is node.inputs[0] and len(axes := reduced_axes(path[0])) == 1:
                top = rewriter.reshape(rewriter.values[path[0].output], _kept(node.inputs[0], axes))
                result = rewriter.map("Sub", _capped(rewriter, inputs[0], top, axes[0]), inputs[1])
        changed |= result is not None
        return result

    result = rewriter.run(visit)
    return result if changed else graph


def _kept(x: Value, axes: Collection[int]) -> tuple[Size, ...]:
    return tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))


def _statistic(builder: Builder, op: str, x: Value, axes: Sequence[int]) -> Sequence[Value]:
    x = builder.cast(x, x.dtype.accumulator)
    types = [TensorType(x.dtype, _kept(x, axes))] * (2 if op == EXP_SUM else 1)
    return builder.add(op, [x, builder.ints(axes)], types, keep_dims=True).outputs


def _exp_sum(builder: Builder, x: Value, shift: Value, axes: Sequence[int]) -> Value:
    """sum(exp(x - shift)), without waiting for the shift."""
    top, total = _statistic(builder, EXP_SUM, x, axes)
    offset = builder.map("Sub", finite_or_zero(builder, top), builder.cast(shift, top.dtype))
    return builder.map("Mul", total, builder.map("Exp", offset))


def _capped(builder: Builder, x: Value, top: Value, axis: int) -> Value:
    """x, with its maximum exactly as an earlier loop found it, however the recomputed tile rounds."""
    if _rounds_alike(x):  # the select keeps the last op from being fused with the subtraction
        return builder.select(builder.map("Greater", x, top), top, x)
    best = builder.op("ArgMax", x, builder.ints(axis), output_type=index_type(x.shape[axis]))
    capped = builder.select(is_at(builder, x, best, axis), top, builder.map("Minimum", x, top))
    return builder.select(builder.map("Equal", x, x), capped, x)


def _rounds_alike(x: Value) -> bool:
    """Whether it is stored, or one correctly rounded op away from values that are."""

    def is_stored(value: Value) -> bool:
        while value.op in (*traits.ALIAS, "BroadcastTo") or (
            value.op == "Cast" and value.node.inputs[0].dtype.is_half
        ):
            value = value.node.inputs[0]
        return value.op in traits.GIVEN

    is_basic = x.op in ("Add", "AddV2", "Sub", "Mul") and not x.dtype.is_half
    return is_stored(x) or (is_basic and all(map(is_stored, x.node.inputs)))


def _one_pass_sum(rewriter: Rewriter, node: Node, subjects: Collection[Value]) -> Value | None:
    outer = node.inputs[0].node
    is_square = outer.op == "Square" or (outer.op == "Mul" and outer.inputs[0] is outer.inputs[1])
    difference = outer.inputs[0].node if is_square or outer.op == "Exp" else outer
    if difference.op != ("SquaredDifference" if difference is outer else "Sub"):
        return None
    (x, centre), axes = difference.inputs, reduced_axes(node)
    if x not in subjects or (1,) * (x.rank - centre.rank) + centre.shape != _kept(x, axes):
        return None
    path = path_from_reduction(x, centre, ["Max" if outer.op == "Exp" else "Mean"])
    if not path or path[0].inputs[0] is not x or reduced_axes(path[0]) != axes:
        return None
    rewriter.stand_for(node, [outer, difference])
    if outer.op == "Exp":
        total = _exp_sum(rewriter, rewriter.values[x], rewriter.values[centre], axes)
    elif all(keeps_values(step) and step.op in ("Reshape", "Identity", "StopGradient") for step in path[1:]):
        [total] = _statistic(rewriter, SPREAD, rewriter.values[x], axes)
    else:
        return None
    if node.op == "Mean":
        total = rewriter.map("RealDiv", total, x.size // total.size)
    return rewriter.reshape(rewriter.cast(total, node.output.dtype), node.output.shape)


def _softmax_family(builder: Builder, node: Node, inputs: list[Value]) -> list[Value]:
    x, last = builder.cast(inputs[0], inputs[0].dtype.accumulator), inputs[0].rank - 1
    top = builder.reduce("Max", x, [last], keep_dims=True)
    total = _exp_sum(builder, x, top, [last])
    shifted = builder.map("Sub", _capped(builder, x, top, last), top)
    return spelled_out(builder, node, inputs, shifted, total)


def _slices(rewriter: Rewriter, node: Node) -> list[Value]:
    operands = split_operands(node)
    assert operands is not None
    x, axis, start = rewriter.values[operands[0]], operands[1], 0
    parts = []
    for result in node.outputs:
        parts.append(rewriter.slice_axis(x, axis, start, result.shape[axis]))
        start += number(result.shape[axis])
    return parts
