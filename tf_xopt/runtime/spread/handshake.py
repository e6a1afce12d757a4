"""Before a call, each worker tells the others what it is about to run. If they differ, all raise.

This is one collective, of one shape for all functions, so it completes whatever each worker was given.
"""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from tf_xopt.graph.ir import Graph, Value
from tf_xopt.graph.types import known_dims
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.runtime.spread.digests import digest
from tf_xopt.runtime.spread.replicas import Replicas, key_for
from tf_xopt.runtime.spread.samples import MOST_SAMPLED, SAMPLES, samples_of
from tf_xopt.runtime.spread.watchdog import watchdog
from tf_xopt.tf_internals import Tensor

_TEXT_BYTES, _MOST_CHARACTERS = 2**13, 300
_PRIVATE_OPTIONS = ("dump_to", "device", "strict")


class Statement(NamedTuple):
    worker: int
    failure: str = ""  # why this worker will not make the call at all
    function: str = ""
    options: str = ""
    shapes: str = ""
    digests: Sequence[str] = ()  # of all the shapes, and of the plan


class Handshake:
    """For one plan, or for a failure."""

    def __init__(self, replicas: Replicas, statement: Statement, graph: Graph | None = None) -> None:
        self._replicas, self._statement = replicas, statement
        self._sampled = samples_of(graph) if graph else {}
        self.problem = ""  # the last that was found

    @staticmethod
    def of_plan(replicas: Replicas, graph: Graph, options: Options) -> Handshake:
        shared = Options()
        shared.CopyFrom(options)
        for name in _PRIVATE_OPTIONS:
            shared.ClearField(name)
        shapes = ", ".join(map(_shape, graph.parameters))
        statement = Statement(
            replicas.worker,
            function=_short(graph.name),
            options=text_format.MessageToString(shared),
            shapes=_short(shapes),
            digests=(str(key_for(shapes)), digest(graph)),
        )
        return Handshake(replicas, statement, graph)

    @staticmethod
    def of_failure(replicas: Replicas, error: Exception) -> Handshake:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
        cause = lines[-1] if lines[0].startswith("in user code") else lines[0]
        return Handshake(replicas, Statement(replicas.worker, _short(f"{type(error).__name__}: {cause}")))

    def add(self, operands: Sequence[Tensor]) -> None:
        """Adds the handshake to a graph. Its last op fails if the workers differ."""
        timeout = self._replicas.timeout
        problem = f"not all workers have called {self._statement.function} within {timeout:g} s"
        with tf.control_dependencies(self._timed(lambda: watchdog.waiting(timeout, problem))):
            rows = gathered(self._row([operands[i] for i in self._sampled]), self._replicas, "handshake")
        with tf.device("/device:CPU:0"):
            tf.numpy_function(self._check, [rows], tf.bool)

    def add_end(self) -> None:
        """Adds what must follow the call."""
        self._timed(watchdog.resting)

    def _timed(self, tell_watchdog: Callable[[], None]) -> list[Tensor]:
        with tf.device("/device:CPU:0"):
            return [tf.numpy_function(tell_watchdog, [], [])] if self._replicas.timeout else []

    def _check(self, rows: np.ndarray) -> bool:
        """There is a row for each worker."""
        watchdog.resting()
        texts, samples = rows[:, : _TEXT_BYTES // 8], rows[:, _TEXT_BYTES // 8 :].view(np.float64)
        statements = [Statement(*json.loads(text.tobytes())) for text in texts]
        (chief, first), *others = sorted(zip(statements, samples), key=lambda pair: pair[0].worker)
        problems = (
            *(
                f"worker {s.worker} could not make the call, with {s.failure}"
                for s in statements
                if s.failure
            ),
            *(_difference(chief, other) for other, _ in others),
        )
        problem = next(filter(None, problems), "")
        for other, theirs in others:
            problem = problem or self._different_values(first, theirs, other.worker)
        if problem:
            self.problem = f"tf_xopt: {self._statement.function}: {problem}"
            raise ValueError(self.problem)
        if self._replicas.timeout:
            watchdog.running(self._replicas)
        return True

    def _row(self, inputs: Sequence[Tensor]) -> Tensor:
        text = np.frombuffer(json.dumps(self._statement).encode().ljust(_TEXT_BYTES), np.int64)
        samples = [sample.taken_from(x) for x, sample in zip(inputs, self._sampled.values())]
        blank = tf.zeros([SAMPLES * (MOST_SAMPLED - len(samples))], tf.float64)
        return tf.concat([text, tf.bitcast(tf.concat([*samples, blank], 0), tf.int64)], 0)

    def _different_values(self, ours: np.ndarray, theirs: np.ndarray, worker: int) -> str:
        for sample, a, b in zip(
            self._sampled.values(), ours.reshape(-1, SAMPLES), theirs.reshape(-1, SAMPLES)
        ):
            if not sample.agree(a, b):
                return (
                    f"the workers have different values in {sample.name!r} ({sample.type}): worker "
                    f"{worker}'s are not worker 0's. Every worker must pass the whole inputs, and variables "
                    "must start equal, as they do if they are built under strategy.scope()"
                )
        return ""


def gathered(row: Tensor, replicas: Replicas, purpose: str) -> Tensor:
    """Each worker's vector, in a matrix."""
    with tf.device("/device:CPU:0"):
        return tf.raw_ops.CollectiveGatherV2(
            input=row[None],
            group_size=replicas.workers,
            group_key=key_for("workers", replicas.workers),
            instance_key=key_for(purpose, replicas.workers),
            ordering_token=[],
        )


def _difference(chief: Statement, other: Statement) -> str:
    def told(what: str, ours: str, theirs: str) -> str:
        return (
            f"the workers {what}. Worker 0 has {ours or 'none'}, and worker {other.worker} {theirs or 'none'}"
        )

    if chief.failure or other.failure:
        return ""
    if chief.function != other.function and chief.digests != other.digests:
        return told("called different functions", chief.function, other.function)
    if chief.digests[0] != other.digests[0]:
        return told("got different shapes", chief.shapes, other.shapes)
    if chief.options != other.options:
        ours, theirs = (set(statement.options.splitlines()) for statement in (chief, other))
        return told(
            "got different options", ", ".join(sorted(ours - theirs)), ", ".join(sorted(theirs - ours))
        )
    if chief.digests[1] != other.digests[1]:
        return (
            f"the workers made different plans: worker {other.worker}'s is not worker 0's. They need the "
            "same code, constants and Python arguments, the same kind of device, the same releases of "
            "TensorFlow and tf_xopt, and a memory_limit if their memories differ"
        )
    return ""


def _short(text: str) -> str:
    return textwrap.shorten(text, _MOST_CHARACTERS) if " " in text else text[:_MOST_CHARACTERS]


def _shape(parameter: Value) -> str:
    type = parameter.type.holds or parameter.type
    contents = "" if parameter.contents is None else f" = {parameter.contents.tolist()}"
    return f"{type.dtype}{list(known_dims(type.shape) or ())}{contents}"
