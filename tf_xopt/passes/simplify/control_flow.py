"""Simplifications of loops and branches that let the other passes see through them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tf_xopt.graph.ir import (
    BRANCH_OPS,
    PARAMETER,
    WHILE_OPS,
    Graph,
    Node,
    Value,
    behind_identities,
    invariant_operands,
)
from tf_xopt.graph.rewriter import Replacement, Rewriter, map_subgraphs
from tf_xopt.graph.stacks import is_list
from tf_xopt.graph.subgraphs import with_more_operands
from tf_xopt.graph.types import RESOURCE
from tf_xopt.passes.simplify.control_edges import last_before
from tf_xopt.rules.state import may_write, runs_unseen_code


def simpler(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Replacement:
    """What a loop hands on unchanged is read from before the loop."""
    if node.op not in WHILE_OPS:
        return None
    copy = rewriter.copy(node, inputs)
    unchanged = {i: inputs[i] for i in invariant_operands(node)}
    rewriter.forward(node, {i: x for i, x in unchanged.items() if x.dtype.is_plain or is_list(x)})
    return copy


def hoist_reads(graph: Graph) -> Graph:
    """Reads a variable before a loop or branch that only reads it, which often leaves that pure."""
    graph = map_subgraphs(graph, lambda node, subgraph: hoist_reads(subgraph))
    hoistable = {node: positions for node in graph.nodes if (positions := _only_read(node))}
    if not hoistable:
        return graph
    rewriter, last_writes = Rewriter(graph), last_before(graph, may_write)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in hoistable:
            return None
        positions, passed = hoistable[node], inputs[node.op in BRANCH_OPS :]
        held = [passed[i].type.holds for i in positions]
        # Inside, a read came after all of the node's operands, and so after the writes that led to them.
        own = rewriter.controls
        writes = (new for old in last_writes(node) for new in rewriter.stand_ins[old])
        rewriter.controls = tuple(dict.fromkeys((*own, *writes)))
        reads = [
            rewriter.add("ReadVariableOp", [passed[i]], [type], dtype=type.dtype).output
            for i, type in zip(positions, held)
            if type
        ]
        rewriter.controls = own

        def use_reads(inner: Rewriter, added: Sequence[Value]) -> Graph:
            values = {inner.graph.parameters[i]: value for i, value in zip(positions, added)}
            return inner.run(
                lambda n, _: values.get(behind_identities(n.inputs[0])) if n.op == "ReadVariableOp" else None
            )

        return with_more_operands(rewriter, node, inputs, reads, use_reads)

    hoisted = rewriter.run(visit)
    # A loop that only read is no effect any more, and as one it would have to run whole.
    idle = {
        new for old in hoistable for new in rewriter.stand_ins[old] if new.is_pure and new.op in WHILE_OPS
    }
    return replace(hoisted, effects=[node for node in hoisted.effects if node not in idle]).pruned()


def _only_read(node: Node) -> list[int]:
    """Positions of the variables that are read, and that cannot be one that is used in any other way."""
    if not node.subgraphs or node.op not in (*WHILE_OPS, *BRANCH_OPS) or runs_unseen_code(node):
        return []
    read, others = set(), []
    for subgraph in node.subgraphs:
        positions = {parameter: i for i, parameter in enumerate(subgraph.parameters)}
        for inner in subgraph.nodes:
            used = [behind_identities(x) for x in inner.inputs if x.dtype == RESOURCE]
            if inner.op not in ("ReadVariableOp", "Identity") and not inner.is_pure:
                others += used
            if inner.op == "ReadVariableOp" and used[0] in positions:
                read.add(positions[used[0]])
    if node.op in WHILE_OPS:
        read.intersection_update(invariant_operands(node))
    # A variable that the graph itself declares may be uninitialised, with a branch to guard the read.
    handles = {i: behind_identities(node.passed_inputs[i]) for i in sorted(read)}
    return [
        i
        for i, handle in handles.items()
        if handle.op == PARAMETER and handle.type.holds and handle.type.holds.is_static
        if not any(_may_be_one(handle, other) for other in others)
    ]


def _may_be_one(handle: Value, other: Value) -> bool:
    """Two handles can name one variable, unless they hold different types or shapes."""
    ours, theirs = handle.type.holds, other.type.holds
    if ours is None or theirs is None or not theirs.dtype.is_plain:
        return True
    return ours.dtype == theirs.dtype and (ours.shape == theirs.shape or not theirs.is_static)
