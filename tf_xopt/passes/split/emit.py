"""A planned loop as a While op.

If the tile does not divide the axis, a shorter first tile runs before the loop and gives its
starting state. Slices with a moving start are clamped by XLA, so a short last trip would count
rows twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.extents import Extent, derived
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder, with_dim
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.graph.types import INT32, INT64, VARIANT, TensorType
from tf_xopt.passes.split.tasks import ROOT
from tf_xopt.passes.split.tiles import Result, Trip

# A float32 total of this many like terms, added one by one, is off by about one part in 100,000.
_MOST_NARROW_TRIPS = 1024


@dataclass
class Schedule:
    """How a loop's units are gone through."""

    results: Sequence[Result]
    units: int
    tile: int
    remainder: int
    trips: int
    trip: Trip
    first_trip: Trip | None  # for the remainder


class _Collector:
    """Gathers some of a trip's outputs over all trips."""

    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        raise NotImplementedError

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        raise NotImplementedError

    def finish(self, builder: Builder, state: list[Value]) -> dict[Value, Value]:
        """New values for old."""
        raise NotImplementedError


def _blank(builder: Builder, zero: Value, type: TensorType) -> Value:
    """Zeros that wait for `zero`, so that XLA does not set them all up at the start."""
    return builder.broadcast(builder.cast(zero, type.dtype), type.shape or ())


class _Reduction(_Collector):
    def __init__(self, node: Node, result: Result, types: list[TensorType], schedule: Schedule) -> None:
        assert result.sink.rule.combiner is not None
        self._node, self._combiner, self._types = node, result.sink.rule.combiner, types
        self._is_started = schedule.remainder > 0 or self._combiner.starts_at_zero
        # A half-precision result is added up in float32 as it is.
        if self._combiner.drifts and schedule.trips > _MOST_NARROW_TRIPS and not node.output.dtype.is_half:
            self._types = [type._replace(dtype=type.dtype.wider) for type in types]

    def _as_state(self, builder: Builder, partial: Sequence[Value]) -> list[Value]:
        return [builder.cast(value, type.dtype) for value, type in zip(partial, self._types)]

    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        return self._as_state(builder, first or [_blank(builder, zero, type) for type in self._types])

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        new = self._as_state(builder, new)
        merged = self._combiner.merge(builder, self._node, state, new)
        if self._is_started:
            return merged
        return [builder.select(builder.map("Equal", trip, 0), a, b) for a, b in zip(new, merged)]

    def finish(self, builder: Builder, state: list[Value]) -> dict[Value, Value]:
        return dict(zip(self._node.outputs, self._combiner.finish(builder, self._node, state)))


class _InPlace(_Collector):
    """Under XLA, tiles are written into the result."""

    def __init__(self, value: Value, axis: int, schedule: Schedule) -> None:
        self._value, self._axis, self._stride = value, axis, value.shape[axis] // schedule.units

    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        blank = [_blank(builder, zero, self._value.type)]
        return self.step(builder, blank, list(first), zero, zero) if first else blank

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        start = builder.times(unit, self._stride)
        corner = builder.vector([start if axis == self._axis else 0 for axis in range(self._value.rank)])
        return [builder.add("XlaDynamicUpdateSlice", [state[0], new[0], corner], [self._value.type]).output]

    def finish(self, builder: Builder, state: list[Value]) -> dict[Value, Value]:
        return {self._value: state[0]}


