"""Biases, convolution and pooling."""

from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.rules import traits
from tf_xopt.rules.combiners import SUM
from tf_xopt.rules.rule import Kind, Labels, Rule, axes, describes, with_shape_operand

_CONVOLUTIONS = {
    "Conv2D": ("Conv2DBackpropInput", "Conv2DBackpropFilter"),
    "Conv3D": ("Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"),
    "DepthwiseConv2dNative": ("DepthwiseConv2dNativeBackpropInput", "DepthwiseConv2dNativeBackpropFilter"),
}
IMAGE_GRADIENTS, KERNEL_GRADIENTS = map(frozenset, zip(*_CONVOLUTIONS.values()))
CONVOLUTIONS = frozenset([*_CONVOLUTIONS, *IMAGE_GRADIENTS, *KERNEL_GRADIENTS])

traits.MATRIX_KERNEL.declare(CONVOLUTIONS)
traits.needs_scratch("MaxPoolGrad", traits.largest_tensor, executor_cpu=1, xla_cpu=6)
traits.needs_scratch("MaxPool3DGrad", traits.largest_tensor, executor_cpu=1, xla_cpu=7)
traits.needs_scratch("AvgPoolGrad AvgPool3DGrad ExtractImagePatches", traits.largest_tensor, xla_cpu=1)
traits.needs_scratch("LRN", traits.largest_tensor, executor_cpu=1, xla_cpu=1)
traits.needs_scratch("ResizeBilinear", traits.largest_tensor, xla_cpu=10)
traits.needs_scratch("DepthwiseConv2dNative", traits.largest_tensor, 1, executor_cpu=0, xla_cpu=3)


def _batch(value: Value) -> Labels:
    return axes(value, range(1, value.rank))


def _whole(value: Value) -> Labels:
    return (None,) * value.rank


def channel_axis(node: Node, image: Value) -> int:
    return 1 if node.attrs["data_format"].startswith(b"NC") else image.rank - 1


@describes("BiasAdd", "any axis")
def _bias_add(node: Node) -> Rule:
    return Rule(
        Kind.OTHER,
        [axes(node.output), (channel_axis(node, node.inputs[0]),)],
        [axes(node.output)],
        node.output.size,
    )


@describes("BiasAddGrad", "any axis", traits.REDUCES)
def _bias_gradient(node: Node) -> Rule:
    return Rule(
        Kind.OTHER,
        [axes(node.inputs[0])],
        [(channel_axis(node, node.inputs[0]),)],
        node.inputs[0].size,
        combiner=SUM,
    )


def _convolution_flops(node: Node, image: Value, kernel: Value) -> int:
    """`image` is the forward op's result, or its gradient."""
    return planned(2 * image.size * kernel.size // image.shape[channel_axis(node, image)])


@describes(_CONVOLUTIONS, "the batch")
def _convolution(node: Node) -> Rule:
    flops = _convolution_flops(node, node.output, node.inputs[1])
    return Rule(Kind.OTHER, [_batch(node.inputs[0])], [_batch(node.output)], flops)


@describes(IMAGE_GRADIENTS, "the batch")
def _convolution_input_gradient(node: Node) -> Rule:
    _, kernel, gradient = node.inputs
    operands = [(None,), _whole(kernel), _batch(gradient)]
    flops = _convolution_flops(node, gradient, kernel)
    return Rule(Kind.OTHER, operands, [_batch(node.output)], flops, rebuild=with_shape_operand(0))


@describes(KERNEL_GRADIENTS, "the batch")
def _convolution_kernel_gradient(node: Node) -> Rule:
    image, _, gradient = node.inputs
    flops = _convolution_flops(node, gradient, node.output)
    return Rule(
        Kind.OTHER, [_batch(image), (None,), _batch(gradient)], [_whole(node.output)], flops, combiner=SUM
    )


@describes(
    "AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolGrad MaxPool3DGrad AvgPoolGrad AvgPool3DGrad LRN "
    "ExtractImagePatches DepthToSpace SpaceToDepth ResizeBilinear ResizeNearestNeighbor",
    "the batch",
)
def _by_image(node: Node) -> Rule | None:
    if any(node.attrs.get(name, (1,))[0] != 1 for name in ("ksize", "strides")):
        return None
    operands = [_batch(value) if value.rank > 1 else _whole(value) for value in node.inputs]
    rebuild = with_shape_operand(0) if node.op in ("AvgPoolGrad", "AvgPool3DGrad") else None
    flops = max(value.size for value in (*node.inputs, node.output))
    return Rule(Kind.OTHER, operands, [_batch(node.output)], flops, 8, rebuild=rebuild)
