"""Copies the slices that would keep a larger tensor alive on the executor.

Its kernels do not copy a run of rows: the slice shares the whole tensor's buffer, and so does any result that
is then computed in place. The memory model gives each slice a buffer of its own.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from itertools import accumulate

from tf_xopt.backends.backend import Backend
from tf_xopt.graph.ir import WHILE_OPS, Graph, Node, Value, invariant_operands, post_order
from tf_xopt.graph.rewriter import Replacement, Rewriter, map_subgraphs, replace_where
from tf_xopt.graph.trip_counts import trip_bound
from tf_xopt.graph.types import VARIANT
from tf_xopt.rules import Kind, kind_of, traits

# So much may stay alive in one graph, as a copy takes time.
_SPARE_SHARE_OF_LIMIT, _MOST_SPARE_BYTES = 0.01, 2**26
_LEAST_BYTES = 256  # a list's item takes about this much anyway
_DIVIDES = ("Split", "SplitV", "Unpack")


def with_rows_copied(graph: Graph, backend: Backend, limit: float) -> Graph:
    """The same object if no copy is needed."""
    spare = min(_SPARE_SHARE_OF_LIMIT * limit, _MOST_SPARE_BYTES)

    def copied(graph: Graph, lasting: Container[int], trips: float) -> Graph:
        """`lasting` has the positions of the parameters that outlive the graph."""

        def nested(node: Node, subgraph: Graph) -> Graph:
            if backend.inside(node, subgraph).is_compiled:
                return subgraph
            if node.op not in WHILE_OPS:
                return copied(subgraph, (), trips)
            most = bound.most if (bound := trip_bound(node)) else math.inf
            return copied(subgraph, invariant_operands(node), trips * max(1, float(most)))

        graph = map_subgraphs(graph, nested)
        holders, parts = _Holders(graph, trips), _parts_by_buffer(graph, lasting)
        held = {buffer: holders.held_bytes(buffer, found) for buffer, found in parts.items()}
        totals = zip(sorted(held, key=held.__getitem__), accumulate(sorted(held.values())))
        due = {x for buffer, total in totals if total > spare for x in parts[buffer]}

        def with_copies(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Replacement:
            pairs = zip(node.outputs, rewriter.copy(node, inputs).outputs)
            return [_copy(rewriter, new) if old in due else new for old, new in pairs]

        return replace_where(graph, lambda node: not due.isdisjoint(node.outputs), with_copies)

    return graph if backend.is_compiled else copied(graph, range(len(graph.parameters)), 1)


def _copy(rewriter: Rewriter, x: Value) -> Value:
    """A gather has a gradient and a kernel on every device, and Grappler keeps it."""
    zero = rewriter.ints(0)
    return rewriter.add("GatherV2", [rewriter.op("ExpandDims", x, zero), zero, zero], [x.type]).output


def _whole(part: Value) -> Value | None:
    """The tensor that this may be a run of rows of."""
    if not part.dtype.is_plain or (part.op not in traits.SLICES and part.op not in _DIVIDES):
        return None
    whole = part.node.inputs[part.op == "Split"]
    if not (whole.is_static and part.is_static):
        return whole
    row, lengths = ([n for n in shape if n != 1] for shape in (whole.shape[1:], part.shape))
    return whole if part.rank and lengths[len(lengths) - len(row) :] == row else None


def _parts_by_buffer(graph: Graph, lasting: Container[int]) -> dict[Value, list[Value]]:
    """For the buffers that would otherwise be freed."""
    owned = {x for i, x in enumerate(graph.parameters) if i not in lasting}
    found: dict[Value, list[Value]] = {}
    for part in (x for node in graph.nodes for x in node.outputs if _whole(x)):
        buffer = part
        while whole := _whole(buffer):
            buffer = traits.behind_aliases(whole)
        if buffer.op not in traits.GIVEN or buffer in owned:
            found.setdefault(buffer, []).append(part)
    return found


class _Holders:
    """What keeps buffers alive in a graph, which runs so many times while a list is filled."""

    def __init__(self, graph: Graph, trips: float) -> None:
        self._graph, self._trips = graph, trips
        self._positions = {node: i for i, node in enumerate(graph.nodes)}
        self._made_before = [0, *accumulate(map(_new_bytes, graph.nodes))]

    def held_bytes(self, buffer: Value, parts: list[Value]) -> float:
        """How much memory these slices of it may add to what the model says."""
        graph, is_sized = self._graph, all(x.is_static for x in (buffer, *parts))
        least = min(x.nbytes for x in parts) if is_sized else 0
        rest = buffer.nbytes - least if is_sized else math.inf
        if rest < _LEAST_BYTES:
            return 0
        heirs = set(post_order(parts, self._heirs))
        readers = {node for x in heirs for node in graph.consumers[x]}
        if any(x.dtype == VARIANT for node in readers for x in node.outputs):
            return rest * self._trips
        if not is_sized:
            return 0
        if not heirs.isdisjoint(graph.outputs) or any(node.op in traits.WRITES_VARIABLE for node in readers):
            return rest
        freed = max(map(self._positions.__getitem__, graph.consumers[buffer]))
        last = max(map(self._positions.__getitem__, readers), default=freed)
        return max(0, min(rest, self._made_before[last + 1] - self._made_before[freed + 1] - least))

    def _heirs(self, value: Value) -> Iterator[Value]:
        """The results that may take over its buffer."""
        for node in self._graph.consumers[value]:
            if kind_of(node) is not Kind.CONTRACTION:
                yield from (x for x in node.outputs if _whole(x) or _is_as_large(x, value))


def _is_as_large(x: Value, other: Value) -> bool:
    is_sized = x.is_static and other.is_static
    return x.dtype == other.dtype and (not is_sized or x.nbytes == other.nbytes)


def _new_bytes(node: Node) -> int:
    """A loop or a call may take any amount."""
    if node.subgraphs:
        return 2**62
    return 0 if traits.is_free(node) else sum(x.nbytes for x in node.outputs if x.is_static)
