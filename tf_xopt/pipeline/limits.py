"""Judges a run against the limit, and finds what other limits would give."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from tf_xopt.cost.heap import peak_bytes
from tf_xopt.errors import MemoryLimitError
from tf_xopt.graph.ir import without_collection
from tf_xopt.graph.loops import is_users_loop
from tf_xopt.graph.trip_counts import trip_bound
from tf_xopt.passes.context import Context, Note
from tf_xopt.passes.split.plan.large_search import MANY_NODES
from tf_xopt.passes.split.plan.plan import Plan
from tf_xopt.passes.split.plan.smallest_limit import Need, smallest_limit
from tf_xopt.pipeline.runs import Run, run_for_limit
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.report.peak import Peak
from tf_xopt.report.refusal import Excess
from tf_xopt.report.subject import stock_seconds
from tf_xopt.report.trade_offs import Cost, TradeOffs
from tf_xopt.report.unknown_sizes import describe_trips, unknown_sizes
from tf_xopt.rules.state import may_write

_BETWEEN = 3  # the factor between the limits that are tried from the given one down to the smallest
_FEW_TRIPS = 4
_SLOW_TO_PLAN = 1000  # nodes, from which a plan takes about a second


def within_limit(
    start: Run, run: Run, context: Context, lists_data_sizes: bool = True
) -> tuple[Run, MemoryLimitError | None]:
    """This run or a leaner one, with any warnings about the limit, and the error to raise if there is one."""
    limit = context.limit
    is_promised = bool(context.options.memory_limit) and "split" in context.enabled
    unknown = unknown_sizes(run.planned)
    if unknown.from_inputs and is_promised:
        return run, unknown.refusal(run.input.name)
    smallest = None
    if not run.fits(limit) and "split" in context.enabled:
        smallest, run = _smallest_run(start, context) or (None, run)
        if smallest:
            run = _roomier_run(start, context, smallest) or run
        if not run.fits(limit) and not run.backend.is_compiled:
            run = _run_for_few_trips(start, context, smallest) or run
    if unknown.from_inputs:
        run.notes.append(("limit", Note(Entry.LEFT_ALONE, unknown.describe_inputs())))
    if unknown.from_data and lists_data_sizes:
        kind = Entry.WARNING if context.options.memory_limit else Entry.LEFT_ALONE
        run.notes.append(("limit", Note(kind, unknown.describe_data(), unknown.from_data[0].node.origin)))
    # The search is not exhaustive, so the plan for a lower limit can fit where none was found for this one.
    if run.fits(limit):
        return run, None
    plan = run.plan or Plan.as_written(run.planned, run.backend)
    peak = Peak(plan, run.input, context.scheduler)
    holds_updates = bool(context.cluster and context.cluster.workers > 1) and any(
        map(may_write, run.input.nodes)
    )
    excess = Excess(run.input, peak, run.needed, run.backend.usable_share, limit, smallest, holds_updates)
    run = replace(run, is_over_limit=True, smallest_limit=smallest)
    if is_promised:
        return run, excess.error()
    run.notes.append(("limit", Note(Entry.WARNING, excess.warning())))
    return run, None


def _run_for_few_trips(start: Run, context: Context, smallest: int | None) -> Run | None:
    """A loop whose length depends on data may well be short, so its holes are no ground for a refusal."""
    loops = (node for graph in start.graph.walk() for node in graph.nodes if is_users_loop(node))
    if not (loop := next((node for node in loops if not trip_bound(node)), None)):
        return None
    hopeful = replace(start, backend=replace(start.backend, open_trips=_FEW_TRIPS))
    run = run_for_limit(hopeful, context)
    run.notes.append(("limit", Note(Entry.WARNING, describe_trips(loop, _FEW_TRIPS, smallest), loop.origin)))
    return run if run.fits(context.limit) else None


def _roomier_run(start: Run, context: Context, smallest: int) -> Run | None:
    """Where the search missed a limit far above the smallest, whose own plan would be very slow."""
    limit = context.limit
    while (limit := limit / _BETWEEN) > smallest:
        run = run_for_limit(start, replace(context, limit=limit))
        if run.fits(context.limit):
            return run
    return None


def _smallest_run(start: Run, context: Context) -> tuple[int, Run] | None:
    """The smallest limit that works, and the run that fits it."""
    leanest: Run | None = None

    def plan_for(limit: int) -> Need:
        nonlocal leanest
        run = run_for_limit(start, replace(context, limit=limit, tuner=None, is_probe=True))
        if not run.is_cut_short and (leanest is None or run.needed < leanest.needed):
            leanest = run
        next_limit = run.plan.price.next_budget / run.backend.usable(1) if run.plan else 0
        return Need(run.needed, not run.is_cut_short, next_limit)

    nodes = [node for graph in start.graph.walk() for node in graph.nodes]
    largest = max(value.nbytes for node in nodes for value in node.outputs)
    lowest = largest / 2 if len(start.graph.nodes) > MANY_NODES else min(largest / 64, 10**6)
    limit = smallest_limit(lowest, len(nodes), plan_for)
    return (limit, leanest) if limit and leanest else None


def trade_offs_of(start: Run, run: Run, context: Context) -> TradeOffs | None:
    """None unless the graph was split because it would not have fitted."""
    plan, graph = run.plan, run.input
    if not (plan and plan.changes_graph and plan.fits):
        return None
    unsplit = next(stage for stage, after in itertools.pairwise(run.stages) if after == "split")
    ample = peak_bytes(run.stages[unsplit], plan.backend) / plan.backend.usable(1)
    if ample <= context.limit:
        return None

    def cost_within(limit: int) -> Cost | None:
        with without_collection():
            other = run_for_limit(start, replace(context, limit=limit, tuner=None))
            return other.cost() if other.fits(limit) else None

    written = Run({"input": graph}, [], context.backend)
    whole = Run({"input": run.stages[unsplit]}, [], plan.backend)
    is_slow = sum(len(inner.nodes) for inner in graph.walk()) > _SLOW_TO_PLAN
    stock = functools.partial(stock_seconds, graph, context.backend)
    return TradeOffs(
        written.cost(), context.limit, run.cost(), ample, cost_within, whole.cost, stock, is_slow
    )
