"""Searches for the fastest plan that holds one graph within a budget.

Each attempt caps the size of a stored tensor. A high cap stores most and so repeats least work. A low one
puts a whole network in one loop over its batch, unless something ties the examples together. So the caps go
down until a plan fits. If that plan is slow, or there is none, each cap is tried with checkpoints too, and
the least estimated time wins.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from tf_xopt.graph.ir import Graph
from tf_xopt.passes.split.plan.outline import Outline
from tf_xopt.passes.split.plan.plan import Loop, Plan, Price, Role
from tf_xopt.passes.split.plan.pricing import priced, seconds
from tf_xopt.passes.split.prepare.user_loops import Form, loop_forms

if TYPE_CHECKING:
    from tf_xopt.passes.split.plan.planner import Planner

_CAP_STEP = 3
_LOWEST_CAP = 1 / 4096  # of the budget
# The search ends when this many caps have brought no progress, for a trip and for any other graph.
_PATIENCE_IN_TRIP, _PATIENCE = 2, 4
_PROGRESS = 0.98  # a peak below this share of the lowest so far
_LEAST_SPARE = 0.02  # of the budget. With less, a lower cap would spend long on loops that seldom fit
_FAR_OVER = 1.5  # a lower cap also regroups the loops, which seldom gains more than this factor
# If a plan stores less than this share of the budget around its loops, storing still less gains nothing.
_ROOMY = 1 / 8
# In multiples of the time of the graph as written: a plan that ends the search, and tiles that repeat so much
# that checkpoints are tried before them.
CHEAP, _DEAR = 1.15, 2
_SQUEEZED = 1.25  # loops that are this much slower than with the whole budget would gain from more room
_WORTHWHILE = 0.95  # the share of the best time that another plan must be under, as estimates are rough


class Search:
    def __init__(self, planner: Planner, graph: Graph, budget: float, role: Role) -> None:
        self._planner, self._graph, self._budget, self._role = planner, graph, budget, role
        self._best: Plan | None = None  # of those that fit
        self._closest: Plan | None = None  # of the others
        self._at_ease: Outline | None = None  # one that fits, with its loops about as fast as they can be
        self._crowded: list[Outline] = []  # that store much, and have not been tried with checkpoints

    def run(self) -> Plan:
        planner, graph = self._planner, self._graph
        patience = _PATIENCE_IN_TRIP if planner.depth else _PATIENCE
        for cap in self._caps():
            closest, plan = self._closest, self._attempt(Form(graph, False), cap)
            forms = loop_forms(graph, cap, planner.backend)
            others = [self._attempt(form, cap) for form in forms if not self._is_cheap]
            if self._best and (plan is None or self._is_roomy(plan) or planner.is_probe or self._is_cheap):
                break
            is_stalled = self._closest is closest and not (plan and plan.fits)
            patience -= is_stalled
            if self._ends_at(cap, [plan, *others], is_stalled) or not patience or planner.is_spent:
                break
        if self._crowded and not (self._best and (planner.is_probe or self._is_cheap)):
            self._try_checkpoints()
        found = self._best or self._closest
        assert found is not None
        return found

    def _ends_at(self, cap: float, plans: list[Plan | None], is_stalled: bool) -> bool:
        """After this cap's plans. A form without a plan may get its loops under a lower cap."""
        return all(plan and _left_by_any_cap(plan.price, cap) > _FAR_OVER * self._budget for plan in plans)

    def _first_cap(self) -> float:
        return self._budget

    def _caps(self) -> Iterator[float]:
        """Each is at most a third of the last, and excludes at least one more size of tensor."""
        cap = min(self._first_cap(), self._planner.threshold)
        yield cap
        sizes = {value.nbytes for node in self._graph.nodes if node.inputs for value in node.outputs}
        while smaller := [size for size in sizes if _LOWEST_CAP * self._budget < size <= cap]:
            cap = min(cap / _CAP_STEP, max(smaller) - 1)
            yield cap

    def _attempt(self, form: Form, cap: float) -> Plan | None:
        """The plan without checkpoints. None if its loops repeat so much that no lower cap can win."""
        planner, is_reformed = self._planner, form.graph is not self._graph
        outline = planner.outline(form, self._budget, self._role, cap, is_reformed)
        if form.needs_tiles and not any(isinstance(step, Loop) for step in outline.plan.steps):
            return None
        return self._tiled(outline, form)

    def _tiled(self, outline: Outline, form: Form) -> Plan | None:
        planner = self._planner
        if self._at_ease and outline.least_seconds > _WORTHWHILE * self._at_ease.least_seconds:
            return None
        if self._crowded and outline.least_seconds > _DEAR * self._written_seconds:
            self._try_checkpoints()
            if outline.least_seconds > self._to_beat:
                return None
        if self._best and outline.least_seconds > self._to_beat:
            return outline.given_up()
        plan = outline.tiled(_LEAST_SPARE * self._budget if self._closest else 0)
        if not plan.changes_graph and plan.graph is not form.graph:  # prepared for loops that it did not get
            plain = Plan.as_written(form.graph, planner.backend, self._role)
            plan = priced(replace(plain, budget=self._budget, left_whole=plan.left_whole), planner.scheduler)
        if not self._is_roomy(plan) and (plan.changes_graph or not plan.fits):
            if plan.fits and seconds(plan) <= _SQUEEZED * outline.least_seconds:
                self._at_ease = outline
            else:
                self._crowded.append(outline)
        self._consider(plan)
        return plan

    def _try_checkpoints(self) -> None:
        # Two caps can come to the same loops.
        outlines = {outline.least_seconds: outline for outline in self._crowded}.values()
        self._crowded = []
        self._checkpoint(sorted(outlines, key=lambda outline: (outline.is_cramped, outline.least_seconds)))

    def _checkpoint(self, outlines: list[Outline]) -> None:
        for outline in self._promising(outlines):
            if plan := outline.checkpointed(self._to_beat):
                self._consider(plan)

    def _promising(self, outlines: list[Outline]) -> Iterator[Outline]:
        """Those whose checkpoints could beat the best plan, as it stands when their turn comes."""
        for outline in outlines:
            if self._best and (self._planner.is_probe or (outline.is_cramped and self._best.has_checkpoints)):
                break
            if CHEAP * outline.least_seconds < self._to_beat:
                yield outline

    def _consider(self, plan: Plan) -> None:
        if not plan.fits:
            self._planner.effort.nodes -= len(plan.graph.nodes) if self._planner.depth else 0
            if self._closest is None or plan.least_peak < _PROGRESS * self._closest.least_peak:
                self._closest = plan
        elif self._best is None or seconds(plan) < self._to_beat:
            self._best = plan

    def _is_roomy(self, plan: Plan) -> bool:
        return plan.price.peak_outside_loops <= _ROOMY * self._budget

    @cached_property
    def _written_seconds(self) -> float:
        return seconds(Plan.as_written(self._graph, self._planner.backend))

    @property
    def _to_beat(self) -> float:
        return _WORTHWHILE * seconds(self._best) if self._best else math.inf

    @property
    def _is_cheap(self) -> bool:
        """Whether the best plan is about as fast as the graph as written, with no value computed again."""
        best = self._best
        if best is None or best.has_checkpoints:
            return False
        return not best.changes_graph or seconds(best) <= CHEAP * self._written_seconds


def _left_by_any_cap(price: Price, cap: float) -> int:
    """The bytes at the peak that a lower cap will not remove.

    They are the running loop's, and those of the tensors that are stored although they are above this cap.
    """
    return price.loop_at_peak + sum(size for size in price.tensors_at_peak if size > cap)
