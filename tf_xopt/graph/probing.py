"""Finds how an op's results depend on unknown sizes, by trying it with primes in their place.

A result that factors alike under two choices of primes is that product of the unknowns.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.extents import Extent, Size, Unknown, product
from tf_xopt.graph.registry import ShapeError

Substitute = Callable[[Size], Size]
# From a way to replace sizes to a list of numbers for each result; None where one is not known.
Trial = Callable[[Substitute], Sequence[Sequence[int | None] | None]]
Found = list[list[Size | None] | None]
Same = Mapping[Unknown, Unknown]  # from a size to another that it equals
_MOST_FACTORS = 6


@functools.cache
def _primes(start: int, count: int) -> list[int]:
    found = (n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(found, count))


def probe(
    unknowns: Sequence[Unknown], trial: Trial, largest: int = 2000, by_axis: bool = True
) -> Found | None:
    """None if the op rejects the sizes. Input sizes that it only accepts when equal are made equal.

    `by_axis` tells that the op compares single sizes. Equal products do not say which factors are equal.
    """
    inputs = [unknown for unknown in unknowns if not unknown.op]

    def guesses() -> Iterator[Same]:
        yield {}
        if len(inputs) == 2 or (not by_axis and len(inputs) <= _MOST_FACTORS):
            yield from ({b: a} for a, b in itertools.combinations(inputs, 2))
        elif by_axis and (same := _compared(inputs, trial)):
            yield same

    for same in guesses():
        # The second order is reversed, so that the smaller of two sizes is not taken for one of them.
        choices = (_primes(1000, len(unknowns)), _primes(largest, len(unknowns))[::-1])
        try:
            first, second = (_attempt(dict(zip(unknowns, primes)), same, trial) for primes in choices)
        except ShapeError:
            continue
        for unknown, other in same.items():
            unknown.equate(other)
        return [
            None
            if a is None or b is None or len(a) != len(b)
            else [m if m == n else None for m, n in zip(a, b)]
            for a, b in zip(first, second)
        ]
    return None


def _compared(inputs: Sequence[Unknown], trial: Trial) -> Same:
    """Tries each two with all other sizes left open."""

    def accepts(values: Mapping[Unknown, int]) -> bool:
        try:
            trial(functools.partial(_substituted, values))
        except ShapeError:
            return False
        return True

    sets: DisjointSets[Unknown] = DisjointSets()
    p, q = _primes(1000, 2)
    for a, b in itertools.combinations(inputs, 2):
        if sets.find(a) is not sets.find(b) and not accepts({a: p, b: q}) and accepts({a: p, b: p}):
            sets.join(a, b)
    return {unknown: sets.find(unknown) for unknown in inputs if sets.find(unknown) is not unknown}


def _substituted(values: Mapping[Unknown, int], size: Size) -> Any:
    """An extent stays one unless all its unknowns have values."""
    if not isinstance(size, Extent) or not all(unknown in values for unknown in size.unknowns):
        return size
    return size.coefficient * math.prod(values[unknown] for unknown in size.unknowns.elements())


def _attempt(primes: dict[Unknown, int], same: Same, trial: Trial) -> Found:
    substitute = functools.partial(
        _substituted, {unknown: primes[same.get(unknown, unknown)] for unknown in primes}
    )
    return [
        None if sizes is None else [n and _factored(n, primes) for n in sizes] for sizes in trial(substitute)
    ]


def _factored(number: int, primes: Mapping[Unknown, int]) -> Size:
    unknowns: Counter[Unknown] = Counter()
    for unknown, prime in primes.items():
        while number % prime == 0:
            number //= prime
            unknowns[unknown] += 1
    return product(number, unknowns)
