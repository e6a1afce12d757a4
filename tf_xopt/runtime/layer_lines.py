"""Finds the line that made a Keras layer. Keras does not record it, so the user's source is searched."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterable, Mapping
from typing import Any


def line_that_made(layer: Any, files: Iterable[str]) -> str:
    """The one call of the layer's class whose literal arguments agree with it. With several, nothing."""
    kind, found = type(layer).__name__, set()
    for file in files:
        if kind in (source := "".join(linecache.getlines(file))):  # which saves parsing most files
            calls = _calls_in(source).get(kind, ())
            found |= {f"{file}:{call.lineno}" for call in calls if _could_make(call, layer)}
    return found.pop() if len(found) == 1 else ""


@functools.lru_cache(maxsize=256)
def _calls_in(source: str) -> Mapping[str, list[ast.Call]]:
    """By the last part of the name that is called."""
    calls: dict[str, list[ast.Call]] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed since it ran, or is a notebook's cell
        return calls
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            calls.setdefault(getattr(node.func, "attr", None) or getattr(node.func, "id", ""), []).append(
                node
            )
    return calls


def _could_make(call: ast.Call, layer: Any) -> bool:
    given: dict[str | None, ast.expr] = {keyword.arg: keyword.value for keyword in call.keywords}
    if not any(isinstance(argument, ast.Starred) for argument in call.args):
        given.update(zip(list(inspect.signature(type(layer).__init__).parameters)[1:], call.args))
    if "name" not in given and None not in given and not _is_named_by_keras(layer):
        return False
    for parameter, argument in given.items():
        if parameter and isinstance(argument, ast.Constant):
            kept = getattr(layer, parameter, None)
            is_comparable = parameter == "name" or type(argument.value) is int
            if is_comparable and type(kept) is type(argument.value) and kept != argument.value:
                return False
    return True


def _is_named_by_keras(layer: Any) -> bool:
    """As the third `Conv2D` is named "conv2d_2"."""
    return re.sub(r"_\d+$|_", "", layer.name) == type(layer).__name__.lower().replace("_", "")
