"""Has exchanges run one at a time, in one order on all replicas, and variables change only after the last.

An exchange is where the loss of a worker shows. A call that fails there has then changed no variable.
"""

from __future__ import annotations

from dataclasses import replace

from tf_xopt.graph.ir import PARAMETER, Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Rewriter, map_subgraphs
from tf_xopt.rules import variables
from tf_xopt.rules.exchanges import RESERVE, Cluster, communicates
from tf_xopt.rules.state import may_write


def in_order(graph: Graph, cluster: Cluster) -> Graph:
    ordered = _in_order(graph)
    return _with_reserves(ordered) if cluster.workers > 1 else ordered


def _in_order(graph: Graph) -> Graph:
    graph = map_subgraphs(graph, lambda node, sub: _in_order(sub) if communicates(node) else sub)
    early = _before_an_exchange(graph)
    if not early:
        return graph
    late: set[Node] = set()  # the other stateful ops, and what follows them
    for node in graph.nodes:
        if node not in early and (_acts(node) or not late.isdisjoint(node.predecessors)):
            late.add(node)
    rewriter = Rewriter(replace(graph, nodes=sorted(graph.nodes, key=late.__contains__)))
    last: list[Node] = []  # exchange
    acting: list[Node] = []  # since then

    def visit(node: Node, inputs: list[Value]) -> Node:
        earlier = [*last, *acting] if communicates(node) else last if _acts(node) else []
        rewriter.controls = tuple(dict.fromkeys((*rewriter.controls, *earlier)))
        copy = rewriter.copy(node, inputs)
        if communicates(node):
            last[:], acting[:] = [copy], []
        elif _acts(node):
            acting.append(copy)
        return copy

    return rewriter.run(visit)


def _acts(node: Node) -> bool:
    """Whether it may write, or fail. A failure beside an exchange would leave that half done."""
    return may_write(node) or node.op == "Assert" or (not node.is_pure and bool(node.subgraphs))


def _before_an_exchange(graph: Graph) -> set[Node]:
    """With the nodes that are or hold one."""
    return set(post_order(filter(communicates, graph.nodes), lambda node: node.predecessors))


def _with_reserves(graph: Graph) -> Graph:
    """A variable that has to change before an exchange is put back if the call fails. That takes a copy."""
    written = {
        handle
        for node in _before_an_exchange(graph)
        for handle, access in variables.accesses(node).items()
        if handle.op == PARAMETER and (access.replaces or access.is_in_place)
    }
    held = [(i, x.type.holds) for i, x in enumerate(graph.parameters) if x in written and x.type.holds]
    if not held:
        return graph
    rewriter = Rewriter(graph)
    positions, types = zip(*held)
    reserve = rewriter.append(RESERVE, [], {"parameters": positions}, types)

    def visit(node: Node, inputs: list[Value]) -> None:
        rewriter.controls += (reserve,) if communicates(node) or not node.is_pure else ()

    copied = rewriter.run(visit)
    rewriter.controls = (*copied.effects, *(value.node for value in copied.outputs))
    release = rewriter.append(RESERVE, reserve.outputs, {"parameters": ()}, [])
    return rewriter.finish(graph.name, copied.outputs, [*copied.effects, release], graph.attrs)


def reserved_parameters(graph: Graph) -> list[int]:
    """The positions of the variables whose values the caller must keep."""
    return [i for node in graph.nodes if node.op == RESERVE for i in node.attrs["parameters"]]
