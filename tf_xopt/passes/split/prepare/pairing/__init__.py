"""Finds the batch of a gather or scatter, where it was traced as ranges among the indices.

`tf.gather_nd` with batch dimensions joins a mesh of ranges to the indices, as do programs that pick one entry
from each row. The gradients of a batched `tf.gather` and of a top-k add each row's offset to them. Either way
the stock op needs its whole table, where the paired op needs only the rows of its own tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tf_xopt.graph.extents import Size, number, size_of
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import Shape, TensorType
from tf_xopt.passes.split.prepare.pairing.offsets import Offsets, offsets_in
from tf_xopt.passes.split.prepare.pairing.ramps import Digit, mesh_of
from tf_xopt.rules import Kind, kind_of
from tf_xopt.rules.paired_indexing import PAIRED_GATHER, PAIRED_SCATTER, PAIRED_UPDATE, Pairing


class _Roles(NamedTuple):
    """The paired op for a stock one, and the positions of its operands."""

    op: str
    indices: int
    table: int | None = None
    entries: int | None = None


_UPDATES = [f"TensorScatter{how}" for how in ("Update", "Add", "Sub", "Min", "Max")]
_WITH_COMPONENTS = {
    "GatherNd": _Roles(PAIRED_GATHER, 1, table=0),
    "ScatterNd": _Roles(PAIRED_SCATTER, 0, entries=1),
    **dict.fromkeys(_UPDATES, _Roles(PAIRED_UPDATE, 1, table=0, entries=2)),
}
_ROLES = {
    **_WITH_COMPONENTS,
    "GatherV2": _Roles(PAIRED_GATHER, 1, table=0),
    "UnsortedSegmentSum": _Roles(PAIRED_SCATTER, 1, entries=0),
}
_MOST_COMPONENTS = 5  # the executor's scatter kernels are sure to take this many

Components = list[tuple[Value, int]]  # each is a position among a value's own


class _Paired(NamedTuple):
    """How to run a node as a paired op."""

    pairing: Pairing
    listed: Shape  # the axes of the indices, without that of the components
    table: Shape
    unpaired: Components | Offsets


def with_paired_axes(graph: Graph, most_bytes: float) -> Graph:
    """For the tables above `most_bytes`; the same object if there are none."""
    found = {
        node: paired for node in graph.nodes if node.op in _ROLES and (paired := _paired(node, most_bytes))
    }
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
    roles = _ROLES[node.op]
    indices, table = (
        node.inputs[roles.indices],
        node.output if roles.table is None else node.inputs[roles.table],
    )
    if not all(x.is_static and x.dtype.is_plain and x.nbytes for x in (*node.inputs, node.output)):
        return None
    if table.nbytes <= most_bytes or (roles.op == PAIRED_SCATTER and table.dtype == "bool"):
        return None
    if node.op == "GatherV2" and (node.attrs["batch_dims"] or node.inputs[2].ints() != [0]):
        return None
    has_components = node.op in _WITH_COMPONENTS
    if has_components and (indices.rank < 2 or not isinstance(indices.shape[-1], int)):
        return None
    count = number(indices.shape[-1]) if has_components else 1
    # XLA takes a scalar in place of all the entries.
    if roles.entries is not None and node.inputs[roles.entries].size != indices.size // count * size_of(
        table.shape[count:]
    ):
        return None
    if count > 1:
        return _by_mesh(indices, table.shape)
    if offsets := offsets_in(node, indices, table.shape[0]):
        rows = (*(digit.length for digit in offsets.digits), offsets.row_length, *table.shape[1:])
        return _with_axes(offsets.shape, [*offsets.digits, None], rows, offsets)
    return None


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
    if all(digits) or not any(digits):
        return None
    components = [_component(indices, place) for place, digit in enumerate(digits) if digit is None]
    return _with_axes(indices.shape[:-1], digits, table, components)


def _with_axes(
    listed: Shape, digits: Sequence[Digit | None], table: Shape, unpaired: Components | Offsets
) -> _Paired | None:
    """Splits the axes of the indices, and the table's first, for which the `digits` are, until they agree."""
    strides = {size_of(listed[axis:]) for axis in range(len(listed) + 1)}
    strides.update(
        bound for digit in digits if digit for bound in (digit.stride, digit.stride * digit.length)
    )
    bounds = sorted(strides, reverse=True)
    if any(outer % inner for outer, inner in pairwise(bounds)):
        return None
    lengths = tuple(outer // inner for outer, inner in pairwise(bounds))
    pairing, leading = list[int | None](), list[Size]()
    for digit, length in zip(digits, table):
        span = range(bounds.index(digit.stride * digit.length), bounds.index(digit.stride)) if digit else ()
        if not set(pairing).isdisjoint(span):
            return None
        pairing += span or [None]
        leading += [lengths[axis] for axis in span] or [length]
    if len(pairing) > _MOST_COMPONENTS:
        return None
    return _Paired(tuple(pairing), lengths, (*leading, *table[len(digits) :]), unpaired)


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
    roles, (pairing, listed, table, unpaired) = _ROLES[node.op], paired
    entries = (*listed, *table[len(pairing) :])
    operands = [
        rewriter.reshape(inputs[position], shape)
        for position, shape in ((roles.entries, entries), (roles.table, table))
        if position is not None
    ]
    if isinstance(unpaired, Offsets):
        within = rewriter.fold("AddV2", [rewriter.values[term] for term in unpaired.terms])
        indices = rewriter.reshape(rewriter.broadcast(within, unpaired.shape), (*listed, 1))
        if unpaired.drops_negatives:
            flat = rewriter.reshape(operands[0], (*listed, size_of(entries[len(listed) :])))
            kept = rewriter.select(rewriter.map("GreaterEqual", indices, 0), flat, 0)
            indices, operands[0] = rewriter.map("Maximum", indices, 0), rewriter.reshape(kept, entries)
    else:
        indices = _side_by_side(rewriter, unpaired, listed)
    type = TensorType(node.output.dtype, entries if roles.op == PAIRED_GATHER else table)
    stock = {"stock_op": node.op} if roles.op == PAIRED_UPDATE else {}
    return rewriter.add(roles.op, [indices, *operands], [type], pairing=pairing, **stock).output


def _side_by_side(rewriter: Rewriter, components: Components, listed: Shape) -> Value:
    shaped = {
        x: rewriter.reshape(rewriter.values[x], (*listed, x.size // size_of(listed))) for x, _ in components
    }
    first, last = components[0][0], len(listed)
    if components == [(first, place) for place in range(number(shaped[first].shape[last]))]:
        return shaped[first]
    return rewriter.concat([rewriter.slice_axis(shaped[x], last, place, 1) for x, place in components], last)
