"""Ops whose result reads other positions of the operand: slices, padding, joins and repeats."""

from collections.abc import Sequence
from itertools import accumulate

from tf_xopt.graph.extents import Extent, Size, has_extents, number, planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import Shape, TensorType
from tf_xopt.rules import traits
from tf_xopt.rules.regions import IndexMap, Mirror, Reach, Shift, Wrap
from tf_xopt.rules.rule import Kind, Label, Rule, Tile, axes, describes

traits.DATA_OPERANDS.update(Slice=1, StridedSlice=1, Tile=1, Pad=1)


def slice_ranges(node: Node) -> tuple[list[range], list[int | None]] | None:
    """For a constant slice: what it reads of each operand axis, and which of those each result axis is."""
    x, *bounds = node.inputs
    lists = [value.ints() for value in bounds]
    if None in lists:
        return None
    if node.op == "Slice":
        return [range(b, b + planned(n)) for b, n in zip(lists[0] or (), node.output.shape)], list(
            range(x.rank)
        )

    def marked(mask: str, i: int) -> bool:
        return bool(node.attrs[f"{mask}_mask"] >> i & 1)

    entries = list(zip(*lists))
    named = sum(not marked("ellipsis", i) and not marked("new_axis", i) for i in range(len(entries)))
    ranges: list[range] = []
    sources: list[int | None] = []

    def take(selection: slice) -> None:
        sources.append(len(ranges))
        ranges.append(whole(x.shape[len(ranges)])[selection])

    for i, (begin, end, step) in enumerate(entries):
        if marked("ellipsis", i):
            for _ in range(x.rank - named):
                take(slice(None))
        elif marked("new_axis", i):
            sources.append(None)
        elif marked("shrink_axis", i):
            if not isinstance(length := x.shape[len(ranges)], int):
                return None
            index = begin % length
            ranges.append(range(index, index + 1))
        else:
            take(slice(None if marked("begin", i) else begin, None if marked("end", i) else end, step))
    while len(ranges) < x.rank:
        take(slice(None))
    return ranges, sources


def gradient_ranges(gradient: Node) -> tuple[list[range], list[int | None]] | None:
    """The same for the slice that a StridedSliceGrad belongs to."""
    operands, types = [gradient.output, *gradient.inputs[1:4]], [gradient.inputs[4].type]
    return slice_ranges(Node("StridedSlice", operands, gradient.attrs, types, is_pure=True))


def whole(length: Size) -> range:
    """An axis of unknown length is only ever taken whole, and `lengths` gives that length back."""
    return range(planned(length))


def lengths(ranges: Sequence[range], shape: Shape) -> list[Size]:
    return [n if isinstance(n, Extent) else len(r) for r, n in zip(ranges, shape)]


def take_ranges(builder: Builder, x: Value, ranges: Sequence[range]) -> Value:
    if all(r.step == 1 or len(r) == 1 for r in ranges):
        return builder.slice(x, [r.start for r in ranges], lengths(ranges, x.shape))
    bounds = [[r.start for r in ranges], [max(int(r.stop), 0) for r in ranges], [r.step for r in ranges]]
    open_ends = sum(1 << a for a, r in enumerate(ranges) if r.stop < 0 or isinstance(x.shape[a], Extent))
    return builder.op("StridedSlice", x, *map(builder.ints, bounds), end_mask=open_ends)


@describes(
    "Slice StridedSlice",
    "any axis; with a computed start, the axes that it takes whole",
    traits.SLICES,
    traits.KEEPS_MAGNITUDES,
)
def _slice(node: Node) -> Rule | None:
    x, selection = node.inputs[0], slice_ranges(node)
    if selection is None:
        if node.op != "Slice":
            return None
        labels = axes(x, [axis for axis, n in enumerate(node.output.shape) if n != x.shape[axis]])

        def moving(tile: Tile) -> Sequence[Value]:
            part, begin, _ = tile.operands
            return tile.apply([part, begin, tile.builder.constant(tile.shape(), begin.dtype)])

        return Rule(Kind.MOVE, [labels], [labels], rebuild=moving)
    ranges, sources = selection

    def rebuild(tile: Tile) -> Value:
        part = tile.operands[0]
        left = [whole(part.shape[axis]) if axis in tile.cuts else r for axis, r in enumerate(ranges)]
        return tile.builder.reshape(take_ranges(tile.builder, part, left), tile.shape())

    maps = {(0, a): Shift(r.start, r.step) for a, r in enumerate(ranges) if r != whole(x.shape[a])}
    operand = tuple(axis if axis in sources else None for axis in range(x.rank))
    return Rule(Kind.MOVE, [operand], [tuple(sources)], rebuild=rebuild, index_maps=maps)


def is_whole_slice(gradient: Node) -> bool:
    """Whether a StridedSliceGrad only drops or adds axes of size 1."""
    steps = gradient.inputs[3].ints()
    return gradient.inputs[4].size == gradient.output.size and steps is not None and min(steps, default=1) > 0


