"""What every form of a report leads with: whether it fits, what it costs, and what to change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tf_xopt.proto.report_pb2 import Entry, Report, TradeOff
from tf_xopt.report import names
from tf_xopt.report.refusal import function_name, raise_the_limit
from tf_xopt.sizes import format_flops, format_seconds, format_size

CAVEAT = "Stock's memory and the times are estimates, not bounds. The plan's memory is a cautious count."
_AS_FAST = 1.1  # the estimates cannot tell closer times apart
_UNNOTICED_SECONDS = 20e-6  # less than it takes to make a call
_LEANER = 3 / 4
_MOST_ADVICE = 2
_LARGE_SHARE = 1 / 4  # of the peak


class Figure(NamedTuple):
    name: str
    stock: str
    rewritten: str


def headline(report: Report) -> str:
    name = function_name(report.name)
    limit = (
        f"{'the default' if report.is_default_limit else 'its'} limit of {format_size(report.memory_limit)}"
    )
    return {
        Report.NOT_PLANNED: f"{name} is not planned, and runs as written.",
        Report.FITS: f"{name} fits {limit}.",
        Report.FITS_KNOWN_SIZES: f"{name} may not fit {limit}: some sizes are unknown.",
        Report.OVER_LIMIT: f"{name} does not fit {limit}.",
        Report.NO_LIMIT: f"{name} has no memory limit to fit.",
    }[report.verdict]


def target(report: Report) -> str:
    back_end = "XLA" if report.jit_compile else "the ordinary executor"
    card = f" ({names.head(report.card, 32)})" if report.card else ""
    replicas = f", on each of {report.replicas:,} replicas" if report.replicas else ""
    return f"{back_end} on {report.device.upper()}{card}{replicas}"


def figures(report: Report) -> list[Figure]:
    if report.verdict == Report.NOT_PLANNED:
        return []
    peak = format_size(report.peak_bytes_after)
    if report.HasField("compiled_peak_bytes"):
        peak += f", and {format_size(report.compiled_peak_bytes)} by XLA's count"
    if report.HasField("memory_limit"):
        peak += f" (limit {format_size(report.memory_limit)})"
    before, after = report.seconds_before, report.seconds_after
    time = f"about {format_seconds(after)} ({_compared(after, before)})"
    return [
        Figure("peak memory", f"about {format_size(report.peak_bytes_before)}", peak),
        Figure("time", f"about {format_seconds(before)}", time),
        Figure("arithmetic", format_flops(report.flops_before), format_flops(report.flops_after)),
        *[Figure("received", "nothing", format_size(report.received_bytes))] * bool(report.replicas),
    ]


def advice(report: Report, points: Sequence[TradeOff]) -> list[str]:
    """`points` are those of the limits that are known, if the limit shaped the plan."""
    if report.verdict == Report.NOT_PLANNED:
        return []
    found = [*_on_the_limit(report, points), *_on_the_program(report)]
    if not found:
        has_limit = report.verdict != Report.NO_LIMIT
        found = ["Nothing. A higher limit would save little or no time" if has_limit else "Nothing"]
    return [f"{sentence}." for sentence in found[:_MOST_ADVICE]]


def _on_the_limit(report: Report, points: Sequence[TradeOff]) -> Iterator[str]:
    if report.verdict == Report.OVER_LIMIT:
        smallest = report.smallest_limit
        yield raise_the_limit(smallest) if smallest else "Raise memory_limit, or let the split pass run"
    if report.verdict == Report.FITS_KNOWN_SIZES:
        yield 'Give known sizes to what the notes marked "[limit]" name, as the limit does not cover that'
    own = next((point for point in points if point.memory_limit == report.memory_limit), None)
    if own is None:
        is_slower = report.seconds_after > _AS_FAST * report.seconds_before + _UNNOTICED_SECONDS
        if is_slower and report.verdict == Report.FITS and report.counted_bytes_before > report.memory_limit:
            yield "A higher limit would need fewer tiles, and may be faster"
        return
    best = min(point.seconds for point in points)
    enough = next(point for point in points if point.seconds <= _AS_FAST * best)
    limit = f'memory_limit="{format_size(enough.memory_limit).replace(" ", "")}"'
    if own.seconds > _AS_FAST * best:
        yield f"With {limit} it would be {_compared(enough.seconds, own.seconds)}"
    elif enough.peak_bytes < _LEANER * own.peak_bytes:
        yield f"With {limit} it would be about as fast, with a peak of {format_size(enough.peak_bytes)}"


def _on_the_program(report: Report) -> Iterator[str]:
    left = [entry for entry in report.entries if entry.kind == Entry.LEFT_ALONE]
    if count := sum("needs fast_math" in entry.message for entry in left):
        yield f"fast_math=True would allow {count} more rewrite{'s' * (count > 1)}, listed under Left alone"
    whole = [e for e in left if " is stored whole: " in e.message and ": it fits" not in e.message]
    largest = max(whole, key=lambda entry: entry.bytes, default=None)
    if largest and largest.bytes >= _LARGE_SHARE * report.peak_bytes_after:
        tensor = names.with_short_names(largest.message.partition(" is stored whole")[0], 48)
        yield f"For less memory, shrink {tensor}: its {format_size(largest.bytes)} cannot be split"


def _compared(time: float, other: float) -> str:
    if max(time, other) <= _AS_FAST * min(time, other) + _UNNOTICED_SECONDS:
        return "the same"
    ratio = max(time, other) / max(min(time, other), 1e-9)
    return f"{float(f'{ratio:.2g}'):,.7g} times as {'long' if time > other else 'fast'}"
