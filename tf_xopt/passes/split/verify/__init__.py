"""Finds the peak of the emitted graph, as a price is only a forecast, and its tensors above the threshold.

The same-bits rule is checked after every pass, by the pipeline.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tf_xopt.backends import Executor
from tf_xopt.backends.scratch import allowance_bytes
from tf_xopt.cost.heap import heap_of, peak_bytes
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.passes import replicas
from tf_xopt.passes.context import Context, Note
from tf_xopt.passes.same_bits.marking import unmarked
from tf_xopt.passes.schedule import arranged
from tf_xopt.passes.split.plan.grouping import smallest_form
from tf_xopt.passes.split.plan.recipes import why_stored
from tf_xopt.passes.split.prepare.user_loops import users_loop_of, why_in_loop
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.rules import traits
from tf_xopt.sizes import format_size

_NOTABLE_BYTES, _NOTABLE_SHARE = 10**6, 1 / 64


def final_peak(graph: Graph, context: Context, budget: float) -> int:
    """The peak of the graph that will run: held in order if need be, and with barriers for its tags."""
    backend = context.backend
    if context.cluster and (parts := replicas.run(graph, replace(context, notes=[]))) is not graph:
        # The executor runs this, and may use less of the limit than the budget's back end.
        executor = Executor(backend.profile, backend.open_trips)
        return math.ceil(
            peak_bytes(unmarked(parts, executor), executor) * backend.usable(1) / executor.usable(1)
        )
    final = unmarked(arranged(graph, context, budget), backend, keeps_gradient=context.is_stored)
    return peak_bytes(final, backend)


def note_large_tensors(graph: Graph, context: Context, threshold: float, notable: float) -> None:
    """Warns of each stored tensor above the threshold, and says why those above `notable` are stored."""
    for inner in graph.walk():
        if all(value.nbytes <= min(threshold, notable) for node in inner.nodes for value in node.outputs):
            continue
        sizes = heap_of(inner, context.backend).sizes
        explained: set[Node] = set()  # the user's loops, each of which may stack many values
        for value, size in sizes.items():
            if size <= min(threshold, notable) or value.op in traits.UPDATE or _is_blank(inner, value):
                continue
            reason, stays = why_stored(inner, value), f"{value.describe()} is stored whole"
            if (loop := users_loop_of(inner, value)) and value.nbytes <= threshold:
                reason = None if loop in explained else why_in_loop(inner, value, context.backend) or reason
                explained.add(loop)
            smallest = smallest_form(inner, value, sizes)[-1]
            if reason and not value.node.is_pure and smallest is not value:
                reason += f"; only its smallest form, {smallest.describe()}, is kept"
            if value.nbytes > threshold:
                stays += f", {format_size(value.nbytes)} against a threshold of {format_size(threshold)}"
                message = f"{stays}: {reason or 'no way was found to cut it further'}"
                context.notes.append(Note(Entry.WARNING, message, value.node.origin))
            elif reason and inner is graph:
                context.left_alone(f"{stays}: {reason}", value.node)


def note_unmeasured_ops(graph: Graph, context: Context) -> None:
    """Names each kind of op whose scratch space is a guess, unless that is too small to matter."""
    largest: dict[str, tuple[int, Node]] = {}
    pending = [(graph, context.backend)]
    for inner, backend in pending:
        for node in inner.nodes:
            pending += [(nested, backend.inside(node, nested)) for nested in node.subgraphs]
            size = allowance_bytes(node, backend.meter)
            if size > largest.get(node.op, (min(_NOTABLE_BYTES, _NOTABLE_SHARE * context.limit),))[0]:
                largest[node.op] = size, node
    for op, (size, node) in largest.items():
        context.left_alone(
            f"the working memory of {op} has not been measured, so {format_size(size)} is set aside for it",
            node,
        )


def _is_blank(graph: Graph, value: Value) -> bool:
    """Whether the value only starts a generated loop's result, which is reported in its own right."""
    readers = graph.consumers[value]
    return value.op in ("BroadcastTo", "TensorListReserve") and all(
        n.trips or n.op in traits.UPDATE for n in readers
    )
