"""Products and sums that the program never forms, with their magnitudes kept apart as powers of two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tf_xopt.graph.ir import Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import DType
from tf_xopt.passes.context import Context
from tf_xopt.passes.reorder import tensors
from tf_xopt.passes.reorder.evaluation import avoids_tf32, terms_to_scale
from tf_xopt.passes.reorder.network import Factor, Indices, Network, term_of
from tf_xopt.passes.reorder.scaling import Scaled, exponent_type, near_one, product_exponent, unscaled
from tf_xopt.passes.reorder.search import Term, best_order
from tf_xopt.passes.reorder.tensors import Tensor


class Operand(NamedTuple):
    """tensor · 2^exponent, or its negative."""

    tensor: Tensor
    exponent: Value | None = None
    is_negated: bool = False


class Products:
    """For the networks of one move. Their indices must have one numbering, with these sizes."""

    def __init__(
        self, builder: Builder, context: Context, networks: Sequence[Network], sizes: Sequence[int]
    ) -> None:
        self._builder, self._context, self._sizes = builder, context, tuple(sizes)
        self._dtype: DType = networks[0].root.output.dtype
        self._avoids_tf32 = any(avoids_tf32(network, context) for network in networks)
        self._keeps_range = self._dtype.is_inexact and not context.options.fast_math

    def operand(self, factor: Factor) -> Operand:
        tensor = tensors.operand(self._builder, factor, factor.value)
        if not factor.is_divisor:
            return Operand(tensor)
        value, exponent = self._near_one(Scaled(tensor.value))
        inverse = tensor._replace(value=self._builder.map("Reciprocal", value))
        return Operand(inverse, exponent and self._builder.map("Neg", exponent))

    def constants(self, network: Network) -> list[Operand]:
        """One operand for all of them, if there are any."""
        number = 1
        for constant in network.constants:
            assert not constant.is_divisor
            number *= constant.number
        tensor = Tensor(self._builder.constant(abs(number), self._dtype.accumulator), [])
        return [Operand(tensor, is_negated=number < 0)] if number != 1 else []

    def product(
        self, operands: Sequence[Operand], kept: Term, wanted: Indices = (), is_last: bool = False
    ) -> Operand:
        """Summed over all but the `kept` indices. The `last` product is one that the program forms."""
        builder, is_negated = self._builder, sum(operand.is_negated for operand in operands) % 2 == 1
        operands = [x for x in operands if x.exponent or x.tensor.indices or x.tensor.value.contents != 1]
        if not operands:
            return Operand(Tensor(builder.constant(1, self._dtype.accumulator), []), None, is_negated)
        given = tuple(frozenset(operand.tensor.indices) for operand in operands)
        most_bytes = self._context.limit
        order = best_order(given, kept & Term().union(*given), self._sizes, most_bytes / self._dtype.size)
        is_safe = not self._keeps_range or (is_last and len(operands) <= 2)
        scaled = () if is_safe else terms_to_scale(order, self._sizes, self._dtype, self._context)
        made = [self._summed(x, term) for x, term in zip(operands, order.terms)]

        def in_range(number: int) -> Operand:
            tensor, exponent, _ = made[number]
            if number in scaled:
                value, exponent = self._near_one(Scaled(tensor.value, exponent))
                tensor = tensor._replace(value=value)
            return Operand(tensor, exponent)

        indices = [index for index in wanted if index is not None]
        for pair in order.pairs:
            a, b = map(in_range, pair)
            term = order.terms[len(made)]
            tensor = tensors.contract(builder, "Mul", a.tensor, b.tensor, term, indices, self._avoids_tf32)
            made.append(Operand(tensor, product_exponent(builder, a.exponent, b.exponent)))
        return made[-1]._replace(is_negated=is_negated)

    def sum(self, terms: Sequence[Operand]) -> Operand:
        """Each term is first halved, as often as it takes for the sum not to overflow."""
        builder = self._builder
        largest = max((term.tensor for term in terms), key=lambda tensor: tensor.value.size)
        indices = list(dict.fromkeys(i for x in (largest, *(t.tensor for t in terms)) for i in x.indices))
        values = [tensors.aligned(builder, term.tensor, indices) for term in terms]
        exponent = None
        if self._keeps_range:
            zero = builder.constant(0, exponent_type(self._dtype.accumulator))
            exponents = [term.exponent or zero for term in terms]
            exponent = builder.plus(builder.fold("Maximum", exponents), (len(terms) - 1).bit_length())
            values = [
                unscaled(builder, Scaled(x, builder.map("Sub", own, exponent)))
                for x, own in zip(values, exponents)
            ]
        total = values[0]
        for value, term in zip(values[1:], terms[1:]):
            total = builder.map("AddV2" if term.is_negated == terms[0].is_negated else "Sub", total, value)
        return Operand(Tensor(total, indices), exponent, terms[0].is_negated)

    def result(self, operands: Sequence[Operand], output: Indices, like: Value) -> Value:
        """The product in the form of a value of the program."""
        builder = self._builder
        tensor, exponent, is_negated = self.product(operands, term_of(output), output, is_last=True)
        value = unscaled(builder, Scaled(tensors.aligned(builder, tensor, output), exponent))
        value = builder.map("Neg", value) if is_negated else value
        return builder.broadcast(builder.cast(value, like.dtype), like.shape)

    def _summed(self, operand: Operand, kept: Term) -> Operand:
        """Over the indices that no other operand has."""
        tensor, exponent, is_negated = operand
        if kept.issuperset(tensor.indices):
            return operand
        value, exponent = self._near_one(Scaled(tensor.value, exponent))
        return Operand(
            tensors.summed(self._builder, tensor._replace(value=value), kept), exponent, is_negated
        )

    def _near_one(self, x: Scaled) -> Scaled:
        return near_one(self._builder, x) if self._keeps_range else x
