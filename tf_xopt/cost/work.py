"""Arithmetic and estimated time."""

import math
from collections.abc import Sequence

from tf_xopt.backends import Backend
from tf_xopt.backends.profiles import Profile
from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import SELDOM, WHILE_OPS, Graph, Node
from tf_xopt.graph.trip_counts import expected_trips
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.random import stateful_flops


def flops(graph: Graph) -> int:
    """A loop whose trips are unknown counts as one, and a branch as its dearest side."""
    total = 0
    for node in graph.nodes:
        rule = rule_for(node)
        if rule:
            total += planned(rule.flops)
        elif node.subgraphs and SELDOM not in node.attrs:
            nested = [flops(subgraph) for subgraph in node.subgraphs]
            total += sum(nested) * expected_trips(node) if node.op in WHILE_OPS else max(nested)
        else:
            total += stateful_flops(node)
    return total


def op_seconds(
    node: Node,
    backend: Backend,
    arithmetic: float,
    read: Sequence[float],
    written: Sequence[float],
    ceiling: float = math.inf,
    crowding: float = 1,
) -> float:
    """The time for one run of an op that reads and writes buffers of these sizes.

    `ceiling` is how large a piece of any buffer is handled at once, for an op in a nested loop.
    `crowding` is how many such buffers compete for the cache.
    """
    profile, rule = backend.profile, rule_for(node)
    seconds = arithmetic
    for size in read:
        seconds += size * _per_byte(profile, min(size, ceiling) * crowding, profile.streamed_byte)
    for size in written:
        seconds += size * _per_byte(profile, min(size, ceiling) * crowding, profile.fresh_byte)
    if node.op in traits.MATRIX_KERNEL or (rule and rule.kind is Kind.CONTRACTION):
        seconds += profile.packed_byte * (sum(read) + sum(written) - max([*read, *written], default=0))
    if not written:  # fused into the op that reads it
        return seconds
    idle = max(0, 1 - max([*read, *written]) / profile.parallel_size)
    return seconds * (1 + 0.7 * idle) + backend.launch_seconds


def _per_byte(profile: Profile, size: float, uncached: float) -> float:
    """Rises from the cache's speed to memory's as a tensor grows to four times the cache."""
    if size <= profile.cache_size:
        return profile.cached_byte
    missed = min(1, math.log(size / profile.cache_size, 4))
    return profile.cached_byte + missed * (uncached - profile.cached_byte)
