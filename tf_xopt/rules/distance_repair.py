"""Computes the distances that a matrix product could not give accurately, as sums of differences.

The repair is one call with a rule of its own, so the splitter cuts it like an elementwise op. Each
tile then decides for itself whether it needs the slow sum, and no tensor of differences is stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.extents import number
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import replace_marked
from tf_xopt.graph.types import TensorType
from tf_xopt.rules.rule import Kind, Rule, Tile, axes, broadcast_labels, describes

# Marks a call as a repair, and holds the position of the points' feature axis.
_FEATURE_AXIS = "_xopt_repairs_distances"
# XLA fuses the terms of one trip into one pass over the tile. The executor would store each of them.
_FEATURES_PER_COMPILED_TRIP = 8


def repaired(builder: Builder, estimate: Value, x: Value, y: Value, weight: Value, axis: int) -> Value:
    """`estimate`, with each NaN replaced by the sum over `axis` of weight · (x − y)².

    The last three operands have one rank, and broadcast to the estimate's shape plus the feature axis.
    The sum is computed in the weight's type.
    """

    def with_sums(inner: Builder, estimate: Value, *points: Value) -> list[Value]:
        total = inner.cast(_summed_differences(inner, points, axis, estimate), estimate.dtype)
        return [inner.select(_is_nan(inner, estimate), total, estimate)]

    def if_needed(inner: Builder, *parameters: Value) -> list[Value]:
        # An op without a rule keeps the splitter from moving the operands' recipes into the call.
        operands = inner.add("IdentityN", parameters, [value.type for value in parameters]).outputs
        is_needed = inner.reduce("Any", _is_nan(inner, operands[0]), range(estimate.rank))
        branch = inner.add(
            "StatelessIf",
            [is_needed, *operands],
            [estimate.type],
            then_branch=inner.function("sum_differences", operands, with_sums),
            else_branch=inner.function("keep_estimate", operands, lambda _, kept, *points: [kept]),
            Tout=(estimate.dtype,),
            output_shapes=(ShapeAttr.of(estimate.shape),),
        )
        return [branch.output]

    operands = [estimate, x, y, weight]
    attrs: dict[str, Any] = {
        "f": builder.function("repair_distances", operands, if_needed),
        "Tout": (estimate.dtype,),
        _FEATURE_AXIS: axis,
    }
    return builder.add("PartitionedCall", operands, [estimate.type], **attrs).output


def with_repairs_inlined(graph: Graph) -> Graph:
    """For the final graph. TensorFlow cannot differentiate a branch that is inside an imported call."""
    return replace_marked(graph, _FEATURE_AXIS, lambda new, call, inputs: new.inline(call.attrs["f"], inputs))


@describes("PartitionedCall", "")
def _repair(node: Node) -> Rule | None:
    if _FEATURE_AXIS not in node.attrs or len(node.inputs) != 4:
        return None
    axis, result = node.attrs[_FEATURE_AXIS], node.output
    operands = [axes(result)]
    for value in node.inputs[1:]:
        labels = broadcast_labels(value.shape[:axis] + value.shape[axis + 1 :], result.shape)
        operands.append((*labels[:axis], None, *labels[axis:]))

    def rebuild(tile: Tile) -> Value:
        estimate, x, y, weight = tile.operands
        return repaired(tile.builder, estimate, x, y, weight, axis)

    # The test for NaN is all the work that most tiles need.
    return Rule(Kind.OTHER, operands, [axes(result)], result.size, rebuild=rebuild)


def _is_nan(builder: Builder, x: Value) -> Value:
    return builder.map("NotEqual", x, x)


def _summed_differences(builder: Builder, points: Sequence[Value], axis: int, like: Value) -> Value:
    """A loop over the features, whose state starts as TensorFlow's gradient expects: counter, then bound."""
    features, dtype = number(points[0].shape[axis]), points[-1].dtype
    width = _FEATURES_PER_COMPILED_TRIP if builder.is_compiled else 1
    trips, left = divmod(features, width)

    def terms(inner: Builder, operands: Sequence[Value], start: Value, count: int) -> Value:
        def lanes(value: Value) -> Sequence[Value]:
            lane = TensorType(dtype, value.shape[:axis] + value.shape[axis + 1 :])
            if value.shape[axis] == 1:
                return [inner.reshape(value, lane.shape or ())] * count
            run = inner.gather(value, inner.map("AddV2", inner.iota(count), start), axis)
            run = inner.move_axis(inner.cast(run, dtype), axis, 0)
            return inner.add("Unpack", [run], [lane] * count, num=count).outputs

        squares = (
            inner.map("Mul", inner.map("Square", inner.map("Sub", x, y)), weight)
            for x, y, weight in zip(*map(lanes, operands))
        )
        return inner.fold("AddV2", squares)

    def trip(inner: Builder, counter: Value, bound: Value, total: Value, *operands: Value) -> list[Value]:
        total = inner.map("AddV2", total, terms(inner, operands, inner.times(counter, width), width))
        return [inner.plus(counter, 1), bound, total, *operands]

    first = builder.zeros(TensorType(dtype, like.shape))
    if left:
        first = terms(builder, points, builder.ints(features - left), left)
    state = [builder.ints(0), builder.ints(trips), first, *points]
    loop = builder.add(
        "StatelessWhile",
        state,
        [value.type for value in state],
        cond=builder.function("more_features", state, lambda b, counter, *_: [b.map("Less", counter, trips)]),
        body=builder.function("add_features", state, trip),
        output_shapes=tuple(ShapeAttr.of(value.shape) for value in state),
        parallel_iterations=1,
    )
    return loop.outputs[2]
