"""Plans sparse and ragged arguments for a few sizes, so that a changing count of ids does not recompile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_xopt.graph.extents import Bounded
from tf_xopt.tf_internals import Concrete, Tensor

_SMALLEST = 64


class Buckets:
    def __init__(self, concrete: Concrete) -> None:
        # For each argument, the positions of the tensors that have a row for each of its values.
        self._groups: list[tuple[list[int], tuple[int, ...] | None]] = []
        self.row_splits: list[int] = []  # positions of values that no plan should be made for
        position = 0
        for spec in tf.nest.flatten(concrete.structured_input_signature):
            if isinstance(spec, tf.SparseTensorSpec):
                self._groups.append(([position, position + 1], _dense_shape(spec)))
            elif isinstance(spec, tf.RaggedTensorSpec):
                self._groups.append(([position], None))
                self.row_splits += range(position + 1, position + 1 + spec.ragged_rank)
            position += len(tf.nest.flatten(spec, expand_composites=True)) * isinstance(spec, tf.TypeSpec)
        if position != len(concrete.graph.inputs) - len(concrete.captured_inputs):
            self._groups = []

    def __bool__(self) -> bool:
        return bool(self._groups)

    def sizes(self, inputs: Sequence[Tensor]) -> dict[int, int]:
        """By position. All arguments share the largest's bucket, or their combinations would multiply."""
        counts = [inputs[positions[0]].shape[0] for positions, _ in self._groups]
        if not counts or None in counts:
            return {}
        most = max(_SMALLEST, 1 << (max(counts) - 1).bit_length())
        return {position: most for positions, _ in self._groups for position in positions}

    def bounds(self, inputs: Sequence[Tensor]) -> Mapping[int, Bounded]:
        sizes, bounds = self.sizes(inputs), {}
        for positions, dense_shape in self._groups if sizes else ():
            bounds.update(dict.fromkeys(positions, Bounded(sizes[positions[0]], dense_shape)))
        return bounds


def _dense_shape(spec: Any) -> tuple[int, ...] | None:
    return tuple(spec.shape) if spec.shape.is_fully_defined() else None
