"""The copies that XLA's CPU libraries make of a matrix product's operands, beside XLA's own buffers.

The fast kernel, which takes a left operand that is summed along its rows, packs the right one a few columns
at a time. A long sum it does in pieces, and then it packs all columns at once, unless they fill whole blocks.
"""

from __future__ import annotations

from tf_xopt.backends import eigen
from tf_xopt.graph.ir import Node
from tf_xopt.rules import Kind, Rule, kind_of, rule_for, traits
from tf_xopt.rules.contractions import (
    PACKED_BYTES,
    copied_operands,
    is_of_matrices,
    length_without,
    sums_along_rows,
    unfolded_transposes,
)
from tf_xopt.tf_internals import TENSORFLOW

_PACKED_DEPTH = 768  # how much of the summed axis the slower kernel copies at a time
_BLOCK, _LANES = 64, 16  # in columns. With AVX-512, whose sizes are multiples of those of other processors
_SHALLOW, _LONGEST_PIECE = 4096, 8000  # up to the first, the blocks are within what the table has
_BLOCKS_AT_ONCE = 2
_FEW_ROWS = 32  # for so few, the fast kernel packs only if it must, and the slower one takes wider blocks
_MOST_FOR_FEW_ROWS = 5 * 10**6
_HAS_FAST_KERNEL = TENSORFLOW >= (2, 22)
_FAST_TYPES = ("float32", "float16", "bfloat16")


def of_product(node: Node) -> int:
    is_slower = is_of_matrices(node) and node.output.dtype.is_inexact
    return max(in_any_layout(node), _by_slower(node) if is_slower else 0)


def in_any_layout(node: Node) -> int:
    """Without the copies that `with_fast_products` does away with."""
    rule = rule_for(node)
    assert rule is not None
    if not is_of_matrices(node):
        return 0
    dtype = node.output.dtype
    is_by_eigen = not (dtype.is_float and _HAS_FAST_KERNEL)
    packed = eigen.of_product(node, folds_batch=True, overlaps_batch=True) if is_by_eigen else 0
    by_eigen = max(0, packed - PACKED_BYTES)  # the table has the first blocks
    if not dtype.is_inexact:
        return by_eigen
    turned = _packed(node, 0) if _is_result_turned(node, rule) else 0
    return max(_packed(node, 1), turned, by_eigen)


def transposed_bytes(node: Node) -> int:
    """The operands that XLA transposes first, less the slower kernel's copies, which are then not made."""
    copied = set(unfolded_transposes(node)) - set(copied_operands(node)) if len(node.inputs) == 2 else ()
    total = sum(value.nbytes for value in copied)
    is_shared = total and is_of_matrices(node) and not _packed(node, 1)
    return max(0, total - _by_slower(node)) if is_shared else total


def _by_slower(node: Node) -> int:
    rule = rule_for(node)
    assert rule is not None
    share = 0 if sums_along_rows(node, 0) else min(1, _PACKED_DEPTH * 2 * node.output.size / rule.flops)
    return int(share * traits.all_operands(node))


def of_transpose(node: Node) -> int:
    """XLA transposes a product by swapping its operands."""
    product = node.inputs[0].node
    return _packed(product, 0) if kind_of(product) is Kind.CONTRACTION and is_of_matrices(product) else 0


def _is_result_turned(node: Node, rule: Rule) -> bool:
    """Whether the result ends with an axis that only the left operand has."""
    labels = [label for label, n in zip(rule.results[0], node.output.shape) if n > 1]
    return bool(labels) and labels[-1] not in rule.operands[1]


def _packed(node: Node, position: int) -> int:
    """If the kernel gets this operand as the right one."""
    left, right = node.inputs[1 - position], node.inputs[position]
    depth, rows, columns = (length_without(node, x) for x in (node.output, right, left))
    if right.dtype not in _FAST_TYPES:
        return min(right.nbytes, _MOST_FOR_FEW_ROWS) if rows <= _FEW_ROWS and depth > _PACKED_DEPTH else 0
    if depth <= _SHALLOW or not (sums_along_rows(node, 1 - position) or left in unfolded_transposes(node)):
        return 0
    is_in_order = not sums_along_rows(node, position) and right.op not in ("Transpose", "Const")
    if is_in_order and rows <= _FEW_ROWS and columns > _LANES:
        return 0
    padded = columns + -columns % (_BLOCK if columns > _BLOCK else _LANES if columns > 4 else 4)
    whole = traits.widened_bytes(right) * padded // max(columns, 1)
    if depth > _LONGEST_PIECE and columns % _BLOCK:
        return whole
    return min(whole, _BLOCKS_AT_ONCE * _BLOCK * min(depth, _LONGEST_PIECE) * 4)
