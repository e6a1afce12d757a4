"""The search for a graph so large that each cap takes a second or more. It tries fewer plans."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from tf_xopt.graph.ir import Graph
from tf_xopt.passes.split.plan.outline import Outline
from tf_xopt.passes.split.plan.plan import Plan, Role
from tf_xopt.passes.split.plan.search import CHEAP, Search
from tf_xopt.passes.split.prepare.user_loops import Form

if TYPE_CHECKING:
    from tf_xopt.passes.split.plan.planner import Planner

MANY_NODES = 3000
_FIRST_CAP_OF_PROBE = 1 / 9  # of the budget. Higher caps give speed, and seldom a lower peak
# Loops that repeat the graph's work this often have trips that take many seconds to plan. From the first
# figure on they get no checkpoints and no probe, and from the second no plan.
_LONG_TRIPS, _ENDLESS_TRIPS = 6, 24
_GROWTH = 4  # of that repetition, from one cap to the next, at the least
_NEXT_BUDGET = 1.4  # times the least that is known to be needed


class LargeSearch(Search):
    def __init__(self, planner: Planner, graph: Graph, budget: float, role: Role) -> None:
        super().__init__(planner, graph, budget, role)
        self._outlines: list[Outline] = []
        self._too_dear: set[float] = set()  # the least times of those whose checkpoints were not cheap

    def run(self) -> Plan:
        found = super().run()
        if found.fits or not self._planner.is_probe:
            return found
        least = min((outline.least_budget for outline in self._outlines), default=2 * self._budget)
        guess = int(_NEXT_BUDGET * max(least, self._budget))
        return replace(found, price=found.price._replace(next_budget=guess))

    def _first_cap(self) -> float:
        return self._budget * (_FIRST_CAP_OF_PROBE if self._planner.is_probe else 1)

    def _tiled(self, outline: Outline, form: Form) -> Plan | None:
        if outline.repetition > (_LONG_TRIPS if self._planner.is_probe else _ENDLESS_TRIPS):
            self._closest = self._closest or outline.given_up()
            return None
        self._outlines.append(outline)
        plan = super()._tiled(outline, form)
        if outline.repetition > _LONG_TRIPS and outline in self._crowded:
            self._crowded.remove(outline)
        return plan

    def _checkpoint(self, outlines: list[Outline]) -> None:
        """Each gets one try before any gets another, which ends far sooner if there is a time to beat."""
        failed = []
        for outline in self._promising(outlines):
            if plan := outline.checkpointed(self._to_beat, is_patient=False):
                self._consider(plan)
            else:
                failed.append(outline)
        super()._checkpoint(failed)

    def _ends_at(self, cap: float, plans: list[Plan | None], is_stalled: bool) -> bool:
        if self._settles_for_checkpoints() or not any(plans) or super()._ends_at(cap, plans, is_stalled):
            return True
        if self._planner.is_probe:
            return is_stalled or _GROWTH * self._outlines[-1].repetition > _LONG_TRIPS
        # Where the loops are what does not fit, a lower cap only makes them longer.
        return is_stalled and any(plan and plan.price.peak_outside_loops <= self._budget for plan in plans)

    def _settles_for_checkpoints(self) -> bool:
        """Whether they add so little to the latest outline that lower caps are not worth their planning."""
        if not self._crowded or (latest := self._crowded[-1]).least_seconds in self._too_dear:
            return False
        cheap = math.inf if self._planner.is_probe else CHEAP * latest.least_seconds
        if plan := latest.checkpointed(min(cheap, self._to_beat)):
            self._consider(plan)
        if plan or self._planner.is_probe:
            self._crowded = []
        self._too_dear.add(latest.least_seconds)
        return plan is not None
