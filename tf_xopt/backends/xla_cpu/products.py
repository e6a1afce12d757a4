"""Gives a matrix product the layout that XLA's fast CPU kernel takes: aᵀ·b = (bᵀ·a)ᵀ.

That kernel needs the summed index last in the left operand. Any other product, as in most
gradients, runs at half the speed and copies its operands. So the smallest tensors are transposed
for real, behind a barrier which keeps XLA from folding the transposes back into the product.
"""

from __future__ import annotations

from tf_xopt.backends.backend import Site
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter, replace_where
from tf_xopt.rules import Kind, rule_for
from tf_xopt.rules.contractions import sums_along_rows
from tf_xopt.rules.rule import Label

_LEAST_FLOPS = 10**7
_LEAST_SIDE = 8


def with_fast_products(graph: Graph, site: Site) -> Graph:
    slow = {node for node in graph.nodes if _is_slow(node)}
    if not slow:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        return _turned(rewriter, node, inputs) if node in slow else None

    return rewriter.run(visit)


def with_plain_matrices(graph: Graph, site: Site) -> Graph:
    """XLA transposes an einsum's operand in a slow step of its own, where the kernel would for a MatMul."""

    def is_of_two_matrices(node: Node) -> bool:
        if node.op != "Einsum" or not _is_large(node) or max(x.rank for x in node.inputs) == 2:
            return False
        a, b, result = _terms(node)
        return len(a) == len(b) == len(result) == len({*a} ^ {*b}) == len({*result} & ({*a} ^ {*b})) == 2

    def multiplied(builder: Builder, node: Node, inputs: list[Value]) -> Value:
        *terms, (row, column) = _terms(node)
        matrices = [builder.reshape(x, [n for n in x.shape if n > 1]) for x in inputs]
        (a, left), (b, right) = sorted(zip(matrices, terms), key=lambda pair: row not in pair[1])
        product = builder.op("MatMul", a, b, transpose_a=left[0] != row, transpose_b=right[1] != column)
        return builder.reshape(product, node.output.shape)

    return replace_where(graph, is_of_two_matrices, multiplied)


def _is_large(node: Node) -> bool:
    rule = rule_for(node)
    is_product = rule and rule.kind is Kind.CONTRACTION and len(node.inputs) == 2
    return bool(rule and is_product and rule.flops >= _LEAST_FLOPS) and all(
        len(set(term)) == len(term) for term in _terms(node)
    )


def _terms(node: Node) -> list[list[Label]]:
    """The indices of both operands and of the result, less those of size 1."""
    rule = rule_for(node)
    assert rule is not None
    values, terms = (*node.inputs, node.output), (*rule.operands, rule.results[0])
    return [[i for i, n in zip(t, v.shape) if i is not None and n > 1] for t, v in zip(terms, values)]


def _is_slow(node: Node) -> bool:
    rule = rule_for(node)
    if not rule or not _is_large(node):
        return False
    a, b, result = _terms(node)
    is_plain = set(a) ^ set(b) <= set(result)
    depth = rule.flops // (2 * node.output.size)
    sides = [depth, *(rule.flops // (2 * x.size) for x in node.inputs)]
    is_real = node.output.dtype in ("float32", "float64")
    return is_real and is_plain and min(sides) >= _LEAST_SIDE and not sums_along_rows(node, 0)


def _turned(builder: Builder, node: Node, inputs: list[Value]) -> Value:
    *terms, wanted = _terms(node)
    a, b = (builder.reshape(x, [n for n in x.shape if n > 1]) for x in inputs)
    swaps = node.output.nbytes + b.nbytes * (not sums_along_rows(node, 1)) < a.nbytes
    (a, left), (b, right) = [(a, terms[0]), (b, terms[1])][:: -1 if swaps else 1]
    batch = [i for i in left if i in right and i in wanted]
    rows, columns = ([i for i in own if i not in other] for own, other in ((left, right), (right, left)))
    order = [*batch, *rows, *(i for i in right if i not in wanted)]
    if order != left:
        a = builder.fenced(builder.transpose(a, [left.index(i) for i in order]))
    made = [*batch, *rows, *columns]
    product = builder.einsum([a, b], [order, right], made)
    if made != wanted:
        product = builder.transpose(builder.fenced(product), [made.index(i) for i in wanted])
    return builder.reshape(product, node.output.shape)
