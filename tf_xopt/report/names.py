"""The names of ops as people read them: short, and one for all copies of a repeated layer."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

COLUMNS = 100
_CUT = "..."
# The scopes of inlined calls, and the one in which a rewritten function is spliced into its caller.
_PLUMBING = re.compile(r"(?<![^/])(?:(?:Stateful)?PartitionedCall|xopt)(?:_\d+)?/")
_QUOTED = re.compile(r"(?<!\w)'([^'\n]+)'(?!\w)")
_NUMBER = re.compile(r"_\d+|(?<=[a-zA-Z])\d+(?=[_/]|$)|(?<=/)\d+(?=/)")
_GRADIENT = "gradient_tape/"

Item = TypeVar("Item")


def short(name: str, width: int = 72) -> str:
    """The outer scopes go first, as the inner ones name the layer. A gradient stays marked as one."""
    name = printable(_PLUMBING.sub("", name))
    mark = _GRADIENT if name.startswith(_GRADIENT) else ""
    if len(name) <= width:
        return name
    tail = name[len(mark) + len(_CUT) - width :]
    return mark + _CUT + tail[max(tail.find("/"), 0) :]


def with_short_names(message: str, width: int = 72) -> str:
    """Messages quote the names of ops."""
    return _QUOTED.sub(lambda match: f"'{short(match[1], width)}'", message)


def tail(text: str, width: int) -> str:
    """For a path, whose end says most."""
    text = printable(text)
    return text if len(text) <= width else _CUT + text[len(_CUT) - width :]


def head(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: width - len(_CUT)] + _CUT


def printable(text: str) -> str:
    """A name from a file may hold anything, and must not steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def wrapped(text: str, first: str = "", most_lines: int | None = None) -> list[str]:
    """The lines after the first are indented by the length of `first`."""
    return textwrap.wrap(
        printable(text),
        COLUMNS,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_on_hyphens=False,
        max_lines=most_lines,
        placeholder=f" {_CUT}",
    )


def unnumbered(name: str) -> str:
    """The same for `dense`, `dense_17` and `dense2`."""
    return _NUMBER.sub("", _PLUMBING.sub("", name))


def with_unnumbered_names(message: str) -> str:
    return _QUOTED.sub(lambda match: f"'{unnumbered(match[1])}'", message)


def pattern(names: Sequence[str]) -> str:
    """For names that are the same when unnumbered: each scope that differs among them gets a `*`."""
    scopes = zip(*(_PLUMBING.sub("", name).split("/") for name in names))
    return "/".join(each[0] if len(set(each)) == 1 else f"{_NUMBER.sub('', each[0])}*" for each in scopes)


def with_patterns(messages: Sequence[str]) -> str:
    """For messages that are the same with unnumbered names."""
    names = zip(*map(_QUOTED.findall, messages))
    return _QUOTED.sub(lambda _: f"'{pattern(next(names))}'", messages[0])


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def at(source: str) -> str:
    return f" at {tail(source, COLUMNS - 8)}" if source else ""
