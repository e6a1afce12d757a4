"""Adds up the parts of a gradient in one buffer, where TensorFlow stores each part whole and then adds them.

| As traced | Becomes |
| --- | --- |
| `dense + segment_sum(rows, ids)`, for a tied embedding | `scatter_add(dense, ids, rows)` |
| `add_n(parts)`, for a weight that many steps use | `((a + b) + c) + ...`, as each part is made |
"""

from __future__ import annotations

from tf_xopt.backends.barriers import stored_once
from tf_xopt.graph.extents import has_extents
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.passes.same_bits.meetings import tags_of
from tf_xopt.rules import rule_for

# Of the budget: the least that a sum's parts take together, and the most that one takes, if it is rewritten.
_NOTABLE, _STORABLE = 1 / 8, 1 / 2
_FEWEST_PARTS = 4


def with_accumulation(graph: Graph, cap: float, budget: float, is_compiled: bool) -> Graph:
    """For a plan that stores no tensor above `cap`, if that can be helped."""
    sums = [
        node
        for node in graph.nodes
        if node.op in ("AddN", "AddV2") and node.output.dtype.is_float and not node.output.dtype.is_half
        if _NOTABLE * budget / len(node.inputs) < node.output.nbytes <= _STORABLE * budget
        if rule_for(node) and not tags_of(node) and not node.controls and not has_extents(node.output.shape)
        if all(x.type == node.output.type for x in node.inputs)
    ]
    sparse = {
        node: [x for x in node.inputs[::-1] if _is_sparse(graph, x)][: len(node.inputs) - 1] for node in sums
    }
    sums = [n for n in sums if sparse[n] or (len(n.inputs) >= _FEWEST_PARTS and n.output.nbytes <= cap)]
    if not sums:
        return graph
    rewriter = Rewriter(graph, is_compiled)
    totals: dict[Node, Value] = {}
    added_to: dict[Node, list[tuple[Node, Value]]] = {}  # by the node that makes a part
    for node in sums:
        for part in (x for x in node.inputs if x not in sparse[node]):
            added_to.setdefault(part.node, []).append((node, part))

    def add_parts_of(maker: Node) -> None:
        for node, part in added_to.get(maker, ()):
            rewriter.stand_for(node)
            total = rewriter.values[part]
            if node in totals:
                total = rewriter.map("AddV2", totals[node], total)
                total = stored_once(rewriter, total) if is_compiled else total  # XLA would fuse the chain
            totals[node] = total

    for parameter in graph.parameters:
        add_parts_of(parameter.node)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node in totals:
            total = totals[node]
            for part in sparse[node]:
                total = _scattered(rewriter, total, *(rewriter.values[x] for x in part.node.inputs[:2]))
            rewriter.forward(node, {0: total})
            made = rewriter.add("Identity", [total], [total.type])
        else:
            made = rewriter.copy(node, inputs)
        rewriter.replace(node, made)
        add_parts_of(node)
        return made

    return rewriter.run(visit)


def _is_sparse(graph: Graph, part: Value) -> bool:
    """Whether it is a few rows in a table of zeros, that only one sum reads."""
    node = part.node
    if (
        node.op != "UnsortedSegmentSum"
        or not rule_for(node)
        or node.controls
        or len(graph.consumers[part]) > 1
    ):
        return False
    return 2 * node.inputs[0].nbytes <= part.nbytes and part not in graph.outputs


def _scattered(builder: Builder, table: Value, rows: Value, ids: Value) -> Value:
    if not builder.is_compiled:  # a segment sum skips a negative id, where this kernel would raise
        is_valid = builder.reshape(builder.map("GreaterEqual", ids, 0), (*ids.shape, *[1] * (table.rank - 1)))
        rows, ids = builder.select(is_valid, rows, 0), builder.map("Maximum", ids, 0)
    return builder.add(
        "TensorScatterAdd", [table, builder.reshape(ids, (*ids.shape, 1)), rows], [table.type]
    ).output
