"""Computes only the entries that slices and gathers take: (AB)[i, j] = A[i]·B[:, j], and f(x)[i] = f(x[i]).

From the last node to the first, each value is asked for the parts that its readers need. If those are
little of it, it asks its own operands for parts in turn.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.passes.algebra import boxes
from tf_xopt.passes.algebra.boxes import BATCH, Box, Picked, Selection, entries, everything, shape_of
from tf_xopt.passes.algebra.known import Known
from tf_xopt.passes.algebra.parts import Part, Parts, Steps
from tf_xopt.passes.algebra.search import Move, builder_at, is_movable, is_worth_a_move
from tf_xopt.passes.context import Context
from tf_xopt.rules import traits

_MOST_BOXES = 4


def pushed_inward(graph: Graph, context: Context) -> Iterator[list[Move]]:
    taken = {node: part for node in graph.nodes if (part := _taken(graph, node, context))}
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
