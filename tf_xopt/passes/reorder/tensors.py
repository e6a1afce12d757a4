"""Values with an index on each axis, and their products as stock ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tf_xopt.graph.ir import Value
from tf_xopt.graph.ops import Builder
from tf_xopt.passes.reorder.network import Factor
from tf_xopt.passes.reorder.search import Term


class Tensor(NamedTuple):
    """A value with no axes of size 1 and no index twice."""

    value: Value
    indices: list[int]


def operand(builder: Builder, factor: Factor, x: Value) -> Tensor:
    """`x` stands for the factor's value."""
    x = builder.cast(builder.reshape(x, [n for n in x.shape if n != 1]), x.dtype.accumulator)
    indices = [index for index in factor.indices if index is not None]
    while (twice := next((i for i in indices if indices.count(i) > 1), None)) is not None:
        pair = [axis for axis, index in enumerate(indices) if index == twice][:2]
        others = [axis for axis in range(x.rank) if axis not in pair]
        x = builder.op("MatrixDiagPart", builder.transpose(x, others + pair))
        indices = [*(indices[axis] for axis in others), twice]
    if factor.is_conjugated:
        x = builder.map("Conj", x)
    return Tensor(x, indices)


def summed(builder: Builder, tensor: Tensor, kept: Term) -> Tensor:
    axes = [axis for axis, index in enumerate(tensor.indices) if index not in kept]
    return Tensor(builder.reduce("Sum", tensor.value, axes), [i for i in tensor.indices if i in kept])


def aligned(builder: Builder, tensor: Tensor, indices: Sequence[int | None]) -> Value:
    """The tensor with its axes in this order, and of size 1 for the indices that it lacks."""
    own = tensor.indices
    moved = builder.transpose(tensor.value, [own.index(i) for i in indices if i is not None and i in own])
    return builder.reshape(moved, [tensor.value.shape[own.index(i)] if i in own else 1 for i in indices])


def contract(
    builder: Builder, op: str, a: Tensor, b: Tensor, kept: Term, wanted: list[int], avoids_tf32: bool
) -> Tensor:
    """`wanted` is the order of the network's result, which the last step tries to meet."""
    left, right = set(a.indices), set(b.indices)
    avoids_tf32 = avoids_tf32 and a.value.dtype != a.value.dtype.wider
    is_with_vector = left <= right or right <= left
    if op == "RealDiv" or left == right or kept >= left & right or (avoids_tf32 and is_with_vector):
        larger, smaller = (b, a) if b.value.size > a.value.size else (a, b)
        indices = [*larger.indices, *(index for index in smaller.indices if index not in larger.indices)]
        if len(larger.indices) < len(indices) and set(indices).issubset(wanted):
            indices.sort(key=wanted.index)
        operands = [aligned(builder, t, indices) if t.indices else t.value for t in (a, b)]
        return summed(builder, Tensor(builder.map(op, *operands), indices), kept)
    dtype = a.value.dtype
    if avoids_tf32:
        a, b = (t._replace(value=builder.cast(t.value, dtype.wider)) for t in (a, b))
    product = summed(builder, _matrix_product(builder, a, b, kept | (left ^ right), wanted), kept)
    return product._replace(value=builder.cast(product.value, dtype))


def _matrix_product(builder: Builder, a: Tensor, b: Tensor, kept: Term, wanted: list[int]) -> Tensor:
    is_last = kept.issubset(wanted)

    def own(tensor: Tensor, other: Tensor) -> list[int]:
        return [index for index in tensor.indices if index not in other.indices]

    batch = [index for index in a.indices if index in b.indices and index in kept]
    # A matrix times a vector is faster than a vector times the transposed matrix.
    if not own(a, b) or (is_last and own(b, a) and wanted.index(own(b, a)[0]) < wanted.index(own(a, b)[0])):
        a, b = b, a
    indices = [*batch, *own(a, b), *own(b, a)]
    gone = [index for index in a.indices if index not in kept]
    if batch or len(gone) > 1 or a.value.rank > 2 or b.value.rank > 2:
        indices = sorted(indices, key=wanted.index) if is_last else indices
        return Tensor(builder.einsum([a.value, b.value], [a.indices, b.indices], indices), indices)
    right = b.value if b.value.rank == 2 else builder.along(b.value, 0, 2)
    product = builder.op(
        "MatMul", a.value, right, transpose_a=a.indices[0] == gone[0], transpose_b=b.indices[0] != gone[0]
    )
    return Tensor(builder.reshape(product, product.shape[: len(indices)]), indices)
