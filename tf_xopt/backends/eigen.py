"""What Eigen's threaded matrix product packs: the executor's kernel, and XLA's where it has no faster one.

It packs two slices of the summed axis at a time, of both operands. It shares the rows out among threads, or
the columns if the rows are few. A thread reuses one block for that side only if there are many blocks.
"""

from __future__ import annotations

from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Node
from tf_xopt.graph.types import DType
from tf_xopt.rules import traits
from tf_xopt.rules.contractions import is_of_matrices, length_without

_DEPTH = 2 * 320
_MOST_SHARED = 6400  # with two threads, a longer side is packed a block at a time
_FEW_ROWS = range(8, 128)
_WIDE = 32  # columns for each row, from which on those of so few rows are shared out
_LEAST_THREADED = 2**17  # multiplications. A smaller product is done at once, by the thread that asks for it


def packed_bytes(rows: int, depth: int, columns: int, dtype: DType) -> int:
    is_by_columns = rows in _FEW_ROWS and columns > _WIDE * rows
    whole, shared = (rows, columns) if is_by_columns else (columns, rows)
    return min(depth, _DEPTH) * (whole + min(shared, _MOST_SHARED)) * dtype.accumulator.size


def of_product(node: Node, folds_batch: bool, overlaps_batch: bool = False) -> int:
    """`folds_batch` says whether a batch axis that one operand lacks adds to the other's rows or columns.

    With `overlaps_batch`, each product of a batch is started without waiting for the last, as XLA does it.
    """
    if not is_of_matrices(node):
        return 0
    if folds_batch:
        columns, rows = (length_without(node, x) for x in node.inputs)
    else:
        rows, columns = map(planned, node.output.shape[-2:])
    depth = length_without(node, node.output)
    packed = packed_bytes(rows, depth, columns, node.output.dtype)
    if overlaps_batch and rows * depth * columns >= _LEAST_THREADED:
        packed *= planned(node.output.size) // (rows * columns)
    # An axis of one operand alone is summed before the product.
    return min(packed, sum(map(traits.widened_bytes, node.inputs)))
