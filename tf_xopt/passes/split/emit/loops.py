"""A planned loop as a While op.

Its state is a counter, then what each collector carries, then the first unit and the body's operands, which
never change. If the tile does not divide the axis, the remainder runs before the loop and starts that state.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.backends.backend import Collector, Tiled
from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.extents import Size, planned
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.graph.types import DType, TensorType
from tf_xopt.passes.split.plan.plan import Division, Loop
from tf_xopt.passes.split.tasks import Result, Task


class Phase(NamedTuple):
    trips: Size
    condition: Graph
    body: Graph


class WhileLoop:
    """Adds what comes before the loop. `finish` adds the loop, given its `condition` and its `body`.

    A loop in phases is several While ops, each of which goes on from the state that the last one left.
    """

    def __init__(
        self,
        rewriter: Rewriter,
        loop: Loop,
        division: Division,
        backend: Backend,
        index_type: DType,
        remainder: Graph | None,
        zero: Value,
    ) -> None:
        assert remainder or not loop.body.overhangs
        self._rewriter, self._loop, self._division = rewriter, loop, division
        self._collectors, self._widths = self._made_collectors(backend)
        origin = rewriter.cast(zero, index_type)
        stored = [rewriter.values[value] for value in loop.body.operands]
        firsts: Sequence[Sequence[Value] | None] = [None] * len(self._collectors)
        if remainder:
            firsts = self._grouped(rewriter.inline(remainder, [origin, *stored]))
        state = [v for c, first in zip(self._collectors, firsts) for v in c.start(rewriter, origin, first)]
        self._operands = [rewriter.ints(0), *state, rewriter.plus(origin, division.remainder), *stored]

    def finish(self, phases: Sequence[Phase]) -> Node:
        """Returns the node after which the results are whole."""
        rewriter, operands, changing = self._rewriter, self._operands, 1 + sum(self._widths)
        if rewriter.is_compiled and len(phases) > 1:  # XLA would copy a constant into each, and fold it there
            operands = [rewriter.fenced(x) if x.op == "Const" and x.contents is None else x for x in operands]
        for trips, condition, body in phases:
            node = rewriter.add(
                "StatelessWhile",
                operands,
                [value.type for value in operands],
                cond=condition,
                body=body,
                output_shapes=tuple(ShapeAttr.of(value.shape) for value in operands),
                parallel_iterations=1,
            )
            node.trips = planned(trips)
            operands = [*node.outputs[:changing], *operands[changing:]]
        node, results = self._results(node, self._grouped(node.outputs[1:]))
        rewriter.values.update(zip((v for result in self._loop.body.results for v in result.values), results))
        return node

    def _results(self, loop: Node, states: list[list[Value]]) -> tuple[Node, list[Value]]:
        pairs = zip(self._collectors, states)
        return loop, [
            value for collector, state in pairs for value in collector.finish(self._rewriter, state)
        ]

    def body(self, trip: Graph) -> Graph:
        builder = self._inner_builder()
        counter, *rest = builder.parameters
        first_unit, *stored = rest[sum(self._widths) :]

        def start_of(tile: Value) -> Value:
            done = builder.times(builder.cast(tile, first_unit.dtype), self._division.tile)
            return builder.map("AddV2", done, first_unit)

        unit = start_of(counter)
        parts = self._grouped(builder.inline(trip, [start_of(self._tile_number(builder)), *stored]))
        state = [
            value
            for collector, old, new in zip(self._collectors, self._grouped(rest), parts)
            for value in collector.step(builder, old, new, counter, unit)
        ]
        return builder.finish("tile", [builder.plus(counter, 1), *state, first_unit, *stored])

    def _tile_number(self, builder: Builder) -> Value:
        """In the loop's body, the tile that this trip computes."""
        return builder.parameters[0]

    def condition(self, end: Size) -> Graph:
        builder = self._inner_builder()
        return builder.finish("more_tiles", [builder.map("Less", builder.parameters[0], end)])

    def _inner_builder(self) -> Builder:
        """With a parameter for each part of the state."""
        builder = Builder(self._rewriter.is_compiled)
        builder.origin, builder.device = self._rewriter.origin, self._rewriter.device
        for value in self._operands:
            builder.parameter(value.type)
        return builder

    def _grouped(self, values: Sequence[Value]) -> list[list[Value]]:
        """The first values, in a list for each collector."""
        remaining = iter(values)
        return [list(islice(remaining, width)) for width in self._widths]

    def _made_collectors(self, backend: Backend) -> tuple[list[Collector], list[int]]:
        """The collectors, and how many values each carries."""
        collectors: list[Collector] = []
        widths: list[int] = []
        loop, division = self._loop, self._division
        for result in loop.body.results:
            if result.sink.is_reducing:
                collectors.append(self._reduction(result))
                widths.append(len(loop.state_types(result)))
                continue
            stride, overhang = result.sink.cuts[0][1].scale // loop.body.units, result.sink.overhang
            for value, collected in zip(result.values, self._collected(result)):
                axis, has_remainder = result.axis(value), division.remainder > 0
                tiled = Tiled(collected, axis, 1 if overhang else stride, division.trips, has_remainder)
                collector = backend.collector(tiled)
                collectors.append(_Overhanging(collector, stride, overhang) if overhang else collector)
                widths.append(1)
        return collectors, widths

    def _collected(self, result: Result) -> Sequence[Value]:
        """Values of the types that the trips' tiles make up."""
        return result.values

    def _reduction(self, result: Result) -> Reduction:
        return Reduction(result.sink, self._loop.state_types(result), self._division.remainder > 0)


class _Overhanging(Collector):
    """For a result whose first tile is short. It hands another collector positions in place of units."""

    def __init__(self, inner: Collector, stride: Size, overhang: int) -> None:
        self._inner, self._stride, self._overhang = inner, stride, overhang

    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        return self._inner.start(builder, zero, first)

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        position = builder.plus(builder.times(unit, self._stride), -self._overhang)
        return self._inner.step(builder, state, new, trip, position)

    def finish(self, builder: Builder, state: list[Value]) -> list[Value]:
        return self._inner.finish(builder, state)


class Reduction(Collector):
    """Merges partial results with the op's combiner."""

    def __init__(self, sink: Task, state_types: list[TensorType], has_remainder: bool) -> None:
        assert sink.rule.combiner is not None
        self._node, self._combiner, self._types = sink.node, sink.rule.combiner, state_types
        self._is_started = has_remainder or self._combiner.starts_at_zero

    def _as_state(self, builder: Builder, partial: Sequence[Value]) -> list[Value]:
        return [builder.cast(value, type.dtype) for value, type in zip(partial, self._types, strict=True)]

    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        return self._as_state(builder, first or [builder.zeros_from(zero, type) for type in self._types])

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        new = self._as_state(builder, new)
        merged = self._combiner.merge(builder, self._node, state, new)
        if self._is_started:
            return merged
        return [builder.select(self._is_first(builder, trip), a, b) for a, b in zip(new, merged)]

    def _is_first(self, builder: Builder, trip: Value) -> Value:
        """Whether the state holds nothing yet."""
        return builder.map("Equal", trip, 0)

    def finish(self, builder: Builder, state: list[Value]) -> list[Value]:
        return self._combiner.finish(builder, self._node, state)
