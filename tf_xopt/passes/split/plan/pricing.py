"""What a plan takes from shapes alone: its price, which is its memory, and its time.

The memory model is the one that later checks the emitted graph. Here it is given sketches.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tf_xopt.backends import Backend
from tf_xopt.cost import holding
from tf_xopt.cost.heap import Footprint, Heap, Simulation, heap_of
from tf_xopt.cost.schedulers import WRITTEN, written_order
from tf_xopt.cost.timing import fused_values, seconds_when_whole
from tf_xopt.graph.extents import Size, planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.trip_counts import expected_trips
from tf_xopt.passes.split.plan.plan import Loop, Plan, Price, Role, Step, nested_plans
from tf_xopt.passes.split.plan.shares import Shares
from tf_xopt.passes.split.plan.sketch import PlanSketch, Sketch, TripSketch
from tf_xopt.passes.split.tasks import Body

_NEVER_ENOUGH = 0  # a budget with which the leanest order is always looked for
_FAR_OVER, _FILLED = 1.5, 0.9


class Pricer:
    """Prices the plans that differ from one only in their tiles and nested plans.

    `scheduler` is the schedule pass's, which forces an order on the ops if need be. None if it is off.
    """

    def __init__(self, plan: Plan, scheduler: str | None) -> None:
        # Checkpoints were chosen for the steps' own order.
        is_ordered = scheduler == "best" and plan.has_checkpoints
        self._plan, self._scheduler = plan, WRITTEN if is_ordered else scheduler
        self.sketch = PlanSketch(plan)
        is_loop_body = plan.role is Role.LOOP_BODY
        if self.sketch.graph is plan.graph and not self.sketch.runners:
            self._outline = heap_of(plan.graph, plan.backend, is_loop_body)
        else:
            footprints = self.sketch.footprints | dict.fromkeys(self.sketch.runners, Footprint())
            is_trip = plan.role is Role.TRIP
            self._outline = Heap(self.sketch.graph, plan.backend, is_loop_body, footprints, is_trip)
        self._outline_run = self._leanest_outline()
        self.peak_outside_loops = self._outline_run.peak

    def _leanest_outline(self) -> Simulation:
        """Looks for a better order only if that could change the loops' rooms, or make the plan fit."""
        heap, budget = self._outline, self._plan.budget
        if self._scheduler == WRITTEN and self.sketch.runners:
            return heap.simulate(written_order(self.sketch.graph, heap))
        if heap.expected().peak > _FAR_OVER * budget and self._scheduler and heap.least_peak() > budget:
            return min(
                heap.expected(),
                heap.simulate(written_order(self.sketch.graph, heap)),
                key=lambda run: run.peak,
            )
        is_roomy = heap.expected().peak <= budget / 16 or not self.sketch.runners
        return self._run(heap, budget if is_roomy else _NEVER_ENOUGH)

    def priced(self, steps: Sequence[Step]) -> Plan:
        heap, run = self.simulate(steps)
        price = self._price(heap, run, steps)
        price = price._replace(is_given_up=any(p.is_hopeless for step in steps for p in nested_plans(step)))
        return replace(self._plan, steps=tuple(steps), price=price)

    def lower_bound(self) -> Price:
        """If the loops and nested graphs took no memory."""
        return self._price(self._outline, self._outline_run, self._plan.steps)

    def _price(self, heap: Heap, run: Simulation, steps: Sequence[Step]) -> Price:
        price = Price(
            run.peak,
            heap.library,
            self.peak_outside_loops,
            tensor_sizes=heap.tensor_sizes,
            hoisted=heap.hoisted,
            made=heap.made,
        )
        if run.peak <= self._plan.budget:
            return price
        node, runners = run.order[run.peak_step], self.sketch.runners
        is_loop = node in runners and isinstance(steps[runners[node]], Loop)
        # A loop's results are live together with the blanks that they grow in, in the same buffers.
        live = [value for value in heap.live_at_peak(run) if not (is_loop and value.node is node)]
        return price._replace(
            tensors_at_peak=tuple(value.nbytes for value in live),
            loop_at_peak=heap.footprints[node].working if is_loop else 0,
        )

    def simulate(self, steps: Sequence[Step]) -> tuple[Heap, Simulation]:
        if not self.sketch.runners:
            return self._outline, self._outline_run
        heap = self.heap(steps)
        return heap, self._run(heap, self._plan.budget)

    def tightest(self) -> tuple[Heap, Simulation]:
        """Loops fill the room that they get, so this leaves them out unless they take clearly more."""
        heap, run = self.simulate(self._plan.steps)
        is_filled = self.peak_outside_loops >= _FILLED * run.peak
        return (self._outline, self._outline_run) if is_filled else (heap, run)

    def heap(self, steps: Sequence[Step] | None) -> Heap:
        """Without `steps`, the loops and nested graphs take no memory."""
        return self._outline.with_footprints(self._footprints(steps)) if steps else self._outline

    def rooms(self, steps: Sequence[Step] | None = None) -> dict[int, float]:
        """For each loop or nested graph, by its step's position: the budget, less what is live around it.

        Without `steps`, it is as if the others took no memory.
        """
        footprints = self._footprints(steps) if steps else dict.fromkeys(self.sketch.runners, Footprint())
        run = (
            self._run(self._outline.with_footprints(footprints), _NEVER_ENOUGH)
            if steps
            else self._outline_run
        )
        return {
            self.sketch.runners[node]: self._plan.budget - live + footprints[node].total
            for node, live in zip(run.order, run.live)
            if node in footprints
        }

    def _footprints(self, steps: Sequence[Step]) -> dict[Node, Footprint]:
        return {node: self.footprint(steps[position]) for node, position in self.sketch.runners.items()}

    def footprint(self, step: Step) -> Footprint:
        if isinstance(step, Loop):
            return step.footprint
        if not step.nested:
            return Footprint.of(step.node, self._plan.backend)
        return nested_footprint(step.node, step.nested, self._plan.backend, self._scheduler)

    def _run(self, heap: Heap, budget: float) -> Simulation:
        return _run(self.sketch, heap, budget, self._scheduler)


