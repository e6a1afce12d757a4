"""Dimensions that are unknown until the graph runs, yet can be planned with and computed from."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

_serials = itertools.count()


class Unknown:
    """A size that an input has, or one that an op computes from other sizes."""

    def __init__(self, planned: int, op: str = "", operands: tuple[int, ...] = ()) -> None:
        self.planned, self.op, self.operands = planned, op, operands
        self.serial = next(_serials)
        self._same_as: Unknown | None = None

    @property
    def root(self) -> Unknown:
        unknown = self
        while unknown._same_as:
            unknown = unknown._same_as
        return unknown

    def equate(self, other: Unknown) -> None:
        first, second = sorted((self.root, other.root), key=lambda unknown: unknown.serial)
        if first is not second:
            second._same_as = first


class Extent(int):
    """A whole number times a product of unknowns. As an int, it is the size to plan with.

    Products and exact quotients stay extents. Any other arithmetic gives a plain number, which will do
    for a cost and must never reach the graph: `derived` gives one that can.
    """

    coefficient: int
    _unknowns: tuple[Unknown, ...]

    @staticmethod
    def of(unknown: Unknown) -> int:
        return product(1, Counter([unknown]))

    @property
    def unknowns(self) -> Counter[Unknown]:
        return Counter(unknown.root for unknown in self._unknowns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and _parts(self) == _parts(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return int(self) * other
        coefficient, unknowns = _parts(other)
        return product(self.coefficient * coefficient, self.unknowns + unknowns)

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        if not isinstance(other, int) or self % other:
            return int(self) // (int(other) if isinstance(other, int) else other)
        coefficient, unknowns = _parts(other)
        return product(self.coefficient // coefficient, self.unknowns - unknowns)

    def __mod__(self, other: Any) -> int:
        """Zero only if the division is exact for every size."""
        coefficient, unknowns = _parts(other)
        return int(bool(self.coefficient % coefficient or unknowns - self.unknowns))

    def __rmod__(self, other: int) -> int:
        return int(other != 0)

    def __repr__(self) -> str:
        return "?" if self.coefficient == 1 else f"{self.coefficient}·?"


def _parts(size: int) -> tuple[int, Counter[Unknown]]:
    return (size.coefficient, size.unknowns) if isinstance(size, Extent) else (size, Counter())


def product(coefficient: int, unknowns: Counter[Unknown]) -> int:
    if not unknowns or not coefficient:
        return coefficient
    extent = Extent(coefficient * math.prod(unknown.planned for unknown in unknowns.elements()))
    extent.coefficient, extent._unknowns = coefficient, tuple(unknowns.elements())
    return extent


def derived(planned: int, op: str = "", *operands: int) -> int:
    """The result of a binary op on two sizes; without an op, a new size of an input."""
    return Extent.of(Unknown(max(int(planned), 1), op, operands))


def common_divisor(*sizes: int) -> int:
    """The greatest, whatever the unknowns turn out to be."""
    if not has_extents(sizes):
        return math.gcd(*sizes)
    coefficients, unknowns = zip(*(_parts(size) for size in sizes if size))
    shared = unknowns[0]
    for others in unknowns[1:]:
        shared = shared & others
    return product(math.gcd(*coefficients), shared)


def has_extents(sizes: Iterable[Any] | None) -> bool:
    return Extent in map(type, sizes or ())


def fits_int32(size: int) -> bool:
    """Whether it does on every run. An input's dimension is taken to; a product of several is not."""
    return abs(size) < 2**31 and not (isinstance(size, Extent) and size.unknowns.total() > 1)


def unknowns_in(sizes: Iterable[Any]) -> list[Unknown]:
    found = {unknown for size in sizes if isinstance(size, Extent) for unknown in size.unknowns}
    return sorted(found, key=lambda unknown: unknown.serial)
