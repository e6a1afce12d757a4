"""Range checks for the ordinary executor, whose kernels raise on a bad index where XLA's go on.

A tiled form that no longer runs such a kernel makes the check itself.
"""

from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import INT64


def zeros_or_error(builder: Builder, numbers: Value, is_valid: Value, complaint: str) -> Value:
    """Zeros like `numbers`, or an InvalidArgumentError that gives the first invalid one, which is not 0.

    The check is a gather from a single zero, in a node named after the complaint. Unlike an assertion it
    is pure, so it can be moved and tiled, and it runs only if a result is computed from these zeros.
    """
    outer = builder.origin
    builder.origin = outer._replace(name=f"{outer.name}/{complaint.replace(' ', '_')}".lstrip("/"))
    offenders = builder.select(builder.map("LogicalNot", is_valid), builder.cast(numbers, INT64), 0)
    zeros = builder.gather(builder.constant([0], numbers.dtype), offenders, 0)
    builder.origin = outer
    return zeros


def is_below(builder: Builder, indices: Value, size: Size) -> Value:
    """Where 0 <= indices < size."""
    wide = builder.cast(indices, INT64)
    return builder.map("LogicalAnd", builder.map("GreaterEqual", wide, 0), builder.map("Less", wide, size))
