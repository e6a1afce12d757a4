"""The memory model: live bytes over an order of a graph's nodes. The back end says what each op stores."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.cost import hoisting
from tf_xopt.cost.hoisting import Hoisted
from tf_xopt.cost.updates import bytes_held, copies_on_access, unawaited_readers, updates_in
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.graph.loops import is_users_loop, unchanging
from tf_xopt.graph.memo import per_graph
from tf_xopt.graph.stacks import NEW_LISTS, items_made
from tf_xopt.rules import Kind, kind_of, traits

# An allocation below this share of a graph's largest cannot matter to its schedule.
_HEAVY_SHARE = 1 / 64
_MOST_DONORS = 8
_MOVES = 10  # a variable that every trip of a loop copies leaves holes in up to this many places

Waits = Mapping[Node, Sequence[Node]]  # for some nodes, those that they are made to wait for


class Footprint(NamedTuple):
    """The bytes that a node takes beyond its operands and results."""

    working: int = 0  # while it runs
    library: int = 0  # from libraries and the allocator. They stay resident, and later nodes reuse them
    hoisted: tuple[Hoisted, ...] = ()  # the part of a loop's working bytes that may be there long before it
    made: frozenset[int] = frozenset()  # the sizes of the new buffers that its nested graphs take

    @property
    def total(self) -> int:
        return self.working + self.library

    @staticmethod
    def of(node: Node, backend: Backend) -> Footprint:
        if not (subgraphs := node.subgraphs):
            return Footprint(backend.scratch_bytes(node), backend.library_bytes(node))
        heaps = [heap_of(g, backend.inside(node, g), g is node.attrs.get("body")) for g in subgraphs]
        parts = [
            Footprint.around(h.expected().peak, h.library, h.backend == backend, h.hoisted, h.made)
            for h in heaps
        ]
        whole = Footprint.of_any(parts, backend.concurrent_trips(node)).run_by(node, backend)
        return whole.repeated(
            (size for heap in heaps for size in heap.tensor_sizes), node.trips or 0, backend
        )

    @staticmethod
    def around(
        peak: int, library: int, is_same_backend: bool, hoisted: tuple[Hoisted, ...], made: frozenset[int]
    ) -> Footprint:
        """For running a nested graph. A compiled call from an uncompiled graph gives all its memory back."""
        return Footprint(peak - library, library, hoisted, made) if is_same_backend else Footprint(peak)

    @staticmethod
    def of_any(parts: Sequence[Footprint], at_once: int = 1) -> Footprint:
        """For running any of these, this many at a time."""
        working, library, hoisted, made = zip(*parts)
        return Footprint(at_once * max(working), max(library), sum(hoisted, ()), frozenset().union(*made))

    def run_by(self, node: Node, backend: Backend) -> Footprint:
        """With what the allocator wastes if these are the nested graphs of a user's loop."""
        waste = backend.users_churn_bytes(node, self.made) if is_users_loop(node) else 0
        return self._replace(library=max(self.library, waste))

    def on_share(self, share: float) -> Footprint:
        """If every tensor is cut to this share of its size."""
        made = frozenset(int(share * size) for size in self.made)
        return Footprint(int(share * self.working), int(share * self.library), made=made)

    def repeated(self, tensor_sizes: Iterable[int], trips: int, backend: Backend) -> Footprint:
        """With what the allocator wastes if every trip makes tensors of these sizes."""
        waste = [backend.churn_bytes(size, trips) for size in tensor_sizes] if trips else []
        return self._replace(library=max([self.library, *waste]))


@dataclass
class Simulation:
    order: Sequence[Node]
    live: list[int]  # bytes while each node runs, its nested graphs and scratch space included

    @property
    def peak(self) -> int:
        return max(self.live, default=0)

    @property
    def peak_step(self) -> int:
        return self.live.index(self.peak)

    def add(self, by_step: Iterable[int]) -> None:
        self.live = [live + more for live, more in zip(self.live, by_step)]


