"""Keeps the sinks of one loop in step where their axes differ in length.

After a stride of 2 over 1,001 rows there are 501, and the two have no common divisor. So the loop runs over
1,002 and 501, and the first sink's window starts one row before its axis. That row is its *overhang*.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

from tf_xopt.graph.extents import has_extents, number, planned
from tf_xopt.graph.ir import Node
from tf_xopt.passes.split.tasks import Request, Task, Tasks
from tf_xopt.rules.regions import LOOP, Window

_DIVISIBLE = 2**16 * 3**6 * 5**3 * 7**2 * 11 * 13  # by the product of any strides that are likely on one path
_MOST_STEPS = 64


def scale_in_step(sink: Task, known: Mapping[Node, Sequence[Task]], tasks: Tasks) -> Fraction | None:
    """The scale at which a sink moves as fast as a loop's tasks do, on the nearest value that both read."""
    [(label, window)] = sink.cuts
    if has_extents([window.scale]):
        return None
    probe = number(sink.extent(label)) * sink.rule.grains.get(label, 1) * _DIVISIBLE
    pending = deque(tasks.operands(Task(sink.node, ((label, Window(LOOP, probe)),))))
    seen: set[Node] = set()
    while pending and len(seen) < _MOST_STEPS:
        request = pending.popleft()
        if request.is_whole or (node := request.value.node) in seen:
            continue
        seen.add(node)
        for task in known.get(node, ()):
            if ratio := _speed_ratio(task.result(request.value.index), request):
                return probe * ratio
        if node not in known and (maker := tasks.making(request)):
            pending += tasks.operands(maker)
    return None


def _speed_ratio(first: Request, second: Request) -> Fraction | None:
    for a, b in zip(first.region, second.region):
        if a and b and a.index is b.index is LOOP and a.step * b.step > 0 and isinstance(a.scale, int):
            return Fraction(a.scale * a.step, number(b.scale) * b.step)
    return None


def stretch(units: int, scale: Fraction | int, grain: int, least: int = 0) -> Fraction:
    """The least factor on a loop's units that makes this scale a multiple of `grain`, from `least` up."""
    speed = Fraction(scale, units)
    multiple = (speed / grain).denominator
    return Fraction(math.ceil(max(Fraction(units), least / speed) / multiple) * multiple, units)


def stretched(sink: Task, factor: Fraction) -> Task:
    [(label, window)] = sink.cuts
    return Task.along(sink.node, label, int(number(window.scale) * factor))


def overhangs_are_short(sinks: Iterable[Task], units: int, requests: Iterable[Request]) -> bool:
    """Whether the first trip, which must hold them, need not be longer than the halos make any trip."""
    share = max(sink.overhang / planned(sink.cuts[0][1].scale) for sink in sinks) - 1 / units
    windows = (window for request in requests for window in request.region if window)
    return share <= 0 or any(window.halo / planned(window.scale) >= share for window in windows)
