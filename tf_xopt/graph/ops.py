"""Shorthand for the ops that passes emit. Each leaves out what would do nothing."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tf_xopt.graph.attributes import Literal, ShapeAttr
from tf_xopt.graph.builder import NodeBuilder
from tf_xopt.graph.extents import Extent, Size, has_extents, number
from tf_xopt.graph.ir import EXTENTS, SELDOM, Graph, Value
from tf_xopt.graph.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, Shape, TensorType

COMPARISONS = frozenset(["Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"])
Operand = Value | float | Size


@functools.lru_cache(maxsize=4096)
def _integers(numbers: int | tuple[int, ...]) -> Literal:
    array = np.array(numbers, np.int64)
    return Literal(array.astype(np.int32) if (abs(array) < 2**31).all() else array)


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        padded = (1,) * (len(result) - len(shape)) + shape
        result = (1,) * (len(shape) - len(result)) + result
        result = tuple([b if a == 1 else a for a, b in zip(result, padded)])
    return result


class Builder(NodeBuilder):
    def __init__(self, is_compiled: bool | None = None) -> None:
        super().__init__()
        self._is_compiled = is_compiled

    @property
    def is_compiled(self) -> bool:
        """Whether XLA will run the graph. Only a pass that emits different ops for each back end need say."""
        assert self._is_compiled is not None
        return self._is_compiled

    def nested(self) -> Builder:
        """A builder for a graph that the next node runs."""
        inner = Builder(self._is_compiled)
        inner.origin, inner.device = self.origin, self.device
        return inner

    def op(self, op: str, *inputs: Value, **attrs: Any) -> Value:
        return self.add(op, inputs, **attrs).output

    def literal(self, literal: Literal) -> Value:
        return self.add("Const", (), [literal.type], dtype=literal.type.dtype, value=literal).output

    def constant(self, contents: Any, dtype: DType) -> Value:
        sizes = tuple(contents) if isinstance(contents, list | tuple) else (contents,)
        if has_extents(sizes):
            shape = () if isinstance(contents, Extent) else (len(sizes),)
            type = TensorType(dtype if dtype in (INT32, INT64) else INT64, shape)
            return self.cast(self.add(EXTENTS, (), [type], sizes=sizes, type=type).output, dtype)
        return self.literal(Literal(np.array(contents, dtype.numpy)))

    def known(self, value: Value) -> Value:
        """A value of another graph, whose contents or extents are known."""
        if value.extents is None:
            return self.literal(Literal(value.contents))
        return self.constant(value.extents if value.rank else value.extents[0], value.dtype)

    def ints(self, numbers: Size | Iterable[Size]) -> Value:
        """A scalar or a vector, in int32 if that can hold it."""
        given = numbers if isinstance(numbers, Size) else tuple(numbers)
        if has_extents(sizes := given if isinstance(given, tuple) else (given,)):
            return self.constant(given, INT32 if max(sizes) < 2**31 else INT64)
        return self.literal(_integers(given))

    def map(self, op: str, *operands: Operand, dtype: DType | None = None) -> Value:
        """A broadcasting elementwise op. Python numbers take the type of the last tensor."""
        last = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
        inputs = [x if isinstance(x, Value) else self.constant(x, last) for x in operands]
        dtype = dtype or (BOOL if op in COMPARISONS else last)
        return self.add(op, inputs, [TensorType(dtype, broadcast_shape(v.shape for v in inputs))]).output

    def plus(self, x: Value, number: Size) -> Value:
        return self.map("AddV2", x, number) if number else x

    def times(self, x: Value, number: float | Size) -> Value:
        return x if number == 1 else self.map("Mul", x, number)

    def clip(self, x: Value, low: Size, high: Size) -> Value:
        return self.map("Minimum", self.map("Maximum", x, low), high)

    def select(self, condition: Value, if_true: Value, if_false: Operand) -> Value:
        other = if_false if isinstance(if_false, Value) else self.constant(if_false, if_true.dtype)
        return self.map("SelectV2", condition, if_true, other)

    def fold(self, op: str, operands: Iterable[Value]) -> Value:
        return functools.reduce(lambda a, b: self.map(op, a, b), operands)

    def cast(self, x: Value, dtype: DType) -> Value:
        return (
            x if x.dtype == dtype else self.add("Cast", [x], [TensorType(dtype, x.shape)], DstT=dtype).output
        )

    def bitcast(self, x: Value, dtype: DType) -> Value:
        """To a type of the same width."""
        return self.add("Bitcast", [x], [TensorType(dtype, x.shape)], type=dtype).output

    def parts(self, x: Value) -> list[Value]:
        """The real and imaginary ones, or a real tensor itself."""
        if not x.dtype.is_complex:
            return [x]
        real = FLOAT32 if x.dtype == "complex64" else FLOAT64
        return [self.op(op, x, Tout=real) for op in ("Real", "Imag")]

    def reshape(self, x: Value, shape: Iterable[Size]) -> Value:
        shape = tuple(shape)
        while x.op == "Reshape" and x.shape != shape and not x.node.controls and x.node.inputs[0].is_static:
            x = x.node.inputs[0]
        return x if x.type.shape == shape else self._shaped("Reshape", [x, self.ints(shape)], shape)

    def broadcast(self, x: Value, shape: Iterable[Size]) -> Value:
        shape = tuple(shape)
        if x.rank > len(shape) or any(m not in (1, n) for m, n in zip(x.shape[::-1], shape[::-1])):
            raise ValueError(f"{x.type} does not broadcast to {shape}")
        if x.size == TensorType(x.dtype, shape).size != 0:
            return self.reshape(x, shape)
        return x if x.shape == shape else self._shaped("BroadcastTo", [x, self.ints(shape)], shape)

    def function(
        self, name: str, operands: Sequence[Value], compute: Callable[..., Sequence[Value]]
    ) -> Graph:
        """`compute` gets a builder and one parameter for each operand."""
        inner = self.nested()
        return inner.finish(name, compute(inner, *[inner.parameter(value.type) for value in operands]))

    def seldom(
        self,
        condition: Value,
        usual: Value,
        operands: Sequence[Value],
        name: str,
        compute: Callable[..., Sequence[Value]],
    ) -> Value:
        """`usual`, or under a rare condition what `compute` makes of a builder, it and the operands."""
        passed = [usual, *operands]
        return self.add(
            "StatelessIf",
            [condition, *passed],
            [usual.type],
            then_branch=self.function(name, passed, compute),
            else_branch=self.function("as_usual", passed, lambda _, kept, *rest: [kept]),
            Tout=(usual.dtype,),
            output_shapes=(ShapeAttr.of(usual.shape),),
            **{SELDOM: True},
        ).output

    def fenced(self, x: Value) -> Value:
        """The same value, which XLA will neither fuse nor simplify across."""
        return self.add("XlaOptimizationBarrier", [x], [x.type]).output

    def rounded(self, x: Value) -> Value:
        """The same float. Its reader may be fused with its maker, but cannot be merged into one operation."""
        return self.select(self.map("Equal", x, x), x, np.nan)

    def zeros(self, type: TensorType) -> Value:
        return self.broadcast(self.constant(0, type.dtype), type.shape or ())

    def zeros_from(self, zero: Value, type: TensorType) -> Value:
        """Zeros that wait for a computed one, so that XLA does not set them all up at the start."""
        return self.broadcast(self.cast(zero, type.dtype), type.shape or ())

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        shape = tuple(x.shape[axis] for axis in permutation)
        moved = [axis for axis in permutation if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self._shaped("Transpose", [x, self.ints(permutation)], shape)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        permutation = [axis for axis in range(x.rank) if axis != source]
        permutation.insert(destination, source)
        return self.transpose(x, permutation)

    def reduce(self, op: str, x: Value, axes: Iterable[int], keep_dims: bool = False) -> Value:
        axes = sorted(axes)
        kept = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keep_dims or axis not in axes]
        if not axes and op != "EuclideanNorm":  # the norm of one element is its magnitude
            return x
        return self._shaped(op, [x, self.ints(axes)], tuple(kept), keep_dims=keep_dims)

    def vector(self, items: Sequence[Value | Size], dtype: DType | None = None) -> Value:
        """Integer scalars, known or not, as one tensor."""
        values = [item for item in items if isinstance(item, Value)]
        if not values:
            return self.constant(items, dtype) if dtype else self.ints(items)  # type: ignore[arg-type]
        wide = any(v.dtype == INT64 if isinstance(v, Value) else v >= 2**31 for v in items)
        dtype = dtype or (INT64 if wide else INT32)
        scalars = [self.cast(v, dtype) if isinstance(v, Value) else self.constant(v, dtype) for v in items]
        return self.stack(scalars, 0)

    def slice(self, x: Value, begin: Sequence[Value | Size], shape: Sequence[Size]) -> Value:
        if tuple(shape) == x.shape:
            return x
        starts = self.vector(begin, INT64 if max(x.shape) >= 2**31 else None)
        return self._shaped("Slice", [x, starts, self.constant(shape, starts.dtype)], tuple(shape))

    def slice_axis(self, x: Value, axis: int, start: Value | Size, size: Size) -> Value:
        begin = [start if a == axis else 0 for a in range(x.rank)]
        return self.slice(x, begin, with_dim(x.shape, axis, size))

    def pad(self, x: Value, margins: Sequence[tuple[int, int]], filler: Value | None = None) -> Value:
        shape = tuple(number(n) + sum(m) if any(m) else n for n, m in zip(x.shape, margins))
        if shape == x.shape:
            return x
        inputs = [x, self.literal(Literal(np.array(margins, np.int64))), *filter(None, [filler])]
        return self._shaped("PadV2" if filler else "Pad", inputs, shape)

    def gather(self, x: Value, indices: Value, axis: int, batch_dims: int = 0) -> Value:
        shape = (*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :])
        return self._shaped("GatherV2", [x, indices, self.ints(axis)], shape, batch_dims=batch_dims)

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        shape = values[0].shape
        return self._shaped("Pack", values, (*shape[:axis], len(values), *shape[axis:]), axis=axis)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        if len(values) == 1:
            return values[0]
        shape = with_dim(values[0].shape, axis, sum(number(value.shape[axis]) for value in values))
        return self._shaped("ConcatV2", [*values, self.ints(axis)], shape)

    def iota(self, size: Size, dtype: DType = INT32) -> Value:
        bounds = [self.constant(n, dtype) for n in (0, size, 1)]
        return self._shaped("Range", bounds, (size,))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis."""
        return self.reshape(vector, with_dim((1,) * rank, axis, vector.size))

    def einsum(
        self, operands: Sequence[Value], terms: Sequence[Sequence[Hashable]], result: Sequence[Hashable]
    ) -> Value:
        sizes = {index: n for x, term in zip(operands, terms) for index, n in zip(term, x.shape)}
        letters = dict(zip(sizes, string.ascii_letters))
        *sources, target = ("".join(letters[index] for index in term) for term in (*terms, result))
        equation = f"{','.join(sources)}->{target}".encode()
        return self._shaped("Einsum", operands, tuple(sizes[index] for index in result), equation=equation)

    def top_k(self, x: Value, k: Size, index_type: DType = INT32) -> tuple[Value, ...]:
        shape = (*x.shape[:-1], k)
        types = [TensorType(x.dtype, shape), TensorType(index_type, shape)]
        return self.add("TopKV2", [x, self.ints(k)], types, index_type=index_type).outputs

    def _shaped(self, op: str, inputs: Sequence[Value], shape: Shape, **attrs: Any) -> Value:
        return self.add(op, inputs, [TensorType(inputs[0].dtype, shape)], **attrs).output


def with_dim(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
