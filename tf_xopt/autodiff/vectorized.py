"""Two ways to make a planned call for all the examples of a `tf.vectorized_map`.

Left to itself, TensorFlow would give each generated loop one more axis, which multiplies its memory, and
would then differentiate it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.autodiff.traces import Traced
from tf_xopt.tf_internals import Tensor
from tf_xopt.tf_internals.vectorizing import Batch, call_for_all


def with_handles(batch: Batch, handles: Mapping[int, Tensor]) -> Batch:
    """A tape knows a variable by its own handle, and not by the graph's placeholder for it."""
    return batch._replace(tensors=[handles.get(i, tensor) for i, tensor in enumerate(batch.tensors)])


def all_at_once(traced: Traced, batch: Batch) -> list[Tensor]:
    """Vectorises the user's function as it was written, and plans that as a function of its own."""
    concrete = traced.source.concrete

    def body(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        *tensors, examples = parameters
        return call_for_all(concrete, Batch(tensors, batch.is_stacked, tf.shape(examples)[0]))

    inputs = [*batch.tensors, tf.zeros([batch.size], tf.bool)]
    like = [(tf.TensorSpec(x.shape, x.dtype), x) for x in inputs]
    name = f"{concrete.graph.name}_vectorized"
    return traced.call_planned(
        tf_internals.build_function(name, like, body, traced.source.is_compiled), inputs
    )


def one_by_one(
    call: Callable[[list[Tensor]], Sequence[Tensor]], batch: Batch, results: Sequence[Tensor]
) -> list[Tensor]:
    """For a call that hands on or takes saved values, which only the plan for one example knows."""

    @tf.autograph.experimental.do_not_convert
    def example(index: Tensor) -> list[Tensor]:
        return list(call([tf.gather(x, index) if is_stacked else x for x, is_stacked in zip(*batch[:2])]))

    dtypes = [result.dtype for result in results]
    return list(tf.map_fn(example, tf.range(batch.size), fn_output_signature=dtypes, parallel_iterations=1))
