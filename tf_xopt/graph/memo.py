"""Functions that remember their results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Hashable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from tf_xopt.graph.ir import Graph

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Key = TypeVar("_Key", bound=Hashable)


def per_graph(function: Callable[Concatenate[Graph, _P], _T]) -> Callable[Concatenate[Graph, _P], _T]:
    """Remembers for as long as the graph lives.

    The other arguments must be hashable. A result must not refer to the graph, unless it is the graph.
    """
    known: WeakKeyDictionary[Graph, dict[Hashable, _T]] = WeakKeyDictionary()

    @functools.wraps(function)
    def remembering(graph: Graph, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        results, key = known.setdefault(graph, {}), (args, *kwargs.items())
        if key in results:
            return results[key]
        if (result := function(graph, *args, **kwargs)) is not graph:
            results[key] = result
        return result

    return remembering


class Recursion(Generic[_Key, _T]):
    """A recursive function that remembers its results, and whose depth Python's stack does not bound.

    `steps` is a generator: it yields each argument that it would call itself with, and is sent the result.
    """

    def __init__(self, steps: Callable[[_Key], Generator[_Key, _T, _T]]) -> None:
        self._steps = steps
        self._known: dict[_Key, _T] = {}

    def __call__(self, key: _Key) -> _T:
        known = self._known
        stack = [] if key in known else [(key, self._steps(key))]
        sent: Any = None
        while stack:
            try:
                needed = stack[-1][1].send(sent)
            except StopIteration as stop:
                sent = known[stack.pop()[0]] = stop.value
                continue
            sent = known.get(needed)
            if needed not in known:
                stack.append((needed, self._steps(needed)))
        return known[key]
