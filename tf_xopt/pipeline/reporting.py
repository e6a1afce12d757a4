"""Makes the report of a run."""

from __future__ import annotations

import math

from tf_xopt.cost.heap import peak_bytes
from tf_xopt.cost.work import flops
from tf_xopt.passes.context import Context
from tf_xopt.passes.split.plan.plan import Plan
from tf_xopt.pipeline.runs import Run
from tf_xopt.proto import report_pb2
from tf_xopt.report.names import printable
from tf_xopt.report.subject import Subject
from tf_xopt.report.summary import FORMAT_VERSION, MOST_BYTES, Report
from tf_xopt.report.trade_offs import TradeOffs
from tf_xopt.rules.exchanges import received_bytes


def verdict_on(run: Run, context: Context) -> report_pb2.Report.Verdict:
    """For a run that has just been judged, whose notes on the limit can only be of what that leaves out."""
    if context.limit == math.inf:
        return report_pb2.Report.NO_LIMIT
    if run.is_over_limit:
        return report_pb2.Report.OVER_LIMIT
    is_partial = any(name == "limit" for name, _ in run.notes)
    return report_pb2.Report.FITS_KNOWN_SIZES if is_partial else report_pb2.Report.FITS


def report_on(
    run: Run, context: Context, verdict: report_pb2.Report.Verdict, trade_offs: TradeOffs | None = None
) -> Report:
    graph, backend, has_limit = run.input, context.backend, context.limit < math.inf
    proto = report_pb2.Report(
        format_version=FORMAT_VERSION,
        name=graph.name,
        device=backend.profile.name,
        card=backend.profile.card or None,
        jit_compile=backend.is_compiled,
        memory_limit=int(context.limit) if has_limit else None,
        is_default_limit=has_limit and not context.options.memory_limit,
        verdict=verdict,
        smallest_limit=run.smallest_limit,
        counted_bytes_before=min(peak_bytes(graph, backend), MOST_BYTES),
        peak_bytes_after=min(peak_bytes(run.planned, run.backend), MOST_BYTES),
        flops_before=flops(graph),
        flops_after=flops(run.planned),
    )
    if context.cluster:
        proto.replicas = context.cluster.replicas
        proto.received_bytes = min(received_bytes(run.planned), MOST_BYTES)
    for name, note in run.notes:
        proto.entries.add(
            kind=note.kind,
            pass_name=name,
            message=note.message,
            source=printable(note.origin.locate()),
            loop=note.loop,
            bytes=min(note.nbytes, MOST_BYTES),
            seconds=note.seconds,
        )
    plan = run.plan or Plan.as_written(run.planned, run.backend)
    return Report(proto, Subject(graph, backend, run.planned, plan, trade_offs))
