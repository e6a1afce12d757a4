"""The part of a tensor that one trip of a loop covers, and how an op maps that to its operands.

Regions are plain values. Two ways through a graph that arrive at the same part of a tensor give equal
regions, and regions that overlap have a hull. So a stencil of n steps asks for n regions, not 4^n.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tf_xopt.graph.extents import Size, number, planned

# Two strided windows merge only if the hull's step is at least this share of theirs.
_LEAST_SHARE_OF_STEP = 1 / 4


class _Counter(enum.Enum):
    LOOP = "i"

    __hash__ = object.__hash__  # an enum's own is slow, and windows are hashed all the time


LOOP = _Counter.LOOP  # the index that the loop itself counts through


class Window(NamedTuple):
    """Positions on one axis: `offset + step * i`, for each i that a trip covers.

    Over the whole loop, i takes `scale` values, from 0. Each trip takes its share of that run, and `halo`
    more after it. The halo is negative for a hull of strided windows that leaves a gap between trips. If
    `index` is a lookup, i takes the values that it lists for the trip instead.

    A window may reach past the ends of its axis, as that of a padded tensor does. A tile holds arbitrary
    values there, and the op that asked for it masks them.
    """

    index: _Counter | Lookup  # type: ignore[assignment]
    scale: Size
    offset: int = 0
    halo: int = 0
    step: int = 1

    @property
    def is_run(self) -> bool:
        """Whether the positions are consecutive."""
        return self.index is LOOP and self.step == 1

    def partitions(self, length: Size) -> bool:
        """Whether the trips cover an axis of this length in order, and each position once."""
        return self == (LOOP, length, 0, 0, 1)

    def size(self, tile: Size, units: Size) -> Size:
        """How many positions a trip covers, if it takes `tile` of the loop's `units`."""
        share = tile * (self.scale // units)
        return number(share) + self.halo if self.halo else share

    def stays_within(self, length: Size) -> bool:
        if self.partitions(length):
            return True
        count = self.index.map.length if isinstance(self.index, Lookup) else planned(self.scale) + self.halo
        return all(0 <= end < length for end in (self.offset, self.offset + self.step * (count - 1)))

    def hull(self, other: Window, size: float) -> Window | None:
        """The smallest window that holds both, or None if they lie apart when each has `size` positions."""
        if self == other:
            return self
        speed = self.scale * self.step
        if not (self.index is other.index is LOOP and speed == other.scale * other.step):
            return None
        step = math.gcd(self.step, other.step, self.offset - other.offset) * (1 if speed > 0 else -1)
        first = min(self.offset, other.offset, key=lambda offset: offset * step)
        halo = max((w.offset + w.step * (w.halo - 1) - first) // step + 1 for w in (self, other))
        is_dense = step / max(self.step, other.step, key=abs) >= _LEAST_SHARE_OF_STEP
        is_near = halo <= max(self.halo, 0) + max(other.halo, 0) + size
        return Window(LOOP, speed // step, first, halo, step) if is_dense and is_near else None

    def regrouped(self, length: Size, other_length: Size) -> Window | None:
        """The same elements on an axis that a reshape makes of this one, if they form a window there."""
        if length == other_length:
            return self
        if self.partitions(length):
            return Window(LOOP, other_length)
        if not self.is_run or other_length % length or not isinstance(ratio := other_length // length, int):
            return None
        return Window(LOOP, self.scale * ratio, self.offset * ratio, self.halo * ratio)


Region = tuple[Window | None, ...]  # a window on each axis, or None where it is whole


def common_region(regions: Iterable[Region]) -> Region:
    """A region that holds all of these, and is whole on any axis where they differ."""
    return tuple(windows[0] if len(set(windows)) == 1 else None for windows in zip(*regions))


@dataclass(frozen=True)
class Shift:
    """Position p of a result reads position `offset + step * p` of the operand."""

    offset: int
    step: int = 1


@dataclass(frozen=True)
class Wrap:
    """Position p reads position p mod `length`."""

    length: int


@dataclass(frozen=True)
class Clip:
    """Position p reads the nearest position below `length`."""

    length: int


@dataclass(frozen=True)
class Listed:
    """Position p reads the position, below `length`, that another of the op's operands lists at p."""

    length: int
    operand: int


IndexMap = Shift | Wrap | Clip | Listed


@dataclass(frozen=True)
class Lookup:
    """Positions that have to be listed, as no offset and step describe them."""

    map: Wrap | Clip | Listed
    window: Window  # what the map is applied to
    source: Hashable = None  # for `Listed`, the tile that holds the list

    @cached_property
    def _hash(self) -> int:
        return hash((self.map, self.window, self.source))

    def __hash__(self) -> int:
        return self._hash  # lookups can be chained as deep as the graph


def mapped(window: Window, map: IndexMap, source: Hashable = None) -> Window:
    """What an op reads of an operand, for this window on its result."""
    if isinstance(map, Shift):
        return window._replace(offset=map.offset + map.step * window.offset, step=map.step * window.step)
    return Window(Lookup(map, window, source), window.scale, halo=window.halo)
