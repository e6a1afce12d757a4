"""Turns a tall, narrow tile on its side: f(x) = f(xᵀ)ᵀ for elementwise f.

Vector instructions run along the last axis, so a tile that was cut there is slow to compute and to
reduce. The transposes end up on the vectors that the tile is made from, where they cost nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from tf_xopt.backends.backend import Lowering, Place
from tf_xopt.backends.profiles import Profile
from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import TensorType
from tf_xopt.rules import Kind, rule_for
from tf_xopt.rules.combiners import reduced_axes

Item = TypeVar("Item")
_LEAST_ASPECT = 8
_POINTWISE = (Kind.ELEMENTWISE, Kind.BROADCAST)


def long_rows(profile: Profile) -> Lowering:
    return Lowering(
        lambda trip, site: with_long_rows(trip, profile.shortest_row * site.is_turned), Place.TRIP
    )


def with_long_rows(graph: Graph, shortest_row: int) -> Graph:
    turned = _values_to_turn(graph, shortest_row)
    if not turned:
        return graph
    rewriter = Rewriter(graph)
    sideways: dict[Value, Value] = {}

    def on_its_side(value: Value, rank: int) -> Value:
        x = rewriter.values[value]
        if value in sideways or not x.rank:
            return sideways.get(value, x)
        return _flip(rewriter, rewriter.reshape(x, (1,) * (rank - x.rank) + x.shape))

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        rule = rule_for(node)
        if rule is None or turned.isdisjoint((*node.inputs, *node.outputs)):
            return None
        result = node.output
        if rule.kind is Kind.REDUCTION:
            x = sideways[node.inputs[0]]
            axes = [_swapped(range(x.rank))[axis] for axis in reduced_axes(node)]
            return rewriter.reshape(_flip(rewriter, rewriter.reduce(node.op, x, axes, True)), result.shape)
        if rule.kind is Kind.CONTRACTION:
            values = (*node.inputs, result)
            *terms, wanted = (
                _swapped(labels) if value in turned else labels
                for value, labels in zip(values, (*rule.operands, rule.results[0]))
            )
            made = rewriter.einsum(
                [sideways.get(x, new) for x, new in zip(node.inputs, inputs)], terms, wanted
            )
        elif rule.kind is Kind.BROADCAST:
            made = rewriter.broadcast(on_its_side(node.inputs[0], result.rank), _swapped(result.shape))
        else:
            operands = [on_its_side(value, result.rank) for value in node.inputs]
            type = TensorType(result.dtype, _swapped(result.shape))
            made = rewriter.add(node.op, operands, [type], **node.attrs).output
        if result not in turned:
            return made
        sideways[result] = made
        return None

    return rewriter.run(visit)


def _swapped(items: Sequence[Item]) -> tuple[Item, ...]:
    return (*items[:-2], items[-1], items[-2])


def _flip(rewriter: Rewriter, x: Value) -> Value:
    return rewriter.transpose(x, _swapped(range(x.rank)))


def _values_to_turn(graph: Graph, shortest_row: int) -> set[Value]:
    """Groups of narrow values that are made and read only by ops which work either way round."""
    narrow = [
        value
        for node in graph.nodes
        for value in node.outputs
        if value.is_static and value.rank > 1 and 1 < value.shape[-1] < shortest_row
        if value.shape[-2] >= max(shortest_row, _LEAST_ASPECT * value.shape[-1])
    ]
    same: DisjointSets[Value] = DisjointSets()
    for value in narrow:
        if _kind(value.node) in _POINTWISE:
            for operand in value.node.inputs:
                if operand.shape[-2:] == value.shape[-2:]:
                    same.join(value, operand)
    groups = defaultdict(list)
    for value in narrow:
        groups[same.find(value)].append(value)

    def can_turn(value: Value) -> bool:
        return value not in graph.outputs and all(
            _kind(node) in (*_POINTWISE, Kind.REDUCTION, Kind.CONTRACTION) and node.op != "Fill"
            for node in (value.node, *graph.consumers[value])
        )

    def gains(group: list[Value]) -> bool:
        """The layout of a matrix product's operand is the library's business."""
        nodes = [node for value in group for node in (value.node, *graph.consumers[value])]
        is_made_here = all(_kind(value.node) is not Kind.REDUCTION for value in group)
        return is_made_here and any(_kind(node) is Kind.REDUCTION for node in nodes)

    return {
        value for group in groups.values() if all(map(can_turn, group)) and gains(group) for value in group
    }


def _kind(node: Node) -> Kind | None:
    rule = rule_for(node)
    if rule is None or any(rule.conjugated):
        return None
    is_plain = rule.kind is not Kind.CONTRACTION or not any(None in labels for labels in rule.operands)
    return rule.kind if is_plain else None