def priced(plan: Plan, scheduler: str | None) -> Plan:
    """The plan with its price. Its loops and nested plans must have theirs."""
    return Pricer(plan, scheduler).priced(plan.steps)


def trip_price(
    body: Body, tile: Size, backend: Backend, budget: float = math.inf, scheduler: str | None = None
) -> Price:
    """For a trip with no loops of its own."""
    sketch = TripSketch(body, tile, backend)
    heap = Heap(sketch.graph, backend, False, sketch.footprints, is_trip=True)
    run = _run(sketch, heap, budget, scheduler)
    return Price(run.peak, heap.library, run.peak, tensor_sizes=heap.tensor_sizes, made=heap.made)


def nested_footprint(node: Node, plans: Sequence[Plan], backend: Backend, scheduler: str | None) -> Footprint:
    """For a node whose subgraphs have these plans. A loop that is held runs one trip at a time."""
    parts = [plan.price.footprint(plan.backend == backend) for plan in plans]
    return Footprint.of_any(parts, 1 if scheduler else backend.concurrent_trips(node)).run_by(node, backend)


def loop_footprint(loop: Loop, trips: Sequence[Price], backend: Backend) -> Footprint:
    """From the prices of its trip and of its remainder."""
    body, merging, widening = loop.body, [0], 0
    for result in body.results:
        parts = [type.nbytes for type in result.part_types(loop.tile, body.units)]
        if (combiner := result.sink.rule.combiner) and result.sink.is_reducing:
            state = sum(type.nbytes for type in loop.state_types(result))
            widening += state - sum(parts)
            merging.append(state * (combiner.merge_copies + (state > sum(parts))))
        else:
            merging += [
                n * backend.collection_copies(result.axis(v))[0] for n, v in zip(parts, result.values)
            ]
    working, library, _, made = Footprint.of_any([trip.footprint() for trip in trips])
    once = Footprint(working + widening + max(merging), library, made=made)
    alone = once.repeated(trips[0].tensor_sizes, planned(loop.division.trips), backend)
    return Shares(loop, loop.cluster).footprint(alone) if loop.cluster else alone


def seconds(plan: Plan) -> float:
    """The estimated time."""
    fused = fused_values(plan.graph, plan.backend)
    return sum(step_seconds(step, fused, plan.backend) for step in plan.steps)


def step_seconds(step: Step, fused: Collection[Value], backend: Backend) -> float:
    """`fused` is what `fused_values` gives for its graph. A branch counts as its dearest side."""
    if isinstance(step, Loop):
        return loop_seconds(step)
    node = step.node
    if not node.subgraphs:
        return seconds_when_whole([node], fused, backend)
    nested = step.nested or [Plan.as_written(graph, backend.inside(node, graph)) for graph in node.subgraphs]
    return max(map(seconds, nested)) * expected_trips(node)


def loop_seconds(loop: Loop) -> float:
    """The loop's own estimate takes no account of what the plan for its trip repeats."""
    alone = max(loop.seconds, seconds(loop.inner) * planned(loop.body.units) / loop.tile if loop.inner else 0)
    return Shares(loop, loop.cluster).seconds(alone) if loop.cluster else alone


def _run(sketch: Sketch, heap: Heap, budget: float, scheduler: str | None) -> Simulation:
    """As the schedule pass leaves it: in the back end's own order if that fits, or else in a forced one."""
    free = heap.expected()
    if free.peak <= budget or scheduler is None:
        return free
    return min(free, holding.held_run(sketch.graph, heap, scheduler, budget), key=lambda run: run.peak)
