"""Chooses how far to depart from a network's written order, and how to keep the new one in range.

A product that the program itself forms is in range if the program's result is. Any other may overflow
or underflow: k @ v does, in (k / sum(k)) @ v. So without `fast_math`:

- What scales a single factor is applied to it first, as written.
- The rest is reassociated only if that saves contractions, and never just to move a scale.
- A reassociated product runs in double precision if it is small, and else with scaled operands.

A GPU may round the operands of a float32 matrix product to TF32's 10 bits. With or without `fast_math`, that
must not happen to what the program multiplies and sums in full precision.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tf_xopt.graph.ir import Node, post_order
from tf_xopt.graph.types import FLOAT64, DType
from tf_xopt.passes.context import Context
from tf_xopt.passes.reorder.network import Network, term_of
from tf_xopt.passes.reorder.search import Order, Pair, Term, best_order, costed, size_of
from tf_xopt.rules import Kind, kind_of
from tf_xopt.rules.contractions import is_of_matrices

_WIDER = {"float32": FLOAT64, "complex64": DType("complex128")}
# Another pass over a tensor of this many elements takes microseconds.
_SMALL_SIZE = 2**16
# A larger operand is scaled only if its product takes this many flops for each of its elements.
_LEAST_FLOPS_PER_SCALED_ELEMENT = 512
# No tensor is widened or scaled if its copy would take more than this share of the memory limit.
_MOST_SHARE_OF_LIMIT = 1 / 8
# What scaling a tensor costs, in flops: for each element, and for starting a handful of small kernels.
_SCALING_FLOPS_PER_ELEMENT, _SCALING_FLOPS = 8, 100_000


@dataclass(frozen=True)
class Evaluation:
    """Some of the written steps, and then the terms that they leave, in an order of the search's."""

    written: Order
    operands: tuple[int, ...]  # the terms of `written` that `searched` starts from
    searched: Order
    dtype: DType  # of the searched steps
    largest: int  # elements in the largest intermediate
    scaled: frozenset[int] = frozenset()  # the terms of `searched` that are brought near 1
    scaled_before_sum: frozenset[int] = frozenset()  # its operands that are, before their own sums too
    guard_flops: int = 0  # for widening or scaling
    avoids_tf32: bool = False  # whether its products must not run as float32 matrix products

    @property
    def flops(self) -> int:
        return self.written.flops + self.searched.flops + self.guard_flops

    @property
    def summing_flops(self) -> int:
        return self.written.summing_flops + self.searched.summing_flops

    @property
    def matrix_flops(self) -> int:
        return self.written.matrix_flops + self.searched.matrix_flops


def best_evaluation(network: Network, flops_as_written: int, context: Context) -> Evaluation:
    evaluation = _cheapest(network, flops_as_written, context)
    return replace(evaluation, avoids_tf32=avoids_tf32(network, context))


def avoids_tf32(network: Network, context: Context) -> bool:
    has_tf32 = context.backend.profile.has_tf32 and network.root.output.dtype in _WIDER
    return has_tf32 and _has_full_precision(network)


def _has_full_precision(network: Network) -> bool:
    """Whether some sum as written has no terms that a matrix product could have rounded to TF32."""
    rounded: set[Node] = set()
    for node in post_order(
        [network.root], lambda n: [x.node for x in n.inputs if x.node in network.absorbed]
    ):
        is_product = kind_of(node) is Kind.CONTRACTION and is_of_matrices(node)
        if is_product or any(x.node in rounded for x in node.inputs):
            rounded.add(node)
        elif kind_of(node) in (Kind.REDUCTION, Kind.CONTRACTION):
            return True
    return not rounded


