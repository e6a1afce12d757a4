"""Tells from a tensor's shape whether it grows with a function's inputs, or with its weights."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Sequence

from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Graph, Value
from tf_xopt.graph.types import RESOURCE, TensorType
from tf_xopt.report import names

_MOST_AXES = 2
_NAME_WIDTH = 24


class Shapes:
    def __init__(self, graph: Graph) -> None:
        values = [value for node in graph.nodes for value in node.outputs]
        weights = [v for v in values if v.op == "ReadVariableOp" or (v.dtype == RESOURCE and v.type.holds)]
        self._weights = {tuple(sorted(_lengths(value.type))) for value in weights}
        # A length that a weight has is the model's to choose, unless it is that of the batch too.
        fixed = set(itertools.chain(*self._weights))
        self._axes: dict[int, str] = {}  # of the inputs, by the length that each gives a tensor
        folded: dict[int, str] = {}  # the same, where a reshape has joined an input's first axes
        for value in graph.parameters:
            shape = _lengths(value.type) if value.dtype.is_plain else []
            name = names.head(value.node.origin.name, _NAME_WIDTH)
            for axis, length in enumerate(shape):
                if length > 1 and (axis == 0 or length not in fixed):
                    self._axes.setdefault(length, f"axis {axis} of '{name}' ({length:,})")
            if shape and shape[0] > 1:
                products = set(itertools.accumulate(shape, operator.mul)) - fixed
                folded.update(dict.fromkeys(products, self._axes[shape[0]]))
        self._axes = folded | self._axes

    def is_like_a_weight(self, value: Value) -> bool:
        return self._has_shape_of_weight(value) and self._axes.keys().isdisjoint(_lengths(value.type))

    def input_axes(self, sized: Sequence[tuple[Value, int]]) -> tuple[list[str], int]:
        """The axes of the inputs that most of these bytes have, and the bytes that have any of those."""
        found = [
            ({self._axes[length] for length in _lengths(value.type) if length in self._axes}, size)
            for value, size in sized
            if not self._has_shape_of_weight(value)
        ]
        bytes_with: Counter[str] = Counter()
        for axes, size in found:
            bytes_with.update(dict.fromkeys(sorted(axes), size))
        ranked = bytes_with.most_common(_MOST_AXES)
        named = sorted(axis for axis, size in ranked if 2 * size >= ranked[0][1])
        return named, sum(size for axes, size in found if axes.intersection(named))

    def _has_shape_of_weight(self, value: Value) -> bool:
        return tuple(sorted(_lengths(value.type))) in self._weights


def _lengths(type: TensorType) -> list[int]:
    """For a list or a variable, those of what it holds."""
    return list(map(planned, (type.holds or type).shape or ()))
