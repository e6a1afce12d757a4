"""Has XLA store a subject, where it might fuse it into each reader and round it differently in each."""

from __future__ import annotations

import tensorflow as tf

from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter, map_subgraphs
from tf_xopt.graph.types import FLOAT32, FLOAT64

_HOLDS_A_SUBJECT = "_xopt_holds_a_subject"
# Older CPU compilers remove barriers before they fuse.
CPU_FUSION_OBEYS_BARRIERS = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)


def stored_once(builder: Builder, subject: Value) -> Value:
    return builder.add("XlaOptimizationBarrier", [subject], [subject.type], **{_HOLDS_A_SUBJECT: True}).output


def is_stored_once(value: Value) -> bool:
    return _HOLDS_A_SUBJECT in value.node.attrs


def with_divided_subjects(graph: Graph) -> Graph:
    """For the final graph, if its barriers may be ignored: x becomes x / min(max(x, 1), 1).

    That is x, but XLA does not see so, and it never repeats a division for the sake of fusion.
    """
    graph = map_subgraphs(graph, lambda _, subgraph: with_divided_subjects(subgraph))
    if not any(_HOLDS_A_SUBJECT in node.attrs for node in graph.nodes):
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        return rewriter.fenced(_divided(rewriter, inputs[0])) if _HOLDS_A_SUBJECT in node.attrs else None

    return rewriter.run(visit)


def _divided(builder: Builder, x: Value) -> Value:
    if x.dtype.is_complex:  # a complex division turns an infinity into NaN
        part = FLOAT32 if x.dtype.size == 8 else FLOAT64
        parts = [_divided(builder, builder.add(op, [x], Tout=part).output) for op in ("Real", "Imag")]
        return builder.add("Complex", parts, [x.type], Tout=x.dtype).output
    return builder.map("Div", x, builder.clip(x, 1, 1))
