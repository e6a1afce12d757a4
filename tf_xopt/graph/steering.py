"""The ops that are there for a gradient's sake, in a graph that someone else may differentiate."""

from __future__ import annotations

from dataclasses import replace

from tf_xopt.graph.ir import CALL_OPS, Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter, map_subgraphs, replace_where

# Names a gradient function that stands in for the op's own. That function reads the graph as it was traced.
CUSTOM_GRADIENT = "_gradient_op_type"
_STOPS = ("StopGradient", "PreventGradient")


def has_custom_gradient(node: Node) -> bool:
    return CUSTOM_GRADIENT in node.attrs and node.op not in CALL_OPS


def steers(node: Node) -> bool:
    return node.op in _STOPS or has_custom_gradient(node)


def has_custom_gradients(graph: Graph) -> bool:
    return any(has_custom_gradient(node) for inner in graph.walk() for node in inner.nodes)


def is_steered(graph: Graph) -> bool:
    """Whether its gradient is other than its derivative."""
    return any(steers(node) for inner in graph.walk() for node in inner.nodes)


def has_generated_loops(graph: Graph) -> bool:
    return any(node.trips for inner in graph.walk() for node in inner.nodes)


def unsteered(graph: Graph) -> Graph:
    """The same values, with nothing in the way of a rewrite."""

    def plain(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Replacement:
        if node.op in _STOPS:
            return rewriter.add("Identity", inputs, [node.output.type])
        return rewriter.copy(node, inputs, {k: v for k, v in node.attrs.items() if k != CUSTOM_GRADIENT})

    return replace_where(map_subgraphs(graph, lambda _, subgraph: unsteered(subgraph)), steers, plain)


def without_gradient(graph: Graph, reason: str) -> Graph:
    """The same values. Asking for their gradient is an error that gives the reason."""
    rewriter = Rewriter(graph)
    copy, message = rewriter.run(lambda node, inputs: None), f"tf_xopt: {reason}".encode()
    rewriter.controls = ()

    def guarded(value: Value) -> Value:
        rewriter.origin, rewriter.device = value.node.origin, value.node.device
        return rewriter.add("PreventGradient", [value], [value.type], message=message).output

    outputs = [guarded(value) if value.dtype.is_inexact else value for value in copy.outputs]
    return replace(copy, nodes=list(rewriter.nodes), outputs=outputs).pruned()
