"""A traced function and the traces of its gradients. They serve for all sizes that the trace allows.

TensorFlow never differentiates a generated loop. A gradient is the unrewritten function's, traced
together with its forward pass, whose values it computes again.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.autodiff import residuals
from tf_xopt.autodiff.residuals import Backward, Key
from tf_xopt.graph.importer import Argument
from tf_xopt.graph.ir import SIZED_BY_DATA, Graph
from tf_xopt.runtime.source import Source
from tf_xopt.tf_internals import Concrete, Tensor, is_inexact, tapes

Watched = tuple[bool, ...]  # for each input, whether its gradient is wanted
# Calls another traced function on flat tensors, planned with the same options.
CallPlanned = Callable[[Concrete, list[Tensor]], list[Tensor]]


class Traced:
    """`order` counts how often the user's function was differentiated to give this one."""

    order = 0

    def __init__(self, source: Source, call_planned: CallPlanned = tf_internals.call_stock_flat) -> None:
        self.source, self.call_planned = source, call_planned
        concrete = source.concrete
        first = len(concrete.graph.inputs) - len(concrete.captured_inputs)
        self.captured: Mapping[int, Tensor] = dict(enumerate(concrete.captured_inputs, first))
        # Differentiating a graph changes it, so only one thread may do so.
        self.lock = threading.RLock()
        self._gradients: dict[Watched, Gradient] = {}

    def gradient(self, watched: Watched) -> Gradient:
        if watched not in self._gradients:
            with self.lock:
                self._gradients[watched] = self._gradients.get(watched) or Gradient(self, watched)
        return self._gradients[watched]


class Gradient(Traced):
    """Takes a function's inputs, the gradients of its outputs, and what custom gradients capture besides."""

    def __init__(self, forward: Traced, watched: Watched) -> None:
        concrete, is_compiled = forward.source.concrete, forward.source.is_compiled
        parameters, results = list(concrete.graph.inputs), tf_internals.flat_outputs(concrete)
        self.flowing = [i for i, t in enumerate(results) if is_inexact(t.dtype)]
        wanted = [i for i, t in enumerate(parameters) if watched[i] and tf_internals.is_differentiable(t)]
        self._structure: list[Any] = [None] * len(parameters)

        def body(placeholders: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
            inputs, upstream = placeholders[: len(parameters)], placeholders[len(parameters) :]
            with tf_internals.standing_for([(x, inputs[i]) for i, x in forward.captured.items()]):
                with tf.name_scope(residuals.FORWARD):
                    outputs = tf_internals.call_stock_flat(concrete, inputs)
                if self.flowing and wanted:
                    targets, sources = [outputs[i] for i in self.flowing], [inputs[i] for i in wanted]
                    for position, gradient in zip(wanted, tf.gradients(targets, sources, upstream)):
                        self._structure[position] = gradient
            return [t for t in tf.nest.flatten(self._structure, expand_composites=True) if t is not None], []

        like = [(tf.TensorSpec(tensor.shape, tensor.dtype), tensor) for tensor in parameters]
        like += [(_any_size_of(results[i]), None) for i in self.flowing]
        with tapes.for_xla(concrete) if is_compiled else contextlib.nullcontext():
            traced = tf_internals.build_function(f"{concrete.graph.name}_gradient", like, body, is_compiled)
        super().__init__(Source(traced, is_compiled, replicas=forward.source.replicas), forward.call_planned)
        self.order, self.lock = forward.order + 1, forward.lock
        self.captured = {**forward.captured, **self.captured}
        self.connected = [i for i, gradient in enumerate(self._structure) if gradient is not None]

    def arguments(self, forward: Sequence[Argument], graph: Graph) -> list[Argument]:
        """What is known of the parameters, where the forward function is this graph of these arguments."""
        parameters = self.source.concrete.graph.inputs
        captures = self.source.arguments(parameters, {})[len(forward) + len(self.flowing) :]
        # The graph's types name the open sizes, and so tell which of them the gradients share.
        inputs = [
            Argument(value.type, argument.contents) for argument, value in zip(forward, graph.parameters)
        ]
        return [*inputs, *(Argument(graph.outputs[i].type) for i in self.flowing), *captures]

    def backward(
        self, arguments: Sequence[Argument], saved: Collection[Key], has_variables: bool = False
    ) -> Backward | None:
        """The graph to plan, which reads some of these saved values. None if they are not enough.

        With `has_variables` it may read any variable's value too. It then looks up again what the forward
        pass looked up in a variable, or in a table where the size depends on data.
        """
        joint = self.source.graph(arguments)
        backward = residuals.backward_part(
            residuals.with_gathers_as_reads(joint) if has_variables else joint,
            self.order,
            lambda key: key in saved or (has_variables and key.variable >= 0),
            lambda node: has_variables and node.op == "LookupTableFindV2" and not node.output.is_static,
        )
        for parameter in backward.graph.parameters[len(self._structure) :] if backward else ():
            if parameter.dtype.is_plain and not parameter.is_static:
                parameter.node.attrs = {SIZED_BY_DATA: True}
        return backward

    def operands(
        self, inputs: Sequence[Tensor], outputs: Sequence[Any], upstream: Sequence[Any]
    ) -> list[Tensor]:
        """`outputs` may be given as specs."""

        def zeros(like: Any) -> Tensor:
            return tf.zeros(like.shape if like.shape.is_fully_defined() else tf.shape(like), like.dtype)

        given = [
            zeros(outputs[i]) if upstream[i] is None else tf.convert_to_tensor(upstream[i])
            for i in self.flowing
        ]
        if captures := self.source.concrete.captured_inputs:
            tf_internals.note_call(self.source.concrete)
        return [*inputs, *given, *captures]

    def by_input(self, results: Sequence[Any]) -> list[Any]:
        """From the flat results to each input's gradient: a tensor, indexed slices or None."""
        remaining, leaves = iter(results), tf.nest.flatten(self._structure, expand_composites=True)
        flat = [None if leaf is None else next(remaining) for leaf in leaves]
        return list(tf.nest.pack_sequence_as(self._structure, flat, expand_composites=True))


def _any_size_of(result: Tensor) -> tf.TensorSpec:
    """A trace's word on a size can be false."""
    return tf.TensorSpec(None if result.shape.rank is None else [None] * result.shape.rank, result.dtype)
