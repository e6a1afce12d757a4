"""Compiles a planned graph in parts, around the ops that replicas cannot each run on their own.

Those are exchanges, and stateful ops, which a worker runs once for all of its replicas.
"""

from __future__ import annotations

from tf_xopt.backends import Backend
from tf_xopt.cost.heap import heap_of
from tf_xopt.graph.devices import replica_devices
from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.ir import CALL_OPS, MUST_COMPILE, PARAMETER, Graph, Node, Value
from tf_xopt.graph.loops import Copier, is_users_loop
from tf_xopt.graph.rewriter import Rewriter, map_subgraphs, replace_marked, replace_where
from tf_xopt.graph.trip_counts import TRIP_BOUND, trip_bound
from tf_xopt.passes.islands import CONSTANTS, Island, islands_of, with_calls
from tf_xopt.rules import Kind, kind_of, traits
from tf_xopt.rules.exchanges import RESERVE, communicates

_UNCOMPILED = "_xopt_uncompiled"  # marks a node that was planned for the executor
_MOST_ROUNDS = 4


def dissolved(graph: Graph) -> Graph:
    """An executor's graph with its compiled calls inlined, and its own nodes marked to stay uncompiled."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.op == PARAMETER:
            continue
        rewriter.stand_for(node)
        inputs = [rewriter.values[x] for x in node.inputs]
        callees = node.subgraphs if node.op in CALL_OPS else []
        if callees and (node.attrs.get(MUST_COMPILE) or callees[0].attrs.get(MUST_COMPILE)):
            _inline(rewriter, node, callees[0], inputs)
        else:
            attrs = None if node.op in CONSTANTS else {**node.attrs_with(dissolved), _UNCOMPILED: True}
            rewriter.replace(node, rewriter.copy(node, inputs, attrs))
    return rewriter.result()


def _inline(rewriter: Rewriter, call: Node, callee: Graph, inputs: list[Value]) -> None:
    first, copier = len(rewriter.nodes), Copier(rewriter, callee, dict(zip(callee.parameters, inputs)))
    results, effects = copier(callee.outputs), copier.effects()
    for node in rewriter.nodes[first:]:
        node.device = call.device
    rewriter.replace(call, results)
    rewriter.stand_ins[call] += tuple(effects)


def with_trip_bounds(graph: Graph) -> Graph:
    """Noted on the user's loops, whose counters the compiled parts will hide."""

    def noted(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Node:
        attrs = node.attrs_with(with_trip_bounds)
        if is_users_loop(node) and (bound := trip_bound(node)):
            attrs[TRIP_BOUND] = bound.most, int(bound.is_exact)
        return rewriter.copy(node, inputs, attrs)

    return replace_where(graph, lambda node: bool(node.subgraphs) and not node.trips, noted)


def compiled(graph: Graph, xla: Backend) -> Graph:
    def unmarked(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Node:
        return rewriter.copy(node, inputs, {key: x for key, x in node.attrs.items() if key != _UNCOMPILED})

    return replace_marked(_in_parts(graph, xla), _UNCOMPILED, unmarked)


def _in_parts(graph: Graph, xla: Backend) -> Graph:
    home, given = _homes(graph), graph
    graph = map_subgraphs(
        graph, lambda node, subgraph: subgraph if node in home else _in_parts(subgraph, xla)
    )
    home = home if graph is given else _homes(graph)
    heap = heap_of(graph, xla)

    def is_copied(value: Value) -> bool:
        """What the plan took to be fused into its readers must not be stored for them."""
        node = value.node
        is_fused = node in home and heap.is_view(node) and node.op not in traits.BARRIER
        return is_fused or (node.op in CONSTANTS and not node.inputs)

    return with_calls(graph, home, is_copied)


def _homes(graph: Graph) -> dict[Node, Island]:
    """Nodes that a list or an unknown size joins are in one island or in none, as neither can leave one."""
    ties: DisjointSets[Node] = DisjointSets()
    outside = set(filter(_stays_outside, graph.nodes))
    outside.update(x.node for x in graph.outputs if not x.dtype.is_plain)
    tied: dict[Node, None] = {}
    for node in graph.nodes:
        for x in node.inputs:
            if x.op not in CONSTANTS and not (x.dtype.is_plain and x.is_static):
                ties.join(x.node, node)
                tied.update(dict.fromkeys([x.node, node]))
    groups, floors, by_device = ties.grouped(tied), dict[Node, int](), len(replica_devices(graph)) > 1
    rounds = 0
    while True:
        outside.update(node for group in groups if not outside.isdisjoint(group) for node in group)
        islands = islands_of(graph, outside.__contains__, by_device, floors)
        home = {node: island for island in islands for node in island.nodes}
        apart = [group for group in groups if len({home.get(node) for node in group}) > 1]
        if not apart:
            return {node: island for island in islands if _does_work(island) for node in island.nodes}
        if (rounds := rounds + 1) > _MOST_ROUNDS:
            outside.update(node for group in apart for node in group)
        for group in apart:
            floors.update(dict.fromkeys(group, max(home[node].level for node in group)))


def _stays_outside(node: Node) -> bool:
    return not node.is_pure or _UNCOMPILED in node.attrs or node.op == RESERVE or communicates(node)


def _does_work(island: Island) -> bool:
    """On the executor, an alias or a reshape takes neither time nor memory."""
    return any(
        node.op in traits.BARRIER
        or not (traits.is_free(node) or kind_of(node) is Kind.RESHAPE or node.op == "NoOp")
        for node in island.nodes
    )
