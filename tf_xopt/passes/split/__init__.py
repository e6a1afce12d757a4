"""Computes large tensors a tile at a time, in loops, so that they are never stored.

`plan/` decides on the loops from shapes, `emit/` builds them, and `verify/` checks what was built.
`prepare/` has the rewrites that the planner calls for on its way, and `spreading.py` asks it for loops that
replicas can share.
"""

import math
from typing import NamedTuple

from tf_xopt.backends import Executor
from tf_xopt.graph.ir import Graph
from tf_xopt.passes.context import Context, Note, everywhere
from tf_xopt.passes.same_bits.marking import without_idle_tags
from tf_xopt.passes.same_bits.meetings import is_marked
from tf_xopt.passes.same_bits.verifier import broken_tags
from tf_xopt.passes.split import notes, tuning, verify
from tf_xopt.passes.split.emit import Emitter
from tf_xopt.passes.split.emit.keeping import with_barriers
from tf_xopt.passes.split.emit.skipping import NO_ROOM, Skipper, not_skipped
from tf_xopt.passes.split.plan.plan import Plan
from tf_xopt.passes.split.plan.planner import Planner
from tf_xopt.passes.split.prepare.categorical import with_searched_draws
from tf_xopt.passes.split.prepare.draws import with_cuttable_draws
from tf_xopt.passes.split.prepare.stored_values import with_aliases_to_tile
from tf_xopt.passes.split.spreading import is_faster, spread_plan
from tf_xopt.proto.report_pb2 import Entry

_MOST_REPLANS = 3
_MARGIN = 0.97
_SENT_DRAW = 2**16  # bytes
_SHARES_OF_ROOM = (1, 1 / 2)  # what passes between compiled parts may have no place in a plan's price
_NO_ROOM_TO_SPREAD = "no faster plan with spread loops and their exchanges fits the limit"
_NOT_TUNED = "no loop was tuned, as all replicas must have the same tiles"


def run(graph: Graph, context: Context) -> Graph:
    """Leaves its plan in the context. If no tiles could make that fit, it is not emitted."""
    options, backend = context.options, context.backend
    threshold, budget = options.tensor_size_threshold or math.inf, backend.usable(context.limit)
    prepared = everywhere(without_idle_tags(graph), context, _before_planning)
    planner = _planner(context)
    plan = context.plan = planner.plan(prepared, budget)
    if plan.is_hopeless:
        return graph
    spread, obstacle = _spread(plan, planner, prepared, context, budget)
    # Each worker would find other tiles fastest.
    is_tuned = context.tuner and not spread and not (context.cluster and context.cluster.workers > 1)
    tuning_notes = [Note(Entry.LEFT_ALONE, _NOT_TUNED)] if context.tuner and not is_tuned else []
    if spread:
        plan, (emitted, result, emission_notes) = spread
    else:
        if is_tuned and plan.fits:
            tuned, tuning_notes = tuning.tuned(plan, planner, context)
            plan = tuned if tuned.fits else plan
        plan, (emitted, result, emission_notes) = _verified(plan, planner, prepared, context, budget)
    context.plan = plan
    context.notes += [*notes.describe(plan), *tuning_notes]
    context.notes += notes.on_spreading(plan, context.cluster, obstacle) if context.cluster else ()
    if result is not emitted and not plan.changes_graph:
        context.rewrote("put barriers after the tensors that are kept for later, so that XLA keeps no others")
    verify.note_large_tensors(result, context, threshold, min(budget / 4, backend.profile.worth_splitting))
    verify.note_unmeasured_ops(result, context)
    context.notes += emission_notes
    return result


class _Emission(NamedTuple):
    without_barriers: Graph
    graph: Graph
    notes: list[Note]


def _verified(
    plan: Plan, planner: Planner, graph: Graph, context: Context, budget: float
) -> tuple[Plan, _Emission]:
    """This plan for the graph or, if what is emitted of it is over the budget, a tighter one."""
    for replans in range(_MOST_REPLANS + 1):
        emission = _emitted(plan, planner, context, budget)
        is_last = not plan.fits or context.is_probe or replans == _MOST_REPLANS
        if is_last or (peak := verify.final_peak(emission.graph, context, budget)) <= budget:
            break
        # The price was too low. Leave out what it missed, and a little more.
        tighter = planner.tightened(plan, graph, _MARGIN * plan.price.peak * budget / peak)
        if tighter.is_hopeless or tighter == plan:
            break
        plan = tighter
    return plan, emission


def _spread(
    alone: Plan, planner: Planner, graph: Graph, context: Context, budget: float
) -> tuple[tuple[Plan, _Emission] | None, str]:
    """A faster plan with spread loops, or else what is in the way of all of them, if anything."""
    if not context.cluster or "spread" not in context.enabled:
        return None, "the spread pass is off"
    if context.is_probe:
        return None, _NO_ROOM_TO_SPREAD
    # Its compiled parts are called by the executor.
    room, obstacle = Executor(context.backend.profile).usable(context.limit), ""
    for share in _SHARES_OF_ROOM:
        if not (found := spread_plan(planner, graph, share * room, context.cluster)):
            break
        plan, emission = _verified(*found, context, budget)
        obstacle = _NO_ROOM_TO_SPREAD
        if (
            plan.is_spread
            and (is_faster(plan, alone) or not alone.fits)
            and verify.final_peak(emission.graph, context, budget) <= budget
        ):
            return (plan, emission), ""
    return None, obstacle


def _emitted(plan: Plan, planner: Planner, context: Context, budget: float) -> _Emission:
    """Blank blocks are left out if the graph then keeps its promises."""

    def build(skipper: Skipper | None, *more_notes: Note) -> _Emission:
        # The same-bits verifier tells two computations apart by their nodes, so they must not share any.
        emitter = Emitter(planner.tile_ceiling, not is_marked(plan.graph), skipper)
        emitted = emitter.graph(plan)
        return _Emission(emitted, with_barriers(emitted, plan, context), [*emitter.notes, *more_notes])

    is_wanted = "skip-masked" in context.enabled and plan.fits and not context.is_probe
    skipper = Skipper.for_graph(plan.graph, context) if is_wanted else None
    built = build(skipper)
    if skipper and skipper.changes:
        if broken_tags(built.graph):
            return build(None, not_skipped("a comparison needs two uses of them to have the same bits"))
        if verify.final_peak(built.graph, context, budget) > budget:
            return build(None, not_skipped(NO_ROOM))
    return built


def _before_planning(graph: Graph, context: Context) -> Graph:
    graph = with_searched_draws(graph, context)
    if context.cluster and context.cluster.workers > 1:  # only the key then travels
        graph = with_cuttable_draws(graph, _SENT_DRAW, context.limit, context.backend.is_compiled)
    graph = context.backend.before_planning(graph, context.limit, context.rewrote)
    return with_aliases_to_tile(graph, context.limit, context.backend)


def _planner(context: Context) -> Planner:
    options = context.options
    threshold = options.tensor_size_threshold or math.inf
    return Planner(
        context.backend,
        threshold,
        options.tensor_split_size or threshold,
        context.scheduler,
        merges_loops="merge-loops" in context.enabled,
        is_probe=context.is_probe,
    )
