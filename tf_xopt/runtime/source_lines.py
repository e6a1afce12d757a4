"""Finds the line of the user's program that led to a traced op."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from typing import Any

from tf_xopt import tf_internals
from tf_xopt.runtime.keras_layers import layers_around
from tf_xopt.runtime.layer_lines import line_that_made
from tf_xopt.tf_internals import Concrete
from tf_xopt.tf_internals.gradients import ForwardOps, backward_frames

_FRAMEWORKS = ("tensorflow", "keras", "tf_keras", "keras_hub", "tf_xopt")
_LAYER_FILE = os.path.join("layers", "layer.py")


class SourceLines:
    def __init__(self, concrete: Concrete) -> None:
        self._graph = concrete.graph
        self._made: dict[int, str] = {}  # by the layer's identity

    @functools.cached_property
    def _traced_graphs(self) -> Mapping[str, Any]:
        return {**tf_internals.nested_graphs(self._graph), self._graph.name: self._graph}

    @functools.cached_property
    def _forward_ops(self) -> ForwardOps:
        return ForwardOps([graph for graph in self._traced_graphs.values() if graph is not None])

    def locate(self, function: str, node: str) -> str:
        """The file and line of an op. That of a gradient is its forward op's, unless the user wrote it."""
        try:
            op = self._traced_graphs[function].get_operation_by_name(node)
        except (KeyError, AttributeError):
            return ""
        backward = backward_frames(op)
        if backward and not any(_is_own(frame.filename) for frame in backward):
            op = self._forward_ops.of(op) or op
        return self._line_of(op)

    def _line_of(self, op: Any) -> str:
        """The innermost line outside the frameworks, the user's own before a library's.

        If that line only calls a whole Keras model, the line that made the op's layer says more.
        """
        frames = list(op.traceback or ())
        own = [i for i, frame in enumerate(frames) if _is_own(frame.filename)]
        outside = own or [i for i, frame in enumerate(frames) if _is_outside(frame.filename)]
        if not outside:
            return ""
        last = outside[-1]
        entered = sum(f.name == "__call__" and f.filename.endswith(_LAYER_FILE) for f in frames[last + 1 :])
        for layer in layers_around(self._graph, op.name)[::-1][: max(entered - 1, 0)]:
            if line := self._line_that_made(layer, [frames[i].filename for i in own]):
                return line
        return f"{frames[last].filename}:{frames[last].lineno}"

    def _line_that_made(self, layer: Any, running: Sequence[str]) -> str:
        if id(layer) not in self._made:
            self._made[id(layer)] = line_that_made(layer, {*running, *self._own_modules})
        return self._made[id(layer)]

    @functools.cached_property
    def _own_modules(self) -> list[str]:
        # A lazy module would load if it were asked for an attribute.
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        return [file for file in files if isinstance(file, str) and file.endswith(".py") and _is_own(file)]


def _is_own(file: str) -> bool:
    return not _is_installed(file) and _is_outside(file)


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _is_outside(file: str) -> bool:
    """Whether a file is neither a framework's nor Python's own."""
    if file.startswith((*_framework_folders(), "<frozen")) or "__autograph_" in file:
        return False
    return _is_installed(file) or not file.startswith(_standard_library())


@functools.cache
def _framework_folders() -> tuple[str, ...]:
    specs = (
        getattr(sys.modules.get(n), "__spec__", None) or importlib.util.find_spec(n) for n in _FRAMEWORKS
    )
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep
