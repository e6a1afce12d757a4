"""Computes large tensors a tile at a time, in loops, so that they are never stored."""

import math
from dataclasses import replace

from tf_xopt.backends.backend import Place
from tf_xopt.cost.heap import heap_of, peak_bytes
from tf_xopt.graph.ir import Graph, Value
from tf_xopt.passes.context import Context, Note, everywhere
from tf_xopt.passes.same_bits.marking import without_idle_tags
from tf_xopt.passes.split.candidates import finished, lowered
from tf_xopt.passes.split.loops import smallest_form
from tf_xopt.passes.split.planner import Planner
from tf_xopt.passes.split.recipes import why_stored
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.rules import traits
from tf_xopt.sizes import format_size


def run(graph: Graph, context: Context) -> Graph:
    options = context.options
    threshold = options.tensor_size_threshold or math.inf
    planner = Planner(context, threshold, options.tensor_split_size or threshold)
    budget = context.backend.usable(context.limit)
    plan = planner.plan(
        everywhere(
            without_idle_tags(graph), context, lambda g, c: c.backend.before_planning(g, c.limit, c.rewrote)
        ),
        budget,
    )
    context.notes += plan.notes
    _note_what_stays(plan.graph, context, threshold, min(budget / 4, context.backend.profile.worth_splitting))
    graph = plan.graph
    place = Place.OUTSIDE if any(note.loop for note in plan.notes) else Place.NO_LOOPS
    for position in range(2):
        own = replace(context, notes=[])
        tuned = lowered(graph, own, place, slice(2 + position, 3 + position))
        if tuned is not graph and peak_bytes(tuned, context.backend) <= max(budget, plan.peak):
            graph = tuned
            context.notes += own.notes[-1:]
    return finished(graph, context)


def _note_what_stays(graph: Graph, context: Context, threshold: float, notable: float) -> None:
    for inner in graph.walk():
        sizes = heap_of(inner, context.backend).sizes
        for value, size in sizes.items():
            if size <= min(threshold, notable) or value.op in traits.UPDATE or _is_blank(inner, value):
                continue
            reason, stays = why_stored(inner, value), f"{value.describe()} is stored whole"
            smallest = smallest_form(inner, value, sizes)[-1]
            if reason and not value.node.is_pure and smallest is not value:
                reason += f"; only its smallest form, {smallest.describe()}, is kept"
            if value.nbytes > threshold:
                stays += f", {format_size(value.nbytes)} against a threshold of {format_size(threshold)}"
                message = f"{stays}: {reason or 'no way was found to cut it further'}"
                context.notes.append(Note(Entry.WARNING, message, value.node.origin))
            elif reason and inner is graph:
                context.left_alone(f"{stays}: {reason}", value.node)


def _is_blank(graph: Graph, value: Value) -> bool:
    """Whether the value only starts a generated loop's result, which is reported in its own right."""
    readers = graph.consumers[value]
    return value.op in ("BroadcastTo", "TensorListReserve") and all(
        n.trips or n.op in traits.UPDATE for n in readers
    )
