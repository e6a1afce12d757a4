"""Chooses the stored values to drop and compute again, so that a plan's steps stay within a budget.

The steps are run through in order, on shapes. When memory runs out, the value is dropped that costs least to
compute again, for its size and for how long it will stay away. A value next to dropped ones is charged for
them too, since they are computed from it or it from them. So the dropped values form runs with a *checkpoint*
between them, and a deep network is computed about once more. A step that needs a dropped value first repeats
the steps that made it, which may drop others in turn.

This is Dynamic Tensor Rematerialization (Kirisame and others, 2021), with the next use of each value known.
"""

from __future__ import annotations

import bisect
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.ir import Value
from tf_xopt.passes.split.plan.dataflow import Dataflow, Stage
from tf_xopt.passes.split.plan.plan import Step

# How much the time until a value's next use counts. No one weight is best for all graphs.
_WEIGHTS_OF_ABSENCE = (1, 0.4)
_MOST_ANCESTORS = 48  # a value that takes more steps to bring back, which nothing else needs, is not dropped
_VALUES_FOR_EACH_DROP = 64  # with more stored values than this, several are dropped on one appraisal


def with_checkpoints(flow: Dataflow, budget: float, most_seconds: float) -> tuple[Step, ...] | None:
    """None if no way was found that adds less than `most_seconds`."""
    best: _Run | None = None
    for weight in _WEIGHTS_OF_ABSENCE if flow.least_budget <= budget else ():
        try:
            best = _Run(flow, budget - flow.reserve, best.added_seconds if best else most_seconds, weight)
        except _Failed:
            continue
    return tuple(best.steps) if best else None


class _Failed(Exception):
    """Nothing more can be dropped, or too much has been repeated."""


