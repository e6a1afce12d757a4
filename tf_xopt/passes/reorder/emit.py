"""A network in a chosen order, as stock ops."""

from __future__ import annotations

from tf_xopt.graph.ir import Value
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.passes.reorder.evaluation import Evaluation
from tf_xopt.passes.reorder.network import Network
from tf_xopt.passes.reorder.scaling import Scaled, near_one, product_exponent, unscaled
from tf_xopt.passes.reorder.tensors import Tensor, aligned, contract, operand, summed


def emit(rewriter: Rewriter, network: Network, evaluation: Evaluation) -> Value:
    result, order, divisors = network.root.output, evaluation.written, network.divisors
    wanted = [index for index in network.output if index is not None]
    leaves = [operand(rewriter, factor, rewriter.values[factor.value]) for factor in network.factors]
    leaves += [Tensor(rewriter.constant(c.number, result.dtype.accumulator), []) for c in network.constants]
    tensors = [summed(rewriter, leaf, kept) for leaf, kept in zip(leaves, order.terms)]
    for a, b in order.pairs:
        op = "RealDiv" if b in divisors else "Mul"
        tensors.append(
            contract(
                rewriter,
                op,
                tensors[a],
                tensors[b],
                order.terms[len(tensors)],
                wanted,
                evaluation.avoids_tf32,
            )
        )
    operands = [(tensors[number], number in divisors) for number in evaluation.operands]
    product = _reassociated(rewriter, operands, evaluation, wanted)
    value = rewriter.cast(aligned(rewriter, product, network.output), result.dtype)
    return rewriter.broadcast(value, result.shape)


def _reassociated(
    rewriter: Rewriter, operands: list[tuple[Tensor, bool]], evaluation: Evaluation, wanted: list[int]
) -> Tensor:
    """Multiplies tensors, or divides by those marked, in the order that the search found."""
    order = evaluation.searched
    tensors: list[Tensor] = []
    exponents: list[Value | None] = []

    def in_range(number: int, x: Scaled) -> Scaled:
        return near_one(rewriter, x) if number in evaluation.scaled else Scaled(unscaled(rewriter, x))

    def keep(tensor: Tensor, exponent: Value | None) -> None:
        value, exponent = in_range(len(tensors), Scaled(tensor.value, exponent))
        tensors.append(tensor._replace(value=value))
        exponents.append(exponent)

    for number, (tensor, is_divisor) in enumerate(operands):
        x = Scaled(rewriter.cast(tensor.value, evaluation.dtype))
        if is_divisor:
            value, exponent = in_range(number, x)
            x = Scaled(rewriter.map("Reciprocal", value), exponent and rewriter.map("Neg", exponent))
        if number in evaluation.scaled_before_sum:
            x = near_one(rewriter, x)
        keep(summed(rewriter, tensor._replace(value=x.value), order.terms[number]), x.exponent)
    for a, b in order.pairs:
        product = contract(
            rewriter, "Mul", tensors[a], tensors[b], order.terms[len(tensors)], wanted, evaluation.avoids_tf32
        )
        keep(product, product_exponent(rewriter, exponents[a], exponents[b]))
    return tensors[-1]
