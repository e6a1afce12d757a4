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

from tf_xopt.graph.extents import Size, common_divisor, number, planned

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
        shared = common_divisor(length, other_length)
        ours, theirs = length // shared, other_length // shared
        if not (self.is_run and isinstance(ours, int) and isinstance(theirs, int)):
            return None
        if self.scale % ours or self.offset % ours or self.halo % ours:
            return None
        return Window(
            LOOP, self.scale // ours * theirs, self.offset // ours * theirs, self.halo // ours * theirs
        )

    def filled(self) -> Window | None:
        """The shortest run that holds these positions, if they ascend in even steps."""
        if self.index is not LOOP or self.step < 0:
            return None
        return Window(LOOP, self.scale * self.step, self.offset, (self.halo - 1) * self.step + 1)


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


@dataclass(frozen=True)
class Reach:
    """Position p reads all from `(up * p + low) // down` to `(up * p + high) // down`.

    Those positions in turn read what `then` says, if it is given. Only a run has such a map.
    """

    up: int
    down: int
    low: int
    high: int
    then: Reach | None = None

    @staticmethod
    def sliding(stride: int, span: int, padding: int = 0) -> Reach:
        """From the places of a sliding window to what it covers. Its first place starts in the padding."""
        return Reach(stride, 1, -padding, span - 1 - padding)

    @staticmethod
    def covering(stride: int, span: int, padding: int = 0) -> Reach:
        """From a position to the places of a sliding window that cover it, or else to the last before it."""
        return Reach(1, stride, padding - max(span - stride, 0), padding)

    @staticmethod
    def blocks(size: int) -> Reach:
        """From a position to the whole block that it lies in."""
        return Reach(1, size, 0, 0, Reach.sliding(size, size))

    @property
    def grain(self) -> int:
        """A run must move by multiples of this from trip to trip, for what it reads to move evenly too."""
        return self.down // math.gcd(self.up, self.down)

    def first(self, position: int) -> int:
        return (self.up * position + self.low) // self.down

    def of(self, run: Window) -> Window:
        assert run.is_run and not run.scale % self.grain
        first, last = self.first(run.offset), (self.up * (run.offset + run.halo - 1) + self.high) // self.down
        read = Window(LOOP, run.scale * self.up // self.down, first, last + 1 - first)
        return self.then.of(read) if self.then else read


@dataclass(frozen=True)
class Mirror:
    """Position p reads position `p - before`, which is reflected at the ends of an axis of this length."""

    length: int
    before: int
    after: int

    def of(self, run: Window) -> Window:
        """A run is lengthened only if a trip could lack the mirror image of one of its positions."""
        scale, first = number(run.scale), run.offset - self.before
        end = first + run.halo  # as `halo` is, this and `first` are relative to the trip's own share
        below, above = min(self.before, -first), min(self.after, scale + end - self.length)
        if below > 0:
            end = max(end, min(below, end + 2 * below))
        if above > 0:
            first = min(first, max(self.length - above - scale, first - 2 * above))
        return Window(LOOP, scale, first, end - first)


IndexMap = Shift | Wrap | Clip | Listed | Reach | Mirror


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
    if isinstance(map, Reach | Mirror):
        return map.of(window)
    return Window(Lookup(map, window, source), window.scale, halo=window.halo)
