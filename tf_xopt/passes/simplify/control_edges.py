"""Makes the order of stateful ops rest on edges between them, and not on the pure ops that lie between.

Pure ops may be folded or moved. TensorFlow's gradients are also full of control edges that wait for one,
and each would force a tensor to exist whole.
"""

from __future__ import annotations

from collections.abc import Callable

from tf_xopt.graph.ir import PARAMETER, READ_OPS, Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.rules.state import may_access, runs_unseen_code


def with_callbacks_in_order(graph: Graph) -> Graph:
    """Adds edges between ops that run unseen code and the variable accesses that they follow or precede.

    TensorFlow adds edges only between ops that share a handle, so all that orders these may be data.
    """
    callbacks = {node for node in graph.nodes if runs_unseen_code(node)}
    if not callbacks:
        return graph
    accesses = {node for node in graph.nodes if may_access(node)}
    last_callbacks, last_accesses = (last_before(graph, kind.__contains__) for kind in (callbacks, accesses))
    controls = {node: list(node.controls) for node in graph.nodes}
    for node in accesses:
        earlier = last_accesses(node) if node in callbacks else last_callbacks(node)
        controls[node] += [source for source in earlier if source not in node.controls]
    is_same = all(len(controls[node]) == len(node.controls) for node in accesses)
    return graph if is_same else _with_controls(graph, controls)


def last_before(graph: Graph, is_wanted: Callable[[Node], bool]) -> Callable[[Node], list[Node]]:
    """For a node, the wanted nodes that lead to it by a path with no other wanted node on it."""
    wanted: list[Node] = []
    before: dict[Node, int] = {}  # sets of wanted nodes, as bits
    own: dict[Node, int] = {}
    for node in graph.nodes:
        before[node] = 0
        for predecessor in node.predecessors:
            before[node] |= own.get(predecessor) or before[predecessor]
        if is_wanted(node):
            own[node] = 1 << len(wanted)
            wanted.append(node)
    return lambda node: [other for other in wanted if before[node] & own[other]]


def without_idle_waits(graph: Graph, least_bytes: int) -> Graph:
    """An edge stays if the op that it waits for gives fewer than `least_bytes`."""

    def is_idle(source: Node) -> bool:
        is_stateless = source.is_pure or source.op == PARAMETER
        return is_stateless and sum(value.nbytes for value in source.outputs) >= least_bytes

    if not any(is_idle(source) for node in graph.nodes for source in node.controls):
        return graph
    # Sets of stateful nodes, as bits: those that each node used to follow, and those that it now does.
    stateful: list[Node] = []
    before: dict[Node, int] = {}
    after: dict[Node, int] = {}
    acting = 0
    controls: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        controls[node] = [source for source in node.controls if not is_idle(source)]
        before[node] = after[node] = 0
        for predecessor in node.predecessors:
            before[node] |= before[predecessor]
        for predecessor in (*(value.node for value in node.inputs), *controls[node]):
            after[node] |= after[predecessor]
        # Only a stateful op can tell whether a read has happened yet.
        while missing := before[node] & ~after[node] & (acting if node.is_pure else -1):
            controls[node].append(stateful[missing.bit_length() - 1])
            after[node] |= after[controls[node][-1]]
        if not node.is_pure and node.op != PARAMETER:
            bit = 1 << len(stateful)
            stateful.append(node)
            before[node] |= bit
            after[node] |= bit
            acting |= 0 if node.op in READ_OPS else bit
    return _with_controls(graph, controls)


def with_waits_of_constants(graph: Graph) -> Graph:
    """Copies a constant's control edges to its readers, since an identity may do without the constant.

    In a `tf.control_dependencies` block, the constants are often the only nodes that get the edges.
    """
    if not any(node.controls and node.outputs and node.output.contents is not None for node in graph.nodes):
        return graph
    controls: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        inherited = [c for x in node.inputs if x.contents is not None for c in controls[x.node]]
        controls[node] = list(dict.fromkeys((*node.controls, *inherited)))
    return _with_controls(graph, controls)


def _with_controls(graph: Graph, controls: dict[Node, list[Node]]) -> Graph:
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        rewriter.controls = tuple(new for old in controls[node] for new in rewriter.stand_ins[old])
        return None

    return rewriter.run(visit)
