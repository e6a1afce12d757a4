"""A few of the generator's programs. scripts/fuzz.py runs any number of them."""

import pytest
from generator import FIRST_NETWORK, judge, lists

BATCH = 20


@pytest.mark.parametrize(
    ("first", "count"),
    [*((n, BATCH) for n in range(80, 160, BATCH)), pytest.param(FIRST_NETWORK, 6, marks=pytest.mark.slow)],
)
def test_generated_programs(first, count):
    verdicts = [judge(number) for number in range(first, first + count)]
    assert not [str(verdict) for verdict in verdicts if verdict.fault]
    assert sum(not verdict.unjudged for verdict in verdicts) >= 0.8 * count
    assert sum(verdict.is_split for verdict in verdicts) >= 0.2 * count


# The plan for program 69 leaves a loop exactly no room.
@pytest.mark.parametrize("first", [60, 68])
def test_generated_loops_over_lists(first):
    results = [lists.check_program(number) for number in range(first, first + 8)]
    assert any(result and result.messages("split") for result in results)
