"""A planned loop as a While op.

If the tile does not divide the axis, a shorter first tile runs before the loop and gives its
starting state. Slices with a moving start are clamped by XLA, so a short last trip would count
rows twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from tf_xopt.backends import Backend
from tf_xopt.backends.backend import Collector, Tiled
from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.graph.types import TensorType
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


class _Reduction(Collector):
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
        return self._as_state(builder, first or [builder.zeros_from(zero, type) for type in self._types])

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        new = self._as_state(builder, new)
        merged = self._combiner.merge(builder, self._node, state, new)
        if self._is_started:
            return merged
        return [builder.select(builder.map("Equal", trip, 0), a, b) for a, b in zip(new, merged)]

    def finish(self, builder: Builder, state: list[Value]) -> list[Value]:
        return self._combiner.finish(builder, self._node, state)


def emit_loop(rewriter: Rewriter, schedule: Schedule, zero: Value, backend: Backend) -> Node:
    """Adds the loop, and makes its results stand for the sinks'. All of its work depends on `zero`."""
    trip = schedule.trip
    collectors, widths = _collectors(schedule, backend)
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
    finals = zip(collectors, _grouped(loop.outputs[1:], widths))
    made = [v for r in schedule.results for v in (r.sink.node.outputs if r.sink.is_reducing else r.values)]
    rewriter.values.update(zip(made, [v for c, final in finals for v in c.finish(rewriter, final)]))
    return loop


def _inner_builder(outer: Builder) -> Builder:
    builder = Builder(outer.is_compiled)
    builder.origin, builder.device = outer.origin, outer.device
    return builder


def _condition(builder: Builder, operands: Sequence[Value], trips: int) -> Graph:
    counter, *_ = (builder.parameter(value.type) for value in operands)
    return builder.finish("more_tiles", [builder.map("Less", counter, trips)])


def _collectors(schedule: Schedule, backend: Backend) -> tuple[list[Collector], list[int]]:
    """The collectors, and how many values each takes."""
    collectors: list[Collector] = []
    widths: list[int] = []
    for result, outputs in zip(schedule.results, _grouped(schedule.trip.graph.outputs, schedule.trip.widths)):
        sink = result.sink
        if sink.is_reducing:
            collectors.append(_Reduction(sink.node, result, [v.type for v in outputs], schedule))
            widths.append(len(outputs))
            continue
        for value in result.values:
            axis = sink.result(value.index).cut.index(ROOT)
            collectors.append(
                backend.collector(
                    Tiled(
                        value,
                        axis,
                        value.shape[axis] // schedule.units,
                        schedule.trips,
                        schedule.remainder > 0,
                    )
                )
            )
            widths.append(1)
    return collectors, widths


def _grouped(values: Sequence[Value], widths: Sequence[int]) -> list[list[Value]]:
    remaining = iter(values)
    return [list(islice(remaining, width)) for width in widths]
