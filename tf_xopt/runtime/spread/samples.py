"""A few entries of a call's inputs, by which workers notice that they were not given the same."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_xopt.graph.ir import Graph
from tf_xopt.graph.types import TensorType, known_dims
from tf_xopt.rules import variables
from tf_xopt.tf_internals import Tensor

MOST_SAMPLED, SAMPLES = 64, 8
# What each worker has computed by itself may differ by its rounding: by this share of an entry, and for an
# entry that has all but cancelled, by a hundredth of that share of the largest.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2
_GOLDEN_STEP = 0.6180339887  # its multiples fall in no one column


class Sample(NamedTuple):
    name: str
    type: TensorType
    is_read_in_parts: bool  # if so, to read all of the variable would copy it

    def taken_from(self, x: Tensor) -> Tensor:
        shape, dtype = known_dims(self.type.shape), str(self.type.dtype)
        size = tf.TensorShape(shape).num_elements()
        steps = np.arange(SAMPLES)
        positions = steps % size if size <= SAMPLES else (size * (steps * _GOLDEN_STEP % 1)).astype(np.int64)
        if self.is_read_in_parts:
            indices = np.stack(np.unravel_index(positions, tf.TensorShape(shape).as_list()), 1)
            picked = tf.raw_ops.ResourceGatherNd(resource=x, indices=indices, dtype=dtype)
        else:
            value = tf.raw_ops.ReadVariableOp(resource=x, dtype=dtype) if x.dtype == tf.resource else x
            picked = tf.gather(tf.reshape(value, [-1]), positions)
        return tf.cast(tf.math.real(picked) if self.type.dtype.is_complex else picked, tf.float64)

    def agree(self, a: np.ndarray, b: np.ndarray) -> bool:
        share = _HALF_TOLERANCE if self.type.dtype.is_half else _TOLERANCE * self.type.dtype.is_inexact
        largest = np.abs(a[np.isfinite(a)]).max(initial=0)
        return bool(np.allclose(a, b, share, share / 100 * largest, equal_nan=True))


def samples_of(graph: Graph) -> dict[int, Sample]:
    """By position, for the first tensors and variables that the graph reads."""
    accesses = variables.accesses_in(graph)
    found: dict[int, Sample] = {}
    for position, x in enumerate(graph.parameters):
        how = accesses.get(x, variables.Access())
        type = x.type.holds if how.reads_whole or how.reads_parts else x.type
        is_numbers = type and type.dtype.is_plain and tf.TensorShape(known_dims(type.shape)).num_elements()
        if type and is_numbers and graph.consumers[x] and len(found) < MOST_SAMPLED:
            found[position] = Sample(x.node.origin.name, type, how.reads_parts and bool(type.shape))
    return found
