"""Writes a convolution's gradients in a tile as forward convolutions.

XLA's CPU compiler has a fast kernel for one layout, and converts others to it only outside loops.
"""

from __future__ import annotations

from collections.abc import Sequence

from tf_xopt.backends.backend import Site
from tf_xopt.graph.extents import has_extents, number
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder, with_dim
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import BOOL, INT32, Shape, TensorType
from tf_xopt.rules import rule_for


def with_forward_convolutions(tile: Graph, site: Site) -> Graph:
    gradients = {node for node in tile.nodes if 0 < forward_form_bytes(node) <= site.largest_tensor}
    if not gradients:
        return tile
    rewriter = Rewriter(tile)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in gradients:
            return None
        if node.op == "Conv2DBackpropFilter":
            return _kernel_gradient(rewriter, node, inputs[0], inputs[2])
        return _image_gradient(rewriter, node, inputs[1], inputs[2])

    return rewriter.run(visit)


def forward_form_bytes(node: Node) -> int:
    """A bound on the padded operand of a convolution's gradient, written as a forward convolution.

    It is zero for an op that has no such form.
    """
    if node.op not in ("Conv2DBackpropInput", "Conv2DBackpropFilter") or not rule_for(node):
        return 0
    is_for_kernel, attrs = "Filter" in node.op, node.attrs
    image, kernel = (node.inputs[0], node.output) if is_for_kernel else (node.output, node.inputs[1])
    if attrs["data_format"] != b"NHWC" or image.shape[3] != kernel.shape[2] or image.dtype.is_half:
        return 0
    if has_extents((*image.shape[1:], *kernel.shape)):
        return 0
    sides = [
        number(max(image.shape[axis], node.inputs[2].shape[axis] * attrs["strides"][axis]))
        + _span(node, kernel, axis)
        for axis in (1, 2)
    ]
    channels = kernel.shape[2 if is_for_kernel else 3]
    return TensorType(image.dtype, (image.shape[0], *sides, channels)).nbytes


def _span(node: Node, kernel: Value, axis: int) -> int:
    """How far the kernel reaches beyond its first position."""
    return (number(kernel.shape[axis - 1]) - 1) * node.attrs["dilations"][axis]


def _kernel_gradient(builder: Builder, node: Node, image: Value, gradient: Value) -> Value:
    """The gradient slides over the image, with the batch as their channels."""
    kernel, attrs = node.output, node.attrs
    for axis in (1, 2):
        padding, length = _reach(node, axis, image, kernel, gradient)
        image = _window(builder, image, axis, -padding, length)
    operands = builder.transpose(image, [3, 1, 2, 0]), builder.transpose(gradient, [1, 2, 0, 3])
    shape = (kernel.shape[2], *kernel.shape[:2], kernel.shape[3])
    result = _convolution(builder, operands, shape, attrs["dilations"], attrs["strides"])
    return builder.transpose(builder.fenced(result), [1, 2, 0, 3])


def _image_gradient(builder: Builder, node: Node, kernel: Value, gradient: Value) -> Value:
    """An infinite or NaN weight would also meet the inserted zeros, so it marks what it reaches instead."""
    is_finite = builder.map("IsFinite", kernel, dtype=BOOL)
    result = _transposed(builder, node, builder.select(is_finite, kernel, 0), gradient)
    marks = builder.map("LogicalNot", builder.reduce("All", is_finite, [3], keep_dims=True))
    ones = builder.broadcast(builder.constant(1, kernel.dtype), (1, *gradient.shape[1:3], 1))
    reached = _transposed(builder, node, builder.cast(marks, kernel.dtype), ones)
    return builder.select(builder.map("Less", reached, 0.5), result, float("nan"))


def _transposed(builder: Builder, node: Node, kernel: Value, gradient: Value) -> Value:
    """The mirrored kernel slides over the gradient, which has zeros where a stride skipped."""
    image, spread = node.output, gradient
    for axis in (1, 2):
        shape, stride = spread.shape, node.attrs["strides"][axis]
        spread = builder.reshape(spread, (*shape[: axis + 1], 1, *shape[axis + 1 :]))
        spread = _window(builder, spread, axis + 1, 0, stride)
        spread = builder.reshape(spread, with_dim(shape, axis, shape[axis] * stride))
        span = _span(node, kernel, axis)
        padding, _ = _reach(node, axis, image, kernel, gradient)
        spread = _window(builder, spread, axis, padding - span, number(image.shape[axis]) + span)
    mirrored = builder.add("ReverseV2", [kernel, builder.ints([0, 1])], [kernel.type]).output
    operands = spread, builder.transpose(mirrored, [0, 1, 3, 2])
    shape = (gradient.shape[0], *image.shape[1:])
    return _convolution(builder, operands, shape, (1, 1, 1, 1), node.attrs["dilations"])


def _reach(node: Node, axis: int, image: Value, kernel: Value, gradient: Value) -> tuple[int, int]:
    """The forward op's padding before the image, and the length that it reads."""
    length = (number(gradient.shape[axis]) - 1) * node.attrs["strides"][axis] + _span(node, kernel, axis) + 1
    if node.attrs["padding"] == b"EXPLICIT":
        return node.attrs["explicit_paddings"][2 * axis], length
    return max(length - number(image.shape[axis]), 0) // 2 * (node.attrs["padding"] == b"SAME"), length


def _window(builder: Builder, x: Value, axis: int, start: int, length: int) -> Value:
    """A run along one axis, with zeros beyond the ends."""
    size = number(x.shape[axis])
    before, after = max(-start, 0), max(start + length - size, 0)
    if before or after:
        paddings = builder.constant([[before, after] if a == axis else [0, 0] for a in range(x.rank)], INT32)
        padded = TensorType(x.dtype, with_dim(x.shape, axis, before + size + after))
        x = builder.add("Pad", [x, paddings], [padded]).output
    return builder.slice_axis(x, axis, start + before, length)


def _convolution(
    builder: Builder,
    operands: Sequence[Value],
    shape: Shape,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
) -> Value:
    """The barriers keep XLA from folding the transposes back in."""
    fenced, types = [builder.fenced(x) for x in operands], [TensorType(operands[0].dtype, shape)]
    return builder.add("Conv2D", fenced, types, strides=strides, dilations=dilations, padding=b"VALID").output
