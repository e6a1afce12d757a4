"""Writes the convolutions of a tile in the forms that are fast inside a loop.

XLA's CPU compiler has a fast kernel for the forward op with channels last, and converts other forms to it
only outside loops.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tf_xopt.backends.backend import Site
from tf_xopt.backends.xla_cpu import depthwise
from tf_xopt.graph.extents import has_extents, number, numbers, planned
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import TensorType
from tf_xopt.rules import rule_for
from tf_xopt.rules.neural import CONVOLUTIONS, IMAGE_GRADIENTS, KERNEL_GRADIENTS, Convolution
from tf_xopt.rules.slicing import take_ranges, whole
from tf_xopt.rules.sliding import Slide, with_margins

_MOST_COPIES = 64  # of the ops for one tap of a depthwise kernel, one group of channels or one phase


def with_fast_convolutions(tile: Graph, site: Site) -> Graph:
    slow = {node for node in tile.nodes if 0 < fast_form_bytes(node) <= site.largest_tensor}
    if not slow:
        return tile
    rewriter = Rewriter(tile)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        return _FastForm(rewriter, Convolution.of(node)).of(inputs) if node in slow else None

    return rewriter.run(visit)


def is_slow_as_written(node: Node) -> bool:
    """Whether XLA would run a convolution in a loop one multiplication at a time."""
    is_gradient = node.op in IMAGE_GRADIENTS or node.op in KERNEL_GRADIENTS
    return is_gradient or node.attrs["data_format"].startswith(b"NC")


def patch_bytes(node: Node) -> int:
    """To undo a stride in one or two dimensions, XLA stores every window of the image and adds them up."""
    convolution = Convolution.of(node)
    _, image, kernel, _ = convolution
    if node.op != "Conv2DBackpropInput" or convolution.is_grouped or image.dtype.accumulator.size != 4:
        return 0
    if max(node.attrs["strides"]) == 1 or max(node.attrs.get("dilations", [1])) > 1 or not kernel.size:
        return 0
    return 4 * convolution.patch_elements


def fast_form_bytes(node: Node) -> int:
    """A bound on the largest tensor that the fast form adds. Zero if the op has none, or needs none."""
    if node.op not in CONVOLUTIONS or not rule_for(node):
        return 0
    convolution = Convolution.of(node)
    _, image, kernel, result = convolution
    slides, channels = convolution.slides, image.shape[convolution.channel_axis]
    if not slides or not image.dtype.is_float or has_extents((channels, *kernel.shape)):
        return 0
    if node.op in KERNEL_GRADIENTS and len(slides) == 3 and slides[1].stride != slides[2].stride:
        return 0  # strides become dilations, and Conv3D's shape function mixes up the last two of those
    if _is_depthwise(convolution):
        copies = 1 if node.op in KERNEL_GRADIENTS else math.prod(slide.taps for slide in slides)
    elif node.op in IMAGE_GRADIENTS and not _has_one_tap_in_each_phase(convolution):
        copies = math.prod(slide.stride for slide in slides)
    else:
        copies = number(channels // kernel.shape[-2]) if node.op in KERNEL_GRADIENTS else 1
    if copies > _MOST_COPIES or not (_is_depthwise(convolution) or is_slow_as_written(node)):
        return 0
    positions = planned(image.shape[0]) * math.prod(slide.length + sum(slide.margins) for slide in slides)
    elements = positions * number(channels)
    if node.op in IMAGE_GRADIENTS:
        places = planned(image.shape[0]) * math.prod(slide.places + slide.span for slide in slides)
        elements = max(elements, places * number(result.shape[convolution.channel_axis]))
    return elements * image.dtype.accumulator.size


class _FastForm:
    """Works with channels last, and with half precision as float32."""

    def __init__(self, builder: Builder, convolution: Convolution) -> None:
        self._builder, self._convolution = builder, convolution
        self._slides = [slide._replace(axis=axis) for axis, slide in enumerate(convolution.slides, 1)]
        self._spatial = [slide.axis for slide in self._slides]
        self._last, self._is_depthwise = convolution.image.rank - 1, _is_depthwise(convolution)
        channels = convolution.image.shape[convolution.channel_axis]
        *taps, read, written = convolution.kernel.shape
        last_two = (channels, read * written // channels) if self._is_depthwise else (read, written)
        self._kernel_shape = (*taps, *last_two)
        self._groups = number(channels // read)

    def of(self, inputs: Sequence[Value]) -> Value:
        builder, node, channel = self._builder, self._convolution.node, self._convolution.channel_axis

        def widened(x: Value) -> Value:
            return builder.cast(x, x.dtype.accumulator)

        def turned(x: Value) -> Value:
            return builder.move_axis(widened(x), channel, self._last)

        if node.op in KERNEL_GRADIENTS:
            return builder.cast(
                self._kernel_gradient(turned(inputs[0]), turned(inputs[2])), node.output.dtype
            )
        kernel = builder.reshape(widened(inputs[1]), self._kernel_shape)
        if node.op in IMAGE_GRADIENTS:
            result = self._image_gradient(kernel, turned(inputs[2]))
        else:
            result = self._forward(turned(inputs[0]), kernel, self._slides)
        if channel != self._last:
            result = builder.move_axis(builder.fenced(result), self._last, channel)
        return builder.cast(result, node.output.dtype)

    def _forward(self, image: Value, kernel: Value, slides: Sequence[Slide]) -> Value:
        if self._is_depthwise:
            return depthwise.convolution(self._builder, image, kernel, slides)
        return self._dense(image, kernel, slides)

    def _dense(self, image: Value, kernel: Value, slides: Sequence[Slide]) -> Value:
        """The barriers keep XLA from folding transposes back in."""
        builder, margins = self._builder, [slide.exact_margins for slide in slides]
        attrs: dict[str, object] = {"padding": b"VALID"}
        listed = tuple(n for pair in ((0, 0), *margins, (0, 0)) for n in pair)
        if len(slides) == 2 and any(listed) and min(listed) >= 0:
            attrs, margins = {"padding": b"EXPLICIT", "explicit_paddings": listed}, []
        operands = [with_margins(builder, image, dict(enumerate(margins, 1))), kernel]
        shape = (image.shape[0], *(slide.places for slide in slides), kernel.shape[-1])
        return builder.add(
            f"Conv{len(slides)}D",
            [builder.fenced(x) for x in operands],
            [TensorType(image.dtype, shape)],
            strides=(1, *(slide.stride for slide in slides), 1),
            dilations=(1, *(slide.dilation for slide in slides), 1),
            **attrs,
        ).output

    def _kernel_gradient(self, image: Value, gradient: Value) -> Value:
        builder, last = self._builder, self._last
        if self._is_depthwise:
            by_tap = depthwise.kernel_gradient(builder, image, gradient, self._slides)
            return builder.reshape(by_tap, self._convolution.kernel.shape)
        # The gradient slides over the image, with the batch as their channels.
        slides = [
            s._replace(taps=s.places, stride=s.dilation, dilation=s.stride, places=s.taps)
            for s in self._slides
        ]
        parts = [
            self._dense(
                builder.transpose(x, [last, *self._spatial, 0]), builder.move_axis(y, 0, last - 1), slides
            )
            for x, y in zip(self._by_group(image), self._by_group(gradient))
        ]
        return builder.move_axis(builder.concat([builder.fenced(part) for part in parts], last), 0, last - 1)

    def _by_group(self, x: Value) -> list[Value]:
        width = number(x.shape[-1]) // self._groups
        return [
            self._builder.slice_axis(x, self._last, group * width, width) for group in range(self._groups)
        ]

    def _image_gradient(self, kernel: Value, gradient: Value) -> Value:
        """Positions a stride apart form a phase, which is a forward convolution with some of the taps."""
        builder, slides, rank = self._builder, self._slides, len(self._slides)
        kernel, strides = self._with_channels_swapped(kernel), [slide.stride for slide in slides]
        if _has_one_tap_in_each_phase(self._convolution):
            weights = builder.move_axis(kernel, rank, 0)
            weights = builder.reshape(
                weights, (*[1] * rank, weights.shape[0], weights.size // weights.shape[0])
            )
            phases = self._dense(
                gradient, weights, [Slide(s.axis, 1, 1, 1, 0, s.places, s.places) for s in slides]
            )
            starts = [slide.before for slide in slides]
        else:
            parts = [
                self._phase(kernel, gradient, phase) for phase in itertools.product(*map(range, strides))
            ]
            phases, starts = builder.concat(parts, self._last), [0] * rank
        batch, *places, width = phases.shape
        channels = width // math.prod(strides)
        order = [0, *(axis + side for axis in self._spatial for side in (0, rank)), 2 * rank + 1]
        image = builder.transpose(builder.reshape(phases, (batch, *places, *strides, channels)), order)
        lengths = [n * stride for n, stride in zip(numbers(places), strides)]
        margins = {s.axis: (-start, start + s.length - n) for s, start, n in zip(slides, starts, lengths)}
        image = with_margins(builder, builder.reshape(image, (batch, *lengths, channels)), margins)
        if not self._is_depthwise:
            return image
        by_channel = builder.reshape(image, (*image.shape[:-1], *self._kernel_shape[-2:]))
        return builder.reduce("Sum", by_channel, [rank + 2])

    def _with_channels_swapped(self, kernel: Value) -> Value:
        builder, (*taps, read, written) = self._builder, kernel.shape
        if self._is_depthwise:
            return builder.reshape(kernel, (*taps, read * written, 1))
        rank, groups = len(taps), self._groups
        by_group = builder.reshape(kernel, (*taps, read, groups, written // groups))
        swapped = builder.transpose(by_group, [*range(rank), rank + 2, rank + 1, rank])
        return builder.reshape(swapped, (*taps, written // groups, groups * read))

    def _phase(self, kernel: Value, gradient: Value, phase: Sequence[int]) -> Value:
        builder, slides, ranges = self._builder, [], []
        places = [-(-slide.length // slide.stride) for slide in self._slides]
        for slide, first, count in zip(self._slides, phase, places):
            shared, at = math.gcd(slide.stride, slide.dilation), first + slide.before
            taps = [tap for tap in range(slide.taps) if (at - slide.dilation * tap) % slide.stride == 0]
            if not taps:
                channels = kernel.shape[-2 if self._is_depthwise else -1]
                return builder.zeros(TensorType(gradient.dtype, (gradient.shape[0], *places, channels)))
            before = (slide.dilation * taps[-1] - at) // slide.stride
            slides.append(
                Slide(slide.axis, len(taps), 1, slide.dilation // shared, before, slide.places, count)
            )
            ranges.append(range(taps[-1], -1, -(slide.stride // shared)))
        mirrored = take_ranges(builder, kernel, [*ranges, *map(whole, kernel.shape[-2:])])
        return self._forward(gradient, mirrored, slides)


def _is_depthwise(convolution: Convolution) -> bool:
    """A convolution with a group for each channel is one too."""
    return convolution.is_depthwise or (convolution.is_grouped and convolution.kernel.shape[-2] == 1)


def _has_one_tap_in_each_phase(convolution: Convolution) -> bool:
    """If so, one product gives all the phases of the image's gradient."""
    is_dense = not convolution.is_depthwise and not convolution.is_grouped
    return is_dense and all(slide.taps == slide.span == slide.stride for slide in convolution.slides)
