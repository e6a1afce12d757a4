"""Multiplies sums out: (A − HᵀH)x = Ax − Hᵀ(Hx), once the products are reordered.

The terms may cancel, and then the error grows with the terms and no longer with their sum. That changes
nothing if all terms but one are products, since their rounding errors were as large already. So only
products are taken out, and the other terms stay one sum: (X − mean)v is left as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tf_xopt.graph.extents import has_extents, planned
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import Shape
from tf_xopt.passes.algebra.boxes import everything, with_axes
from tf_xopt.passes.algebra.known import Known
from tf_xopt.passes.algebra.search import Move, builder_at, is_movable, is_worth_a_move
from tf_xopt.passes.algebra.sums import Sum, Term, has_one_reader, sums_in
from tf_xopt.passes.context import Context
from tf_xopt.passes.reorder.network import is_network_op, is_view, read_network, term_of
from tf_xopt.passes.reorder.scaling import Scaled, near_one, unscaled
from tf_xopt.rules import Kind, kind_of, traits
from tf_xopt.rules.linear_algebra import DIAGONAL_MATRICES, DIAGONAL_PARTS

_MOST_NODES = 64  # that are copied for each term
_MOST_TERMS = 6
_MOST_FACTORS = 24
_MOST_CANCELLATION = 4
_THIN = 4  # an operand is scaled if the sum is so many times as large


def multiplied_out(graph: Graph, context: Context) -> Iterator[list[Move]]:
    is_private = has_one_reader(graph)
    for total in sums_in(graph):
        # A term's own product could overflow float16 where the sum's does not.
        if total.result.dtype == "float16" or not is_worth_a_move(total.nodes, context.backend):
            continue
        if not (readers := _linear_readers(graph, total.result, is_private)):
            continue
        taken = _separable(graph, total, context.options.fast_math or total.result.dtype.is_integer)
        if 0 < len(taken) <= _MOST_TERMS:
            yield [_move(graph, context, total, taken, readers)]


def _linear_readers(graph: Graph, source: Value, is_private: Callable[[Value], bool]) -> list[Node]:
    """The networks that read a value, in order. None unless each sums over it, and nothing else reads it."""
    reached, found, summed = [source], {}, set()
    for value in reached:
        if value is not source and not is_view(value.node) and not is_private(value):
            continue
        for node in graph.consumers[value]:
            is_linear = node.inputs.count(value) == 1 and (node.op != "RealDiv" or node.inputs[0] is value)
            if is_linear and is_movable(graph, node) and is_network_op(node) and node not in found:
                found[node] = value
                reached.append(node.output)
                if value in summed or _sums(node):
                    summed.add(node.output)
    # A node that two of these ways reach is a square, and ends both.
    nodes: dict[Node, None] = {}
    for node in sorted(found, key=graph.positions.__getitem__):
        if [x for x in node.inputs if x is source or x.node in nodes] == [found[node]]:
            nodes[node] = None
    for node in reversed(list(nodes)):  # what follows the last summation is done once, on the total
        if (
            node.output in summed
            and not _sums(node)
            and nodes.keys().isdisjoint(graph.consumers[node.output])
        ):
            del nodes[node]
    ends = [value for value in (source, *(node.output for node in nodes)) if _is_end(graph, value, nodes)]
    return list(nodes) if summed.issuperset(ends) and len(nodes) <= _MOST_NODES else []


def _sums(node: Node) -> bool:
    return kind_of(node) in (Kind.CONTRACTION, Kind.REDUCTION) or node.op in DIAGONAL_PARTS


def _is_end(graph: Graph, value: Value, nodes: dict[Node, None]) -> bool:
    return value in graph.outputs or any(reader not in nodes for reader in graph.consumers[value])


def _separable(graph: Graph, total: Sum, may_cancel: bool) -> list[Term]:
    """The terms to multiply on their own."""
    products = [
        term for term in total.terms if _is_product(graph, term.value, total.result.shape, may_cancel)
    ]
    rest = [term for term in total.terms if term not in products]
    if len(rest) > 1 and _cannot_cancel(Known.of(graph), total.result, rest):
        return total.terms
    return products


def _is_product(graph: Graph, value: Value, shape: Shape, may_be_exact: bool) -> bool:
    """Whether it is made of smaller tensors or by a contraction, and is rounded on the way."""

    def may_absorb(node: Node) -> bool:
        return is_movable(graph, node) and is_network_op(node)

    if not may_absorb(value.node):
        return False
    network = read_network(value.node, may_absorb, _MOST_FACTORS)
    tensors = [factor for factor in network.factors if factor.value.size != 1]
    is_thin = not any(term_of(factor.indices) >= term_of(network.output) for factor in tensors)
    if may_be_exact:
        return is_thin
    # A product that is broadcast over the matrix is a row or a column, such as a weighted mean.
    matrix = zip(network.output[::-1], shape[:-3:-1])
    is_spread = value.rank >= min(2, len(shape)) and all(
        length == 1 or (index is not None and any(index in factor.indices for factor in tensors))
        for index, length in matrix
    )
    rounding = [factor for factor in tensors if not _only_picks(graph, factor.value)]
    return is_thin and is_spread and len(rounding) > 1


def _only_picks(graph: Graph, value: Value) -> bool:
    """Whether it may be ones and zeros, with which a product is exact."""
    sources = post_order([value], lambda x: x.node.inputs[:1] if x.op in (*traits.ALIAS, "Cast") else ())
    return sources[0].op == "OneHot" or not sources[0].dtype.is_inexact or value in Known.of(graph).masks


def _cannot_cancel(known: Known, result: Value, terms: list[Term]) -> bool:
    """Whether the terms are constants on the diagonal and off it, as in I − 1/n, with sums as large."""
    if result.rank < 2 or has_extents(result.shape) or min(result.shape[-2:]) < 2:
        return False
    for column in range(2):
        numbers = []
        for term in terms:
            x = term.value
            corner = {x.rank - 2: range(1), x.rank - 1: range(column, column + 1)}
            is_plain = known.constant(x, everything(x)) is not None or _is_scaled_identity(known, x)
            box = with_axes(
                x, {axis: run for axis, run in corner.items() if axis >= 0 and x.shape[axis] != 1}
            )
            if not is_plain or (number := known.constant(x, box)) is None:
                return False
            numbers.append(-number if term.is_negated else number)
        if sum(map(abs, numbers)) > _MOST_CANCELLATION * abs(sum(numbers)):
            return False
    return True


def _is_scaled_identity(known: Known, x: Value) -> bool:
    while x.op in ("Mul", "Neg") and len(tensors := [y for y in x.node.inputs if y.size != 1]) == 1:
        [x] = tensors
    return (
        x.op in DIAGONAL_MATRICES and known.constant(ones := x.node.inputs[0], everything(ones)) is not None
    )


def _move(graph: Graph, context: Context, total: Sum, taken: list[Term], readers: list[Node]) -> Move:
    source, builder = total.result, builder_at(total.nodes[0], context)
    rest = total.rebuilt(builder, dict.fromkeys(term.slot for term in taken))
    terms = [(builder.broadcast(term.value, source.shape), term.is_negated) for term in taken]
    inside = dict.fromkeys(readers)
    ends = [node.output for node in readers if _is_end(graph, node.output, inside)]
    scaled = {} if context.options.fast_math else _scaled_operands(graph, builder, source, inside)
    results: dict[Value, Value] = {}
    for term, is_negated in [(rest, False), *terms] if rest else terms:
        copies = {source: term}
        for node in readers:
            inputs = [copies.get(x) or (scaled[node].value if node in scaled else x) for x in node.inputs]
            copies[node.output] = builder.copy(node, inputs).output
            copies[node.output].node.name = ""
        for end in ends:
            if end in results:
                results[end] = builder.map("Sub" if is_negated else "AddV2", results[end], copies[end])
            else:
                results[end] = builder.map("Neg", copies[end]) if is_negated else copies[end]
    for node, (_, exponent) in scaled.items():
        wide = builder.cast(results[node.output], source.dtype.accumulator)
        results[node.output] = builder.cast(unscaled(builder, Scaled(wide, exponent)), source.dtype)
    return Move([*total.nodes, *readers], results, f"multiplied out the sum {source.describe()}")


def _scaled_operands(
    graph: Graph, builder: Builder, source: Value, readers: dict[Node, None]
) -> dict[Node, Scaled]:
    """The thin operand of each last product, near 1 until the terms have cancelled.

    Scaling an earlier one could make a later product underflow.
    """
    scaled = {}
    for node in readers if source.dtype.is_inexact else ():
        others = [x for x in node.inputs if x is not source and x.node not in readers]
        is_last = readers.keys().isdisjoint(graph.consumers[node.output])
        if not (is_last and kind_of(node) is Kind.CONTRACTION and len(others) == 1):
            continue
        if _THIN * planned(others[0].size) <= planned(source.size):
            value, exponent = near_one(builder, Scaled(builder.cast(others[0], source.dtype.accumulator)))
            scaled[node] = Scaled(builder.cast(value, source.dtype), exponent)
    return scaled
