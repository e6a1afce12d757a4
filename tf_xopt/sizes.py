"""Sizes in bytes, times and amounts of arithmetic, as people write and read them."""

import difflib
import math
import numbers
import re
from fractions import Fraction

_UNITS = {"B": 1}
for _power, _prefix in enumerate("KMGT", 1):
    _UNITS[f"{_prefix}B"] = 1000**_power
    _UNITS[f"{_prefix}iB"] = 1024**_power
_BY_LOWER_CASE = {unit.lower(): unit for unit in _UNITS}
_SIZE = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)\s*", re.IGNORECASE)


def parse_size(size: object) -> int:
    """Bytes in `1000`, `"1.5GB"`, `"100 mb"` or `"2GiB"`."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        if not 0 <= float(size) < 2**63:
            raise ValueError(f"{size!r} is not a size: it must be finite and not negative")
        return int(math.floor(size))  # noqa: RUF046 (NumPy gives its own type)
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if not match:
        raise ValueError(f"{size!r} is not a size: write a number of bytes, or one like '100MB' or '2GiB'")
    number, unit = match[1], match[2].lower() or "b"
    if unit not in _BY_LOWER_CASE:
        nearest = difflib.get_close_matches(unit, _BY_LOWER_CASE, 1, 0)[0]
        raise ValueError(
            f"{size!r} has an unknown unit; did you mean '{number}{_BY_LOWER_CASE[nearest]}'? "
            f"The units are {', '.join(_UNITS)}"
        )
    return parse_size(Fraction(number) * _UNITS[_BY_LOWER_CASE[unit]])


def format_size(size: float) -> str:
    """Three digits and a unit, rounded up so that a printed limit is never too small."""
    size = math.ceil(size)
    step = 10 ** max(len(str(size)) - 3, 0)
    size = -(-size // step) * step
    unit = next((unit for unit in ("TB", "GB", "MB", "KB") if size >= _UNITS[unit]), "B")
    return f"{size / _UNITS[unit]:g} {unit}"


def format_flops(flops: float) -> str:
    power = next((power for power in range(5, 0, -1) if flops >= 999.5 * 1000 ** (power - 1)), 0)
    return f"{flops / 1000**power:.3g} {' kMGTP'[power].strip()}flop"


def format_seconds(seconds: float) -> str:
    """Two digits, as it is only an estimate."""
    seconds = float(f"{seconds:.2g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:,.7g} {unit}"


def rounded_up(size: float) -> int:
    """To the digits that `format_size` shows."""
    return parse_size(format_size(min(max(size, 1), 2**62)))
