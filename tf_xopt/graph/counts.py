"""Element counts that do not fit in int32.

TensorFlow counts elements in int32, as in a mean's gradient, which will do for most tensors that can be
stored. One that is only ever made in tiles can have more. So a count that may overflow gets a twin in
int64, arithmetic on sizes is repeated on the twins, and an op that can take either type reads the twin.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tf_xopt.graph import registry
from tf_xopt.graph.builder import NodeBuilder
from tf_xopt.graph.extents import fits_int32
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import COMPARISONS
from tf_xopt.graph.types import INT32, INT64, TensorType

_MEASURES = ("Size", "Shape", "ShapeN")
_ARITHMETIC = frozenset([
    "Identity", "StopGradient", "Reshape", "ExpandDims", "Squeeze", "Pack", "Unpack", "ConcatV2", "Slice",
    "StridedSlice", "GatherV2", "BroadcastArgs", "BroadcastGradientArgs", "Prod", "Mul", "AddV2", "Sub",
    "FloorDiv", "Maximum", "Minimum",
])  # fmt: skip
# The position of the operand that gives the result's shape.
_SHAPE_OPERAND = {"Reshape": 1, "BroadcastTo": 1, "Tile": 1, "Fill": 0}


class WideCounts:
    """Is shown each node of a graph under construction, before and after it is added."""

    def __init__(self) -> None:
        self._twins: dict[Value, Value] = {}

    def operands(
        self, builder: NodeBuilder, op: str, inputs: list[Value], attrs: dict[str, Any]
    ) -> tuple[list[Value], dict[str, Any]]:
        """An op's operands and attributes, with twins wherever that leaves its result type as it is."""
        if not any(x in self._twins for x in inputs):
            return inputs, attrs
        if op == "Cast" or (op in COMPARISONS and all(map(self._is_known, inputs))):
            inputs = [self._widened(builder, x) for x in inputs]
        elif op in _SHAPE_OPERAND:
            inputs = [self._twins.get(x, x) if i == _SHAPE_OPERAND[op] else x for i, x in enumerate(inputs)]
        else:
            return inputs, attrs
        signature = registry.signature(op)
        assert signature is not None
        return inputs, {**attrs, **signature.type_attrs([x.dtype for x in inputs])}

    def results(self, builder: NodeBuilder, node: Node) -> list[Value]:
        """What to use for a node's results. One that fits again, like `count // n`, comes from its twin."""
        if not node.outputs or node.output.dtype != INT32:
            return list(node.outputs)
        attrs: Mapping[str, Any] = node.attrs
        if node.op in _MEASURES and _measures_too_much(node):
            inputs, attrs = list(node.inputs), {**attrs, "out_type": INT64}
        elif node.op in _ARITHMETIC and self._needs_twin(builder, node):
            inputs = [self._widened(builder, x) for x in node.inputs]
        else:
            return list(node.outputs)
        twins = builder.add(node.op, inputs, **attrs).outputs
        results = []
        for value, twin in zip(node.outputs, twins):
            if twin.contents is not None and all(map(fits_int32, twin.ints() or ())):
                results.append(builder.add("Cast", [twin], DstT=INT32).output)
            else:
                self._twins[value] = twin
                results.append(value)
        return results

    def _needs_twin(self, builder: NodeBuilder, node: Node) -> bool:
        if not all(map(self._is_known, node.inputs)):
            return False
        return any(x in self._twins for x in node.inputs) or _multiplies_sizes(builder, node)

    def _is_known(self, value: Value) -> bool:
        return value in self._twins or value.contents is not None or value.extents is not None

    def _widened(self, builder: NodeBuilder, value: Value) -> Value:
        if value in self._twins or value.dtype != INT32:
            return self._twins.get(value, value)
        return builder.add("Cast", [value], [TensorType(INT64, value.shape)], DstT=INT64).output


def _measures_too_much(node: Node) -> bool:
    measured = [x for x in node.inputs if x.is_static]
    return not all(fits_int32(n) for x in measured for n in ([x.size] if node.op == "Size" else x.shape))


def _multiplies_sizes(builder: NodeBuilder, node: Node) -> bool:
    """Whether the node's product may overflow, and counts elements. Any other, as in a hash, must wrap."""
    if node.op not in ("Prod", "Mul") or node.output.type.shape not in ((), (1,)):
        return False
    factors: Sequence[Value] = node.inputs[:1] if node.op == "Prod" else node.inputs
    if any(x.extents for x in factors):
        return all(x.extents for x in factors)
    product = math.prod(n for x in factors for n in x.ints() or ())
    return product >= 2**31 and any(v.size >= product for other in builder.nodes for v in other.outputs)
