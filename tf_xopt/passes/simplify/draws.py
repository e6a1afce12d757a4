"""Makes a constant of each small stateless draw from a constant seed.

TensorFlow does that before it hands a graph to XLA, whose own numbers for the same seed are different. It may
not do so for the rewritten graph, and cannot for a tile.
"""

from __future__ import annotations

from tf_xopt.graph.attributes import Literal
from tf_xopt.graph.inference import evaluated
from tf_xopt.graph.ir import PARAMETER, Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Replacement, Rewriter

_DRAWS = ("StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal")
_MOST_FOLDED_BYTES = 10 * 2**20
# The default algorithm goes through the last, which TensorFlow leaves to the back end.
_NEVER_FOLDED = (PARAMETER, "Placeholder", "StatelessRandomGetKeyCounter")


def with_constant_draws(graph: Graph) -> Graph:
    if not any(node.op.startswith(_DRAWS) for node in graph.nodes):
        return graph
    constant: set[Node] = set()
    for node in graph.nodes:
        is_plain = node.is_pure and not node.subgraphs and node.op not in _NEVER_FOLDED
        is_small = all(value.is_static and value.nbytes <= _MOST_FOLDED_BYTES for value in node.outputs)
        if is_plain and is_small and constant.issuperset(x.node for x in node.inputs):
            constant.add(node)
    draws = [node for node in graph.nodes if node in constant and node.op.startswith(_DRAWS)]
    literals: dict[Value, Literal] = {}
    for node in post_order(draws, lambda node: [x.node for x in node.inputs]):
        if node.op == "Const":
            literals[node.output] = Literal(node.attrs["value"].read())
        elif all(x in literals for x in node.inputs) and node.inputs:
            results = evaluated(node, tuple(literals[x] for x in node.inputs))
            literals.update(zip(node.outputs, map(Literal, results or ())))
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        is_made = node.op.startswith(_DRAWS) and node.output in literals
        return rewriter.literal(Literal(proto=literals[node.output].proto)) if is_made else None

    return rewriter.run(visit) if draws else graph
