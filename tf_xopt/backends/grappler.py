"""Steers graphs clear of the faults of Grappler, which optimises whatever the executor runs."""

from __future__ import annotations

from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter, replace_where
from tf_xopt.graph.types import BOOL, known_dims
from tf_xopt.rules import Kind, kind_of, traits


def with_guarded_extrema(graph: Graph) -> Graph:
    """Grappler turns `max(exp(x))` into `exp(max(x))`, which is 0 and not -inf if x is empty.

    A tile puts the two side by side where a selection stood between them. The op that goes between them here
    copies nothing, and Grappler does not see through it.
    """

    def guarded(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Replacement:
        guard = rewriter.add("EnsureShape", inputs[:1], [inputs[0].type], shape=ShapeAttr.of(inputs[0].shape))
        return rewriter.copy(node, [guard.output, *inputs[1:]])

    return replace_where(graph, _may_be_extremum_of_nothing, guarded)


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
