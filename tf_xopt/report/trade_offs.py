"""What a limit costs, and what other limits would, so that a user can choose."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tf_xopt.proto.report_pb2 import TradeOff
from tf_xopt.sizes import format_size, rounded_up

# In multiples of the graph as written: a plan that gets a warning, and one that the warning may point to.
_DEAR, _CHEAP = 3, 1.5
# Less extra work than this would not be noticed, whatever its ratio.
_NOTABLE_FLOPS, _NOTABLE_SECONDS = 10**9, 0.1
_SHOWN_MULTIPLES = (1 / 2, 1, 2, 4)  # of the limit
_TRIED_MULTIPLES = (2, 4, 16, 256)


class Cost(NamedTuple):
    peak: int
    flops: float
    seconds: float  # estimated


class TradeOffs:
    """For a graph whose limit shaped its plan.

    `cost_within` plans it for another limit, and gives None if that is refused. Under `ample_limit` it would
    run with no tiles or checkpoints, and `unsplit` gives its cost if it does, without planning.
    """

    def __init__(
        self,
        written: Cost,
        limit: float,
        cost: Cost,
        ample_limit: float,
        cost_within: Callable[[int], Cost | None],
        unsplit: Callable[[], Cost],
        stock_seconds: Callable[[], float],
        is_slow_to_plan: bool,
    ) -> None:
        self._unsplit, self.is_slow_to_plan = functools.cache(unsplit), is_slow_to_plan
        self._stock_seconds = functools.cache(stock_seconds)
        self._tried = [int(limit)]  # the limits that were planned for before there was a report
        self._written, self._limit, self._cost, self._ample = written, limit, cost, rounded_up(ample_limit)
        self._cost_within = functools.cache(lambda other: cost if other == limit else cost_within(other))

    def warning(self) -> str | None:
        cost, written = self._cost, self._written
        arithmetic, time = self._ratios(cost)
        is_dear = arithmetic > _DEAR and cost.flops - written.flops > _NOTABLE_FLOPS
        is_slow = time > _DEAR and cost.seconds - written.seconds > _NOTABLE_SECONDS
        if not is_dear and not is_slow:
            return None
        cheap = self._ample
        for limit in self._limits(_TRIED_MULTIPLES):
            self._tried.append(limit)
            if (other := self._cost_within(limit)) and max(self._ratios(other)) <= _CHEAP:
                cheap = limit
                break
        return (
            f"within {format_size(self._limit)} it takes {arithmetic:.1f} times the arithmetic of the "
            f"function as written, and about {self._against_stock(cost):.1f} times as long. A memory limit "
            f"of {format_size(cheap)} would make it cheap"
        )

    def curve(self, is_whole: bool) -> list[TradeOff]:
        """Without the limits that would be refused. A small graph has none, as each takes a plan.

        Unless it must be whole, a graph that is slow to plan gets only the points that need no new plan.
        """
        if max(self._written.flops, self._cost.flops) < _NOTABLE_FLOPS:
            return []
        if self.is_slow_to_plan and not is_whole:
            costs = {limit: self._cost_within(limit) for limit in self._tried} | {
                self._ample: self._unsplit()
            }
        else:
            costs = {
                limit: self._cost_within(limit) for limit in (*self._limits(_SHOWN_MULTIPLES), self._ample)
            }
        return [
            TradeOff(
                memory_limit=limit,
                peak_bytes=cost.peak,
                flops=cost.flops,
                relative_time=float(f"{self._against_stock(cost):.3g}"),
                seconds=cost.seconds,
            )
            for limit, cost in costs.items()
            if cost
        ]

    def _limits(self, multiples: tuple[float, ...]) -> list[int]:
        limits = (int(self._limit) if n == 1 else rounded_up(n * self._limit) for n in multiples)
        return [limit for limit in limits if limit < self._ample]

    def _against_stock(self, cost: Cost) -> float:
        return cost.seconds / max(1e-9, self._stock_seconds())

    def _ratios(self, cost: Cost) -> tuple[float, float]:
        """Of arithmetic and of time, against the graph as written and as a plan would count it."""
        return cost.flops / max(1, self._written.flops), cost.seconds / max(1e-9, self._written.seconds)
