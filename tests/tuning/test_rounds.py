import math
from statistics import median
from types import SimpleNamespace

import pytest

from tf_xopt.tuning import rounds


@pytest.fixture
def race(monkeypatch):
    """Runs rivals of these costs on a made-up machine, whose pace depends on the number of runs so far."""

    def run(costs, deadline=math.inf, pace=lambda runs: 1):
        spent = []

        def clock(cost):
            spent.append(cost * pace(len(spent)))
            return spent[-1]

        monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=lambda: sum(spent)))
        return rounds.alternate([lambda cost=cost: clock(cost) for cost in costs], deadline), spent

    return run


def test_a_slow_spell_does_not_change_the_ratios(race):
    """It lasts as long as timing the fastest alone would."""
    times, _ = race([1, 1.1, 1.2], pace=lambda runs: 3 if runs < 9 else 1)
    assert [median(own) / median(times[0]) for own in times] == pytest.approx([1, 1.1, 1.2])


def test_hopeless_rivals_get_two_rounds(race):
    assert [len(own) for own in race([1, 5, 1.1])[0]] == [rounds.ROUNDS, 2, rounds.ROUNDS]
    assert [len(own) for own in race([1, 5])[0]] == [2, 2]
    assert race([1])[0] == [[1]]


@pytest.mark.parametrize(("deadline", "rivals"), [(1, 1), (4, 2), (9, 5), (20, 6)])
def test_no_timing_starts_after_the_deadline(race, deadline, rivals):
    times, spent = race([1] * 6, deadline)
    assert (len(times), len(spent)) == (rivals, deadline)
