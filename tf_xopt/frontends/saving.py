"""What `tf.saved_model.save` gets of a function: its rewritten graph, with a gradient of its own."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.autodiff.program import planned
from tf_xopt.autodiff.stored import FIRST_ORDER_ONLY, NOT_ASKED, Backward, From, plan_stored
from tf_xopt.autodiff.traces import Traced
from tf_xopt.errors import XoptWarning
from tf_xopt.graph.importer import Argument
from tf_xopt.graph.ir import Graph
from tf_xopt.graph.subgraphs import has_loops
from tf_xopt.options import overlay
from tf_xopt.pipeline import Outcome
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.runtime.buffers import Caller
from tf_xopt.runtime.source import runnable
from tf_xopt.tf_internals import Concrete, Tensor, is_inexact


class SavedForm:
    """Of one trace, for one set of shapes."""

    def __init__(
        self, traced: Traced, arguments: Sequence[Argument], graph: Graph, options: Options, caller: Caller
    ) -> None:
        def plan(graph: Graph, options: Options) -> Outcome:
            return planned(graph, options, traced.source, caller, is_stored=True).outcome

        if not tf_internals.saves_custom_gradients():
            options = overlay(options, Options(store_gradients=False))
        self._source, self._captured, self._count = traced.source, traced.captured, len(graph.outputs)
        self._stored = plan_stored(graph, arguments, lambda: traced, plan, options)
        # As written, it would be compiled whole, and so would a gradient that is handed its loops' lists.
        would_fail = self._source.is_compiled and (has_loops(graph) or not self.is_compiled)
        self.is_rewritten = self._stored.is_worth_storing or would_fail
        if self.is_rewritten and self._stored.obstacle not in ("", NOT_ASKED):
            message = f"tf_xopt: {graph.name} is saved without a gradient: {self._stored.obstacle}"
            warnings.warn(message, XoptWarning, stacklevel=2)

    @property
    def is_compiled(self) -> bool:
        """Whether XLA can take all of it, and of its gradient."""
        backward = self._stored.backward
        return self._stored.forward.is_compiled and (backward is None or backward.outcome.is_compiled)

    @functools.cached_property
    def _forward(self) -> Concrete:
        return self._source.function(self._stored.forward)

    @functools.cached_property
    def _backward(self) -> Concrete:
        backward = cast(Backward, self._stored.backward)
        outcome, joint = backward.outcome, backward.gradient.source.concrete
        first = {From.INPUT: 0, From.CAPTURE: len(joint.graph.inputs) - len(joint.captured_inputs)}
        like = [
            joint.graph.inputs[first[kind] + i] if kind in first else None for kind, i in backward.operands
        ]
        function = runnable(outcome.graph, outcome.is_compiled, lender=joint, like=like)
        return _first_order_only(function) if backward.is_first_order else function

    @functools.cached_property
    def twin(self) -> Concrete:
        """With the original's structured signature and captures."""
        original = self._source.concrete

        def body(parameters: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
            return self(parameters, self._captured), _calls_with_effects()

        like = [(tf.TensorSpec(t.shape, t.dtype, t.op.name), t) for t in original.graph.inputs]
        return tf_internals.build_function(original.graph.name, like, body, self.is_compiled, original)

    def __call__(self, inputs: list[Tensor], captured: Mapping[int, Tensor] | None = None) -> list[Tensor]:
        """Adds a call to the current graph. `captured` has the tensors that some of the inputs stand for."""
        if not self.is_rewritten:
            return tf_internals.call_stock_flat(self._source.concrete, inputs)
        results = tf_internals.call_raw(self._forward, inputs)
        if self._stored.backward is None:
            return results
        handles = tf_internals.eager_handles([(captured or {}).get(i, x) for i, x in enumerate(inputs)])
        return self._with_gradient(self._stored.backward, inputs, results, handles)

    def _with_gradient(
        self, backward: Backward, inputs: list[Tensor], results: list[Tensor], handles: dict[int, Tensor]
    ) -> list[Tensor]:
        gradient, outputs = backward.gradient, results[: self._count]

        @functools.cache
        def value(position: int) -> Tensor:
            if (x := inputs[position]).dtype != tf.resource:
                return tf.identity(x)
            dtype, _ = tf_internals.variable_type(self._source.concrete.graph.inputs[position]) or (
                None,
                None,
            )
            return tf.raw_ops.ReadVariableOp(resource=x, dtype=dtype)

        def operand(kind: From, i: int) -> Tensor | None:
            if kind is From.SAVED:
                return tf.stop_gradient(results[i])
            if kind is From.CAPTURE:
                return gradient.source.concrete.captured_inputs[i]
            if kind is From.INPUT and inputs[i].dtype == tf.resource:
                return handles.get(i, inputs[i])
            return None if kind is From.UPSTREAM else value(i)

        operands = [operand(*each) for each in backward.operands]

        def pullback(*upstream: Tensor) -> list[Any]:
            given = [upstream[i] if x is None else x for x, (_, i) in zip(operands, backward.operands)]
            found = gradient.by_input(tf_internals.call_stock_flat(self._backward, given))
            return [found[i] for i in gradient.connected]

        # Saving looks for custom gradients only in the functions that the graph already has.
        self._backward.add_to_graph()
        return _linked(outputs, list(map(value, gradient.connected)), pullback)


def _linked(outputs: list[Tensor], inputs: list[Tensor], pullback: Callable[..., Any]) -> list[Tensor]:
    """The same outputs. The pullback goes from the gradients of those that have one to the inputs'."""
    flowing = [output for output in outputs if is_inexact(output.dtype)]
    linked = iter(
        tf.custom_gradient(lambda *_: (flowing, pullback))(*inputs)
        if inputs
        else map(tf.stop_gradient, flowing)
    )
    return [next(linked) if is_inexact(output.dtype) else output for output in outputs]


def _first_order_only(function: Concrete) -> Concrete:
    def body(parameters: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
        inputs = [x for x in parameters if is_inexact(x.dtype)]

        def refuse(*_: Tensor) -> list[Tensor]:
            failing = tf.strings.to_number(FIRST_ORDER_ONLY, tf.int32)  # XLA would drop an assertion
            shape = tf.range(failing)
            return [tf.ensure_shape(tf.fill(shape, tf.cast(failing, x.dtype)), x.shape) for x in inputs]

        return _linked(tf_internals.call_raw(function, parameters), inputs, refuse), _calls_with_effects()

    like = [(tf.TensorSpec(t.shape, t.dtype), t) for t in function.graph.inputs]
    return tf_internals.build_function(function.graph.name, like, body, is_compiled=False)


def _calls_with_effects() -> list[Any]:
    return [
        op for op in tf.compat.v1.get_default_graph().get_operations() if op.type == "StatefulPartitionedCall"
    ]
