"""Writes the table of scratch space: for each op and type, the fewest copies that cover every measurement."""

import csv
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from memory import meters, sweep
from memory.operands import TYPES
from tf_xopt.backends import scratch
from tf_xopt.backends.scratch import Meter
from tf_xopt.rules import traits

TABLE = Path(scratch.__file__).with_name("scratch.csv")
# An excess counts from half the slack on, or in XLA's exact figures beyond a few small buffers.
_NOISE, _SMALL_BUFFERS = meters.SLACK // 2, 2**16
_EXACT = Meter.XLA_CPU, Meter.OLD_XLA_CPU, Meter.XLA_GPU
_SPREAD = 1.25  # what the threads of an op, such as a factorisation, hold at once differs between runs
_MOST_COPIES = 32


class Excess(NamedTuple):
    """What a back end's own model leaves out of one measurement, and the op's two sizes."""

    nbytes: int
    first: int
    second: int


def _parts(case, figure):
    if case.back_end == "xla_cpu":
        parts = {Meter.XLA_CPU: figure.buffers, Meter.XLA_CPU_LIBRARY: figure.total - figure.buffers}
        return {scratch.OLDER.get(meter, meter): nbytes for meter, nbytes in parts.items()}
    return {Meter(case.back_end): figure.total}


def _counts(meter, nbytes):
    return nbytes > (_SMALL_BUFFERS if meter in _EXACT else _NOISE)


def excesses(case, taken):
    with mock.patch.dict(scratch.COPIES, {meter: {case.op: {case.dtype: (0, 0)}} for meter in Meter}):
        known = _parts(case, sweep.predicted(case))
    sizes = scratch.sizes_of(sweep.node_of(case))
    beyond = {meter: nbytes - known[meter] for meter, nbytes in _parts(case, taken).items()}
    return {meter: Excess(n * _counts(meter, n), *sizes) for meter, n in beyond.items()}


def _rounded_up(copies, forgiven=0.005):
    """To two digits. A few bytes over do not take the next step."""
    if copies <= 0:
        return 0
    digits = 1 - math.floor(math.log10(copies))
    return round(math.ceil(copies * (1 - forgiven) * 10**digits) / 10**digits, digits)


def fewest_copies(samples):
    """Of the pairs that cover all samples, the one that adds least, relative to each sample's size."""

    def completed(second):
        return _rounded_up(max((x.nbytes - 1.005 * second * x.second) / x.first for x in samples)), second

    firsts = {0, *(x.nbytes / x.first for x in samples)}
    rests = ((x.nbytes - first * x.first) / x.second for x in samples if x.second for first in firsts)
    seconds = sorted({0, *map(_rounded_up, rests)})
    return min(
        map(completed, seconds), key=lambda ab: sum(ab[0] + ab[1] * x.second / x.first for x in samples)
    )


def _with_spread(meter, samples):
    return samples if meter in _EXACT else [x._replace(nbytes=_SPREAD * x.nbytes) for x in samples]


def raised(meter, copies, samples):
    """A second size that can account for an excess is taken for the cause, as the first has no bound."""
    first, second = copies
    over = [x for x in samples if x.nbytes > first * x.first + second * x.second + meters.SLACK]
    for x in _with_spread(meter, over):
        if 0 < (rest := x.nbytes - first * x.first) <= _MOST_COPIES * x.second:
            second = max(second, _rounded_up(rest / x.second, forgiven=0))
        else:
            first = max(first, _rounded_up((x.nbytes - second * x.second) / x.first, forgiven=0))
    return first, second


def _samples(figures):
    """By meter, op and type."""
    groups, samples = defaultdict(dict), defaultdict(list)
    for case, taken in figures.items():
        groups[case.back_end, case.op, case.dtype][case] = taken
    for (_, op, dtype), group in groups.items():
        is_small = not any(_counts(*part) for item in group.items() for part in _parts(*item).items())
        for case, taken in group.items():
            if is_small:  # tracing the op would be most of the time
                found, computed = dict.fromkeys(_parts(case, taken), Excess(0, 1, 0)), dtype
            else:
                found, computed = excesses(case, taken), scratch.type_of(sweep.node_of(case))
            for meter, excess in found.items():
                samples[meter, op, computed].append(excess)
    return samples


def _cell(copies):
    return "" if copies is None else f"{copies[0]:g}" + f"+{copies[1]:g}" * bool(copies[1])


def write_table(figures):
    """Fills empty cells, and raises those that are too low. None falls, as it covers earlier runs too."""
    table = {(meter, op): dict(types) for meter in Meter for op, types in scratch.COPIES[meter].items()}
    for (meter, op, dtype), samples in _samples(figures).items():
        cells = table.setdefault((meter, op), {})
        if dtype in cells:
            cells[dtype] = raised(meter, cells[dtype], samples)
        else:
            cells[dtype] = fewest_copies(
                _with_spread(meter, samples) if op in traits.MATRIX_KERNEL else samples
            )
    with TABLE.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["op", "types", *(meter.value for meter in Meter)])
        for op in sorted({op for _, op in table}):
            rows = defaultdict(list)
            for dtype in TYPES:
                rows[tuple(_cell(table.get((meter, op), {}).get(dtype)) for meter in Meter)].append(dtype)
            writer.writerows([op, " ".join(types), *cells] for cells, types in rows.items() if any(cells))
