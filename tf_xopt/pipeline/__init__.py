"""Runs the passes in order, checks the limit, and writes the report."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace

from absl import logging

from tf_xopt.backends import backend_for
from tf_xopt.backends.shared_rows import with_rows_copied
from tf_xopt.cost.heap import peak_bytes
from tf_xopt.errors import XoptWarning
from tf_xopt.graph.ir import Graph, without_collection
from tf_xopt.options import enabled_passes
from tf_xopt.passes import PIPELINE
from tf_xopt.passes.context import Context, Note, Tuner
from tf_xopt.passes.data_sizes.bounds import has_selections
from tf_xopt.pipeline.limits import trade_offs_of
from tf_xopt.pipeline.reporting import report_on, verdict_on
from tf_xopt.pipeline.runs import FOR_ANY_LIMIT, ROLLED_BACK, Run, run_passes
from tf_xopt.pipeline.selections import judged
from tf_xopt.proto import report_pb2
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.report import dump, progress
from tf_xopt.report.names import warning_of
from tf_xopt.report.refusal import function_name, refusal
from tf_xopt.report.summary import MOST_BYTES, Report
from tf_xopt.rules.distance_repair import with_repairs_inlined
from tf_xopt.rules.exchanges import Cluster


@dataclass
class Outcome:
    graph: Graph
    report: Report
    is_worth_running: bool  # in place of the original
    is_compiled: bool  # as a whole, and not in parts or not at all
    has_selections: bool = False  # whether its peak depends on data, and so is no ground for a refusal


def optimize(
    graph: Graph,
    options: Options,
    default_limit: float = math.inf,
    is_stored: bool = False,
    is_function: bool = True,
    tuner: Tuner | None = None,
    cluster: Cluster | None = None,
) -> Outcome:
    """Raises MemoryLimitError if the result does not fit a limit that the user set.

    Only a function is compiled by us, so only a function is ever partitioned.
    """
    context = replace(_context(options, default_limit), is_stored=is_stored, tuner=tuner, cluster=cluster)
    if context.enabled and is_function:
        context.enabled |= {"partition"}
    with progress.showing(f"planning {graph.name}"):
        return _optimized(graph, context, default_limit)


def _optimized(graph: Graph, context: Context, default_limit: float) -> Outcome:
    options = context.options
    with without_collection():
        start = run_passes(Run({"input": graph}, [], context.backend), FOR_ANY_LIMIT, context)
        run, error, origin = judged(start, context, default_limit)
        trade_offs = trade_offs_of(origin, run, context) if origin and not error else None
        verdict = verdict_on(run, context)
        if trade_offs and (message := trade_offs.warning()):
            run.notes.append(("limit", Note(Entry.WARNING, message)))
        report = report_on(run, context, verdict, trade_offs)
    if options.dump_to:
        dump.write(options.dump_to, run.stages, run.plan, report)
    for _, note in run.notes:
        if note.kind == Entry.WARNING and (not error or ROLLED_BACK in note.message):
            with progress.hidden():
                warnings.warn(warning_of(graph.name, note.message), XoptWarning, stacklevel=3)
    if error:
        raise error
    logging.vlog(1, "tf_xopt: %s", report)
    changed = run.changed_by()
    saves_memory = report.peak_bytes_after < min(peak_bytes(run.input, context.backend), MOST_BYTES)
    is_worth_running = any(p.name in changed and not p.is_preparatory for p in PIPELINE) or saves_memory
    inlined = with_repairs_inlined(run.graph)
    copied = with_rows_copied(inlined, run.backend, context.limit) if context.enabled else inlined
    is_worth_running |= copied is not inlined
    final = run.backend.before_export(copied, context.is_stored)
    return Outcome(final, report, is_worth_running, run.backend.is_compiled, has_selections(start.graph))


def unchanged(name: str, reason: str, options: Options) -> Report:
    """The report for a graph that cannot go through the passes at all. Raises if a limit is set."""
    if options.memory_limit:
        problem = f"For {function_name(name)}, no memory limit can be promised: {reason}"
        raise refusal(problem, ["Leave out memory_limit, and it runs as written"])
    graph, context = Graph(name, [], [], []), _context(options, math.inf)
    run = Run({"input": graph}, [("import", Note(Entry.LEFT_ALONE, reason))], context.backend)
    return report_on(run, context, report_pb2.Report.NOT_PLANNED)


def _context(options: Options, default_limit: float) -> Context:
    backend = backend_for(options.device or "cpu", options.jit_compile)
    return Context(options, backend, enabled_passes(options), options.memory_limit or default_limit)
