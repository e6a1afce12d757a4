"""Which sinks share a loop, and along which index.

A loop starts from one sink, and takes in each later sink that uses the same tiles and need not wait for the
loop to finish. Sets of nodes are ints here, with a bit for each node that could be a sink.
"""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain

from tf_xopt.backends import Backend
from tf_xopt.graph.extents import Size, common_divisor, has_extents, number, planned
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.passes.split.plan import pacing
from tf_xopt.passes.split.tasks import Body, Request, Result, Task, Tasks, least_tile, misfit
from tf_xopt.rules import Kind, rule_for
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.rules.regions import common_region

# After this many sinks in a row that could not join, a loop stops asking.
_MOST_REFUSALS = 64
_MOST_STRETCHES = 12  # of a loop for one sink; each stride on its way may call for one
# Where a loop can cut a batch of this many images, it is left to a nested loop to cut each image.
_AMPLE_BATCH = 4


@dataclass(eq=False)
class Group:
    """Sinks that share a loop, and the tasks that a trip runs for them."""

    sinks: dict[Node, Task] = field(default_factory=dict)
    tasks: dict[Node, list[Task]] = field(default_factory=dict)  # the sinks' own among them
    makers: dict[Request, Task] = field(default_factory=dict)  # as in `Body`
    units: Size = 0  # as in `Body`
    members: int = 0  # the sinks
    reductions: int = 0  # the sinks whose results are whole only after the last trip
    needs: int = 0  # what must be finished before the loop starts
    followers: int = 0  # what cannot finish before this loop: its sinks, and those of loops that wait for it
    seconds: float = 0  # a rough time for all of its tasks
    has_maps: bool = False  # whether a task reads other positions than it writes, on an axis that is cut

    def body(self, tasks: Tasks) -> Body:
        results = tuple(Result(sink, node.outputs) for node, sink in self.sinks.items())
        return Body(results, self.units, self.makers, tasks)


@dataclass
class Grouping:
    groups: list[Group]
    recipes: set[Value]
    blocked: dict[Value, Node]  # values that must be stored after all, each with the op that needs it whole


class Grouper:
    """Groups the sinks of one graph.

    `large` holds every value that might become a recipe. Requests are merged if they would overlap in tiles
    of `tile_bytes`.
    """

    def __init__(
        self, graph: Graph, large: Collection[Value], backend: Backend, tile_bytes: float, merges_loops: bool
    ) -> None:
        self.tasks = Tasks()
        self.graph, self.tile_bytes = graph, tile_bytes
        self._backend, self._merges_loops = backend, merges_loops
        self.bits: dict[Node, int] = {}
        self.ancestors: dict[Node, int] = {}  # a node's own bit included
        for node in graph.nodes:
            if any(value in large for value in _touched(node)):
                self.bits[node] = 1 << len(self.bits)
            ancestors = self.bits.get(node, 0)
            for predecessor in node.predecessors:
                ancestors |= self.ancestors[predecessor]
            self.ancestors[node] = ancestors
        self.settled: list[Group] = []  # chosen for other parts of the graph; no cycle may go through them
        self._seconds: dict[Node, float] = {}

    def group(
        self, recipes: Iterable[Value], pinned: Mapping[Value, Value], seconds: Callable[[Group], float]
    ) -> Grouping:
        """Gives every sink of these recipes a loop, or else stores the recipe that is in its way.

        `pinned` has the small recipes that must come from the very tile that they are compared with. If one
        would have to be made whole, the value that it maps to is stored.
        """
        grouping = Grouping([], set(recipes), {})
        place = self.graph.positions.__getitem__
        readers = {node for value in grouping.recipes for node in self.graph.consumers[value]}
        readers.update(value.node for value in grouping.recipes)
        pending = sorted((n for n in readers if not grouping.recipes.issuperset(n.outputs)), key=place)
        while pending:
            first = pending.pop(0)
            if grouping.recipes.isdisjoint(_touched(first)):
                continue
            growth = _Growth(self, grouping, pinned, first)
            if groups := growth.groups(pending if self._merges_loops else []):
                best = groups[0]
                if len(groups) > 1:
                    best = min(groups, key=lambda g: seconds(g) * (1 + growth.share_left_over(g, pending)))
                grouping.groups.append(best)
                pending = [node for node in pending if node not in best.sinks]
                continue
            for obstacle in growth.obstacles():
                value = smallest_form(self.graph, obstacle, grouping.recipes)[-1]
                grouping.recipes.discard(value)
                grouping.blocked[value] = growth.blockers.get(obstacle, first)
                is_known = value.node is first or value.node in pending
                if not is_known and not any(value.node in group.sinks for group in grouping.groups):
                    bisect.insort(pending, value.node, key=place)
            bisect.insort(pending, first, key=place)
        return grouping

    def seconds(self, node: Node) -> float:
        if node not in self._seconds:
            self._seconds[node] = rough_seconds(node, self._backend)
        return self._seconds[node]


