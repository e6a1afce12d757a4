"""Finds the line of the user's program that led to a traced op."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_xopt import pipeline, tf_internals
from tf_xopt.tf_internals import Concrete

_LIBRARY_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (tf.__file__, pipeline.__file__))


class SourceLines:
    def __init__(self, concrete: Concrete) -> None:
        self._graph = concrete.graph

    @functools.cached_property
    def _traced_graphs(self) -> Mapping[str, Any]:
        return {**tf_internals.nested_graphs(self._graph), self._graph.name: self._graph}

    def locate(self, function: str, node: str) -> str:
        """The innermost line outside TensorFlow that led to an op, the user's own before a library's."""
        try:
            frames = self._traced_graphs[function].get_operation_by_name(node).traceback or ()
        except (KeyError, AttributeError):
            return ""
        outside = [
            f
            for f in frames
            if not f.filename.startswith(_LIBRARY_FOLDERS) and "__autograph_" not in f.filename
        ]
        own = [f for f in outside if "site-packages" not in f.filename and "/lib/python" not in f.filename]
        return "".join(f"{frame.filename}:{frame.lineno}" for frame in (own or outside)[-1:])
