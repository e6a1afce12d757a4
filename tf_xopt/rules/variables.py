"""How ops touch the variables whose handles they are given, in nested graphs too."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from tf_xopt.graph.ir import Graph, Node, Value, behind_identities
from tf_xopt.graph.memo import per_graph
from tf_xopt.graph.types import RESOURCE
from tf_xopt.rules import traits

GATHERS = ("ResourceGather", "ResourceGatherNd")
_CHANGE_PARTS = ("ResourceScatter", "ResourceSparseApply", "ResourceStridedSliceAssign")  # prefixes
_OPTIMIZERS = "ResourceApply"


class Access(NamedTuple):
    reads_whole: int = 0  # how many ops do
    replaces: bool = False
    updates_whole: bool = False  # in place
    updates_parts: bool = False
    reads_parts: bool = False

    @property
    def is_in_place(self) -> bool:
        return self.updates_whole or self.updates_parts

    @property
    def is_in_parts(self) -> bool:
        return self.reads_parts or self.updates_parts

    def joined(self, other: Access) -> Access:
        return Access(self.reads_whole + other.reads_whole, *(a or b for a, b in zip(self[1:], other[1:])))


def accesses(node: Node) -> dict[Value, Access]:
    """By handle."""
    if access := _own_access(node.op):
        return {behind_identities(x): access for x in node.inputs if x.dtype == RESOURCE}
    if not (subgraphs := node.subgraphs):
        return {}
    return _joined(
        (behind_identities(x), found[parameter])
        for subgraph in subgraphs
        if (found := accesses_in(subgraph))
        for x, parameter in zip(node.passed_inputs, subgraph.parameters)
        if parameter in found
    )


def variable_bytes(handle: Value) -> int:
    return handle.type.holds.nbytes if handle.type.holds else 0


@functools.cache
def _own_access(op: str) -> Access | None:
    if op == "ReadVariableOp":
        return Access(reads_whole=1)
    if op in traits.WRITES_VARIABLE:
        return Access(replaces=True)
    if op in traits.ADDS_TO_VARIABLE or op.startswith(_OPTIMIZERS):
        return Access(updates_whole=True)
    if op in GATHERS:
        return Access(reads_parts=True)
    return Access(updates_parts=True) if op.startswith(_CHANGE_PARTS) else None


@per_graph
def accesses_in(graph: Graph) -> dict[Value, Access]:
    return _joined(pair for node in graph.nodes for pair in accesses(node).items())


def _joined(pairs: Iterable[tuple[Value, Access]]) -> dict[Value, Access]:
    found: dict[Value, Access] = {}
    for handle, access in pairs:
        found[handle] = found[handle].joined(access) if handle in found else access
    return found
