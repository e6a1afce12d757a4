"""The partial results that XLA's GPU compiler stores for a long reduction.

One block of threads reduces a bounded number of elements to each result. A longer axis is cut into about
√length pieces: one kernel stores a result for each piece, and another reduces those. So a reduction takes
memory although its operand is fused into it and never stored.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import or_

from tf_xopt.graph.extents import Size, has_extents, planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.rules import Kind, rule_for, traits

# What one block reduces: along the last axis, along another, and how many rows that share a result.
_LONGEST_ROW, _LONGEST_COLUMN, _MOST_ROWS = 16384, 4096, 8
_WARP = 32


def reduced_operand(node: Node) -> Value | None:
    """The operand that XLA reduces for this op, if any. It computes a product with a vector as a sum."""
    rule = rule_for(node)
    if rule is None:
        return None
    if rule.kind is Kind.CONTRACTION:
        largest = max(node.inputs, key=lambda value: value.size)
        return largest if rule.flops <= 2 * largest.size else None
    return node.inputs[0] if node.op in traits.REDUCES or node.op in traits.NORMALISES_ROWS else None


def partial_bytes(node: Node, tile: Sequence[Size] | None = None) -> int:
    """What the op stores between its kernels, on its whole operand or on a tile of this shape.

    The number of pieces jumps about with the divisors of a length. Where the tile cuts a reduced axis, or
    a size is unknown, this is a bound that only grows with the length.
    """
    x = reduced_operand(node)
    rule = rule_for(node)
    if x is None or rule is None:
        return 0
    labels = rule.operands[node.inputs.index(x)]
    axes = [
        (label not in rule.free, whole, n)
        for label, whole, n in zip(labels, x.shape, tile or x.shape)
        if whole > 1
    ]
    lengths = [whole for is_reduced, whole, _ in axes if is_reduced]
    is_exact = not has_extents(lengths) and lengths == [n for is_reduced, _, n in axes if is_reduced]
    # Neighbouring axes that are all reduced, or all kept, count as one.
    runs = [
        (is_reduced, math.prod(planned(n) for *_, n in run))
        for is_reduced, run in groupby((axis for axis in axes if axis[2] > 1), key=lambda axis: axis[0])
    ]
    return _elements(runs, is_exact) * _element_bytes(node, x)


def sibling_bytes(nodes: Sequence[Node], waits: Mapping[Node, Sequence[Node]]) -> dict[Node, int]:
    """For each reduction, the partial results of others that may be stored at the same time.

    XLA runs reductions of one shape in a single kernel, unless one waits for another. They are put into
    chains in which each waits for the one before, so that at most one of every chain can be in a kernel.
    """
    sizes = {node: size for node in nodes if (size := partial_bytes(node))}
    if len(sizes) < 2:
        return {}
    bits = {node: 1 << place for place, node in enumerate(sizes)}
    ancestors: dict[Node, int] = {}
    families: dict[tuple[Size, Size], list[list[Node]]] = defaultdict(list)
    for node in nodes:
        earlier = [*(x.node for x in node.inputs), *waits.get(node, ())]
        ancestors[node] = functools.reduce(or_, map(ancestors.__getitem__, earlier), bits.get(node, 0))
        if node in sizes:
            chains = families[max(x.size for x in node.inputs), node.output.size]
            chain = next((chain for chain in chains if bits[chain[-1]] & ancestors[node]), None)
            if chain is None:
                chains.append([node])
            else:
                chain.append(node)
    found: dict[Node, int] = {}
    for chains in families.values():
        largest = [max(map(sizes.__getitem__, chain)) for chain in chains]
        for chain, own in zip(chains, largest):
            found.update(dict.fromkeys(chain, sum(largest) - own))
    return found


def _element_bytes(node: Node, x: Value) -> int:
    if node.op in traits.SELECTS:
        return x.dtype.size
    position = (4 if max(x.shape) < 2**31 else 8) if node.op in traits.FINDS_POSITION else 0
    return max(4, x.dtype.size) + position  # narrow types are accumulated in 32 bits


def _elements(runs: list[tuple[bool, int]], is_exact: bool) -> int:
    """The partial results for an operand with these axes, which are reduced and kept by turns."""
    lengths = [n for is_reduced, n in runs if is_reduced]
    if not lengths:
        return 0
    size, ends_reduced, last = math.prod(n for _, n in runs), *runs[-1]

    def staged(length: int, is_row: bool) -> int:
        return size // length * _pieces(length, _LONGEST_ROW if is_row else _LONGEST_COLUMN, is_exact)

    if len(lengths) == 1:
        return staged(lengths[0], ends_reduced)
    if len(runs) == 3 and (last >= _WARP or _WARP % last == 0):  # rows, of which several share a result
        first = last
        if lengths[0] <= _MOST_ROWS:
            return staged(last, True) // lengths[0]
    else:
        first = max(lengths)
    # One axis is reduced first and its result stored, unless XLA lays all of them side by side.
    after_first = size // first
    one_by_one = staged(first, ends_reduced and first == last) + after_first
    rest = math.prod(lengths) // first
    one_by_one += after_first // rest * _pieces(rest, _LONGEST_COLUMN, is_exact)
    return max(one_by_one, *(staged(math.prod(lengths), is_row) for is_row in (False, True)))


@functools.lru_cache(maxsize=4096)
def _pieces(length: int, longest: int, is_exact: bool) -> int:
    """How many partial results one result takes, over all stages, if a block reduces `longest` elements."""
    if length <= longest:
        return 0
    root = min(math.isqrt(length), longest)
    pieces = -(-length // (root // 2 + 1))
    if is_exact:
        # The length is padded to a product of two factors. The smaller lies in the octave below the root:
        # the one that needs least padding, then a power of two, then the largest.
        small = min(range(root, root // 2, -1), key=lambda n: (-length % n, n.bit_count() > 1))
        large = -(-length // small)
        # A block takes the larger factor if it can, unless that costs a row its loads of aligned pairs.
        keeps_pairs = large % 2 == 1 if length % 2 else small % 2 == 1 or large % 2 == 0 or large > 2 * small
        pieces = small if large <= longest and (keeps_pairs or longest == _LONGEST_COLUMN) else large
    return pieces + _pieces(pieces, longest, is_exact)
