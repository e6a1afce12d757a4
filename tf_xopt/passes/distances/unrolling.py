"""Unrolls a short feature axis: sum_k f(x[i,k], y[j,k]) = f(x[i,0], y[j,0]) + f(x[i,1], y[j,1]) + ...

Each term is then a plain matrix, which vectorises. The axis is taken apart in everything that is
computed from the differences, so their gradient is unrolled with them.
"""

from __future__ import annotations

from tf_xopt.graph.extents import Extent, number
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import Shape, TensorType
from tf_xopt.passes.context import Context
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.combiners import reduced_axes
from tf_xopt.rules.elementwise import ONCE

LONGEST_UNROLLED = 16


def is_elementwise(node: Node) -> bool:
    rule = rule_for(node)
    return bool(rule and rule.kind is Kind.ELEMENTWISE and node.op != ONCE)


def feature_axis(node: Node) -> int | None:
    """The one axis that a reduction reduces."""
    if node.op not in traits.REDUCES_WITH or not rule_for(node):
        return None
    axes = [axis for axis in reduced_axes(node) if node.inputs[0].shape[axis] > 1]
    return axes[0] if len(axes) == 1 and not isinstance(node.inputs[0].shape[axes[0]], Extent) else None


def unroll(graph: Graph, context: Context) -> Graph:
    unrolled = _values_to_unroll(graph)
    if not unrolled:
        return graph
    rewriter = Rewriter(graph)
    lanes: dict[Value, list[Value]] = {}

    def lanes_of(value: Value, result: Value) -> list[Value]:
        """The slices of an operand along the result's feature axis."""
        x, axis = rewriter.values[value], unrolled[result] - result.rank + value.rank
        if unrolled.get(value) == axis:
            return lanes[value]
        count = number(result.shape[unrolled[result]])
        if axis < 0:
            return [x] * count
        parts = [rewriter.slice_axis(x, axis, k, 1) for k in range(number(x.shape[axis]))]
        return [rewriter.reshape(part, _without(x.shape, axis)) for part in parts] * (count // len(parts))

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node.outputs and node.output in unrolled:
            result = node.output
            types = [TensorType(result.dtype, _without(result.shape, unrolled[result]))]
            operands = zip(*(lanes_of(value, result) for value in node.inputs))
            lanes[result] = [rewriter.add(node.op, lane, types, **node.attrs).output for lane in operands]
        elif _is_unrollable_reduction(node) and node.inputs[0] in lanes:
            x = node.inputs[0]
            if unrolled[x] in reduced_axes(node):
                context.rewrote(f"unrolled the {len(lanes[x])} features of {x.describe()}", node)
            return _reduce(rewriter, node, lanes[x], unrolled[x])
        return None

    return rewriter.run(visit)


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _is_unrollable_reduction(node: Node) -> bool:
    rule = rule_for(node)
    return node.op in traits.REDUCES_WITH and bool(rule and rule.combiner)


def _values_to_unroll(graph: Graph) -> dict[Value, int]:
    """Tensors over all pairs, each with its feature axis."""
    pairwise: set[Value] = set()
    for node in graph.nodes:
        if is_elementwise(node):
            full = [value for value in node.inputs if value.size == node.output.size]
            if (
                all(v in pairwise and v.shape == node.output.shape for v in full)
                and len(node.inputs) + len(full) > 1
            ):
                pairwise.add(node.output)

    def sources(value: Value) -> list[Value]:
        return [x for x in value.node.inputs if x.shape == value.shape]

    unrolled: dict[Value, int] = {}
    for node in graph.nodes:
        axis = feature_axis(node)
        if axis is None or node.inputs[0] not in pairwise or not _is_unrollable_reduction(node):
            continue
        x = node.inputs[0]
        if x.shape[axis] > LONGEST_UNROLLED or x in unrolled:
            continue
        cone = post_order([x], lambda value: [] if value in unrolled else sources(value))
        origins = [value for value in cone if not sources(value)]
        if all(unrolled.get(v, axis) == axis for v in cone) and all(_pairs_points(v, axis) for v in origins):
            unrolled.update(dict.fromkeys(cone, axis))
    for node in graph.nodes:
        if is_elementwise(node) and node.output in pairwise:
            axes = {unrolled.get(value) for value in sources(node.output)}
            if len(axes) == 1 and (axis := axes.pop()) is not None:
                unrolled[node.output] = axis
    return unrolled


def _pairs_points(value: Value, axis: int) -> bool:
    """Whether each operand is still smaller than the result once the feature axis is left out."""
    pairs = value.size // value.shape[axis]
    shapes = [(1,) * (value.rank - x.rank) + x.shape for x in value.node.inputs]
    return all(TensorType(value.dtype, _without(shape, axis)).size < pairs for shape in shapes)


def _reduce(rewriter: Rewriter, node: Node, lanes: list[Value], feature: int) -> Value:
    axes, result, op = reduced_axes(node), node.output, node.op
    others = [axis - (axis > feature) for axis in axes if axis != feature]
    if feature not in axes:
        parts = [rewriter.reduce(op, lane, others) for lane in lanes]
        return rewriter.reshape(rewriter.stack(parts, feature - sum(a < feature for a in axes)), result.shape)
    if traits.REDUCES_WITH[op] == "AddV2":
        lanes = [rewriter.cast(lane, result.dtype.accumulator) for lane in lanes]
    if op == "EuclideanNorm":
        lanes = [rewriter.map("Square", lane) for lane in lanes]
    total = rewriter.reduce(
        "Sum" if traits.REDUCES_WITH[op] == "AddV2" else op,
        rewriter.fold(traits.REDUCES_WITH[op], lanes),
        others,
    )
    if op == "Mean":
        total = rewriter.map("RealDiv", total, node.inputs[0].size // result.size)
    if op == "EuclideanNorm":
        total = rewriter.map("Sqrt", total)
    return rewriter.reshape(rewriter.cast(total, result.dtype), result.shape)
