"""Windows, against the positions that they stand for."""

import itertools

import pytest

from tf_xopt.rules.regions import LOOP, Shift, Window, Wrap, common_region, mapped

UNITS, TILE = 12, 3


def positions(window, trip):
    first = trip * TILE * (window.scale // UNITS)
    return [window.offset + window.step * (first + i) for i in range(window.size(TILE, UNITS))]


def test_two_ways_to_one_window_are_equal():
    rows = Window(LOOP, UNITS)
    one_way = mapped(mapped(rows, Shift(2)), Shift(5, -1))
    assert one_way == mapped(rows, Shift(3, -1))
    assert positions(one_way, 1) == [0, -1, -2]
    assert len({mapped(rows, Wrap(5)), mapped(rows, Wrap(5)), mapped(rows, Wrap(4))}) == 2


@pytest.mark.parametrize("sign", [1, -1])
def test_a_hull_holds_both_windows_on_every_trip(sign):
    windows = [
        Window(LOOP, UNITS * 2 // step, offset, halo, sign * step)
        for step, offset, halo in itertools.product((1, 2), range(-2, 3), (0, 1))
    ]
    for a, b in itertools.product(windows, repeat=2):
        hull = a.hull(b, size=8)
        assert hull == b.hull(a, size=8)
        for trip in range(UNITS // TILE):
            assert {*positions(a, trip), *positions(b, trip)} <= set(positions(hull, trip))


def test_neighbours_merge_into_a_halo():
    rows = Window(LOOP, UNITS)
    assert mapped(rows, Shift(-1)).hull(mapped(rows, Shift(1)), TILE) == Window(LOOP, UNITS, -1, halo=2)


@pytest.mark.parametrize("map", [Shift(1000), Shift(0, 2), Shift(UNITS, -1), Wrap(5)])
def test_windows_that_lie_apart_do_not_merge(map):
    rows = Window(LOOP, UNITS)
    assert rows.hull(mapped(rows, map), TILE) is None


def test_a_window_knows_whether_it_leaves_its_axis():
    assert Window(LOOP, UNITS, halo=2).stays_within(UNITS + 2)
    assert not Window(LOOP, UNITS, halo=2).stays_within(UNITS + 1)
    assert not Window(LOOP, UNITS, -1).stays_within(UNITS)


def test_a_common_region_is_whole_where_they_differ():
    rows = Window(LOOP, UNITS)
    assert common_region([(rows, rows), (rows, None)]) == (rows, None)
