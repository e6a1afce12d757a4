"""Divides a sheet into bands of rows, and each band into runs of columns that the masks treat alike."""

from __future__ import annotations

import functools
import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tf_xopt.graph.ir import Value, post_order
from tf_xopt.passes.algebra import boxes
from tf_xopt.passes.algebra.known import SELECTS, Known, in_band
from tf_xopt.passes.masks.sheets import Sheet, labels_of
from tf_xopt.rules import rule_for, traits

LEAST_BAND = 64  # rows. A product with fewer is far from its peak
_MOST_SEAMS = 32
_MOST_RUNS = 6
_PROBES = 6
_STEPS_PER_BAND, _LEAST_STEPS = 4, 64  # the ends of a run are looked for at so many columns
_SAVED_PER_OP = 0.001  # the share of the work that pays for compiling one more op
_MOST_SHARE = 0.85


class Run(NamedTuple):
    columns: range
    is_blank: bool  # whether a masked value is constant there


class Band(NamedTuple):
    rows: range
    runs: tuple[Run, ...]


Layout = tuple[Band, ...]
_Numbers = tuple[float | None, ...]


def worthwhile_counts(share_left: Callable[[int], float], most: int, ops: int) -> list[int]:
    """Numbers of bands or phases, each of which saves enough for its further copies of so many ops."""
    found, best = [1], share_left(1)
    for count in sorted({*(2**power for power in range(1, most.bit_length())), most} - {0, 1}):
        if (share := share_left(count)) < best * (1 - _SAVED_PER_OP * ops * (count - found[-1])):
            found, best = [*found, count], share
        elif best <= _MOST_SHARE:
            break
    return found