@describes("StridedSliceGrad", "any axis that the slice keeps, unless it skips backwards", traits.PADS)
def _slice_gradient(node: Node) -> Rule | None:
    selection = gradient_ranges(node)
    if selection is None or not node.inputs[4].size:  # a tile would have nothing to read
        return None
    ranges, sources = selection
    if has_extents(node.output.shape) and not is_whole_slice(node):
        return None
    result = axes(node.output, [a for a, r in enumerate(ranges) if len(r) == 1 or r.step < -1])
    maps: dict[tuple[int, Label], IndexMap] = {
        (4, a): Reach.covering(r.step, 1, -r.start) if r.step > 1 else Shift(-r.start * r.step, r.step)
        for a, r in enumerate(ranges)
        if result[a] is not None and r != whole(node.output.shape[a])
    }

    def rebuild(tile: Tile) -> Value:
        builder, part, shape = tile.builder, tile.masked(4, 0), list(tile.shape())
        if is_whole_slice(node):
            return builder.reshape(part, shape)
        left, starts = list(ranges), [0] * len(shape)
        for axis in tile.cuts:
            step, place = max(ranges[axis].step, 1), sources.index(axis)
            shape[axis] = part.shape[place] * step
            left[axis] = whole(shape[axis])[::step]
            if step > 1:
                starts[axis] = tile.offset(axis) - ranges[axis].start - step * tile.offset(place, 4)
        part = builder.reshape(part, map(len, left))
        if left != list(map(whole, shape)):
            bounds = [[r.start for r in left], [max(r.stop, 0) for r in left], [r.step for r in left]]
            masks = dict.fromkeys(["begin_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"], 0)
            masks["end_mask"] = sum(1 << axis for axis, r in enumerate(left) if r.stop < 0)
            types = [TensorType(part.dtype, tuple(shape))]
            operands = [builder.ints(shape), *map(builder.ints, bounds), part]
            part = builder.add(node.op, operands, types, **masks).output
        return builder.slice(part, starts, tile.shape())

    operand = tuple(None if axis is None else result[axis] for axis in sources)
    return Rule(Kind.MOVE, [(None,)] * 4 + [operand], [result], rebuild=rebuild, index_maps=maps)


@describes("ReverseV2", "any axis")
def _reverse(node: Node) -> Rule | None:
    x, listed = node.inputs[0], node.inputs[1].ints()
    if listed is None or not x.rank:
        return None
    flipped = [axis % x.rank for axis in listed]

    def rebuild(tile: Tile) -> Sequence[Value]:
        left = [axis for axis in flipped if axis not in tile.cuts]
        return tile.apply([tile.operands[0], tile.builder.ints(left)]) if left else tile.operands[:1]

    maps = {(0, axis): Shift(number(x.shape[axis]) - 1, -1) for axis in flipped}
    return Rule(Kind.MOVE, [axes(x)], [axes(x)], rebuild=rebuild, index_maps=maps)


@describes("Pad PadV2", "any axis", traits.PADS)
def _pad(node: Node) -> Rule | None:
    x, margins = node.inputs[0], node.inputs[1].contents
    if margins is None:
        return None
    maps = {(0, a): Shift(-int(margins[a, 0])) for a in range(x.rank) if margins[a].any()}

    def rebuild(tile: Tile) -> Value:
        builder, (part, _, *filler) = tile.builder, tile.operands
        left = margins.copy()
        left[list(tile.cuts)] = 0
        if left.any():
            [part] = tile.apply([part, builder.constant(left, node.inputs[1].dtype), *filler])
        for axis in (axis for axis in tile.cuts if margins[axis].any()):
            at = builder.plus(tile.positions(axis), -int(margins[axis, 0]))
            inside = builder.map("Equal", at, builder.clip(at, 0, number(x.shape[axis]) - 1))
            part = builder.select(inside, part, filler[0] if filler else 0)
        return part

    return Rule(Kind.MOVE, [axes(x)], [axes(x)], rebuild=rebuild, index_maps=maps)


@describes("MirrorPad", "any axis")
def _mirror_pad(node: Node) -> Rule:
    x, margins = node.inputs[0], node.inputs[1].contents
    if margins is None:
        return _by_unpadded_axes(node)
    edge = int(node.attrs["mode"] == b"SYMMETRIC")  # whether the mirror image repeats the last element
    maps = {
        (0, a): Mirror(number(x.shape[a]), *map(int, margins[a])) for a in range(x.rank) if margins[a].any()
    }

    def rebuild(tile: Tile) -> Value | Sequence[Value]:
        builder, part, left = tile.builder, tile.operands[0], margins.copy()
        left[list(tile.cuts)] = 0
        for axis in (axis for axis in tile.cuts if margins[axis].any()):
            cut, read = tile.cut(axis), tile.read(0, axis)
            assert cut and read and read.start
            at = builder.plus(cut.all(builder), -int(margins[axis, 0]))
            at = builder.map("Maximum", at, builder.map("Sub", -edge, at))
            at = builder.map("Minimum", at, builder.map("Sub", 2 * number(x.shape[axis]) - 2 + edge, at))
            at = builder.clip(builder.map("Sub", at, read.start), 0, number(read.size) - 1)
            part = builder.gather(part, at, axis)
        return tile.apply([part, builder.constant(left, node.inputs[1].dtype)]) if left.any() else part

    return Rule(Kind.MOVE, [axes(x)], [axes(x)], rebuild=rebuild, index_maps=maps)


