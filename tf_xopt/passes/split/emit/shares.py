"""A planned loop as one replica's share of its trips, and the exchanges that then make its results whole.

A replica takes a run of consecutive tiles, so that merging the replicas' results in order breaks ties as
one loop would. Where a mask makes later tiles dearer, and no result depends on the order, they take turns.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from tf_xopt.backends import Backend
from tf_xopt.graph import loops
from tf_xopt.graph.extents import number, numbers
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.graph.types import DType, TensorType
from tf_xopt.passes.split.emit.loops import Reduction, WhileLoop
from tf_xopt.passes.split.plan.plan import Division
from tf_xopt.passes.split.plan.shares import Shares, exchange_for
from tf_xopt.passes.split.tasks import Result
from tf_xopt.rules import exchanges


class SharedLoop(WhileLoop):
    """The replica's rank is the last part of its state."""

    def __init__(
        self,
        rewriter: Rewriter,
        shares: Shares,
        takes_turns: bool,
        backend: Backend,
        index_type: DType,
        remainder: Graph | None,
        zero: Value,
    ) -> None:
        self._shares, self._takes_turns = shares, takes_turns
        self._rank = exchanges.rank(rewriter, shares.cluster)
        # All of the loop's work then follows from the rank, which shows that it is this replica's own.
        zero = rewriter.map("Minimum", self._rank, zero)
        tile, left, _ = shares.loop.division
        division = Division(tile, left, shares.trips)
        super().__init__(rewriter, shares.loop, division, backend, index_type, remainder, zero)
        self._operands.append(self._rank)

    def _collected(self, result: Result) -> Sequence[Value]:
        return [Builder().parameter(type) for type in self._shares.types(result)]

    def _reduction(self, result: Result) -> Reduction:
        return _SharedReduction(self, result, self._loop.state_types(result), self._division.remainder > 0)

    def _tile_of(self, builder: Builder) -> Value:
        """In the loop's body, the number of this trip's tile. It may be past the last."""
        counter, rank, shares = builder.parameters[0], builder.parameters[-1], self._shares
        if self._takes_turns:
            return builder.map("AddV2", builder.times(counter, shares.cluster.replicas), rank)
        return builder.map("AddV2", builder.times(rank, shares.trips), counter)

    @property
    def _is_ragged(self) -> bool:
        return self._shares.tiles % self._shares.cluster.replicas > 0

    def is_spare(self, builder: Builder) -> Value | None:
        """In the loop's body, whether this trip only repeats the last tile. None if no trip does."""
        tiles = self._shares.tiles
        return builder.map("GreaterEqual", self._tile_of(builder), tiles) if self._is_ragged else None

    def is_first_replica(self, builder: Builder) -> Value:
        """Before the loop or in its body."""
        return builder.map("Equal", self._rank if builder is self._rewriter else builder.parameters[-1], 0)

    def _tile_number(self, builder: Builder) -> Value:
        tile = self._tile_of(builder)
        return builder.map("Minimum", tile, self._shares.tiles - 1) if self._is_ragged else tile

    def _results(self, loop: Node, states: list[list[Value]]) -> tuple[Node, list[Value]]:
        builder, remaining = self._rewriter, iter(zip(self._collectors, states))
        own: list[tuple[Result, list[Value]]] = []
        sent: dict[str, list[Value]] = defaultdict(list)
        for result in self._loop.body.results:
            if result.sink.is_reducing:
                parts = next(remaining)[1]
            else:
                parts = [c.finish(builder, state)[0] for _, (c, state) in zip(result.values, remaining)]
            own.append((result, parts))
            sent[exchange_for(result)] += parts
        received = {op: exchanges.exchanged(builder, op, self._shares.cluster, sent[op]) for op in sent}
        queues = {op: iter(values) for op, values in received.items()}
        results = [
            value
            for result, parts in own
            for value in self._whole(result, [next(queues[exchange_for(result)]) for _ in parts])
        ]
        return list(received.values())[-1][0].node, results

    def _whole(self, result: Result, received: list[Value]) -> list[Value]:
        combiner = result.sink.rule.combiner
        if not (combiner and result.sink.is_reducing):
            return [self._joined(result, *pair) for pair in zip(result.values, received)]
        state = received if combiner.is_sum else self._merged(result, received)
        return combiner.finish(self._rewriter, result.sink.node, state)

    def _merged(self, result: Result, gathered: list[Value]) -> Sequence[Value]:
        """The states of the replicas that had a tile, merged in order."""
        builder, shares, combiner = self._rewriter, self._shares, result.sink.rule.combiner
        assert combiner is not None
        busy = min(shares.tiles, shares.cluster.replicas)
        busy = busy if self._takes_turns else math.ceil(shares.tiles / shares.trips)
        count = len(gathered)

        def step(inner: Builder, state: list[Value]) -> tuple[list[Value], list[Node]]:
            rank, old, stacks = state[0], state[1 : 1 + count], state[1 + count :]
            merged = combiner.merge(inner, result.sink.node, old, [inner.gather(x, rank, 0) for x in stacks])
            return [inner.plus(rank, 1), *merged, *stacks], []

        start = [builder.ints(1), *(builder.gather(x, builder.ints(0), 0) for x in gathered), *gathered]
        loop = loops.add_loop(
            builder,
            list(map(loops.Carried.of, start)),
            lambda inner, state: ([inner.map("Less", state[0], busy)], []),
            step,
        )
        loop.trips = busy - 1
        return loop.outputs[1 : 1 + count]

    def _joined(self, result: Result, value: Value, gathered: Value) -> Value:
        """The first replica's remainder, and then the tiles of all, in order and without the spare ones."""
        builder, shares, axis = self._rewriter, self._shares, result.axis(value)
        replicas, shape = shares.cluster.replicas, numbers(value.shape)
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        length = number(gathered.shape[1 + axis])
        tile = self._loop.tile * number(result.sink.cuts[0][1].scale // self._loop.body.units)
        first = length - shares.trips * tile
        parts = builder.reshape(gathered, (replicas, before, length * after))
        tiles = builder.slice_axis(parts, 2, first * after, (length - first) * after)
        if self._takes_turns:
            tiles = builder.reshape(tiles, (replicas, before * shares.trips, tile * after))
        row = builder.reshape(builder.transpose(tiles, (1, 0, 2)), (before, tiles.size // before))
        pieces = [builder.slice_axis(row, 1, 0, (shape[axis] - first) * after)]
        if first:
            head = builder.slice(parts, (0, 0, 0), (1, before, first * after))
            pieces.insert(0, builder.reshape(head, (before, first * after)))
        return builder.reshape(builder.concat(pieces, 1), shape)


class _SharedReduction(Reduction):
    """Only the first replica counts the remainder, and none counts a spare trip."""

    def __init__(
        self, loop: SharedLoop, result: Result, types: list[TensorType], has_remainder: bool
    ) -> None:
        super().__init__(result.sink, types, has_remainder=False)
        self._loop, self._has_remainder = loop, has_remainder

    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        if first:
            first = [builder.select(self._loop.is_first_replica(builder), x, 0) for x in first]
        return super().start(builder, zero, first)

    def _is_first(self, builder: Builder, trip: Value) -> Value:
        is_first = super()._is_first(builder, trip)
        if not self._has_remainder:
            return is_first
        return builder.map(
            "LogicalAnd", is_first, builder.map("LogicalNot", self._loop.is_first_replica(builder))
        )

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        merged, is_spare = super().step(builder, state, new, trip, unit), self._loop.is_spare(builder)
        return [builder.select(is_spare, *pair) for pair in zip(state, merged)] if is_spare else merged
