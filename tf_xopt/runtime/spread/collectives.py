"""One replica's part in an exchange, as collective ops.

Those take few types, so values travel as their bits in floats. Small ones travel together, and large ones in
pieces. A replica runs one collective at a time, so all that have one shape can share a key.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tf_xopt.graph.extents import Size, number, numbers
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import FLOAT32, FLOAT64, INT32, INT64, DType, TensorType
from tf_xopt.rules.exchanges import GATHER, LEAST_PIECE, RANK, SUM, cluster_of
from tf_xopt.runtime.spread.replicas import Replicas, key_for

_FLOAT16 = DType("float16")
_ALIGNMENT = 64  # elements. A slice that starts at a multiple of this is no copy


class Exchanger:
    """Adds ops for one of this worker's replicas. The builder's device must be that replica's."""

    def __init__(self, builder: Builder, replicas: Replicas, local: int) -> None:
        self._builder, self._replicas = builder, replicas
        self._number = replicas.worker * len(replicas.devices) + local
        self.last: Node | None = None  # its latest collective

    def results(self, node: Node, operands: Sequence[Value]) -> list[Value]:
        if node.op == RANK:
            return [self._rank()]
        builder, flat = self._builder, [self._sent(node.op, x) for x in operands]
        received: dict[int, Value] = {}
        for bundle in _bundles(flat):
            message = builder.concat([flat[i] for i in bundle], 0)
            whole, start = self._in_pieces(node, message), 0
            for i in bundle:
                received[i] = builder.slice_axis(whole, whole.rank - 1, start, flat[i].size)
                start += number(flat[i].size)
        return [self._restored(node.op, received[i], result.type) for i, result in enumerate(node.outputs)]

    def _rank(self) -> Value:
        """TensorFlow chooses the order of a ring, by the links between its devices."""
        builder = self._builder
        order = self._collective(GATHER, builder.constant([self._number], FLOAT32))
        is_own = builder.cast(
            builder.map("Equal", builder.reshape(order, [order.size]), self._number), FLOAT32
        )
        return builder.add(
            "ArgMax", [is_own, builder.ints(0)], [TensorType(INT32, ())], output_type=INT32
        ).output

    def _sent(self, op: str, x: Value) -> Value:
        builder, carrier = self._builder, _carrier(op, x.dtype)
        if _is_cast(op, x.dtype):
            return builder.reshape(builder.cast(x, carrier), [x.size])
        parts = x.dtype.size // carrier.size
        return builder.reshape(
            self._bitcast(x, carrier, (*x.shape, *[parts] * (parts > 1))), [x.size * parts]
        )

    def _restored(self, op: str, flat: Value, type: TensorType) -> Value:
        builder, shape = self._builder, numbers(type.shape or ())
        if _is_cast(op, type.dtype):
            return builder.cast(builder.reshape(flat, shape), type.dtype)
        parts = type.dtype.size // flat.dtype.size
        return self._bitcast(builder.reshape(flat, (*shape, *[parts] * (parts > 1))), type.dtype, shape)

    def _bitcast(self, x: Value, dtype: DType, shape: Sequence[Size]) -> Value:
        types = [TensorType(dtype, tuple(shape))]
        return x if x.dtype == dtype else self._builder.add("Bitcast", [x], types, type=dtype).output

    def _in_pieces(self, node: Node, message: Value) -> Value:
        builder, length = self._builder, number(message.size)
        piece = _ALIGNMENT * math.ceil(length / cluster_of(node).pieces(message.nbytes) / _ALIGNMENT)
        pieces = [
            self._collective(node.op, builder.slice_axis(message, 0, start, min(piece, length - start)))
            for start in range(0, length, piece)
        ]
        return builder.concat(pieces, pieces[0].rank - 1)

    def _collective(self, op: str, x: Value) -> Value:
        """Of a vector."""
        builder, replicas = self._builder, self._replicas
        key = key_for(replicas.group_key, op, str(x.type))
        group = [builder.ints(n) for n in (replicas.count, replicas.group_key, key)]
        attrs = {"timeout_seconds": replicas.timeout, "communication_hint": replicas.implementation.encode()}
        if op == GATHER:
            operands, type = (
                [builder.reshape(x, (1, x.size)), *group],
                TensorType(x.dtype, (replicas.count, x.size)),
            )
            self.last = builder.add("CollectiveGatherV2", operands, [type], **attrs)
        elif op == SUM:
            self.last = builder.add(
                "CollectiveReduceV2", [x, *group], [x.type], merge_op=b"Add", final_op=b"Id", **attrs
            )
        elif self._number:
            operands = [*group, builder.ints(x.shape)]
            self.last = builder.add("CollectiveBcastRecvV2", operands, [x.type], T=x.dtype, **attrs)
        else:
            self.last = builder.add("CollectiveBcastSendV2", [x, *group], [x.type], **attrs)
        builder.controls = (self.last,)
        return self.last.output


def _carrier(op: str, dtype: DType) -> DType:
    if op != SUM:
        return FLOAT32 if dtype.size >= 4 else _FLOAT16
    return INT64 if dtype.is_integer else FLOAT64 if dtype in ("float64", "complex128") else FLOAT32


def _is_cast(op: str, dtype: DType) -> bool:
    """Integers that are added up in a wider type wrap round as they would have."""
    return not dtype.is_complex if op == SUM else dtype.size == 1


def _bundles(vectors: Sequence[Value]) -> Iterator[list[int]]:
    """The positions of those that travel together."""
    for dtype in dict.fromkeys(x.dtype for x in vectors):
        bundle: list[int] = []
        nbytes = 0
        for position, x in enumerate(vectors):
            if x.dtype == dtype:
                if bundle and nbytes + x.nbytes > LEAST_PIECE:
                    yield bundle
                    bundle, nbytes = [], 0
                bundle.append(position)
                nbytes += x.nbytes
        yield bundle
