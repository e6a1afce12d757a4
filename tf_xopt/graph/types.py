"""Element types, dimensions and tensor types."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_xopt.graph.extents import Bounded, Capped, Size, Symbol, UnknownSize, derived, planned, size_of


class DType(str):
    """TensorFlow's name for an element type. A string hashes much faster than a `tf.DType`."""

    __slots__ = ()

    @property
    def size(self) -> int:
        return _size(self)

    @property
    def numpy(self) -> Any:
        return tf.as_dtype(str(self)).as_numpy_dtype

    @property
    def is_half(self) -> bool:
        return self in ("float16", "bfloat16")

    @property
    def is_float(self) -> bool:
        return self in ("float16", "bfloat16", "float32", "float64")

    @property
    def is_complex(self) -> bool:
        return self in ("complex64", "complex128")

    @property
    def is_inexact(self) -> bool:
        return self.is_float or self.is_complex

    @property
    def is_integer(self) -> bool:
        return self in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

    @property
    def is_plain(self) -> bool:
        """Numbers and booleans, as opposed to strings, handles, references and quantised types."""
        return self in _PLAIN

    @property
    def accumulator(self) -> DType:
        """The type in which to add up many values of this one."""
        return FLOAT32 if self.is_half else self

    @property
    def wider(self) -> DType:
        """The type in which to add them up one after another, where rounding errors do not cancel."""
        return DType({"float32": "float64", "complex64": "complex128"}.get(self, self.accumulator))

    @property
    def largest(self) -> float:
        """The largest finite value."""
        return float(tf.as_dtype(str(self)).max)

    @property
    def largest_count(self) -> int:
        """Up to this, it holds every whole number."""
        if self.is_inexact:
            return 2 ** _SIGNIFICANT_BITS[self]
        return 1 if self == BOOL else int(np.iinfo(self.numpy).max)

    def can_index(self, extent: Size) -> bool:
        """Whether this integer type holds every position on an axis of that length."""
        return planned(extent) - 1 <= np.iinfo(self.numpy).max


BOOL, INT32, INT64, UINT64 = map(DType, ("bool", "int32", "int64", "uint64"))
FLOAT32, FLOAT64, RESOURCE, VARIANT = map(DType, ("float32", "float64", "resource", "variant"))
UNKNOWN = DType("unknown")
# The bytes in an optional, in which the executor's branches hand their intermediates to their gradients.
OPTIONAL = DType("optional")
_SIGNIFICANT_BITS = {
    "bfloat16": 8, "float16": 11, "float32": 24, "complex64": 24, "float64": 53, "complex128": 53,
}  # fmt: skip
_PLAIN = frozenset(
    ["bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


@functools.cache
def _size(dtype: DType) -> int:
    if dtype == OPTIONAL:
        return 1
    return 0 if dtype in (UNKNOWN, RESOURCE, VARIANT) else int(tf.as_dtype(str(dtype)).size)


Shape = tuple[Size, ...]
_UNSIZED = frozenset([Symbol, Bounded, Capped])


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape | None  # None if even the rank is unknown
    holds: TensorType | None = None  # what a variable holds, or a tensor list once stacked
    has_room: bool = False  # whether a list may be shorter than that, as one that is pushed on or popped

    @property
    def is_static(self) -> bool:
        """Whether every dimension can be planned with, which an extent can."""
        return self.shape is not None and _UNSIZED.isdisjoint(map(type, self.shape))

    @property
    def size(self) -> Size:
        return Symbol() if self.shape is None else size_of(self.shape)

    @property
    def nbytes(self) -> int:
        """To plan with."""
        count = math.prod([planned(n) for n in self.shape or ()])
        if self.holds and self.dtype == VARIANT:
            return count * self.holds.nbytes  # a list of lists is stacked to a vector of them
        return count * _size(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{'...' if self.shape is None else ','.join(map(repr, self.shape))}]"


def type_of(array: np.ndarray) -> TensorType:
    return TensorType(_named(array.dtype), array.shape)


@functools.cache
def _named(dtype: np.dtype[Any]) -> DType:
    """NumPy works the name out anew on each use."""
    return DType(dtype.name)


def shape_from(dims: Any) -> Shape | None:
    """A shape from a list that marks unknown dimensions with None or -1."""
    return None if dims is None else tuple(Symbol() if d is None or d < 0 else d for d in dims)


def known_dims(shape: Shape | None) -> tuple[int | None, ...] | None:
    return None if shape is None else tuple(None if isinstance(d, UnknownSize) else d for d in shape)


def with_extents(type: TensorType, size: int) -> TensorType:
    """An input's type, with each unknown dimension planned at this size; unchanged if that is 0."""
    dims = known_dims(type.shape)
    if not size or dims is None or type.holds or any(isinstance(n, Bounded) for n in type.shape or ()):
        return type
    return type._replace(shape=tuple(derived(max(size, 2)) if d is None else d for d in dims))


def refined(shape: Shape | None, other: Shape | None) -> Shape | None:
    """Everything that two descriptions of one tensor's shape say; the first wins a dispute."""
    if shape is None or other is None or len(shape) != len(other):
        return other if shape is None else shape
    return tuple(
        b if isinstance(a, Symbol) and not isinstance(b, Symbol) else a for a, b in zip(shape, other)
    )


def relaxed(shape: Shape | None, other: Shape | None) -> Shape | None:
    """What two tensors' shapes have in common."""
    if shape is None or other is None or len(shape) != len(other):
        return None
    return tuple(a if a == b else Symbol() for a, b in zip(shape, other))
