"""Holds the ops in an order that keeps memory low, where the back end's own order might not."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from tf_xopt.backends import Backend
from tf_xopt.cost import schedulers
from tf_xopt.cost.heap import Heap, heap_of, nested_heaps, peak_bytes
from tf_xopt.graph.ir import WHILE_OPS, Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter, map_subgraphs
from tf_xopt.passes.context import Context
from tf_xopt.sizes import format_size


def run(graph: Graph, context: Context) -> Graph:
    backend = context.backend
    ordered = arranged(graph, context, backend.usable(context.limit))
    if ordered is not graph:
        how = "data dependencies" if backend.is_compiled else "control edges"
        before, after = (format_size(peak_bytes(g, backend)) for g in (graph, ordered))
        context.rewrote(f"fixed the order of the ops with {how}: predicted peak {before} -> {after}")
    return ordered


def arranged(graph: Graph, context: Context, budget: float) -> Graph:
    """The graph with its order fixed, if that is needed to stay within the budget or was asked for."""
    backend = context.backend
    heap = heap_of(graph, backend)
    # XLA's order is predictable. The executor's depends on timing, so it must fit in any order.
    unheld = heap.expected().peak if backend.is_compiled else _total_bytes(heap)
    if "schedule" not in context.enabled or (unheld <= budget and not context.options.HasField("scheduler")):
        return graph
    # A stored graph also has initialisers and training steps, which its outputs must never wait for.
    apart = set(graph.nodes) - set(replace(graph, effects=[]).pruned().nodes) if context.is_stored else set()
    held = _hold(graph, backend, context.options.scheduler, False, apart)
    return graph if backend.is_compiled and peak_bytes(held, backend) >= unheld else held


def _total_bytes(heap: Heap) -> int:
    totals: Counter[str] = Counter()
    for node, demand in heap.demand.items():
        inner = [nested for nested in nested_heaps(node, heap.backend) if not nested.backend.is_compiled]
        overlapping = max(map(_total_bytes, inner), default=0) * node.attrs.get("parallel_iterations", 1)
        totals[node.device if node.device in heap.devices else ""] += demand + overlapping
    return totals.pop("", 0) + max(totals.values(), default=0)


def _hold(
    graph: Graph, backend: Backend, scheduler: str, is_loop_body: bool, apart: Container[Node] = ()
) -> Graph:
    graph = map_subgraphs(
        graph,
        lambda node, sub: _hold(sub, backend.inside(node, sub), scheduler, sub is node.attrs.get("body")),
    )
    heap = heap_of(graph, backend, is_loop_body)
    order = schedulers.schedule(graph, heap, scheduler)
    if backend.is_compiled and heap.simulate(order).peak >= heap.expected().peak:
        return graph
    waits: dict[Node, list[Node]] = {}
    for device in sorted(heap.devices) or [""]:
        others = heap.devices - {device}
        together = [node for node in order if node.device not in others and node not in apart]
        for node, earlier in _waits(together, heap).items():
            waits.setdefault(node, []).extend(earlier)
    if not waits and not any(node.op in WHILE_OPS for node in order):
        return graph
    rewriter = Rewriter(replace(graph, nodes=order))

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        earlier = [new for old in waits.get(node, ()) for new in rewriter.stand_ins[old]]
        return backend.held(rewriter, node, inputs, earlier)

    return rewriter.run(visit)


def _waits(order: Sequence[Node], heap: Heap) -> dict[Node, list[Node]]:
    """For each op that allocates much, the ops since the last such one that use much memory."""
    waits: dict[Node, list[Node]] = {}
    busy: dict[Node, None] = {}
    carriers: dict[Value, set[Node]] = {}  # light values, with the busy ops that they already follow
    is_heavy: dict[Value, bool] = defaultdict(bool)
    for node in order:
        for value in node.outputs:
            is_heavy[value] = heap.sizes[value] >= heap.heavy_from or any(
                is_heavy[x] for x in heap.views.get(value, ())
            )
        followed = {p for x in node.inputs for p in (x.node, *carriers.get(x, ())) if p in busy}
        allocates = heap.demand[node] >= heap.heavy_from
        if not (allocates or any(is_heavy[x] for x in node.inputs)) or heap.is_view(node):
            carriers.update((value, followed) for value in node.outputs if followed)
            continue
        for predecessor in followed:
            del busy[predecessor]
        if allocates:
            if busy:
                waits[node] = list(busy)
            busy.clear()
        busy[node] = None
    return waits
