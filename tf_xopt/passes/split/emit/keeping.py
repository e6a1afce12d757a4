"""Has XLA store the checkpoints.

It would compute a cheap elementwise result again in each reader, however late, and keep the operands for
that. Along a residual path, those are all the values that the plan meant to drop.
"""

from __future__ import annotations

from itertools import accumulate

from tf_xopt.backends import Backend
from tf_xopt.backends.barriers import stored_once
from tf_xopt.cost.heap import Heap, heap_of
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.rules import Kind, kind_of

_LONG = 8  # ops on large tensors, elementwise ones aside: more than one layer's gradient has


def with_stored_checkpoints(graph: Graph, backend: Backend) -> Graph:
    """The graph's nodes are in the order of the plan's steps."""
    if not backend.is_compiled or not (kept := _outliving(graph, heap_of(graph, backend))):
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in kept:
            return None
        result = rewriter.copy(node, inputs).output
        return stored_once(rewriter, result) if result.dtype.is_inexact else rewriter.fenced(result)

    return rewriter.run(visit)


def _outliving(graph: Graph, heap: Heap) -> set[Node]:
    """The elementwise ops whose results are stored, and read long after a large operand is dead."""

    def is_large(value: Value) -> bool:
        return value.nbytes >= heap.heavy_from

    def is_work(node: Node) -> bool:
        return (
            kind_of(node) is not Kind.ELEMENTWISE
            and not heap.is_view(node)
            and any(map(is_large, node.inputs))
        )

    last, clock = heap.last_uses(graph.nodes), [*accumulate(map(is_work, graph.nodes), initial=0)]
    return {
        node
        for node in graph.nodes
        if kind_of(node) is Kind.ELEMENTWISE and heap.sizes[node.output] and is_large(node.output)
        for source in post_order(node.inputs, lambda value: heap.views.get(value, ()))
        if heap.sizes[source] and is_large(source) and clock[last[node.output]] - clock[last[source]] > _LONG
    }
