"""Folds a tile that is only multiplied by a vector: k·v = (k₁∘v₁ + k₂∘v₂ + ...)·1, for blocks of columns.

XLA's CPU compiler stores a product's operand. All the blocks are computed in one fused loop, so only
their sum is written and read again.
"""

from __future__ import annotations

from typing import NamedTuple

from tf_xopt.backends.backend import Site
from tf_xopt.graph.extents import has_extents, number
from tf_xopt.graph.ir import PARAMETER, Graph, Node, Value, post_order
from tf_xopt.graph.ops import with_dim
from tf_xopt.graph.rewriter import Rewriter, replace_where
from tf_xopt.graph.types import TensorType
from tf_xopt.rules import Kind, kind_of, rule_for
from tf_xopt.rules.rule import Label, Labels, aligned
from tf_xopt.rules.traits import behind_aliases

_LEAST_COLUMNS = 1024
_MOST_BLOCKS, _LEAST_BLOCKS = 8, 3
_MOST_OPS = 128  # to compile, over all blocks


class _Fold(NamedTuple):
    steps: list[Value]  # that make the matrix from smaller tensors, and serve nothing else
    position: int  # of the matrix, among the product's operands
    axis: int  # the summed one


def with_folded_products(tile: Graph, site: Site) -> Graph:
    folds = {node: fold for node in tile.nodes if (fold := _fold(tile, node))}
    return replace_where(
        tile, folds.__contains__, lambda rewriter, node, _: _folded(rewriter, node, folds[node])
    )


def _fold(tile: Graph, node: Node) -> _Fold | None:
    """For a matrix times a vector, on either side, or a batch of them."""
    rule = rule_for(node)
    if not rule or rule.kind is not Kind.CONTRACTION or len(node.inputs) != 2 or len(rule.reduced) != 1:
        return None
    position, [summed] = int(node.inputs[1].size > node.inputs[0].size), rule.reduced
    matrix = node.inputs[position]
    own, other = (_indices(node.inputs[i], rule.operands[i]) for i in (position, 1 - position))
    is_plain = len(set(own)) == len(own) and len(set(other)) == len(other) and summed in other
    if not (is_plain and set(other) < set(own) and matrix.dtype.is_float) or has_extents(matrix.shape):
        return None
    axis = rule.operands[position].index(summed)
    if matrix.shape[axis] < _LEAST_COLUMNS:
        return None

    def sources(value: Value) -> list[Value]:
        return [x for x in value.node.inputs if x.type.shape == matrix.shape]

    steps = post_order([matrix], sources)
    readers = {node, *(value.node for value in steps)}
    is_own = all(
        kind_of(value.node) is Kind.ELEMENTWISE
        and value not in tile.outputs
        and readers.issuperset(tile.consumers[value])
        for value in steps
    )
    return _Fold(steps, position, axis) if is_own and len(steps) * _LEAST_BLOCKS <= _MOST_OPS else None


def _indices(value: Value, labels: Labels) -> list[Label | None]:
    return [label for label, n in zip(labels, value.shape) if n != 1]


def _folded(rewriter: Rewriter, node: Node, fold: _Fold) -> Value:
    (steps, position, axis), product = fold, rule_for(node)
    assert product is not None
    shape, labels, dtype = steps[-1].shape, product.operands[position], node.output.dtype.accumulator
    vector = rewriter.values[node.inputs[1 - position]]
    weights = aligned(rewriter, vector, product.operands[1 - position], labels)

    def block(start: int, width: int) -> Value:
        def cut(x: Value, axes: Labels) -> Value:
            if axis not in axes:
                return x
            # A moving slice that is fused into the blocks keeps them from being vectorised.
            stored = x if behind_aliases(x).op == PARAMETER else rewriter.fenced(x)
            return rewriter.slice_axis(stored, axes.index(axis), start, width)

        made: dict[Value, Value] = {}
        for step in steps:
            rule = rule_for(step.node)
            assert rule is not None
            operands = [
                made[x] if x in made else cut(rewriter.values[x], axes)
                for x, axes in zip(step.node.inputs, rule.operands)
            ]
            type = TensorType(step.dtype, with_dim(shape, axis, width))
            made[step] = rewriter.add(step.op, operands, [type], **step.node.attrs).output
        factors = made[steps[-1]], cut(weights, tuple(range(len(shape))))
        return rewriter.map("Mul", *(rewriter.cast(x, dtype) for x in factors))

    blocks = min(_MOST_BLOCKS, _MOST_OPS // len(steps))
    width, left = divmod(number(shape[axis]), blocks)
    total = rewriter.fold("AddV2", [block(k * width, width) for k in range(blocks)])
    # A product, since a reduction would draw the blocks into a library call.
    ones = rewriter.fenced(rewriter.broadcast(rewriter.constant(1, dtype), (width, 1)))
    kept = [a for a in range(len(shape)) if a != axis]
    result = rewriter.einsum([total, ones], [range(len(shape)), [axis, "one"]], [*kept, "one"])
    result = rewriter.reshape(result, with_dim(shape, axis, 1))
    if left:
        result = rewriter.map(
            "AddV2", result, rewriter.reduce("Sum", block(blocks * width, left), [axis], True)
        )
    return rewriter.cast(aligned(rewriter, result, labels, product.results[0]), node.output.dtype)
