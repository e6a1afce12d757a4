"""Keeps the making of a stateless draw's counter out of the draw.

XLA's CPU compiler fuses the two, and then scrambles the seed again for each element, which takes several
times as long as the draw.
"""

from __future__ import annotations

from tf_xopt.backends.backend import Site
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter

_SCRAMBLES = "StatelessRandomGetKeyCounter"


def with_fenced_counters(graph: Graph, site: Site) -> Graph:
    if not any(node.op == _SCRAMBLES for node in graph.nodes):
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node.op != _SCRAMBLES:
            return None
        copy = rewriter.copy(node, inputs)
        rewriter.forward(node, {1: rewriter.fenced(copy.outputs[1])})
        return copy

    return rewriter.run(visit)
