"""The tasks that one more sink adds to a loop, or why it cannot join."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from typing import TYPE_CHECKING

from tf_xopt.graph.extents import common_divisor, has_extents, number, planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.passes.split.plan import pacing
from tf_xopt.passes.split.plan.group import Group, touched
from tf_xopt.passes.split.tasks import Request, Task, least_tile, misfit
from tf_xopt.rules import rule_for
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.rules.regions import common_region

if TYPE_CHECKING:
    from tf_xopt.passes.split.plan.grouping import Growth

_MOST_STRETCHES = 12  # of a loop for one sink; each stride on its way may call for one


class _Refused(Exception):
    """The sink cannot join the group along this index."""


class _Widened(Exception):
    """The sink needs a larger tile of something that the group computes already."""


class _Misfit(Exception):
    """A stride does not divide a window's scale, but would if the loop were longer by `factor`."""

    def __init__(self, factor: Fraction, value: Value) -> None:
        self.factor, self.value = factor, value


class Addition:
    """What it takes to compute one more sink in a loop.

    Requests go from the sink towards the inputs, latest node first. So all requests for a node's results are
    known before its tasks are made, and those that overlap get one task.
    """

    @staticmethod
    def of(growth: Growth, group: Group, sink: Task, may_repeat: bool) -> Addition | None:
        """`may_repeat` allows computing a large recipe whole on every trip, for a nested loop to cut."""
        for stretches in range(_MOST_STRETCHES, -1, -1):
            try:
                try:
                    return Addition(growth, group, sink, may_repeat, starts_afresh=False)
                except _Widened:
                    return Addition(growth, group, sink, may_repeat, starts_afresh=True)
            except _Refused:
                break
            except _Misfit as misfit:
                longer = Addition._stretched(growth, group, misfit.factor) if stretches else None
                if longer is None:
                    break
                growth.block(misfit.value, misfit.value.node)  # in case the longer loop fails too
                group, sink = longer, pacing.stretched(sink, misfit.factor)
        return None

    @staticmethod
    def joining(growth: Growth, group: Group, sink: Task) -> Iterator[Addition | None]:
        """As the sink is, and in step with the loop's tasks if that is something else."""
        [(label, window)] = sink.cuts
        is_plain = not group.has_maps and not sink.is_mapped
        scale = None if is_plain else pacing.scale_in_step(sink, group.tasks, growth.grouper.tasks)
        if scale and scale != window.scale and isinstance(group.units, int):
            grain, extent = sink.rule.grains.get(label, 1), number(sink.extent(label))
            factor = pacing.stretch(group.units, scale, grain, extent)
            if factor < 2 and (longer := Addition._stretched(growth, group, factor)):
                yield Addition.of(growth, longer, Task.along(sink.node, label, int(scale * factor)), False)
        yield Addition.of(growth, group, sink, may_repeat=False)

    @staticmethod
    def _stretched(growth: Growth, group: Group, factor: Fraction) -> Group | None:
        """A loop for the same sinks that covers more positions."""
        if factor == 1 or not group.sinks:
            return group
        sinks = {node: pacing.stretched(sink, factor) for node, sink in group.sinks.items()}
        longer = replace(group, sinks=sinks, units=int(number(group.units) * factor))
        try:
            again = Addition(growth, longer, next(iter(sinks.values())), False, starts_afresh=True)
        except (_Refused, _Misfit):
            return None
        return replace(longer, tasks=again.tasks, makers=again.makers, units=again.units)

    def __init__(
        self, growth: Growth, group: Group, sink: Task, may_repeat: bool, starts_afresh: bool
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
        self._largest_recipe = max(v.size for v in touched(sink.node) if v in growth.recipes)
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


def _is_sliding(node: Node) -> bool:
    rule = rule_for(node)
    return bool(rule and rule.grains)
