"""Some trips of a candidate, ready to be timed.

A generated loop is pure, so it is timed alone, on made-up operands. None of the user's data is touched
and no side effect is repeated.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.backends import Backend
from tf_xopt.graph.extents import numbers
from tf_xopt.graph.ir import Value
from tf_xopt.passes.context import Candidate
from tf_xopt.runtime.source import runnable

# By position. A loop's samples share them, so that taking turns needs no more memory than one sample does.
Operands = dict[int, tf_internals.Tensor]
_LEAST_TRIPS = 2


class Sample:
    """About this share of the trips. Equal shares spread the cost of starting a loop equally."""

    def __init__(self, candidate: Candidate, share: float, operands: Operands) -> None:
        self.facts, self._operands = candidate.facts, operands
        wanted = max(round(share * self.facts.trips), _LEAST_TRIPS)
        self._graph, self._trips, self.peak = candidate.sample(wanted)
        self.bytes = self.peak + sum(x.nbytes for x in (*self._graph.parameters, *self._graph.outputs))
        self._call: Callable[[], object] | None = None

    def seconds(self, backend: Backend) -> float:
        """For the whole loop, from one run on the current device. An untimed run comes before the first."""
        if self._call is None:
            for position, value in enumerate(self._graph.parameters):
                if position not in self._operands:
                    self._operands[position] = tf.constant(_made_up(value))
            function = runnable(self._graph, backend.is_compiled)
            self._call = functools.partial(tf_internals.call_raw, function, [*self._operands.values()])
            _timed(self._call)
        return _timed(self._call) * self.facts.trips / self._trips


def _timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    tf.test.experimental.sync_devices()
    return time.perf_counter() - start


def _made_up(value: Value) -> np.ndarray:
    """Zero is a valid position. A square matrix is made nearly the identity, as it may be solved with."""
    shape = numbers(value.shape)
    if not value.dtype.is_inexact:
        return np.zeros(shape, value.dtype.numpy)
    array: np.ndarray = np.random.default_rng(0).random(shape, np.float32)
    if value.rank > 1 and shape[-1] == shape[-2]:
        array = array / shape[-1] + np.eye(shape[-1], dtype=np.float32)
    return np.asarray(array, value.dtype.numpy)