def rough_seconds(node: Node, backend: Backend) -> float:
    """For the whole op."""
    written = backend.profile.cached_byte * sum(value.nbytes for value in node.outputs)
    return backend.arithmetic_seconds(node) + written


class _Growth:
    """Grows a loop from one sink, along each of its indices in turn."""

    def __init__(
        self, grouper: Grouper, grouping: Grouping, pinned: Mapping[Value, Value], first: Node
    ) -> None:
        self.grouper, self.recipes, self.pinned, self._first = grouper, grouping.recipes, pinned, first
        self._formed = [*grouper.settled, *grouping.groups]
        # Only a loop with a sink later than ours can come to wait for ours directly. Later is a higher bit.
        bit = grouper.bits[first]
        self._open = [group for group in self._formed if group.members > bit]
        self.blockers: dict[Value, Node] = {}  # recipes that stood in the way, with the op that did
        self.may_slide = True  # whether a task may cut an axis that a window slides along

    def groups(self, pending: Sequence[Node]) -> list[Group]:
        """One for each index of the first sink that a loop can cut."""
        for may_repeat in (False, True):
            starts = (
                _Addition.of(self, Group(), task, may_repeat) for task in self._ways_to_cut(self._first)
            )
            if groups := [self._grown(start, pending) for start in starts if start]:
                return groups
        return []

    def obstacles(self) -> list[Value]:
        """The least to store so that the first sink can go ahead."""
        if self.blockers:
            return [min(self.blockers, key=lambda value: value.nbytes)]
        return [value for value in _touched(self._first) if value in self.recipes]

    def share_left_over(self, group: Group, pending: Sequence[Node]) -> float:
        """The time to compute the recipes again for the sinks outside this loop, against the loop's own."""
        left = [node for node in pending[: len(group.sinks) + _MOST_REFUSALS] if node not in group.sinks]
        nodes = post_order(left, lambda node: [value.node for value in node.inputs if value in self.recipes])
        return sum(map(self.grouper.seconds, nodes)) / group.seconds

    def block(self, value: Value, node: Node) -> None:
        value = self.pinned.get(value, value)
        if value in self.recipes:
            self.blockers[value] = node

    def _ways_to_cut(self, sink: Node) -> list[Task]:
        rule = rule_for(sink)
        assert rule is not None
        on_recipes = {
            label
            for value, labels in (*zip(sink.inputs, rule.operands), *zip(sink.outputs, rule.results))
            if value in self.recipes
            for label in labels
            if label is not None
        }
        return [
            Task.along(sink, label)
            for label in sorted(on_recipes)
            if self.may_slide or label not in rule.grains
        ]

    def _grown(self, start: _Addition, pending: Sequence[Node]) -> Group:
        group = start.group
        self._add(start)
        refusals = 0
        for sink in pending:
            must_wait = self.grouper.ancestors[sink] & group.reductions
            ways = [] if must_wait else self._ways_to_cut(sink)
            additions = (addition for task in ways for addition in _Addition.joining(self, group, task))
            useful = [a for a in additions if a and a.shares_a_recipe and a.repeated_seconds <= group.seconds]
            if useful and self._add(best := min(useful, key=lambda addition: addition.seconds)):
                group, refusals = best.group, 0
            elif (refusals := refusals + 1) > _MOST_REFUSALS:
                break
        return group

    def _add(self, addition: _Addition) -> bool:
        """False if the loop would then wait for itself."""
        group, sink = addition.group, addition.sink
        bit = self.grouper.bits[sink.node]
        followers = self._with_waiting_loops(group.followers | bit)
        if (group.needs | addition.needs) & followers:
            return False
        if addition.starts_afresh:
            group.tasks, group.makers = {}, {}
        group.sinks[sink.node] = sink
        group.makers.update(addition.makers)
        for node, tasks in addition.tasks.items():
            group.tasks.setdefault(node, []).extend(tasks)
            group.has_maps = group.has_maps or any(task.is_mapped for task in tasks)
            if addition.units >= _AMPLE_BATCH and any(task.cuts_batch_of_images for task in tasks):
                self.may_slide = False
        group.units, group.followers = addition.units, followers
        group.members |= bit
        group.reductions |= bit * sink.is_reducing
        group.needs |= addition.needs
        group.seconds += addition.seconds
        return True

    def _with_waiting_loops(self, followers: int) -> int:
        """A loop that waits for one of these nodes holds up all of its own sinks."""
        candidates = self._open
        while waiting := [o for o in candidates if o.needs & followers and o.members & ~followers]:
            for other in waiting:
                followers |= other.members
            candidates = self._formed
        return followers