def _cheapest(network: Network, flops_as_written: int, context: Context) -> Evaluation:
    dtype, leaves = network.root.output.dtype, network.leaves

    def searched_after(steps: Order) -> Evaluation:
        evaluation = _completed(network, steps, context.limit / dtype.size)
        return evaluation if evaluation.flops <= flops_as_written else _completed(network, steps, math.inf)

    if context.options.fast_math or not dtype.is_inexact:
        return searched_after(costed(leaves, leaves, (), network.sizes))
    steps = costed(
        leaves, network.written_terms, network.written_pairs, network.sizes, divisors=network.divisors
    )
    as_written = _completed(network, steps, math.inf)
    new = _guarded(network, searched_after(_steps_on_single_factors(network)), context)
    saves_contractions = new.summing_flops + new.guard_flops < as_written.summing_flops
    return new if saves_contractions and new.flops < as_written.flops else as_written


def _completed(network: Network, steps: Order, most_elements: float) -> Evaluation:
    used = {number for pair in steps.pairs for number in pair}
    operands = tuple(number for number in range(len(steps.terms)) if number not in used)
    terms = tuple(steps.terms[number] for number in operands)
    order = best_order(terms, term_of(network.output), tuple(network.sizes), most_elements)
    count = len(steps.terms) - len(steps.pairs)
    handed_on = [size_of(steps.terms[n], network.sizes) for n in operands if n >= count and order.flops]
    largest = max(steps.largest, order.largest, *handed_on)
    return Evaluation(steps, operands, order, network.root.output.dtype.accumulator, largest)


def _steps_on_single_factors(network: Network) -> Order:
    """The written steps that take one pass over a factor, or over the result of such a step.

    No order can do without such a pass, so they cost little wherever they stand.
    """
    leaves, written = network.leaves, network.written_terms
    terms: list[Term] = written[: len(leaves)]
    renumbered = {number: number for number in range(len(leaves))}
    pairs: list[Pair] = []
    for number, (a, b) in enumerate(network.written_pairs, len(leaves)):
        if a in renumbered and b in renumbered and (written[a] <= written[b] or written[b] <= written[a]):
            renumbered[number] = len(terms)
            pairs.append((renumbered[a], renumbered[b]))
            terms.append(written[number])
    return costed(leaves, terms, pairs, network.sizes, divisors=network.divisors)


def _guarded(network: Network, evaluation: Evaluation, context: Context) -> Evaluation:
    order, dtype = evaluation.searched, evaluation.dtype
    sizes = [size_of(term, network.sizes) for term in order.terms]
    given = [size_of(evaluation.written.terms[number], network.sizes) for number in evaluation.operands]
    most = min(_SMALL_SIZE, _most_copied_bytes(context) / 2 / dtype.size)
    if dtype in _WIDER and max(order.largest, *given, *sizes) <= most:
        return replace(evaluation, dtype=_WIDER[dtype], guard_flops=sum(given) + sizes[-1])
    scaled = terms_to_scale(order, network.sizes, dtype, context)
    early = frozenset(n for n, size in enumerate(given) if n in scaled and sizes[n] < size <= most)
    scaled_sizes = [*(sizes[number] for number in scaled), *(given[number] for number in early)]
    flops = sum(_SCALING_FLOPS + _SCALING_FLOPS_PER_ELEMENT * size for size in scaled_sizes)
    flops += 2 * sum(
        sizes[number]
        for number, pair in enumerate(order.pairs, len(given))
        if number not in scaled and not scaled.isdisjoint(pair)
    )
    return replace(evaluation, scaled=scaled, scaled_before_sum=early, guard_flops=flops)


def terms_to_scale(order: Order, sizes: Sequence[int], dtype: DType, context: Context) -> frozenset[int]:
    """The operands that are small, or small beside their product's arithmetic."""
    scaled: set[int] = set()
    for a, b in order.pairs:
        flops = 2 * size_of(order.terms[a] | order.terms[b], sizes)
        most = max(_SMALL_SIZE, flops // _LEAST_FLOPS_PER_SCALED_ELEMENT)
        most_elements = min(most, _most_copied_bytes(context) / dtype.size)
        scaled.update(number for number in (a, b) if size_of(order.terms[number], sizes) <= most_elements)
    return frozenset(scaled)


def _most_copied_bytes(context: Context) -> float:
    return min(_MOST_SHARE_OF_LIMIT * context.limit, context.backend.profile.worth_splitting)
