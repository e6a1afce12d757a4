"""Puts the stored entries that a tensor is compared with back into its recomputed tiles, by position.

For m = max(x) from an earlier loop, x becomes where(at the maximum, m, min(x, m)). That is x but for its
last bits, and it ties with m however a tile is rounded. Diagonals, gathers and top-k go the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tf_xopt.graph.extents import has_extents, numbers, size_of
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import with_dim
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import BOOL, INT64
from tf_xopt.passes.same_bits.flow import Flow
from tf_xopt.passes.same_bits.marking import retagged, with_meetings, without_idle_tags
from tf_xopt.passes.same_bits.meetings import Meeting, tags_of
from tf_xopt.passes.split.prepare.comparisons import private_copies
from tf_xopt.rules import Kind, kind_of, traits
from tf_xopt.rules.combiners import reduced_axes
from tf_xopt.rules.continuity import is_zero
from tf_xopt.rules.elementwise import IDENTITIES
from tf_xopt.rules.linear_algebra import DIAGONAL_PARTS
from tf_xopt.rules.slicing import slice_ranges
from tf_xopt.rules.softmax import is_at

_MOST_ENTRIES = 16  # on one line of the tensor; each costs a select


@dataclass
class _Pick:
    """An op that picks entries out of a view of the subject."""

    node: Node
    view: Value
    readers: list[Node]  # on the way to the meeting
    keeps_ties: bool
    results: dict[Value, Value] = field(default_factory=dict)  # those that the anchor computes another way
    meetings: list[Node] = field(default_factory=list)  # those that the anchor adds


def anchored(graph: Graph, meeting: Meeting, most_bytes: float, keeps_ties: bool) -> Graph | None:
    """The graph with one way from the subject to the meeting anchored, or None if none can be.

    With `keeps_ties`, entries that tied with a picked one still do, even at other positions.
    """
    for pick in _picks(meeting, keeps_ties):
        is_small = pick.node.output.nbytes <= most_bytes and 2 * pick.node.output.size <= pick.view.size
        if is_small and (result := _with_anchor(graph, meeting, pick)):
            return result
    return None


def _picks(meeting: Meeting, keeps_ties: bool) -> list[_Pick]:
    views, found = {meeting.subject}, []
    steps = [*dict.fromkeys(value.node for value in meeting.bridge), *filter(None, [meeting.node])]
    for node in steps[:-1]:
        is_view = node.op in (*IDENTITIES, "Neg", "Transpose") or kind_of(node) is Kind.RESHAPE
        operands = node.inputs[0].node.inputs if node.op == "Sum" else node.inputs[:1]
        view = next((x for x in operands if x in views), None)
        if view and is_view:
            views.add(node.output)
        elif view and node.op in (_EXTREMES if keeps_ties else _ANCHORS):
            found.append(
                _Pick(node, view, [step for step in steps if node.output in step.inputs], keeps_ties)
            )
    return found


def _with_anchor(graph: Graph, meeting: Meeting, pick: _Pick) -> Graph | None:
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        patched = _ANCHORS[pick.node.op](rewriter, pick) if node is meeting.node else None
        if patched is None:
            return None
        given = {meeting.subject: _as_subject(rewriter, patched, pick.view, meeting.subject), **pick.results}
        steps = [*dict.fromkeys(value.node for value in meeting.bridge if value.node is not pick.node), node]
        copy = private_copies(rewriter, steps, given)[node.output].node
        pick.meetings.append(retagged(rewriter, copy, list(copy.inputs), ()))
        return pick.meetings[-1]

    result = rewriter.run(visit)
    if meeting.node is None or not pick.meetings:
        return None
    result = with_meetings(result, Flow(result), pick.meetings, meeting.tag)
    return without_idle_tags(result, tags_of(meeting.node))


def _as_subject(builder: Rewriter, x: Value, view: Value, subject: Value) -> Value:
    """Undoes the steps from the subject to its view, on a tensor of the view's shape."""
    while view is not subject:
        node, view = view.node, view.node.inputs[0]
        if node.op == "Transpose":
            order = [axis % x.rank for axis in node.inputs[1].ints() or ()]
            x = builder.transpose(x, [order.index(axis) for axis in range(x.rank)])
        x = builder.map("Neg", x) if node.op == "Neg" else builder.reshape(x, view.shape)
    return x


def _extreme(builder: Rewriter, pick: _Pick) -> Value | None:
    """Anchors each line along the last reduced axis, so that an extreme of extremes needs no more."""
    node, x, is_max = pick.node, builder.values[pick.view], pick.node.op == "Max"
    long = [axis for axis, n in enumerate(x.shape) if n != 1]
    axes = [axis for axis in reduced_axes(node) if axis in long]
    if pick.keeps_ties and len(long) < 2:
        return None
    lines = builder.reduce(node.op, x, axes[-1:], keep_dims=True)
    pick.results[node.output] = builder.reshape(builder.reduce(node.op, lines, axes[:-1]), node.output.shape)
    if pick.keeps_ties:
        is_best = builder.map("Equal", x, lines)
        pick.meetings.append(is_best.node)
    else:
        best = builder.op("ArgMax" if is_max else "ArgMin", x, builder.ints(axes[-1]))
        gap = builder.map("Sub", x, lines)
        is_best = builder.map("LogicalAnd", is_at(builder, x, best, axes[-1]), builder.map("Equal", gap, gap))
    is_beyond = builder.map("Greater" if is_max else "Less", x, lines)
    return builder.select(builder.map("LogicalOr", is_best, is_beyond), lines, x)


