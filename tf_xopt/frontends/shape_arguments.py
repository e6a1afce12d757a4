"""Which integer parameters decide the shapes in a graph."""

from tf_xopt.graph.attributes import SMALL
from tf_xopt.graph.inference import DATA_DEPENDENT_OPS
from tf_xopt.graph.ir import WHILE_OPS, Graph, Node, Value, invariant_operands, post_order
from tf_xopt.graph.types import TensorType
from tf_xopt.rules import traits
from tf_xopt.rules.elementwise import BROADCASTING, UNARY

_LARGEST = min(SMALL, 16)
_SIZED_BY_SHAPES = UNARY | BROADCASTING | traits.ADDS | traits.PRODUCT | {"Select", "Pack"}


def shape_arguments(graph: Graph) -> list[int]:
    """Positions of the small integer parameters that lead to a tensor of unknown size."""
    seeds: list[Value] = []
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            fixed = invariant_operands(node) if node.op in WHILE_OPS else range(len(node.passed_inputs))
            seeds += [node.passed_inputs[i] for i in shape_arguments(subgraph) if i in fixed]
        if node.op.startswith("TensorListReserve"):
            seeds += node.inputs
        elif any(value.dtype.is_plain and not value.is_static for value in node.outputs):
            seeds += _sizing_operands(node)

    def operands(value: Value) -> list[Value]:
        return (
            []
            if value.op in traits.READS_SHAPE or value.node.subgraphs
            else list(filter(_could_be_a_shape, value.node.inputs))
        )

    reached = set(post_order(filter(_could_be_a_shape, seeds), operands))
    return [
        i
        for i, value in enumerate(graph.parameters)
        if value in reached and value.dtype in ("int32", "int64")
    ]


def could_decide(type: TensorType) -> bool:
    return type.dtype in ("int32", "int64") and (not type.is_static or type.size <= _LARGEST)


def _sizing_operands(node: Node) -> list[Value]:
    """The operands whose values, and not only their shapes, can decide the size of a result."""
    if node.op in ("Range", "LinSpace"):
        return list(node.inputs)
    if node.subgraphs or node.op in _SIZED_BY_SHAPES or node.op in DATA_DEPENDENT_OPS:
        return []
    first = len(node.inputs) - 1 if node.op == "ConcatV2" else traits.DATA_OPERANDS.get(node.op, 0)
    return [x for x in node.inputs[first:] if x.dtype.is_integer]


def _could_be_a_shape(value: Value) -> bool:
    return value.contents is None and value.is_static and value.dtype.is_plain and value.size <= _LARGEST
