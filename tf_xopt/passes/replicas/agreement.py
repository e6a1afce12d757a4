"""Has all replicas take the first one's value wherever theirs must not differ.

Work between the spread loops is repeated on each replica, and need not give the same bits on all: the order
of a sum follows the number of threads, and on a GPU the kernel that was found fastest. So a value is *common*
only if it is an input or a result of an exchange, or follows from those by ops that add nothing up.

Common must be what a stateful op gives or writes, the condition of a branch or a loop that holds an exchange,
and a subject of the same-bits rule that is compared with what has come through an exchange.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from tf_xopt.graph.ir import BRANCH_OPS, PARAMETER, WHILE_OPS, Graph, Node, Value
from tf_xopt.graph.rewriter import Rewriter, replace_where
from tf_xopt.graph.trip_counts import exact_trips
from tf_xopt.graph.types import RESOURCE
from tf_xopt.passes.replicas.sending import can_travel, from_the_chief, is_known, reads, set_apart, to_send
from tf_xopt.passes.same_bits.flow import Flow
from tf_xopt.passes.same_bits.meetings import is_marked
from tf_xopt.passes.same_bits.verifier import subjects_by_operand
from tf_xopt.rules import exchanges
from tf_xopt.rules.continuity import compared_operands
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.rules.exchanges import Cluster, communicates, has_exchanges
from tf_xopt.rules.state import may_write


def agreed(graph: Graph, cluster: Cluster) -> Graph:
    return _agreed(graph, cluster, None)


def _agreed(graph: Graph, cluster: Cluster, own: Sequence[bool] | None, is_condition: bool = False) -> Graph:
    """For a nested graph, `own` tells which parameters hold draws that could not be sent.

    A worker's replicas share its stateful ops and its conditions, so those matter only among workers.
    """
    unsent: set[Value] = set()
    if cluster.workers > 1:
        graph = from_the_chief(graph, _draws(graph, own or ())[0], cluster)
        unsent = _draws(graph, own or ())[1]
    graph = _with_nested_agreed(graph, cluster, unsent)
    is_nested = own is not None
    if cluster.workers > 1:
        # The rest of the graph does not wait for these, so they can all travel at its end.
        readers = {node: operands for node in graph.nodes if (operands := _written_or_deciding(node))}
        results = graph.outputs if is_condition else []
        sending = to_send(graph, [*results, *itertools.chain(*readers.values())], is_nested)
        graph = from_the_chief(*set_apart(graph, sending, readers, is_condition), cluster)
    return from_the_chief(graph, to_send(graph, _subjects(graph), is_nested).values, cluster)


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


def _is_drawing(node: Node) -> bool:
    if node.subgraphs:
        return not _is_entered(node) and any(_is_drawing(n) for sub in node.subgraphs for n in sub.nodes)
    return not (node.is_pure or node.op == PARAMETER or reads(node))


def _draws(graph: Graph, own: Sequence[bool]) -> tuple[list[Value], set[Value]]:
    """The first numbers that come of stateful ops, and the text and lists that do and cannot travel."""
    found: list[Value] = []
    unsent, outputs = set(itertools.compress(graph.parameters, own)), set(graph.outputs)
    for node in graph.nodes:
        if _is_drawing(node) or not unsent.isdisjoint(node.inputs):
            for value in node.outputs:
                if can_travel(value):
                    is_read = graph.consumers[value] or value in outputs
                    found += [value] if is_read and not is_known(value) else []
                elif value.dtype != RESOURCE:
                    unsent.add(value)
    return found, unsent


def _written_or_deciding(node: Node) -> Sequence[Value]:
    if node.op in BRANCH_OPS and communicates(node):
        return node.inputs[:1]
    return node.inputs if _writes(node) or (_is_entered(node) and not communicates(node)) else ()


def _subjects(graph: Graph) -> Iterator[Value]:
    """Those that each replica computes whole, and that reach a meeting by way of shared work."""
    if not (has_exchanges(graph) and is_marked(graph)):
        return
    own: set[Node] = set()  # work on this replica's tiles
    for node in graph.nodes:
        if node.op == exchanges.RANK or (not communicates(node) and any(x.node in own for x in node.inputs)):
            own.add(node)
    holders = {inner: node for node in graph.nodes for inner in _within(node)}
    shared = {inner for inner, node in holders.items() if node in own or communicates(node)}
    flow = Flow(graph)
    for meeting, _, sides in subjects_by_operand(flow):
        for subject in {x for side in sides for x in side if x.node not in shared}:
            cone = flow.behind(compared_operands(meeting), _not_after(flow, subject))
            if meeting in shared or any(x.node in shared for x in flow.ahead(subject, cone)):
                node = holders[subject.node]
                yield from node.inputs if node.op == ONCE else (x for x in node.outputs if graph.consumers[x])


def _not_after(flow: Flow, subject: Value) -> Callable[[Value], bool]:
    return lambda value: flow.positions[value] <= flow.positions[subject]


def _within(node: Node) -> list[Node]:
    return [node, *(inner for sub in node.subgraphs for graph in sub.walk() for inner in graph.nodes)]
