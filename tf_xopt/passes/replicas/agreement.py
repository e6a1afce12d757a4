"""Has all replicas take the first one's value wherever theirs must not differ.

Work between the spread loops is repeated on each replica, and need not give the same bits on all: the order
of a sum follows the number of threads, and on a GPU the kernel that was found fastest. So a value is *common*
only if it is an input or a result of an exchange, or follows from those by ops that add nothing up.

Common must be what a stateful op gives or writes, the condition of a branch or a loop that holds an exchange,
and a subject of the same-bits rule that is compared with what has come through an exchange.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tf_xopt.graph.ir import BRANCH_OPS, PARAMETER, READ_OPS, WHILE_OPS, Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Rewriter, replace_where
from tf_xopt.graph.trip_counts import exact_trips
from tf_xopt.graph.types import RESOURCE
from tf_xopt.passes.same_bits.meetings import Tag, is_meeting, tags_of
from tf_xopt.rules import Kind, exchanges, kind_of, traits
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.rules.exchanges import Cluster, communicates, has_exchanges
from tf_xopt.rules.state import may_write

_ADD_NOTHING_UP = (Kind.ELEMENTWISE, Kind.TRANSPOSE, Kind.RESHAPE, Kind.BROADCAST, Kind.MOVE)


def agreed(graph: Graph, cluster: Cluster) -> Graph:
    return _agreed(graph, cluster, None)


def _agreed(graph: Graph, cluster: Cluster, own: Sequence[bool] | None, is_condition: bool = False) -> Graph:
    """For a nested graph, `own` tells which parameters hold draws that could not be sent.

    A worker's replicas share its stateful ops and its conditions, so those matter only among workers.
    """
    unsent: set[Value] = set()
    if cluster.workers > 1:
        graph = _from_the_chief(graph, _draws(graph, own or ())[0], cluster)
        unsent = _draws(graph, own or ())[1]
    graph = _with_nested_agreed(graph, cluster, unsent)
    needed = list(_subjects(graph))
    if cluster.workers > 1:
        needed += [*_written_or_deciding(graph), *(graph.outputs if is_condition else ())]
    return _from_the_chief(graph, _to_send(graph, needed, is_nested=own is not None), cluster)


def _is_entered(node: Node) -> bool:
    """Whether replicas must agree within its nested graphs. For any other, its results are soon enough."""
    return bool(node.subgraphs) and (
        communicates(node) or (may_write(node) and any(map(_writes, _within(node))))
    )


def _writes(node: Node) -> bool:
    return not node.subgraphs and any(x.dtype == RESOURCE for x in node.inputs) and may_write(node)


def _with_nested_agreed(graph: Graph, cluster: Cluster, unsent: set[Value]) -> Graph:
    due = {node for node in graph.nodes if _is_entered(node) and (cluster.workers > 1 or communicates(node))}

    def visit(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Node:
        own = [x in unsent for x in node.passed_inputs]
        nested = {sub: _agreed(sub, cluster, own) for sub in node.subgraphs}
        is_open = node.op in WHILE_OPS and exact_trips(node) is None
        if is_open and any(map(has_exchanges, nested.values())):
            nested[node.attrs["cond"]] = _agreed(node.attrs["cond"], cluster, own, is_condition=True)
        return rewriter.copy(node, inputs, node.attrs_with(nested.__getitem__))

    return replace_where(graph, due.__contains__, visit)


def _can_travel(value: Value) -> bool:
    return value.dtype.is_plain and (exchanges.is_sized(value) or not value.dtype.is_complex)


def _is_known(value: Value) -> bool:
    return value.contents is not None or value.extents is not None or (value.is_static and not value.size)


def _reads(node: Node) -> bool:
    """Workers must be given equal variables and tables, as they must be given equal arguments."""
    return node.op in READ_OPS or node.op.startswith(("LookupTableFind", "LookupTableSize"))


def _is_drawing(node: Node) -> bool:
    if node.subgraphs:
        return not _is_entered(node) and any(_is_drawing(n) for sub in node.subgraphs for n in sub.nodes)
    return not (node.is_pure or node.op == PARAMETER or _reads(node))


def _draws(graph: Graph, own: Sequence[bool]) -> tuple[list[Value], set[Value]]:
    """The first numbers that come of stateful ops, and the text and lists that do and cannot travel."""
    found: list[Value] = []
    unsent, outputs = set(itertools.compress(graph.parameters, own)), set(graph.outputs)
    for node in graph.nodes:
        if _is_drawing(node) or not unsent.isdisjoint(node.inputs):
            for value in node.outputs:
                if _can_travel(value):
                    is_read = graph.consumers[value] or value in outputs
                    found += [value] if is_read and not _is_known(value) else []
                elif value.dtype != RESOURCE:
                    unsent.add(value)
    return found, unsent


def _written_or_deciding(graph: Graph) -> Iterator[Value]:
    for node in graph.nodes:
        if node.op in BRANCH_OPS and communicates(node):
            yield node.inputs[0]
        elif _writes(node) or (_is_entered(node) and not communicates(node)):
            yield from node.inputs


def _subjects(graph: Graph) -> Iterator[Value]:
    """Those that each replica computes whole, that lead to an exchange, and whose meeting comes after one."""
    after: set[Node] = set()
    own: set[Node] = set()  # work on this replica's tiles
    for node in graph.nodes:
        sources = [x.node for x in node.inputs]
        if communicates(node) or not after.isdisjoint(sources):
            after.add(node)
        if node.op == exchanges.RANK or (not communicates(node) and not own.isdisjoint(sources)):
            own.add(node)
    meetings: dict[Tag, set[Node]] = defaultdict(set)
    for node in after:
        for tag in (tag for inner in _within(node) if is_meeting(inner) for tag in tags_of(inner)):
            meetings[tag].add(node)
    senders = filter(communicates, graph.nodes if meetings else ())
    for node in post_order(senders, lambda node: [x.node for x in node.inputs]):
        if node not in own and not communicates(node):
            tags = (tag for inner in _within(node) if inner.op == ONCE for tag in tags_of(inner))
            if any(meetings[tag] - {node} for tag in tags):
                yield from node.inputs if node.op == ONCE else (x for x in node.outputs if graph.consumers[x])


def _within(node: Node) -> list[Node]:
    return [node, *(inner for sub in node.subgraphs for graph in sub.walk() for inner in graph.nodes)]


def _to_send(graph: Graph, needed: Iterable[Value], is_nested: bool) -> list[Value]:
    """For each needed value, either itself or what keeps it from being common, whichever is smaller."""
    sent: dict[Value, None] = {}
    common: set[Value] = set()

    def is_common(value: Value) -> bool:
        node = value.node
        is_given = node.op == PARAMETER and not is_nested
        is_received = node.op in traits.EXCHANGE
        return value in common or is_given or is_received or _is_known(value) or not value.dtype.is_plain

    def hands_on(value: Value) -> bool:
        node = value.node
        is_exact = kind_of(node) in _ADD_NOTHING_UP or node.op in traits.SELECTS or node.op in traits.GATHERS
        return is_exact or (traits.is_free(node) and node.op != PARAMETER) or _reads(node)

    for value in sorted(set(needed), key=lambda x: (graph.positions[x.node], x.index)):
        behind = post_order([value], lambda x: x.node.inputs if hands_on(x) and not is_common(x) else ())
        differing = [x for x in behind if not is_common(x) and not hands_on(x)]
        is_smaller = (
            all(map(exchanges.is_sized, differing)) and sum(x.nbytes for x in differing) <= value.nbytes
        )
        if is_smaller or not differing:
            sent.update(dict.fromkeys(differing))
            common.update(behind)
        elif _can_travel(value):
            sent[value] = None
            common.add(value)
    return list(sent)


def _from_the_chief(graph: Graph, values: Iterable[Value], cluster: Cluster) -> Graph:
    """Values that do not wait for one another travel together."""
    due = set(values)
    if not due:
        return graph
    rounds: dict[Node, int] = {}  # how many exchanges, old or new, must come before each node
    for node in graph.nodes:
        waits = [rounds[x.node] + (x in due) for x in node.inputs] + [rounds[c] for c in node.controls]
        rounds[node] = max(waits, default=0) + communicates(node)
    nodes: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        nodes[rounds[node]].append(node)
    rewriter = Rewriter(graph)
    for _, members in sorted(nodes.items()):
        for node in (node for node in members if node.op != PARAMETER):
            rewriter.stand_for(node)
            rewriter.replace(node, rewriter.copy(node, [rewriter.values[x] for x in node.inputs]))
        if ready := [value for node in members for value in node.outputs if value in due]:
            rewriter.origin, rewriter.device, rewriter.controls = ready[0].node.origin, "", ()
            received = exchanges.exchanged(
                rewriter, exchanges.CHIEFS, cluster, [rewriter.values[x] for x in ready]
            )
            rewriter.values.update(zip(ready, received))
    return rewriter.result()
