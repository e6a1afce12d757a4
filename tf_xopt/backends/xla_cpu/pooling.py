"""Keeps the scratch space of a max pool's gradient to the time when it runs.

XLA's CPU compiler spells that op out with an index for each axis, each as large as the image. They depend on
nothing, so all of them are made when the function starts. Within a branch, they are made when it is taken.
"""

from __future__ import annotations

from tf_xopt.backends.backend import Backend
from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter

_GRADIENTS = ("MaxPoolGrad", "MaxPool3DGrad")
_LEAST_BYTES = 2**18


def with_late_indices(graph: Graph, backend: Backend) -> Graph:
    """For the final graph."""
    large = {
        n
        for n in graph.nodes
        if n.op in _GRADIENTS and n.output.is_static and n.output.nbytes >= _LEAST_BYTES
    }
    if not large:
        return graph
    rewriter = Rewriter(graph, is_compiled=True)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in large:
            return None
        always = rewriter.map("Equal", backend.zero_after(rewriter, inputs[2].node), 0)
        return rewriter.add(
            "StatelessIf",
            [always, *inputs],
            [node.output.type],
            then_branch=rewriter.function(
                "pooled_gradient", inputs, lambda inner, *x: inner.copy(node, x).outputs
            ),
            else_branch=rewriter.function("never", inputs, lambda _, image, *rest: [image]),
            Tout=(node.output.dtype,),
            output_shapes=(ShapeAttr.of(node.output.shape),),
        )

    return rewriter.run(visit)