class Heap:
    """The memory behaviour of one graph on one back end.

    Parameters, constants, variables and outputs do not count. A loop's body is different in that its outputs
    count, unless they take over the memory of the state that they replace. `footprints` overrides what some
    nodes take. `is_trip` is for the trip of a planned loop, which has no state yet.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        is_loop_body: bool,
        footprints: Mapping[Node, Footprint] | None = None,
        is_trip: bool = False,
    ) -> None:
        self._nodes, self.backend = graph.nodes, backend
        self._hoisted = backend.hoisted(graph) if is_loop_body else []
        self._sources = unchanging(graph) if is_loop_body and backend.is_compiled else {}
        self._outputs = [*graph.outputs, *self._hoisted]
        self.views = backend.views(graph.nodes, set(self._outputs))
        self.updates = updates_in(graph.nodes, self.views, backend.is_compiled)
        self.rearranged = {node: x for node in graph.nodes if (x := backend.rearranged_operand(node))}
        self._state = graph.parameters if is_loop_body else []
        free = {*self.views, *(() if is_loop_body else self._returned())}
        self.sizes = {  # of each value's own buffer
            value: 0 if node.op in traits.GIVEN or value in free else value.nbytes
            for node in graph.nodes
            for value in node.outputs
        }
        for node in graph.nodes:
            if node.op in NEW_LISTS:  # whatever fills the list takes its buffer over
                self.sizes[node.output] += backend.header_bytes(items_made(node))
        self._copies = {} if backend.is_compiled else copies_on_access(graph.nodes)  # while each node runs
        for read in [node for node in self._copies if node.op in traits.GIVEN]:
            self.sizes[read.output] = self._copies.pop(read) * (read.output not in free)
        shared = backend.never_overwritten(graph.nodes)
        # For each node, the results that need a buffer, each with those that it may take over.
        self._allocations = {
            node: [(value, self._donors(value, shared)) for value in node.outputs if self.sizes[value]]
            for node in graph.nodes
        }
        fresh = list(self._fresh_sizes(graph))
        self._fresh = frozenset(fresh)
        self._waste = backend.waste_bytes([*fresh, *self._copies.values()])
        if self._state:
            self._waste += sum(backend.churn_bytes(size, _MOVES) for size in self._copies.values())
        if is_loop_body or is_trip:
            self._waste += backend.rerun_waste_bytes(graph.nodes, self.tensor_sizes)
        # Replicas each have the limit to themselves. An op on none of their devices counts for all.
        self.devices = backend.separate_memories(graph)
        known = footprints or {}
        self._set_footprints(
            {
                node: _NOTHING if node.op in traits.GIVEN else known.get(node) or Footprint.of(node, backend)
                for node in graph.nodes
            }
        )

    def with_footprints(self, footprints: Mapping[Node, Footprint]) -> Heap:
        other = copy.copy(self)
        other._set_footprints({**self.footprints, **footprints})
        return other

    def _set_footprints(self, footprints: dict[Node, Footprint]) -> None:
        self.footprints = footprints
        self.library = max((footprint.library for footprint in footprints.values()), default=0)
        self.library += self.backend.hole_bytes((node, each.library) for node, each in footprints.items())
        # The holes of a loop's body and those of a loop inside it arise in turn, and pin each other.
        self.library = self.library + self._waste if self._state else max(self.library, self._waste)
        self._working = {node: each.working + self._copies.get(node, 0) for node, each in footprints.items()}
        self.demand = dict(self._working)  # with its results
        for value, size in self.sizes.items():
            self.demand[value.node] += size
        self.heavy_from = max(1, _HEAVY_SHARE * max(self.demand.values(), default=0))
        self._from_loops = [(node, x) for node, each in footprints.items() for x in each.hoisted]
        self._expected: Simulation | None = None

    @property
    def hoisted(self) -> tuple[Hoisted, ...]:
        """What the back end makes outside the loop, if this is its body."""
        sizes = {x: self.sizes[x] for x in self._hoisted if x.dtype.is_plain}
        return tuple(hoisting.out_of_body(sizes, self._from_loops, self._sources)) if self._sources else ()

    @property
    def made(self) -> frozenset[int]:
        """The sizes of the new buffers that it takes, with those of its nested graphs."""
        return self._fresh.union(*(each.made for each in self.footprints.values() if each.made))

    @cached_property
    def tensor_sizes(self) -> frozenset[int]:
        """Those of the buffers that it allocates, lists aside."""
        return frozenset(size for value, size in self.sizes.items() if size and value.dtype.is_plain)

    def is_view(self, node: Node) -> bool:
        return bool(node.outputs) and node.outputs[0] in self.views and node.op not in traits.LOOP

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
        last_use, working = self.last_uses(order), self._working
        owned = dict.fromkeys(self._state, 0)  # buffers that the graph may write to, with what each costs
        freed_after: dict[int, list[Value]] = {}
        total, live = self.library, []
        for step, node in enumerate(order):
            for value, donors in self._allocations[node] if node.device not in ignored_devices else ():
                for donor in donors:
                    if donor in owned and last_use[donor] == step:
                        owned[value] = owned.pop(donor)
                        break
                else:
                    owned[value] = self.sizes[value]
                    total += owned[value]
                freed_after.setdefault(last_use[value], []).append(value)
            live.append(total + working[node])
            for value in freed_after.get(step, ()):
                total -= owned.pop(value, 0)
        return live

    def expected(self) -> Simulation:
        """What the back end may do if left to itself."""
        if self._expected is None:
            self._expected = self.eager(self._nodes, {})
        return self._expected

    def eager(self, nodes: Sequence[Node], waits: Waits) -> Simulation:
        """Starts every op as soon as its operands are there, and what it `waits` for has run.

        Back ends fuse or skip small ops, so this is the worse of counting each as a step, and as none.
        """
        levels: dict[Node, tuple[int, int]] = {}
        sizes, awaited = self.sizes, self.backend.awaited
        for node in nodes:
            of_all = of_heavy = 0
            for earlier in (*awaited(node), *waits[node]) if node in waits else awaited(node):
                a, b = levels[earlier]
                of_all, of_heavy = a if a > of_all else of_all, b if b > of_heavy else of_heavy
            if not self.is_view(node):
                of_all += 1
                of_heavy += max([self.demand[node], *[sizes[x] for x in node.inputs]]) >= self.heavy_from
            levels[node] = of_all, of_heavy
        runs = [self.simulate(sorted(nodes, key=lambda node: levels[node][i])) for i in (0, 1)]
        siblings = self.backend.sibling_bytes(nodes, waits)
        early = [(node, x) for node, x in self.rearranged.items() if node not in waits]
        copied = list(unawaited_readers(self.updates, nodes, awaited, waits))
        for run in runs:
            if siblings:
                run.add(siblings.get(node, 0) for node in run.order)
            if early:
                run.add(self._early_copies(run.order, early))
            if self._from_loops:
                run.add(hoisting.bytes_outside(run.order, self._from_loops, self._sources))
            if copied:
                run.add(bytes_held(copied, run.order, self.backend.is_compiled))
        return max(runs, key=lambda simulation: simulation.peak)

    def _early_copies(self, order: Sequence[Node], copies: Iterable[tuple[Node, Value]]) -> Iterable[int]:
        """A rearranged operand is held twice, from when it is made until it is last read as it is."""
        steps = {node: step for step, node in enumerate(order)}
        last_read = {
            traits.behind_aliases(x): step
            for step, node in enumerate(order)
            for x in node.inputs
            if x is not self.rearranged.get(node)
        }
        changes = [0] * (len(order) + 1)
        for node, operand in copies:
            start = steps[(x := traits.behind_aliases(operand)).node] + 1
            end = steps[node] if x.op in traits.GIVEN else min(steps[node], last_read.get(x, 0) + 1)
            if start < end:
                changes[start] += x.nbytes
                changes[end] -= x.nbytes
        return accumulate(changes)

    def least_peak(self) -> int:
        """No order takes less. It is what must be live at one node: made before it, and read after it."""
        run = self.expected()
        depths: dict[Node, int] = {}
        for node in self._nodes:
            depths[node] = 1 + max((depths[x.node] for x in node.inputs), default=0)
        spine = [max(depths, key=depths.__getitem__)]
        while spine[-1].inputs:
            spine.append(max((x.node for x in spine[-1].inputs), key=depths.__getitem__))
        pivot = max(spine, key=dict(zip(run.order, run.live)).__getitem__)
        before, after = set(post_order([pivot], lambda node: [x.node for x in node.inputs])), {pivot}
        for node in self._nodes:
            if any(x.node in after for x in node.inputs):
                after.add(node)
        read = (x for node in after for x in node.inputs if x.node in before)
        return sum(self.sizes[x] for x in post_order(read, lambda value: self.views.get(value, ())))

    def live_at_peak(self, run: Simulation) -> list[Value]:
        """Those with a buffer of their own."""
        step, last_use = run.peak_step, self.last_uses(run.order)
        made = (value for node in run.order[: step + 1] for value in node.outputs)
        return [value for value in made if self.sizes[value] and last_use[value] >= step]

    def last_uses(self, order: Sequence[Node]) -> dict[Value, int]:
        """The step after which each value is dead. A view keeps its sources alive."""
        last, views = dict.fromkeys(self._outputs, len(order)), self.views
        for step in range(len(order) - 1, -1, -1):
            node = order[step]
            for value in node.outputs:
                until = last.setdefault(value, step)
                for source in views.get(value, ()):
                    if last.get(source, -1) < until:
                        last[source] = until
            for value in node.inputs:
                last.setdefault(value, step)
        return last

    def _donors(self, value: Value, shared: set[Value]) -> list[Value]:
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
        while candidates and len(donors) < _MOST_DONORS:
            x = candidates.pop()
            if x.nbytes == value.nbytes or node.op in traits.UPDATE:
                if not is_elementwise or shared.isdisjoint((x, value)):
                    donors.append(x)
                candidates.extend(self.views.get(x, ()))
        return donors

    def _fresh_sizes(self, graph: Graph) -> Iterable[int]:
        """Of the results that may not take over another's buffer. A loop's body runs at least twice."""
        replaced = set(self._state).difference(graph.outputs)
        for allocations in self._allocations.values():
            for value, donors in allocations:
                if not any((self.sizes[x] or x in replaced) and len(graph.consumers[x]) == 1 for x in donors):
                    yield from [self.sizes[value]] * (2 if self._state else 1)

    def _returned(self) -> set[Value]:
        """Values that end up as an output or in a variable, with the buffers that they grow in."""
        returned = {*self._outputs, *self._written_in_place()}
        for node in reversed(self._nodes):
            if node.op in traits.ALIAS or self.backend.grows_in_place(node):
                returned.update(x for x, result in zip(node.inputs, node.outputs) if result in returned)
        return returned

    def _written_in_place(self) -> Iterable[Value]:
        """The new values of variables that need no buffer beside the old ones."""
        readers = {update.write: update.readers for update in self.updates}
        for write in self._nodes if self.backend.is_compiled else ():
            if write.op in traits.WRITES_VARIABLE:
                maker = traits.behind_aliases(write.inputs[1]).node
                if kind_of(maker) is Kind.ELEMENTWISE or maker not in readers.get(write, ()):
                    yield write.inputs[1]


_NOTHING = Footprint()
_remembered = per_graph(Heap)


def heap_of(graph: Graph, backend: Backend, is_loop_body: bool = False) -> Heap:
    return _remembered(graph, backend, is_loop_body)


def nested_heaps(node: Node, backend: Backend) -> list[Heap]:
    return [heap_of(g, backend.inside(node, g), g is node.attrs.get("body")) for g in node.subgraphs]


def peak_bytes(graph: Graph, backend: Backend) -> int:
    return heap_of(graph, backend).expected().peak
