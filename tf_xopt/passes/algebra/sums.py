"""Sums of tensors, as they were written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.passes.algebra.search import is_movable
from tf_xopt.passes.reorder.network import Network, is_network_op, is_view, read_network
from tf_xopt.rules import Kind, kind_of, traits

_MOST_FACTORS = 24

Slot = tuple[Node, int]  # an addition, and the position of one of its operands


class Term(NamedTuple):
    slot: Slot
    is_negated: bool

    @property
    def value(self) -> Value:
        return self.slot[0].inputs[self.slot[1]]


@dataclass
class Sum:
    """A tree of additions and subtractions."""

    nodes: list[Node]  # the root first, and each before its operands
    terms: list[Term]

    @property
    def result(self) -> Value:
        return self.nodes[0].output

    def rebuilt(self, builder: Builder, changed: Mapping[Slot, Value | None]) -> Value | None:
        """With other terms in some slots, or none. The rest are added up in their written order."""
        made: dict[Value, Value | None] = {}
        for node in reversed(self.nodes):
            total = None
            for position, x in enumerate(node.inputs):
                if (term := changed.get((node, position), made.get(x, x))) is None:
                    continue
                if _subtracts((node, position)):
                    total = builder.map("Sub", total, term) if total else builder.map("Neg", term)
                else:
                    total = builder.map("AddV2", total, term) if total else term
            made[node.output] = total
        return (total := made[self.result]) and builder.broadcast(total, self.result.shape)


def sums_in(graph: Graph) -> Iterator[Sum]:
    """The largest ones whose partial sums nothing else reads."""
    is_private, seen = has_one_reader(graph), set()

    def adds(node: Node) -> bool:
        return node.op in traits.ADDS and is_movable(graph, node)

    for root in reversed(graph.nodes):
        if root in seen or not adds(root):
            continue
        found, signs = Sum([root], []), {root: False}
        for node in found.nodes:
            for position, x in enumerate(node.inputs):
                is_negated = signs[node] != _subtracts((node, position))
                if adds(x.node) and is_private(x) and x.shape == root.output.shape:
                    found.nodes.append(x.node)
                    signs[x.node] = is_negated
                else:
                    found.terms.append(Term((node, position), is_negated))
        seen.update(found.nodes)
        yield found


def _subtracts(slot: Slot) -> bool:
    return slot[0].op == "Sub" and slot[1] == 1


def has_one_reader(graph: Graph) -> Callable[[Value], bool]:
    """The readers of a view count as those of what it views."""
    returned = set(graph.outputs)

    def is_private(value: Value) -> bool:
        while len(readers := graph.consumers[value]) + (value in returned) == 1:
            if not readers or not is_view(readers[0]):
                return True
            value = readers[0].output
        return False

    return is_private


def is_product_op(graph: Graph, node: Node) -> bool:
    """A contraction, or what only relabels or scales one. Any other factor stays where it was written."""
    if not (is_movable(graph, node) and is_network_op(node)):
        return False
    if node.op in ("Mul", "RealDiv"):
        return any(x.size == 1 for x in node.inputs[node.op == "RealDiv" :])
    return node.op == "Neg" or is_view(node) or kind_of(node) is Kind.CONTRACTION


def read_product(graph: Graph, root: Node, is_private: Callable[[Value], bool]) -> Network | None:
    """The contractions that only this node's result is made of, if there are any."""
    if not is_product_op(graph, root):
        return None
    network = read_network(
        root, lambda n: is_product_op(graph, n) and (is_view(n) or is_private(n.output)), _MOST_FACTORS
    )
    return network if any(kind_of(node) is Kind.CONTRACTION for node in network.absorbed) else None
