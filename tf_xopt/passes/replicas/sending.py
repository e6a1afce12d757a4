"""Finds the least that the chief must send for some values to be common, and adds the exchanges for that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tf_xopt.graph.ir import PARAMETER, READ_OPS, Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.rules import Kind, exchanges, kind_of, traits
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.rules.exchanges import Cluster

_ADD_NOTHING_UP = (Kind.ELEMENTWISE, Kind.TRANSPOSE, Kind.RESHAPE, Kind.BROADCAST, Kind.MOVE)


class Sending(NamedTuple):
    values: list[Value]
    between: set[Node]  # the ops that lead from those to the values that must be common


def can_travel(value: Value) -> bool:
    return value.dtype.is_plain and (exchanges.is_sized(value) or not value.dtype.is_complex)


def is_known(value: Value) -> bool:
    return value.contents is not None or value.extents is not None or (value.is_static and not value.size)


def reads(node: Node) -> bool:
    """Workers must be given equal variables and tables, as they must be given equal arguments."""
    return node.op in READ_OPS or node.op.startswith(("LookupTableFind", "LookupTableSize"))


def to_send(graph: Graph, needed: Iterable[Value], is_nested: bool) -> Sending:
    """For each needed value, either itself or what keeps it from being common, whichever is smaller."""
    sent: dict[Value, None] = {}
    common: set[Value] = set()

    def is_common(value: Value) -> bool:
        node = value.node
        is_given = node.op == PARAMETER and not is_nested
        is_received = node.op in traits.EXCHANGE
        return value in common or is_given or is_received or is_known(value) or not value.dtype.is_plain

    def hands_on(value: Value) -> bool:
        """A subject of the same-bits rule is sent as it is, as it must not be computed a second time."""
        if (node := value.node).op == ONCE:
            return False
        is_exact = kind_of(node) in _ADD_NOTHING_UP or node.op in traits.SELECTS or node.op in traits.GATHERS
        return is_exact or (traits.is_free(node) and node.op != PARAMETER) or reads(node)

    for value in sorted(set(needed), key=lambda x: (graph.positions[x.node], x.index)):
        behind = post_order([value], lambda x: x.node.inputs if hands_on(x) and not is_common(x) else ())
        differing = [x for x in behind if not is_common(x) and not hands_on(x)]
        is_smaller = (
            all(map(exchanges.is_sized, differing)) and sum(x.nbytes for x in differing) <= value.nbytes
        )
        if is_smaller or not differing:
            sent.update(dict.fromkeys(differing))
            common.update(behind)
        elif can_travel(value):
            sent[value] = None
            common.add(value)
    return Sending(list(sent), {x.node for x in common if x not in sent and hands_on(x)})


def set_apart(
    graph: Graph, sending: Sending, readers: Mapping[Node, Sequence[Value]], is_for_results: bool
) -> tuple[Graph, list[Value]]:
    """Gives the values an alias each, which only leads to these operands of the readers, or to the results.

    Returns the aliases too.
    """
    if not sending.values:
        return graph, []
    rewriter, due = Rewriter(graph), set(sending.values)
    apart: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.op != PARAMETER:
            rewriter.stand_for(node)
            inputs = [rewriter.values[x] for x in node.inputs]
            agreed = [apart.get(old, new) for old, new in zip(node.inputs, inputs)]
            if node in sending.between and not node.is_pure:  # it runs once, for all of its readers
                inputs = agreed
            elif node in sending.between and agreed != inputs:
                apart.update(zip(node.outputs, rewriter.copy(node, agreed).outputs))
            mixed = [a if x in readers.get(node, ()) else b for x, a, b in zip(node.inputs, agreed, inputs)]
            rewriter.replace(node, rewriter.copy(node, mixed))
        for value in filter(due.__contains__, node.outputs):
            alias = rewriter.append("Identity", [rewriter.values[value]], {"T": value.dtype}, [value.type])
            apart[value] = alias.output
    if is_for_results:
        rewriter.values.update((x, apart[x]) for x in graph.outputs if x in apart)
    return rewriter.result(), [apart[value] for value in sending.values]


def from_the_chief(graph: Graph, values: Iterable[Value], cluster: Cluster) -> Graph:
    """Values that do not wait for one another travel together."""
    due = set(values)
    if not due:
        return graph
    rounds: dict[Node, int] = {}  # how many of the new exchanges must come before each node
    for node in graph.nodes:
        waits = [rounds[x.node] + (x in due) for x in node.inputs] + [rounds[c] for c in node.controls]
        rounds[node] = max(waits, default=0)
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
