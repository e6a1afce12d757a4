"""Searches for the fastest way to hold one graph within a budget.

Each attempt caps the size of a stored tensor, forms the loops, builds them and simulates the
result. If that does not fit, the loops get only what the rest of the graph leaves, and then the
cap comes down. A loop's body is planned by the same search, which gives nested loops.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from tf_xopt.backends.backend import Place, Site
from tf_xopt.backends.layouts import with_long_rows
from tf_xopt.cost import schedulers
from tf_xopt.cost.heap import heap_of, library_bytes, peak_bytes
from tf_xopt.graph.extents import has_extents
from tf_xopt.graph.ir import Graph, Node
from tf_xopt.passes.context import Context, Note
from tf_xopt.passes.schedule import arranged
from tf_xopt.passes.split import candidates, notes
from tf_xopt.passes.split.assembly import Assembly, Step
from tf_xopt.passes.split.consistency import choose_consistently
from tf_xopt.passes.split.emit import Schedule
from tf_xopt.passes.split.into_bodies import move_into_bodies
from tf_xopt.passes.split.loops import Loop
from tf_xopt.passes.split.recipes import Choice, Limits
from tf_xopt.passes.split.running import is_one_long_row, with_running_state
from tf_xopt.passes.split.tiles import Result, Trip, build_trip
from tf_xopt.passes.split.tiling import LoopModel, Tiling, division, evened
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.rules import traits
from tf_xopt.rules.rule import index_type

_DEEPEST_NESTING = 3
_CAP_STEP = 3
_SEARCH_NODES = 20_000
# What a loop gets when the rest of the graph leaves it nothing, as a share of the budget.
_LEAST_SHARE = 1 / 32


@dataclass
class Plan:
    graph: Graph
    peak: int
    notes: list[Note] = field(default_factory=list)
    floor: float = 0  # if its loops were not shrunk because even that would not do, what they would leave
    again: Callable[[Planner], tuple[Plan, object]] | None = None  # builds the same loops

    @property
    def least(self) -> float:
        return self.floor or self.peak


@dataclass
class Effort:
    """Bounds the search, which would otherwise grow exponentially with nesting where nothing fits."""

    nodes: int  # how many more may be built before each graph gets its first attempt and no other

    def is_spent(self, depth: int) -> bool:
        return depth > 0 and self.nodes < 0


@dataclass(frozen=True)
class Planner:
    context: Context
    threshold: float  # no tensor above this is stored
    tile_ceiling: float
    effort: Effort = field(default_factory=lambda: Effort(_SEARCH_NODES))
    depth: int = 0  # how many generated loops are around the graph

    def plan(self, graph: Graph, budget: float) -> Plan:
        """The first plan that fits, or else the one that comes closest. Only the former is tuned."""
        found = self._untuned()._search(graph, budget)
        if not self.context.tuner or not found.again or found.peak > budget:
            return found
        tuned = found.again(self)[0]
        return tuned if tuned.peak <= budget else found

    def _untuned(self) -> Planner:
        return replace(self, context=replace(self.context, tuner=None)) if self.context.tuner else self

    def _search(self, graph: Graph, budget: float) -> Plan:
        best: Plan | None = None
        patience = 3 if self.depth == 0 else 1
        for cap in self._caps(graph, budget):
            attempt = self._attempt(graph, budget, cap, may_give_up=self.depth == 0)
            if attempt.peak <= budget:
                return attempt
            if best is None or attempt.least < 0.98 * best.least:
                best, best_cap = attempt, cap
            else:
                patience -= 1
            if patience < 0 or self.effort.is_spent(self.depth):
                break
        assert best is not None
        return self._attempt(graph, budget, best_cap, may_give_up=False) if best.floor else best

    def _caps(self, graph: Graph, budget: float) -> Iterator[float]:
        cap = min(budget, self.threshold)
        yield cap
        sizes = {value.nbytes for node in graph.nodes if node.inputs for value in node.outputs}
        while smaller := [size for size in sizes if budget / 4096 < size <= cap]:
            cap = min(cap / _CAP_STEP, max(smaller) - 1)
            yield cap

    def _attempt(self, graph: Graph, budget: float, cap: float, may_give_up: bool) -> Plan:
        choice = self._choose(graph, budget, cap)
        if not choice.models and not any(node.subgraphs for node in graph.nodes):
            return Plan(graph, self._peak(graph, budget), notes.left_whole(choice, self.depth))
        assembly = Assembly(choice, self.context.backend)
        shares: dict[Step, float] = {}
        best: Plan | None = None
        for caution in (0.9, 0.5, 0.2):
            plan, emitted = self._build(choice, assembly, shares, budget)
            if best is not None and plan.peak >= best.peak and caution < 0.5:
                break
            best = plan if best is None or plan.peak < best.peak else best
            if best.peak <= budget or self.effort.is_spent(self.depth):
                break
            left = self._room_left(plan.graph, budget)
            if may_give_up and min(left.values(), default=0) < 0:
                return replace(best, floor=budget - min(left.values()))
            wanted = {
                step: max(caution * left.get(node, budget), _LEAST_SHARE * budget)
                for step, node in emitted.items()
            }
            if wanted == shares:
                break
            shares = wanted
        assert best is not None
        if not any(note.loop for note in best.notes):
            return Plan(graph, self._peak(graph, budget), best.notes)
        return best

    def _choose(self, graph: Graph, budget: float, cap: float) -> Choice:
        backend, merges = self.context.backend, "merge-loops" in self.context.enabled
        floor = min(cap, backend.profile.cache_size if self.depth else backend.profile.worth_splitting)
        limits = Limits(
            floor, cap, min(self.tile_ceiling, budget / 2), is_cap_exact=self.threshold < math.inf
        )
        choice = choose_consistently(move_into_bodies(graph, cap), limits, backend, merges)
        for _ in range(2):  # opening up one softmax can bring the next one into view
            composites = {n for v, n in choice.blocked.items() if n.op in traits.COMPOSITE and v.nbytes > cap}
            composites.update(n for n in choice.graph.nodes if is_one_long_row(n, cap))
            sinks = [sink for loop in choice.models for sink in loop.sinks.values()]
            subjects = {s.node.inputs[0] for s in sinks if s.is_reducing and s.node.op in ("Max", "Mean")}
            if not composites and not subjects:
                break
            opened = with_running_state(choice.graph, composites, subjects, backend.is_compiled)
            if opened is choice.graph:
                break
            choice = choose_consistently(opened, limits, backend, merges)
        return choice

    def _peak(self, graph: Graph, budget: float) -> int:
        return peak_bytes(arranged(graph, self.context, budget), self.context.backend)

    def _room_left(self, graph: Graph, budget: float) -> dict[Node, float]:
        """For each loop or branch, the budget less what is live around it."""
        heap = heap_of(graph, self.context.backend)
        run = heap.simulate(schedulers.schedule(graph, heap, self.context.options.scheduler))
        return {
            node: budget - live + heap.working[node] + library_bytes(node, heap.backend)
            for node, live in zip(run.order, run.live)
            if node.subgraphs
        }

    def _build(
        self, choice: Choice, assembly: Assembly, shares: dict[Step, float], budget: float
    ) -> tuple[Plan, dict[Step, Node]]:
        written = notes.left_whole(choice, self.depth)
        computed: set[Node] = set()

        def schedule_of(loop: Loop) -> Schedule:
            schedule, inner = self._schedule(choice, assembly, loop, shares.get(loop, budget))
            written.extend([notes.describe_loop(loop, schedule, choice, computed, self.depth), *inner])
            computed.update(task.node for task in loop.tasks)
            return schedule

        def nested(node: Node, subgraph: Graph) -> Graph:
            planner = replace(self, context=self.context.inside(node, subgraph))
            plan = planner.plan(subgraph, shares.get(node, budget))
            written.extend(plan.notes)
            return plan.graph

        graph, emitted = assembly.build(schedule_of, nested)
        self.effort.nodes -= sum(len(inner.nodes) for inner in graph.walk()) if self.depth else 0
        again = functools.partial(
            Planner._build, choice=choice, assembly=assembly, shares=shares, budget=budget
        )
        return Plan(graph, self._peak(graph, budget), written, again=again), dict(emitted)

    def _schedule(
        self, choice: Choice, assembly: Assembly, loop: Loop, budget: float
    ) -> tuple[Schedule, list[Note]]:
        """Chooses a loop's tile and builds its trips."""
        model, backend = choice.models[loop], self.context.backend
        planner, ceiling = self, min(self.tile_ceiling, budget)
        usual = min(ceiling, backend.profile.cache_size)
        if (
            calm := backend.churn_ceiling(usual, int(model.largest_bytes(loop.units) / usual), 0.7 * budget)
        ) < math.inf:
            ceiling = calm
            planner = replace(self, tile_ceiling=ceiling)  # nested loops' trips add to the waste
        flat = functools.partial(self._flat_schedule, choice, loop, assembly.results(loop))
        for _ in range(4):
            tiling = model.best(ceiling)
            schedule = flat(tiling)
            needed = self._trip_bytes(schedule)
            if needed <= budget or tiling.is_nested or schedule.tile <= model.least:
                break
            ceiling = 0.95 * model.largest_bytes(schedule.tile) * budget / needed
        written: list[Note] = []
        if self.context.tuner and not any(has_extents(value.type.shape) for value in schedule.trip.stored):
            winner = candidates.fastest(
                [tiling, *model.ranked(ceiling)],
                lambda option: planner._untuned()._nested(flat(option), option, model, budget)[0],
                self.context,
                budget,
            )
            if isinstance(winner, str):
                written.append(Note(Entry.LEFT_ALONE, f"a loop was not tuned: {winner}"))
            else:
                tiling, schedule = winner, flat(winner)
        schedule, inner = planner._nested(schedule, tiling, model, budget)
        # A nested loop that only cuts the tile's own axis again holds a second copy of the state for nothing.
        loops = [note.loop for note in inner if note.loop]
        if len(loops) == 1 and loops[0].extent == schedule.tile and loops[0].tile >= model.least:
            single = flat(Tiling(tiling.seconds, loops[0].tile))
            largest = model.largest_bytes(max(single.tile, single.remainder))
            if self._trip_bytes(single) <= budget and largest <= planner.tile_ceiling:
                return single, written
        return schedule, [*inner, *written]

    def _flat_schedule(self, choice: Choice, loop: Loop, results: list[Result], tiling: Tiling) -> Schedule:
        backend, least = self.context.backend, choice.models[loop].least
        longest = max(
            n for task in loop.tasks for v in (*task.node.inputs, *task.node.outputs) for n in (*v.shape, 1)
        )

        def trip(units: int) -> Trip:
            built = build_trip(loop, choice.tasks, results, units, index_type(longest), backend.is_compiled)
            graph = with_long_rows(built.graph, backend.profile.shortest_row * tiling.is_turned)
            for lowering in backend.lowerings[1:2]:
                graph = lowering.rewrite(graph, Site(Place.TRIP, self.context.rewrote, self.tile_ceiling))
            return replace(built, graph=graph)

        tile = evened(tiling.tile, loop.units, least, backend.profile.alignment)
        tile, left, trips = division(tile, loop.units, least)
        return Schedule(results, loop.units, tile, left, trips, trip(tile), trip(left) if left else None)

    def _trip_bytes(self, schedule: Schedule) -> int:
        return heap_of(schedule.trip.graph, self.context.backend, is_loop_body=True).expected().peak

    def _nested(
        self, schedule: Schedule, tiling: Tiling, model: LoopModel, budget: float
    ) -> tuple[Schedule, list[Note]]:
        """Plans the trips in their turn, if they need that."""
        largest = model.largest_bytes(max(schedule.tile, schedule.remainder))
        is_too_large = self._trip_bytes(schedule) > budget or largest > self.tile_ceiling
        inner: list[Note] = []
        if (tiling.is_nested or is_too_large) and self.depth + 1 < _DEEPEST_NESTING:
            deeper = replace(self, threshold=self.tile_ceiling, depth=self.depth + 1)
            for part, planner in ((schedule.first_trip, deeper._untuned()), (schedule.trip, deeper)):
                if part:
                    room = max(budget - sum(v.nbytes for v in part.graph.outputs), budget / 4)
                    plan = planner.plan(part.graph, room)
                    part.graph, inner = plan.graph, plan.notes
        return schedule, inner
