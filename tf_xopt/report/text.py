"""A report as text: the verdict in ten lines, and then the few rows of each list that matter most."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.report import names, verdict
from tf_xopt.report.contents import HEADINGS, STEPS, TENSORS, TRADE_OFFS, UNCHANGED, Contents, Remark
from tf_xopt.report.subject import Row
from tf_xopt.sizes import format_seconds, format_size

_MOST_ROWS = 5
_MOST_REMARKS = {Entry.WARNING: 3, Entry.REWRITTEN: 8, Entry.LEFT_ALONE: 4}
_LEAST_SHARE = 1 / 50  # of the first row, for another to be shown
_NAME_WIDTH, _SOURCE_WIDTH = 56, 24


def laid_out(contents: Contents) -> str:
    stored = [row for row in contents.tensors if not row.items[0].is_fused]
    sections = {
        HEADINGS[Entry.WARNING]: _remarks(contents, Entry.WARNING),
        TRADE_OFFS: [f"  {limit}: {outcome}" for limit, outcome in contents.trade_offs()],
        TENSORS: _rows(stored, format_size),
        STEPS: _rows(contents.steps, format_seconds),
        **{HEADINGS[kind]: _remarks(contents, kind) for kind in (Entry.REWRITTEN, Entry.LEFT_ALONE)},
    }
    blocks = [_lead(contents), *([heading, *lines] for heading, lines in sections.items() if lines)]
    blocks += [[UNCHANGED]] * contents.is_unchanged
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _lead(contents: Contents) -> list[str]:
    report = contents.report
    lines = [verdict.headline(report)]
    if figures := verdict.figures(report):
        width = max(len(figure.stock) for figure in figures)
        lines.append(f"Stock -> rewritten, for {verdict.target(report)}:")
        lines += [f"  {name:12} {stock:{width}} -> {rewritten}" for name, stock, rewritten in figures]
        lines.append(f"  {verdict.CAVEAT}")
    for label, sentence in zip(("To change: ", " " * 11), contents.advice):
        lines += names.wrapped(sentence, label, 2)
    return lines


def _rows(rows: Sequence[Row], format_amount: Callable[[float], str]) -> list[str]:
    lines = []
    for row in rows[:_MOST_ROWS]:
        if row.amount < _LEAST_SHARE * rows[0].amount:
            break
        first = row.items[0]
        start = f"{format_amount(row.amount):>9}  {_count(row.items)}{names.head(first.type or first.op, 36)}"
        source = names.tail(os.path.basename(first.origin.locate()), _SOURCE_WIDTH)
        end = f"  {source}" if source else ""
        lines.append(f"{start}  {names.short(row.name, names.COLUMNS - len(start) - len(end) - 2)}{end}")
    return lines


def _remarks(contents: Contents, kind: Entry.Kind) -> list[str]:
    remarks, most = contents.remarks(kind), _MOST_REMARKS[kind]
    lines = [line for remark in remarks[:most] for line in _remark(remark, 6 if kind == Entry.WARNING else 3)]
    hidden = sum(len(remark.entries) for remark in remarks[most:])
    return lines + [f"  ... and {hidden:,} more, in to_html() and to_json()"] * bool(hidden)


def _remark(remark: Remark, most_lines: int) -> list[str]:
    text = _count(remark.entries) + names.with_short_names(remark.text, _NAME_WIDTH)
    first, *rest = names.wrapped(text, "    ", most_lines)
    source = remark.entries[0].source
    return [first[2:], *rest, *[f"   {names.at(source)}"] * bool(source)]


def _count(members: Sequence[object]) -> str:
    return f"{len(members):,} x " if len(members) > 1 else ""
