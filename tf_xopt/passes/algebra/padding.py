"""Skips the zeros that a padding adds: pad(x)·W = pad(x·W), and pad(x)ᵀ·y = xᵀ·y[rows of x].

The gradient of a slice is such a padding. With it moved outward, the backward pass slices the forward one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.passes.algebra import boxes
from tf_xopt.passes.algebra.boxes import Box, everything, ranges_of, shape_of
from tf_xopt.passes.algebra.known import SELECTS, Known
from tf_xopt.passes.algebra.parts import Parts, margins
from tf_xopt.passes.algebra.search import Move, builder_at, is_movable, is_worth_a_move
from tf_xopt.passes.context import Context
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.elementwise import IDENTITIES
from tf_xopt.rules.rule import Label

_Cuts = dict[Label, range]
_LINEAR = (Kind.TRANSPOSE, Kind.RESHAPE, Kind.BROADCAST)


def moved_outward(graph: Graph, context: Context) -> Iterator[list[Move]]:
    if not any(map(boxes.placements, graph.nodes)):
        return
    known = Known.of(graph)
    supports: dict[Value, Box] = {}  # outside which a value is zero
    cuts: dict[Node, _Cuts] = {}  # on which a node that reads such a value has any work to do
    groups: DisjointSets[Node] = DisjointSets()
    for node in graph.nodes:
        if boxes.placements(node) and is_movable(graph, node) and (box := _unpadded(node, known)):
            supports[node.output] = box
        elif not supports.keys().isdisjoint(node.inputs) and is_movable(graph, node):
            if not (found := _cuts(node, supports, known)) or not boxes.mapped_parts(node, {**found}):
                continue
            cuts[node], rule = found, rule_for(node)
            assert rule is not None
            if not rule.free.isdisjoint(found):
                supports[node.output] = tuple(map(found.get, rule.results[0]))  # type: ignore[arg-type]
            for x in filter(supports.__contains__, node.inputs):
                groups.join(x.node, node)
    for scope in groups.grouped(n for n in graph.nodes if n in cuts or (n.outputs and n.output in supports)):
        if is_worth_a_move(filter(cuts.__contains__, scope), context.backend):
            yield [_move(graph, context, scope, supports, cuts)]


def _move(
    graph: Graph,
    context: Context,
    scope: list[Node],
    supports: Mapping[Value, Box],
    cuts: Mapping[Node, _Cuts],
) -> Move:
    builder, known = builder_at(scope[0], context), Known.of(graph)
    made: dict[Value, Value] = {}  # the support of each value, or all of it
    sources = Parts(builder, known, lambda value: value in supports and value.node not in cuts)

    def part(value: Value, box: Box) -> Value:
        if value not in made:
            return sources.in_full(value, box) if value in supports else boxes.read(builder, value, box)
        support = supports.get(value, everything(value))
        both = boxes.hull(value, [support, box])
        padded = builder.pad(made[value], margins(ranges_of(value, support), ranges_of(value, both)))
        return boxes.read(builder, padded, boxes.relative(box, both) or ())

    for node in filter(cuts.__contains__, scope):
        sources.stand_for(node)
        operands = [part(*operand) for operand in boxes.mapped_parts(node, {**cuts[node]}) or ()]
        support = supports.get(node.output, everything(node.output))
        [result] = sources.tile(node, cuts[node], operands).build()
        made[node.output] = builder.broadcast(result, shape_of(node.output, support))
    results = {value: part(value, everything(value)) for value in made}
    return Move(scope, results, f"skipped the zeros in {scope[0].output.describe()}")


def _unpadded(node: Node, known: Known) -> Box | None:
    """The box that holds all that is not zero, if it leaves out enough."""
    result = node.output
    if node.op == "PadV2" and known.constant(node.inputs[2], ()) != 0:
        return None
    pieces = [p for p in boxes.placements(node) if all(p.ranges)]
    filled = [p.ranges for p in pieces if known.constant(p.value, everything(p.value)) != 0]
    if not filled:
        return None
    box = boxes.hull(result, [boxes.box_of(result, ranges) for ranges in filled])
    return box if boxes.are_little(result, [box]) else None


def _cuts(node: Node, supports: Mapping[Value, Box], known: Known) -> _Cuts:
    """By label, the runs outside which the node's result, or its terms, are zero."""
    rule = rule_for(node)
    assert rule is not None

    def of(position: int) -> _Cuts:
        box = supports.get(node.inputs[position], ())
        pairs = zip(rule.operands[position], box)
        return {label: run for label, run in pairs if label is not None and isinstance(run, range)}

    def in_all(positions: range) -> _Cuts:
        terms = [i for i in positions if known.constant(node.inputs[i], everything(node.inputs[i])) != 0]
        labels = set.intersection(*(set(of(i)) for i in terms)) if terms else ()
        runs = {label: [of(i)[label] for i in terms] for label in sorted(labels)}
        return {k: range(min(r.start for r in rs), max(r.stop for r in rs)) for k, rs in runs.items()}

    if node.op == "Mul" or rule.kind is Kind.CONTRACTION:
        return {label: run for position in range(len(node.inputs)) for label, run in of(position).items()}
    if node.op in traits.ADDS:
        return in_all(range(len(node.inputs)))
    if node.op in SELECTS and rule.kind is Kind.ELEMENTWISE:
        return in_all(range(1, 3))
    if node.op == "Mean":
        return {label: run for label, run in of(0).items() if label in rule.free}
    if node.op in traits.LINEAR_IN:
        return of(traits.LINEAR_IN[node.op])
    if rule.kind in _LINEAR or node.op in (*IDENTITIES, "Neg", "Conj", "BiasAddGrad"):
        return of(0)
    return {}
