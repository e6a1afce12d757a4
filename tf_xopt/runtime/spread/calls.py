"""Makes a worker's calls one at a time, each after a handshake, and undoes one that is cut short."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tf_xopt.graph.ir import Graph
from tf_xopt.passes.replicas.order import reserved_parameters
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.runtime.spread.handshake import Handshake
from tf_xopt.runtime.spread.replicas import Replicas
from tf_xopt.tf_internals import Tensor, compiler, stop_recording

Call = Callable[[], list[Tensor]]
INSIDE_RUN = (
    "tf_xopt: a function with a strategy spreads one call over all replicas, so call it outside "
    "strategy.run. For data-parallel work inside strategy.run, leave out strategy="
)
_lock = threading.RLock()


class _Thread(threading.local):
    handshakes = 0  # that it has started


_thread = _Thread()


class SpreadCall:
    """For one plan."""

    def __init__(self, replicas: Replicas, graph: Graph, options: Options) -> None:
        self._device = replicas.devices[0]
        self._handshake = Handshake.of_plan(replicas, graph, options) if replicas.workers > 1 else None
        self._reserved = {i: graph.parameters[i].type.holds for i in reserved_parameters(graph)}

    def __call__(self, call: Call, operands: list[Tensor]) -> list[Tensor]:
        # A compiled function can only run where its variables are.
        has_variables = any(x.dtype == tf.resource for x in operands)
        with contextlib.nullcontext() if has_variables else tf.device(self._device):
            if tf.executing_eagerly():
                return self._eagerly(call, operands)
            return in_turn(lambda: self._in_graph(call, operands))

    def _eagerly(self, call: Call, operands: list[Tensor]) -> list[Tensor]:
        with _lock, stop_recording():
            if self._handshake:
                _thread.handshakes += 1
                self._handshake.check(self._handshake.rows(operands).numpy())
            old = [
                (operands[i], tf.raw_ops.ReadVariableOp(resource=operands[i], dtype=str(type.dtype)))
                for i, type in self._reserved.items()
                if type
            ]
            try:
                return call()
            except tf.errors.OpError:
                for handle, value in old:
                    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
                raise

    def _in_graph(self, call: Call, operands: list[Tensor]) -> list[Tensor]:
        if not (handshake := self._handshake):
            return call()

        def check(rows: np.ndarray) -> bool:
            handshake.check(rows)
            return True

        with stop_recording():
            agreed = tf.numpy_function(check, [handshake.rows(operands)], tf.bool)
        with tf.control_dependencies([agreed]):
            return call()


def in_turn(call: Call) -> list[Tensor]:
    """Adds a call to a graph between two writes of one variable, whose order TensorFlow then keeps."""
    graph = tf.compat.v1.get_default_graph()

    def write() -> Tensor:
        with tf.device(None), stop_recording():
            return tf.raw_ops.AssignVariableOp(resource=_turn(), value=False)

    with tf.control_dependencies([write()]):
        results = call()
    with tf.control_dependencies([results[0].op if results else graph.get_operations()[-1]]):
        write()
    return results


@functools.cache
def _turn() -> Tensor:
    with tf.init_scope(), tf.device("/device:CPU:0"):
        return compiler.new_variable(tf.constant(False))


@contextlib.contextmanager
def calling_on(replicas: Replicas | None) -> Iterator[None]:
    """For around a call. If it fails before its handshake, the other workers are told, and do not wait."""
    if replicas and tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        raise ValueError(INSIDE_RUN)
    before = _thread.handshakes
    try:
        yield
    except Exception as error:
        if replicas and replicas.workers > 1 and _thread.handshakes == before:
            _thread.handshakes += 1
            with _lock, tf.init_scope(), contextlib.suppress(tf.errors.OpError):
                Handshake.of_failure(replicas, error).rows([])
        raise
