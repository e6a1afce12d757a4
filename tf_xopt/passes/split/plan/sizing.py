"""Chooses a loop's tile, and whether its trips get loops of their own."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

from tf_xopt.backends import Backend
from tf_xopt.graph.extents import Size
from tf_xopt.passes.split.plan.plan import Loop, Plan, Price, partial_bytes
from tf_xopt.passes.split.plan.pricing import loop_footprint, loop_seconds, trip_price
from tf_xopt.passes.split.plan.shares import Shares, spread_seconds
from tf_xopt.passes.split.plan.timing import LoopModel, Tiling
from tf_xopt.passes.split.tasks import Body
from tf_xopt.rules.exchanges import Cluster

# From a body, a tile, whether it is the first, a budget and a ceiling on tensors to the plan for that trip.
PlanTrip = Callable[[Body, Size, bool, float, float], Plan]

# By model, as the loops that do the same work share one, and then by tile.
_trip_prices: WeakKeyDictionary[LoopModel, dict[Size, Price]] = WeakKeyDictionary()

_MOST_SHRINKS = 4
_MISJUDGED = 2  # nesting is thought over if the plan for a trip takes this many times what was expected
_MOST_WASTE = 0.7  # the share of a loop's room that the allocator may waste


class Sizer:
    """For one loop. Without `plan_trip` it cannot nest, and without `cluster` it cannot be spread.

    `ceiling` bounds the bytes of any tensor of a trip. It is the user's, or that of the enclosing loop.
    """

    def __init__(
        self,
        body: Body,
        model: LoopModel,
        backend: Backend,
        ceiling: float,
        scheduler: str | None,
        plan_trip: PlanTrip | None,
        cluster: Cluster | None = None,
    ) -> None:
        self._model, self._body, self._backend = model, body, backend
        self._ceiling, self._scheduler, self._plan_trip = ceiling, scheduler, plan_trip
        self._cluster = cluster
        self._shared_by: Cluster | None = None  # what the tiles are evened for

    def seconds(self, room: float) -> float:
        """Roughly what `fastest` will take, found without planning any trip."""
        if partial_bytes(self._body) > room:
            return math.inf
        [tiling] = self.tilings(room, is_complete=False)
        return min(tiling.seconds, spread_seconds(self._model, tiling, self._cluster, room))

    def fastest(self, room: float, may_nest: bool) -> Loop:
        """The loop that is expected to be fastest within the room, or else one that comes close to it."""
        return self._spread(room, may_nest) or self._alone(room, may_nest)

    def _spread(self, room: float, may_nest: bool) -> Loop | None:
        if not (cluster := self._cluster):
            return None
        [tiling] = self.tilings(room, is_complete=False)
        if spread_seconds(self._model, tiling, cluster, room) == math.inf:
            return None
        held = Shares(Loop(self._body, self._model.evened(tiling.tile, cluster)), cluster).held_bytes
        sharing = copy.copy(self)
        sharing._shared_by = cluster
        loop = sharing._alone(room - held, may_nest)
        shares = Shares(loop, cluster)
        loop = replace(loop, cluster=cluster, footprint=shares.footprint(loop.footprint))
        is_possible = (
            shares.tiles > 1 and shares.exchange_bytes <= room and (not loop.inner or loop.inner.fits)
        )
        return loop if is_possible else None

    def _evened(self, tile: int) -> int:
        return self._model.evened(tile, self._shared_by)

    def _alone(self, room: float, may_nest: bool) -> Loop:
        [tiling] = self.tilings(room, is_complete=False)
        least = self._body.least_tile
        if not may_nest:
            tile = least if tiling.is_nested else self._evened(tiling.tile)
            return self.flat(Loop(self._body, tile, room=room, seconds=self._model.seconds(tile)))
        loop = self.loop(tiling, room)
        # What a nested loop cannot cut shrinks only with the outer tile.
        for tile in dict.fromkeys([math.isqrt(loop.tile * least), least]):
            if loop.inner and not loop.inner.fits and tile < loop.tile:
                loop = self.loop(Tiling(self._model.seconds(tile, room), tile, is_nested=True), room)
        if loop.inner and (not loop.inner.fits or loop_seconds(loop) > _MISJUDGED * loop.seconds):
            flat = self._fastest_flat(room)
            if flat and (not loop.inner.fits or flat.seconds < loop_seconds(loop)):
                return flat
        return loop

    def _fastest_flat(self, room: float) -> Loop | None:
        for tiling in self._model.ranked(min(self._ceiling_in(room), room)):
            loop = Loop(self._body, self._evened(tiling.tile), room=room, seconds=tiling.seconds)
            if not tiling.is_nested and self._fits_flat(loop):
                return self.flat(loop)
        return None

    def tilings(self, room: float, is_complete: bool = True) -> list[Tiling]:
        """The best tiling whose trip fits, if any does. If `is_complete`, all that are as small follow."""
        model, ceiling = self._model, min(self._ceiling_in(room), room)
        # On a GPU, planning the trips of long tiles in too little room triples a network's planning time.
        keeps_long_tile = self._plan_trip and not self._backend.fuses_reductions
        for _ in range(_MOST_SHRINKS):
            tiling = model.best(ceiling)
            tile = self._evened(tiling.tile)
            if tiling.is_nested or tile <= self._body.least_tile or self._trip_price(tile).peak <= room:
                break
            if keeps_long_tile and self._trip_price(self._body.least_tile).peak > room:
                tiling = tiling._replace(is_nested=True)  # no tile is small enough, so it need not shrink
                break
            ceiling = 0.95 * model.largest_bytes(tile) * room / max(1, self._trip_price(tile).peak)
        return [tiling, *(model.ranked(ceiling) if is_complete else ())]

    def loop(self, tiling: Tiling, room: float) -> Loop:
        """The loop with this tiling. Its trips get plans if it says so, or if they do not fit."""
        loop = Loop(
            self._body, self._evened(tiling.tile), tiling.is_turned, room=room, seconds=tiling.seconds
        )
        if not self._plan_trip or (not tiling.is_nested and self._fits_flat(loop)):
            return self.flat(loop)
        tile, left, _ = loop.division
        inner = self._plan_trip(self._body, tile, False, room, self._ceiling_in(room))
        if flat := self._flat_instead(loop, inner):
            return flat
        loop, prices = (
            replace(loop, inner=inner if inner.changes_graph or not inner.fits else None),
            [inner.price],
        )
        if left and not inner.is_hopeless:
            first = self._plan_trip(self._body, left, True, room, self._ceiling_in(room))
            loop, prices = (
                replace(loop, inner_remainder=first if first.changes_graph else None),
                [*prices, first.price],
            )
        return replace(loop, footprint=loop_footprint(loop, prices, self._backend))

    def with_library_within(self, loop: Loop, most_bytes: float) -> Loop:
        """A flat loop with a smaller tile, if what libraries take for it is above this."""
        if loop.inner or loop.footprint.library <= most_bytes:
            return loop
        # Half of a tile that leaves no remainder often leaves none either.
        halvings = math.ceil(math.log2(loop.footprint.library / most_bytes))
        tile = self._model.evened(loop.tile >> halvings, loop.cluster)
        return self.flat(replace(loop, tile=tile, seconds=self._model.seconds(tile)))

    def flat(self, loop: Loop) -> Loop:
        """The loop with no others inside it, and with its footprint."""
        tile, left, _ = loop.division
        prices = [self._flat_price(units, loop.room) for units in (tile, *[left] * (left > tile))]
        return replace(loop, footprint=loop_footprint(loop, prices, self._backend))

    def _flat_instead(self, loop: Loop, inner: Plan) -> Loop | None:
        """A loop with no others inside it that is better than this one with that plan for its trip."""
        model, (tile, left, _) = self._model, loop.division
        if not inner.fits and model.largest_bytes(max(tile, left)) <= self._ceiling:
            plain = self.flat(loop)
            if plain.footprint.total <= loop.room:
                return plain
        # A nested loop that only cuts the tile's own axis again holds a second copy of the state for nothing.
        loops = [step for plan in inner.walk() for step in plan.steps if isinstance(step, Loop)]
        if len(loops) != 1 or loops[0].body.units != tile or loops[0].tile < self._body.least_tile:
            return None
        # Without that copy, there may be room for a larger tile.
        tiles = [self._evened(min(factor * loops[0].tile, loop.tile)) for factor in (1, 2)]
        singles = (replace(loop, tile=each) for each in sorted(tiles, key=model.seconds))
        return next((self.flat(single) for single in singles if self._fits_flat(single)), None)

    def _trip_price(self, tile: Size) -> Price:
        known = _trip_prices.setdefault(self._model, {})
        if tile not in known:
            known[tile] = trip_price(self._body, tile, self._backend)
        return known[tile]

    def _flat_price(self, tile: Size, room: float) -> Price:
        free = self._trip_price(tile)
        return (
            free if free.peak <= room else trip_price(self._body, tile, self._backend, room, self._scheduler)
        )

    def _fits_flat(self, loop: Loop) -> bool:
        tile, left, _ = loop.division
        is_below_ceiling = self._model.largest_bytes(max(tile, left)) <= self._ceiling_in(loop.room)
        return is_below_ceiling and self._trip_price(tile).peak <= loop.room

    def _ceiling_in(self, room: float) -> float:
        """The given ceiling, or a lower one that kernels can index, and at which little room is wasted."""
        usual = max(1, min(self._ceiling, room, self._backend.profile.cache_size))  # there may be no room
        trips = int(self._model.largest_bytes(self._body.units) / usual)
        bearable = self._backend.churn_ceiling(usual, trips, _MOST_WASTE * room)
        if bearable < math.inf:
            return bearable
        largest = self._backend.largest_tile
        return min(self._ceiling, largest) if room > largest else self._ceiling
