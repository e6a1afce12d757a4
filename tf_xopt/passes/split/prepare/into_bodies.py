"""Moves the making of a large tensor into the loop or branch that reads it, where it can be tiled."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tf_xopt.graph.attributes import Literal
from tf_xopt.graph.ir import WHILE_OPS, Graph, Node, Value, invariant_operands, post_order
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.subgraphs import with_more_operands
from tf_xopt.passes.same_bits.marking import without_idle_tags
from tf_xopt.passes.same_bits.meetings import Tag, made_from, tags_met_in, tags_of
from tf_xopt.passes.same_bits.verifier import broken_tags
from tf_xopt.passes.split.prepare.forward_results import with_results_recomputed
from tf_xopt.rules import rule_for
from tf_xopt.rules.elementwise import ONCE


def move_into_bodies(graph: Graph, most_bytes: float) -> Graph:
    """Tensors up to `most_bytes` stay outside, since inside a loop they are computed on every trip."""
    if not any(node.subgraphs and node.trips is None for node in graph.nodes):
        return graph
    graph = with_results_recomputed(graph, most_bytes)
    # A subject stays outside if it meets elsewhere, or if moving it parts it from what it is compared with.
    met = tags_met_in(graph)
    fixed = {tag for node in graph.nodes for tag in tags_of(node)} - met
    while True:
        moved = _moved(graph, most_bytes, fixed)
        if moved is graph or fixed.issuperset(broken := broken_tags(moved)):
            return graph if moved is graph else without_idle_tags(moved, met)
        fixed.update(broken)


def _moved(graph: Graph, most_bytes: float, fixed: set[Tag]) -> Graph:
    outputs = set(graph.outputs)
    subjects = [
        node.output
        for node in graph.nodes
        if node.op == ONCE and node.output.nbytes > most_bytes and node.output not in outputs
        if fixed.isdisjoint(tags_of(node))
    ]

    @functools.cache
    def bridges(node: Node) -> set[Value]:
        """What comes from the subjects that meet inside the node. However small, it goes in with them."""
        met = tags_met_in(*node.subgraphs) if subjects else set()
        return made_from(graph, [x for x in subjects if not met.isdisjoint(tags_of(x.node))])

    def is_movable(value: Value, node: Node) -> bool:
        if value.op == ONCE and not fixed.isdisjoint(tags_of(value.node)):
            return False
        is_large = value.nbytes > most_bytes and value not in outputs
        return (is_large or value in bridges(node)) and bool(rule_for(value.node))

    moves = {}
    for node in graph.nodes:
        if node.subgraphs and node.trips is None:
            positions: Sequence[int] = range(len(node.passed_inputs))
            if node.op in WHILE_OPS:
                results = node.outputs
                positions = [
                    i
                    for i in invariant_operands(node)
                    if not graph.consumers[results[i]] and results[i] not in outputs
                ]
            positions = [i for i in positions if is_movable(node.passed_inputs[i], node)]
            large = [i for i in positions if node.passed_inputs[i].nbytes > most_bytes]
            tiled = [
                i
                for i in large
                if _can_tile(graph, node.passed_inputs[i])
                and all(_can_tile(subgraph, subgraph.parameters[i]) for subgraph in node.subgraphs)
            ]
            if tiled:
                moves[node] = [i for i in positions if i in tiled or i not in large]
    if not moves:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in moves:
            return None
        moved = {i: node.passed_inputs[i] for i in moves[node]}
        recipe = post_order(
            (v.node for v in moved.values()), lambda n: [v.node for v in n.inputs if is_movable(v, node)]
        )
        made = {value for step in recipe for value in step.outputs}
        read = dict.fromkeys(value for step in recipe for value in step.inputs if value not in made)
        passed = [value for value in read if value.contents is None]

        def rebuild(inner: Rewriter, added: Sequence[Value]) -> Graph:
            values = {v: inner.literal(Literal(v.contents)) for v in read if v.contents is not None}
            values.update(zip(passed, added))
            for step in recipe:
                values.update(zip(step.outputs, inner.copy(step, [values[v] for v in step.inputs]).outputs))
            inner.values.update((inner.graph.parameters[i], values[value]) for i, value in moved.items())
            return inner.run(lambda node, inputs: None)

        rewriter.stand_for(node, recipe)
        return with_more_operands(
            rewriter, node, inputs, [rewriter.values[v] for v in passed], rebuild, moved
        )

    return rewriter.run(visit)


def _can_tile(graph: Graph, value: Value) -> bool:
    return all(rule_for(reader) or reader.subgraphs for reader in graph.consumers[value])
