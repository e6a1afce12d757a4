"""Takes part in `tf.vectorized_map`, which also computes Jacobians."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from tf_xopt.tf_internals import Concrete, Tensor


class Batch(NamedTuple):
    """The operands of an op for all examples."""

    tensors: Sequence[Tensor]
    is_stacked: Sequence[bool]  # whether each has a first axis of examples, or is the same for all
    size: Tensor


def set_converter(op: Any, convert: Callable[[Batch], Sequence[Tensor]]) -> None:
    """`convert` gives the op's results, stacked. It may leave out last ones that nothing reads."""

    def converter(given: Any) -> list[Any]:
        tensors, is_stacked = [x.t for x in given.inputs], [x.is_stacked for x in given.inputs]
        results = convert(Batch(tensors, is_stacked, given.pfor.loop_len_vector[0]))
        return [
            *(pfor.wrap(x, True) for x in results),
            *(pfor.wrap(x, False) for x in op.outputs[len(results) :]),
        ]

    op.pfor_converter = converter


def unset_converter(op: Any) -> None:
    with contextlib.suppress(AttributeError):  # another thread was first
        del op.pfor_converter


def call_for_all(concrete: Concrete, batch: Batch) -> tuple[list[Tensor], list[Any]]:
    """TensorFlow's own vectorised form of a call: its stacked results, and the ops that have effects."""
    function = concrete._inference_function
    converter = pfor.PFor(
        loop_var=tf.compat.v1.placeholder_with_default(0, []),
        loop_len=batch.size,
        pfor_ops=function.graph.get_operations(),
        fallback_to_while_loop=True,
    )
    results = pfor._convert_function_call(function, converter, list(map(pfor.wrap, *batch[:2])))
    stacked = [x.t if x.is_stacked else pfor._stack(x.t, converter.loop_len_vector).t for x in results]
    return stacked, [op for op in tf.compat.v1.get_default_graph().get_operations() if op._is_stateful]
