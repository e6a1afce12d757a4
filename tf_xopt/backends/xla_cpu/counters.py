"""Keeps XLA's CPU compiler from fusing a counter-based draw where that makes it several times slower.

It would scramble the seed again for each element. And it would repeat the generator's rounds in each op that
reads their words.
"""

from __future__ import annotations

from tf_xopt.backends.backend import Site
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.rules.philox import JOINS_WORDS

_SCRAMBLES = "StatelessRandomGetKeyCounter"


def with_fenced_counters(graph: Graph, site: Site) -> Graph:
    """Fences each counter that comes from a seed, and the words that come from counters."""
    if not any(node.op == _SCRAMBLES or JOINS_WORDS in node.attrs for node in graph.nodes):
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if JOINS_WORDS in node.attrs:
            return rewriter.fenced(rewriter.copy(node, inputs).output)
        if node.op != _SCRAMBLES:
            return None
        copy = rewriter.copy(node, inputs)
        rewriter.forward(node, {1: rewriter.fenced(copy.outputs[1])})
        return copy

    return rewriter.run(visit)
