"""Attribute values as hashable Python objects, from and to AttrValue protos."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf_xopt.graph.ir import Graph
from tf_xopt.graph.types import DType, Shape, TensorType, known_dims, shape_from, type_of

AttrValue = tf.compat.v1.AttrValue
# Constants up to this many elements are read, compared and folded. Larger ones stay as they came.
SMALL = 256


@dataclass(frozen=True)
class ShapeAttr:
    dims: tuple[int | None, ...] | None

    @staticmethod
    def of(shape: Shape | None) -> ShapeAttr:
        return ShapeAttr(known_dims(shape))


@dataclass(frozen=True)
class FunctionRef:
    """A library function that is not imported, by its serialised NameAttrList."""

    name: str
    serialised: bytes


@dataclass(frozen=True)
class RawAttr:
    serialised: bytes


class Literal:
    """A constant tensor."""

    __slots__ = ("_key", "_proto", "array", "type")

    def __init__(self, array: np.ndarray | None = None, proto: Any = None) -> None:
        self._proto = proto
        if array is not None:
            self.type = type_of(array)
        else:
            self.type = TensorType(dtype_from(proto.dtype), tuple(d.size for d in proto.tensor_shape.dim))
            if self.type.dtype.is_plain and self.type.size <= SMALL:
                array = _small_array(proto.__class__, proto.SerializeToString()).copy()
        self.array = array
        self._key = id(self) if array is None else (self.type, array.tobytes())

    @staticmethod
    def of_text(lines: Sequence[str]) -> Literal:
        return Literal(proto=tf.make_tensor_proto(list(lines)))

    @property
    def proto(self) -> Any:
        if self._proto is None:
            self._proto = tf.make_tensor_proto(self.array)
        return self._proto

    def read(self) -> np.ndarray:
        """The contents, however large."""
        return tf.make_ndarray(self.proto) if self.array is None else self.array

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key

    def __repr__(self) -> str:
        return str(self.type) if self.array is None or self.array.size > 8 else str(self.array.tolist())


@functools.lru_cache(maxsize=1024)
def _small_array(message: Any, serialised: bytes) -> np.ndarray:
    """A traced graph repeats the same few axes and scalars thousands of times."""
    return np.asarray(tf.make_ndarray(message.FromString(serialised)))


@functools.cache
def dtype_from(enum: int) -> DType:
    return DType(tf.as_dtype(enum).name)


@functools.cache
def enum_from(dtype: DType) -> int:
    return int(tf.as_dtype(str(dtype)).as_datatype_enum)


def decode_shape(proto: Any) -> Shape | None:
    return None if proto.unknown_rank else shape_from([d.size for d in proto.dim])


class _NegativeZero(float):
    """Unequal to 0.0, so that nodes which differ only in the sign of a zero are never taken for one."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _NegativeZero)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return 1


def _decode_float(value: float) -> float:
    return _NegativeZero(value) if value == 0 and math.copysign(1, value) < 0 else value


_DECODERS: Mapping[str, Callable[[Any], Any]] = {
    "s": bytes,
    "i": int,
    "f": _decode_float,
    "b": bool,
    "type": dtype_from,
    "shape": lambda proto: ShapeAttr.of(decode_shape(proto)),
    "tensor": lambda proto: Literal(proto=proto),
    "func": lambda proto: FunctionRef(proto.name, proto.SerializeToString(deterministic=True)),
}


def decode(attr: Any) -> Any:
    kind = attr.WhichOneof("value")
    if kind == "list":
        return tuple(_DECODERS[field.name](item) for field, items in attr.list.ListFields() for item in items)
    if kind in _DECODERS:
        return _DECODERS[kind](getattr(attr, kind))
    return RawAttr(attr.SerializeToString())


def encode(value: Any, attr: Any, name_of: Callable[[Graph], str] = repr) -> Any:
    """Writes `value` into the AttrValue `attr`, and returns that."""
    if isinstance(value, RawAttr):
        attr.ParseFromString(value.serialised)
    elif isinstance(value, tuple):
        attr.list.SetInParent()
        for item in value:
            kind, encoded = _encoded(item, name_of)
            getattr(attr.list, kind).append(encoded)
    else:
        kind, encoded = _encoded(value, name_of)
        if kind in ("shape", "tensor", "func"):
            getattr(attr, kind).SetInParent()
            getattr(attr, kind).CopyFrom(encoded)
        else:
            setattr(attr, kind, encoded)
    return attr


_SCALAR_KINDS = {bytes: "s", bool: "b", int: "i", float: "f", _NegativeZero: "f"}


def _encoded(value: Any, name_of: Callable[[Graph], str]) -> tuple[str, Any]:
    if isinstance(value, DType):
        return "type", enum_from(value)
    if isinstance(value, Literal):
        return "tensor", value.proto
    if isinstance(value, ShapeAttr):
        return "shape", tf.TensorShape(value.dims).as_proto()
    if isinstance(value, FunctionRef):
        return "func", tf.compat.v1.NameAttrList.FromString(value.serialised)
    if isinstance(value, Graph):
        return "func", tf.compat.v1.NameAttrList(name=name_of(value))
    return _SCALAR_KINDS[type(value)], value
