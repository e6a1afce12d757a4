"""Fixed parts of tensors, and which parts of its operands an op needs for one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tf_xopt.graph.extents import Size, has_extents, number, planned, size_of
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import Shape
from tf_xopt.passes.algebra.regrouping import regrouped
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.layout import reshape_groups
from tf_xopt.rules.regions import Shift
from tf_xopt.rules.rule import Label
from tf_xopt.rules.slicing import gradient_ranges, slice_ranges, take_ranges, whole
from tf_xopt.rules.softmax import SPARSE_ENTROPY

_MOST_SHARE = 0.75


@dataclass(frozen=True)
class Picked:
    """The positions that a gather lists, flattened."""

    indices: Value
    is_batched: bool = False  # whether each position on the axis that is `Batch` has a list of its own

    @property
    def size(self) -> Size:
        return size_of(self.indices.shape[self.is_batched :])


class Batch:
    """The whole of an axis that a batched gather's lists lie along."""


BATCH = Batch()
Selection = range | Picked | Batch | None  # None is the whole axis
Box = tuple[Selection, ...]


def everything(value: Value) -> Box:
    return (None,) * value.rank


def box_of(value: Value, selections: Sequence[Selection]) -> Box:
    """Equal for equal parts."""
    is_picked = Picked in map(type, selections)
    box = list(selections)
    for axis, (s, n) in enumerate(zip(selections, value.shape)):
        if s is not None and (s == whole(n) if type(s) is range else s is BATCH and not is_picked):
            box[axis] = None
    return tuple(box)


def with_axes(value: Value, selections: dict[int, Selection], box: Box | None = None) -> Box:
    return box_of(value, [selections.get(axis, old) for axis, old in enumerate(box or everything(value))])


def shape_of(value: Value, box: Box) -> Shape:
    return tuple(
        len(s) if isinstance(s, range) else s.size if isinstance(s, Picked) else n
        for s, n in zip(box, value.shape)
    )


def entries(value: Value, box: Box) -> int:
    return planned(size_of(shape_of(value, box)))


def are_little(value: Value, boxes: Iterable[Box]) -> bool:
    """Whether it could pay to compute these parts alone."""
    return sum(entries(value, box) for box in boxes) <= _MOST_SHARE * planned(value.size)


def ranges_of(value: Value, box: Box) -> list[range]:
    """They hold all that the box does."""
    return [s if isinstance(s, range) else whole(n) for s, n in zip(box, value.shape)]


def hull(value: Value, boxes: Sequence[Box]) -> Box:
    def covering(selections: Sequence[Selection]) -> Selection:
        if len(set(selections)) == 1:
            return selections[0]
        ends = [end for s in selections if isinstance(s, range) for end in (s[0], s[-1])]
        return range(min(ends), max(ends) + 1) if len(ends) == 2 * len(selections) else None

    box = box_of(value, list(map(covering, zip(*boxes))))
    return box if _is_complete(box) else with_axes(value, {_picked_axis(box): None}, box)


def relative(inner: Box, outer: Box) -> Box | None:
    """Where one box lies in the other, if it does."""
    found: list[Selection] = []
    for ours, theirs in zip(inner, outer):
        if ours == theirs or theirs is None:
            found.append(ours if theirs is None or ours is BATCH else None)
        elif isinstance(ours, range) and isinstance(theirs, range) and theirs.step == 1:
            if ours[0] not in theirs or ours[-1] not in theirs:
                return None
            found.append(_shifted(ours, Shift(-theirs.start)))
        else:
            return None
    return tuple(found)


def read(builder: Builder, x: Value, box: Box) -> Value:
    """Part of a stored tensor."""
    x = take_ranges(builder, x, ranges_of(x, box)) if any(isinstance(s, range) for s in box) else x
    for axis, picked in enumerate(box):
        if isinstance(picked, Picked) and picked.is_batched:
            batch = box.index(BATCH)
            indices = builder.reshape(picked.indices, (x.shape[batch], picked.size))
            x = builder.gather(builder.move_axis(x, batch, 0), indices, axis + (axis < batch), 1)
            x = builder.move_axis(x, 0, batch)
        elif isinstance(picked, Picked):
            x = builder.gather(x, builder.reshape(picked.indices, [picked.size]), axis)
    return x


class Placement(NamedTuple):
    """An operand that an op puts among others, or in padding."""

    value: Value
    ranges: Sequence[range]  # where, on each axis of the result
    sources: Sequence[int | None]  # for each of its own axes, the result's

    def overlap(self, ranges: Sequence[range]) -> tuple[Box, list[range]] | None:
        """What lies in these runs of the result: as a box of the operand, and as runs of the result."""
        common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self.ranges, ranges)]
        if not all(common):
            return None
        own = [_shifted(r, Shift(-place.start)) for r, place in zip(common, self.ranges)]
        return box_of(self.value, [None if axis is None else own[axis] for axis in self.sources]), common


def placements(node: Node) -> list[Placement]:
    """Those of a concatenation or a padding, if each is a run on every axis."""
    if (node.op != "ConcatV2" and node.op not in traits.PADS) or not rule_for(node):
        return []
    result = node.output
    axes = range(result.rank)
    if node.op == "StridedSliceGrad":
        ranges, sources = gradient_ranges(node) or ([], [])
        is_plain = all(r.step == 1 for r in ranges) and not has_extents(result.shape)
        return [Placement(node.inputs[4], ranges, sources)] if is_plain else []
    if node.op != "ConcatV2":
        x, margins = node.inputs[0], node.inputs[1].ints() or ()
        return [Placement(x, [range(m, m + planned(n)) for m, n in zip(margins[::2], x.shape)], axes)]
    found, start, axis = [], 0, joined_axis(node)
    for piece in node.inputs[:-1]:
        ranges = list(map(whole, piece.shape))
        ranges[axis] = range(start, start := start + number(piece.shape[axis]))
        found.append(Placement(piece, ranges, axes))
    return found


