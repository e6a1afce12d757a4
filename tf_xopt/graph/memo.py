"""Remembers what a function gave for a graph, for as long as the graph lives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from tf_xopt.graph.ir import Graph

_P = ParamSpec("_P")
_T = TypeVar("_T")


def per_graph(function: Callable[Concatenate[Graph, _P], _T]) -> Callable[Concatenate[Graph, _P], _T]:
    """The other arguments must be hashable. A result must not refer to the graph, unless it is the graph."""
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
