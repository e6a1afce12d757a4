"""Why a graph cannot be promised a memory limit, in the user's terms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tf_xopt.backends import Backend
from tf_xopt.cost.heap import Heap, heap_of, nested_heaps
from tf_xopt.errors import MemoryLimitError
from tf_xopt.graph.ir import CALL_OPS, OUTSIDE_XLA, Graph, Value
from tf_xopt.graph.types import UNKNOWN, Bounded
from tf_xopt.passes.split.recipes import NO_SHARED_AXIS, why_stored
from tf_xopt.rules import traits
from tf_xopt.sizes import format_size, parse_size

_MOST_LISTED = 5
_MOST_TRIES = 24


@dataclass
class UnknownSizes:
    from_inputs: list[Value] = field(default_factory=list)  # inputs whose unknown size sets a temporary's
    from_data: list[Value] = field(default_factory=list)  # results whose size depends on values

    def describe_inputs(self) -> str:
        return (
            f"memory cannot be planned while these sizes are unknown: {_listed(self.from_inputs)}. "
            "Give the inputs full shapes, or plan for a largest size with --max_unknown_dim"
        )

    def describe_data(self) -> str:
        return f"the memory limit does not cover sizes that depend on data: {_listed(self.from_data)}"


def unknown_sizes(graph: Graph) -> UnknownSizes:
    unknown = UnknownSizes()
    outputs = set(graph.outputs)
    inputs: dict[Value, None] = {}
    sources: dict[Value, Value] = {}
    for node in graph.nodes:
        source = next((sources[x] for x in node.inputs if x in sources), None)
        for value in node.outputs:
            if value.is_static or not value.dtype.is_plain:
                if source and not value.dtype.is_inexact and value.size <= 8 and value.contents is None:
                    sources[value] = source  # a shape
            elif node.op in traits.GIVEN and node.op != "ReadVariableOp":
                if any(isinstance(n, Bounded) for n in value.type.shape or ()):
                    continue
                sources[value] = value
            elif source:
                sources[value] = source
                if node.op not in traits.ALIAS and not _is_returned(graph, value, outputs):
                    inputs[source] = None
    unknown.from_inputs = list(inputs)
    for inner in graph.walk() if not inputs else [graph]:
        for node in inner.nodes:
            is_bounded = node.op in traits.GIVEN or OUTSIDE_XLA in node.attrs
            if all(x.is_static for x in node.inputs) and not is_bounded:
                unknown.from_data += [
                    v
                    for v in node.outputs
                    if not v.is_static and v not in sources and (v.dtype.is_plain or v.dtype == UNKNOWN)
                ]
    return unknown


def _is_returned(graph: Graph, value: Value, outputs: set[Value]) -> bool:
    return value in outputs or any(r.op == "Identity" and r.output in outputs for r in graph.consumers[value])


def describe_excess(graph: Graph, backend: Backend, limit: float) -> str:
    heap = heap_of(graph, backend)
    peak = heap.expected().peak
    return (
        f"the temporaries need {format_size(peak)} and a margin, which is over the memory limit of "
        f"{format_size(limit)}. {_culprit(graph, heap)}"
    )


def _culprit(graph: Graph, heap: Heap) -> str:
    """Describes the largest thing that is live at the peak."""
    while True:
        run = heap.expected()
        step = run.live.index(run.peak)
        node, last_use = run.order[step], heap.last_uses(run.order)
        live = [v for n in run.order[: step + 1] for v in n.outputs if heap.sizes[v] and last_use[v] >= step]
        largest = max(live, key=lambda value: value.nbytes, default=None)
        if largest is not None and sum(value.nbytes for value in live) >= heap.working[node]:
            break
        if not node.subgraphs:
            shapes = ", ".join(str(value.type) for value in node.inputs)
            return (
                f"{node.op} {node.origin.name!r} on {shapes}{_at(node.origin.locate())} needs "
                f"{format_size(heap.working[node])} of working memory, and cannot be split further"
            )
        graph, heap = max(
            zip(node.subgraphs, nested_heaps(node, heap.backend)), key=lambda p: p[1].expected().peak
        )
    others = f", one of {len(live)} tensors that are live together," if 2 * largest.nbytes < run.peak else ""
    largest = _as_read(graph, largest)
    reason = why_stored(graph, largest) or NO_SHARED_AXIS
    while largest.op in CALL_OPS and largest.node.subgraphs:
        largest = largest.node.subgraphs[0].outputs[largest.index]
    return (
        f"{largest.describe()}{_at(largest.node.origin.locate())}{others} takes "
        f"{format_size(largest.nbytes)} and cannot be split: {reason}"
    )


def _as_read(graph: Graph, value: Value) -> Value:
    """The tensor that the program reads, given the blank that a loop fills or the list of its tiles."""
    while len(readers := graph.consumers[value]) == 1:
        [reader] = readers
        if not (reader.trips or reader.op in (*traits.UPDATE, "TensorListConcatV2", "Reshape")):
            break
        result = reader.outputs[reader.inputs.index(value) if reader.trips else 0]
        if result.nbytes != value.nbytes:
            break
        value = result
    return value


def refusal(message: str, estimate: float, needed: Callable[[float], float]) -> MemoryLimitError:
    """`needed` plans for a limit, and gives the limit which that plan calls for."""
    limit = estimate
    for attempt in range(_MOST_TRIES):
        limit = parse_size(format_size(min(limit, 2**62)))
        enough = needed(limit)
        if enough <= limit:
            return MemoryLimitError(
                f"{message}. The smallest limit that would work is {format_size(limit)}", limit
            )
        limit = min(enough, limit * (1 + 0.02 * 2**attempt))
    return MemoryLimitError(f"{message}. It needs about {format_size(math.ceil(limit))}")


def _at(source: str) -> str:
    return f" at {source}" if source else ""


def _listed(values: list[Value]) -> str:
    more = f" and {len(values) - _MOST_LISTED} more" if len(values) > _MOST_LISTED else ""
    return ", ".join(f"{v.describe()}{_at(v.node.origin.locate())}" for v in values[:_MOST_LISTED]) + more
