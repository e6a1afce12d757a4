"""What a matrix product stores on a GPU, besides its result.

If the result is too small to keep the card busy, XLA cuts the summed axis into pieces, stores a result for
each, and adds those up. Unless the pieces come out equal and aligned, it first pads a copy of each operand.
Its choice jumps about with the shapes and differs between releases, so these are bounds.
"""

from __future__ import annotations

from tf_xopt.backends.profiles import Profile
from tf_xopt.graph.ir import Node
from tf_xopt.rules import rule_for, traits
from tf_xopt.rules.contractions import (
    copied_operands,
    is_broadcast,
    is_of_matrices,
    length_without,
    unfolded_transposes,
)

_LEAST_FOR_VECTOR = 10**7  # a smaller matrix times a vector becomes a sum
_SHORTEST_CUT = 384  # a summed axis with fewer elements, and fewer bytes than the next, is never cut
_LEAST_CUT_BYTES, _SHORTEST_PIECE, _ALIGNMENT = 2048, 128, 16  # in bytes along that axis
_MOST_PIECES = 128
# Cutting saves at most the time of one block of the result. That pays for adding up this many bytes of
# partial results, for each byte along the summed axis.
_AFFORDABLE = 2000
_FIXED_WORKSPACE = 2**22


def is_matrix_kernel(node: Node) -> bool:
    """Whether a contraction may run as a matrix product, as opposed to a sum."""
    return len(node.inputs) == 2 and (
        is_of_matrices(node) or max(x.size for x in node.inputs) >= _LEAST_FOR_VECTOR
    )


def product_bytes(node: Node, profile: Profile) -> int:
    """With cuBLAS's workspace, which is no larger than the operands unless they are complex or moved."""
    if not is_matrix_kernel(node):
        return 0
    is_fixed = node.output.dtype.is_complex or (is_broadcast(node) and copied_operands(node))
    wanted = max(traits.all_operands(node), _FIXED_WORKSPACE if is_fixed else 0)
    workspace = min(profile.blas_workspace, wanted) if is_of_matrices(node) else 0
    return workspace + _pieces(node) * traits.widened_result(node) + padded_bytes(node) + _copied_bytes(node)


def _copied_bytes(node: Node) -> int:
    """In half precision a transposed operand is padded too, and the result may come out transposed.

    Each operand that is conjugated is stored. The table has the larger.
    """
    rule = rule_for(node)
    assert rule is not None
    if any(rule.conjugated):
        return min(x.nbytes for x in node.inputs)
    moved = set(unfolded_transposes(node)) & set(copied_operands(node)) if node.output.dtype.is_half else ()
    return sum(x.nbytes for x in {*moved, node.output}) if moved else 0


def padded_bytes(node: Node) -> int:
    if not is_matrix_kernel(node) or not (pieces := _pieces(node)):
        return 0
    depth = _depth_bytes(node)
    padding = -depth % (pieces * _ALIGNMENT)
    return traits.all_operands(node) * (depth + padding) // depth if padding else 0


def _depth_bytes(node: Node) -> int:
    return length_without(node, node.output) * node.output.dtype.size


def _pieces(node: Node) -> int:
    """The most that it may be cut into, or 0 if it stays whole."""
    depth = _depth_bytes(node)
    widened = length_without(node, node.output) * node.output.dtype.accumulator.size
    most = min(_MOST_PIECES, depth // _SHORTEST_PIECE, _AFFORDABLE * widened // traits.widened_result(node))
    is_long = depth >= min(_LEAST_CUT_BYTES, _SHORTEST_CUT * node.output.dtype.size)
    return 1 << (most.bit_length() - 1) if most >= 2 and is_long else 0
