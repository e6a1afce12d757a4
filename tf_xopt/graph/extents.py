"""Sizes that are unknown until the graph runs. Some can still be planned with, and computed when it does."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any, overload

_serials = itertools.count()
_MEASURED = "Measured"


class Unknown:
    """A size that an input has, one that depends on data, or one that an op computes from other sizes."""

    def __init__(self, planned: int, op: str = "", operands: tuple[Size, ...] = ()) -> None:
        self.planned, self.op, self.operands = planned, op, operands
        self.serial = next(_serials)
        self._same_as: Unknown | None = None

    @property
    def root(self) -> Unknown:
        unknown = self
        while unknown._same_as:
            unknown = unknown._same_as
        return unknown

    @property
    def is_measured(self) -> bool:
        """Whether it depends on data. Its one operand is then its bound."""
        return self.op == _MEASURED

    def equate(self, other: Unknown) -> None:
        first, second = sorted((self.root, other.root), key=lambda unknown: unknown.serial)
        if first is not second:
            second._same_as = first


class UnknownSizeError(TypeError):
    """A size that is unknown until the graph runs was needed as a number."""


class UnknownSize:
    """Not a number: it cannot be added to, or be an index, a length or a constant.

    For costs, and for choices between forms that are both right, `planned` is the size to plan with, and `<`
    and `/` go by that.
    """

    __slots__ = ("planned",)

    def __init__(self, planned: int = 1) -> None:
        self.planned = planned

    def __mul__(self, other: Size) -> Size:
        return other and Symbol(self.planned * operator.index(planned(other)))

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __floordiv__(self, other: Size) -> Size:
        return 1 if other is self else Symbol(self.planned // planned(other))

    def __rfloordiv__(self, other: int) -> Size:
        return other and Symbol(other // self.planned)

    def __mod__(self, other: Size) -> int:
        """Zero only if the division is exact for every size."""
        return int(other is not self and other != 1)

    def __rmod__(self, other: int) -> int:
        return int(other != 0)

    def __truediv__(self, other: Size | float) -> float:
        return self.planned / planned(other)

    def __rtruediv__(self, other: float) -> float:
        return other / self.planned

    def __lt__(self, other: Size | float) -> bool:
        return self.planned < planned(other)

    def __le__(self, other: Size | float) -> bool:
        return self.planned <= planned(other)

    def __gt__(self, other: Size | float) -> bool:
        return self.planned > planned(other)

    def __ge__(self, other: Size | float) -> bool:
        return self.planned >= planned(other)

    def __repr__(self) -> str:
        return "?"


Size = int | UnknownSize


class Symbol(UnknownSize):
    """A size of which nothing is known. It equals only itself."""


class Bounded(Symbol):
    """The number of values in a sparse or ragged argument."""

    def __init__(self, most: int, dense_shape: tuple[int, ...] | None) -> None:
        super().__init__()
        self.most, self.dense_shape = most, dense_shape


class Capped(Symbol):
    """A size that depends on data, and counts at its bound. Nothing is cut along it."""


class Extent(UnknownSize):
    """A whole number times a product of unknowns, which the graph can compute when it runs.

    Products and exact quotients stay extents, and `derived` gives one for any other op.
    """

    def __init__(self, coefficient: int, unknowns: Iterable[Unknown]) -> None:
        self.coefficient, self._unknowns = coefficient, tuple(unknowns)
        super().__init__(coefficient * math.prod(unknown.planned for unknown in self._unknowns))

    @property
    def unknowns(self) -> Counter[Unknown]:
        return Counter(unknown.root for unknown in self._unknowns)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Extent) or self.coefficient != other.coefficient:
            return False
        return self._unknowns == other._unknowns or self.unknowns == other.unknowns

    def __hash__(self) -> int:
        return hash(self.planned)  # its unknowns may yet be found equal to others

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Symbol):
            return other * self
        coefficient, unknowns = _parts(other)
        return product(self.coefficient * coefficient, self.unknowns + unknowns)

    def __floordiv__(self, other: Size) -> Size:
        if self % other:
            return super().__floordiv__(other)
        coefficient, unknowns = _parts(other)
        return product(self.coefficient // coefficient, self.unknowns - unknowns)

    def __mod__(self, other: Size) -> int:
        if isinstance(other, Symbol):
            return 1
        coefficient, unknowns = _parts(other)
        return int(bool(self.coefficient % coefficient or unknowns - self.unknowns))

    def __repr__(self) -> str:
        return "?" if self.coefficient == 1 else f"{self.coefficient}·?"


@overload
def planned(size: Size) -> int: ...
@overload
def planned(size: float) -> float: ...
def planned(size: Size | float) -> float:
    """The number to plan with. It will do for a cost, and must never reach the graph."""
    return size.planned if isinstance(size, UnknownSize) else size


def _parts(size: Size) -> tuple[int, Counter[Unknown]]:
    return (
        (size.coefficient, size.unknowns)
        if isinstance(size, Extent)
        else (operator.index(number(size)), Counter())
    )


def product(coefficient: int, unknowns: Counter[Unknown]) -> Size:
    return Extent(coefficient, unknowns.elements()) if unknowns and coefficient else coefficient


def derived(planned: int, op: str = "", *operands: Size) -> Extent:
    """The result of a binary op on two sizes; without an op, a new size of an input."""
    return Extent(1, [Unknown(max(planned, 1), op, operands)])


def measured(planned: int, bound: Size) -> Extent:
    """A new size that depends on data, and that is read from the shape of the first tensor to have it."""
    return derived(planned, _MEASURED, bound)


def measured_in(sizes: Iterable[Any] | None) -> list[Unknown]:
    """The sizes that depend on data, of those that these are computed from."""
    found = []
    for unknown in unknowns_in(sizes) if sizes else ():
        found += [unknown] if unknown.is_measured else measured_in(unknown.operands)
    return found


def at_most(size: Size) -> Size:
    """The size, with each factor that depends on data at its bound."""
    if not isinstance(size, Extent):
        return size
    factors = (u.operands[0] if u.is_measured else Extent(1, [u]) for u in size.unknowns.elements())
    return size_of([size.coefficient, *factors])


def common_divisor(*sizes: Size) -> Size:
    """The greatest, whatever the unknowns turn out to be."""
    if not has_extents(sizes):
        return math.gcd(*sizes)  # type: ignore[arg-type]
    coefficients, unknowns = zip(*(_parts(size) for size in sizes if size))
    shared = unknowns[0]
    for others in unknowns[1:]:
        shared = shared & others
    return product(math.gcd(*coefficients), shared)


def size_of(shape: Iterable[Size]) -> Size:
    """The number of elements."""
    return math.prod(shape)  # type: ignore[arg-type,unused-ignore]


def number(size: Size) -> int:
    """A size that must be known."""
    if isinstance(size, UnknownSize):
        raise UnknownSizeError("a size that is unknown until the graph runs was used as a number")
    return size


def numbers(sizes: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(number, sizes))


def has_extents(sizes: Iterable[Any] | None) -> bool:
    return Extent in map(type, sizes or ())


def fits_int32(size: Size) -> bool:
    """Whether it does on every run. An input's dimension is taken to; a product of several is not."""
    return abs(planned(size)) < 2**31 and not (isinstance(size, Extent) and size.unknowns.total() > 1)


def unknowns_in(sizes: Iterable[Any]) -> list[Unknown]:
    found = {unknown for size in sizes if isinstance(size, Extent) for unknown in size.unknowns}
    return sorted(found, key=lambda unknown: unknown.serial)