class _Run:
    """One pass through the stages, which leaves `steps`."""

    def __init__(self, flow: Dataflow, room: float, most_seconds: float, weight: float) -> None:
        self._flow, self._room, self._most_seconds, self._weight = flow, room, most_seconds, weight
        self.steps: list[Step] = []
        self.added_seconds = 0.0
        self._stored: dict[Value, None] = {}
        self._used = 0
        self._locks: Counter[Value] = Counter()  # the operands of the stages that are under way
        self._dropped: dict[Value, None] = {}  # those that a later stage may read
        self._irreplaceable: set[Value] = set()
        self._latest: dict[Stage, int] = {}  # the position in `steps` of each stage's last run
        self._depths: dict[Stage, int] = {}  # the longest chain of steps that ends in that run
        self._deepest: Stage | None = None  # of those that can be waited for
        self._held: set[Stage] = set()  # repeated for the present stage, and sure not to start early
        for now, stage in enumerate(flow.stages):
            self._now = now
            self._held.clear()
            self._run(stage)

    def _run(self, first: Stage) -> None:
        """Runs a stage, after those that bring back its operands."""
        pending = [(first, self._prerequisites(first))]
        while pending:
            stage, prerequisites = pending[-1]
            if earlier := next(prerequisites, None):
                pending.append((earlier, self._prerequisites(earlier)))
            else:
                pending.pop()
                self._execute(stage)

    def _prerequisites(self, stage: Stage) -> Iterator[Stage]:
        """The stages to repeat first. Each is run before the next is asked for."""
        makers, latest = self._flow.makers, self._latest
        self._locks.update(stage.sources)
        for value in stage.sources:
            if value not in self._stored:
                yield makers[value]
        # The same-bits rule: what a subject is compared with must come from the copy that is stored now.
        for subject, bridge in stage.meetings:
            for each in bridge:
                if each in latest and (latest[each] < latest[makers[subject]] or self._is_stale(each)):
                    yield each

    def _is_stale(self, stage: Stage) -> bool:
        """Whether an operand has been computed again since the stage last ran."""
        return any(self._latest[earlier] > self._latest[stage] for earlier in stage.inputs)

    def _execute(self, stage: Stage) -> None:
        is_repeat = stage in self._latest
        self.added_seconds += stage.seconds * is_repeat
        if is_repeat and (self.added_seconds >= self._most_seconds or not stage.can_repeat):
            raise _Failed
        for view in stage.views:
            # With a second reader, a fused value would be stored.
            if view not in self._latest or self._is_stale(view) or (is_repeat and view.can_wait):
                self._append(view, waits=view in self._latest and not self._is_stale(view))
        # A repeat that did not wait would be merged with the last run, or would start long before its use.
        waits = is_repeat and (self._held.isdisjoint(stage.inputs) or not self._is_stale(stage))
        results = [value for value in stage.results if value not in self._stored]
        size, working = (
            sum(self._flow.sizes[x] for x in results),
            stage.working + waits * stage.copied_to_wait,
        )
        self._locks.update(stage.results)
        self._make_room(working + size * (not stage.is_in_place))
        self._append(stage, waits)
        self._stored.update(dict.fromkeys(results))
        self._used += size
        self._locks.subtract(stage.sources)
        self._make_room(0)  # if an operand goes now, the result has overwritten it
        self._locks.subtract(stage.results)

    def _append(self, stage: Stage, waits: bool) -> None:
        awaited = self._deepest if waits and stage.can_wait else None
        earlier = [*stage.inputs, awaited] if awaited else stage.inputs
        if awaited or not self._held.isdisjoint(stage.inputs):
            self._held.add(stage)
        self._latest[stage] = len(self.steps)
        self._depths[stage] = max((self._depths[each] for each in earlier), default=0) + bool(stage.results)
        if stage.can_be_awaited and self._depths[stage] >= self._depths[self._deepest or stage]:
            self._deepest = stage
        self.steps.append(replace(stage.step, after=awaited.node) if awaited else stage.step)

    def _make_room(self, needed: int) -> None:
        while self._used + needed > self._room:
            missing = self._appraise()
            next_uses = {
                value: min(self._next_use(value), missing.wanted_at.get(value, math.inf))
                for value in self._stored
                if value not in self._locks
            }
            self._drop(value for value, use in next_uses.items() if use == math.inf)
            if self._used + needed <= self._room:
                return
            scores = {
                value: score
                for value, use in next_uses.items()
                if use < math.inf and (score := self._score(value, use, missing)) < math.inf
            }
            if not scores:
                raise _Failed
            dropped = sorted(scores, key=scores.__getitem__)[: 1 + len(scores) // _VALUES_FOR_EACH_DROP]
            self._dropped.update(dict.fromkeys(dropped))
            self._drop(dropped)

    def _drop(self, values: Iterable[Value]) -> None:
        for value in values:
            del self._stored[value]
            self._used -= self._flow.sizes[value]

    def _next_use(self, value: Value) -> float:
        """The position of the next stage that reads the value on its first run."""
        uses = self._flow.uses[value]
        place = bisect.bisect(uses, self._now)
        return self._now if value in self._locks else uses[place] if place < len(uses) else math.inf

    def _appraise(self) -> _Missing:
        makers, stored = self._flow.makers, self._stored
        self._locks = +self._locks  # without those that have been released
        roots = (v for v in (*self._dropped, *self._locks) if v not in stored and makers[v] in self._latest)
        wanted_at = {value: time for value in roots if (time := self._next_use(value)) < math.inf}
        self._dropped = dict.fromkeys(wanted_at)
        return _Missing(wanted_at, self._flow, stored)

    def _score(self, value: Value, next_use: float, missing: _Missing) -> float:
        """The lower, the better to drop. It is infinite if the value could not be brought back."""
        if value in self._irreplaceable:
            return math.inf
        seconds, cone, neighbours = 0.0, [value], [value]
        for each in cone:
            stage = self._flow.makers[each]
            if not stage.can_repeat or len(cone) > _MOST_ANCESTORS:
                self._irreplaceable.add(value)
                return math.inf
            seconds += stage.seconds
            for source in stage.sources:
                if source not in self._stored and source not in cone:
                    (neighbours if source in missing.wanted_at else cone).append(source)
        absence = next_use - self._now + 1
        return (seconds + missing.seconds_near(neighbours)) / (
            self._flow.sizes[value] * absence**self._weight
        )


class _Missing:
    """The values that are not stored and will be wanted. Those that are made from each other form a *run*."""

    def __init__(self, wanted_at: dict[Value, float], flow: Dataflow, stored: Container[Value]) -> None:
        self.wanted_at = wanted_at  # this is completed with the values that they come from, stored or not
        self._runs: DisjointSets[Value] = DisjointSets()
        # For each of these, members of the runs that it is in or leads to.
        self._near = near = {value: [value] for value in wanted_at}
        parts: dict[Value, float] = defaultdict(float)
        pending = sorted((-flow.ranks[value], value) for value in wanted_at)  # a heap, with the latest first
        while pending:
            _, value = heapq.heappop(pending)
            stage, time, member = flow.makers[value], wanted_at[value], near[value][0]
            for other in near[value][1:]:
                self._runs.join(member, other)
            parts[member] += stage.seconds
            for source in stage.sources:
                if source not in near:
                    near[source], wanted_at[source] = [member], time
                    if source not in stored:
                        heapq.heappush(pending, (-flow.ranks[source], source))
                    continue
                if member not in near[source]:
                    near[source].append(member)
                if time < wanted_at[source]:
                    wanted_at[source] = time
        self._seconds: dict[Value, float] = defaultdict(float)
        for member, seconds in parts.items():
            self._seconds[self._runs.find(member)] += seconds

    def seconds_near(self, values: Iterable[Value]) -> float:
        """The time to compute the runs that these values are in, or lead to."""
        runs = {self._runs.find(member) for value in values for member in self._near.get(value, ())}
        return math.fsum(map(self._seconds.__getitem__, runs))
