"""Makes a plan's calls one at a time, each after a handshake, and undoes one that is cut short."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.graph.ir import Graph
from tf_xopt.passes.replicas.order import reserved_parameters
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.rules.exchanges import has_exchanges
from tf_xopt.runtime.spread.digests import digest
from tf_xopt.runtime.spread.handshake import Handshake, gathered
from tf_xopt.runtime.spread.replicas import Replicas
from tf_xopt.runtime.spread.watchdog import waiting_at_most, watchdog
from tf_xopt.tf_internals import Concrete, Tensor, pool, strategies

INSIDE_RUN = (
    "tf_xopt: a function with a strategy spreads one call over all replicas, so call it outside "
    "strategy.run. For data-parallel work inside strategy.run, leave out strategy="
)
_NO_THREAD = (
    "calls with unknown sizes hold all of TensorFlow's threads, and its replicas need another. Give the "
    "enclosing tf.function full shapes, or raise tf.config.threading.set_inter_op_parallelism_threads"
)
_UNSAVEABLE = (
    "was traced into this concrete function with its strategy's collectives. Save the tf.function itself, "
    "which is then traced for one device"
)
_GRACE_SECONDS = 20  # for the other workers to fail as this one did, if the strategy has no timeout


class _Thread(threading.local):
    handshakes = 0  # that it has started


_thread = _Thread()


class SpreadCall:
    """For one plan. With `is_alone`, no thread but the caller's is free to run it."""

    def __init__(self, replicas: Replicas, graph: Graph, options: Options) -> None:
        self._replicas, self._name, self._has_exchanges = replicas, graph.name, has_exchanges(graph)
        self._plan = digest(graph) if self._has_exchanges else ""
        self._handshake = Handshake.of_plan(replicas, graph, options) if replicas.workers > 1 else None
        held = {i: graph.parameters[i].type.holds for i in reserved_parameters(graph)}
        self._reserved = {i: str(type.dtype) for i, type in held.items() if type}
        self._lock = threading.RLock()  # for eager calls
        self._is_guarded = bool(self._handshake or self._has_exchanges)

    def guarded(self, function: Concrete, is_alone: bool) -> Concrete:
        """What to call in place of the plan's own function."""
        if is_alone and self._has_exchanges and len(self._replicas.devices) > 1:
            raise RuntimeError(f"tf_xopt: {self._name}: {_NO_THREAD}")
        if not self._is_guarded:
            return function
        return _guarded(self._name, self._plan, self._handshake, function, is_alone)

    def __call__(
        self, call: Callable[[], list[Tensor]], operands: list[Tensor], is_alone: bool
    ) -> list[Tensor]:
        # A compiled function can only run where its variables are.
        has_variables = any(x.dtype == tf.resource for x in operands)
        with contextlib.nullcontext() if has_variables else tf.device(self._replicas.devices[0]):
            if not self._is_guarded:
                return call()
            if not tf.executing_eagerly():
                tf.compat.v1.get_default_graph().mark_as_unsaveable(f"tf_xopt: {self._name} {_UNSAVEABLE}")
                return in_turn(call())
            # The lock's holder may be waiting for this very thread.
            if not self._lock.acquire(blocking=not is_alone):
                raise RuntimeError(f"tf_xopt: {self._name}: {_NO_THREAD}")
            try:
                return self._all_or_nothing(call, operands)
            finally:
                self._lock.release()

    def _all_or_nothing(self, call: Callable[[], list[Tensor]], operands: list[Tensor]) -> list[Tensor]:
        with tf_internals.stop_recording():
            old = {
                i: tf.raw_ops.ReadVariableOp(resource=operands[i], dtype=t) for i, t in self._reserved.items()
            }
        _thread.handshakes += 1
        try:
            return call()
        except tf.errors.OpError as error:
            watchdog.resting()
            for i, value in old.items():
                tf.raw_ops.AssignVariableOp(resource=operands[i], value=value)
            if self._handshake and (problem := self._handshake.problem) and problem in error.message:
                raise ValueError(problem) from None
            if self._handshake and self._has_exchanges:
                _meet_after_failure(self._replicas)
            raise


def _meet_after_failure(replicas: Replicas) -> None:
    """If the call failed on all workers, they can go on. If not, the others must not wait for this one."""
    meeting = tf_internals.build_function(
        "failure", [], lambda _: ([gathered(tf.zeros([1], tf.int64), replicas, "failure")], []), False
    )
    seconds = replicas.timeout or _GRACE_SECONDS
    with waiting_at_most(seconds, f"a call failed on worker {replicas.worker} alone"):
        _call_quietly(meeting)


def _call_quietly(function: Concrete) -> None:
    """While another error is being raised."""
    call = tf_internals.call_on_this_thread if pool.is_called_back() else tf_internals.call_raw
    with tf.init_scope(), contextlib.suppress(tf.errors.OpError):
        call(function, [])


def _guarded(
    name: str, plan: str, handshake: Handshake | None, function: Concrete | None, is_alone: bool
) -> Concrete:
    """The calls of one plan share their collectives' keys, as all handshakes do, so they must take turns."""

    def body(inputs: list[Tensor]) -> tuple[Sequence[Tensor], list[Any]]:
        with _holding(f"xopt_plan_{plan}") if plan else contextlib.nullcontext():
            if handshake:
                with _holding("xopt_handshake"):
                    handshake.add(inputs)
            with tf.control_dependencies([_last_op()] if handshake else []):
                results = tf_internals.call_raw(function, inputs) if function else []
            if handshake:
                with tf.control_dependencies([_last_op()]):
                    handshake.add_end()
        return results, [_last_op()]

    like = [(tf.TensorSpec.from_tensor(x), x) for x in (function.graph.inputs if function else ())]
    # Inlined into a caller's lowered loop or branch, its collectives could hang.
    return tf_internals.build_function(name, like, body, False, is_inlined=is_alone)


@contextlib.contextmanager
def _holding(mutex: str) -> Iterator[None]:
    """For around a chain of ops. The lock is also given up if one of them fails."""
    with tf.device("/device:CPU:0"):
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=mutex))
    with tf.control_dependencies([lock]):
        yield
    with tf.control_dependencies([_last_op()]), tf.device("/device:CPU:0"):
        tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)


def in_turn(results: list[Tensor]) -> list[Tensor]:
    """Has the call that was just added to a graph run after the earlier ones, as it will on all workers."""
    strategies.keep_in_turn(results[0].op if results else _last_op())
    return results


def _last_op() -> Any:
    return tf.compat.v1.get_default_graph().get_operations()[-1]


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
            _call_quietly(_guarded("failure", "", Handshake.of_failure(replicas, error), None, is_alone=True))
        raise
