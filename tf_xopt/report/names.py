"""The names of ops as people read them: short, and one for all copies of a repeated layer."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

COLUMNS = 100
_CUT, _LEAST_LETTERS = "...", 8
# The scopes of inlined calls, and the one in which a rewritten function is spliced into its caller.
_PLUMBING = re.compile(r"(?<![^/])(?:(?:Stateful)?PartitionedCall|xopt)(?:_\d+)?/")
_QUOTED = re.compile(r"(?<!\w)'([^'\s]+)'(?!\w)")
_NUMBER = re.compile(r"_\d+|(?<=[a-zA-Z])\d+(?=[_/]|$)|(?<![^/])\d+(?![^/])")
_GRADIENT = "gradient_tape/"

Item = TypeVar("Item")


def whole(name: str) -> str:
    """Without the scopes that the user did not write."""
    return _PLUMBING.sub("", name)


def short(name: str, width: int = 72) -> str:
    """Scopes that repeat the one before go first, and then the outer ones. A gradient stays marked."""
    name = printable(whole(name))
    if len(name) <= width:
        return name
    mark = _GRADIENT if name.startswith(_GRADIENT) else ""
    scopes = name.removeprefix(mark).split("/")
    name = "/".join(b for a, b in zip(["", *scopes], scopes) if not _repeats(a, b))
    if len(mark + name) <= width:
        return mark + name
    end = name[min(len(mark) + len(_CUT) - width, -_LEAST_LETTERS) :]
    return mark + _CUT + end[max(end.find("/"), 0) :]


def _repeats(outer: str, inner: str) -> bool:
    """As in `dropout/stateless_dropout` and `softmax_3/Softmax`."""
    stem = re.sub("[^a-z]", "", outer.lower())
    return len(stem) > 3 and re.sub(r"_|v\d$", "", inner.lower()).endswith(stem)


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
    return _NUMBER.sub("", whole(name))


def with_unnumbered_names(message: str) -> str:
    return _QUOTED.sub(lambda match: f"'{unnumbered(match[1])}'", message)


def pattern(names: Sequence[str]) -> str:
    """For names that are the same when unnumbered: each scope that differs among them gets a `*`."""
    scopes = zip(*(whole(name).split("/") for name in names))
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


def warning_of(function: str, message: str) -> str:
    return f"tf_xopt: {head(function, COLUMNS)}: {printable(with_short_names(message))}"
