"""A sort followed by a slice of either end is a top-k."""

from __future__ import annotations

from itertools import pairwise

from tf_xopt.graph.extents import number
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import with_dim
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import TensorType
from tf_xopt.passes.context import Context
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.slicing import slice_ranges, take_ranges

_LONGEST_PATH = 8
Step = tuple[Value, int]  # a value between the sort and the slice, with the position of the sorted axis


def shorten_sorts(graph: Graph, context: Context) -> Graph:
    """sort(x)[:k] = top_k(x, k), through the transposes and sign changes that tf.sort adds."""
    if not any(node.op == "TopKV2" for node in graph.nodes):
        return graph
    slices = {node: found for node in graph.nodes if (found := _path_from_sort(node))}
    for node, (path, ranges) in list(slices.items()):
        if not context.options.fast_math and (reason := _why_nan_would_move(path, ranges, context)):
            context.left_alone(
                f"sorted all of {path[0][0].describe()}: {reason}, so that needs fast_math", node
            )
            del slices[node]
    reached = {step[0].node for path, _ in slices.values() for step in path} | slices.keys()
    outputs = set(graph.outputs)
    # While anything needs the whole order, slicing it is cheaper than selecting again.
    whole = {
        path[0][0].node
        for path, _ in slices.values()
        for value in (*path[0][0].node.outputs, *(step[0] for step in path))
        if value in outputs or not reached.issuperset(graph.consumers[value])
    }
    slices = {node: found for node, found in slices.items() if found[0][0][0].node not in whole}
    if not slices:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in slices:
            return None
        path, ranges = slices[node]
        (first, _), (last, axis) = path[0], path[-1]
        length, wanted = last.shape[axis], ranges[axis]
        low, high = sorted((wanted[0], wanted[-1]))
        from_the_end = _is_from_the_end(path, ranges)
        k, skipped = (number(length) - low, low) if from_the_end else (high + 1, 0)
        rewriter.stand_for(node, [value.node for value, _ in path])
        part = _select(rewriter, first.node, k, from_the_end)[first.index]
        for (before, _), (value, position) in pairwise(path):
            operands = [part if x is before else rewriter.values[x] for x in value.node.inputs]
            type = TensorType(value.dtype, with_dim(value.shape, position, k))
            part = rewriter.add(value.op, operands, [type], **value.node.attrs).output
        ranges[axis] = range(wanted.start - skipped, wanted.stop - skipped, wanted.step)
        context.rewrote(f"selected {k} of {length} instead of sorting them all", node)
        return rewriter.reshape(take_ranges(rewriter, part, ranges), node.output.shape)

    return rewriter.run(visit)


def _is_from_the_end(path: list[Step], ranges: list[range]) -> bool:
    """Whether the slice lies nearer to the end of a complete sort than to its start."""
    sort, wanted = path[0][0], ranges[path[-1][1]]
    return sort.shape[-1] == sort.node.inputs[0].shape[-1] and wanted[0] + wanted[-1] >= sort.shape[-1]


def _why_nan_would_move(path: list[Step], ranges: list[range], context: Context) -> str | None:
    if not path[0][0].node.inputs[0].dtype.is_float:
        return None
    if (
        not context.backend.is_compiled
    ):  # its comparison is not an order, so each algorithm has its own result
        return "the ordinary kernel places NaN differently when it selects"
    if _is_from_the_end(path, ranges):  # XLA orders NaN by its sign, and folds -(x·c) into x·(-c)
        return "selecting from the far end negates the values, which can move NaN"
    return None


def _select(rewriter: Rewriter, sort: Node, k: int, from_the_end: bool) -> list[Value]:
    x, index_type = rewriter.values[sort.inputs[0]], sort.outputs[1].dtype
    if not from_the_end:
        return list(rewriter.top_k(x, k, index_type))

    # Flipping both the values and their positions reverses the whole order, ties included.
    def backwards(value: Value) -> Value:
        return rewriter.op("ReverseV2", value, rewriter.ints([x.rank - 1]))

    flip = "Neg" if x.dtype.is_float else "Invert"
    values, positions = rewriter.top_k(backwards(rewriter.map(flip, x)), k, index_type)
    return [
        backwards(rewriter.map(flip, values)),
        backwards(rewriter.map("Sub", number(x.shape[-1]) - 1, positions)),
    ]


def _path_from_sort(node: Node) -> tuple[list[Step], list[range]] | None:
    selection = slice_ranges(node) if node.op in traits.SLICES and rule_for(node) else None
    if selection is None:
        return None
    values = [node.inputs[0]]
    while values[-1].op != "TopKV2":
        producer = values[-1].node
        rule = rule_for(producer)
        if rule is None or rule.kind not in (Kind.ELEMENTWISE, Kind.TRANSPOSE) or len(values) > _LONGEST_PATH:
            return None
        data = (
            producer.inputs[:1] if rule.kind is Kind.TRANSPOSE else [x for x in producer.inputs if x.size > 1]
        )
        if len(data) != 1 or data[0].rank != values[-1].rank:
            return None
        values.append(data[0])
    sort = values[-1]
    if not rule_for(sort.node) or not sort.node.attrs["sorted"]:
        return None
    path = [(sort, sort.rank - 1)]
    for value in values[-2::-1]:
        path.append((value, rule_for(value.node).results[0].index(path[-1][1])))  # type: ignore[union-attr]
    ranges = selection[0]
    return (path, ranges) if 2 * len(ranges[path[-1][1]]) <= sort.shape[-1] else None