@describes("MirrorPadGrad", "any axis")
def _mirror_pad_gradient(node: Node) -> Rule:
    result, margins = node.output, node.inputs[1].contents
    if margins is None:
        return _by_unpadded_axes(node)
    edge = int(node.attrs["mode"] == b"SYMMETRIC")
    padded = {
        axis: (int(before), int(after)) for axis, (before, after) in enumerate(margins) if before or after
    }

    def rebuild(tile: Tile) -> Value | Sequence[Value]:
        builder, part, left = tile.builder, tile.operands[0], margins.copy()
        left[list(tile.cuts)] = 0
        for axis in (axis for axis in tile.cuts if axis in padded):
            cut, read, (before, after) = tile.cut(axis), tile.read(0, axis), padded[axis]
            assert cut and read and read.start
            at, end = cut.all(builder), before + number(result.shape[axis])
            total = builder.slice_axis(part, axis, 2 * before, cut.size)
            # For each margin: the sum of a position and of its mirror image there, and the margin's range.
            for both, first, count in ((before - edge, 0, before), (2 * end - before - 2 + edge, end, after)):
                image = builder.map("Sub", both, at)
                is_in_margin = builder.map("Equal", image, builder.clip(image, first, first + count - 1))
                image = builder.clip(builder.map("Sub", image, read.start), 0, number(read.size) - 1)
                term = builder.gather(part, image, axis)
                term = builder.select(builder.along(is_in_margin, axis, part.rank), term, 0)
                total = builder.map("AddV2", total, term) if count else total
            part = total
        return tile.apply([part, builder.constant(left, node.inputs[1].dtype)]) if left.any() else part

    maps = {(0, axis): Reach(1, 1, -before, before + 2 * after) for axis, (before, after) in padded.items()}
    labels = [axes(result)]
    return Rule(Kind.OTHER, labels, labels, result.size, rebuild=rebuild, index_maps=maps, may_overreach=True)


def _by_unpadded_axes(node: Node) -> Rule:
    x = node.inputs[0]
    labels = axes(x, [axis for axis, n in enumerate(node.output.shape) if n != x.shape[axis]])
    return Rule(Kind.MOVE if node.op == "MirrorPad" else Kind.OTHER, [labels], [labels])


@describes("ConcatV2", "any axis", traits.JOINS)
def _concat(node: Node) -> Rule | None:
    *pieces, where = node.inputs
    if where.contents is None or not all(piece.size for piece in pieces):
        return None
    axis = int(where.contents) % node.output.rank
    offsets = list(accumulate((number(piece.shape[axis]) for piece in pieces), initial=0))

    def rebuild(tile: Tile) -> Value | Sequence[Value]:
        if axis not in tile.cuts:
            return tile.apply()
        builder, result = tile.builder, tile.operands[0]
        for offset, piece in zip(offsets[1:-1], tile.operands[1:]):
            result = builder.select(builder.map("GreaterEqual", tile.positions(axis), offset), piece, result)
        return result

    maps = {(i, axis): Shift(-offset) for i, offset in enumerate(offsets[:-1])}
    labels = axes(node.output)
    return Rule(Kind.MOVE, [labels] * len(pieces), [labels], rebuild=rebuild, index_maps=maps)


def split_operands(node: Node) -> tuple[Value, int] | None:
    """The tensor that a Split or SplitV divides, and the axis."""
    x, where = (node.inputs[1], node.inputs[0]) if node.op == "Split" else (node.inputs[0], node.inputs[2])
    return None if where.contents is None else (x, int(where.contents.item()) % x.rank)


@describes("Split SplitV", "any axis", traits.COMPOSITE)
def _split(node: Node) -> Rule | None:
    """To cut the divided axis, the splitter turns the op into slices."""
    operands = split_operands(node)
    if operands is None:
        return None
    labels = axes(operands[0], [operands[1]])
    return Rule(Kind.MOVE, [(), labels] if node.op == "Split" else [labels], [labels] * len(node.outputs))


@describes("Tile", "any axis")
def _tile(node: Node) -> Rule:
    x = node.inputs[0]
    copies = [n // m for m, n in zip(x.shape, node.output.shape)]

    def rebuild(tile: Tile) -> Sequence[Value]:
        part = tile.operands[0]
        return tile.apply([part, tile.builder.ints(n // m for m, n in zip(part.shape, tile.shape()))])

    operand: tuple[Label | None, ...] = axes(x, [axis for axis, n in enumerate(x.shape) if n == 1])
    maps = {(0, axis): Wrap(number(n)) for axis, n in enumerate(x.shape) if copies[axis] > 1 and n > 1}
    return Rule(Kind.MOVE, [operand], [axes(node.output)], rebuild=rebuild, index_maps=maps)
