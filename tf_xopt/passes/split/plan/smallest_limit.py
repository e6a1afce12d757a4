"""The smallest limit that works, found from the graph alone, and so the same whatever limit was asked for."""

from __future__ import annotations

import math
from collections.abc import Callable

from tf_xopt.sizes import format_size, parse_size

_PRECISION = 1.08
_DESCENT = 16
_MOST_TRIES = 24


def smallest_limit(start: float, needed: Callable[[int], float]) -> int | None:
    """A limit of three digits that works, where one about 8% lower does not. None if none was found.

    `needed` plans for a limit, and gives the limit that the plan calls for. Where that is more, it is a good
    guess at the answer, so the search should start low.
    """
    fails, works, guess, misses = 0, math.inf, start, 0
    for _ in range(_MOST_TRIES):
        limit = parse_size(format_size(min(max(guess, 1), 2**62)))
        if not fails < limit < works:
            break
        is_first_success = works == math.inf
        if (need := needed(limit)) <= limit:
            works = limit
        else:
            fails, misses = limit, misses + 1
        if works <= _PRECISION * fails:
            break
        if works == math.inf:
            # The loops need some room too. With each miss they are left more.
            guess = max(need * (1 + 0.03 * misses), fails * (1 + 0.01 * 2**misses))
        elif not fails:
            guess = works / _DESCENT
        elif is_first_success:
            guess = works / (_PRECISION - 0.01)
        else:
            guess = math.sqrt(fails * works)
    return None if works == math.inf else int(works)
