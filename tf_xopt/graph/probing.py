"""Finds how an op's results depend on unknown sizes, by trying it with primes in their place.

A result that factors alike under two choices of primes is that product of the unknowns.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_xopt.graph.extents import Extent, Size, Unknown, product
from tf_xopt.graph.registry import ShapeError

Substitute = Callable[[Size], int]
# From a way to replace sizes to a list of numbers for each result; None where one is not known.
Trial = Callable[[Substitute], Sequence[Sequence[int | None] | None]]
Found = list[list[Size | None] | None]


@functools.cache
def _primes(start: int, count: int) -> list[int]:
    found = (n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(found, count))


def probe(unknowns: Sequence[Unknown], trial: Trial, largest: int = 2000) -> Found | None:
    """None if the op rejects the sizes. Input sizes that it only accepts when equal are made equal."""
    inputs = [unknown for unknown in unknowns if not unknown.op]
    pairs = list(itertools.combinations(inputs, 2)) if 2 < len(inputs) <= 6 else []
    for equal in ((), *pairs, *[tuple(inputs)] * (len(inputs) > 1)):
        # The second order is reversed, so that the smaller of two sizes is not taken for one of them.
        choices = (_primes(1000, len(unknowns)), _primes(largest, len(unknowns))[::-1])
        try:
            first, second = (_attempt(dict(zip(unknowns, primes)), equal, trial) for primes in choices)
        except ShapeError:
            continue
        for unknown in equal:
            unknown.equate(equal[0])
        return [
            None
            if a is None or b is None or len(a) != len(b)
            else [m if m == n else None for m, n in zip(a, b)]
            for a, b in zip(first, second)
        ]
    return None


def _attempt(primes: dict[Unknown, int], equal: Sequence[Unknown], trial: Trial) -> Found:
    values = {unknown: primes[equal[0] if unknown in equal else unknown] for unknown in primes}

    def substitute(size: Size) -> Any:
        if not isinstance(size, Extent):
            return size
        return size.coefficient * math.prod(values[unknown] for unknown in size.unknowns.elements())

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
