"""One op at a time: what it takes, and what the memory model says."""

import functools
import gc
from typing import NamedTuple

import tensorflow as tf
from harness import imported

from memory import meters
from memory.operands import FORMS, LARGE_FORMS, TYPES, Operands
from memory.ops import ELEMENTWISE, USES, call
from tf_xopt.backends import backend_for
from tf_xopt.cost.heap import heap_of
from tf_xopt.tf_internals import op_def

# What TensorFlow raises for a type or a form that an op does not take, or that a back end has no kernel for.
_UNSUITABLE = (tf.errors.OpError, TypeError, ValueError, RuntimeError)


class Case(NamedTuple):
    back_end: str
    op: str
    use: str
    dtype: str
    form: str

    def __str__(self):
        return " ".join(self)

    def function(self):
        """The stock function that runs the op, and its operands."""
        operands = Operands(self.dtype, self.form)
        arguments = operands.as_function(USES[self.op][self.use])

        def fn(*xs):
            results = call(self.op, *arguments(*xs))
            return [] if isinstance(results, tf.Operation) else results

        return tf.function(fn, autograph=False, jit_compile=self.back_end != "executor"), operands


class Taken(NamedTuple):
    total: int
    buffers: int  # the part that XLA's buffer assignment has. On the executor it is all


def cases(back_ends=meters.BACK_ENDS, ops=USES):
    return [
        Case(back_end, op, use, dtype, form)
        for back_end in back_ends
        for op in ops
        for dtype in _types_of(op)
        for use in USES[op]
        for form in _forms_of(back_end, op, use, dtype)
    ]


def _forms_of(back_end, op, use, dtype):
    """Equal shapes mean nothing to an elementwise op, so its types take the forms in turn."""
    forms = [*FORMS, *(LARGE_FORMS if back_end == "xla_gpu" else ())]
    is_flat = op in ELEMENTWISE and use == "plain"
    return [forms[TYPES.index(dtype) % len(forms)]] if is_flat else forms


def _types_of(op):
    """Those that some attribute allows, unless the op's types are fixed."""
    attrs = [attr for attr in op_def(op).attr if attr.type == "type"]
    main = [attr for attr in attrs if attr.name in ("T", "dtype")] or attrs
    if op in ("All", "Any") or not main:
        return [tf.as_dtype(op_def(op).input_arg[0].type).name]
    allowed = [{tf.as_dtype(number).name for number in attr.allowed_values.list.type} for attr in main]
    return [name for name in TYPES if any(not names or name in names for names in allowed)]


def measure(case):
    """None if the back end cannot run the op on this type."""
    if case.form in LARGE_FORMS:
        gc.collect()  # earlier cases' variables, of up to a gigabyte each, are held in cycles
    try:
        function, operands = case.function()
        if case.back_end == "xla_gpu":
            size = meters.h100_bytes(function, *operands.specs)
            return None if size is None else Taken(size, size)
        arguments = operands.arguments()
        total = meters.resident_bytes(lambda: function(*arguments))
        if case.back_end == "executor" or total <= meters.SLACK / 2:
            return Taken(total, total)
        buffers = meters.buffer_bytes(function, *arguments)
        return Taken(max(total, buffers), buffers)
    except tf.errors.ResourceExhaustedError:
        raise
    except _UNSUITABLE:
        return None


@functools.lru_cache(maxsize=1)
def _graph_of(case):
    function, operands = case.function()
    return imported(function.python_function, *operands.specs, is_compiled=case.back_end != "executor")[1]


def node_of(case):
    return next(node for node in reversed(_graph_of(case).nodes) if node.op == case.op)


def predicted(case):
    backend = backend_for("gpu" if case.back_end == "xla_gpu" else "cpu", case.back_end != "executor")
    heap = heap_of(_graph_of(case), backend)
    peak = heap.expected().peak
    # What libraries take on a GPU is not in the compiler's figure.
    return Taken(peak - heap.library * (case.back_end == "xla_gpu"), peak - heap.library)
