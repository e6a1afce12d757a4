"""Finding where a tensor meets a reduction of itself, as in x - max(x) or x == min(x)."""

from __future__ import annotations

from collections.abc import Collection

from tf_xopt.graph.ir import Node, Value, post_order
from tf_xopt.rules import Kind, rule_for, traits

_LONGEST_PATH = 16


def keeps_values(node: Node) -> bool:
    """Whether the result holds elements of the first operand, unchanged but for their sign."""
    return node.op in traits.KEEPS_MAGNITUDES and bool(rule_for(node))


def core(value: Value) -> Value:
    while keeps_values(value.node) and value.node.inputs[0].size == value.size:
        value = value.node.inputs[0]
    return value


def path_from_reduction(x: Value, other: Value, reductions: Collection[str]) -> list[Node]:
    """The nodes by which `other` comes from one of these reductions of `x`, starting with that; or none."""
    subject, budget = core(x), _LONGEST_PATH

    def is_source(node: Node) -> bool:
        return node.op in reductions and bool(rule_for(node)) and core(node.inputs[0]) is subject

    def earlier(node: Node) -> list[Node]:
        nonlocal budget
        budget -= 1
        rule = rule_for(node)
        if budget < 0 or not rule or is_source(node) or node.output is subject:
            return []
        if rule.kind is Kind.ELEMENTWISE or keeps_values(node) or node.op in reductions:
            return [value.node for value in node.inputs if value.contents is None]
        return []

    path: list[Node] = []
    for node in post_order([other.node], earlier):
        if (
            is_source(node)
            if not path
            else rule_for(node) and any(value.node in path for value in node.inputs)
        ):
            path.append(node)
    return path if path and path[-1] is other.node else []
