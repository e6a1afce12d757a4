"""What was done to a graph, for people and for programs."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from google.protobuf.message import Message

from tf_xopt.proto import report_pb2
from tf_xopt.proto.report_pb2 import Entry, TradeOff
from tf_xopt.report import page, progress, text, verdict
from tf_xopt.report.contents import Contents
from tf_xopt.report.names import printable
from tf_xopt.report.subject import Subject, folded
from tf_xopt.sizes import format_size

FORMAT_VERSION = 1
MOST_BYTES = 2**63 - 1  # that a field holds


class Report:
    """Whether a function fits, what it costs and what to change, then what was rewritten and what was not.

    `str(report)` and `to_html()` are for people, and `to_json()` is for programs. Notebooks show the page.
    """

    def __init__(self, proto: report_pb2.Report, subject: Subject | None, planned_limit: int = 0) -> None:
        """`planned_limit` is the limit that the subject was planned for, if that is not the report's."""
        self._known, self._subject, self._planned_limit = proto, subject, planned_limit

    @cached_property
    def _proto(self) -> report_pb2.Report:
        """With the estimates, which planning does not need."""
        proto = copy.copy(self._known)
        if subject := self._subject:
            proto.peak_bytes_before = min(subject.stock_bytes(), MOST_BYTES)
            proto.seconds_before = subject.stock_seconds()
            proto.seconds_after = sum(step.amount for step in subject.steps)
        return proto

    @property
    def name(self) -> str:
        return self._known.name

    @property
    def peak_bytes_before(self) -> int:
        """An estimate of what stock TensorFlow takes, and no bound."""
        return self._proto.peak_bytes_before

    @property
    def peak_bytes_after(self) -> int:
        """By the cautious count that guards the limit."""
        return self._known.peak_bytes_after

    @property
    def compiled_peak_bytes(self) -> int | None:
        """What XLA said that the plan needs, if `check_memory` asked it."""
        return self._known.compiled_peak_bytes if self._known.HasField("compiled_peak_bytes") else None

    @property
    def flops_before(self) -> int:
        return int(self._known.flops_before)

    @property
    def flops_after(self) -> int:
        return int(self._known.flops_after)

    def to_json(self) -> str:
        """The fields of protos/report.proto, with every quantity as a JSON number."""
        with progress.showing(f"reporting on {self.name}"):
            proto = copy.copy(self._proto)
            if subject := self._subject:
                proto.trade_offs.extend(self._points(is_whole=True))
                proto.advice.extend(self._advice())
                for origin, op, size, type, is_fused in subject.tensors:
                    proto.largest_tensors.add(
                        name=origin.name, op=op, type=type, bytes=min(int(size), MOST_BYTES),
                        source=printable(origin.locate()), is_fused=is_fused,
                    )  # fmt: skip
                for origin, op, seconds, *_ in subject.steps:
                    proto.steps.add(
                        name=origin.name, op=op, seconds=seconds, source=printable(origin.locate())
                    )
            return json.dumps(_plain(proto), indent=2)

    def to_html(self) -> str:
        """One self-contained page, with whole lists, live memory over the schedule, and the graph."""
        return page_of(self.name, [self])

    def _repr_html_(self) -> str:
        return self._fragment(is_whole=False)

    def __str__(self) -> str:
        with progress.showing(f"reporting on {self.name}"):
            return text.laid_out(self._contents(is_whole=False))

    __repr__ = __str__

    def _fragment(self, is_whole: bool) -> str:
        with progress.showing(f"reporting on {self.name}"):
            picture = self._subject.picture() if self._subject else None
            return page.fragment(self._contents(is_whole), picture, is_whole)

    def _contents(self, is_whole: bool) -> Contents:
        tensors, steps = (self._subject.tensors, self._subject.steps) if self._subject else ([], [])
        trade_offs = self._subject and self._subject.trade_offs
        has_gaps = bool(trade_offs and trade_offs.is_slow_to_plan and not is_whole)
        points = self._points(is_whole)
        return Contents(self._proto, self._advice(), points, has_gaps, folded(tensors), folded(steps))

    def _advice(self) -> list[str]:
        return verdict.advice(self._proto, self._points(is_whole=False))

    def _points(self, is_whole: bool) -> list[TradeOff]:
        trade_offs = self._subject and self._subject.trade_offs
        points = trade_offs.curve(is_whole) if trade_offs else []
        for point in points if self._planned_limit else ():
            point.memory_limit = point.memory_limit * self._known.memory_limit // self._planned_limit
        return points


def page_of(title: str, reports: Iterable[Report]) -> str:
    return page.document(title, [report._fragment(is_whole=True) for report in reports])


def amended(report: Report, *entries: Entry, compiled_peak: int | None = None, name: str = "") -> Report:
    proto = copy.copy(report._known)
    proto.MergeFrom(report_pb2.Report(name=name, entries=entries, compiled_peak_bytes=compiled_peak))
    if proto.verdict == proto.FITS and proto.compiled_peak_bytes > proto.memory_limit:
        proto.verdict = proto.OVER_LIMIT
    return Report(proto, report._subject, report._planned_limit)


def restated(report: Report, limit: int, has_threshold: bool, is_default: bool) -> Report:
    """The report of a plan for a lower limit and threshold than the user's, in terms of the user's."""
    proto, lower = copy.copy(report._known), report._known.memory_limit
    proto.memory_limit, proto.is_default_limit = limit, is_default
    del proto.entries[:]
    proto.entries.extend(
        e for e in report._known.entries if has_threshold or "a threshold of" not in e.message
    )
    for entry in proto.entries:
        entry.message = entry.message.replace(f"within {format_size(lower)}", f"within {format_size(limit)}")
    return Report(proto, report._subject, lower)


def warnings_in(report: Report) -> list[str]:
    return [entry.message for entry in report._known.entries if entry.kind == Entry.WARNING]


def _plain(message: Message) -> dict[str, Any]:
    """Like protobuf's own JSON mapping, which would write 64-bit integers as strings."""

    def convert(field: Any, value: Any) -> Any:
        if isinstance(value, Message):
            return _plain(value)
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [convert(field, item) for item in value]
        if field.enum_type:
            return field.enum_type.values_by_number[value].name.lower()
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return {
        field.name: convert(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }
