"""Which sinks share a loop, and along which index.

A loop starts from one sink, and takes in each later sink that uses the same tiles and need not wait for the
loop to finish. `addition.py` works out what one sink adds.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tf_xopt.backends import Backend
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.passes.split.plan.addition import Addition
from tf_xopt.passes.split.plan.group import Group, touched
from tf_xopt.passes.split.tasks import Task, Tasks
from tf_xopt.rules import Kind, rule_for

# After this many sinks in a row that could not join, a loop stops asking.
_MOST_REFUSALS = 64
# Where a loop can cut a batch of this many images, it is left to a nested loop to cut each image.
_AMPLE_BATCH = 4
# Two loops must take less than this share of the time of one that does the work of both. Each loop adds to
# the time and the memory of compiling.
_SECOND_LOOP = 0.85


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
            if any(value in large for value in touched(node)):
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
            if grouping.recipes.isdisjoint(touched(first)):
                continue
            growth = Growth(self, grouping, pinned, first)
            if groups := growth.groups(pending if self._merges_loops else []):
                best = growth.best_of(groups, pending, seconds)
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


class Growth:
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
            starts = (Addition.of(self, Group(), task, may_repeat) for task in self._ways_to_cut(self._first))
            if groups := [self._grown(start, pending) for start in starts if start]:
                return groups
        return []

    def obstacles(self) -> list[Value]:
        """The least to store so that the first sink can go ahead."""
        if self.blockers:
            return [min(self.blockers, key=lambda value: value.nbytes)]
        return [value for value in touched(self._first) if value in self.recipes]

    def best_of(
        self, groups: list[Group], pending: Sequence[Node], seconds: Callable[[Group], float]
    ) -> Group:
        """The fastest, with the time to compute its recipes again for the sinks that it leaves out."""

        def with_left_over(group: Group, sinks: Iterable[Node]) -> float:
            left = [node for node in sinks if node not in group.sinks]
            nodes = post_order(left, lambda node: [v.node for v in node.inputs if v in self.recipes])
            return seconds(group) * (1 + sum(map(self.grouper.seconds, nodes)) / group.seconds)

        def is_needless(group: Group) -> bool:
            """It only fills tensors, and another loop does so too, on its way, at little more cost."""
            return not group.reductions and any(
                other.sinks.keys() > group.sinks.keys()
                and _SECOND_LOOP * seconds(other) <= with_left_over(group, other.sinks)
                for other in groups
            )

        groups = [group for group in groups if not is_needless(group)]
        if len(groups) == 1:
            return groups[0]
        return min(groups, key=lambda g: with_left_over(g, pending[: len(g.sinks) + _MOST_REFUSALS]))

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

    def _grown(self, start: Addition, pending: Sequence[Node]) -> Group:
        group = start.group
        self._add(start)
        refusals = 0
        for sink in pending:
            must_wait = self.grouper.ancestors[sink] & group.reductions
            ways = [] if must_wait else self._ways_to_cut(sink)
            additions = (addition for task in ways for addition in Addition.joining(self, group, task))
            useful = [a for a in additions if a and a.shares_a_recipe and a.repeated_seconds <= group.seconds]
            if useful and self._add(best := min(useful, key=lambda addition: addition.seconds)):
                group, refusals = best.group, 0
            elif (refusals := refusals + 1) > _MOST_REFUSALS:
                break
        return group

    def _add(self, addition: Addition) -> bool:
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