class _Listed(_Collector):
    """On the ordinary executor, where a write copies the whole tensor, tiles go in a list."""

    def __init__(self, value: Value, axis: int, schedule: Schedule) -> None:
        self._value, self._axis = value, axis
        self._skipped = int(schedule.remainder > 0)
        length = schedule.trips + self._skipped
        self._length = (
            derived(length, "AddV2", schedule.trips, 1) if isinstance(schedule.trips, Extent) else length
        )
        shape = (value.shape[axis], *value.shape[:axis], *value.shape[axis + 1 :])
        self._joined = TensorType(value.dtype, shape)
        self._list = TensorType(VARIANT, (), self._joined)

    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        inputs = [builder.ints(-1), builder.ints(self._length)]
        empty = builder.append(
            "TensorListReserve",
            inputs,
            {"element_dtype": self._value.dtype, "shape_type": INT32},
            [self._list],
        )
        return [self._set(builder, empty.output, builder.ints(0), first[0]) if first else empty.output]

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        return [self._set(builder, state[0], builder.plus(trip, self._skipped), new[0])]

    def finish(self, builder: Builder, state: list[Value]) -> dict[Value, Value]:
        shape = self._joined.shape or ()
        inputs = [state[0], builder.ints(with_dim(shape, 0, -1)), builder.constant([], INT64)]
        types = [self._joined, TensorType(INT64, (self._length,))]
        joined = builder.add("TensorListConcatV2", inputs, types, element_dtype=self._value.dtype).output
        # The op's shape function does not know the length.
        shaped = builder.add("Reshape", [joined, builder.ints(shape)], [self._joined]).output
        return {self._value: builder.move_axis(shaped, 0, self._axis)}

    def _set(self, builder: Builder, items: Value, index: Value, tile: Value) -> Value:
        inputs = [items, index, builder.move_axis(tile, self._axis, 0)]
        return builder.add("TensorListSetItem", inputs, [self._list]).output


def emit_loop(rewriter: Rewriter, schedule: Schedule, zero: Value) -> Node:
    """Adds the loop, and makes its results stand for the sinks'. All of its work depends on `zero`."""
    trip = schedule.trip
    collectors, widths = _collectors(schedule, rewriter.is_compiled)
    origin = rewriter.cast(zero, trip.graph.parameters[0].dtype)
    firsts: Sequence[Sequence[Value] | None] = [None] * len(collectors)
    if schedule.first_trip:
        stored = [rewriter.values[value] for value in schedule.first_trip.stored]
        firsts = _grouped(rewriter.inline(schedule.first_trip.graph, [origin, *stored]), widths)
    state = [value for c, first in zip(collectors, firsts) for value in c.start(rewriter, origin, first)]
    fixed = [rewriter.plus(origin, schedule.remainder), *(rewriter.values[value] for value in trip.stored)]
    operands = [rewriter.ints(0), *state, *fixed]

    body = _inner_builder(rewriter)
    counter, *rest = (body.parameter(value.type) for value in operands)
    olds, (first_unit, *stored) = _grouped(rest, widths), rest[len(state) :]
    unit = body.map("AddV2", body.times(body.cast(counter, origin.dtype), schedule.tile), first_unit)
    news = _grouped(body.inline(trip.graph, [unit, *stored]), widths)
    updated = [
        v for c, old, new in zip(collectors, olds, news) for v in c.step(body, old, new, counter, unit)
    ]

    loop = rewriter.add(
        "StatelessWhile",
        operands,
        [value.type for value in operands],
        cond=_condition(_inner_builder(rewriter), operands, schedule.trips),
        body=body.finish("tile", [body.plus(counter, 1), *updated, first_unit, *stored]),
        output_shapes=tuple(ShapeAttr.of(value.shape) for value in operands),
        parallel_iterations=1,
    )
    loop.trips = int(schedule.trips)
    for collector, final in zip(collectors, _grouped(loop.outputs[1:], widths)):
        rewriter.values.update(collector.finish(rewriter, final))
    return loop


def _inner_builder(outer: Builder) -> Builder:
    builder = Builder(outer.is_compiled)
    builder.origin, builder.device = outer.origin, outer.device
    return builder


def _condition(builder: Builder, operands: Sequence[Value], trips: int) -> Graph:
    counter, *_ = (builder.parameter(value.type) for value in operands)
    return builder.finish("more_tiles", [builder.map("Less", counter, trips)])


def _collectors(schedule: Schedule, is_compiled: bool) -> tuple[list[_Collector], list[int]]:
    """The collectors, and how many values each takes."""
    collectors: list[_Collector] = []
    widths: list[int] = []
    for result, outputs in zip(schedule.results, _grouped(schedule.trip.graph.outputs, schedule.trip.widths)):
        sink = result.sink
        if sink.is_reducing:
            collectors.append(_Reduction(sink.node, result, [v.type for v in outputs], schedule))
            widths.append(len(outputs))
            continue
        for value in result.values:
            axis = sink.result(value.index).cut.index(ROOT)
            collectors.append((_InPlace if is_compiled else _Listed)(value, axis, schedule))
            widths.append(1)
    return collectors, widths


def _grouped(values: Sequence[Value], widths: Sequence[int]) -> list[list[Value]]:
    remaining = iter(values)
    return [list(islice(remaining, width)) for width in widths]
