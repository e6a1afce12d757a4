"""Where a candidate's time is expected to go: to which families of op, on tensors of which sizes and shapes.

The analytic model is smooth in the tile. Compiled code is not: it has thresholds for using several threads,
and slow ends to rows that vectors do not divide. The ranking model learns that from these facts.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from tf_xopt.backends import Backend
from tf_xopt.cost.timing import fused_values
from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import PARAMETER, Graph, Node, Value
from tf_xopt.graph.trip_counts import expected_trips
from tf_xopt.rules import Kind, kind_of, traits

TOTAL = "total"
_FAMILIES = {Kind.ELEMENTWISE: "map", Kind.CONTRACTION: "product", Kind.REDUCTION: "reduction"}
_Parts = Iterator[tuple[str, float]]


def of_loop(trip: Graph, trips: float, backend: Backend) -> dict[str, float]:
    """The `TOTAL` seconds if all were in the cache, and parts of them, which overlap."""
    parts: dict[str, float] = defaultdict(float)
    for name, seconds in _of_graph(trip, backend):
        parts[name] += trips * seconds
    return {name: seconds for name, seconds in parts.items() if seconds}


def _of_graph(graph: Graph, backend: Backend) -> _Parts:
    fused = fused_values(graph, backend)
    results = backend.profile.cached_byte * sum(x.nbytes for x in graph.outputs if x.op != PARAMETER)
    yield from (("results", results), (TOTAL, results))
    for node in graph.nodes:
        for nested in node.subgraphs:
            yield from ((name, expected_trips(node) * each) for name, each in _of_graph(nested, backend))
        if (kind := kind_of(node)) and node.inputs and not traits.is_free(node):
            family = "product" if node.op in traits.MATRIX_KERNEL else _FAMILIES.get(kind, "other")
            yield from _of_op(node, family, fused, backend)


def _of_op(node: Node, family: str, fused: Collection[Value], backend: Backend) -> _Parts:
    values = (*node.inputs, *node.outputs)
    is_part = node.op in traits.SLICES or node.op in traits.GATHERS
    largest = node.output if is_part else max(values, key=lambda x: x.nbytes)
    moved = [min(x.nbytes, largest.nbytes) * backend.profile.cached_byte for x in values if x not in fused]
    seconds = backend.arithmetic_seconds(node) + sum(moved)
    launch = backend.launch_seconds * (node.output not in fused)
    yield TOTAL, seconds + launch
    yield "launches", launch
    yield "small operands", sum(sorted(moved)[:-1])
    yield from ((f"{family}: {name}", seconds * degree) for name, degree in _looks(largest).items())


def _looks(value: Value) -> dict[str, float]:
    lengths = [planned(n) for n in value.shape if planned(n) > 1] or [1]
    rows, row, doublings = lengths[0], lengths[-1], math.log2(max(value.nbytes, 1) / 2**20)
    return {
        "under 512 KiB": doublings < -1,
        "far under 512 KiB": max(-1 - doublings, 0) / 2,
        "over 1 MiB": min(max(doublings, 0), 2) / 2,
        "over 4 MiB": min(max(doublings - 2, 0), 2) / 2,
        "over 16 MiB": max(doublings - 4, 0) / 2,
        "short row": min(1, 16 / row),
        "few rows": min(1, 8 / rows),
        "odd rows": rows % 2 / rows,
        **{f"row not in {n}s": row % n > 0 for n in (8, 16, 32)},
        **{f"rows not in {n}s": rows % n > 0 for n in (8, 32)},
    }