def _top_k(builder: Rewriter, pick: _Pick) -> Value | None:
    values, positions = (builder.values[value] for value in pick.node.outputs)
    k, used = values.shape[-1], set[int]()
    if not isinstance(k, int):
        return None
    for reader in pick.readers:
        selection = slice_ranges(reader) if reader.op in traits.SLICES else None
        is_extreme = reader.op in _EXTREMES and pick.node.attrs["sorted"]
        used.update(selection[0][-1] if selection else (0, k - 1) if is_extreme else range(k))
    return _with_entries(builder, builder.values[pick.view], values.rank - 1, positions, values, used)


def _gather(builder: Rewriter, pick: _Pick) -> Value | None:
    x, indices, where = (builder.values[value] for value in pick.node.inputs)
    axis, batch = (where.ints() or [0])[0] % x.rank, pick.node.attrs["batch_dims"]
    batch += indices.rank * (batch < 0)
    if has_extents((*indices.shape[batch:], x.shape[axis])):
        return None
    count, length = numbers([size_of(indices.shape[batch:]), x.shape[axis]])
    shape = with_dim((*indices.shape[:batch], *(1,) * (x.rank - batch)), axis, count)
    # XLA reads the nearest entry, where the ordinary kernel raises.
    positions = builder.clip(builder.cast(builder.reshape(indices, shape), INT64), 0, length - 1)
    values = builder.reshape(builder.values[pick.node.output], with_dim(x.shape, axis, count))
    return _with_entries(builder, x, axis, positions, values, range(count))


def _with_entries(
    builder: Rewriter, x: Value, axis: int, positions: Value, values: Value, used: Iterable[int]
) -> Value | None:
    """x, with some of the values that are listed along one axis at their positions on it."""
    used = sorted(used)
    if len(used) > _MOST_ENTRIES:
        return None
    along = builder.along(builder.iota(x.shape[axis], INT64), axis, x.rank)
    for entry in used:
        position, value = (builder.slice_axis(listed, axis, entry, 1) for listed in (positions, values))
        x = builder.select(builder.map("Equal", along, builder.cast(position, INT64)), value, x)
    return x


def _diagonal(builder: Rewriter, pick: _Pick) -> Value | None:
    x, diagonal = builder.values[pick.view], builder.values[pick.node.output]
    is_of_matrices = pick.node.op in DIAGONAL_PARTS or x.rank == 2
    return builder.add("MatrixSetDiag", [x, diagonal], [x.type]).output if is_of_matrices else None


def _block(builder: Rewriter, pick: _Pick) -> Value | None:
    x, selection = builder.values[pick.view], slice_ranges(pick.node)
    if selection is None or has_extents(x.shape):
        return None
    block = builder.reshape(builder.values[pick.node.output], map(len, selection[0]))
    is_inside = builder.constant(True, BOOL)
    for axis, (taken, n) in enumerate(zip(selection[0], numbers(x.shape))):
        if taken != range(n):
            offsets = builder.plus(builder.iota(n, INT64), -taken.start)
            nearest = builder.clip(builder.map("FloorDiv", offsets, taken.step), 0, len(taken) - 1)
            is_taken = builder.map("Equal", builder.times(nearest, taken.step), offsets)
            is_inside = builder.map("LogicalAnd", is_inside, builder.along(is_taken, axis, x.rank))
            block = builder.gather(block, nearest, axis) if len(taken) > 1 else block
    return builder.select(is_inside, block, x)


def _masked_sum(builder: Rewriter, pick: _Pick) -> Value | None:
    """Anchors the lines on which the mask leaves a single entry. The other sums are copies of none."""
    term, x = pick.node.inputs[0].node, builder.values[pick.view]
    if term.output.shape != x.shape:
        return None
    if term.op == "Mul":
        mask = builder.values[term.inputs[term.inputs[0] is pick.view]]
        is_left, is_copied = builder.map("NotEqual", mask, 0), builder.map("Equal", mask, 1)
    elif term.op == "SelectV2" and term.inputs[1] is pick.view and is_zero(term.inputs[2]):
        is_left = is_copied = builder.values[term.inputs[0]]
    else:
        return None
    counts = builder.reduce(
        "Sum",
        builder.broadcast(builder.cast(is_left, INT64), x.shape),
        reduced_axes(pick.node),
        keep_dims=True,
    )
    is_only = builder.map("LogicalAnd", is_copied, builder.map("Equal", counts, 1))
    return builder.select(is_only, builder.reshape(builder.values[pick.node.output], counts.shape), x)


_EXTREMES = ("Max", "Min")
_ANCHORS: Mapping[str, Callable[[Rewriter, _Pick], Value | None]] = {
    **dict.fromkeys(_EXTREMES, _extreme),
    **dict.fromkeys([*DIAGONAL_PARTS, "DiagPart"], _diagonal),
    **dict.fromkeys(traits.SLICES, _block),
    "TopKV2": _top_k,
    "GatherV2": _gather,
    "Sum": _masked_sum,
}
