"""Knows which Keras layers a traced op is in.

A layer opens a name scope, which TensorFlow numbers if the name was used before. The ops of "dense" can then
be under "dense_1", the name of another layer. In a graph that is followed, a scope has its layer's very name.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals

_LAYERS = "_xopt_layers"  # on a graph: its layers, by scope


def follow_layers(is_followed: Callable[[Any], object]) -> None:
    """Follows the layers from now on, in each graph that the function picks. Does not import Keras."""
    keras = sys.modules.get("keras")
    if keras and hasattr(keras.layers.Layer, "_open_name_scope"):  # which is private, and may go
        _replace_scopes(keras.layers.Layer, is_followed)


def layers_around(graph: Any, op_name: str) -> list[Any]:
    """Outermost first."""
    by_scope = getattr(graph, _LAYERS, {})
    scopes = itertools.accumulate(f"{part}/" for part in op_name.split("/")[:-1])
    return [layer for scope in scopes if (layer := by_scope.get(scope)) is not None]


@functools.cache
def _replace_scopes(layer_class: Any, is_followed: Callable[[Any], object]) -> None:
    stock = layer_class._open_name_scope

    @tf.autograph.experimental.do_not_convert
    def open_name_scope(layer: Any) -> Any:
        scope = stock(layer)
        if followed := [graph for graph in tf_internals.enclosing_graphs() if is_followed(graph)]:
            path = f"{tf.get_current_name_scope()}/{layer.name}/".lstrip("/")
            scope._tf_name_scope = tf.name_scope(path)  # which the last slash keeps from being numbered
            for graph in followed:
                if not hasattr(graph, _LAYERS):
                    setattr(graph, _LAYERS, weakref.WeakValueDictionary())
                getattr(graph, _LAYERS)[path] = layer
        return scope

    layer_class._open_name_scope = open_name_scope
