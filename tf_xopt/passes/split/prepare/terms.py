"""f(a + b) = f(a) + f(b) for linear f, where a needs tiles of whole rows and b of whole columns.

That is the gradient of minima along both axes. No one tile has both, but a loop for each term does.
"""

from __future__ import annotations

from collections.abc import Mapping

from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.passes.same_bits.meetings import tags_of
from tf_xopt.passes.split.prepare.self_reference import keeps_values
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.continuity import is_zero

Axes = frozenset[int]


def with_separate_terms(graph: Graph, along: Mapping[Node, Axes], least_bytes: float) -> Graph:
    """`along` has the pinned meetings, each with the axes of its subject that a loop can cut."""
    if len(set(along.values())) < 2:
        return graph
    rewriter = Rewriter(graph)
    terms: dict[Value, dict[Axes, Value]] = {}

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        carried = [position for position, value in enumerate(node.inputs) if value in terms]
        if not rule_for(node) or len(node.outputs) > 1 or not (carried or node in along):
            return None
        if tags_of(node) and node not in along:  # the sum of the terms has other bits than the value
            return None
        result, copy = node.output, rewriter.copy(node, inputs)
        keys = list(dict.fromkeys(key for position in carried for key in terms[node.inputs[position]]))
        is_large = result.size * 8 > least_bytes and result.size >= max(value.size for value in node.inputs)
        if node in along or len(keys) == 1:
            parts = {along.get(node) or keys[0]: copy.output}
        elif node.op in traits.ADDS:
            parts = {key: _term_of_sum(rewriter, node, inputs, terms, key, key == keys[0]) for key in keys}
        elif len(carried) == 1 and _is_linear(node, carried[0]):
            parts = {
                key: rewriter.copy(node, [*inputs[: carried[0]], term, *inputs[carried[0] + 1 :]]).output
                for key, term in terms[node.inputs[carried[0]]].items()
            }
        else:
            return copy
        if is_large:
            terms[result] = parts
        return copy if is_large or len(parts) == 1 else rewriter.fold("AddV2", parts.values())

    return rewriter.run(visit)


def _term_of_sum(
    rewriter: Rewriter,
    node: Node,
    inputs: list[Value],
    terms: dict[Value, dict[Axes, Value]],
    key: Axes,
    takes_the_rest: bool,
) -> Value:
    addends = []
    for position, (old, new) in enumerate(zip(node.inputs, inputs)):
        addend = terms[old].get(key) if old in terms else new if takes_the_rest else None
        if addend is not None:
            addends.append(rewriter.map("Neg", addend) if node.op == "Sub" and position else addend)
    return rewriter.broadcast(rewriter.fold("AddV2", addends), node.output.shape)


def _is_linear(node: Node, position: int) -> bool:
    rule = rule_for(node)
    assert rule is not None
    if node.op in ("Select", "SelectV2"):
        return position > 0 and is_zero(node.inputs[3 - position])
    if keeps_values(node) or node.op in traits.LINEAR_IN:
        return position == traits.LINEAR_IN.get(node.op, 0) and node.output.dtype.is_float
    return node.op == "Mul" or rule.kind is Kind.CONTRACTION
