"""Calls a function from an uncompiled graph in which its arguments' sizes are unknown.

The graph calls back into Python, which sees the sizes and the device, and plans for them. That is how
the short last batch of an iterator gets a plan of its own. A gradient is another such call. What it reads
of the forward pass travels through the graph in one variant tensor, and lives as long as that does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.autodiff import vectorized
from tf_xopt.autodiff.program import Program
from tf_xopt.autodiff.residuals import Key
from tf_xopt.autodiff.traces import Traced, Watched
from tf_xopt.frontends.refusals import sending_refusals
from tf_xopt.runtime import devices
from tf_xopt.runtime.generators import Generators
from tf_xopt.runtime.spread.calls import calling_on, in_turn
from tf_xopt.tf_internals import Tensor, placement, pool, tapes, vectorizing

Handles = Mapping[int, Tensor]  # by position, the eager handles among some operands


def call(
    traced: Traced, program_for: Callable[[Sequence[Tensor]], Program], inputs: list[Tensor]
) -> list[Tensor]:
    name = traced.source.concrete.graph.name
    tf.compat.v1.get_default_graph().mark_as_unsaveable(
        f"tf_xopt plans {name} in Python whenever it is called, as its sizes are unknown here. "
        "Give it max_unknown_dim, or arguments with full shapes."
    )
    return _Call(traced, program_for).emit((), inputs, tf_internals.eager_handles(inputs))[:-1]


class _Layout(NamedTuple):
    """Where a forward pass ran, and what it saved."""

    device: str
    keys: tuple[Key, ...]
    dtypes: list[tf.DType]


class _Call:
    """One call in a graph, and its derivatives. Each is named by what was watched on the way to it."""

    def __init__(self, traced: Traced, program_for: Callable[[Sequence[Tensor]], Program]) -> None:
        self._traced, self._program_for = traced, program_for
        self._generators_on = functools.cache(Generators)  # TensorFlow inlines a call, so each has its own
        self._differentiated: list[Watched] = []
        self._layouts: list[_Layout] = []

    def emit(self, path: tuple[Watched, ...], operands: list[Tensor], handles: Handles) -> list[Tensor]:
        """The saved values are the last result of the call itself, and the last operand of a derivative."""
        traced = functools.reduce(Traced.gradient, path, self._traced)
        models, count = tf_internals.flat_outputs(traced.source.concrete), len(operands) - bool(path)
        dtypes = [*(t.dtype for t in models), *[tf.variant] * (not path)]

        def run(*tensors: Tensor) -> list[Tensor]:
            with calling_on(traced.source.replicas):
                return self._backward(path, *tensors) if path else self._forward(*tensors)

        results = _call_back(run, operands, handles, dtypes)
        if not results:
            return results
        if traced.source.replicas:
            in_turn(results)
        call = results[0].op
        for result, model in zip(results, models):
            result.set_shape(model.shape)

        def backward(operands: Sequence[Tensor], upstream: Sequence[Any], watched: Watched) -> list[Any]:
            gradient, saved = traced.gradient(watched), operands[-1] if path else results[-1]
            if not path and watched not in self._differentiated:
                self._differentiated.append(watched)
            given = gradient.operands(operands[:count], results, upstream)
            found = self.emit(
                (*path, watched), [*given, saved], {**tf_internals.eager_handles(given), **handles}
            )
            return gradient.by_input(found)

        def symbolic(op: Any, *upstream: Any) -> list[Any]:
            return [*backward(op.inputs, upstream, (True,) * count), *[None] * bool(path)]

        def for_all(batch: vectorizing.Batch) -> list[Tensor]:
            batch = vectorized.with_handles(batch, handles)
            if not self._differentiated:
                return vectorized.all_at_once(traced, batch)
            return vectorized.one_by_one(lambda xs: self.emit(path, xs, handles), batch, results)

        tapes.set_gradient(call, symbolic)
        vectorizing.set_converter(call, for_all)
        if watched := tapes.watched(operands[:count]):
            outputs = results[: len(models)]
            tapes.record_call(outputs, operands[:count], lambda *up: backward(operands, up, watched))
        return results

    def _forward(self, *inputs: Tensor) -> list[Tensor]:
        program, device = self._program_for(inputs), placement.requested_device()
        keys = tuple(
            {key: None for watched in self._differentiated for key in program.derivative(watched).reads}
        )
        outputs, saved = program.run_saving(list(inputs), keys, self._generators_on(device))
        if not self._differentiated:
            return [*outputs, _nothing()]
        if (layout := _Layout(device, keys, [value.dtype for value in saved.values()])) not in self._layouts:
            self._layouts.append(layout)
        values = tf.raw_ops.OptionalFromValue(components=list(saved.values())) if saved else _nothing()
        index = tf.constant(self._layouts.index(layout), tf.int64)
        return [*outputs, tf.raw_ops.OptionalFromValue(components=[index, values])]

    def _backward(self, path: tuple[Watched, ...], *operands: Tensor) -> list[Tensor]:
        """It runs on the device of the forward pass, wherever it is asked for."""
        index, values = _contents(operands[-1], [tf.int64, tf.variant])
        device, keys, dtypes = self._layouts[int(index)]
        saved = dict(zip(keys, _contents(values, dtypes))) if keys else {}
        with devices.only_under(device):
            program = self._program_for(operands[: len(self._traced.source.concrete.graph.inputs)])
            derivative = functools.reduce(Program.derivative, path, program)
            return derivative.run(list(operands[:-1]), saved, self._generators_on(device))


@functools.cache
def _nothing() -> Tensor:
    return tf.raw_ops.OptionalNone()


def _contents(optional: Tensor, dtypes: list[tf.DType]) -> list[Tensor]:
    shapes = [tf.TensorShape(None)] * len(dtypes)
    return list(tf.raw_ops.OptionalGetValue(optional=optional, output_types=dtypes, output_shapes=shapes))


def _call_back(
    function: Callable[..., Any], inputs: list[Tensor], held: Handles, dtypes: list[tf.DType]
) -> list[Tensor]:
    """Like `tf.py_function`, but the function is called under the device that the graph runs on.

    An op has to be on the device of each variable that it is given, and a call does not. So the op is put in
    a call that takes the variables, for the order of updates and for gradients, and Python has their handles.
    """
    count = len(inputs)

    def on_its_device(beacon: Tensor, *passed: Tensor) -> Any:
        rest = iter(passed)
        with (
            tf.device(placement.device_of_handle(beacon)),
            tf_internals.stop_recording(),
            pool.called_back(),
            sending_refusals(),
        ):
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
