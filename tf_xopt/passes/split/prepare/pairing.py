"""Finds the batch of a gather or scatter, where it was traced as ranges among the indices.

`tf.gather_nd` with batch dimensions joins a mesh of ranges to the indices, as do programs that pick one entry
from each row. The gradient of a batched `tf.gather` adds each row's offset to them. Either way the stock op
needs its whole table, where the paired op needs only the rows of its own tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tf_xopt.graph.batch_offsets import POSITIONS_BELOW
from tf_xopt.graph.extents import Size, number, size_of
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import Shape, TensorType
from tf_xopt.passes.split.prepare.ramps import ZEROS, Digit, Ramp, mesh_of, ramp_in
from tf_xopt.rules import Kind, kind_of
from tf_xopt.rules.paired_indexing import PAIRED_GATHER, PAIRED_SCATTER, Pairing


class _Paired(NamedTuple):
    """How to run a node as a paired op."""

    pairing: Pairing
    listed: Shape  # the axes of the indices, without that of the components
    table: Shape
    components: Sequence[tuple[Value, int]]  # each that is not paired, as a position among a value's own


def with_paired_axes(graph: Graph, most_bytes: float) -> Graph:
    """For the tables above `most_bytes`; the same object if there are none."""
    found = {node: paired for node in graph.nodes if (paired := _paired(node, most_bytes))}
    if not found:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node in found:
            return rewriter.reshape(_paired_op(rewriter, node, inputs, found[node]), node.output.shape)
        if kind_of(node) is Kind.RESHAPE and node.inputs[0].node in found:
            return rewriter.reshape(inputs[0], node.output.shape)
        return None

    return rewriter.run(visit)


def _paired(node: Node, most_bytes: float) -> _Paired | None:
    if node.op not in ("GatherNd", "ScatterNd", "UnsortedSegmentSum"):
        return None
    if not all(
        value.is_static and value.dtype.is_plain and value.nbytes for value in (*node.inputs, node.output)
    ):
        return None
    table = node.inputs[0] if node.op == "GatherNd" else node.output
    if table.nbytes <= most_bytes:
        return None
    if node.op == "UnsortedSegmentSum":
        return _by_offsets(node.inputs[1], table.shape)
    indices = node.inputs[node.op == "GatherNd"]
    return _by_mesh(indices, table.shape) if indices.rank > 1 and isinstance(indices.shape[-1], int) else None


def _by_mesh(indices: Value, table: Shape) -> _Paired | None:
    mesh, count = mesh_of(indices), number(indices.shape[-1])
    if mesh.choice != Digit(1, count):
        return None
    digits: list[Digit | None] = []
    for ramp, length in zip(mesh.components, table):
        digit = None
        if ramp and ramp.step == 1 and ramp.digit.length == length != 1 and not ramp.digit.stride % count:
            digit = Digit(ramp.digit.stride // count, length)
        # Of two components that count alike, as on a diagonal, only one is paired.
        digits.append(None if digit in digits else digit)
    split = _split_at(indices.shape[:-1], digits)
    if split is None or all(digits) or not any(digits):
        return None
    components = [_component(indices, place) for place, digit in enumerate(digits) if digit is None]
    return _Paired(*split, table, components)


def _by_offsets(ids: Value, segments: Shape) -> _Paired | None:
    """ids = indices + Σ ramps, where the ramps' steps are the strides of a table of rows."""
    while kind_of(ids.node) is Kind.RESHAPE:
        ids = ids.node.inputs[0]
    shape, ramps = ids.shape, list[Ramp]()
    while ids.op == "AddV2" and ids.shape == shape and (ramp := ramp_in(ids.node.inputs[1], shape)):
        ramps += [ramp] * (ramp.digit != ZEROS.digit)
        length, ids = ids.node.attrs.get(POSITIONS_BELOW), ids.node.inputs[0]
        if length:
            break
    else:
        return None
    stride: Size = length
    for ramp in reversed(ramps):
        if ramp.step != stride:
            return None
        stride *= ramp.digit.length
    digits = [ramp.digit for ramp in ramps]
    split = _split_at(shape, [*digits, None])
    if split is None or not ramps or stride != segments[0] or ids.shape != shape:
        return None
    return _Paired(*split, (*(digit.length for digit in digits), length, *segments[1:]), [(ids, 0)])


def _split_at(shape: Shape, digits: Sequence[Digit | None]) -> tuple[Pairing, Shape] | None:
    """The axis of each digit, in a shape whose axes are split until each digit is one."""
    strides = {size_of(shape[axis:]) for axis in range(len(shape) + 1)}
    strides.update(bound for d in digits if d for bound in (d.stride, d.stride * d.length))
    steps = list(pairwise(sorted(strides, reverse=True)))
    if any(outer % inner for outer, inner in steps):
        return None
    finest = [Digit(inner, outer // inner) for outer, inner in steps]
    if not all(digit is None or digit in finest for digit in digits):
        return None
    return tuple(digit and finest.index(digit) for digit in digits), tuple(d.length for d in finest)


def _component(indices: Value, place: int) -> tuple[Value, int]:
    """Where the component was before it was joined to the ranges, which nothing then needs."""
    node, last = indices.node, indices.rank - 1
    if node.op == "Pack" and node.attrs["axis"] in (-1, last):
        return node.inputs[place], 0
    if node.op == "ConcatV2" and node.inputs[-1].ints() in ([-1], [last]):
        for part in node.inputs[:-1]:
            if place < part.shape[last]:
                return part, place
            place -= number(part.shape[last])
    return indices, place


def _paired_op(rewriter: Rewriter, node: Node, inputs: list[Value], paired: _Paired) -> Value:
    indices = _listed(
        rewriter, [(rewriter.values[x], place) for x, place in paired.components], paired.listed
    )
    entries, dtype = (*paired.listed, *paired.table[len(paired.pairing) :]), node.output.dtype
    if node.op == "GatherNd":
        op, operand, result = PAIRED_GATHER, inputs[0], entries
    else:
        op, operand, result = (
            PAIRED_SCATTER,
            rewriter.reshape(inputs[node.op == "ScatterNd"], entries),
            paired.table,
        )
    return rewriter.add(op, [indices, operand], [TensorType(dtype, result)], pairing=paired.pairing).output


def _listed(builder: Builder, components: Sequence[tuple[Value, int]], listed: Shape) -> Value:
    """The components side by side, on a last axis."""
    first, last = components[0][0], len(listed)
    widths = {x: x.size // size_of(listed) for x, _ in components}
    if list(components) == [(first, place) for place in range(number(widths[first]))]:
        return builder.reshape(first, (*listed, widths[first]))
    parts = [
        builder.slice_axis(builder.reshape(x, (*listed, widths[x])), last, at, 1) for x, at in components
    ]
    return builder.concat(parts, last)
