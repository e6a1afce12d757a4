"""Gathers the nodes of an uncompiled graph into islands, each of which becomes one compiled call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tf_xopt.graph.builder import NodeBuilder
from tf_xopt.graph.ir import EXTENTS, MUST_COMPILE, PARAMETER, Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Rewriter

CONSTANTS = ("Const", EXTENTS)  # each island that reads one has its own


@dataclass(eq=False)
class Island:
    device: str
    level: int  # an island needs only those of lower levels
    nodes: list[Node] = field(default_factory=list)


def islands_of(
    graph: Graph, stays_outside: Callable[[Node], bool], by_device: bool, floors: Mapping[Node, int]
) -> list[Island]:
    """Each op goes in the earliest island on its device that comes after all it needs, and its floor."""
    places: dict[Node, tuple[int, str | None]] = {}
    members = defaultdict(list)
    for node in graph.nodes:
        is_outside = stays_outside(node) or (node.op in CONSTANTS and not node.controls)
        device = None if is_outside else node.device if by_device else ""
        before = (places[p] for p in node.predecessors)
        level = max([floors.get(node, 0), *(level + (other != device) for level, other in before)])
        places[node] = level, device
        if device is not None:
            members[level, device].append(node)
    return [Island(device, level, nodes) for (level, device), nodes in members.items()]


def with_calls(graph: Graph, home: Mapping[Node, Island], is_copied: Callable[[Value], bool]) -> Graph:
    """A value that `is_copied` is computed again in each island that reads it, and not handed over."""

    def contents(island: Island) -> list[Node]:
        copied = post_order(island.nodes, lambda node: [x.node for x in node.inputs if is_copied(x)])
        return sorted(copied, key=graph.positions.__getitem__)

    def steps_before(step: Node | Island) -> list[Node | Island]:
        nodes = contents(step) if isinstance(step, Island) else [step]
        inside = set(nodes)
        return [home.get(p, p) for node in nodes for p in node.predecessors if p not in inside]

    steps = post_order((home.get(node, node) for node in graph.nodes), steps_before)
    members = {step: contents(step) if isinstance(step, Island) else [step] for step in steps}
    crossing = set(graph.outputs)
    for nodes in members.values():
        inside = set(nodes)
        crossing.update(x for node in nodes for x in node.inputs if x.node not in inside)
    rewriter = Rewriter(graph)
    for step, nodes in members.items():
        if isinstance(step, Island):
            _call(rewriter, step, nodes, crossing)
        elif step.op != PARAMETER:
            rewriter.stand_for(step)
            rewriter.replace(step, rewriter.copy(step, [rewriter.values[x] for x in step.inputs]))
    return rewriter.result()


def _call(rewriter: Rewriter, island: Island, nodes: list[Node], crossing: set[Value]) -> None:
    inner, inside = NodeBuilder(), set(nodes)
    operands = list(dict.fromkeys(x for node in nodes for x in node.inputs if x.node not in inside))
    values = {x: inner.parameter(x.type) for x in operands}
    copies: dict[Node, Node] = {}
    for node in nodes:
        inner.controls = tuple(copies[source] for source in node.controls if source in inside)
        copies[node] = inner.copy(node, [values[x] for x in node.inputs])
        copies[node].device = ""
        values.update(zip(node.outputs, copies[node].outputs))
    results = [value for node in island.nodes for value in node.outputs if value in crossing]
    effects = [copies[node] for node in island.nodes if not node.is_pure]
    body = inner.finish(
        "compiled", [values[value] for value in results], effects, {MUST_COMPILE: True, "_noinline": True}
    )
    waits = (
        new for node in nodes for old in node.controls if old not in inside for new in rewriter.stand_ins[old]
    )
    rewriter.origin, rewriter.device, rewriter.controls = (
        nodes[-1].origin,
        island.device,
        tuple(dict.fromkeys(waits)),
    )
    call = rewriter.add(
        "PartitionedCall",
        [rewriter.values[x] for x in operands],
        [value.type for value in results],
        f=body,
        Tout=tuple(value.dtype for value in results),
        **{MUST_COMPILE: True},
    )
    rewriter.values.update(zip(results, call.outputs))
    rewriter.stand_ins.update(dict.fromkeys(island.nodes, (call,)))
