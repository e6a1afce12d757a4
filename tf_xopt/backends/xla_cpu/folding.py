"""Folds a tile that is only multiplied by a vector: k·v = (k₁∘v₁ + k₂∘v₂ + ...)·1, for blocks of columns.

XLA's CPU compiler stores a product's operand. All the blocks are computed in one fused loop, so only
their sum is written and read again.
"""

from __future__ import annotations

from tf_xopt.backends.backend import Site
from tf_xopt.graph.extents import has_extents, number
from tf_xopt.graph.ir import PARAMETER, Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import TensorType
from tf_xopt.rules import Kind, kind_of, rule_for
from tf_xopt.rules.rule import Label, Labels
from tf_xopt.rules.traits import behind_aliases

_LEAST_COLUMNS = 1024
_MOST_BLOCKS, _LEAST_BLOCKS = 8, 3
_MOST_OPS = 128  # to compile, over all blocks


def with_folded_products(tile: Graph, site: Site) -> Graph:
    recipes = {node: recipe for node in tile.nodes if (recipe := _recipe(tile, node))}
    if not recipes:
        return tile
    rewriter = Rewriter(tile)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in recipes:
            return None
        return rewriter.reshape(_folded(rewriter, recipes[node], inputs[1]), node.output.shape)

    return rewriter.run(visit)


def _recipe(tile: Graph, node: Node) -> list[Value]:
    """For a matrix times a vector, the steps that make the matrix from vectors and serve nothing else."""
    rule = rule_for(node)
    if not rule or rule.kind is not Kind.CONTRACTION or len(node.inputs) != 2:
        return []
    matrix, vector = node.inputs
    if matrix.rank != 2 or matrix.dtype not in ("float32", "float64") or has_extents(matrix.shape):
        return []
    columns = matrix.shape[1]
    row, column = rule.operands[0]
    is_plain = _indices(vector, rule.operands[1]) == [column] and _indices(node.output, rule.results[0]) == [
        row
    ]
    if not (is_plain and row != column and columns >= _LEAST_COLUMNS):
        return []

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
    return steps if is_own and len(steps) * _LEAST_BLOCKS <= _MOST_OPS else []


def _indices(value: Value, labels: Labels) -> list[Label | None]:
    return [label for label, n in zip(labels, value.shape) if n != 1]


def _folded(rewriter: Rewriter, steps: list[Value], vector: Value) -> Value:
    rows, columns = steps[-1].shape
    weights = rewriter.reshape(vector, (1, columns))

    def block(start: int, width: int) -> Value:
        def cut(x: Value, labels: Labels) -> Value:
            if 1 not in labels:
                return x
            # A moving slice that is fused into the blocks keeps them from being vectorised.
            stored = x if behind_aliases(x).op == PARAMETER else rewriter.fenced(x)
            return rewriter.slice_axis(stored, labels.index(1), start, width)

        made: dict[Value, Value] = {}
        for step in steps:
            rule = rule_for(step.node)
            assert rule is not None
            operands = [
                made[x] if x in made else cut(rewriter.values[x], labels)
                for x, labels in zip(step.node.inputs, rule.operands)
            ]
            type = TensorType(step.dtype, (rows, width))
            made[step] = rewriter.add(step.op, operands, [type], **step.node.attrs).output
        return rewriter.map("Mul", made[steps[-1]], cut(weights, (None, 1)))

    blocks = min(_MOST_BLOCKS, _MOST_OPS // len(steps))
    width, left = divmod(number(columns), blocks)
    total = rewriter.fold("AddV2", [block(k * width, width) for k in range(blocks)])
    # A product, since a reduction would draw the blocks into a library call.
    ones = rewriter.fenced(rewriter.broadcast(rewriter.constant(1, total.dtype), (width, 1)))
    result = rewriter.einsum([total, ones], ["ij", "jk"], "ik")
    if left:
        result = rewriter.map("AddV2", result, rewriter.reduce("Sum", block(blocks * width, left), [1], True))
    return result
