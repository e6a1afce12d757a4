"""Keeps Grappler from reading a loop's predicate.

It looks up the operands of a comparison there, and crashes on one that is not its op's first result, as the
result of a loop over tiles never is.
"""

from __future__ import annotations

from tf_xopt.graph.ir import Graph
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.graph.types import BOOL


def with_guarded_predicate(condition: Graph) -> Graph:
    """Grappler strips the identities and calls in between, but leaves `p and p`."""
    predicate = condition.outputs[0]
    read = (x for graph in condition.walk() for node in graph.nodes for x in node.inputs)
    if predicate.dtype != BOOL or not any(x.index for x in read):
        return condition
    rewriter = Rewriter(condition)
    rewriter.run(lambda node, inputs: None)
    copy = rewriter.values[predicate]
    rewriter.values[predicate] = rewriter.add("LogicalAnd", [copy, copy], [copy.type]).output
    return rewriter.result()
