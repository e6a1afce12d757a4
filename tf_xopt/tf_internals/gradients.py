"""Relates the ops of a traced backward pass to the forward ops that they differentiate."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Mapping
from typing import Any

from tensorflow.python.framework import ops

# The functions of TensorFlow that walk a tape or a graph backwards.
_WALKS = ("imperative_grad", "_GradientsHelper")
_TAPE_SCOPE = "gradient_tape/"
_GRAPH_SCOPE = re.compile(r".*gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")


def backward_frames(op: Any) -> list[Any]:
    """The frames that made an op, from the start of its backward pass on. Empty for a forward op."""
    frames = list(op.traceback or ())
    starts = [i for i, frame in enumerate(frames) if frame.name in _WALKS]
    return frames[starts[-1] :] if starts else []


class ForwardOps:
    def __init__(self, graphs: list[Any]) -> None:
        self._graphs = graphs

    @functools.cached_property
    def _by_name(self) -> Mapping[str, Any]:
        return {op.name: op for graph in self._graphs for op in graph.get_operations() if op.inputs}

    @functools.cached_property
    def _by_scope_and_gradient(self) -> Mapping[tuple[str, str | None], list[Any]]:
        found = collections.defaultdict(list)
        for name, op in self._by_name.items():
            if not name.startswith(_TAPE_SCOPE):
                gradient = _gradient_name(op)
                found[name.rpartition("/")[0], gradient].append(op)
                found[name, gradient].append(op)  # an op that opens a scope takes that scope's name
        return found

    def of(self, op: Any) -> Any | None:
        """Sums of gradients and custom gradients have no scope, and go by the latest op that they read."""
        while op is not None:
            if named := _GRAPH_SCOPE.match(op.name):
                return self._by_name.get(named[1])
            if op.name.startswith(_TAPE_SCOPE):
                return self._in_scope_of(op)
            if not backward_frames(op):
                return op
            read = [tensor.op for tensor in op.inputs if tensor.op.inputs]
            op = max(read, key=lambda producer: producer._id, default=None)
        return None

    def _in_scope_of(self, op: Any) -> Any | None:
        """A tape keeps only the forward op's scope. The rest is told by the gradient function and tensors."""
        functions = dict.fromkeys(frame.name for frame in backward_frames(op))
        read, shapes = {id(t) for t in op.inputs}, [t.shape for t in op.outputs]

        def likeness(forward: Any) -> tuple[int, bool]:
            tensors = [*forward.inputs, *forward.outputs]
            return sum(id(t) in read for t in tensors), any(t.shape in shapes for t in forward.inputs)

        scope = op.name.removeprefix(_TAPE_SCOPE)
        while scope:
            scope = scope.rpartition("/")[0]
            if found := [o for f in functions for o in self._by_scope_and_gradient.get((scope, f), ())]:
                return max(found, key=likeness)
        return None


def _gradient_name(op: Any) -> str | None:
    try:
        return getattr(ops.get_gradient_function(op), "__name__", None)
    except LookupError:
        return None
