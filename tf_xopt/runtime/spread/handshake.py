"""Before a call, each worker tells the others what it is about to run. If they differ, all raise.

This is one collective, of one shape for all functions, so it completes whatever each worker was given.
"""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from tf_xopt import tf_internals
from tf_xopt.graph.extents import numbers
from tf_xopt.graph.ir import Graph, Value, behind_identities
from tf_xopt.graph.types import TensorType, known_dims
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.runtime.source import spec_of
from tf_xopt.runtime.spread.digests import digest
from tf_xopt.runtime.spread.replicas import Replicas, key_for
from tf_xopt.tf_internals import Tensor

_TEXT_BYTES, _MOST_CHARACTERS = 2**13, 300
_MOST_SAMPLED, _SAMPLES = 64, 8
# Of the largest sample. What each worker has computed by itself may differ by its rounding.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2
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
        self._statement = statement
        parameters = graph.parameters if graph else []
        self._sampled = _to_sample(graph) if graph else {}
        self._names = [parameters[i].node.origin.name for i in self._sampled]
        like = [(spec_of(parameters[i].type), None) for i in self._sampled]
        self._function = tf_internals.build_function(
            "xopt_handshake", like, lambda inputs: ([self._gathered(replicas, inputs)], []), False
        )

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

    def rows(self, operands: Sequence[Tensor]) -> Tensor:
        """One for each worker."""
        return tf_internals.call_raw(self._function, [operands[i] for i in self._sampled])[0]

    def check(self, rows: np.ndarray) -> None:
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
            raise ValueError(f"tf_xopt: {self._statement.function}: {problem}")

    def _gathered(self, replicas: Replicas, inputs: Sequence[Tensor]) -> Tensor:
        text = np.frombuffer(json.dumps(self._statement).encode().ljust(_TEXT_BYTES), np.int64)
        samples = [_samples(x, type) for x, type in zip(inputs, self._sampled.values())]
        blank = tf.zeros([_SAMPLES * (_MOST_SAMPLED - len(samples))], tf.float64)
        with tf.device("/device:CPU:0"):
            return tf.raw_ops.CollectiveGatherV2(
                input=tf.concat([text, tf.bitcast(tf.concat([*samples, blank], 0), tf.int64)], 0)[None],
                group_size=replicas.workers,
                group_key=key_for("workers", replicas.workers),
                instance_key=key_for("handshake", replicas.workers),
                ordering_token=[],
                timeout_seconds=replicas.timeout,
            )

    def _different_values(self, ours: np.ndarray, theirs: np.ndarray, worker: int) -> str:
        pairs = zip(ours.reshape(-1, _SAMPLES), theirs.reshape(-1, _SAMPLES))
        for name, type, (a, b) in zip(self._names, self._sampled.values(), pairs):
            share = _HALF_TOLERANCE if type.dtype.is_half else _TOLERANCE * type.dtype.is_inexact
            if np.array_equal(a, b, equal_nan=True):
                continue
            if not np.allclose(a, b, 0, share * np.abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True):
                return (
                    f"the workers have different values in {name!r} ({type}): worker {worker}'s are not "
                    "worker 0's. Every worker must pass the whole inputs, and variables must start equal, as "
                    "they do if they are made under strategy.scope()"
                )
        return ""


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


def _to_sample(graph: Graph) -> dict[int, TensorType]:
    """By position: the tensors, and those variables that the graph too reads whole."""
    read = {behind_identities(node.inputs[0]) for node in graph.nodes if node.op == "ReadVariableOp"}
    types = {i: x.type.holds if x in read else x.type for i, x in enumerate(graph.parameters)}
    used = {i for i, x in enumerate(graph.parameters) if graph.consumers[x]}
    plain = [
        (i, type)
        for i, type in types.items()
        if i in used
        and type
        and type.dtype.is_plain
        and tf.TensorShape(known_dims(type.shape)).num_elements()
    ]
    return dict(plain[:_MOST_SAMPLED])


def _samples(x: Tensor, type: TensorType) -> Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=x, dtype=str(type.dtype)) if x.dtype == tf.resource else x
    size = int(np.prod(numbers(type.shape or ()), dtype=np.int64))
    # Steps of the golden ratio fall in no one column.
    positions = [int(size * (step * 0.6180339887 % 1)) for step in range(_SAMPLES)]
    picked = tf.gather(tf.reshape(value, [-1]), tf.constant(positions, tf.int64))
    return tf.cast(tf.math.real(picked) if type.dtype.is_complex else picked, tf.float64)
