"""The ways to run one loop, laid out for the autotuner."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tf_xopt.backends.backend import Place, Site
from tf_xopt.backends.moving_slices import DYNAMIC_SLICES
from tf_xopt.cost.heap import peak_bytes
from tf_xopt.graph.ir import Graph
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.passes.context import Candidate, Context, everywhere, in_tiles
from tf_xopt.passes.same_bits.marking import unmarked
from tf_xopt.passes.split.emit import Schedule, emit_loop
from tf_xopt.passes.split.tiling import Tiling
from tf_xopt.proto.tuning_pb2 import Measurement
from tf_xopt.rules import Kind, rule_for

_MOST_TILINGS = 14
_NARROW_PENALTY = 1.3


def fastest(
    tilings: Sequence[Tiling], schedule_of: Callable[[Tiling], Schedule], context: Context, budget: float
) -> Tiling | str:
    """The tiling that measures best, or why there is none. The first is the analytic model's choice."""
    assert context.tuner is not None
    found: dict[tuple[int, bool, bool], tuple[Tiling, Candidate]] = {}
    for tiling in tilings[:_MOST_TILINGS]:
        turned = schedule_of(tiling)
        upright = tiling._replace(seconds=tiling.seconds * _NARROW_PENALTY, is_turned=False)
        for option, schedule in ((tiling, turned), (upright, schedule_of(upright))):
            is_new = option is tiling or _shapes(schedule) != _shapes(turned)
            if is_new and (not found or _sample(schedule, context, schedule.trips)[2] <= budget):
                key = (schedule.tile, option.is_nested, option.is_turned)
                found.setdefault(key, (option, _candidate(option, schedule, context)))
    options, candidates = zip(*found.values())
    winner = context.tuner(candidates, context.backend, context.limit) if len(found) > 1 else 0
    return winner if isinstance(winner, str) else options[winner]


def _shapes(schedule: Schedule) -> list[tuple[int, ...] | None]:
    return [v.type.shape for graph in schedule.trip.graph.walk() for n in graph.nodes for v in n.outputs]


def _candidate(tiling: Tiling, schedule: Schedule, context: Context) -> Candidate:
    nodes = [node for graph in schedule.trip.graph.walk() for node in graph.nodes if rule_for(node)]
    largest = max((node.output for node in nodes if node.inputs), key=lambda value: value.nbytes)
    facts = Measurement(
        tile=schedule.tile,
        is_nested=tiling.is_nested,
        is_turned=tiling.is_turned,
        predicted_seconds=float(f"{tiling.seconds:.4g}"),
        trips=schedule.units / schedule.tile,
        tile_shape=largest.shape,
        tile_bytes=largest.nbytes,
        has_product=any(
            rule.kind is Kind.CONTRACTION and rule.flops > 8 * math.prod(largest.shape)
            for rule in map(rule_for, nodes)
            if rule
        ),
    )
    return Candidate(facts, schedule.trip.graph, functools.partial(_sample, schedule, context))


def _sample(schedule: Schedule, context: Context, trips: int) -> tuple[Graph, int, int]:
    rewriter, trips = Rewriter(Graph("", [], [], []), context.backend.is_compiled), min(trips, schedule.trips)
    rewriter.values.update((value, rewriter.parameter(value.type)) for value in schedule.trip.stored)
    loop = emit_loop(
        rewriter,
        replace(schedule, trips=trips, remainder=0, first_trip=None),
        rewriter.ints(0),
        context.backend,
    )
    states = loop.outputs[: len(loop.outputs) - len(schedule.trip.stored)]
    graph = rewriter.finish("candidate", [value for value in states if value.dtype.is_plain])
    graph = finished(lowered(graph, replace(context, notes=[]), Place.OUTSIDE, slice(2, 4)), context)
    graph = unmarked(graph, context.backend)
    return graph, trips, peak_bytes(graph, context.backend)


def lowered(graph: Graph, context: Context, place: Place, which: slice) -> Graph:
    def rewrite(graph: Graph, context: Context) -> Graph:
        for lowering in context.backend.lowerings[which]:
            if lowering.place <= place:
                graph = lowering.rewrite(graph, Site(place, context.rewrote))
        return graph

    return everywhere(graph, context, rewrite)


def finished(graph: Graph, context: Context) -> Graph:
    graph = in_tiles(graph, context, lambda g, c: lowered(g, c, Place.BODY, slice(4, 6)))
    site = Site(Place.TRIP, context.rewrote)
    return everywhere(
        graph, context, lambda g, c: DYNAMIC_SLICES.rewrite(g, site) if c.backend.is_compiled else g
    )
