"""Rewrites sparse lookups into gathers, masks and sums of fixed size, which XLA can compile.

A tensor whose length depends on data gets a stand-in: a list of slots with a mask. Where a result of
known size follows from stand-ins, it replaces the original. The original ops remain for whatever else
reads them, such as a table's sparse gradient, and run outside the compiled part.
"""

from __future__ import annotations

from dataclasses import replace

from tf_xopt.graph.inference import infer_types
from tf_xopt.graph.ir import READ_OPS, Graph, Node, Value, post_order
from tf_xopt.graph.registry import ShapeError, signature
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.passes import simplify
from tf_xopt.passes.context import Context, everywhere
from tf_xopt.passes.sparse import columns, one_hot
from tf_xopt.passes.sparse.lists import Listed, Lists
from tf_xopt.passes.sparse.lowering import LOWERINGS, SOURCES, TABLE_FIND, slot_by_slot


def run(graph: Graph, context: Context) -> Graph:
    lowered = everywhere(graph, context, _lower)
    if lowered is not graph and "simplify" in context.enabled:  # sizes that have become known
        lowered = simplify.run(lowered, replace(context, notes=[]))
    result = everywhere(lowered, context, one_hot.without_one_hots)
    is_worth_fusing = lowered is not graph and context.backend.profile.fuses_columns
    return everywhere(result, context, columns.fuse) if is_worth_fusing else result


def _lower(graph: Graph, context: Context) -> Graph:
    if not context.backend.is_compiled or not any(node.op in SOURCES for node in graph.nodes):
        return graph
    lists = Lists(graph)
    replaced: list[Node] = []

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if not node.is_pure and node.op not in (*READ_OPS, TABLE_FIND):
            lists.controls = (*lists.controls, *lists.flush_checks())
        copy = _copy(lists, node, inputs)
        first = len(lists.nodes)
        try:
            results = LOWERINGS.get(node.op, slot_by_slot)(lists, node, copy)
        except ShapeError:
            results = None
        for old, new, result in zip(node.outputs, copy.outputs, results or ()):
            if isinstance(result, Listed):
                lists.stand_ins_of[new] = result
            elif result is not None:
                lists.forward(node, {old.index: result})
                replaced.append(node)
        if results and not node.is_pure:
            reads[copy] = [new for new in lists.nodes[first:] if not new.is_pure]
        return copy

    reads: dict[Node, list[Node]] = {}
    result = lists.run(visit)
    if not replaced:
        return graph
    checks = [*lists.asserted, *lists.flush_checks()]
    result = _without_unread(replace(result, nodes=lists.nodes, effects=[*result.effects, *checks]), reads)
    kinds = ", ".join(dict.fromkeys(node.op for node in replaced if node.op in LOWERINGS))
    context.rewrote(f"computed {len(replaced)} results ({kinds}) from lists of fixed size", replaced[0])
    return result


def _copy(lists: Lists, node: Node, inputs: list[Value]) -> Node:
    """The same op, with whatever more is known of its results now."""
    is_open = not all(
        value.is_static and (value.contents is not None or value.size > 8) for value in node.outputs
    )
    is_news = any(
        a.type != b.type or (a.contents is None) != (b.contents is None) for a, b in zip(inputs, node.inputs)
    )
    if not (is_open and is_news and signature(node.op)) or node.subgraphs:
        return lists.copy(node, inputs)
    try:
        types = infer_types(node.op, inputs, node.attrs, [value.type.shape for value in node.outputs])
    except ShapeError:
        return lists.copy(node, inputs)
    copy = lists.append(node.op, inputs, node.attrs, types)
    copy.name = node.name
    return copy


def _without_unread(graph: Graph, reads: dict[Node, list[Node]]) -> Graph:
    """What waited for a read waits for its stand-in too. Either goes if nothing reads its result."""
    optional = {*reads, *(node for nodes in reads.values() for node in nodes)}

    def needs(node: Node) -> list[Node]:
        return [*(value.node for value in node.inputs), *(c for c in node.controls if c not in optional)]

    roots = [
        *(v.node for v in (*graph.parameters, *graph.outputs)),
        *(n for n in graph.effects if n not in optional),
    ]
    live = set(post_order(roots, needs))
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        rewriter.controls = tuple(
            dict.fromkeys(n for old in kept(node.controls) for n in rewriter.stand_ins[old])
        )
        return None

    def kept(sources: tuple[Node, ...] | list[Node]) -> list[Node]:
        """A read that goes hands on what it waited for."""
        found = post_order(sources, lambda n: [*reads.get(n, ()), *(() if n in live else n.controls)])
        return [node for node in found if node in live or node not in optional]

    rewriter.graph = replace(graph, effects=kept(graph.effects))
    return rewriter.run(visit)
