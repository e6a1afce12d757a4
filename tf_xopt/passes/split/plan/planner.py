"""Plans a graph and those nested in it, and makes the outline for each cap that the search tries.

Branches, a user's loops and the trips of generated loops are planned by the same search, each with the room
that the graph around it leaves.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from tf_xopt.backends import Backend
from tf_xopt.cost.heap import Footprint
from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import SELDOM, Graph, Node
from tf_xopt.passes.split.plan.consistency import choose_consistently
from tf_xopt.passes.split.plan.large_search import MANY_NODES, LargeSearch
from tf_xopt.passes.split.plan.outline import Outline
from tf_xopt.passes.split.plan.plan import Plan, Role
from tf_xopt.passes.split.plan.pricing import nested_footprint, seconds
from tf_xopt.passes.split.plan.recipes import Choice, Limits
from tf_xopt.passes.split.plan.search import CHEAP, Search
from tf_xopt.passes.split.plan.sizing import Sizer
from tf_xopt.passes.split.plan.steps import steps_of
from tf_xopt.passes.split.plan.timing import LoopModel
from tf_xopt.passes.split.prepare.accumulation import with_accumulation
from tf_xopt.passes.split.prepare.cuttable import with_cuttable_ops
from tf_xopt.passes.split.prepare.draws import with_cuttable_draws
from tf_xopt.passes.split.prepare.into_bodies import move_into_bodies
from tf_xopt.passes.split.prepare.running import with_cuttable_statistics
from tf_xopt.passes.split.prepare.stored_values import with_aliases_to_tile
from tf_xopt.passes.split.prepare.trips import trip_graph
from tf_xopt.passes.split.prepare.user_loops import Form
from tf_xopt.passes.split.tasks import Body
from tf_xopt.rules import traits
from tf_xopt.rules.exchanges import Cluster
from tf_xopt.rules.random import STATEFUL

_DEEPEST_NESTING = 3
_FOR_HOLES = 1 / 4  # of the room of a user's loop, if they are what keeps it from fitting
_SMALL_DRAW, _MANY_DRAWS = 1 / 256, 1 / 8  # of the budget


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
    cluster: Cluster | None = None  # the replicas that its loops may be spread over
    least_recipe: float = math.inf  # a value of this size may be a recipe, however fast it would be whole
    depth: int = 0  # how many generated loops are around the graph
    effort: Effort = field(default_factory=Effort)

    def plan(self, graph: Graph, budget: float, role: Role = Role.FUNCTION) -> Plan:
        """The fastest plan that was found to fit, or else the one that comes closest."""
        search = LargeSearch if len(graph.nodes) > MANY_NODES else Search
        return search(self, graph, budget, role).run()

    def tightened(self, plan: Plan, graph: Graph, budget: float) -> Plan:
        """For a little less than the plan that `graph` got. Checkpoints adapt to that with no new search."""
        if plan.has_checkpoints and not plan.is_reformed:
            outline = self.outline(Form(graph, False), budget, plan.role, plan.cap, is_reformed=False)
            if found := outline.checkpointed(CHEAP * seconds(plan)):
                return found
        return self.plan(graph, budget, plan.role)

    def nested(self, node: Node, room: float) -> tuple[Plan, ...]:
        """A loop's body that fits may still leave too many holes. Then smaller tensors are tried."""

        def footprint(plans: Sequence[Plan]) -> Footprint:
            return nested_footprint(node, plans, self.backend, self.scheduler)

        plans = self._each_within(node, room)
        first = footprint(plans)
        is_for_holes = first.total > room and first.library > max(plan.price.library for plan in plans)
        if not (is_for_holes and all(plan.fits for plan in plans)):
            return plans
        spare = _FOR_HOLES * room
        ceiling = min(self.backend.churn_ceiling(size, math.inf, spare) for size in first.made)
        finer = replace(
            self, threshold=min(self.threshold, ceiling), tile_ceiling=min(self.tile_ceiling, ceiling)
        )._each_within(node, room - spare)
        return finer if all(plan.fits for plan in finer) and footprint(finer).total < first.total else plans

    def _each_within(self, node: Node, room: float) -> tuple[Plan, ...]:
        planner = replace(self, cluster=None, least_recipe=math.inf) if SELDOM in node.attrs else self
        return tuple(
            replace(planner, backend=self.backend.inside(node, graph)).plan(graph, room, Role.of(node, graph))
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
            self.cluster,
        )

    def _plan_trip(self, body: Body, tile: Size, is_first: bool, room: float, ceiling: float) -> Plan:
        """Repeated blocks share one plan, whose ops have the names of the first."""
        key = body.work, tile, is_first, room, ceiling, self.depth, self.backend
        if key not in self.effort.trips:
            trip = trip_graph(body, tile, self.backend.is_compiled, is_first)
            trip = with_aliases_to_tile(trip, room, self.backend, is_trip=True)
            self.effort.trips[key] = self.inside_loop(ceiling).plan(trip, room, Role.TRIP)
        return self.effort.trips[key]

    def inside_loop(self, ceiling: float) -> Planner:
        alone = replace(self, cluster=None, least_recipe=math.inf)
        return replace(alone, threshold=ceiling, tile_ceiling=ceiling, depth=self.depth + 1)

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
        profile = self.backend.profile
        return min(cap, self.least_recipe - 1, profile.cache_size if self.depth else profile.worth_splitting)

    def _choose(self, graph: Graph, budget: float, cap: float) -> Choice:
        """The recipes and their loops, on the graph as it had to be prepared for them."""
        graph = with_accumulation(graph, cap, budget, self.backend.is_compiled)
        graph = with_cuttable_ops(graph, cap, budget, self.backend)
        # A stateful draw can neither wait nor be repeated, so many that would each fit are in the way too.
        if sum(node.output.nbytes for node in graph.nodes if node.op in STATEFUL) > _MANY_DRAWS * budget:
            graph = with_cuttable_draws(
                graph, min(cap, _SMALL_DRAW * budget), budget, self.backend.is_compiled
            )
        limits = Limits(
            always_stored=self._always_stored(cap),
            cap=cap,
            tile_bytes=min(self.tile_ceiling, self.backend.largest_tile, budget / 2),
            counts_fused=self.threshold < math.inf,
            budget=budget,
            cluster=self.cluster,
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
            decomposed = with_aliases_to_tile(decomposed, budget, self.backend)
            choice = choose_consistently(decomposed, limits, self.backend, self.merges_loops)
        return choice
