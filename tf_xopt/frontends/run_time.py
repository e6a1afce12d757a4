"""Calls a function from an uncompiled graph in which its arguments' sizes are unknown.

The graph calls back into Python, which sees the sizes and plans for them. That is how the short
last batch of an iterator gets a plan of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.autodiff.program import Program, Pullback
from tf_xopt.runtime.generators import Generators
from tf_xopt.tf_internals import Concrete, Tensor

# A forward pass whose gradient never runs must not keep its values for ever.
_MOST_PENDING = 1024


def call(
    concrete: Concrete, program_for: Callable[[Sequence[Tensor]], Program], inputs: list[Tensor]
) -> list[Tensor]:
    models = tf_internals.flat_outputs(concrete)
    wanted = [False] * len(inputs)  # filled in if the graph is differentiated
    pending: dict[int, Pullback] = {}
    tickets = itertools.count()
    generators = Generators()  # TensorFlow inlines a call, so each has its own

    def forward(*tensors: Tensor) -> list[Tensor]:
        ticket, program = next(tickets), program_for(tensors)
        with tf_internals.stop_recording():
            if not any(wanted):
                return [*program(list(tensors), {}, generators), ticket]
            outputs, pending[ticket] = program.with_pullback(list(tensors), {}, tuple(wanted), generators)
        pending.pop(ticket - _MOST_PENDING, None)
        return [*outputs, ticket]

    with tf_internals.stop_recording():
        *outputs, ticket = tf.py_function(forward, inputs, [*(t.dtype for t in models), tf.int64], "xopt")
    for output, model in zip(outputs, models):
        output.set_shape(model.shape)

    def gradient(upstream: Sequence[Any], watched: Sequence[bool]) -> list[Any]:
        parameters = concrete.graph.inputs
        positions = [i for i, t in enumerate(parameters) if watched[i] and _gradient_dtype(t)]
        given = [i for i, tensor in enumerate(upstream[: len(outputs)]) if tensor is not None]
        for position in positions:
            wanted[position] = True

        def backward(ticket: Tensor, *tensors: Tensor) -> list[Tensor]:
            by_output, inputs = dict(zip(given, tensors)), tensors[len(given) :]
            with tf_internals.stop_recording():
                found = pending[int(ticket)](*(by_output.get(i) for i in range(len(outputs))))
                del pending[int(ticket)]
                return [
                    tf_internals.zeros_like(x) if found[i] is None else tf.convert_to_tensor(found[i])
                    for i, x in zip(positions, inputs)
                ]

        operands = [
            ticket,
            *(tf.convert_to_tensor(upstream[i]) for i in given),
            *(inputs[i] for i in positions),
        ]
        with tf_internals.stop_recording():
            results = tf.py_function(backward, operands, [_gradient_dtype(parameters[i]) for i in positions])
        if results:
            tf_internals.set_gradient(results[0].op, _refuse)
            tf_internals.record_call(results, [*operands, *inputs], _refuse)
        for position, result in zip(positions, results):
            if parameters[position].dtype != tf.resource:
                result.set_shape(inputs[position].shape)
        return [dict(zip(positions, results)).get(i) for i in range(len(inputs))]

    tf_internals.set_gradient(ticket.op, lambda op, *upstream: gradient(upstream, [True] * len(inputs)))
    if watched := tf_internals.watched(inputs):
        tf_internals.record_call(outputs, inputs, lambda *upstream: gradient(upstream, watched))
    return outputs


def _gradient_dtype(parameter: Tensor) -> Any:
    held = tf_internals.variable_type(parameter) if parameter.dtype == tf.resource else None
    dtype = tf.as_dtype(held[0]) if held else parameter.dtype
    return dtype if dtype.is_floating or dtype.is_complex else None


def _refuse(*_: Any) -> None:
    raise NotImplementedError(
        "tf_xopt: a second derivative through a call needs the sizes of its arguments. "
        "Give the enclosing tf.function full shapes, or make it a tf_xopt.function"
    )
