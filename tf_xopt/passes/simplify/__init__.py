"""Folds shape arithmetic, merges duplicates, drops dead nodes, and removes ops that do nothing."""

from __future__ import annotations

from tf_xopt.graph import steering
from tf_xopt.graph.ir import READ_OPS, Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.passes.context import Context, everywhere
from tf_xopt.passes.simplify import control_edges, control_flow, draws, lists, sorting, stacks
from tf_xopt.passes.simplify.identities import simpler

# In a stored graph, a control edge on a tensor smaller than this is the author's to keep.
_SMALL_BYTES = 2**14


def run(graph: Graph, context: Context) -> Graph:
    simplified = everywhere(control_flow.hoist_reads(graph), context, _simplify)
    before, after = (sum(len(g.nodes) for g in root.walk()) for root in (graph, simplified))
    if after < before:
        context.rewrote(f"folded, merged or dropped {before - after} of {before} nodes")
    return simplified


def _simplify(graph: Graph, context: Context) -> Graph:
    graph = control_edges.with_callbacks_in_order(graph)
    graph = control_edges.without_idle_waits(graph, _SMALL_BYTES if context.is_stored else 0)
    graph = control_edges.with_waits_of_constants(graph)
    rewriter = Rewriter(graph)
    for old, new in rewriter.values.items():
        if new.contents is not None:
            rewriter.values[old] = rewriter.known(new)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node.subgraphs:
            return control_flow.simpler(rewriter, node, inputs)
        if (
            node.op != "Const"
            and node.outputs
            and all(v.contents is not None or v.extents for v in node.outputs)
        ):
            return [rewriter.known(value) for value in node.outputs]
        if context.is_stored and steering.steers(node):
            return None
        replacement = (
            lists.simpler(rewriter, node, inputs) or simpler(rewriter, node, inputs) if node.is_pure else None
        )
        # Two reads that wait for the same writes see the same value.
        if replacement is None and node.outputs and (node.is_pure or node.op in READ_OPS):
            return rewriter.copy_once(node, inputs)
        return replacement

    graph = lists.without_idle_writes(stacks.with_fewer_stacks(rewriter.run(visit)))
    graph = sorting.shorten_sorts(lists.without_round_trips(graph), context)
    return draws.with_constant_draws(graph) if context.backend.is_compiled else graph
