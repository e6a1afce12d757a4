"""Finds evenly spaced entries again after a reshape: position -1 of [B, T] is every T-th row of [B·T]."""

from __future__ import annotations

import math
from collections.abc import Sequence


def regrouped(runs: Sequence[range], lengths: Sequence[int], others: Sequence[int]) -> list[range] | None:
    """From runs on axes of some lengths to the same entries on axes of others, if they are runs there too."""
    if any(run.step < 0 for run in runs):
        return None
    start, progressions = _flattened(runs, lengths)
    found = []
    for length in reversed(others):
        start, first = divmod(start, length)
        run = range(first, first + 1)
        if progressions and progressions[-1][0] < length:
            step, count = progressions.pop()
            run = range(first, length, step)[:count]
            if len(run) < count:  # it goes on along the next axis
                if step * len(run) != length or count % len(run):
                    return None
                progressions.append((length, count // len(run)))
        if any(step % length for step, _ in progressions):
            return None
        progressions = [(step // length, count) for step, count in progressions]
        found.append(run)
    return found[::-1]


def _flattened(runs: Sequence[range], lengths: Sequence[int]) -> tuple[int, list[tuple[int, int]]]:
    """The first position, and as few nested steps and counts as reach the others, the outermost first."""
    start = 0
    progressions: list[tuple[int, int]] = []
    for axis, run in enumerate(runs):
        stride = math.prod(lengths[axis + 1 :])
        start += stride * run.start
        step, count = stride * run.step, len(run)
        if count > 1:
            if progressions and progressions[-1][0] == step * count:
                count *= progressions.pop()[1]
            progressions.append((step, count))
    return start, progressions
