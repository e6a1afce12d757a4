"""Lets an op with much scratch space run in tiles although its large tensors all have to exist.

Loops form around values that can be made in tiles, which an input or a result of the function cannot. An
alias of an input can, and so can a value of which the result is only an alias.
"""

from __future__ import annotations

from collections.abc import Callable

from tf_xopt.backends import Backend
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.rules import rule_for

FOR_TILES = "_xopt_for_tiles"  # marks an alias of a stored operand
_LEAST_SHARE = 1 / 4  # of the limit. Less scratch space is not worth a loop


def with_aliases_to_tile(graph: Graph, limit: float, backend: Backend, is_trip: bool = False) -> Graph:
    """In the graph of a loop's trip, the holes that an op's scratch space leaves count too."""

    def takes_much(node: Node) -> bool:
        waste = backend.rerun_waste_bytes([node], ()) if is_trip else 0
        return backend.held_bytes(node) + waste > _LEAST_SHARE * limit

    return with_aliases_for(graph, takes_much)


def with_aliases_for(graph: Graph, is_due: Callable[[Node], bool]) -> Graph:
    outputs = set(graph.outputs)
    aliased: dict[Node, Value] = {}
    for node in graph.nodes:
        rule = rule_for(node)
        if rule and (rule.free or rule.reduced) and is_due(node):
            largest = max((*node.inputs, *node.outputs), key=lambda value: value.nbytes)
            if largest in outputs if largest.node is node else not rule_for(largest.node):
                aliased[node] = largest
    if not aliased:
        return graph
    rewriter = Rewriter(graph)

    def alias(x: Value, **attrs: bool) -> Value:
        return rewriter.add("Identity", [x], [x.type], **attrs).output

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if (value := aliased.get(node)) is None:
            return None
        if value.node is node:
            return [alias(x) if x.index == value.index else x for x in rewriter.copy(node, inputs).outputs]
        tiled = alias(inputs[node.inputs.index(value)], **{FOR_TILES: True})
        return rewriter.copy(node, [tiled if old is value else new for old, new in zip(node.inputs, inputs)])

    return rewriter.run(visit)
