"""The smallest limit that works, found from the graph alone, and so the same whatever limit was asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tf_xopt.sizes import rounded_up

_PRECISION = 1.07
_ROOM_FOR_LOOPS = 1.2  # a limit is tried this far above what the graph needs outside its loops
_MOST_TRIES = 24
# Once a limit works, the search goes on for as many tries as plan this many nodes in all.
_NODES_TO_REFINE = 600


class Need(NamedTuple):
    """What came of planning for one limit."""

    limit: float  # the limit that the plan calls for, which may be above or below the one it was made for
    is_emitted: bool  # if so, that limit is the final graph's and is sure to work. If not, it is a guess
    next_limit: float = 0  # the planner's own guess at one that works, if it has one


def smallest_limit(start: float, nodes: int, plan_for: Callable[[int], Need]) -> int | None:
    """A limit of three digits that an emitted plan fits, or None. `start` should be too low.

    The search ends when a limit 7% lower fails, or sooner the more `nodes` the graph has. The planner is not
    exhaustive, so a still lower limit may happen to work.
    """
    fails, works, guess, step = 0, math.inf, start, _PRECISION
    refinements = _NODES_TO_REFINE // nodes
    for _ in range(_MOST_TRIES):
        limit = rounded_up(guess)
        if not fails < limit < works:
            break
        need = plan_for(limit)
        if need.is_emitted:
            works = min(works, rounded_up(need.limit))
        if works > limit:
            fails = limit
        if works == math.inf:
            guess = need.next_limit or _ROOM_FOR_LOOPS * max(need.limit, limit)
            continue
        if not fails:  # nothing was hard yet, so these tries are cheap and do not count
            guess = works / 16
            continue
        if works <= 1.01 * _PRECISION * fails or (refinements := refinements - 1) < 0:
            break
        # The answer is most often just below, so come down in growing steps before halving the gap.
        guess, step = max(works / step, math.sqrt(fails * works)), step * step
    return None if works == math.inf else int(works)
