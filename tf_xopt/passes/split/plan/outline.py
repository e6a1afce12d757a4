"""From one choice of recipes to plans: tiles for the loops, plans for the nested graphs, and checkpoints."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from tf_xopt.cost.timing import fused_values
from tf_xopt.passes.split.plan.checkpoints import with_checkpoints
from tf_xopt.passes.split.plan.dataflow import Dataflow
from tf_xopt.passes.split.plan.grouping import rough_seconds
from tf_xopt.passes.split.plan.plan import Compute, Loop, Plan, Step, nested_plans
from tf_xopt.passes.split.plan.pricing import Pricer, priced, seconds, step_seconds
from tf_xopt.passes.split.plan.recipes import Choice
from tf_xopt.passes.split.plan.sizing import Sizer

if TYPE_CHECKING:
    from tf_xopt.passes.split.plan.planner import Planner

# The shares of its room that a loop is given, one after another, while the whole plan does not fit.
_SHARES_OF_ROOM = (1, 0.9, 0.5, 0.2)
_LEAST_ROOM = 1 / 32  # what a loop gets, of the budget, when the rest of the graph leaves it less
# Among checkpoints a loop gets a share of what its own operands and results leave of the budget: the first of
# these in which it is nearly at its fastest. That is tried with each of `_MOST_SHARES` as a bound.
_SHARES_OF_SPARE = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 0.7, 0.9)
_MOST_SHARES = (0.9, 1 / 2, 1 / 8)
# A probe takes these as they are. Speed does not matter to it, and loops in little room take long to plan.
_SHARES_OF_PROBE = (1 / 4, 0.9)
_NEARLY = 1.1
_MOST_TARGETS = 4
_MANY_LOOPS = 16
_CRAMPED = 2 / 3


class Outline:
    """A plan whose loops have no tiles yet."""

    def __init__(self, plan: Plan, choice: Choice, planner: Planner) -> None:
        self.plan, self.choice, self._planner = plan, choice, planner
        self._sized: dict[tuple[int, float], Step] = {}  # by position and room
        self._failures: list[tuple[list[Step], float]] = []  # steps that got no checkpoints within this time

    @cached_property
    def pricer(self) -> Pricer:
        return Pricer(self.plan, self._planner.scheduler)

    @cached_property
    def _sizers(self) -> dict[int, Sizer]:
        return {
            position: self._planner.sizer(step.body, self.choice.model(step.body))
            for position, step in enumerate(self.plan.steps)
            if isinstance(step, Loop)
        }

    @cached_property
    def least_seconds(self) -> float:
        """The time if every loop had the whole budget. No plan that comes of this outline is faster."""
        plan, fused = self.plan, fused_values(self.plan.graph, self.plan.backend)
        return sum(
            self._sizers[position].seconds(plan.budget)
            if isinstance(step, Loop)
            else step_seconds(step, fused, plan.backend)
            for position, step in enumerate(plan.steps)
        )

    @cached_property
    def _bare_flow(self) -> Dataflow:
        return Dataflow(self.plan, self.plan.steps, self.pricer, counts_runners=False)

    @cached_property
    def repetition(self) -> float:
        """Roughly the work of the loops, in multiples of the graph's. It takes no sizing to find."""
        once = sum(rough_seconds(node, self.plan.backend) for node in self.plan.graph.nodes)
        return sum(group.seconds for group in self.choice.groups) / once

    @property
    def least_budget(self) -> int:
        """With or without checkpoints, if the loops took no memory."""
        return min(self.pricer.peak_outside_loops, self._bare_flow.least_budget)

    @property
    def is_cramped(self) -> bool:
        """Whether one op leaves so little of the budget that few checkpoints can be kept."""
        return self._bare_flow.least_budget > _CRAMPED * self.plan.budget

    def given_up(self) -> Plan:
        return replace(self.plan, price=self.pricer.lower_bound()._replace(is_given_up=True))

    def tiled(self, least_spare: float) -> Plan:
        """Each step runs once, in the room that the others leave it.

        It gives up before sizing the loops unless the rest leaves them `least_spare` bytes of the budget.
        """
        pricer, steps, budget = self.pricer, list(self.plan.steps), self.plan.budget
        if pricer.peak_outside_loops > budget:
            return replace(self.plan, price=pricer.lower_bound())
        if pricer.peak_outside_loops > budget - least_spare and pricer.sketch.runners:
            return self.given_up()
        closest: Plan | None = None
        for share in _SHARES_OF_ROOM:
            is_retry = closest is not None
            rooms = pricer.rooms(steps if is_retry else None)
            rooms = {position: max(share * room, _LEAST_ROOM * budget) for position, room in rooms.items()}
            gives_up = False
            for position, room in sorted(rooms.items(), key=lambda item: item[1]):  # the hardest first
                if not is_retry or pricer.footprint(steps[position]).total > room:
                    steps[position] = self._within(position, room, may_nest=not gives_up)
                    gives_up |= self._planner.effort.nodes < 0 and _cannot_shrink(steps[position])
            plan = pricer.priced(steps)
            # What libraries take for one loop stays resident, and so crowds all other steps.
            if not plan.fits and (spare := budget - (plan.price.peak - plan.price.library)) > 0:
                steps = [
                    self._sizers[position].with_library_within(step, spare)
                    if isinstance(step, Loop)
                    else step
                    for position, step in enumerate(steps)
                ]
                plan = pricer.priced(steps)
            if closest is None or (plan.price.peak < closest.price.peak and not plan.is_hopeless):
                closest = plan
            if plan.fits or not rooms or self._planner.is_spent or any(map(_cannot_shrink, steps)):
                break
        assert closest is not None
        return closest

    def checkpointed(self, most_seconds: float = math.inf, is_patient: bool = True) -> Plan | None:
        """A plan that fits by dropping values and computing them again, and takes less time than this.

        Unless it `is_patient`, it gives up if there is none with the loops at their roomiest.
        """
        plan, runners = self.plan, self.pricer.sketch.runners.values()
        bare = self._bare_flow
        if bare.least_budget > plan.budget:
            return None
        # Sizing many loops takes long, and is in vain if too much would be left with no loops at all.
        if len(runners) > _MANY_LOOPS and not with_checkpoints(
            bare, plan.budget, most_seconds - self.least_seconds
        ):
            return None
        spare = {id(stage.step): plan.budget - bare.reserve - bare.need(stage) for stage in bare.stages}
        spares = sorted((spare[id(plan.steps[position])], position) for position in runners)
        best, tried = None, []
        shares = _SHARES_OF_PROBE if self._planner.is_probe else _MOST_SHARES
        for most in shares if runners else shares[:1]:
            steps = list(plan.steps)
            for room, position in spares:  # the hardest first
                step = steps[position] = self._modest(position, room, most)
                if self.pricer.footprint(step).total > room or any(p.is_hopeless for p in nested_plans(step)):
                    return best
            if steps in tried or any(steps == old and most_seconds <= time for old, time in self._failures):
                continue
            tried.append(steps)
            flow = Dataflow(plan, steps, self.pricer) if runners else bare
            if found := self._dropping(flow, most_seconds):
                if self._planner.is_probe:
                    return found
                best, most_seconds = found, seconds(found) / _NEARLY
                continue
            self._failures.append((steps, most_seconds))
            if not (best or is_patient):
                break
        return best

    def _dropping(self, flow: Dataflow, most_seconds: float) -> Plan | None:
        plan, target, last_peak = self.plan, self.plan.budget, math.inf
        for _ in range(_MOST_TARGETS if flow.seconds < most_seconds else 0):
            if not (steps := with_checkpoints(flow, target, most_seconds - flow.seconds)):
                break
            result = priced(replace(plan, steps=steps), self._planner.scheduler)
            if result.fits:
                return result
            if result.price.peak >= last_peak:
                break
            last_peak = result.price.peak
            # The back end's order, or a copy that was made to hold it, takes more than the steps alone.
            target -= max(result.price.peak - plan.budget, plan.budget / 50)
        return None

    def _modest(self, position: int, spare: float, most: float) -> Step:
        """The step in the least room that hardly slows it, and in no more than this share of `spare`."""
        rooms = [share * spare for share in _SHARES_OF_SPARE if share <= most]
        if sizer := None if self._planner.is_probe else self._sizers.get(position):
            times = [sizer.seconds(room) for room in rooms]
            rooms = [
                room for room, time in zip(rooms, times) if time <= _NEARLY * times[-1] < math.inf
            ] or rooms[-1:]
        for room in rooms if sizer else rooms[-1:]:
            if (position, room) not in self._sized:
                self._sized[position, room] = self._within(position, room, may_nest=True)
            if not _cannot_shrink(step := self._sized[position, room]):
                break
        return step

    def _within(self, position: int, room: float, may_nest: bool) -> Step:
        step = self.plan.steps[position]
        if isinstance(step, Compute):
            return replace(step, nested=self._planner.nested(step.node, room))
        return self._sizers[position].fastest(room, may_nest)


def _cannot_shrink(step: Step) -> bool:
    """Whether it is over its room at its smallest, so that giving it less will not help."""
    if isinstance(step, Loop) and step.tile == step.body.least_tile and step.footprint.total > step.room:
        return True
    return not all(plan.fits for plan in nested_plans(step))
