"""Keeps the ops that make a tile out of the library call that reduces it.

XLA's CPU compiler hands a reduction to a library, together with the ops before it. The library runs them
one at a time, and allocates their results beside XLA's buffers on every trip. Behind a barrier they become
one vectorised loop in XLA's own memory.
"""

from __future__ import annotations

from tf_xopt.backends.backend import Site
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.rules import Kind, kind_of
from tf_xopt.rules.traits import ALIAS, NORMALISES_ROWS, behind_aliases

_LEAST_BYTES = 2**18
_MOST_LIBRARY_OPS = {"float32": 2, "float64": 1}


def with_fenced_reductions(graph: Graph, site: Site) -> Graph:
    fenced = {value.node for node in graph.nodes if (value := _to_fence(graph, node))}
    if not fenced:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        return rewriter.fenced(rewriter.copy(node, inputs).output) if node in fenced else None

    return rewriter.run(visit)


def _to_fence(graph: Graph, node: Node) -> Value | None:
    """The value to put behind a barrier for this op's sake."""
    if node.op not in NORMALISES_ROWS and kind_of(node) is not Kind.REDUCTION:
        return None
    x = behind_aliases(node.inputs[0])
    if kind_of(x.node) not in (Kind.ELEMENTWISE, Kind.CONTRACTION):
        return None
    if x.dtype not in _MOST_LIBRARY_OPS or x.nbytes < _LEAST_BYTES:
        return None
    if node.op in NORMALISES_ROWS or (kind_of(x.node) is Kind.CONTRACTION and _is_shared(graph, x)):
        return x
    # It is stored for its maximum. Its other reader, as in a softmax, would still compute it again.
    if node.op == "Max" and _is_shared(graph, x):
        return x
    kinds = [kind_of(value.node) for value in _made_only_for(graph, x) if value.op not in ALIAS]
    # The library does well when it reduces a matrix product's blocks as it makes them.
    if Kind.CONTRACTION in kinds or kinds.count(Kind.ELEMENTWISE) <= _MOST_LIBRARY_OPS[x.dtype]:
        return None
    if x.op == "Exp" and x.dtype == "float32":  # the library's is faster than XLA's
        x = behind_aliases(x.node.inputs[0])
    return x if kind_of(x.node) is Kind.ELEMENTWISE else None


def _made_only_for(graph: Graph, result: Value) -> list[Value]:
    """The values of the result's size that XLA may fuse into it, and the result itself."""

    def sources(value: Value) -> list[Value]:
        is_open = kind_of(value.node) is Kind.ELEMENTWISE or value.op in ALIAS
        return [
            x for x in value.node.inputs if is_open and x.size == result.size and not _is_shared(graph, x)
        ]

    return [] if _is_shared(graph, result) else post_order([result], sources)


def _is_shared(graph: Graph, value: Value) -> bool:
    return len(set(graph.consumers[value])) > 1
