"""The heap simulator: live bytes over a schedule."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tf_xopt.backends import Backend
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.rules import Kind, kind_of, traits

# An allocation below this share of a graph's largest cannot matter to its schedule.
_HEAVY_SHARE = 1 / 64


@dataclass
class Simulation:
    order: Sequence[Node]
    live: list[int]  # bytes while each node runs, its nested graphs and scratch space included

    @property
    def peak(self) -> int:
        return max(self.live, default=0)


class Heap:
    """The memory behaviour of one graph on one backend.

    Parameters, constants, variables and outputs do not count. A loop's body is different in that
    its outputs count, unless they take over the memory of the state that they replace.
    """

    def __init__(self, graph: Graph, backend: Backend, is_loop_body: bool) -> None:
        self._nodes, self._outputs, self.backend = graph.nodes, graph.outputs, backend
        self.views = backend.views(graph.nodes, set(graph.outputs))
        self._tied = backend.never_overwritten(graph.nodes)
        self._state = set(graph.parameters) if is_loop_body else set()
        returned = set() if is_loop_body else self._returned()
        self.sizes = {
            value: 0 if node.op in traits.GIVEN or value in self.views or value in returned else value.nbytes
            for node in graph.nodes
            for value in node.outputs
        }
        self.working = {node: _working_bytes(node, backend) for node in graph.nodes}
        # Buffers stay resident once used, so what libraries and the allocator take adds to their peak.
        self.library = max((library_bytes(node, backend) for node in graph.nodes), default=0)
        self.demand = {n: self.working[n] + sum([self.sizes[v] for v in n.outputs]) for n in graph.nodes}
        self.heavy_from = max(1, _HEAVY_SHARE * max(self.demand.values(), default=0))
        # Replicas each have the limit to themselves. An op on none of their devices counts for all.
        self.devices = backend.separate_memories(graph)
        self._expected: Simulation | None = None

    def is_view(self, node: Node) -> bool:
        return bool(node.outputs) and not node.subgraphs and node.outputs[0] in self.views

    def simulate(self, order: Sequence[Node]) -> Simulation:
        if len(self.devices) < 2:
            return Simulation(order, self._live(order))
        runs = {device: self._live(order, self.devices - {device}) for device in self.devices}
        live = [
            runs[node.device][step] if node.device in runs else max(run[step] for run in runs.values())
            for step, node in enumerate(order)
        ]
        return Simulation(order, live)

    def _live(self, order: Sequence[Node], ignored_devices: Container[str] = ()) -> list[int]:
        last_use = self.last_uses(order)
        held = dict.fromkeys(self._state, 0)  # buffers that the graph may write to, with what each costs
        freed_after: list[list[Value]] = [[] for _ in range(len(order) + 1)]
        total, live = self.library, []
        for step, node in enumerate(order):
            for value in node.outputs:
                if not self.sizes[value] or node.device in ignored_devices:
                    continue
                donors = (x for x in self._donors(value) if x in held and last_use[x] == step)
                donor = next(donors, None)
                if donor is None:
                    held[value] = self.sizes[value]
                    total += held[value]
                else:
                    held[value] = held.pop(donor)
                freed_after[last_use[value]].append(value)
            live.append(total + self.working[node])
            total -= sum([held.pop(value, 0) for value in freed_after[step]])
        return live

    def expected(self) -> Simulation:
        """What the back end may do if left to itself: start every op as soon as it can.

        Both back ends fuse or skip small ops, so this tries counting them as a step and as none.
        On a GPU, XLA also runs reductions together if nothing holds them apart.
        """
        if self._expected is None:
            runs = [self.simulate(self._eager_order(least)) for least in (0, self.heavy_from)]
            if siblings := self.backend.sibling_bytes(self._nodes):
                for run in runs:
                    run.live = [live + siblings.get(node, 0) for node, live in zip(run.order, run.live)]
            self._expected = max(runs, key=lambda simulation: simulation.peak)
        return self._expected

    def last_uses(self, order: Sequence[Node]) -> dict[Value, int]:
        last = dict.fromkeys(self._outputs, len(order))
        for step in range(len(order) - 1, -1, -1):
            node = order[step]
            for value in node.outputs:
                until = last.setdefault(value, step)
                for source in self.views.get(value, ()):
                    last[source] = max(until, last.get(source, 0))
            for value in node.inputs:
                last.setdefault(value, step)
        return last

    def _eager_order(self, least: float) -> list[Node]:
        level: dict[Node, int] = {}
        for node in self._nodes:
            before = self.backend.awaited(node)
            weight = max(self.demand[node], *[self.sizes[x] for x in node.inputs], 0)
            level[node] = max([level[p] for p in before], default=0) + (
                weight >= least and not self.is_view(node)
            )
        return sorted(self._nodes, key=level.__getitem__)

    def _donors(self, value: Value) -> list[Value]:
        """Buffers that a result can be written over, if nothing reads them later."""
        node, is_elementwise = value.node, False
        if node.op in traits.UPDATE:
            candidates = [node.inputs[0]] if value.index == 0 else []
        elif node.op in traits.LOOP:
            candidates = [node.inputs[value.index]]
        else:
            is_elementwise = kind_of(node) is Kind.ELEMENTWISE
            candidates = list(node.inputs) if is_elementwise else []
        donors: list[Value] = []
        while candidates and len(donors) < 8:
            x = candidates.pop()
            if x.nbytes == value.nbytes or node.op in traits.UPDATE:
                sources = self.views.get(x)
                if not is_elementwise or self._tied.isdisjoint((x, value)):
                    donors.append(x)
                candidates.extend(sources or ())
        return donors

    def _returned(self) -> set[Value]:
        """Values that end up as an output or in a variable, with the buffers that they grow in."""
        returned = {*self._outputs, *(n.inputs[1] for n in self._nodes if n.op in traits.WRITES_VARIABLE)}
        for node in reversed(self._nodes):
            grows = self.backend.grows_in_place(node)
            if grows or node.op in traits.ALIAS:
                returned.update(x for x, result in zip(node.inputs, node.outputs) if result in returned)
        return returned


_heaps: WeakKeyDictionary[Graph, dict[tuple[Backend, bool], Heap]] = WeakKeyDictionary()


def heap_of(graph: Graph, backend: Backend, is_loop_body: bool = False) -> Heap:
    known = _heaps.setdefault(graph, {})
    if (backend, is_loop_body) not in known:
        known[backend, is_loop_body] = Heap(graph, backend, is_loop_body)
    return known[backend, is_loop_body]


def nested_heaps(node: Node, backend: Backend) -> list[Heap]:
    return [heap_of(g, backend.inside(node, g), g is node.attrs.get("body")) for g in node.subgraphs]


def peak_bytes(graph: Graph, backend: Backend) -> int:
    return heap_of(graph, backend).expected().peak


def _working_bytes(node: Node, backend: Backend) -> int:
    if not node.subgraphs:
        return backend.scratch_bytes(node)
    overlapping = backend.concurrent_trips(node)
    heaps = nested_heaps(node, backend)
    return overlapping * max(heap.expected().peak - _passed_up(heap, backend) for heap in heaps)


def library_bytes(node: Node, backend: Backend) -> int:
    if not node.subgraphs:
        return backend.library_bytes(node)
    heaps = nested_heaps(node, backend)
    sizes = [n for heap in heaps if node.trips for v, n in heap.sizes.items() if v.dtype.is_plain]
    wasted = [backend.churn_bytes(size, node.trips or 0) for size in sizes]
    return max([*wasted, *(_passed_up(heap, backend) for heap in heaps)])


def _passed_up(nested: Heap, backend: Backend) -> int:
    """A compiled call from an uncompiled graph gives all of its memory back."""
    return nested.library if nested.backend == backend else 0
