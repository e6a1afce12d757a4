"""Steers graphs clear of the faults of Grappler, which optimises whatever the executor runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter, replace_where
from tf_xopt.graph.types import BOOL, known_dims
from tf_xopt.rules import Kind, kind_of, traits

_SCALINGS = ("Mul", "RealDiv", "Div")


def with_guarded_extrema(graph: Graph) -> Graph:
    """Grappler turns `max(exp(x))` into `exp(max(x))`, which is 0 and not -inf if x is empty.

    A tile puts the two side by side where a selection stood between them.
    """
    return _guarded(graph, lambda node: [0] if _may_be_extremum_of_nothing(node) else [])


def with_guarded_brackets(graph: Graph) -> Graph:
    """Grappler turns `(a - b) + c` into `a + (c - b)` if c is a constant, and sorts a nested sum's terms.

    It does so in more places once our passes have shown it shapes and constants. A small term is then lost
    among large ones that would have cancelled, or a product leaves the type's range.
    """

    def regrouped(node: Node) -> list[int]:
        ops = [traits.behind_aliases(x).op for x in node.inputs]
        is_scaling = node.op in _SCALINGS and "Const" in ops
        family = traits.ADDS if node.op in traits.ADDS else _SCALINGS if is_scaling else ()
        return [i for i, op in enumerate(ops) if op in family and node.output.dtype.is_inexact]

    return _guarded(graph, regrouped)


def _guarded(graph: Graph, positions: Callable[[Node], Sequence[int]]) -> Graph:
    """Puts an op before these operands that copies nothing, and that Grappler does not see through."""

    def guarded(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Replacement:
        for i in positions(node):
            x = inputs[i]
            inputs[i] = rewriter.add("EnsureShape", [x], [x.type], shape=ShapeAttr.of(x.type.shape)).output
        return rewriter.copy(node, inputs)

    return replace_where(graph, lambda node: bool(positions(node)), guarded)


def _may_be_extremum_of_nothing(node: Node) -> bool:
    if node.op not in ("Max", "Min"):
        return False
    may_be_empty = not all(known_dims(node.inputs[0].type.shape) or ())
    return may_be_empty and kind_of(traits.behind_aliases(node.inputs[0]).node) is Kind.ELEMENTWISE


def without_empty_products(graph: Graph) -> Graph:
    """Grappler takes an empty constant for ones, turns a product with it into a Tile, and divides by zero.

    A difference is just as empty.
    """

    def is_empty_product(node: Node) -> bool:
        return node.op == "Mul" and 0 in (known_dims(node.output.type.shape) or ())

    return replace_where(
        graph,
        is_empty_product,
        lambda rewriter, node, inputs: rewriter.add("Sub", inputs, [node.output.type]),
    )


def with_guarded_predicate(condition: Graph) -> Graph:
    """Grappler looks up the operands of a comparison in a loop's predicate.

    It crashes on one that is not its op's first result, as the result of a loop over tiles never is. It
    strips the identities and calls in between, but leaves `p and p`.
    """
    predicate = condition.outputs[0]
    read = (x for graph in condition.walk() for node in graph.nodes for x in node.inputs)
    if predicate.dtype != BOOL or not any(x.index for x in read):
        return condition
    rewriter = Rewriter(condition)
    rewriter.run(lambda node, inputs: None)
    copy = rewriter.values[predicate]
    rewriter.values[predicate] = rewriter.add("LogicalAnd", [copy, copy], [copy.type]).output
    return rewriter.result()