def joined_axis(concatenation: Node) -> int:
    return (concatenation.inputs[-1].ints() or [0])[0] % concatenation.output.rank


def cuts_of(node: Node, box: Box) -> dict[Label, range | Picked | Batch] | None:
    """By the labels of the node's rule. None if the box cuts an axis that must stay whole."""
    rule = rule_for(node)
    assert rule is not None
    cuts = {label: s for label, s in zip(rule.results[0], box) if s is not None}
    return None if None in cuts else cuts  # type: ignore[return-value]


def operand_parts(node: Node, box: Box, is_compiled: bool) -> list[tuple[Value, Box]] | None:
    """The parts of its operands that a node needs for this part of its result, if it can make that alone."""
    rule = rule_for(node)
    if rule is None or len(node.outputs) > 1 or rule.needs_runs or (not is_compiled and _may_raise(node)):
        return None
    is_picked = _picked_axis(box) >= 0
    if is_picked and rule.kind is Kind.MOVE:
        return None
    if placed := placements(node):
        ranges = ranges_of(node.output, box)
        if any(r.step != 1 for r in ranges):
            return None
        return [(each.value, overlap[0]) for each in placed if (overlap := each.overlap(ranges))]
    if node.op in traits.SLICES and (selection := slice_ranges(node)):
        ranges, sources = selection
        for axis, part in zip(sources, box):
            if axis is not None and isinstance(part, range):
                ranges[axis] = _shifted(part, Shift(ranges[axis].start, ranges[axis].step))
        return [(node.inputs[0], box_of(node.inputs[0], ranges))]
    if rule.kind is Kind.RESHAPE and not is_picked:
        return _before_reshape(node, box)
    if (cuts := cuts_of(node, box)) is None or (rule.kind is Kind.OTHER and not rule.may_overreach):
        return None
    parts = mapped_parts(node, cuts)
    # A gather must be left, to check its indices.
    if parts and is_picked and not any(_picked_axis(part) >= 0 for _, part in parts):
        return None
    return parts


def _before_reshape(node: Node, box: Box) -> list[tuple[Value, Box]] | None:
    x, result = node.inputs[0], node.output
    selections: dict[int, Selection] = {}
    for before, after in reshape_groups(x.shape, result.shape):
        if len(before) == len(after) == 1:
            selections[before[0]] = box[after[0]]
        elif any(box[axis] is not None for axis in after):
            lengths, others = [result.shape[a] for a in after], [x.shape[a] for a in before]
            if has_extents([*lengths, *others]):
                return None
            runs = [ranges_of(result, box)[axis] for axis in after]
            if not (found := regrouped(runs, list(map(number, lengths)), list(map(number, others)))):
                return None
            selections.update(zip(before, found))
    return [(x, with_axes(x, selections)), *((y, everything(y)) for y in node.inputs[1:])]


def mapped_parts(node: Node, cuts: dict[Label, range | Picked | Batch]) -> list[tuple[Value, Box]] | None:
    """One for each operand, by the node's rule. Reduced labels may be cut too."""
    rule = rule_for(node)
    assert rule is not None
    lengths = dict(zip(rule.results[0], node.output.shape))
    parts = []
    for position, x in enumerate(node.inputs):
        labels = rule.operands[position] if position < len(rule.operands) else ()
        box = list(everything(x))
        for axis, label in enumerate(labels):
            if label is None or (cut := cuts.get(label)) is None:
                continue
            map = rule.index_maps.get((position, label))
            if node.op == "ReverseV2" and isinstance(map, Shift) and isinstance(cut, range):
                box[axis] = _shifted(cut, map)
            elif map or lengths.get(label, x.shape[axis]) != x.shape[axis]:
                return None
            else:
                box[axis] = cut
        if not _is_complete(box):
            return None
        parts.append((x, box_of(x, box)))
    return parts


def _may_raise(node: Node) -> bool:
    """On the executor, for an entry that a part would leave out."""
    divides = node.op in traits.INTEGER_DIVISION and node.output.dtype.is_integer
    is_by_constant = divides and min(node.inputs[1].ints() or [0]) > 0
    checks = node.op in traits.GATHERS or node.op == SPARSE_ENTROPY
    has_open_band = node.op == "MatrixBandPart" and band_of(node) is None
    return checks or has_open_band or (divides and not is_by_constant)


def band_of(band_part: Node) -> tuple[int, int] | None:
    """How far it reaches below and above the diagonal, if that is known and valid."""
    widths, lengths = [x.ints() for x in band_part.inputs[1:]], band_part.output.shape[-2:]
    if len(lengths) < 2 or has_extents(lengths) or any(not w or w[0] > n for w, n in zip(widths, lengths)):
        return None
    below, above = (number(n) if w[0] < 0 else w[0] for w, n in zip(filter(None, widths), lengths))
    return below, above


def _picked_axis(box: Sequence[Selection]) -> int:
    return next((axis for axis, s in enumerate(box) if isinstance(s, Picked)), -1)


def _is_complete(box: Sequence[Selection]) -> bool:
    """Whether a batched list has its batch axis."""
    return (
        Picked not in map(type, box)
        or BATCH in box
        or not any(isinstance(s, Picked) and s.is_batched for s in box)
    )


def _shifted(run: range, map: Shift) -> range:
    start, step = map.offset + map.step * run.start, map.step * run.step if len(run) > 1 else 1
    return range(start, start + step * len(run), step)
