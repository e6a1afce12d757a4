"""Remembers which trace an eager call's arguments lead to.

`tf.function` works that out afresh at every call, in about 50 µs for each tensor, which is most of
the time of a small model with many inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.tf_internals import Concrete, Tensor

# From a call's arguments to its trace, and its flat arguments and captures.
Resolve = Callable[[Any, Any], tuple[Concrete, list[Tensor]]]
_LITERALS = (bool, int, float, str, type(None))
_MOST_KEYS = 1024


class Shortcuts:
    """For one function."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._known: dict[Hashable, tuple[Concrete, list[int]] | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcuts, ()

    def clear(self) -> None:
        self._seen.clear()
        self._known.clear()

    def call(
        self,
        args: Any,
        kwargs: Any,
        stock: Callable[..., Any],
        resolve: Resolve,
        count: Callable[[], None],
    ) -> Any:
        """`count` is told of each call that `stock` does not see."""
        tensors: list[Tensor] = []
        try:
            key = _outline((args, kwargs), tensors), tf_internals.eager_call_context()
        except _NotPlain:
            return stock(*args, **kwargs)
        # Only a call that has worked is resolved, so errors and new variables are TensorFlow's business.
        if key in self._seen and key not in self._known:
            self._known[key] = _route(args, kwargs, resolve)
        if known := self._known.get(key):
            concrete, order = known
            count()
            return tf_internals.call_flat(concrete, [tensors[i] for i in order])
        result = stock(*args, **kwargs)
        if len(self._seen) >= _MOST_KEYS:
            self.clear()
        self._seen.add(key)
        return result


def _route(args: Any, kwargs: Any, resolve: Resolve) -> tuple[Concrete, list[int]] | None:
    """The trace, and which tensor goes to each of its parameters; None if they take anything else."""

    def distinct(item: Any) -> Any:
        """One tensor may be given twice, or also be a default value, which would hide where each goes."""
        if type(item) is not tf_internals.EagerTensor:
            return item
        with tf_internals.stop_recording(), tf.device(item.device):
            return tf.identity(item)

    tensors: list[Tensor] = []
    args, kwargs = tf.nest.map_structure(distinct, (args, kwargs))
    _outline((args, kwargs), tensors)
    concrete, inputs = resolve(args, kwargs)
    positions = {id(tensor): i for i, tensor in enumerate(tensors)}
    passed = inputs[: len(inputs) - len(concrete.captured_inputs)]
    is_plain = all(id(t) in positions for t in passed) and not tf_internals.has_live_captures(concrete)
    return (concrete, [positions[id(t)] for t in passed]) if is_plain else None


class _NotPlain(Exception):
    pass


def _outline(item: Any, tensors: list[Tensor]) -> Any:
    """All that decides the trace, for tensors and literals in tuples, lists and dictionaries."""
    kind = type(item)
    if kind is tf_internals.EagerTensor and item.dtype not in (tf.resource, tf.variant):
        tensors.append(item)
        return item.dtype, tf_internals.shape_tuple(item)
    if kind in _LITERALS:
        return kind, item
    if kind is tuple or kind is list:
        return kind, *[_outline(part, tensors) for part in item]
    if kind is dict and all(type(name) is str for name in item):
        return kind, *[(name, _outline(part, tensors)) for name, part in item.items()]
    raise _NotPlain
