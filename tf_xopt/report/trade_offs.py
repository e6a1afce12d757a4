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
    run with no tiles or checkpoints.
    """

    def __init__(
        self,
        written: Cost,
        limit: float,
        cost: Cost,
        ample_limit: float,
        cost_within: Callable[[int], Cost | None],
    ) -> None:
        self._written, self._limit, self._cost, self._ample = written, limit, cost, rounded_up(ample_limit)
        self._cost_within = functools.cache(lambda other: cost if other == limit else cost_within(other))

    def warning(self) -> str | None:
        cost, written = self._cost, self._written
        arithmetic, time = self._ratios(cost)
        is_dear = arithmetic > _DEAR and cost.flops - written.flops > _NOTABLE_FLOPS
        is_slow = time > _DEAR and cost.seconds - written.seconds > _NOTABLE_SECONDS
        if not is_dear and not is_slow:
            return None
        costs = ((limit, self._cost_within(limit)) for limit in self._limits(_TRIED_MULTIPLES))
        cheap = next(
            (limit for limit, cost in costs if cost and max(self._ratios(cost)) <= _CHEAP), self._ample
        )
        return (
            f"within {format_size(self._limit)} it takes {arithmetic:.1f} times the arithmetic of the "
            f"function as written, and about {time:.1f} times as long. A memory limit of "
            f"{format_size(cheap)} would make it cheap"
        )

    def curve(self) -> list[TradeOff]:
        """Without the limits that would be refused. A small graph has none, as each takes a plan."""
        if max(self._written.flops, self._cost.flops) < _NOTABLE_FLOPS:
            return []
        limits = [*self._limits(_SHOWN_MULTIPLES), self._ample]
        return [
            TradeOff(
                memory_limit=limit,
                peak_bytes=cost.peak,
                flops=cost.flops,
                relative_time=round(self._ratios(cost)[1], 2),
            )
            for limit in limits
            if (cost := self._cost_within(limit))
        ]

    def _limits(self, multiples: tuple[float, ...]) -> list[int]:
        limits = (int(self._limit) if n == 1 else rounded_up(n * self._limit) for n in multiples)
        return [limit for limit in limits if limit < self._ample]

    def _ratios(self, cost: Cost) -> tuple[float, float]:
        """Of arithmetic and of time."""
        return cost.flops / max(1, self._written.flops), cost.seconds / max(1e-9, self._written.seconds)
