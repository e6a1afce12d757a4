"""Times rivals in alternation, so that a slow spell of the machine falls on all of them alike."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from statistics import median

ROUNDS = 8
_ROUNDS_FOR_ALL = 2
_HOPELESS = 1.3  # a rival whose best time is this many times the leader's gets no more rounds


def alternate(clocks: Sequence[Callable[[], float]], deadline: float) -> list[list[float]]:
    """Each clock's times, one a round. Those that the first round did not reach are left off the end.

    The first round also compiles. It gets half of the time, so that some is left for comparing.
    """
    halfway = (time.monotonic() + deadline) / 2
    times = [[clock()] for i, clock in enumerate(clocks) if i == 0 or time.monotonic() < halfway]
    running, shuffler = list(range(len(times))), random.Random(0)
    for done in range(1, ROUNDS):
        if done >= _ROUNDS_FOR_ALL:
            running = [i for i in running if min(times[i]) <= _HOPELESS * min(map(min, times))]
        if len(running) < 2:
            break
        shuffler.shuffle(running)  # none always runs in the wake of the same rival
        for i in running:
            if time.monotonic() < deadline:
                times[i].append(clocks[i]())
    return _at_one_pace(times)


def _at_one_pace(times: Sequence[Sequence[float]]) -> list[list[float]]:
    """Divides each round by its pace: the median ratio of its times to the same rivals' usual ones."""
    turns = range(max(map(len, times)))
    paces = [median(own[turn] / median(own) for own in times if turn < len(own)) for turn in turns]
    return [[seconds / pace for seconds, pace in zip(own, paces)] for own in times]