class _Refused(Exception):
    """The sink cannot join the group along this index."""


class _Widened(Exception):
    """The sink needs a larger tile of something that the group computes already."""


class _Misfit(Exception):
    """A stride does not divide a window's scale, but would if the loop were longer by `factor`."""

    def __init__(self, factor: Fraction, value: Value) -> None:
        self.factor, self.value = factor, value


class _Addition:
    """What it takes to compute one more sink in a loop.

    Requests go from the sink towards the inputs, latest node first. So all requests for a node's results are
    known before its tasks are made, and those that overlap get one task.
    """

    @staticmethod
    def of(growth: _Growth, group: Group, sink: Task, may_repeat: bool) -> _Addition | None:
        """`may_repeat` allows computing a large recipe whole on every trip, for a nested loop to cut."""
        for stretches in range(_MOST_STRETCHES, -1, -1):
            try:
                try:
                    return _Addition(growth, group, sink, may_repeat, starts_afresh=False)
                except _Widened:
                    return _Addition(growth, group, sink, may_repeat, starts_afresh=True)
            except _Refused:
                break
            except _Misfit as misfit:
                longer = _Addition._stretched(growth, group, misfit.factor) if stretches else None
                if longer is None:
                    break
                growth.block(misfit.value, misfit.value.node)  # in case the longer loop fails too
                group, sink = longer, pacing.stretched(sink, misfit.factor)
        return None

    @staticmethod
    def joining(growth: _Growth, group: Group, sink: Task) -> Iterator[_Addition | None]:
        """As the sink is, and in step with the loop's tasks if that is something else."""
        [(label, window)] = sink.cuts
        is_plain = not group.has_maps and not sink.is_mapped
        scale = None if is_plain else pacing.scale_in_step(sink, group.tasks, growth.grouper.tasks)
        if scale and scale != window.scale and isinstance(group.units, int):
            grain, extent = sink.rule.grains.get(label, 1), number(sink.extent(label))
            factor = pacing.stretch(group.units, scale, grain, extent)
            if factor < 2 and (longer := _Addition._stretched(growth, group, factor)):
                yield _Addition.of(growth, longer, Task.along(sink.node, label, int(scale * factor)), False)
        yield _Addition.of(growth, group, sink, may_repeat=False)

    @staticmethod
    def _stretched(growth: _Growth, group: Group, factor: Fraction) -> Group | None:
        """A loop for the same sinks that covers more positions."""
        if factor == 1 or not group.sinks:
            return group
        sinks = {node: pacing.stretched(sink, factor) for node, sink in group.sinks.items()}
        longer = replace(group, sinks=sinks, units=int(number(group.units) * factor))
        try:
            again = _Addition(growth, longer, next(iter(sinks.values())), False, starts_afresh=True)
        except (_Refused, _Misfit):
            return None
        return replace(longer, tasks=again.tasks, makers=again.makers, units=again.units)

    def __init__(
        self, growth: _Growth, group: Group, sink: Task, may_repeat: bool, starts_afresh: bool
    ) -> None:
        self._growth, self._grouper, self._may_repeat = growth, growth.grouper, may_repeat
        self.group, self.sink = group, sink
        self.starts_afresh = starts_afresh  # if so, its tasks serve all the sinks, and replace the group's
        self._known = Group() if starts_afresh else group
        self.tasks: dict[Node, list[Task]] = {}
        self.makers: dict[Request, Task] = {}
        self.needs = 0
        self.shares_a_recipe = starts_afresh
        self.seconds = -group.seconds if starts_afresh else 0.0
        self.repeated_seconds = 0.0  # for stored values, which are computed outside the loop as well
        self.units = common_divisor(group.units, sink.cuts[0][1].scale)
        self._check_units([sink])
        self._largest_recipe = max(v.size for v in _touched(sink.node) if v in growth.recipes)
        self._requests: dict[Node, dict[Request, None]] = {}
        self._queue: list[int] = []  # the positions of the nodes in `_requests`, negated
        for task in (*group.sinks.values(), sink) if starts_afresh else (sink,):
            self._run(task)
        while self._queue:
            node = self._grouper.graph.nodes[-heapq.heappop(self._queue)]
            self._serve(node, list(self._requests.pop(node)))
        if self.units != group.units:
            self._check_units([sink, *group.sinks.values()])
        if sink.overhang:
            requests = chain(self.makers, self._known.makers, self._grouper.tasks.operands(sink))
            if not pacing.overhangs_are_short([sink, *group.sinks.values()], planned(self.units), requests):
                raise _Refused

    def _check_units(self, sinks: Iterable[Task]) -> None:
        if self.units < 2 or any(2 * least_tile(sink, self.units) > self.units for sink in sinks):
            raise _Refused

    def _refuse_for(self, value: Value, node: Node) -> _Refused:
        self._growth.block(value, node)
        return _Refused()

    def _run(self, task: Task) -> None:
        """Adds a task, and its requests."""
        grouper, node, recipes = self._grouper, task.node, self._growth.recipes
        if task in self._known.tasks.get(node, ()):
            self.shares_a_recipe = True
            return
        if task in self.tasks.setdefault(node, []):
            return
        self.tasks[node].append(task)
        self.seconds += grouper.seconds(node)
        for source in node.controls:
            self.needs |= grouper.ancestors[source]
        for request in grouper.tasks.operands(task):
            value = request.value
            if request in self._known.makers:
                self.shares_a_recipe |= value in recipes and not request.is_whole
                continue
            for window in request.region:
                if window and window.scale != self.units:
                    self.units = common_divisor(self.units, window.scale)
            if self.units < 2:
                raise self._refuse_for(node.output, node)
            ancestors = grouper.ancestors[value.node]
            if value not in recipes and not ancestors & self.group.followers:
                self.needs |= ancestors
                continue
            if value.node not in self._requests:
                heapq.heappush(self._queue, -grouper.graph.positions[value.node])
            self._requests.setdefault(value.node, {})[request] = None
            if value in recipes and not request.is_whole:
                self._largest_recipe = max(self._largest_recipe, value.size)

    def _serve(self, node: Node, requests: list[Request]) -> None:
        """Makes the tasks for all the requests to one node."""
        if node.op == ONCE:
            wanted = dict.fromkeys(requests, self._only_task(node, requests))
        else:
            wanted = {request: self._task_for(request, request) for request in requests}
        # A sink's own tile has no halo, so a reader that needs one gets a task of its own.
        known = [task for task in self._known.tasks.get(node, ()) if task != self.group.sinks.get(node)]
        hulls = _hulls([*known, *wanted.values()], self._grouper.tile_bytes)
        if any(hulls[task] != task for task in known):
            raise _Widened
        for request, task in wanted.items():
            self.makers[request] = hulls[task]
            self._run(hulls[task])

    def _only_task(self, node: Node, requests: list[Request]) -> Task:
        """A compared value gets one task, with no halo added: an element must not be computed twice."""
        known = [task.result(0).region for task in self._known.tasks.get(node, ())]
        region = common_region([*known, *(request.region for request in requests)])
        is_cut_lost = not any(region) and not all(request.is_whole for request in requests)
        if (known and known != [region]) or (is_cut_lost and not known):
            raise self._refuse_for(node.output, node)
        for request in requests:
            task = self._task_for(request, request._replace(region=region))
        return task

    def _task_for(self, request: Request, made: Request) -> Task:
        """The task that makes `made`, which holds the requested tile."""
        value, is_whole = request.value, request.is_whole
        task = self._grouper.tasks.making(made)
        if not self._growth.may_slide and (task is None or task.slides) and _is_sliding(value.node):
            raise _Refused
        if task is None and (found := misfit(made)) and not has_extents([self.units]):
            raise _Misfit(pacing.stretch(number(self.units), *found), value)
        if task and task.slides and task.is_mostly_halo:
            task = None
        if value not in self._growth.recipes:
            if task is None or is_whole or not self._can_follow(task):
                raise _Refused
            self.repeated_seconds += self._grouper.seconds(value.node) * (value.node not in self.group.sinks)
        elif task is None or (is_whole and value in self._growth.pinned):
            raise self._refuse_for(value, value.node)
        elif is_whole and not self._may_repeat and 2 * value.size > self._largest_recipe:
            raise _Refused  # each trip would make a recipe whole that is nearly as large as any
        return task

    def _can_follow(self, task: Task) -> bool:
        """Whether a stored value that comes after the loop's sinks can be computed from their tiles."""
        node = task.node
        if node in self.group.sinks:
            sink = self.group.sinks[node]
            return task == sink or (node.op != ONCE and task.overlaps(sink, self._grouper.tile_bytes))
        return node not in self._grouper.bits and node.op != ONCE


def _hulls(tasks: Sequence[Task], tile_bytes: float) -> dict[Task, Task]:
    """For each of one node's tasks, the task that makes its tile and those that overlap it."""
    if len(distinct := dict.fromkeys(tasks)) == 1:
        return {tasks[0]: tasks[0]}
    merged: list[tuple[Task, list[Task]]] = []
    for task in sorted(distinct, key=lambda task: [window.offset for _, window in task.cuts]):
        for place, (hull, members) in enumerate(merged):
            if wider := hull.hull(task, tile_bytes):
                merged[place] = wider, [*members, task]
                break
        else:
            merged.append((task, [task]))
    return {task: hull for hull, members in merged for task in members}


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


def _is_sliding(node: Node) -> bool:
    rule = rule_for(node)
    return bool(rule and rule.grains)


def _touched(node: Node) -> tuple[Value, ...]:
    """The values that make a node a sink if one is a recipe and a result is stored."""
    return (*node.inputs, *node.outputs) if len(node.outputs) > 1 else node.inputs
