"""Has small tiles of scores rounded before their maximum is subtracted.

Fused with the subtraction, a product is not rounded, but its maximum was. From scores of 10⁹ on, the
exponential of that difference overflows. A CPU stores a larger tensor for its library, so the fault would
come with our tiles.
"""

from __future__ import annotations

from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter, map_subgraphs, replace_where
from tf_xopt.rules.traits import NORMALISES_ROWS

_LEAST_STORED_SIZE = 4096  # elements


def with_rounded_scores(graph: Graph) -> Graph:
    graph = map_subgraphs(graph, lambda _, subgraph: with_rounded_scores(subgraph))

    def scores(node: Node) -> list[Value]:
        is_shift = node.op == "Sub" and any(reader.op == "Exp" for reader in graph.consumers[node.output])
        operands = node.inputs if is_shift else node.inputs[:1] if node.op in NORMALISES_ROWS else ()
        if not operands or not node.outputs[-1].is_static or node.outputs[-1].size >= _LEAST_STORED_SIZE:
            return []
        return [x for x in operands if x.dtype.is_float and x.contents is None]

    def rounded(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Replacement:
        due = scores(node)
        return rewriter.copy(
            node, [rewriter.rounded(x) if old in due else x for old, x in zip(node.inputs, inputs)]
        )

    return replace_where(graph, lambda node: bool(scores(node)), rounded)
