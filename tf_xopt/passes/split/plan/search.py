"""Searches for a plan that holds one graph within a budget.

Each attempt caps the size of a stored tensor. A high cap stores most and so repeats least work, and the
search stops at the first that fits. Branches, a user's loops and the trips of generated loops are planned by
the same search, each with the room that the graph around it leaves.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tf_xopt.backends import Backend
from tf_xopt.graph.ir import Graph, Node
from tf_xopt.passes.split.plan.consistency import choose_consistently
from tf_xopt.passes.split.plan.plan import Compute, Loop, Plan, Price, Role, Step, nested_plans
from tf_xopt.passes.split.plan.pricing import Pricer, priced
from tf_xopt.passes.split.plan.recipes import Choice, Limits
from tf_xopt.passes.split.plan.sizing import Sizer
from tf_xopt.passes.split.plan.steps import steps_of
from tf_xopt.passes.split.plan.timing import LoopModel
from tf_xopt.passes.split.prepare.cuttable import with_cuttable_ops
from tf_xopt.passes.split.prepare.into_bodies import move_into_bodies
from tf_xopt.passes.split.prepare.running import with_cuttable_statistics
from tf_xopt.passes.split.tasks import Body
from tf_xopt.rules import traits

_DEEPEST_NESTING = 3
_CAP_STEP = 3
_LOWEST_CAP = 1 / 4096  # of the budget
# The search ends when this many caps have brought no progress, for a trip and for any other graph.
_PATIENCE_IN_TRIP, _PATIENCE = 2, 4
_PROGRESS = 0.98  # a peak below this share of the lowest so far
# The shares of its room that a loop is given, one after another, while the whole plan does not fit.
_SHARES_OF_ROOM = (1, 0.9, 0.5, 0.2)
_LEAST_SPARE = 0.02  # of the budget. With less, a lower cap would spend long on loops that seldom fit
_FAR_OVER = 1.5  # a lower cap also regroups the loops, which seldom gains more than this factor
_LEAST_ROOM = 1 / 32  # what a loop gets, of the budget, when the rest of the graph leaves it less


@dataclass
class Effort:
    """Bounds the search, which would otherwise grow exponentially with nesting where nothing fits."""

    # Counts down the nodes of the trips that were planned in vain, by a planner and all that derive from it.
    # Below zero a trip gets one attempt, and once one loop has failed to fit, the rest are not nested.
    nodes: int = 2000


@dataclass(frozen=True)
class Planner:
    backend: Backend
    threshold: float = math.inf  # a larger tensor is stored only if it cannot be cut
    tile_ceiling: float = math.inf  # no tensor of a trip is larger
    scheduler: str | None = "best"  # None if the schedule pass is off
    merges_loops: bool = True
    depth: int = 0  # how many generated loops are around the graph
    effort: Effort = field(default_factory=Effort)

    def plan(self, graph: Graph, budget: float, role: Role = Role.FUNCTION) -> Plan:
        """The first plan that fits, or else the one that comes closest."""
        closest: Plan | None = None
        patience = _PATIENCE_IN_TRIP if self.depth else _PATIENCE
        for cap in self._caps(graph, budget):
            plan = self._attempt(graph, budget, role, cap, _LEAST_SPARE * budget if closest else 0)
            if plan.fits:
                return plan
            self.effort.nodes -= len(graph.nodes) if self.depth else 0
            if closest is None or plan.least_peak < _PROGRESS * closest.least_peak:
                closest = plan
            else:
                patience -= 1
            if not patience or self._is_spent or _left_by_any_cap(plan.price, cap) > _FAR_OVER * budget:
                break
        assert closest is not None
        return closest

    def sizer(self, body: Body, model: LoopModel) -> Sizer:
        def plan_trip(trip: Graph, room: float, ceiling: float) -> Plan:
            return self.inside_loop(ceiling).plan(trip, room, Role.TRIP)

        can_nest = self.depth + 1 < _DEEPEST_NESTING
        return Sizer(
            body, model, self.backend, self.tile_ceiling, self.scheduler, plan_trip if can_nest else None
        )

    def inside_loop(self, ceiling: float) -> Planner:
        return replace(self, threshold=ceiling, tile_ceiling=ceiling, depth=self.depth + 1)

    @property
    def _is_spent(self) -> bool:
        return self.depth > 0 and self.effort.nodes < 0

    def _caps(self, graph: Graph, budget: float) -> Iterator[float]:
        """Each is at most a third of the last, and excludes at least one more size of tensor."""
        cap = min(budget, self.threshold)
        yield cap
        sizes = {value.nbytes for node in graph.nodes if node.inputs for value in node.outputs}
        while smaller := [size for size in sizes if _LOWEST_CAP * budget < size <= cap]:
            cap = min(cap / _CAP_STEP, max(smaller) - 1)
            yield cap

    def _attempt(self, graph: Graph, budget: float, role: Role, cap: float, spare: float) -> Plan:
        """It gives up before sizing the loops unless the rest leaves them `spare` bytes of the budget."""
        choice = self._choose(graph, budget, cap)
        left_whole = choice.left_whole(self._always_stored(cap))
        outline = Plan(choice.graph, self.backend, steps_of(choice), role, budget, left_whole=left_whole)
        plan = self._sized(outline, choice, spare)
        if plan.changes_graph or choice.graph is graph:
            return plan
        # The graph was prepared for loops that it did not get.
        plain = replace(Plan.as_written(graph, self.backend, role), budget=budget, left_whole=left_whole)
        return priced(plain, self.scheduler)

    def _always_stored(self, cap: float) -> float:
        """The size up to which a tensor is as fast whole as in tiles."""
        return min(
            cap, self.backend.profile.cache_size if self.depth else self.backend.profile.worth_splitting
        )

    def _choose(self, graph: Graph, budget: float, cap: float) -> Choice:
        """The recipes and their loops, on the graph as it had to be prepared for them."""
        graph = with_cuttable_ops(graph, cap, budget, self.backend)
        limits = Limits(
            always_stored=self._always_stored(cap),
            cap=cap,
            tile_bytes=min(self.tile_ceiling, budget / 2),
            counts_fused=self.threshold < math.inf,
        )
        choice = choose_consistently(move_into_bodies(graph, cap), limits, self.backend, self.merges_loops)
        for _ in range(2):  # a softmax in a loop's way is decomposed, and the next may then be in the way
            blockers = {n for v, n in choice.blocked.items() if n.op in traits.COMPOSITE and v.nbytes > cap}
            reducing = [s.node for group in choice.groups for s in group.sinks.values() if s.is_reducing]
            decomposed = with_cuttable_statistics(
                choice.graph, blockers, reducing, cap, self.backend.is_compiled
            )
            if decomposed is choice.graph:
                break
            choice = choose_consistently(decomposed, limits, self.backend, self.merges_loops)
        return choice

    def _sized(self, outline: Plan, choice: Choice, least_spare: float) -> Plan:
        """The outline with a tile for each loop and a plan for each nested graph, priced."""
        pricer, steps, budget = Pricer(outline, self.scheduler), list(outline.steps), outline.budget
        if pricer.peak_outside_loops > budget:
            return replace(outline, price=pricer.lower_bound())
        if pricer.peak_outside_loops > budget - least_spare and pricer.sketch.runners:
            return replace(outline, price=pricer.lower_bound()._replace(is_given_up=True))
        sizers = {
            position: self.sizer(step.body, choice.model(step.body))
            for position, step in enumerate(steps)
            if isinstance(step, Loop)
        }
        closest: Plan | None = None
        for share in _SHARES_OF_ROOM:
            is_retry = closest is not None
            rooms = pricer.rooms(steps if is_retry else None)
            rooms = {position: max(share * room, _LEAST_ROOM * budget) for position, room in rooms.items()}
            gives_up = False
            for position, room in sorted(rooms.items(), key=lambda item: item[1]):  # the hardest first
                step = steps[position]
                if is_retry and sum(pricer.footprint(step)) <= room:
                    continue
                if isinstance(step, Compute):
                    steps[position] = replace(step, nested=self._nested(step.node, room))
                else:
                    steps[position] = sizers[position].fastest(room, may_nest=not gives_up)
                gives_up |= self.effort.nodes < 0 and _cannot_shrink(steps[position])
            plan = pricer.priced(steps)
            # What libraries take for one loop stays resident, and so crowds all other steps.
            if not plan.fits and (spare := budget - (plan.price.peak - plan.price.library)) > 0:
                steps = [
                    sizers[position].with_library_within(step, spare) if isinstance(step, Loop) else step
                    for position, step in enumerate(steps)
                ]
                plan = pricer.priced(steps)
            if closest is None or (plan.price.peak < closest.price.peak and not plan.is_hopeless):
                closest = plan
            if plan.fits or not rooms or self._is_spent or any(map(_cannot_shrink, steps)):
                break
        assert closest is not None
        return closest

    def _nested(self, node: Node, room: float) -> tuple[Plan, ...]:
        return tuple(
            replace(self, backend=self.backend.inside(node, graph)).plan(graph, room, Role.of(node, graph))
            for graph in node.subgraphs
        )


def _left_by_any_cap(price: Price, cap: float) -> int:
    """The bytes at the peak that a lower cap will not remove.

    They are the running loop's, and those of the tensors that are stored although they are above this cap.
    """
    return price.loop_at_peak + sum(size for size in price.tensors_at_peak if size > cap)


def _cannot_shrink(step: Step) -> bool:
    """Whether it is over its room at its smallest, so that giving it less will not help."""
    if isinstance(step, Loop) and step.tile == step.body.least_tile and sum(step.footprint) > step.room:
        return True
    return not all(plan.fits for plan in nested_plans(step))
