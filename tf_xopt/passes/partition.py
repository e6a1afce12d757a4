"""Keeps what XLA cannot take outside the compiled part.

The graph becomes an uncompiled one that calls compiled islands: as few as its dependencies allow,
and each on one device. Strings, collectives, sizes that depend on data and, across devices, variables stay
between them.
"""

from __future__ import annotations

from tf_xopt.graph import measuring, registry
from tf_xopt.graph.devices import replica_devices
from tf_xopt.graph.ir import EXTENTS, MUST_COMPILE, OUTSIDE_XLA, PARAMETER, Graph, Node, Value
from tf_xopt.graph.rewriter import Rewriter, map_subgraphs
from tf_xopt.graph.types import RESOURCE
from tf_xopt.passes.context import Context
from tf_xopt.passes.islands import CONSTANTS, Island, islands_of, with_calls
from tf_xopt.passes.same_bits.meetings import Tag, meetings_in, tags_of
from tf_xopt.passes.same_bits.verifier import broken_tags
from tf_xopt.rules import rule_for
from tf_xopt.rules.elementwise import ONCE

# XLA drops assertions, and with them the text that these ops hand on.
_CARRY_TEXT = ("Const", "Assert", "Identity", PARAMETER)
_MOST_NAMED = 4


def is_needed(graph: Graph) -> bool:
    nodes = (node for inner in graph.walk() for node in inner.nodes)
    return len(replica_devices(graph)) > 1 or any(map(_is_refused, nodes))


def run(graph: Graph, context: Context) -> Graph:
    refused = [node for inner in graph.walk() for node in inner.nodes if _is_refused(node)]
    devices = replica_devices(graph)
    # Up to this size a value is handed from one island to the next. A larger one is computed again.
    most_bytes = min(context.limit / 8, 2**24)
    handed: set[Tag] = set()  # subjects that must come from one island, however large
    result = _partitioned(graph, len(devices) > 1, most_bytes, handed)
    while not handed.issuperset(broken := broken_tags(result)):
        handed.update(broken)
        result = _partitioned(graph, len(devices) > 1, most_bytes, handed)
    count = sum(bool(node.attrs.get(MUST_COMPILE)) for inner in result.walk() for node in inner.nodes)
    reasons = list(dict.fromkeys(node.op for node in refused if not _is_only_measured(node)))
    reasons = reasons[:_MOST_NAMED] + [f"work on {len(devices)} devices"] * (len(devices) > 1)
    reason = f"cannot take {', '.join(reasons)}" if reasons else "would pad sizes that depend on data too far"
    message = f"compiled the graph in {count} part{'s' * (count != 1)}, as XLA {reason}"
    context.rewrote(message, refused[0] if refused else None)
    return result


def without_outside_checks(graph: Graph) -> Graph:
    graph = map_subgraphs(graph, lambda node, subgraph: without_outside_checks(subgraph))
    rewriter = Rewriter(graph)
    return rewriter.run(
        lambda node, _: (
            rewriter.add("NoOp", []) if node.op == "Assert" and OUTSIDE_XLA in node.attrs else None
        )
    )


def _is_refused(node: Node) -> bool:
    if OUTSIDE_XLA in node.attrs or rule_for(node) or node.subgraphs or node.op in _CARRY_TEXT:
        return OUTSIDE_XLA in node.attrs
    if node.op.startswith("Collective") or any(v.dtype == "string" for v in (*node.inputs, *node.outputs)):
        return True
    return registry.signature(node.op) is not None and not registry.has_xla_kernel(node.op)


def _is_only_measured(node: Node) -> bool:
    """Whether XLA could take it, and it stays outside so that what follows runs on true sizes."""
    return measuring.MEASURES in node.attrs and registry.has_xla_kernel(node.op)


def _stays_outside(node: Node, is_distributed: bool) -> bool:
    values = (*node.inputs, *node.outputs)
    return (
        node.op in (PARAMETER, "Assert")
        or _is_refused(node)
        or (registry.signature(node.op) is None and node.op != ONCE)
        or any(
            v.dtype == RESOURCE for v in (values if is_distributed else node.outputs) if not node.subgraphs
        )
        or (is_distributed and not node.is_pure)
        # An island would be compiled again for each size, and a list cannot cross its edge.
        or any(v.dtype != RESOURCE and not (v.is_static and v.dtype.is_plain) for v in values)
        or measuring.depends_on_data(node)
        or any(_is_refused(inner) for sub in node.subgraphs for g in sub.walk() for inner in g.nodes)
    )


def _partitioned(graph: Graph, is_distributed: bool, most_bytes: float, handed: set[Tag]) -> Graph:
    def nested(node: Node, subgraph: Graph) -> Graph:
        is_inside = not _stays_outside(node, is_distributed) or subgraph is node.attrs.get("cond")
        return subgraph if is_inside else _partitioned(subgraph, is_distributed, most_bytes, handed)

    graph = map_subgraphs(graph, nested)
    home = _islands(graph, is_distributed)

    # What a large value is compared with is computed again along with it.
    meetings = [meeting for meeting in meetings_in(graph, most_bytes) if meeting.tag not in handed]
    bridges = {value for meeting in meetings for value in meeting.bridge}

    def is_copied(value: Value) -> bool:
        node = value.node
        if node.op == ONCE and not handed.isdisjoint(tags_of(node)):
            return False
        if node.op == EXTENTS and measuring.needed_by(node):
            return False
        is_wanted = value.nbytes > most_bytes or value in bridges
        return node.op in CONSTANTS or (is_wanted and node in home and bool(rule_for(node)))

    return with_calls(graph, home, is_copied)


def _islands(graph: Graph, is_distributed: bool) -> dict[Node, Island]:
    islands = islands_of(graph, lambda node: _stays_outside(node, is_distributed), is_distributed, {})
    # Starting a compiled function costs more than one small op.
    worthwhile = [
        island
        for island in islands
        if sum(n.op not in ("Identity", "NoOp", "Const", ONCE) for n in island.nodes) > 1
    ]
    return {node: island for island in worthwhile for node in island.nodes}
