"""Runs the passes in order, checks the limit, and writes the report."""

from __future__ import annotations

import functools
import math
import warnings
from dataclasses import dataclass, replace

from absl import logging

from tf_xopt.backends import backend_for
from tf_xopt.backends.shared_rows import with_rows_copied
from tf_xopt.cost.heap import peak_bytes
from tf_xopt.cost.work import flops
from tf_xopt.errors import XoptWarning
from tf_xopt.graph.ir import Graph, without_collection
from tf_xopt.options import enabled_passes
from tf_xopt.passes import PIPELINE
from tf_xopt.passes.context import Context, Note, Tuner
from tf_xopt.passes.data_sizes.bounds import has_selections
from tf_xopt.pipeline.limits import trade_offs_of
from tf_xopt.pipeline.runs import FOR_ANY_LIMIT, ROLLED_BACK, Run, run_passes
from tf_xopt.pipeline.selections import judged
from tf_xopt.proto import report_pb2
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.report import dump, picture
from tf_xopt.report.refusal import function_name, refusal
from tf_xopt.report.summary import FORMAT_VERSION, Report
from tf_xopt.report.trade_offs import TradeOffs
from tf_xopt.rules import traits
from tf_xopt.rules.distance_repair import with_repairs_inlined

_LARGEST_TENSORS = 3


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
) -> Outcome:
    """Raises MemoryLimitError if the result does not fit a limit that the user set.

    Only a function is compiled by us, so only a function is ever partitioned.
    """
    context = replace(_context(options, default_limit), is_stored=is_stored, tuner=tuner)
    if context.enabled and is_function:
        context.enabled |= {"partition"}
    with without_collection():
        start = run_passes(Run({"input": graph}, [], context.backend), FOR_ANY_LIMIT, context)
        run, error, origin = judged(start, context, default_limit)
        trade_offs = trade_offs_of(origin, run, context) if origin and not error else None
        if trade_offs and (message := trade_offs.warning()):
            run.notes.append(("limit", Note(Entry.WARNING, message)))
        report = _report(run.input, run, context, trade_offs)
    if options.dump_to:
        dump.write(options.dump_to, run.stages, run.plan, report)
    for _, note in run.notes:
        if note.kind == Entry.WARNING and (not error or ROLLED_BACK in note.message):
            warnings.warn(f"tf_xopt: {graph.name}: {note.message}", XoptWarning, stacklevel=2)
    if error:
        raise error
    logging.vlog(1, "tf_xopt: %s", report)
    changed = run.changed_by()
    saves_memory = report.peak_bytes_after < report.peak_bytes_before
    is_worth_running = any(p.name in changed and not p.is_preparatory for p in PIPELINE) or saves_memory
    inlined = with_repairs_inlined(run.graph)
    copied = with_rows_copied(inlined, run.backend, context.limit) if context.enabled else inlined
    is_worth_running |= copied is not inlined
    final = run.backend.before_export(copied, is_stored)
    return Outcome(final, report, is_worth_running, run.backend.is_compiled, has_selections(start.graph))


def unchanged(name: str, reason: str, options: Options) -> Report:
    """The report for a graph that cannot go through the passes at all. Raises if a limit is set."""
    if options.memory_limit:
        problem = f"For {function_name(name)}, no memory limit can be promised: {reason}"
        raise refusal(problem, ["Leave out memory_limit, and it runs as written"])
    graph, context = Graph(name, [], [], []), _context(options, math.inf)
    run = Run({"input": graph}, [("import", Note(Entry.LEFT_ALONE, reason))], context.backend)
    return _report(graph, run, context)


def _context(options: Options, default_limit: float) -> Context:
    backend = backend_for(options.device or "cpu", options.jit_compile)
    return Context(options, backend, enabled_passes(options), options.memory_limit or default_limit)


def _report(graph: Graph, run: Run, context: Context, trade_offs: TradeOffs | None = None) -> Report:
    backend = context.backend
    proto = report_pb2.Report(
        format_version=FORMAT_VERSION,
        name=graph.name,
        device=backend.profile.name,
        card=backend.profile.card or None,
        jit_compile=backend.is_compiled,
        memory_limit=int(context.limit) if context.limit < math.inf else None,
        peak_bytes_before=min(peak_bytes(graph, backend), 2**63 - 1),
        peak_bytes_after=min(peak_bytes(run.planned, run.backend), 2**63 - 1),
        flops_before=flops(graph),
        flops_after=flops(run.planned),
    )
    for name, note in run.notes:
        source = note.origin.locate()
        proto.entries.add(kind=note.kind, pass_name=name, message=note.message, source=source, loop=note.loop)
    made = [
        value
        for inner in graph.walk()
        for node in inner.nodes
        if node.op not in traits.GIVEN and node.op not in traits.ALIAS and not node.subgraphs
        for value in node.outputs
        if value.is_static and value.contents is None and value.nbytes
    ]
    for value in sorted(made, key=lambda value: -value.nbytes)[:_LARGEST_TENSORS]:
        origin, size = value.node.origin, min(value.nbytes, 2**63 - 1)
        proto.largest_tensors.add(
            name=origin.name, op=origin.op, type=str(value.type), bytes=size, source=origin.locate()
        )
    draw = functools.partial(picture.draw, graph, backend, run.planned, run.backend)
    return Report(proto, draw, trade_offs.curve if trade_offs else list)
