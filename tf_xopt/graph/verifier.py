"""Checks that a pass left a well-formed graph with the same interface."""

from tf_xopt.graph import registry
from tf_xopt.graph.extents import Symbol
from tf_xopt.graph.inference import infer_types
from tf_xopt.graph.ir import EXTENTS, FOR_REPLICAS, PARAMETER, Graph, Node, Value
from tf_xopt.graph.types import TensorType


class MalformedGraphError(AssertionError):
    """A pass has a fault."""


def verify(before: Graph, after: Graph, check_types: bool) -> None:
    """With `check_types`, TensorFlow's own shape functions are asked about every new node."""
    for old, new in ((before.parameters, after.parameters), (before.outputs, after.outputs)):
        if len(old) != len(new) or not all(_agree(a.type, b.type) for a, b in zip(old, new)):
            raise MalformedGraphError(f"the interface changed from {old} to {new}")
    for graph in after.walk():
        seen: set[Node] = set()
        for node in graph.nodes:
            if node in seen or not seen.issuperset(node.predecessors):
                raise MalformedGraphError(f"{node} is listed twice, or before something that it needs")
            seen.add(node)
            for subgraph in node.subgraphs:
                _check_values(node, list(node.passed_inputs), [v.type for v in subgraph.parameters])
            if check_types and not node.name and not _is_typed_by_us(node):
                if registry.signature(node.op) is None:
                    raise MalformedGraphError(f"{node} is not a TensorFlow op")
                _check_values(node, list(node.outputs), infer_types(node.op, node.inputs, node.attrs))
        if not seen.issuperset([*graph.effects, *(value.node for value in graph.outputs)]):
            raise MalformedGraphError(f"{graph.name} returns something that it does not compute")


def _is_typed_by_us(node: Node) -> bool:
    return node.op in (PARAMETER, "Const", EXTENTS) or node.op.startswith(FOR_REPLICAS)


def _check_values(node: Node, values: list[Value], types: list[TensorType]) -> None:
    if len(values) != len(types) or not all(_agree(value.type, type) for value, type in zip(values, types)):
        raise MalformedGraphError(f"{node} has {values} where {', '.join(map(str, types))} is expected")


def _agree(a: TensorType, b: TensorType) -> bool:
    if a.dtype != b.dtype:
        return False
    if a.shape is None or b.shape is None or a.shape == b.shape:
        return True
    pairs = zip(a.shape, b.shape)
    return len(a.shape) == len(b.shape) and all(
        m == n or isinstance(m, Symbol) or isinstance(n, Symbol) for m, n in pairs
    )
