"""Calls a function from an uncompiled graph in which its arguments' sizes are unknown.

The graph calls back into Python, which sees the sizes and the device, and plans for them. That is how
the short last batch of an iterator gets a plan of its own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.autodiff.program import Program, Pullback
from tf_xopt.frontends.refusals import raising_refusals as raising_refusals
from tf_xopt.frontends.refusals import sending_refusals
from tf_xopt.runtime.generators import Generators
from tf_xopt.tf_internals import Concrete, Tensor, placement, tapes

# A forward pass whose gradient never runs must not keep its values for ever.
_MOST_PENDING = 1024


def call(
    concrete: Concrete, program_for: Callable[[Sequence[Tensor]], Program], inputs: list[Tensor]
) -> list[Tensor]:
    models = tf_internals.flat_outputs(concrete)
    wanted = [False] * len(inputs)  # filled in if the graph is differentiated
    pending: dict[int, Pullback] = {}
    tickets = itertools.count()
    generators_on = functools.cache(Generators)  # TensorFlow inlines a call, so each has its own

    def forward(*tensors: Tensor) -> list[Tensor]:
        ticket, program = next(tickets), program_for(tensors)
        generators = generators_on(placement.requested_device())
        with tf_internals.stop_recording():
            if not any(wanted):
                return [*program(list(tensors), {}, generators), ticket]
            outputs, pending[ticket] = program.with_pullback(list(tensors), {}, tuple(wanted), generators)
        pending.pop(ticket - _MOST_PENDING, None)
        return [*outputs, ticket]

    *outputs, ticket = _call_back(forward, inputs, [*(t.dtype for t in models), tf.int64])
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
        results = _call_back(backward, operands, [_gradient_dtype(parameters[i]) for i in positions])
        if results:
            tapes.set_gradient(results[0].op, _refuse)
            tapes.record_call(results, [*operands, *inputs], _refuse)
        for position, result in zip(positions, results):
            if parameters[position].dtype != tf.resource:
                result.set_shape(inputs[position].shape)
        return [dict(zip(positions, results)).get(i) for i in range(len(inputs))]

    tapes.set_gradient(ticket.op, lambda op, *upstream: gradient(upstream, [True] * len(inputs)))
    if watched := tapes.watched(inputs):
        tapes.record_call(outputs, inputs, lambda *upstream: gradient(upstream, watched))
    return outputs


def _call_back(function: Callable[..., Any], inputs: list[Tensor], dtypes: list[tf.DType]) -> list[Tensor]:
    """Like `tf.py_function`, but the function is called under the device that the graph runs on.

    An op has to be on the device of each variable that it is given, and a call does not. So the op is put in
    a call that takes the variables, for the order of updates and for gradients, and Python has their handles.
    """
    held = {i: t for i, t in enumerate(inputs) if t.dtype == tf.resource and not tf.is_symbolic_tensor(t)}
    count = len(inputs)

    def on_its_device(beacon: Tensor, *passed: Tensor) -> Any:
        rest = iter(passed)
        with tf.device(placement.device_of_handle(beacon)), sending_refusals():
            return function(*(held[i] if i in held else next(rest) for i in range(count)))

    def body(parameters: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
        # A handle names the device that made it. No variable is ever behind this one.
        beacon = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="xopt_beacon")
        passed = [tensor for i, tensor in enumerate(parameters) if i not in held]
        results = tf.py_function(on_its_device, [beacon, *passed], dtypes, "xopt")
        return results, [results[0].op]

    if not dtypes:
        return []
    like = [(tf.TensorSpec(tensor.shape, tensor.dtype), None) for tensor in inputs]
    results = tf_internals.call_raw(tf_internals.build_function("xopt", like, body, False), inputs)
    tf_internals.mark_as_writing(results[0].op)
    return results


def _gradient_dtype(parameter: Tensor) -> Any:
    held = tf_internals.variable_type(parameter) if parameter.dtype == tf.resource else None
    dtype = tf.as_dtype(held[0]) if held else parameter.dtype
    return dtype if dtype.is_floating or dtype.is_complex else None


def _refuse(*_: Any) -> None:
    raise NotImplementedError(
        "tf_xopt: a second derivative through a call needs the sizes of its arguments. "
        "Give the enclosing tf.function full shapes, or make it a tf_xopt.function"
    )
