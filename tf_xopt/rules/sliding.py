"""The geometry that convolutions and pooling share: a window that slides over an image's spatial axes.

A tile has no padding on an axis that is cut. Its operand reaches past the image's edge, and is masked.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tf_xopt.graph.extents import has_extents, number, numbers
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import INT32, Shape, TensorType
from tf_xopt.rules.regions import Reach
from tf_xopt.rules.rule import Tile

Margins = Mapping[int, tuple[int, int]]  # by axis, the padding before and after. A negative one crops


class Slide(NamedTuple):
    """Along one axis of the image."""

    axis: int
    taps: int
    stride: int
    dilation: int
    before: int  # the padding
    length: int  # the image's
    places: int  # the length of the forward op's result

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def covered(self, places: int) -> int:
        """The length that the window covers in this many places."""
        return (places - 1) * self.stride + self.span

    @property
    def exact_margins(self) -> tuple[int, int]:
        """Those that leave just what the window covers."""
        return self.before, self.covered(self.places) - self.before - self.length

    @property
    def margins(self) -> tuple[int, int]:
        return self.before, max(self.exact_margins[1], 0)

    @property
    def forward(self) -> Reach:
        return Reach.sliding(self.stride, self.span, self.before)

    @property
    def backward(self) -> Reach:
        return Reach.covering(self.stride, self.span, self.before)

    def lead(self, tile: Tile) -> int:
        """For a tile of the image's shape: how far before it the first place that it depends on starts."""
        offset = tile.offset(self.axis)
        is_cut = tile.cut(self.axis) is not None
        return offset + self.before - self.stride * self.backward.first(offset) if is_cut else self.before


def channel_axis(node: Node, image: Value) -> int:
    return 1 if node.attrs.get("data_format", b"").startswith(b"NC") else image.rank - 1


def spatial_axes(node: Node, image: Value) -> list[int]:
    return [axis for axis in range(1, image.rank) if axis != channel_axis(node, image)]


def slides_of(
    node: Node, image: Value, result: Value, taps: Shape, dilations: str = "dilations"
) -> list[Slide]:
    """For a forward op's image and result, or their gradients. Empty if a size is unknown."""
    axes, attrs, slides = spatial_axes(node, image), node.attrs, []
    if has_extents((*taps, *(x.shape[axis] for x in (image, result) for axis in axes))):
        return []
    for axis, count in zip(axes, numbers(taps)):
        dilation = attrs[dilations][axis] if dilations in attrs else 1
        lengths = numbers((image.shape[axis], result.shape[axis]))
        slide = Slide(axis, count, attrs["strides"][axis], dilation, 0, *lengths)
        if attrs["padding"] == b"EXPLICIT":
            slide = slide._replace(before=attrs["explicit_paddings"][2 * axis])
        elif attrs["padding"] == b"SAME":
            slide = slide._replace(before=slide.margins[1] // 2)
        slides.append(slide)
    return slides


def is_cut_in_space(tile: Tile, slides: Sequence[Slide]) -> bool:
    return any(slide.axis in tile.cuts for slide in slides)


def uncut_margins(tile: Tile, slides: Sequence[Slide]) -> Margins:
    return {slide.axis: slide.margins for slide in slides if slide.axis not in tile.cuts}


def no_padding(node: Node) -> dict[str, object]:
    """The attributes that say so."""
    return {"padding": b"VALID", **({"explicit_paddings": ()} if "explicit_paddings" in node.attrs else {})}


def with_margins(builder: Builder, x: Value, margins: Margins, filler: float = 0) -> Value:
    pairs = [margins.get(axis, (0, 0)) for axis in range(x.rank)]

    def shape_with(pairs: Sequence[tuple[int, int]]) -> Shape:
        return tuple(number(n) + sum(pair) if any(pair) else n for n, pair in zip(x.shape, pairs))

    added, shape = [(max(before, 0), max(after, 0)) for before, after in pairs], shape_with(pairs)
    if any(map(any, added)):
        operands = [
            x,
            builder.constant(added, INT32),
            *([builder.constant(filler, x.dtype)] if filler else []),
        ]
        x = builder.add(
            "PadV2" if filler else "Pad", operands, [TensorType(x.dtype, shape_with(added))]
        ).output
    return builder.slice(x, [max(-before, 0) for before, _ in pairs], shape)


def covered_shape(tile: Tile, slides: Sequence[Slide], gradient: Value) -> Shape:
    """For a tile of the image's shape: that of what the places in this tile of the gradient cover."""
    lengths = {slide.axis: slide.covered(number(gradient.shape[slide.axis])) for slide in slides}
    return tuple(lengths.get(axis, n) for axis, n in enumerate(tile.shape()))


def out_of_covered(tile: Tile, slides: Sequence[Slide], covered: Value) -> Value:
    """The tile, out of a tensor of its `covered_shape`. No place covers the rest, so that is zero."""
    margins, shape = {}, tile.shape()
    for slide in slides:
        lead = slide.lead(tile)
        margins[slide.axis] = -lead, lead + number(shape[slide.axis]) - number(covered.shape[slide.axis])
    return with_margins(tile.builder, covered, margins)
