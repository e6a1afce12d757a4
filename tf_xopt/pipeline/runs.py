"""Runs passes one after another, and rolls back one that fails."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tf_xopt.backends import Backend, Executor
from tf_xopt.cost.heap import peak_bytes
from tf_xopt.cost.work import flops
from tf_xopt.graph.ir import Graph
from tf_xopt.graph.measuring import has_measures
from tf_xopt.graph.verifier import verify
from tf_xopt.passes import PIPELINE, Pass, bind_sizes, partition
from tf_xopt.passes.context import Context, Note
from tf_xopt.passes.same_bits.marking import marked, unmarked
from tf_xopt.passes.same_bits.verifier import verify_same_bits
from tf_xopt.passes.split.plan.plan import Plan
from tf_xopt.passes.split.plan.pricing import seconds
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.report import progress
from tf_xopt.report.trade_offs import Cost
from tf_xopt.sizes import format_size

ROLLED_BACK = "failed and was rolled back"
NAMED = "named"  # the stage from which on the sizes that depend on data are extents
FOR_ANY_LIMIT = tuple(itertools.takewhile(lambda each: not each.reads_limit, PIPELINE))
FOR_ONE_LIMIT = PIPELINE[len(FOR_ANY_LIMIT) :]
_FOR_TIME = ("symmetry", "algebra")


@dataclass
class Run:
    stages: dict[str, Graph]  # the graph as it came, and after each pass
    notes: list[tuple[str, Note]]
    backend: Backend  # what runs the last graph
    plan: Plan | None = None  # the splitter's
    tagged: Graph | None = None  # the last graph, with the tags of the same-bits rule
    # With the sizes that depend on data at their bounds: the graph as it came, and the last one if the
    # passes left those sizes unknown.
    bounded_input: Graph | None = None
    bounded: Graph | None = None
    # Once it has been judged: whether it is over the limit whatever the data, and a limit that would do.
    is_over_limit: bool = False
    smallest_limit: int | None = None

    @property
    def input(self) -> Graph:
        return self.bounded_input or self.stages["input"]

    @property
    def graph(self) -> Graph:
        return next(reversed(self.stages.values()))

    @property
    def planned(self) -> Graph:
        """The last graph in which every size is one that was planned with."""
        stages = reversed(self.stages.items())
        return self.bounded or next(graph for name, graph in stages if name != "bind-sizes")

    @functools.cached_property
    def needed(self) -> float:
        """The limit that the result calls for."""
        peak = (
            self.plan.least_peak
            if self.is_cut_short and self.plan
            else peak_bytes(self.planned, self.backend)
        )
        return peak / self.backend.usable(1)

    @property
    def is_cut_short(self) -> bool:
        """Whether the passes stopped at a plan that could not fit, and that was never emitted."""
        return self.plan is not None and self.plan.is_hopeless

    def fits(self, limit: float) -> bool:
        return self.needed <= limit and not self.is_cut_short

    def cost(self) -> Cost:
        plan = self.plan or Plan.as_written(self.planned, self.backend)
        return Cost(peak_bytes(self.planned, self.backend), flops(self.planned), seconds(plan))

    def changed_by(self) -> list[str]:
        graphs = list(self.stages.values())
        return [name for name, old, new in zip(list(self.stages)[1:], graphs, graphs[1:]) if new is not old]


def run_passes(start: Run, passes: Sequence[Pass], context: Context) -> Run:
    run = replace(start, stages=dict(start.stages), notes=list(start.notes))
    for rewrite in passes:
        name = rewrite.name
        if run.is_cut_short or not _is_due(name, run, context):
            continue
        progress.step(_described(rewrite, context))
        own = replace(context, notes=[], backend=run.backend)
        try:
            # Simplifying only merges computations, and shows which values are one.
            if run.tagged is None and name != "simplify":
                run.tagged = marked(run.graph)
            before = run.tagged or run.graph
            after, stage = rewrite.run(before, own), run.graph
            if after is not before:
                backend = run.backend
                if name in ("partition", "replicas"):
                    backend = Executor(backend.profile, backend.open_trips)
                stage = unmarked(after, backend, keeps_gradient=context.is_stored)
                verify(run.graph, stage, check_types=context.options.strict)
                verify_same_bits(after)
                run.backend, run.tagged = backend, run.tagged and after
            run.plan = own.plan or run.plan
        except Exception as error:
            if context.options.strict:
                raise
            stage = run.graph
            if name in ("replicas", "bind-sizes"):  # without it, what the other passes made cannot run
                run, stage = Run({"input": run.stages["input"]}, [], context.backend), run.stages["input"]
            own.notes = [Note(Entry.WARNING, f"the {name} pass {ROLLED_BACK}: {error!r}")]
        run.stages[f"{name}-again" if name in run.stages else name] = stage
        run.notes += [(name, note) for note in own.notes]
    return run


def run_for_limit(start: Run, context: Context) -> Run:
    """The passes that read the limit. A rewrite that saves time is given up if no plan fits with it."""
    first = run = run_passes(start, FOR_ONE_LIMIT, context)
    notes = []
    for name in _FOR_TIME:
        if name in run.changed_by() and not run.fits(context.limit):
            context = replace(context, enabled=context.enabled - {name})
            run = run_passes(start, FOR_ONE_LIMIT, context)
            notes.append((name, Note(Entry.LEFT_ALONE, "no plan with its rewrites fits the limit")))
    return replace(run, notes=run.notes + notes) if notes and run.fits(context.limit) else first


def _described(rewrite: Pass, context: Context) -> str:
    if not rewrite.reads_limit or context.limit == math.inf:
        return rewrite.name
    search = "looking for a limit that works: " if context.is_probe else ""
    return f"{search}{rewrite.name} within {format_size(context.limit)}"


def _is_due(name: str, run: Run, context: Context) -> bool:
    if name == "bind-sizes":
        return has_measures(run.graph) or bool(bind_sizes.inputs_with_extents(run.graph) and run.changed_by())
    if name == "replicas":
        return context.cluster is not None
    if name == "data-sizes":
        return NAMED in run.stages
    if name == "partition":
        return name in context.enabled and run.backend.is_compiled and partition.is_needed(run.graph)
    if name == "schedule" and "replicas" in run.changed_by():  # which has done that
        return False
    return name in context.enabled
