"""The estimated time of ops that run on whole tensors."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import replace

from tf_xopt.backends import Backend
from tf_xopt.cost import work
from tf_xopt.cost.heap import heap_of
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.types import VARIANT
from tf_xopt.rules import rule_for, traits


def fused_values(graph: Graph, backend: Backend) -> set[Value]:
    """The values that the back end would not store even if they were whole."""
    return {value for value in heap_of(graph, backend).views if value.op not in traits.ALIAS}


def seconds_when_whole(nodes: Iterable[Node], fused: Collection[Value], backend: Backend) -> float:
    return sum(
        work.op_seconds(
            node,
            backend,
            backend.arithmetic_seconds(node),
            [_moved_bytes(node, value) for value in node.inputs if value not in fused],
            [_moved_bytes(node, value) for value in node.outputs if value not in fused],
        )
        + _seconds_per_tile(node)
        for node in nodes
        if not traits.is_free(node)
    )


def _moved_bytes(node: Node, value: Value) -> int:
    """An op on part of a tensor, or on one item of a list, leaves the rest where it is."""
    if node.op in traits.SLICES or node.op in traits.GATHERS:
        return min(value.nbytes, node.output.nbytes)
    return 0 if value.dtype == VARIANT and node.op not in traits.COPIES_LIST else value.nbytes


def _seconds_per_tile(node: Node) -> float:
    rule = rule_for(node)
    return rule.seconds_per_tile if rule else 0


@functools.cache
def without_page_faults(backend: Backend) -> Backend:
    """The back end as it is on every trip of a loop but the first."""
    profile = replace(backend.profile, fresh_byte=backend.profile.fresh_byte - backend.page_fault_seconds)
    return replace(backend, profile=profile)


@functools.cache
def pooled(backend: Backend) -> Backend:
    """The back end with an allocator that keeps its pages, which is stock at its best."""
    return replace(backend, profile=replace(backend.profile, fresh_byte=backend.profile.streamed_byte))
