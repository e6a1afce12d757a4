"""Offers the autotuner other tilings of a plan's loops, and puts the fastest into the plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from tf_xopt.cost.heap import peak_bytes
from tf_xopt.cost.timing import fused_values
from tf_xopt.graph.extents import Size, has_extents, number, numbers
from tf_xopt.graph.ir import Graph
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.passes.context import Candidate, Context, Note
from tf_xopt.passes.same_bits.marking import unmarked
from tf_xopt.passes.split.emit import Emitter
from tf_xopt.passes.split.emit.keeping import with_barriers
from tf_xopt.passes.split.plan.plan import Compute, Division, Loop, Plan, Step
from tf_xopt.passes.split.plan.planner import Effort, Planner
from tf_xopt.passes.split.plan.pricing import priced
from tf_xopt.passes.split.plan.timing import LoopModel
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.proto.tuning_pb2 import Measurement
from tf_xopt.rules import Kind, rule_for

_MOST_TILINGS = 14
_NARROW_PENALTY = 1.3  # the expected slowdown of a narrow tile that is not turned

_Finish = Callable[[Graph], Graph]  # what is done to a graph after it is emitted


def tuned(whole: Plan, planner: Planner, context: Context) -> tuple[Plan, list[Note]]:
    """The plan with its loops tuned, outermost first, and a note on each that could not be."""
    notes: list[Note] = []

    def tune(plan: Plan, planner: Planner) -> Plan:
        planner = replace(planner, backend=plan.backend)
        return priced(
            replace(plan, steps=tuple(step_of(s, plan, planner) for s in plan.steps)), planner.scheduler
        )

    def step_of(step: Step, plan: Plan, planner: Planner) -> Step:
        if isinstance(step, Compute) and step.nested:
            return replace(step, nested=tuple(tune(nested, planner) for nested in step.nested))
        if not isinstance(step, Loop) or any(has_extents(value.type.shape) for value in step.body.operands):
            return step
        loop = _fastest(step, plan, whole, planner, context)
        if isinstance(loop, str):
            notes.append(Note(Entry.LEFT_ALONE, f"a loop was not tuned: {loop}"))
            loop = step
        loop = replace(loop, after=step.after)
        # The footprint stays as it is, so a nested plan is changed only within its budget.
        inner = loop.inner and tune(loop.inner, planner.inside_loop(planner.tile_ceiling))
        return replace(loop, inner=inner) if inner and inner.fits else loop

    return tune(whole, planner), notes


def _fastest(planned: Loop, plan: Plan, whole: Plan, planner: Planner, context: Context) -> Loop | str:
    """The loop that measures best, or why none was measured. The planned one is the first candidate."""
    assert context.tuner is not None
    backend, room = plan.backend, planned.room
    model = LoopModel(planned.body, fused_values(plan.graph, backend), backend, planner.threshold < math.inf)
    sizer = replace(planner, effort=Effort()).sizer(planned.body, model)
    others = (sizer.loop(tiling, room) for tiling in sizer.tilings(room)[1:_MOST_TILINGS])
    finish = functools.partial(with_barriers, plan=whole, context=replace(context, backend=backend))
    found: dict[tuple[int, bool, bool], tuple[Loop, Candidate]] = {}
    for turned in (planned, *(loop for loop in others if loop.footprint.total <= room)):
        upright = replace(turned, is_turned=False, seconds=turned.seconds * _NARROW_PENALTY)
        first, second = (_candidate(loop, plan, planner.tile_ceiling, finish) for loop in (turned, upright))
        is_narrow = _shapes(first.trip) != _shapes(second.trip)
        for loop, candidate in [(turned, first), (upright, second)][: 1 + is_narrow]:
            found.setdefault((loop.tile, bool(loop.inner), loop.is_turned), (loop, candidate))
    loops, candidates = zip(*found.values())
    winner = context.tuner(candidates, backend, context.limit) if len(found) > 1 else 0
    return winner if isinstance(winner, str) else loops[winner]


def _shapes(trip: Graph) -> list[tuple[Size, ...] | None]:
    return [value.type.shape for node in trip.nodes for value in node.outputs]


def _candidate(loop: Loop, plan: Plan, ceiling: float, finish: _Finish) -> Candidate:
    trip = Emitter(ceiling, shares_bodies=False).trip(loop, loop.tile, loop.inner, plan.backend)
    nodes = [node for graph in trip.walk() for node in graph.nodes if rule_for(node)]
    largest = max((node.output for node in nodes if node.inputs), key=lambda value: value.nbytes)
    facts = Measurement(
        tile=loop.tile,
        is_nested=bool(loop.inner),
        is_turned=loop.is_turned,
        predicted_seconds=float(f"{loop.seconds:.4g}"),
        trips=loop.body.units / loop.tile,
        tile_shape=numbers(largest.shape),
        tile_bytes=largest.nbytes,
        has_product=any(
            rule.kind is Kind.CONTRACTION and rule.flops > 8 * largest.size
            for rule in map(rule_for, nodes)
            if rule
        ),
    )
    return Candidate(facts, trip, functools.partial(_sample, loop, plan, ceiling, finish))


def _sample(loop: Loop, plan: Plan, ceiling: float, finish: _Finish, trips: int) -> tuple[Graph, int, int]:
    """The loop alone, with the very body that will run, and no more than this many trips."""
    backend, trips = plan.backend, min(trips, number(loop.division.trips))
    rewriter = Rewriter(Graph("", [], [], []), backend.is_compiled)
    rewriter.values.update((value, rewriter.parameter(value.type)) for value in loop.body.operands)
    emitter = Emitter(ceiling, shares_bodies=False)
    node = emitter.loop(rewriter, loop, Division(loop.tile, 0, trips), rewriter.ints(0), backend)
    states = node.outputs[: len(node.outputs) - len(loop.body.operands)]
    emitted = rewriter.finish("candidate", [value for value in states if value.dtype.is_plain])
    graph = unmarked(finish(emitted), backend)
    return graph, trips, peak_bytes(graph, backend)
