"""Ways to order a graph's nodes for low peak memory. The three that have names follow those in XLA."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from tf_xopt.cost.heap import Heap
from tf_xopt.cost.updates import Update, updates_in
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.rules import traits

WRITTEN = "written"  # the name of a scheduler that the options do not offer
_SCALAR_BYTES = 64


def _roots(graph: Graph) -> list[Node]:
    return [*(value.node for value in (*graph.parameters, *graph.outputs)), *graph.effects]


def post_order_schedule(graph: Graph, heap: Heap) -> list[Node]:
    """Each operand in turn, then the op."""
    return post_order(_roots(graph), lambda node: node.predecessors)


def depth_first_schedule(graph: Graph, heap: Heap) -> list[Node]:
    """Like post-order, but first the operand that needs most memory beyond what it leaves behind."""
    need: dict[Node, int] = {}
    left: dict[Node, int] = {}

    def by_need(nodes: list[Node]) -> list[Node]:
        return sorted(dict.fromkeys(nodes), key=lambda node: left[node] - need[node])

    for node in graph.nodes:
        held = peak = 0
        for operand in by_need(node.predecessors):
            peak = max(peak, held + need[operand])
            held += left[operand]
        need[node] = max(peak, held + heap.demand[node])
        left[node] = held if heap.is_view(node) else sum(heap.sizes[value] for value in node.outputs)
    return post_order(by_need(_roots(graph)), lambda node: by_need(node.predecessors))


def list_schedule(graph: Graph, heap: Heap) -> list[Node]:
    """Greedy: of the ops that are ready, the one that frees most beyond what it takes."""
    readers = Counter(value for node in graph.nodes for value in set(node.inputs))
    readers.update(graph.outputs)
    waiting = {node: len(set(node.predecessors)) for node in graph.nodes}
    successors = defaultdict(list)
    for node in graph.nodes:
        for predecessor in dict.fromkeys(node.predecessors):
            successors[predecessor].append(node)
    # A view holds on to its operands until it has been read itself.
    weight: dict[Value, int] = {}
    for value, size in heap.sizes.items():
        weight[value] = size + sum(weight[x] for x in set(heap.views.get(value, ())) if readers[x] == 1)
    order: list[Node] = []
    done: set[Node] = set()
    ready: list[tuple[int, int, int, int]] = []

    def offer(node: Node) -> None:
        freed = sum(weight[value] for value in set(node.inputs) if readers[value] == 1)
        taken = sum(weight[value] for value in node.outputs)
        # Among equals, take what most ops wait for, and then what became ready last.
        heapq.heappush(ready, (taken - freed, -len(successors[node]), -len(order), graph.positions[node]))

    for node in graph.nodes:
        if not waiting[node]:
            offer(node)
    while ready:
        node = graph.nodes[heapq.heappop(ready)[-1]]
        if node in done:
            continue
        done.add(node)
        order.append(node)
        for value in dict.fromkeys(node.inputs):
            readers[value] -= 1
            if readers[value] == 1:
                for reader in graph.consumers[value]:
                    if reader not in done and not waiting[reader]:
                        offer(reader)
        for successor in successors[node]:
            waiting[successor] -= 1
            if not waiting[successor]:
                offer(successor)
    return order


def written_order(graph: Graph, heap: Heap) -> list[Node]:
    """As written, but what serves only one effect or output comes as soon as the tensors that it shares do.

    So a weight is updated once its gradient is whole, and its old value has been read.
    """
    # An output's last alias only waits for the effects.
    nodes = [n for n in graph.nodes if not (n.controls and heap.is_view(n) and not graph.consumers[n.output])]
    ends: dict[Node, Node | None] = {}  # for each node the one end that it leads to, or None if it is shared
    for node in reversed(nodes):
        end = ends.setdefault(node, node)
        for earlier in node.predecessors:
            ends[earlier] = end if ends.get(earlier, end) is end else None
    positions = graph.positions
    ready = {
        u.write: max(map(positions.__getitem__, u.readers)) for u in _without_own_reads(graph, heap, ends)
    }
    for node in nodes:
        is_tensor = not (ends[node] or traits.is_free(node)) and any(
            x.nbytes > _SCALAR_BYTES for x in node.outputs
        )
        latest = max((ready.get(earlier, -1) for earlier in node.predecessors), default=-1)
        ready[node] = positions[node] if is_tensor else max(latest, ready.get(node, -1))

    def place(node: Node) -> float:
        end = ends.get(node)
        return min(positions[node], ready[end] + 0.5) if end else positions[node]

    return post_order(sorted(graph.nodes, key=place), lambda node: node.predecessors)


def _without_own_reads(graph: Graph, heap: Heap, ends: Mapping[Node, Node | None]) -> Iterator[Update]:
    """The updates of variables, each with the readers that do not lead to it alone."""
    for update in heap.updates if heap.backend.is_compiled else updates_in(graph.nodes, heap.views):
        own = ends[update.write] or update.write
        if readers := [
            node for node in update.readers if ends.get(node) is not own and node is not update.write
        ]:
            yield update._replace(readers=readers)


SCHEDULERS: Mapping[str, Callable[[Graph, Heap], list[Node]]] = {
    "list": list_schedule,
    "dfs": depth_first_schedule,
    "post-order": post_order_schedule,
}


def schedule(graph: Graph, heap: Heap, scheduler: str) -> list[Node]:
    """The order from the named scheduler, or from whichever gives the lowest peak."""
    if scheduler == WRITTEN:
        return written_order(graph, heap)
    if scheduler != "best":
        return SCHEDULERS[scheduler](graph, heap)
    orders = (run(graph, heap) for run in (*SCHEDULERS.values(), written_order))
    return min(orders, key=lambda order: heap.simulate(order).peak + _copied_bytes(order, heap))


def _copied_bytes(order: list[Node], heap: Heap) -> int:
    """Of the variables that are updated before their old value has been read."""
    places = {node: place for place, node in enumerate(order)} if heap.updates else {}
    return sum(u.nbytes for u in heap.updates if any(places.get(n, 0) > places[u.write] for n in u.readers))
