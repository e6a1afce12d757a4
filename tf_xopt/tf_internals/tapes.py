"""Tells tapes and `tf.gradients` how to differentiate a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.ops import control_flow_ops, gradients_util

from tf_xopt.tf_internals import Concrete, Tensor


def tape_order(inputs: Sequence[Tensor]) -> int:
    """0 with no tape, 1 for first derivatives, else 2. TensorFlow runs another function for each."""
    return int(gradients_util.PossibleTapeGradientTypes(inputs))


def watched(inputs: Sequence[Tensor]) -> tuple[bool, ...] | None:
    """For each input, whether a tape could ask for its gradient. None if no tape could for any."""
    order = tape_order(inputs)
    if order == gradients_util.POSSIBLE_GRADIENT_TYPES_NONE:
        return None
    marks = tuple(record.should_record_backprop([t]) for t in inputs)
    is_first_order = order == gradients_util.POSSIBLE_GRADIENT_TYPES_FIRST_ORDER
    return marks if is_first_order and any(marks) else (True,) * len(marks)


def record_call(outputs: Sequence[Tensor], inputs: Sequence[Tensor], backward: Callable[..., Any]) -> None:
    record.record_operation("XoptCall", list(outputs), list(inputs), backward)


def set_gradient(op: Any, gradient: Callable[..., Any]) -> None:
    """For `tf.gradients`, and for a tape outside the function that holds the op."""
    op._gradient_function = gradient


def stock_gradient(concrete: Concrete, op: Any, upstream: Sequence[Tensor]) -> list[Any]:
    """Turns the call `op` into one of the unrewritten function, and differentiates that."""
    return list(concrete._delayed_rewrite_functions._rewrite_forward_and_call_backward(op, *upstream))


@contextlib.contextmanager
def for_xla(concrete: Concrete) -> Iterator[None]:
    """For around differentiating it. A loop's gradient otherwise stacks sizes that XLA needs constant."""
    root = concrete.graph
    while root.building_function:
        root = root.outer_graph
    if root._get_control_flow_context() is not None:
        yield
        return
    root._set_control_flow_context(control_flow_ops.XLAControlFlowContext())
    try:
        yield
    finally:
        root._set_control_flow_context(None)


def prepare_stock_gradient(concrete: Concrete, inputs: Sequence[Tensor]) -> None:
    """Builds what an eager call under a tape needs, which TensorFlow does with no regard to other threads."""
    concrete._select_forward_and_backward_functions(list(inputs), tape_order(inputs), True).forward()


def retarget(op: Any, concrete: Concrete) -> None:
    """Makes the call `op` run a function that has the same inputs and more outputs."""
    function: atomic_function.AtomicFunction = concrete._inference_function
    added = concrete.graph.outputs[len(op.outputs) :]
    op.graph._add_function_recursive(function)
    op._set_func_attr("f", function.name)
    op._set_type_list_attr("Tout", [t.dtype.as_datatype_enum for t in concrete.graph.outputs])
    op._add_outputs([t.dtype.as_datatype_enum for t in added], [t.shape for t in added])
