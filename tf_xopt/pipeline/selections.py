"""Brings the sizes that depend on data under the limit, by way of their bounds.

The graph is first planned with those sizes unknown. That run is used if it fits with them at their bounds,
and it alone can lead to a refusal, as the data may select little.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tf_xopt.backends import Executor
from tf_xopt.cost.work import flops
from tf_xopt.errors import MemoryLimitError
from tf_xopt.passes import data_sizes
from tf_xopt.passes.context import Context, Note
from tf_xopt.passes.data_sizes.bounds import has_selections, is_bounded, largest_selection
from tf_xopt.passes.data_sizes.naming import named
from tf_xopt.passes.same_bits.marking import unmarked
from tf_xopt.pipeline.limits import within_limit
from tf_xopt.pipeline.runs import (
    FOR_ANY_LIMIT,
    NAMED,
    ROLLED_BACK,
    Run,
    run_for_limit,
    run_passes,
)
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.report.unknown_sizes import describe_bounds, unknown_sizes
from tf_xopt.sizes import rounded_up

_FOR_NAMED_SIZES = tuple(each for each in FOR_ANY_LIMIT if each.name != "sparse")
_FEWER = 4  # the factor between the numbers of selected items that are tried, where a bound does not fit
_FURTHEST_ADVICE = 64  # times the limit: how far up to look for one that holds for any data
_LONG_SECONDS = 1
_MOST_REPEATS = 3  # of the function's arithmetic, if a plan that was made for few items gets all


class Verdict(NamedTuple):
    run: Run
    error: MemoryLimitError | None
    start: Run | None  # from which other limits can be planned, if the run holds for any data


class Partial(NamedTuple):
    """A run that was made for a higher limit, or for fewer items than the bounds allow."""

    run: Run
    limit: float | None = None
    most_selected: int | None = None


def judged(start: Run, context: Context, default_limit: float) -> Verdict:
    """`start` has been through the passes that serve for any limit."""
    plain, options = run_for_limit(start, context), context.options
    # The executor stores true sizes, so without a limit of the user's a bound is no reason to slow it down.
    is_wanted = plain.backend.is_compiled or options.memory_limit or options.tensor_size_threshold
    if is_wanted and has_selections(start.graph) and not unknown_sizes(plain.planned).from_inputs:
        try:
            return _with_bounds(start, plain, context, default_limit)
        except Exception as error:
            if options.strict:
                raise
            message = f"the data-sizes pass {ROLLED_BACK}: {error!r}"
            plain.notes.append(("data-sizes", Note(Entry.WARNING, message)))
    return Verdict(*within_limit(start, plain, context), start)


def _with_bounds(start: Run, plain: Run, context: Context, default_limit: float) -> Verdict:
    counted = _counted(plain, context)
    if counted.fits(context.limit) and not _passes_threshold(counted, context):
        return Verdict(*within_limit(start, counted, context), start)
    if "split" not in context.enabled:
        return Verdict(*within_limit(start, plain, context), start)
    # XLA could not have run such a graph at all, so the data is unlikely to come near the bounds.
    cost = Run({"input": counted.input}, [], context.backend).cost()
    is_vast = cost.peak > default_limit and cost.seconds > _LONG_SECONDS and "partition" in context.enabled
    is_padded = plain.backend.is_compiled and not is_vast
    renamed = _with_names(start, context, is_padded)
    at_bounds = _attempt(renamed, context)
    if at_bounds.fits(context.limit):
        return Verdict(*within_limit(renamed, at_bounds, context), renamed)
    run, error = within_limit(start, plain, context, lists_data_sizes=False)
    if error:
        return Verdict(run, error, None)
    counted = _counted(run, context)
    if counted.fits(context.limit):  # it may be a leaner plan than the first
        return Verdict(*within_limit(start, counted, context), start)
    if is_padded:
        found = _over_limit(renamed, context, counted.needed)
    else:
        found = _on_true_sizes(start, run, counted.needed, renamed, at_bounds, context)
    run, made_for, most = found or Partial(counted)
    if made_for and run.fits(context.limit):  # the search is not exhaustive, and missed it at first
        return Verdict(*within_limit(renamed, run, context), renamed)
    ceiling = min(counted.needed, _FURTHEST_ADVICE * context.limit)
    for_any_data = _over_limit(renamed, context, ceiling) if most else None
    higher_limit = for_any_data.limit if for_any_data else None
    unbounded = unknown_sizes(run.planned).from_data
    message = describe_bounds(start.graph, unbounded, run.needed, most, higher_limit)
    run.notes.append(("limit", Note(Entry.WARNING, message)))
    return Verdict(run, None, None)


def _over_limit(start: Run, context: Context, ceiling: float) -> Partial | None:
    """The plan for the bounds that comes closest to the limit, within a factor of two."""
    limit = context.limit
    while (limit := rounded_up(2 * limit)) < ceiling:
        if (run := _attempt(start, replace(context, limit=limit))).fits(limit):
            return Partial(run, limit)
    return None


def _on_true_sizes(
    start: Run, plain: Run, unsplit: float, renamed: Run, at_bounds: Run, context: Context
) -> Partial | None:
    """A plan for true sizes serves for any, and holds the limit up to those that it was made for."""
    # If only the loops are too large, fewer items would not shrink them, but a little more room may do.
    is_in_loops = bool(at_bounds.plan and not at_bounds.plan.is_hopeless)
    has_static_loops = bool(plain.plan and plain.plan.changes_graph)
    ceiling = min(unsplit, 4 * context.limit)
    if is_in_loops and not has_static_loops and (near := _over_limit(renamed, context, ceiling)):
        return near
    most = bound = largest_selection(renamed.graph)
    while most := most // _FEWER:
        if is_in_loops:
            run = _counted(plain, context, most)
        else:
            run = _attempt(_with_names(start, context, False, most), context)
            added_at_bound = (_added_flops(run) - _added_flops(plain)) * bound / most
            if added_at_bound > _MOST_REPEATS * flops(renamed.input):
                continue
        if run.fits(context.limit):
            return Partial(run, most_selected=most)
    return None


def _added_flops(run: Run) -> int:
    return flops(run.planned) - flops(run.input)


def _counted(plain: Run, context: Context, most_selected: float = math.inf) -> Run:
    """The same run, with the sizes that it left unknown counted in its peak."""
    return replace(
        plain,
        notes=list(plain.notes),
        bounded_input=named(plain.input, context.backend, most_selected),
        bounded=named(plain.planned, plain.backend, most_selected),
    )


def _with_names(start: Run, context: Context, is_padded: bool, most_selected: float = math.inf) -> Run:
    """The first passes once more, now that they can see the sizes that depend on data."""
    backend = context.backend
    untagged = unmarked(start.tagged, Executor(backend.profile)) if start.tagged else start.graph
    graph = named(untagged, backend, most_selected)
    if backend.is_compiled and not is_padded:
        graph = data_sizes.outside_xla(graph)
    written = named(start.input, backend, most_selected)
    run = Run({**start.stages, NAMED: graph}, start.notes, backend, bounded_input=written)
    return run_passes(run, _FOR_NAMED_SIZES, context)


def _attempt(start: Run, context: Context) -> Run:
    run = run_for_limit(start, context)
    if failures := [note.message for _, note in run.notes if ROLLED_BACK in note.message]:
        raise RuntimeError(failures[0])  # what is left may hold sizes that nothing computes
    return run


def _passes_threshold(run: Run, context: Context) -> bool:
    threshold = context.options.tensor_size_threshold or math.inf
    values = (value for graph in run.planned.walk() for node in graph.nodes for value in node.outputs)
    return any(value.nbytes > threshold and is_bounded(value) for value in values)
