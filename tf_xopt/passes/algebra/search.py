"""A greedy search over moves, each of which computes some of a graph's values another way.

A move is priced on the ops around it, with their products in the best order both before and after. It is
made only if it is clearly faster with an allocator that keeps its pages.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.cost.timing import fused_values, pooled, seconds_when_whole
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.passes.context import Context
from tf_xopt.passes.reorder import reordered
from tf_xopt.passes.reorder.network import is_network_op
from tf_xopt.rules import rule_for, traits

_MOST_ROUNDS = 8
_MOST_NEIGHBOURS = 128
_LEAST_SHARE = 0.1  # of the time of the ops that it replaces, a move must save this much
_CLEARLY = 0.04  # and this share of the time that a simpler alternative leaves
# It must also save so many launches, and some for each op that it adds, as those take time to compile.
LEAST_LAUNCHES, LAUNCHES_PER_OP = 25, 4


@dataclass
class Move:
    """New nodes that read values of the graph. Those must be among what the replaced value is made from."""

    scope: Collection[Node]  # what it replaces or looks through
    results: Mapping[Value, Value]  # from old to new
    description: str


# Finds the places where a kind of move applies. For each it gives the alternatives, the simplest first.
Finder = Callable[[Graph, Context], Iterable[Iterable[Move]]]


def improved(
    graph: Graph, context: Context, finders: Sequence[Finder], most_rounds: int = _MOST_ROUNDS
) -> Graph:
    """Takes the finders in turn, until none of them gains."""
    idle = 0
    for finder in [*finders] * most_rounds:
        moves = _chosen(graph, context, finder(graph, context))
        if moves:
            graph, idle = _applied(graph, moves), 0
        elif (idle := idle + 1) == len(finders):
            break
    return graph


def is_movable(graph: Graph, node: Node) -> bool:
    """Whether a move may replace the node, or look through it."""
    return is_replaceable(graph, node) and bool(rule_for(node))


def is_replaceable(graph: Graph, node: Node) -> bool:
    is_free = not node.controls and node not in graph.awaited and node.op not in traits.BARRIER
    return is_free and len(node.outputs) == 1 and not node.subgraphs


def is_worth_a_move(nodes: Iterable[Node], backend: Backend) -> bool:
    """Whether these ops take so long that a move could save enough."""
    return seconds_when_whole(nodes, (), pooled(backend)) > LEAST_LAUNCHES * backend.launch_seconds


def builder_at(node: Node, context: Context) -> Builder:
    builder = Builder(context.backend.is_compiled)
    builder.origin, builder.device = node.origin, node.device
    return builder


def seconds(graph: Graph, nodes: Iterable[Node], backend: Backend) -> float:
    """Of some of the graph's nodes."""
    return seconds_when_whole(nodes, fused_values(graph, backend), pooled(backend))


class _Price(NamedTuple):
    seconds: float
    ops: int


def _chosen(graph: Graph, context: Context, places: Iterable[Iterable[Move]]) -> list[Move]:
    """The best move at each place, if it gains and if its price does not depend on an earlier one."""
    chosen: list[Move] = []
    taken: set[Node] = set()
    for alternatives in places:
        move, share, to_beat = None, 0.0, 0.0
        for other in (each for each in alternatives if taken.isdisjoint(each.scope)):
            surplus, saved = _gain(graph, context, other)
            if surplus > to_beat:
                move, share, to_beat = other, saved, surplus + _CLEARLY * (1 - saved)
        if move:
            chosen.append(move)
            taken.update(move.scope)
            node = next(iter(move.results)).node
            context.rewrote(f"{move.description}: about {share:.0%} less time for those ops", node)
    return chosen


def _gain(graph: Graph, context: Context, move: Move) -> tuple[float, float]:
    """In shares of the time of the ops that it replaces: what it saves beyond what it must, and in all."""
    backend = context.backend
    nodes = _with_neighbours(graph, move.scope) if "reorder" in context.enabled else set(move.scope)
    returned = set(graph.outputs)
    outputs = [
        node.output
        for node in sorted(nodes, key=graph.positions.__getitem__)
        if node.output in returned or not nodes.issuperset(graph.consumers[node.output])
    ]
    before, after = (
        _price(_extracted(graph, nodes, outputs, results), context) for results in ({}, move.results)
    )
    gain, own = before.seconds - after.seconds, min(before.seconds, seconds(graph, move.scope, backend))
    launches = LEAST_LAUNCHES + LAUNCHES_PER_OP * max(0, after.ops - before.ops)
    own = max(own, 1e-30)
    return (gain - launches * backend.launch_seconds) / own - _LEAST_SHARE, min(1, gain / own)


def _with_neighbours(graph: Graph, scope: Collection[Node]) -> set[Node]:
    """Also the products that could be reordered together with these nodes."""
    found, pending = set(scope), list(scope)
    for node in pending:
        for other in (*(x.node for x in node.inputs), *graph.consumers[node.output]):
            is_new = other not in found and len(found) < len(scope) + _MOST_NEIGHBOURS
            if is_new and is_movable(graph, other) and is_network_op(other):
                found.add(other)
                pending.append(other)
    return found


def _extracted(
    graph: Graph, nodes: Container[Node], outputs: Sequence[Value], results: Mapping[Value, Value]
) -> Graph:
    """Some of the graph's nodes as a graph of their own, with these values replaced."""
    builder = Builder()
    values: dict[Value, Value] = {}

    def is_inside(value: Value) -> bool:
        return value.node in nodes or value.node not in graph.positions or not value.node.inputs

    def sources(value: Value) -> Sequence[Value]:
        return [results[value]] if value in results else value.node.inputs if is_inside(value) else ()

    for value in post_order(outputs, sources):
        if value in results:
            values[value] = values[results[value]]
        elif is_inside(value) and value.node.is_pure:
            values[value] = builder.copy(value.node, [values[x] for x in value.node.inputs]).output
        else:
            values[value] = builder.parameter(value.type, value)
    return builder.finish(graph.name, [values[value] for value in outputs])


def _price(graph: Graph, context: Context) -> _Price:
    if "reorder" in context.enabled:
        graph = reordered(graph, replace(context, notes=[]))
    ops = sum(not traits.is_free(node) for node in graph.nodes)
    return _Price(seconds(graph, graph.nodes, context.backend), ops)


def _applied(graph: Graph, moves: Iterable[Move]) -> Graph:
    results = {old.node: new for move in moves for old, new in move.results.items()}
    rewriter = Rewriter(graph)
    values = rewriter.values

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in results:
            return None
        for new in post_order([results[node]], lambda x: () if x in values else x.node.inputs):
            if new not in values:
                values[new] = rewriter.copy_once(new.node, [values[x] for x in new.node.inputs]).output
        return values[results[node]]

    return rewriter.run(visit)
