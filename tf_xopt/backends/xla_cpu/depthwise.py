"""A depthwise convolution, a tap at a time: each tap weights a shifted copy of the image.

XLA's CPU kernel runs one narrow matrix product for each channel, and is many times slower than that.
Channels are last, and a kernel's last two axes are the channel and its multiplier.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.ir import Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import TensorType
from tf_xopt.rules.slicing import take_ranges, whole
from tf_xopt.rules.sliding import Slide, with_margins

FUSED = "_xopt_fused_slice"  # marks a slice that XLA reads in place, within the one op that uses it


def convolution(builder: Builder, image: Value, kernel: Value, slides: Sequence[Slide]) -> Value:
    """XLA fuses the whole sum into one pass over the result."""
    padded, terms = _padded(builder, image, slides), []
    weights = builder.reshape(kernel, (math.prod(slide.taps for slide in slides), *kernel.shape[-2:]))
    for place, taps in enumerate(itertools.product(*(range(slide.taps) for slide in slides))):
        seen = _seen(builder, padded, slides, [tap * slide.dilation for tap, slide in zip(taps, slides)])
        if seen is not padded:
            seen = builder.add(
                seen.op, seen.node.inputs, [seen.type], **{**seen.node.attrs, FUSED: True}
            ).output
        terms.append(
            builder.map("Mul", _by_channel(builder, seen, image), builder.slice_axis(weights, 0, place, 1))
        )
    total = builder.fold("AddV2", terms)
    return builder.reshape(total, (*total.shape[:-2], total.shape[-2] * total.shape[-1]))


def kernel_gradient(builder: Builder, image: Value, gradient: Value, slides: Sequence[Slide]) -> Value:
    """By tap, channel and multiplier. A sum stores its operand, so a loop keeps those from piling up."""
    count, gradient = math.prod(slide.taps for slide in slides), _by_channel(builder, gradient, image)
    blank = builder.zeros(TensorType(image.dtype, (count, *gradient.shape[-2:])))
    state = [builder.ints(0), blank, _padded(builder, image, slides), gradient]
    condition, body = builder.nested(), builder.nested()
    for inner in (condition, body):
        for value in state:
            inner.parameter(value.type)
    place, sums, padded, upstream = body.parameters
    sums = _with_tap(body, sums, place, padded, upstream, slides)
    loop = builder.add(
        "StatelessWhile",
        state,
        [value.type for value in state],
        cond=condition.finish("more_taps", [condition.map("Less", condition.parameters[0], count)]),
        body=body.finish("tap", [body.plus(place, 1), sums, padded, upstream]),
        output_shapes=tuple(ShapeAttr.of(value.shape) for value in state),
        parallel_iterations=1,
    )
    loop.trips = count
    return loop.outputs[1]


def _with_tap(
    builder: Builder, sums: Value, place: Value, padded: Value, gradient: Value, slides: Sequence[Slide]
) -> Value:
    starts: list[Value] = []
    rest = place
    for slide in reversed(slides):
        starts.insert(0, builder.times(builder.map("FloorMod", rest, slide.taps), slide.dilation))
        rest = builder.map("FloorDiv", rest, slide.taps)
    shape = (padded.shape[0], *((slide.places - 1) * slide.stride + 1 for slide in slides), padded.shape[-1])
    operands = [padded, builder.vector([0, *starts, 0]), builder.ints(shape)]
    shifted = builder.add("XlaDynamicSlice", operands, [TensorType(padded.dtype, shape)]).output
    seen = _by_channel(builder, _seen(builder, shifted, slides, [0] * len(slides)), padded)
    total = builder.reduce("Sum", builder.fenced(builder.map("Mul", seen, gradient)), range(len(slides) + 1))
    operands = [sums, builder.reshape(total, (1, *total.shape)), builder.vector([place, 0, 0])]
    return builder.add("XlaDynamicUpdateSlice", operands, [sums.type]).output


def _padded(builder: Builder, image: Value, slides: Sequence[Slide]) -> Value:
    return builder.fenced(with_margins(builder, image, {slide.axis: slide.exact_margins for slide in slides}))


def _seen(builder: Builder, padded: Value, slides: Sequence[Slide], starts: Sequence[int]) -> Value:
    """What one tap sees in each of the window's places."""
    ranges = [range(a, a + (s.places - 1) * s.stride + 1, s.stride) for a, s in zip(starts, slides)]
    return take_ranges(builder, padded, [whole(padded.shape[0]), *ranges, whole(padded.shape[-1])])


def _by_channel(builder: Builder, x: Value, image: Value) -> Value:
    """With an axis for the image's channels, and a last one for the multiplier."""
    channels = image.shape[-1]
    return builder.reshape(x, (*x.shape[:-1], channels, x.shape[-1] // channels))
