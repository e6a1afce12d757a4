"""Which results share a loop, and along which index.

A recipe is a value that is never stored: each tile of it is computed where it is needed. A sink
is an op that reads a recipe and whose result is stored. A loop starts from one sink and takes in
each later sink that can use the same tiles without waiting for the loop to finish.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tf_xopt.backends import Backend
from tf_xopt.graph.extents import common_divisor
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.passes.split.tasks import ROOT, Cut, Request, Task, Tasks, hull
from tf_xopt.rules import Kind, rule_for
from tf_xopt.rules.elementwise import ONCE

# After this many sinks in a row that could not join, a loop stops asking.
_MOST_REFUSALS = 64


@dataclass(eq=False)
class Loop:
    sinks: dict[Node, Task] = field(default_factory=dict)
    computed: dict[Request, Task] = field(default_factory=dict)  # any other tile is read from a stored value
    tasks: dict[Task, None] = field(default_factory=dict)
    # The one tile of each ONCE op's result that is computed. Smaller ones are sliced from it.
    hulls: dict[Value, Cut] = field(default_factory=dict)
    units: int = 0  # every axis that is cut has a multiple of this many positions
    # Sets of nodes, as bits: the sinks, what the loop waits for, and what waits for the loop.
    members: int = 0
    needs: int = 0
    followers: int = 0
    work: float = 0


@dataclass
class _Addition:
    """What it takes to compute one more sink in a loop."""

    sink: Task
    units: int
    hulls: dict[Value, Cut]
    computed: dict[Request, Task] = field(default_factory=dict)
    tasks: dict[Task, None] = field(default_factory=dict)
    needs: int = 0
    shares_a_recipe: bool = False
    work: float = 0
    repeated_work: float = 0  # on stored values, which are computed outside the loop as well


@dataclass
class Grouping:
    loops: list[Loop]
    recipes: set[Value]
    blocked: dict[Value, Node]  # values that must be stored after all, each with the op that needs it whole


class Grouper:
    """Groups the sinks of one graph. `large` holds every value that might become a recipe."""

    def __init__(self, graph: Graph, large: Collection[Value], backend: Backend, merges_loops: bool) -> None:
        self.tasks = Tasks()
        self._graph, self.backend, self._merges_loops = graph, backend, merges_loops
        self.bits: dict[Node, int] = {}
        self.ancestors: dict[Node, int] = {}
        for node in graph.nodes:
            if any(value in large for value in _touched(node)):
                self.bits[node] = 1 << len(self.bits)
            ancestors = self.bits.get(node, 0)
            for predecessor in node.predecessors:
                ancestors |= self.ancestors[predecessor]
            self.ancestors[node] = ancestors
        self.settled: list[Loop] = []

    def group(
        self, recipes: Iterable[Value], pinned: Mapping[Value, Value], seconds: Callable[[Loop], float]
    ) -> Grouping:
        """A pinned recipe is never made whole; if it would have to be, what it maps to is stored."""
        grouping = Grouping([], set(recipes), {})
        place = self._graph.positions.__getitem__
        readers = {node for value in grouping.recipes for node in self._graph.consumers[value]}
        readers.update(value.node for value in grouping.recipes)
        pending = sorted((n for n in readers if not grouping.recipes.issuperset(n.outputs)), key=place)
        while pending:
            first = pending.pop(0)
            if grouping.recipes.isdisjoint(_touched(first)):
                continue
            search = _Search(self, grouping, pinned, first)
            loops = search.loops(pending if self._merges_loops else [])
            if loops:
                best = min(loops, key=lambda loop: seconds(loop) * (1 + search.share_left(loop, pending)))
                grouping.loops.append(best)
                pending = [node for node in pending if node not in best.sinks]
                continue
            for obstacle in search.obstacles():
                value = smallest_form(self._graph, obstacle, grouping.recipes)[-1]
                grouping.recipes.discard(value)
                grouping.blocked[value] = search.blockers.get(obstacle, first)
                if value.node not in (
                    first,
                    *pending,
                    *(node for loop in grouping.loops for node in loop.sinks),
                ):
                    bisect.insort(pending, value.node, key=place)
            bisect.insort(pending, first, key=place)
        return grouping


class _Search:
    """Grows a loop from one sink, along each of its indices in turn."""

    def __init__(
        self, grouper: Grouper, grouping: Grouping, pinned: Mapping[Value, Value], first: Node
    ) -> None:
        self._grouper, self._recipes, self._pinned, self._first = grouper, grouping.recipes, pinned, first
        self._formed = [*grouper.settled, *grouping.loops]
        # Only a loop with a sink later than ours can come to wait for ours directly.
        self._open = [loop for loop in self._formed if loop.members > grouper.bits[first]]
        self.blockers: dict[Value, Node] = {}

    def loops(self, pending: Sequence[Node]) -> list[Loop]:
        for may_repeat in (False, True):
            starts = [self._addition(Loop(), task, may_repeat) for task in self._ways_to_cut(self._first)]
            loops = [self._grown(start, pending) for start in starts if start]
            if loops:
                return loops
        return []

    def obstacles(self) -> list[Value]:
        """The least to store so that the first sink can go ahead."""
        if self.blockers:
            return [min(self.blockers, key=lambda value: value.nbytes)]
        return [value for value in _touched(self._first) if value in self._recipes]

    def share_left(self, loop: Loop, pending: Sequence[Node]) -> float:
        """The work to compute, once more, what the sinks outside this loop need, against the loop's own."""
        left = [node for node in pending[: len(loop.sinks) + _MOST_REFUSALS] if node not in loop.sinks]
        nodes = post_order(left, lambda node: [value.node for value in node.inputs if value in self._recipes])
        return sum(map(self._work, nodes)) / loop.work

    def _work(self, node: Node) -> float:
        backend = self._grouper.backend
        return backend.arithmetic_seconds(node) + backend.profile.cached_byte * sum(
            v.nbytes for v in node.outputs
        )

    def _ways_to_cut(self, sink: Node) -> list[Task]:
        rule = rule_for(sink)
        assert rule is not None
        on_recipes = {
            label
            for value, labels in (*zip(sink.inputs, rule.operands), *zip(sink.outputs, rule.results))
            if value in self._recipes
            for label in labels
            if label is not None
        }
        return [Task(sink, ((label, ROOT),)) for label in sorted(on_recipes)]

    def _grown(self, start: _Addition, pending: Sequence[Node]) -> Loop:
        loop = Loop()
        self._add(loop, start)
        refusals = 0
        for sink in pending:
            additions = (self._addition(loop, task, may_repeat=False) for task in self._ways_to_cut(sink))
            useful = [a for a in additions if a and a.shares_a_recipe and a.repeated_work <= loop.work]
            if useful and self._add(loop, min(useful, key=lambda a: a.work)):
                refusals = 0
            elif (refusals := refusals + 1) > _MOST_REFUSALS:
                break
        return loop

    def _add(self, loop: Loop, addition: _Addition) -> bool:
        sink = addition.sink
        bit = self._grouper.bits[sink.node]
        followers = self._with_waiting_loops(loop.followers | bit)
        if (loop.needs | addition.needs) & followers:
            return False
        loop.sinks[sink.node] = sink
        loop.computed.update(addition.computed)
        loop.tasks.update(addition.tasks)
        loop.hulls = addition.hulls
        loop.units, loop.followers = addition.units, followers
        loop.members |= bit
        loop.needs |= addition.needs
        loop.work += addition.work
        return True

    def _with_waiting_loops(self, followers: int) -> int:
        """A loop that waits for one of these nodes holds up all of its own sinks."""
        candidates = self._open
        while waiting := [o for o in candidates if o.needs & followers and o.members & ~followers]:
            for other in waiting:
                followers |= other.members
            candidates = self._formed
        return followers

    def _addition(
        self, loop: Loop, sink: Task, may_repeat: bool, wider: Mapping[Value, Cut] | None = None
    ) -> _Addition | None:
        """`may_repeat` allows computing a large recipe whole on every trip, for a nested loop to cut."""
        grouper = self._grouper
        units = common_divisor(loop.units, sink.extent(sink.cuts[0][0]))
        addition = _Addition(sink, units, {**loop.hulls, **(wider or {})})
        if addition.units < 2 or not _fits_two_tiles(sink, addition.units):
            return None
        largest = max(value.size for value in _touched(sink.node) if value in self._recipes)
        stack = [sink]
        while stack:
            task = stack.pop()
            if task in loop.tasks or task in addition.tasks:
                addition.shares_a_recipe |= task in loop.tasks
                continue
            addition.tasks[task] = None
            addition.work += self._work(task.node)
            for source in task.node.controls:
                addition.needs |= grouper.ancestors[source]
            for request in grouper.tasks.operands(task):
                value, is_whole = request.value, request.is_whole
                is_recipe = value in self._recipes
                if request in loop.computed or request in addition.computed:
                    addition.shares_a_recipe |= is_recipe and not is_whole and request in loop.computed
                    continue
                units = common_divisor(
                    addition.units, *[n for f, n in zip(request.cut, value.shape) if f is ROOT]
                )
                if units < 2:
                    self._block(task.node.output, task.node)
                    return None
                addition.units = units
                if not is_recipe and not grouper.ancestors[value.node] & loop.followers:
                    addition.needs |= grouper.ancestors[value.node]
                    continue
                cut = addition.hulls.setdefault(value, request.cut) if value.op == ONCE else request.cut
                if (needed := hull([cut, request.cut])) != cut:
                    if any(needed) and value not in loop.hulls:
                        return self._addition(loop, sink, may_repeat, {**(wider or {}), value: needed})
                    self._block(value, value.node)
                    return None
                maker = grouper.tasks.making(Request(value, cut))
                if not is_recipe:
                    if maker is None or is_whole or not self._can_follow(loop, maker):
                        return None
                    addition.repeated_work += self._work(value.node) * (value.node not in loop.sinks)
                elif maker is None or (is_whole and value in self._pinned):
                    self._block(value, value.node)
                    return None
                elif is_whole and not may_repeat and 2 * value.size > largest:
                    return None
                largest = max(largest, value.size * (is_recipe and not is_whole))
                addition.computed[request] = maker
                stack.append(maker)
        sinks = (sink, *loop.sinks.values()) if addition.units != loop.units else (sink,)
        return addition if all(_fits_two_tiles(task, addition.units) for task in sinks) else None

    def _can_follow(self, loop: Loop, task: Task) -> bool:
        """Whether a stored value that comes after the loop's sinks can be computed from their tiles."""
        node = task.node
        if node in loop.sinks:
            return task == loop.sinks[node]
        return node not in self._grouper.bits and node.op != ONCE

    def _block(self, value: Value, node: Node) -> None:
        value = self._pinned.get(value, value)
        if value in self._recipes:
            self.blockers[value] = node


def smallest_form(graph: Graph, value: Value, allowed: Collection[Value]) -> list[Value]:
    """The values from this one to the smallest that follows from it alone: from random draws to a mask."""
    chain = [value]
    while len(readers := graph.consumers[chain[-1]]) == 1:
        rule, reader = rule_for(readers[0]), readers[0]
        is_unary = sum(x.size > 1 for x in reader.inputs) == 1
        if not rule or rule.kind is not Kind.ELEMENTWISE or not is_unary or reader.output not in allowed:
            break
        chain.append(reader.output)
    return chain[: chain.index(min(chain, key=lambda v: v.nbytes)) + 1]


def _touched(node: Node) -> tuple[Value, ...]:
    """The values that make a node a sink if one is a recipe and a result is stored."""
    return (*node.inputs, *node.outputs) if len(node.outputs) > 1 else node.inputs


def least_tile(sink: Task, units: int) -> int:
    """The fewest units in a tile that this sink can work with."""
    if not sink.is_reducing or sink.rule.combiner is None:
        return 1
    return -(-sink.rule.combiner.least_tile(sink.node) * units // sink.extent(sink.cuts[0][0]))


def _fits_two_tiles(sink: Task, units: int) -> bool:
    return 2 * least_tile(sink, units) <= units
