"""Searches for the fastest plan that holds one graph within a budget.

Each attempt caps the size of a stored tensor. A high cap stores most and so repeats least work. A low one
puts a whole network in one loop over its batch, unless something ties the examples together. So the caps go
down until a plan fits. If that plan is slow, or there is none, each cap is tried with checkpoints too, and
the least estimated time wins.

Branches, a user's loops and the trips of generated loops are planned by the same search, each with the room
that the graph around it leaves.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from tf_xopt.backends import Backend
from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import Graph, Node
from tf_xopt.passes.split.plan.consistency import choose_consistently
from tf_xopt.passes.split.plan.outline import Outline
from tf_xopt.passes.split.plan.plan import Loop, Plan, Price, Role
from tf_xopt.passes.split.plan.pricing import priced, seconds
from tf_xopt.passes.split.plan.recipes import Choice, Limits
from tf_xopt.passes.split.plan.sizing import Sizer
from tf_xopt.passes.split.plan.steps import steps_of
from tf_xopt.passes.split.plan.timing import LoopModel
from tf_xopt.passes.split.prepare.accumulation import with_accumulation
from tf_xopt.passes.split.prepare.cuttable import with_cuttable_ops
from tf_xopt.passes.split.prepare.draws import with_cuttable_draws
from tf_xopt.passes.split.prepare.into_bodies import move_into_bodies
from tf_xopt.passes.split.prepare.running import with_cuttable_statistics
from tf_xopt.passes.split.prepare.trips import trip_graph
from tf_xopt.passes.split.prepare.user_loops import Form, loop_forms
from tf_xopt.passes.split.tasks import Body
from tf_xopt.rules import traits
from tf_xopt.rules.random import STATEFUL

_DEEPEST_NESTING = 3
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
_CHEAP, _DEAR = 1.15, 2
_SQUEEZED = 1.25  # loops that are this much slower than with the whole budget would gain from more room
_MANY_NODES = 3000  # in a larger graph, each cap takes a second or more
_SMALL_DRAW = 1 / 256  # of the budget
_WORTHWHILE = 0.95  # the share of the best time that another plan must be under, as estimates are rough


@dataclass
class Effort:
    """Bounds the search, which would otherwise grow exponentially with nesting where nothing fits."""

    # Counts down the nodes of the trips that were planned in vain, by a planner and all that derive from it.
    # Below zero a trip gets one attempt, and once one loop has failed to fit, the rest are not nested.
    nodes: int = 2000
    trips: dict[Hashable, Plan] = field(default_factory=dict)  # that need not be planned again


@dataclass(frozen=True)
class Planner:
    backend: Backend
    threshold: float = math.inf  # a larger tensor is stored only if it cannot be cut
    tile_ceiling: float = math.inf  # no tensor of a trip is larger
    scheduler: str | None = "best"  # None if the schedule pass is off
    merges_loops: bool = True
    is_probe: bool = False  # whether any plan that fits will do
    depth: int = 0  # how many generated loops are around the graph
    effort: Effort = field(default_factory=Effort)

    def plan(self, graph: Graph, budget: float, role: Role = Role.FUNCTION) -> Plan:
        """The fastest plan that was found to fit, or else the one that comes closest."""
        return _Search(self, graph, budget, role).run()

    def tightened(self, plan: Plan, graph: Graph, budget: float) -> Plan:
        """For a little less than the plan that `graph` got. Checkpoints adapt to that with no new search."""
        if plan.has_checkpoints and not plan.is_reformed:
            outline = self.outline(Form(graph, False), budget, plan.role, plan.cap, is_reformed=False)
            if found := outline.checkpointed(_CHEAP * seconds(plan)):
                return found
        return self.plan(graph, budget, plan.role)

    def nested(self, node: Node, room: float) -> tuple[Plan, ...]:
        return tuple(
            replace(self, backend=self.backend.inside(node, graph)).plan(graph, room, Role.of(node, graph))
            for graph in node.subgraphs
        )

    def sizer(self, body: Body, model: LoopModel) -> Sizer:
        can_nest = self.depth + 1 < _DEEPEST_NESTING
        return Sizer(
            body,
            model,
            self.backend,
            self.tile_ceiling,
            self.scheduler,
            self._plan_trip if can_nest else None,
        )

    def _plan_trip(self, body: Body, tile: Size, is_first: bool, room: float, ceiling: float) -> Plan:
        """Repeated blocks share one plan, whose ops have the names of the first."""
        key = body.work, tile, is_first, room, ceiling, self.depth, self.backend
        if key not in self.effort.trips:
            trip = trip_graph(body, tile, self.backend.is_compiled, is_first)
            self.effort.trips[key] = self.inside_loop(ceiling).plan(trip, room, Role.TRIP)
        return self.effort.trips[key]

    def inside_loop(self, ceiling: float) -> Planner:
        return replace(self, threshold=ceiling, tile_ceiling=ceiling, depth=self.depth + 1)

    @property
    def is_spent(self) -> bool:
        return self.depth > 0 and self.effort.nodes < 0

    def outline(self, form: Form, budget: float, role: Role, cap: float, is_reformed: bool) -> Outline:
        choice = self._choose(form.graph, budget, cap)
        left_whole = choice.left_whole(self._always_stored(cap))
        plan = Plan(
            choice.graph,
            self.backend,
            steps_of(choice),
            role,
            is_reformed,
            budget,
            cap,
            left_whole=left_whole,
        )
        return Outline(plan, choice, self)

    def _always_stored(self, cap: float) -> float:
        """The size up to which a tensor is as fast whole as in tiles."""
        return min(
            cap, self.backend.profile.cache_size if self.depth else self.backend.profile.worth_splitting
        )

    def _choose(self, graph: Graph, budget: float, cap: float) -> Choice:
        """The recipes and their loops, on the graph as it had to be prepared for them."""
        graph = with_accumulation(graph, cap, budget, self.backend.is_compiled)
        graph = with_cuttable_ops(graph, cap, budget, self.backend)
        # A stateful draw can neither wait nor be repeated, so many that would each fit are in the way too.
        if sum(node.output.nbytes for node in graph.nodes if node.op in STATEFUL) > _ROOMY * budget:
            graph = with_cuttable_draws(
                graph, min(cap, _SMALL_DRAW * budget), budget, self.backend.is_compiled
            )
        limits = Limits(
            always_stored=self._always_stored(cap),
            cap=cap,
            tile_bytes=min(self.tile_ceiling, budget / 2),
            counts_fused=self.threshold < math.inf,
            budget=budget,
        )
        choice = choose_consistently(move_into_bodies(graph, cap), limits, self.backend, self.merges_loops)
        for _ in range(2):  # a softmax in a loop's way is decomposed, and the next may then be in the way
            blockers = {n for v, n in choice.blocked.items() if n.op in traits.COMPOSITE and v.nbytes > cap}
            # Spelled out, it may let the loop cut an index that the large result has.
            crowded = (body for body in choice.groups.values() if limits.is_crowded(body))
            blockers.update(t.node for body in crowded for t in body.order if t.node.op in traits.COMPOSITE)
            reducing = [s.node for group in choice.groups for s in group.sinks.values() if s.is_reducing]
            decomposed = with_cuttable_statistics(
                choice.graph, blockers, reducing, cap, self.backend.is_compiled
            )
            if decomposed is choice.graph:
                break
            choice = choose_consistently(decomposed, limits, self.backend, self.merges_loops)
        return choice


class _Search:
    def __init__(self, planner: Planner, graph: Graph, budget: float, role: Role) -> None:
        self._planner, self._graph, self._budget, self._role = planner, graph, budget, role
        self._best: Plan | None = None  # of those that fit
        self._closest: Plan | None = None  # of the others
        self._at_ease: Outline | None = None  # one that fits, with its loops about as fast as they can be
        self._crowded: list[Outline] = []  # that store much, and have not been tried with checkpoints
        self._too_dear: set[float] = set()  # the least times of those whose checkpoints were not cheap

    def run(self) -> Plan:
        planner, graph = self._planner, self._graph
        patience = _PATIENCE_IN_TRIP if planner.depth else _PATIENCE
        for cap in self._caps():
            closest, plan = self._closest, self._attempt(Form(graph, False), cap)
            forms = loop_forms(graph, cap, planner.backend)
            others = [self._attempt(form, cap) for form in forms if not self._is_cheap]
            if self._best and (plan is None or self._is_roomy(plan) or planner.is_probe or self._is_cheap):
                break
            if len(graph.nodes) > _MANY_NODES and self._settles_for_checkpoints():
                break
            patience -= self._closest is closest and not (plan and plan.fits)
            # A form without a plan may get its loops under a lower cap.
            most = _FAR_OVER * self._budget
            is_stuck = all(each and _left_by_any_cap(each.price, cap) > most for each in (plan, *others))
            if not patience or planner.is_spent or is_stuck:
                break
        if self._crowded and not (self._best and (planner.is_probe or self._is_cheap)):
            self._try_checkpoints()
        found = self._best or self._closest
        assert found is not None
        return found

    def _caps(self) -> Iterator[float]:
        """Each is at most a third of the last, and excludes at least one more size of tensor."""
        cap = min(self._budget, self._planner.threshold)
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
        if self._at_ease and outline.least_seconds > _WORTHWHILE * self._at_ease.least_seconds:
            return None
        if self._crowded and outline.least_seconds > _DEAR * self._written_seconds:
            self._try_checkpoints()
            if outline.least_seconds > self._to_beat:
                return None
        if self._best and outline.least_seconds > self._to_beat:
            return replace(outline.plan, price=outline.pricer.lower_bound()._replace(is_given_up=True))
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

    def _settles_for_checkpoints(self) -> bool:
        """Whether they add so little to the latest outline that lower caps are not worth their planning."""
        if not self._crowded or (latest := self._crowded[-1]).least_seconds in self._too_dear:
            return False
        if plan := latest.checkpointed(min(_CHEAP * latest.least_seconds, self._to_beat)):
            self._consider(plan)
            self._crowded = []
        self._too_dear.add(latest.least_seconds)
        return plan is not None

    def _try_checkpoints(self) -> None:
        # Two caps can come to the same loops.
        outlines = {outline.least_seconds: outline for outline in self._crowded}.values()
        self._crowded = []
        for outline in sorted(outlines, key=lambda outline: (outline.is_cramped, outline.least_seconds)):
            if self._best and (self._planner.is_probe or (outline.is_cramped and self._best.has_checkpoints)):
                break
            is_promising = _CHEAP * outline.least_seconds < self._to_beat
            if is_promising and (plan := outline.checkpointed(self._to_beat)):
                self._consider(plan)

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
        return not best.changes_graph or seconds(best) <= _CHEAP * self._written_seconds


def _left_by_any_cap(price: Price, cap: float) -> int:
    """The bytes at the peak that a lower cap will not remove.

    They are the running loop's, and those of the tensors that are stored although they are above this cap.
    """
    return price.loop_at_peak + sum(size for size in price.tensors_at_peak if size > cap)
