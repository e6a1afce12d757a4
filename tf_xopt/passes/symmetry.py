"""Computes the upper blocks of a symmetric or Hermitian product, such as AᵀDA, and mirrors them.

It comes after the products are in their final order, since blocks would hide them from the reorderer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tf_xopt.graph.extents import number
from tf_xopt.graph.ir import Graph, Node
from tf_xopt.passes.algebra import boxes
from tf_xopt.passes.algebra.known import Known
from tf_xopt.passes.algebra.parts import Parts
from tf_xopt.passes.algebra.search import Move, builder_at, improved, is_movable, is_worth_a_move
from tf_xopt.passes.context import Context, everywhere
from tf_xopt.passes.masks import layout
from tf_xopt.passes.reorder.network import Factor, is_network_op, read_network
from tf_xopt.rules import Kind, kind_of

_MOST_FACTORS = 10
_COUNTS = (2, 4, 8)  # of bands
_MOST_SHARE_OF_LIMIT = 1 / 6  # no loop can tile a product that is mirrored, so it must be stored


def run(graph: Graph, context: Context) -> Graph:
    if context.is_probe:  # it saves time, and never memory
        return graph
    return everywhere(
        graph, context, lambda graph, context: improved(graph, context, [_mirrored], most_rounds=1)
    )


def _mirrored(graph: Graph, context: Context) -> Iterator[Iterator[Move]]:
    for node in graph.nodes:
        if kind_of(node) is not Kind.CONTRACTION or not is_movable(graph, node):
            continue
        shape = node.output.shape
        for axes in itertools.combinations(range(len(shape)), 2):
            length = shape[axes[0]]
            if not isinstance(length, int) or length != shape[axes[1]] or length < 2 * layout.LEAST_BAND:
                continue
            if node.output.nbytes > _MOST_SHARE_OF_LIMIT * context.limit or not is_worth_a_move(
                [node], context.backend
            ):
                continue
            for is_hermitian in (False, True)[: 1 + node.output.dtype.is_complex]:
                if _is_symmetric(graph, node, axes, is_hermitian):
                    counts = (count for count in _COUNTS if length >= count * layout.LEAST_BAND)
                    yield (_move(graph, context, node, axes, count, is_hermitian) for count in counts)


def _is_symmetric(graph: Graph, node: Node, axes: tuple[int, int], is_hermitian: bool) -> bool:
    """Whether swapping two of the result's indices only renames the network's summed ones."""
    if not is_network_op(node):
        return False
    network = read_network(node, lambda n: is_movable(graph, n) and is_network_op(n), _MOST_FACTORS)
    names = {index: index for index in network.output if index is not None}
    a, b = (network.output[axis] for axis in axes)
    if a is None or b is None or a == b:
        return False
    images = [
        x._replace(is_conjugated=x.is_conjugated != (is_hermitian and x.value.dtype.is_complex))
        for x in network.factors
    ]
    return _matches(network.factors, images, {**names, a: b, b: a})


def _matches(factors: Sequence[Factor], images: list[Factor], names: dict[int, int]) -> bool:
    """Whether `names` can be extended, one to one, so that it turns the factors into the images."""
    if not factors:
        return True
    for position, image in enumerate(images):
        if image._replace(indices=()) != factors[0]._replace(indices=()):
            continue
        more = dict(names)
        pairs = [(i, j) for i, j in zip(factors[0].indices, image.indices) if i is not None and j is not None]
        is_consistent = all(more.setdefault(i, j) == j for i, j in pairs) and len({*more.values()}) == len(
            more
        )
        if is_consistent and _matches(factors[1:], images[:position] + images[position + 1 :], more):
            return True
    return False


def _move(
    graph: Graph, context: Context, node: Node, axes: tuple[int, int], count: int, is_hermitian: bool
) -> Move:
    result, builder = node.output, builder_at(node, context)
    rows, columns = axes
    length = number(result.shape[rows])
    parts = Parts(builder, Known.of(graph), lambda value: value is result)
    strips = []
    for start, stop in itertools.pairwise(layout.even_cuts(length, count)):
        box = boxes.with_axes(result, {rows: range(start, stop), columns: range(start, length)})
        margins = [(start * (axis == columns), 0) for axis in range(result.rank)]
        strips.append(builder.pad(parts.in_full(result, box), margins))
    upper = builder.concat(strips, rows)
    lower = builder.transpose(upper, [{rows: columns, columns: rows}.get(a, a) for a in range(result.rank)])
    is_upper = builder.map("LessEqual", *(builder.along(builder.iota(length), a, result.rank) for a in axes))
    whole = builder.select(is_upper, upper, builder.map("Conj", lower) if is_hermitian else lower)
    return Move([node], {result: whole}, f"computed one triangle of the symmetric {result.describe()}")
