"""Computes only the entries that slices and gathers take: (AB)[i, j] = A[i]·B[:, j], and f(x)[i] = f(x[i]).

From the last node to the first, each value is asked for the parts that its readers need. If those are
little of it, it asks its own operands for parts in turn.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.extents import has_extents, number
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import TensorType
from tf_xopt.passes.algebra import boxes
from tf_xopt.passes.algebra.boxes import BATCH, Box, Picked, Selection, entries, everything, shape_of
from tf_xopt.passes.algebra.known import Known
from tf_xopt.passes.algebra.parts import Part, Parts, Steps
from tf_xopt.passes.algebra.search import Move, builder_at, is_movable, is_replaceable, is_worth_a_move
from tf_xopt.passes.context import Context
from tf_xopt.rules import traits
from tf_xopt.rules.rule import index_type

_MOST_BOXES = 4


def pushed_inward(graph: Graph, context: Context) -> Iterator[list[Move]]:
    taken = {
        node: part for node in graph.nodes if (part := _taken(graph, node, context)) and node.output.size
    }
    if not taken:
        return
    needed = _needed(graph, taken, context.backend.is_compiled)
    groups: DisjointSets[Node] = DisjointSets()
    for value in needed:
        for reader in graph.consumers[value]:
            groups.join(value.node, reader)
    for scope in groups.grouped(n for n in graph.nodes if n in taken or (n.outputs and n.output in needed)):
        opened = [node for node in scope if node.output in needed]
        if not is_worth_a_move(opened, context.backend):
            continue
        parts = _FromHulls(context, scope[-1], Known.of(graph), needed)
        results = {
            node.output: parts.builder.reshape(parts.in_full(*taken[node]), node.output.shape)
            for node in scope
            if node.output not in needed
        }
        largest = max((node.output for node in opened), key=lambda value: value.nbytes)
        yield [Move(scope, results, f"computed only the entries of {largest.describe()} that are read")]


def _taken(graph: Graph, node: Node, context: Context) -> Part | None:
    """The part of its operand that a slice or a gather gives."""
    if node.op in traits.SLICES and node.inputs[1].op == "Pack" and is_replaceable(graph, node):
        return _at_computed_start(node, builder_at(node, context))
    if (node.op not in traits.SLICES and node.op != "GatherV2") or not is_movable(graph, node):
        return None
    if node.op != "GatherV2":
        parts = boxes.operand_parts(node, everything(node.output), True)
        return parts[0] if parts and len(parts) == 1 else None
    table, indices, where = node.inputs
    axis, batch = (where.ints() or [0])[0] % table.rank, node.attrs["batch_dims"]
    # For a bad index, a GPU's own kernel gives zeros.
    if batch not in (0, 1) or (context.backend.profile.name == "gpu" and not context.backend.is_compiled):
        return None
    selections: dict[int, Selection] = {
        **dict.fromkeys(range(batch), BATCH),
        axis: Picked(indices, bool(batch)),
    }
    return table, boxes.with_axes(table, selections)


def _at_computed_start(node: Node, builder: Builder) -> Part | None:
    """For `x[:, t]`, or a window on one axis. The same op on that axis's positions lists what it takes.

    So a start that is negative or out of range has the effect that it has in stock.
    """
    x, starts = node.inputs[0], node.inputs[1].node.inputs
    if not (x.is_static and node.output.is_static) or not (found := _moving_entry(node)):
        return None
    entry, axis = found
    shape = node.output.shape[axis : axis + 1] if node.op == "Slice" else ()
    if has_extents([x.shape[axis], *shape]):
        return None
    length, begin = number(x.shape[axis]), builder.stack([starts[entry]], 0)
    positions = builder.iota(length, index_type(length))
    if node.op == "Slice":
        bounds, masks = [begin, builder.constant(shape, begin.dtype)], {}
    else:
        masks = {"shrink_axis_mask": 1}
        bounds = [begin, builder.plus(begin, 1), builder.constant([1], begin.dtype)]
    picked = builder.add(node.op, [positions, *bounds], [TensorType(positions.dtype, shape)], **masks)
    picked.name = node.name  # only a user's slice has its start checked under XLA
    return x, boxes.with_axes(x, {axis: Picked(picked.output)})


def _moving_entry(node: Node) -> tuple[int, int] | None:
    """Which of a slice's starts matters, and its axis, if all other axes are taken whole."""
    x, starts = node.inputs[0], node.inputs[1].node.inputs
    if node.op == "Slice":
        cut = [a for a, n in enumerate(x.shape) if node.output.shape[a] != n or starts[a].ints() != [0]]
        return (cut[0], cut[0]) if len(cut) == 1 and 0 < node.output.size < x.size else None
    index, ellipsis = (node.attrs[f"{name}_mask"] for name in ("shrink_axis", "ellipsis"))
    whole = node.attrs["begin_mask"] & node.attrs["end_mask"] | ellipsis
    is_plain = not node.attrs["new_axis_mask"] and node.inputs[3].ints() == [1] * len(starts)
    if not is_plain or index.bit_count() != 1 or index + whole != 2 ** len(starts) - 1 or not x.size:
        return None
    entry = index.bit_length() - 1
    return entry, entry + (x.rank - len(starts) if 0 < ellipsis < index else 0)


def _needed(graph: Graph, taken: Mapping[Node, Part], is_compiled: bool) -> dict[Value, list[Box]]:
    """The values that are not needed whole, with the parts to compute."""
    wanted: dict[Value, list[Box]] = defaultdict(list)
    whole, needed = set(graph.outputs), {}
    for node in reversed(graph.nodes):
        requests = None
        if node.outputs and node.output in wanted and node.output not in whole and is_movable(graph, node):
            parts = _merged(node.output, wanted[node.output])
            found = [boxes.operand_parts(node, box, is_compiled) for box in parts]
            if boxes.are_little(node.output, parts) and None not in found:
                needed[node.output] = parts
                requests = [request for each in found for request in each or ()]
        if requests is None and node in taken:
            requests = [taken[node]]
            whole.update(node.inputs[1:])
        if requests is None:
            whole.update(node.inputs)
        for value, box in requests or ():
            wanted[value].append(box)
    return needed


def _merged(value: Value, wanted: Sequence[Box]) -> list[Box]:
    """A few boxes that hold all of these."""
    found: list[Box] = []
    for box in dict.fromkeys(wanted):
        for other in found:
            both = boxes.hull(value, [box, other])
            if entries(value, both) <= entries(value, box) + entries(value, other):
                found[found.index(other)] = both
                break
        else:
            found.append(box)
    return found if len(found) <= _MOST_BOXES else [boxes.hull(value, found)]


class _FromHulls(Parts):
    def __init__(self, context: Context, node: Node, known: Known, needed: Mapping[Value, list[Box]]) -> None:
        super().__init__(builder_at(node, context), known, needed.__contains__)
        self._needed = needed

    def steps(self, part: Part) -> Steps:
        value, box = part
        hulls = self._needed.get(value, [box])
        for hull in () if box in hulls else hulls:
            if (inner := boxes.relative(box, hull)) is not None:
                made = self.builder.broadcast((yield value, hull), shape_of(value, hull))
                return boxes.read(self.builder, made, inner)
        return (yield from super().steps(part))