def even_cuts(length: int, count: int) -> list[int]:
    """The ends of so many runs, at round numbers."""
    grain = min(16, 2 ** max(0, (length // count).bit_length() - 3))
    return sorted({*(round(i * length / count / grain) * grain for i in range(count)), length})


class Divider:
    def __init__(self, sheet: Sheet, known: Known) -> None:
        self._sheet, self._known = sheet, known
        self._blankable = [x for x in sheet.values if known.patterns.get(x)]
        self._maskings = [
            x for x in self._blankable if x.op in (*SELECTS, *traits.ADDS, "Mul", "MatrixBandPart")
        ]
        self._row_seams, self._column_seams = _seams(sheet, known)
        self._layout = functools.cache(self._laid_out)

    def layouts(self, most_bands: int, may_drop_masks: bool) -> list[Layout]:
        """Those worth pricing, the simplest first."""
        counts = worthwhile_counts(
            self.share_left, min(most_bands, self._sheet.shape[0] // LEAST_BAND), len(self._sheet.nodes)
        )
        counts = [count for count in counts[-3:] if self.share_left(count) <= _MOST_SHARE]
        return list(
            dict.fromkeys(self._layout(count, drops) for drops in {False, may_drop_masks} for count in counts)
        )

    def share_left(self, count: int) -> float:
        """Of the entries, with so many bands."""
        bands = self._layout(count, False)
        area = sum(
            len(band.rows) * len(run.columns) for band in bands for run in band.runs if not run.is_blank
        )
        return area / math.prod(self._sheet.shape)

    def _laid_out(self, count: int, drops_masks: bool) -> Layout:
        """With `drops_masks`, the columns that a mask leaves whole are a run of their own."""
        height, width = self._sheet.shape
        steps = min(max(count * _STEPS_PER_BAND, _LEAST_STEPS), max(1, width // 2))
        cuts = _with_seams(even_cuts(width, steps), self._column_seams)
        bands: list[Band] = []
        for start, stop in itertools.pairwise(_with_seams(even_cuts(height, count), self._row_seams)):
            runs = self._runs(range(start, stop), cuts, drops_masks)
            is_like_last = bands and bands[-1].runs == runs
            if is_like_last and runs == self._runs(range(bands[-1].rows.start, stop), cuts, drops_masks):
                start = bands.pop().rows.start
            bands.append(Band(range(start, stop), runs))
        return tuple(bands)

    def _runs(self, rows: range, cuts: Sequence[int], drops_masks: bool) -> tuple[Run, ...]:
        blank = list(_uniform_runs(cuts, functools.partial(self._blanks, rows), self._column_seams))
        ends = {cuts[0], cuts[-1], *(end for run in blank for end in (run.start, run.stop))}
        for start, stop in itertools.pairwise(sorted(ends)) if drops_masks else ():
            if range(start, stop) not in blank:
                inner = [cut for cut in cuts if start <= cut <= stop]
                whole = _uniform_runs(inner, functools.partial(self._masks, rows), self._column_seams)
                ends.update(end for run in whole for end in (run.start, run.stop))
        runs = [Run(run, run in blank) for run in itertools.starmap(range, itertools.pairwise(sorted(ends)))]
        return tuple(runs) if len(runs) <= _MOST_RUNS else (Run(range(cuts[-1]), False),)

    def _box(self, x: Value, rows: range, columns: range) -> boxes.Box:
        return boxes.with_axes(x, dict(zip(self._sheet.values[x], (rows, columns))))

    def _blanks(self, rows: range, columns: range) -> _Numbers:
        """What each of the masked values is in a block."""
        return tuple(self._known.constant(x, self._box(x, rows, columns)) for x in self._blankable)

    def _masks(self, rows: range, columns: range) -> _Numbers:
        """What each of the masks is."""
        found: list[float | None] = []
        for x in self._maskings:
            box = self._box(x, rows, columns)
            if x.op == "MatrixBandPart":
                found.append(in_band(x.node, box)[0] or None)
            parts = boxes.operand_parts(x.node, box, True) or ()
            found += [self._known.constant(*part) for part in parts if self._known.patterns.get(part[0])]
        return tuple(found)


def _uniform_runs(
    cuts: Sequence[int], known: Callable[[range], _Numbers], seams: set[int]
) -> Iterator[range]:
    """Runs on which anything is known. A few steps are tried, and each such one is extended by bisection."""
    steps, done = len(cuts) - 1, 0
    tried = {
        *(i * (steps - 1) // _PROBES for i in range(_PROBES + 1)),
        *(i for i in range(steps) if cuts[i] in seams),
    }
    for step in sorted(tried):
        numbers = known(range(cuts[step], cuts[step + 1])) if step >= done else ()
        if any(number is not None for number in numbers):
            start, done = _extended(cuts, step, done, lambda run: known(run) == numbers)  # noqa: B023
            yield range(cuts[start], cuts[done])


def _extended(cuts: Sequence[int], step: int, least: int, holds: Callable[[range], bool]) -> tuple[int, int]:
    """The positions among the cuts of the ends of the longest run around a step."""
    start = bisect_left(cuts, True, least, step, key=lambda cut: holds(range(cut, cuts[step + 1])))
    return start, bisect_left(cuts, True, step + 2, key=lambda cut: not holds(range(cuts[start], cut))) - 1


def _with_seams(cuts: list[int], seams: set[int]) -> list[int]:
    """A cut gives way to a seam that is near it."""
    near = cuts[1] / 2
    return sorted({cuts[0], cuts[-1], *seams, *(c for c in cuts if all(abs(c - s) > near for s in seams))})


def _seams(sheet: Sheet, known: Known) -> tuple[set[int], set[int]]:
    """The rows and the columns at which concatenations and paddings join their pieces."""

    def sources(place: tuple[Value, int, int]) -> Iterator[tuple[Value, int, int]]:
        """From a value, one of its axes, and the position in the sheet at which that starts."""
        value, axis, offset = place
        if value not in known.patterns or (value in known.masks and value.contents is not None):
            return
        if placed := boxes.placements(value.node):
            for each in placed:
                run = each.ranges[axis]
                seams.update([offset + run.start, offset + run.stop])
                if axis in each.sources:
                    yield each.value, each.sources.index(axis), offset + run.start
        elif known.patterns[value] and value.node.inputs and rule_for(value.node):
            operands, result = labels_of(value.node)
            for x, labels in zip(value.node.inputs, operands):
                if result[axis] is not None and result[axis] in labels:
                    yield x, labels.index(result[axis]), offset

    found = []
    for side, length in enumerate(sheet.shape):
        seams: set[int] = set()
        post_order([(x, pair[side], 0) for x, pair in sheet.values.items()], sources)
        inner = {seam for seam in seams if 0 < seam < length}
        found.append(inner if len(inner) < _MOST_SEAMS else set())
    return found[0], found[1]
