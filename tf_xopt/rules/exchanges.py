"""The ops by which replicas exchange values, and what those cost.

Every replica runs the same graph. When that is exported for a call, these ops become TensorFlow's
collectives. Each takes any number of operands, and gives a result for each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tf_xopt.graph.extents import has_extents
from tf_xopt.graph.ir import FOR_REPLICAS, Graph, Node, Value
from tf_xopt.graph.memo import per_graph
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.trip_counts import expected_trips
from tf_xopt.graph.types import INT32, DType, TensorType
from tf_xopt.rules import traits

GATHER = f"{FOR_REPLICAS}Gather"  # all replicas' operands, along a new first axis
SUM = f"{FOR_REPLICAS}Sum"  # their sum, with the same bits on all replicas
CHIEFS = f"{FOR_REPLICAS}Chiefs"  # the operand that the first worker's first replica has
RANK = f"{FOR_REPLICAS}Rank"  # this replica's position in what GATHER gives. It has no operand
traits.EXCHANGE.declare([GATHER, SUM, CHIEFS, RANK])
traits.LOOP.declare(CHIEFS)  # the chief keeps its operand, and any other drops its own first
# Counts the old values of variables, which the caller holds from one such op to the next. It never runs.
RESERVE = f"{FOR_REPLICAS}Reserve"

# A large tensor travels in pieces, as the transport holds several copies of what is under way.
_USUAL_PIECES, _MOST_PIECES, LEAST_PIECE = 8, 64, 2**18
_COPIES_UNDER_WAY = 5
_MOST_JOINED = 2**24  # bytes


class Link(NamedTuple):
    """Between two neighbours in a ring of replicas."""

    latency: float  # in seconds
    byte: float  # in seconds
    piece: float = math.inf  # the bytes of the largest message that travels at full speed


class Cluster(NamedTuple):
    """The replicas that a graph is planned for."""

    replicas: int
    workers: int  # processes, each with the same number of replicas
    link: Link

    def __repr__(self) -> str:
        return f"{self.replicas} replicas in {self.workers} workers"

    def pieces(self, nbytes: int) -> int:
        """The number of messages in which a tensor travels."""
        if self.link.piece == math.inf:
            return 1
        piece = min(self.link.piece, max(LEAST_PIECE, nbytes / _USUAL_PIECES))
        return min(_MOST_PIECES, max(1, math.ceil(nbytes / piece)))

    def joins_pieces(self, op: str, nbytes: int) -> bool:
        """Whether they are all kept and then joined, which is faster than writing each in its place."""
        return op == GATHER and self.result_bytes(op, nbytes) <= _MOST_JOINED

    def result_bytes(self, op: str, nbytes: int) -> int:
        return nbytes * self.replicas if op == GATHER else nbytes

    def received_bytes(self, op: str, nbytes: int) -> int:
        """What reaches one replica. A sum goes round the ring twice, a part for each replica at a time."""
        others = self.replicas - 1
        return {GATHER: others * nbytes, SUM: 2 * others * nbytes // self.replicas}.get(op, nbytes)

    def seconds(self, op: str, nbytes: int) -> float:
        steps = (self.replicas - 1) * (2 if op == SUM else 1)
        return steps * self.link.latency + self.received_bytes(op, nbytes) * self.link.byte

    def buffer_bytes(self, op: str, types: Sequence[TensorType]) -> int:
        """Beside the operands and the results: the piece that is under way, and copies in a wider type."""
        widened = sum(t.nbytes * factor for t in types if (factor := _widening(op, t.dtype)) > 1)
        sizes = [type.nbytes * _widening(op, type.dtype) for type in types]
        bundled = sum(size for size in sizes if size < LEAST_PIECE)
        piece = max([min(bundled, LEAST_PIECE), *(size // self.pieces(size) for size in sizes)])
        copies = 1 if self.link.piece == math.inf else _COPIES_UNDER_WAY
        joined = max((size for size in sizes if self.joins_pieces(op, size)), default=0)
        return self.result_bytes(op, widened + piece + joined) + widened + copies * piece


def _widening(op: str, dtype: DType) -> int:
    """Collectives take no type of one byte, and add up integers of eight."""
    return 8 // dtype.size if op == SUM and dtype.is_integer else math.ceil(2 / dtype.size)


def cluster_of(node: Node) -> Cluster:
    return node.attrs["cluster"]


traits.needs_scratch(
    traits.EXCHANGE, lambda node: cluster_of(node).buffer_bytes(node.op, [x.type for x in node.inputs])
)


def is_sized(value: Value) -> bool:
    return value.is_static and not has_extents(value.shape)


def exchanged(builder: Builder, op: str, cluster: Cluster, values: Sequence[Value]) -> Sequence[Value]:
    """Only CHIEFS takes values that are not sized, and those must be real."""
    types = [TensorType(x.dtype, (cluster.replicas, *x.shape)) if op == GATHER else x.type for x in values]
    return builder.add(op, values, types, cluster=cluster).outputs if values else ()


def rank(builder: Builder, cluster: Cluster) -> Value:
    """One op for the whole graph, which waits for nothing."""
    context = builder.controls, builder.device
    builder.controls, builder.device = (), ""
    value = builder.add(RANK, [], [TensorType(INT32, ())], cluster=cluster).output
    builder.controls, builder.device = context
    return value


def communicates(node: Node) -> bool:
    """Whether it is an exchange, or runs one."""
    return node.op in traits.EXCHANGE or any(map(has_exchanges, node.subgraphs))


@per_graph
def has_exchanges(graph: Graph) -> bool:
    return any(map(communicates, graph.nodes))


def received_bytes(graph: Graph) -> int:
    """By one replica in one run. A loop whose trips are unknown counts as one, and a branch as its most."""
    total = 0
    for node in filter(communicates, graph.nodes):
        if nested := [received_bytes(subgraph) for subgraph in node.subgraphs]:
            total += sum(nested) * expected_trips(node) if "body" in node.attrs else max(nested)
        else:
            total += cluster_of(node).received_bytes(node.op, traits.all_operands(node))
    return total
