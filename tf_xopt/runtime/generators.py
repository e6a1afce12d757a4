"""Lets the plans of one trace share the generators of its seeded random ops.

On the executor, such an op's place in its sequence is in its kernel, and each function that
TensorFlow instantiates gets new kernels. A trace is one function whatever its arguments' sizes, but
its plans are many. So each op moves to a function of its own, which the plans reach through Python:
a call in a graph would be instantiated again for each caller, and an eager call is not.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.builder import NodeBuilder
from tf_xopt.graph.ir import MUST_COMPILE, WHILE_OPS, Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter, map_subgraphs
from tf_xopt.graph.types import TensorType
from tf_xopt.rules.state import has_sequence
from tf_xopt.runtime.source import DRAWN_IN, runnable
from tf_xopt.tf_internals import Concrete, Tensor


def draws_in(graph: Graph) -> bool:
    """Whether the executor, running this graph, runs an op that has a sequence."""
    return not graph.attrs.get(MUST_COMPILE) and any(map(_draws, graph.nodes))


def _draws(node: Node) -> bool:
    if node.is_pure or node.attrs.get(MUST_COMPILE):
        return False
    return has_sequence(node.op, node.attrs) or any(map(draws_in, node.subgraphs))


class Generators:
    """Stands for one instantiation of the unrewritten function. `tf.random.set_seed` restarts it too."""

    def __init__(self, device: str = "") -> None:
        self._device = device
        self._callbacks: dict[Hashable, tf_internals.Callback] = {}

    def bind(self, graph: Graph, scope: str = "") -> Graph:
        """The graph with its seeded ops drawing from here. `scope` names what the graph is nested in."""

        def nested(node: Node, subgraph: Graph) -> Graph:
            is_drawing = _draws(node) and draws_in(subgraph)
            return self.bind(subgraph, f"{scope}{node.origin.name}/") if is_drawing else subgraph

        looping = {node.origin.name for node in graph.nodes if node.op in WHILE_OPS and _draws(node)}
        rewriter = Rewriter(map_subgraphs(graph, nested))

        def visit(node: Node, inputs: list[Value]) -> Replacement:
            if node.op in WHILE_OPS and node.origin.name in looping:
                # Iterations that overlap could take each other's draws.
                return rewriter.copy(node, inputs, {**node.attrs, "parallel_iterations": 1})
            if not has_sequence(node.op, node.attrs):
                return None
            return rewriter.add(
                "EagerPyFunc",
                inputs,
                [value.type for value in node.outputs],
                token=self._callback(node, scope).token.encode(),
                Tout=tuple(value.dtype for value in node.outputs),
                _output_shapes=tuple(ShapeAttr.of(value.type.shape) for value in node.outputs),
            )

        return rewriter.run(visit)

    def _callback(self, node: Node, scope: str) -> tf_internals.Callback:
        # The name is the same whether or not a plan's shapes let it inline the op's branch.
        # A plan that tiles the draw has another op by that name, which draws only its key.
        key = scope + node.origin.name, node.attrs.get(DRAWN_IN), node.op, node.output.dtype
        if key not in self._callbacks:
            draw = functools.partial(_draw, _alone(node), node.device or self._device)
            dtypes = [tf.as_dtype(str(value.dtype)) for value in node.outputs]
            self._callbacks.setdefault(key, tf_internals.Callback(draw, dtypes))
        return self._callbacks[key]


def _alone(node: Node) -> Concrete:
    """The op as a function of operands of any shape."""
    builder = NodeBuilder()
    operands = [builder.parameter(TensorType(x.dtype, None)) for x in node.inputs]
    draw = builder.append(node.op, operands, node.attrs, [TensorType(v.dtype, None) for v in node.outputs])
    return runnable(builder.finish("draw", draw.outputs), is_compiled=False)


def _draw(function: Concrete, device: str, *operands: Tensor) -> Sequence[Any]:
    try:
        with tf.device(device or None):
            return tf_internals.call_on_this_thread(function, operands)  # which is one of the pool's
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(error.message) from None  # which the caller gets as an InvalidArgumentError
