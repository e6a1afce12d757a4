"""What a report shows to people, ranked and with repeated layers folded. Text and HTML lay out the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tf_xopt.proto.report_pb2 import Entry, Report, TradeOff
from tf_xopt.report import names
from tf_xopt.report.subject import Row
from tf_xopt.sizes import format_flops, format_seconds, format_size

TRADE_OFFS, TENSORS, STEPS = "Estimated time against memory", "Largest tensors as written", "Slowest steps"
HEADINGS = {Entry.WARNING: "Warnings", Entry.REWRITTEN: "Rewritten", Entry.LEFT_ALONE: "Left alone"}
UNCHANGED = "Nothing was rewritten."


class Remark(NamedTuple):
    """The like entries of repeated layers."""

    entries: Sequence[Entry]

    @property
    def text(self) -> str:
        message = names.with_patterns([entry.message for entry in self.entries])
        return f"[{self.entries[0].pass_name}] {message}"


@dataclass
class Contents:
    report: Report
    advice: Sequence[str]
    points: Sequence[TradeOff]
    has_gaps: bool  # whether points were left out, as they would take long to plan
    tensors: Sequence[Row]
    steps: Sequence[Row]

    @property
    def is_unchanged(self) -> bool:
        return not any(entry.kind == Entry.REWRITTEN for entry in self.report.entries)

    def remarks(self, kind: Entry.Kind) -> list[Remark]:
        """Loops come first, by their time, and the rest by the bytes that they are about."""
        groups = names.grouped(
            (entry for entry in self.report.entries if entry.kind == kind),
            lambda entry: (entry.pass_name, names.with_unnumbered_names(entry.message)),
        )
        groups.sort(key=lambda group: (-sum(e.seconds for e in group), -sum(e.bytes for e in group)))
        return list(map(Remark, groups))

    def trade_offs(self) -> list[tuple[str, str]]:
        """Each limit with what it gives, but for those that give the same as the one before."""
        rows: list[tuple[str, str]] = []
        for point in self.points:
            is_own = point.memory_limit == self.report.memory_limit
            outcome = (
                f"about {format_seconds(point.seconds)}, {format_flops(point.flops)}, and a peak of "
                f"{format_size(point.peak_bytes)}"
            )
            if is_own or not rows or outcome != rows[-1][1]:
                rows.append((format_size(point.memory_limit) + " (this limit)" * is_own, outcome))
        return rows + [("Others", "to_html() and to_json() plan for them")] * bool(rows and self.has_gaps)
