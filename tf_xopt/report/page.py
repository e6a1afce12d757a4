"""A report as HTML that needs no script and no other file."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tf_xopt.proto.report_pb2 import Entry, Report
from tf_xopt.report import drawing, names, verdict
from tf_xopt.report.contents import HEADINGS, STEPS, TENSORS, TRADE_OFFS, UNCHANGED, Contents, Remark
from tf_xopt.report.picture import Picture
from tf_xopt.report.subject import Item, Row
from tf_xopt.sizes import format_seconds, format_size

_STYLE = """
.xopt { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; text-align: left }
.xopt { max-width: 76em; margin: auto; padding: 1em; overflow-wrap: anywhere }
.xopt header { border-left: 6px solid #b26a00; background: #f7f8fa; padding: .6em 1em }
.xopt header.fits { border-color: #2e7d32 } .xopt header.over { border-color: #c62828 }
.xopt h1 { font-size: 1.4em; margin: .2em 0 .4em } .xopt h2 { font-size: 1.1em; margin: 1.6em 0 .4em }
.xopt p { margin: .4em 0 } .xopt small { display: block; color: #5b6675 }
.xopt table { border-collapse: collapse }
.xopt td, .xopt th { padding: .2em 1.2em .2em 0; text-align: left; vertical-align: top }
.xopt header th { white-space: nowrap }
.xopt .list { width: 100%; table-layout: fixed } .xopt .list tr { border-top: 1px solid #e6e9ee }
.xopt .list td:nth-child(-n+2) { width: 5em; text-align: right; font-variant-numeric: tabular-nums }
.xopt .list td:nth-child(2) { width: 3.5em }
.xopt summary { cursor: pointer; color: #1565c0 } .xopt td summary { font-size: smaller }
.xopt svg { font-size: 12px } .xopt svg text { fill: #1c2430 }
.xopt .graph { overflow: auto; max-height: 44em; border: 1px solid #d5dae1 }
.xopt rect { fill: #f3f5f8; stroke: #9aa5b4 }
.xopt .loop rect { fill: #dcecff; stroke: #1565c0; stroke-width: 2 }
.xopt path { fill: none; stroke: #9aa5b4 }
"""
_MOST_OPEN = 8
_TONES = {Report.FITS: "fits", Report.NO_LIMIT: "fits", Report.OVER_LIMIT: "over"}

_Row = TypeVar("_Row")


def document(title: str, fragments: Iterable[str]) -> str:
    head = (
        '<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width">'
    )
    return "\n".join([f"{head}<title>{_text(title)}</title>", *fragments, "</html>\n"])


def fragment(contents: Contents, picture: Picture | None, is_whole: bool) -> str:
    """Unless it is whole, it has only the first rows of each list, and is small enough for a notebook."""
    lists = _Lists(is_whole)
    points = "".join(f"<tr><td>{_text(a)}<td>{_text(b)}" for a, b in contents.trade_offs())
    stored = sorted(contents.tensors, key=lambda row: row.items[0].is_fused)
    sections = {
        HEADINGS[Entry.WARNING]: lists.of(contents.remarks(Entry.WARNING), lists.remark),
        TRADE_OFFS: points and f"<table>{points}</table>",
        "Live memory over the schedule": picture and drawing.chart(picture, contents.report.memory_limit),
        TENSORS: lists.of(stored, lambda row: lists.row(row, format_size)),
        STEPS: lists.of(contents.steps, lambda row: lists.row(row, format_seconds)),
        HEADINGS[Entry.REWRITTEN]: lists.of(contents.remarks(Entry.REWRITTEN), lists.remark) or UNCHANGED,
        HEADINGS[Entry.LEFT_ALONE]: lists.of(contents.remarks(Entry.LEFT_ALONE), lists.remark),
        "The rewritten graph": picture and _graph(picture),
    }
    parts = [f"<h2>{heading}</h2>{body}" for heading, body in sections.items() if body]
    return "\n".join([f"<style>{_STYLE}</style><div class=xopt>", _header(contents), *parts, "</div>"])


def _header(contents: Contents) -> str:
    report = contents.report
    parts = [f"<h1>{_text(verdict.headline(report))}</h1>"]
    if figures := verdict.figures(report):
        rows = "".join(f"<tr><th>{name}<td>{_text(a)}<td>{_text(b)}" for name, a, b in figures)
        parts.append(f"<p>Planned for {_text(verdict.target(report))}.")
        parts.append(f"<table><tr><th><th>stock<th>rewritten{rows}</table><small>{verdict.CAVEAT}</small>")
    if contents.advice:
        parts.append(f"<p><b>To change:</b> {'<br>'.join(map(_text, contents.advice))}")
    return f'<header class="{_TONES.get(report.verdict, "unsure")}">{"".join(parts)}</header>'


def _graph(picture: Picture) -> str:
    hidden = f" {picture.hidden:,} smaller or repeated ops are not drawn." if picture.hidden else ""
    return f"<p>Loops are blue.{hidden}<div class=graph>{drawing.graph(picture.boxes)}</div>"


class _Lists:
    """Tables whose rows each have an amount, a count and a description."""

    def __init__(self, is_whole: bool) -> None:
        self._is_whole = is_whole

    def of(self, rows: Sequence[_Row], write: Callable[[_Row], str]) -> str:
        def table(part: Sequence[_Row]) -> str:
            return f"<table class=list>{''.join(map(write, part))}</table>" if part else ""

        first, rest = table(rows[:_MOST_OPEN]), rows[_MOST_OPEN:]
        if rest and not self._is_whole:
            return f"{first}<small>{len(rest):,} more are in to_html()</small>"
        return first + (_closed(f"{len(rest):,} more", table(rest)) if rest else "")

    def row(self, row: Row, format_amount: Callable[[float], str]) -> str:
        def member(item: Item) -> tuple[str, str]:
            return names.whole(item.origin.name), item.origin.locate()

        first = row.items[0]
        words = f"{first.op} '{row.name}'" + f" ({first.type})" * bool(first.type)
        words += ", fused and never stored" * first.is_fused
        members = row.items if self._is_whole else row.items[:1]
        return self._line(format_amount(row.amount), len(row.items), words, list(map(member, members)))

    def remark(self, remark: Remark) -> str:
        entries = remark.entries
        seconds, size = sum(e.seconds for e in entries), sum(e.bytes for e in entries)
        amount = format_seconds(seconds) if seconds else format_size(size) if size else ""
        members = [(names.with_short_names(e.message, len(e.message)), e.source) for e in entries]
        return self._line(amount, len(entries), remark.text, members)

    def _line(self, amount: str, count: int, words: str, members: Sequence[tuple[str, str]]) -> str:
        """`members` are what the row stands for, each with its source line."""
        each = ""
        if count > 1 and self._is_whole:
            items = "".join(f"<li>{_text(text)}{_source(source)}" for text, source in members)
            each = _closed(f"all {count:,}", f"<ul>{items}</ul>")
        times = f"{count:,} ×" if count > 1 else ""
        return f"<tr><td>{amount}<td>{times}<td>{_text(words)}{_source(members[0][1])}{each}"


def _closed(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>{body}</details>"


def _source(source: str) -> str:
    return f"<small>{_text(source)}</small>" if source else ""


def _text(text: str) -> str:
    return html.escape(names.printable(text))
