"""One replica's part in an exchange, as collective ops.

Those take few types, so values travel as their bits in floats. Small ones travel together, and large ones in
pieces. A replica runs one collective at a time, so those of one plan and shape can share a key.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from tf_xopt.graph.extents import Size, number, numbers
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import FLOAT32, FLOAT64, INT32, INT64, DType, TensorType
from tf_xopt.rules.exchanges import CHIEFS, GATHER, LEAST_PIECE, RANK, SUM, cluster_of, is_sized
from tf_xopt.runtime.spread.replicas import FIRST_KEY, Replicas, key_for

_FLOAT16 = DType("float16")
_MOST_AXES = 254  # that a tensor can have
_ALIGNMENT = 64  # elements. A slice that starts at a multiple of this is no copy


class Exchanger:
    """Adds ops for one of this worker's replicas. The builder's device must be that replica's."""

    def __init__(self, builder: Builder, replicas: Replicas, local: int, plan: str) -> None:
        self._builder, self._replicas, self._plan = builder, replicas, plan
        self._number = replicas.worker * len(replicas.devices) + local
        self.last: Node | None = None  # after which its latest collective is over

    def results(self, node: Node, operands: Sequence[Value]) -> list[Value]:
        if node.op == RANK:
            return [self._rank()]
        if node.op == CHIEFS and self._replicas.workers > 1:
            # The chief only waits to be asked, and would never learn that another worker has given up.
            self._collective(GATHER, self._builder.constant([0], FLOAT32))
        builder, sized = self._builder, [i for i, x in enumerate(operands) if is_sized(x)]
        flat = {i: self._sent(node.op, operands[i]) for i in sized}
        results = {i: self._of_any_size(x) for i, x in enumerate(operands) if i not in flat}
        for bundle in _bundles(flat):
            whole, start = self._in_pieces(node, builder.concat([flat[i] for i in bundle], 0)), 0
            for i in bundle:
                part = builder.slice_axis(whole, whole.rank - 1, start, flat[i].size)
                results[i] = self._restored(node.op, part, node.outputs[i].type)
                start += number(flat[i].size)
        return list(operands) if self._only_sends(node) else [results[i] for i in range(len(operands))]

    def _only_sends(self, node: Node) -> bool:
        return node.op == CHIEFS and not self._number

    def _of_any_size(self, x: Value) -> Value:
        """The chief's, after its rank and shape. The key follows the length, as each stands for one shape."""
        builder, carrier = self._builder, FLOAT64 if x.dtype.is_float else INT64
        own = builder.op("Shape", x, out_type=INT64)
        head = [builder.op("Shape", own, out_type=INT64), own, builder.constant([0] * _MOST_AXES, INT64)]
        padded = builder.op("ConcatV2", *head, builder.ints(0))
        header = self._collective(CHIEFS, builder.slice(padded, [0], [1 + _MOST_AXES]))
        shape = builder.op("Slice", header, builder.constant([1], INT64), builder.slice(header, [0], [1]))
        size = builder.reduce("Prod", shape, [0], keep_dims=True)
        flat = builder.op("Cast", builder.op("Reshape", x, builder.ints([-1])), DstT=carrier)
        message = builder.op("ConcatV2", flat, builder.constant([0], carrier), builder.ints(0))  # never empty
        length = builder.plus(size, 1)
        offset = builder.plus(
            builder.reshape(length, ()), key_for(self._replicas.group_key, self._plan, carrier)
        )
        key = builder.cast(builder.plus(builder.map("FloorMod", offset, FIRST_KEY), FIRST_KEY), INT32)
        received = builder.op(
            "Slice", self._collective(CHIEFS, message, key, length), builder.constant([0], INT64), size
        )
        return builder.add("Reshape", [builder.op("Cast", received, DstT=x.dtype), shape], [x.type]).output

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
        if piece >= length:
            return self._collective(node.op, message)
        if cluster_of(node).joins_pieces(node.op, message.nbytes):
            sizes = {start: min(piece, length - start) for start in range(0, length, piece)}
            parts = [self._collective(node.op, builder.slice_axis(message, 0, *x)) for x in sizes.items()]
            return builder.concat(parts, parts[0].rank - 1)
        # Each piece is written into the whole in place, before the next one starts.
        rows = (self._replicas.count,) if node.op == GATHER else ()
        type = TensorType(message.dtype, (*rows, length))
        whole = message
        if not self._only_sends(node):
            whole = builder.add("Empty", [builder.ints([*rows, length])], [type], dtype=message.dtype).output
        for start in range(0, length, piece):
            end = min(start + piece, length)
            part = self._collective(node.op, builder.slice_axis(message, 0, start, end - start))
            if self._only_sends(node):
                continue
            bounds = ([0] * len(rows) + [start], [*rows, end], [1] * whole.rank)
            operands = [whole, *(builder.constant(bound, INT64) for bound in bounds), part]
            self.last = builder.add("TensorStridedSliceUpdate", operands, [type])
            whole, builder.controls = self.last.output, (self.last,)
        return whole

    def _collective(self, op: str, x: Value, key: Value | None = None, shape: Value | None = None) -> Value:
        """Of a vector. If its length is unknown, the key and the shape must be given."""
        builder, replicas = self._builder, self._replicas
        key = key or builder.ints(key_for(replicas.group_key, self._plan, op, str(x.type)))
        group = [builder.ints(replicas.count), builder.ints(replicas.group_key), key]
        attrs = {"communication_hint": replicas.implementation.encode()}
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
            operands = [*group, shape or builder.ints(x.shape)]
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


def _bundles(vectors: Mapping[int, Value]) -> Iterator[list[int]]:
    """The positions of those that travel together."""
    for dtype in dict.fromkeys(x.dtype for x in vectors.values()):
        bundle: list[int] = []
        nbytes = 0
        for position, x in vectors.items():
            if x.dtype == dtype:
                if bundle and nbytes + x.nbytes > LEAST_PIECE:
                    yield bundle
                    bundle, nbytes = [], 0
                bundle.append(position)
                nbytes += x.nbytes
        yield bundle
