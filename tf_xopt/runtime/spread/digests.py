"""A short text that two workers' graphs share if they compute the same, and exchange it in one order."""

from __future__ import annotations

import hashlib
from typing import Any

from tf_xopt.graph.attributes import FunctionRef, Literal, RawAttr
from tf_xopt.graph.ir import Graph, Node
from tf_xopt.graph.memo import per_graph
from tf_xopt.graph.types import known_dims
from tf_xopt.rules.exchanges import communicates

# These follow from what else a process has done, or concern draws, of which only the chief's count.
_OWN_ATTRS = ("_", "seed", "token", "shared_name", "container")


@per_graph
def digest(graph: Graph) -> str:
    """Names, devices and the order of independent nodes have no part in it."""
    found: dict[Node, str] = {}
    places = {value.node: place for place, value in enumerate(graph.parameters)}
    for node in graph.nodes:
        attrs = [(key, _plain(x)) for key, x in sorted(node.attrs.items()) if not key.startswith(_OWN_ATTRS)]
        types = [(x.dtype, known_dims(x.type.shape)) for x in node.outputs]
        operands = [(found[x.node], x.index) for x in node.inputs]
        found[node] = _hashed(repr((node.op, places.get(node), attrs, types, operands)).encode())
    results = [(found[x.node], x.index) for x in graph.outputs]
    exchanges = [found[node] for node in graph.nodes if communicates(node)]
    return _hashed(repr((results, exchanges, sorted(found[node] for node in graph.effects))).encode())


def _plain(attr: Any) -> Any:
    if type(attr) is tuple:
        return tuple(map(_plain, attr))
    if isinstance(attr, Graph):
        return digest(attr)
    if isinstance(attr, Literal):  # the text of an assertion names tensors
        return _hashed(attr.read().tobytes()) if attr.type.dtype.is_plain else None
    return None if isinstance(attr, FunctionRef | RawAttr) else attr


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
