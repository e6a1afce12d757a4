"""How a loop's tiles are shared out among replicas, and what that costs and saves.

Every replica runs the remainder, and then as many trips as any other. Where the tiles do not go round, the
last ones are computed again and discarded. Totals are then summed over the replicas, and all else is
gathered.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from tf_xopt.cost.heap import Footprint
from tf_xopt.graph.extents import has_extents, number
from tf_xopt.graph.ops import with_dim
from tf_xopt.graph.types import TensorType
from tf_xopt.passes.split.plan.plan import Loop
from tf_xopt.passes.split.tasks import Body, Result
from tf_xopt.rules.exchanges import GATHER, SUM, Cluster

if TYPE_CHECKING:
    from tf_xopt.passes.split.plan.timing import LoopModel, Tiling

WORTHWHILE = 0.85  # the share of its time alone that a spread loop must be under, as estimates are rough
BREAK_SECONDS = 200e-6  # to leave one compiled part and enter the next
_MOST_CANDIDATES = 512
_AS_EVEN = 50  # tiles whose shares differ by less than one part in so many are as good


class Shares(NamedTuple):
    """Of a loop, with all its sizes known."""

    loop: Loop
    cluster: Cluster

    @property
    def tiles(self) -> int:
        return number(self.loop.division.trips)

    @property
    def trips(self) -> int:
        """Of each replica."""
        return -(-self.tiles // self.cluster.replicas)

    @property
    def units(self) -> int:
        """Those that each replica computes."""
        return number(self.loop.division.remainder) + self.trips * self.loop.tile

    def types(self, result: Result) -> list[TensorType]:
        """What one replica has of a result after its trips."""
        if result.sink.is_reducing:
            return self.loop.state_types(result)
        stride = number(result.sink.cuts[0][1].scale // self.loop.body.units)
        length = self.units * stride - result.sink.overhang
        return [TensorType(x.dtype, with_dim(x.shape, result.axis(x), length)) for x in result.values]

    def sent(self) -> dict[str, list[TensorType]]:
        """The operands of each exchange."""
        found: dict[str, list[TensorType]] = {}
        for result in self.loop.body.results:
            found.setdefault(exchange_for(result), []).extend(self.types(result))
        return found

    def _sent_bytes(self) -> dict[str, int]:
        return {op: sum(type.nbytes for type in types) for op, types in self.sent().items()}

    @property
    def held_bytes(self) -> int:
        """While the trips run."""
        return sum(self._sent_bytes().values())

    @property
    def exchange_bytes(self) -> int:
        """The memory that the exchanges take, beside the whole results."""
        gathered = (
            self.cluster.result_bytes(GATHER, type.nbytes)
            for result in self.loop.body.results
            if exchange_for(result) == GATHER and not self._arrives_whole(result)
            for type in self.types(result)
        )
        buffers = max(self.cluster.buffer_bytes(*pair) for pair in self.sent().items())
        return sum(gathered) + self.held_bytes + buffers

    def _arrives_whole(self, result: Result) -> bool:
        """Whether the replicas' tiles, one after another, are the result."""
        is_even = self.units * self.cluster.replicas == self.loop.body.units
        if result.sink.is_reducing or not is_even:
            return False
        return all(n == 1 for x in result.values for n in x.shape[: result.axis(x)])

    @property
    def received_bytes(self) -> int:
        return sum(self.cluster.received_bytes(*pair) for pair in self._sent_bytes().items())

    def footprint(self, alone: Footprint) -> Footprint:
        return alone._replace(working=max(alone.working + self.held_bytes, self.exchange_bytes))

    def seconds(self, alone: float) -> float:
        """Finding the replica's rank is an exchange too."""
        exchanges = [(GATHER, 0), *self._sent_bytes().items()]
        travelling = sum(self.cluster.seconds(*pair) for pair in exchanges)
        return alone * self.units / number(self.loop.body.units) + travelling + BREAK_SECONDS


def exchange_for(result: Result) -> str:
    combiner = result.sink.rule.combiner
    return SUM if combiner and result.sink.is_reducing and combiner.is_sum else GATHER


def is_sized(body: Body) -> bool:
    """Collectives take tensors of one fixed shape."""
    values = (value for result in body.results for value in result.values)
    return isinstance(body.units, int) and not any(has_extents(value.shape) for value in values)


def balanced_tile(body: Body, tile: int, cluster: Cluster, alignment: int) -> int:
    """A tile of at most this size, and no less than half of it, that gives each replica least to do."""
    units, least = number(body.units), body.least_tile
    highest = max(least, min(tile, math.ceil(units / cluster.replicas)))
    lowest = max(least, (highest + 1) // 2)
    fewest, most = (math.ceil(units / cluster.replicas / each) for each in (highest, lowest))
    even = (units // (cluster.replicas * trips) for trips in range(fewest, most + 1)[:_MOST_CANDIDATES])
    candidates = {*range(highest, lowest - 1, -1)[:_MOST_CANDIDATES], *even}

    def unevenness(tile: int) -> tuple[int, ...]:
        shares = Shares(Loop(body, tile), cluster)
        excess = _AS_EVEN * (shares.units * cluster.replicas - units) // units
        is_ragged = shares.tiles % cluster.replicas > 0
        return excess, body.remainder(tile) > 0, is_ragged, tile % alignment > 0, -tile

    return min((tile for tile in candidates if lowest <= tile <= highest), key=unevenness)


def spread_seconds(model: LoopModel, tiling: Tiling, cluster: Cluster | None, room: float) -> float:
    """For a loop of about this tiling, if it is spread. Infinite if that is not possible or not worth it."""
    if not (cluster and is_sized(model.body)) or tiling.seconds < BREAK_SECONDS:
        return math.inf
    tile = model.evened(tiling.tile, cluster)
    shares = Shares(Loop(model.body, tile), cluster)
    if shares.tiles < 2 or shares.exchange_bytes > room:
        return math.inf
    is_alike = tiling.is_nested or 2 * tile >= tiling.tile
    seconds = shares.seconds(tiling.seconds if is_alike else max(tiling.seconds, model.seconds(tile)))
    return seconds if seconds < WORTHWHILE * tiling.seconds else math.inf
