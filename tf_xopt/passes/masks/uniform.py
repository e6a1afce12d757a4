"""Sums of products in which an operand does not change along a summed axis: Σⱼ u·vⱼ = u·Σⱼ(vⱼ/m)·m.

With m a power of two, no less than the number of terms, this is exact and the sum is in range.
"""

from __future__ import annotations

from collections.abc import Sequence

from tf_xopt.graph.extents import Size, planned, size_of
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder, broadcast_shape, with_dim
from tf_xopt.graph.types import Shape, TensorType
from tf_xopt.rules import Kind, Rule, rule_for
from tf_xopt.rules.rule import Label, Labels, aligned

_DEEPEST = 8


def common_shape(values: Sequence[Value]) -> Shape:
    return broadcast_shape(x.shape for x in values)


def reduced(builder: Builder, op: str, x: Value, axes: Sequence[int]) -> Value:
    """Along those of the axes that it has. They are kept."""
    return builder.reduce(op, x, [axis for axis in axes if x.shape[axis] != 1], keep_dims=True)


def contracted(
    builder: Builder, node: Node, operands: Sequence[Value], shapes: Sequence[Shape], is_blank: bool
) -> Value:
    """A contraction or a sum, of operands that are broadcast to these shapes.

    If the block `is_blank`, its sums are also moved into the products that made it.
    """
    rule = rule_for(node)
    assert rule is not None
    lengths = {
        k: n for term, shape in zip(rule.operands, shapes) for k, n in zip(term, shape) if k is not None
    }
    is_uniform = [x.shape for x in operands] != list(shapes)
    operands = [builder.cast(x, x.dtype.accumulator) if is_uniform else x for x in operands]
    counts: list[Size] = []
    for label in sorted(rule.reduced):
        having = [i for i, x in enumerate(operands) if label in _long(x, rule.operands[i])]
        is_alone = len(having) == 1 and (is_blank or len(operands) > 1)
        if is_alone and operands[0].dtype.is_inexact:
            [i] = having
            operands[i] = _scaled_sum(
                builder, operands[i], rule.operands[i].index(label), _DEEPEST * is_blank
            )
            counts.append(_power_above(lengths[label]))
        elif not having:
            counts.append(lengths[label])
    return builder.times(_applied(builder, node, rule, operands), size_of(counts))


def _power_above(length: Size) -> int:
    return 2 ** (planned(length) - 1).bit_length()


def _long(x: Value, labels: Labels) -> list[Label]:
    return [label for label, n in zip(labels, x.shape) if n != 1 and label is not None]


def _applied(builder: Builder, node: Node, rule: Rule, operands: Sequence[Value]) -> Value:
    """The op on operands that lack some of their axes. Its result has a size of 1 where they all do."""
    terms = [_long(x, labels) for x, labels in zip(operands, rule.operands)]
    sizes: dict[Label | None, Size] = {
        label: n for x, labels in zip(operands, rule.operands) for label, n in zip(labels, x.shape) if n != 1
    }
    shape = tuple(sizes.get(label, 1) for label in rule.results[0])
    if rule.kind is not Kind.CONTRACTION:
        gone = [
            axis for axis, label in enumerate(rule.operands[0]) if label in rule.reduced and label in sizes
        ]
        return builder.reshape(builder.reduce("Sum", operands[0], gone), shape)
    is_whole = all(term == _long(old, labels) for term, old, labels in zip(terms, node.inputs, rule.operands))
    if is_whole:
        dtype = operands[0].dtype
        attrs = {key: dtype if attr == node.output.dtype else attr for key, attr in node.attrs.items()}
        return builder.add(node.op, operands, [TensorType(dtype, shape)], **attrs).output
    operands = [builder.map("Conj", x) if flips else x for x, flips in zip(operands, rule.conjugated)]
    squeezed = [builder.reshape(x, [n for n in x.shape if n != 1]) for x in operands]
    kept = [label for label in rule.results[0] if label in sizes]
    if any(label in rule.reduced for term in terms for label in term):
        return builder.reshape(builder.einsum(squeezed, terms, kept), shape)
    return builder.fold(
        "Mul", (aligned(builder, x, k, rule.results[0]) for x, k in zip(operands, rule.operands))
    )


def _scaled_sum(builder: Builder, x: Value, axis: int, depth: int) -> Value:
    """Σⱼ(vⱼ/m) along one axis, which is kept. It is moved into the operands, up to `depth` ops back."""
    node, rule = x.node, rule_for(x.node)
    label = rule.results[0][axis] if rule and depth and node in builder.nodes else None
    having = [
        i for i, term in enumerate(rule.operands if rule else ()) if label in _long(node.inputs[i], term)
    ]
    if rule and label is not None and len(having) == 1:
        [i], inputs = having, list(node.inputs)
        own = rule.operands[i].index(label)
        is_cast = node.op == "Cast" and inputs[0].dtype.is_float
        is_linear = is_cast or node.op == "Mul" or (node.op == "RealDiv" and i == 0)
        is_view = rule.kind in (Kind.TRANSPOSE, Kind.RESHAPE) and inputs[0].shape[own] == x.shape[axis]
        if is_linear or is_view or rule.kind is Kind.CONTRACTION:
            inputs[i] = _scaled_sum(builder, inputs[i], own, depth - 1)
            shape = with_dim(x.shape, axis, 1)
            if rule.kind is Kind.CONTRACTION:
                return _applied(builder, node, rule, inputs)
            if rule.kind is Kind.RESHAPE:
                return builder.reshape(inputs[0], shape)
            return builder.add(node.op, inputs, [TensorType(x.dtype, shape)], **node.attrs).output
    terms = builder.map("RealDiv", builder.cast(x, x.dtype.accumulator), _power_above(x.shape[axis]))
    return builder.cast(builder.reduce("Sum", terms, [axis], keep_dims=True), x.dtype)
