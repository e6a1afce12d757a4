"""What constants and indices alone say about part of a tensor: the least and the greatest of its entries."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from tf_xopt.graph.extents import has_extents, planned
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.memo import Recursion, per_graph
from tf_xopt.graph.types import BOOL, DType
from tf_xopt.passes.algebra.boxes import (
    Box,
    band_of,
    box_of,
    everything,
    joined_axis,
    operand_parts,
    placements,
    ranges_of,
)
from tf_xopt.passes.algebra.search import is_movable
from tf_xopt.rules import Kind, kind_of, rule_for, traits
from tf_xopt.rules.elementwise import IDENTITIES
from tf_xopt.rules.linear_algebra import DIAGONAL_MATRICES

# Unless both ends are equal, all entries are whole numbers that their type holds exactly. So no rounding,
# however a back end does it, can move one across a comparison.
Bounds = tuple[float, float]
ZERO, EITHER = (0, 0), (0, 1)
SELECTS = ("Select", "SelectV2")
_MOVES = (Kind.TRANSPOSE, Kind.RESHAPE, Kind.BROADCAST)
_Steps = Generator[tuple[Value, Box], Bounds | None, Bounds | None]


def _at_corners(op: Callable[[float, float], float]) -> Callable[[Bounds, Bounds], Bounds]:
    def bounds(a: Bounds, b: Bounds) -> Bounds:
        corners = [op(x, y) for x in a for y in b]
        return min(corners), max(corners)

    return bounds


def _magnitude(a: Bounds) -> Bounds:
    return max(a[0], -a[1], 0), max(-a[0], a[1])


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return a[0] == a[1] == b[0] == b[1], a[0] <= b[1] and b[0] <= a[1]


def _negated(a: Bounds) -> Bounds:
    return 1 - a[1], 1 - a[0]


def _quotient(a: Bounds, b: Bounds) -> Bounds | None:
    return (a[0] // b[0], a[1] // b[0]) if b[0] == b[1] > 0 and isinstance(b[0], int) else None


def _remainder(a: Bounds, b: Bounds) -> Bounds | None:
    if not (quotient := _quotient(a, b)):
        return None
    return (a[0] % b[0], a[1] % b[0]) if quotient[0] == quotient[1] else (0, b[0] - 1)


_ORDERINGS = {
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
}
_ARITHMETIC: dict[str, Callable[..., Bounds | None]] = {
    **{op: _at_corners(compare) for op, compare in _ORDERINGS.items()},
    **dict.fromkeys(["Add", "AddV2"], _at_corners(operator.add)),
    **dict.fromkeys(["Minimum", "LogicalAnd"], _at_corners(min)),
    **dict.fromkeys(["Maximum", "LogicalOr"], _at_corners(max)),
    "Sub": _at_corners(operator.sub),
    "Mul": _at_corners(operator.mul),
    "RealDiv": lambda a, b: ZERO if a == ZERO and b[0] * b[1] > 0 else None,
    "FloorDiv": _quotient,
    "FloorMod": _remainder,
    "Equal": _equal,
    "NotEqual": lambda a, b: _negated(_equal(a, b)),
    "LogicalNot": _negated,
    "Neg": lambda a: (-a[1], -a[0]),
    "Abs": _magnitude,
    "Cast": lambda a: a,
}


class Fact(NamedTuple):
    """What is known of a value, for the nested graph that gets it as a parameter."""

    pattern: frozenset[int]
    is_mask: bool
    bounds: Callable[[Box], Bounds | None]

    @staticmethod
    def between(low: int, high: int) -> Fact:
        return Fact(frozenset(), True, lambda box: (low, high))


Given = Sequence[Fact | None]  # for the first of a graph's parameters


class Known:
    """For one graph."""

    def __init__(
        self, graph: Graph, given: Given = (), is_negligible: Callable[[Value, Box], bool] | None = None
    ) -> None:
        self._is_negligible = is_negligible
        self._given = {x: fact for x, fact in zip(graph.parameters, given) if fact}
        self._movable = {node for node in graph.nodes if is_movable(graph, node)}
        # The values of which something may be known, each with the axes along which that may change.
        self.patterns: dict[Value, frozenset[int]] = {}
        self.masks: set[Value] = set()  # those that only constants, indices and booleans make
        self.bounds: Callable[[tuple[Value, Box]], Bounds | None] = Recursion(self._bounds)
        self._arrays = functools.cache(lambda node: node.attrs["value"].read())
        for node in graph.nodes:
            for value in node.outputs:
                if value.is_static and value.dtype.is_plain and value.nbytes:
                    self._add(value, graph.consumers[value])

    @staticmethod
    @per_graph
    def of(graph: Graph) -> Known:
        return Known(graph)

    def assuming(self, graph: Graph, is_negligible: Callable[[Value, Box], bool]) -> Known:
        """The same, if a softmax is zero in these boxes."""
        return Known(graph, list(map(self._given.get, graph.parameters)), is_negligible)

    def constant(self, value: Value, box: Box) -> float | None:
        """The number that all of these entries are."""
        bounds = self.bounds((value, box))
        return bounds[0] if bounds and bounds[0] == bounds[1] else None

    def fact(self, value: Value) -> Fact | None:
        if value not in self.patterns:
            return None
        return Fact(self.patterns[value], value in self.masks, lambda box: self.bounds((value, box)))

    def _add(self, value: Value, readers: Sequence[Node]) -> None:
        node = value.node
        if fact := self._given.get(value):
            self.patterns[value] = fact.pattern
            self.masks.update([value] * fact.is_mask)
            return
        is_listed = value.contents is not None or (node.op == "Const" and self._is_two_valued(value, readers))
        axes = _long_axes(value) if is_listed else self._pattern(value)
        if axes is not None or value.dtype == BOOL:
            self.patterns[value] = frozenset(a for a in axes or () if isinstance(value.shape[a], int))
            if value.dtype == BOOL or is_listed or self.masks.issuperset(node.inputs):
                self.masks.add(value)

    def _pattern(self, value: Value) -> set[int] | None:
        node, long = value.node, _long_axes(value)
        rule = rule_for(node)
        if rule is None or node not in self._movable:
            return None
        matrix = long & {value.rank - 2, value.rank - 1}
        operands = list(zip(node.inputs, rule.operands))
        inherited = {
            rule.results[0].index(labels[axis])
            for x, labels in operands
            for axis in self.patterns.get(x, ())
            if axis < len(labels) and labels[axis] in rule.free
        } & long
        if node.op == "Softmax" and self._is_negligible:
            return set(self.patterns.get(node.inputs[0], ())) or None
        if node.op == "Range":
            return long if all(x.contents is not None for x in node.inputs) else None
        if node.op in DIAGONAL_MATRICES or node.op.startswith("MatrixSetDiag"):
            return inherited | matrix
        if node.op == "MatrixBandPart":
            return inherited | matrix if band_of(node) else None
        if placed := placements(node):
            if node.op == "ConcatV2":
                is_any_known = any(x in self.patterns and x.dtype != BOOL for x, _ in operands)
                return inherited | {joined_axis(node)} if is_any_known or inherited else None
            return inherited | {axis for axis in long if len(placed[0].ranges[axis]) != value.shape[axis]}
        if node.op == "Slice" and node.inputs[0] in self.patterns:
            return long & self.patterns[node.inputs[0]]
        if _only_moves(node):
            return inherited if _moved(node) in self.patterns else None
        if node.op not in (*_ARITHMETIC, *SELECTS, *traits.LINEAR_IN) or rule.kind is not Kind.ELEMENTWISE:
            return None
        is_whole = all(x in self.patterns for x in node.inputs)
        deciding = [node.inputs[position] for position in _deciding(node)]
        return inherited if is_whole or any(map(self.patterns.get, deciding)) else None

    def _is_two_valued(self, value: Value, readers: Sequence[Node]) -> bool:
        """A mask that was computed while tracing. Weights are not read to find that out."""
        if value.dtype.is_complex or not all(
            kind_of(n) is Kind.ELEMENTWISE or _only_moves(n) or n.op in traits.JOINS for n in readers
        ):
            return False
        array = self._arrays(value.node)
        return bool(((array == array.min()) | (array == array.max())).all())

    def _bounds(self, part: tuple[Value, Box]) -> _Steps:
        value = part[0]
        has_pattern = value in self.patterns and all(ranges_of(*part))  # an empty part has no bounds
        bounds = (yield from self._of_op(*part)) if has_pattern else None
        return _in_type(bounds, value.dtype) if bounds else EITHER if value.dtype == BOOL else None

    def _of_op(self, value: Value, box: Box) -> _Steps:
        node, ranges = value.node, ranges_of(value, box)
        if fact := self._given.get(value):
            return fact.bounds(box)
        if value.contents is not None or node.op == "Const":
            return _of_array(self._arrays(node) if value.contents is None else value.contents, ranges)
        if node not in self._movable:
            return None
        if node.op == "Softmax":
            return ZERO if self._is_negligible and self._is_negligible(value, box) else None
        if node.op == "Range":
            start, _, step = (x.contents.item() for x in node.inputs if x.contents is not None)
            ends = sorted(start + step * ranges[0][i] for i in (0, -1))
            return (ends[0], ends[1]) if start % 1 == step % 1 == 0 and not has_extents(value.shape) else None
        if node.op == "Slice" and node.inputs[1].op == "Pack":
            return (yield from _of_moving_slice(node, ranges))
        parts = operand_parts(node, box, is_compiled=True)
        is_cut = parts is not None
        operands = []
        for operand in parts if parts is not None else [(x, everything(x)) for x in node.inputs]:
            operands.append((yield operand))
        if placements(node):
            if not is_cut:
                return None
            covered = sum(math.prod(map(len, ranges_of(*part))) for part in parts or ())
            if covered < math.prod(map(len, ranges)):
                operands.append((yield node.inputs[2], ()) if node.op == "PadV2" else ZERO)
            return _hull(operands)
        if _only_moves(node):
            return operands[node.op == "Fill"]
        if node.op == "MatrixBandPart":
            return _chosen(in_band(node, box), operands[0], ZERO)
        if kind_of(node) is Kind.MOVE and "Diag" in node.op and "Part" not in node.op:
            is_set = node.op not in DIAGONAL_MATRICES
            elsewhere = operands[0] if is_set else operands[4] if len(operands) > 4 else ZERO
            is_on_it = EITHER if has_extents(value.shape[-2:]) else _within(ranges, 0, 0)
            return _chosen(is_on_it, operands[is_set], elsewhere)
        return _of_elementwise(node, operands) if kind_of(node) is Kind.ELEMENTWISE else None


def _of_moving_slice(node: Node, ranges: Sequence[range]) -> _Steps:
    """Over all the places at which it may start."""
    x, reached = node.inputs[0], []
    for start, run, length, size in zip(node.inputs[1].node.inputs, ranges, x.shape, node.output.shape):
        ends = (yield start, ()) if isinstance(length, int) and isinstance(size, int) else None
        is_inside = ends and ends[0] >= 0 and ends[1] + planned(size) <= length
        first, last = sorted([run[0], run[-1]])
        reached.append(range(int(ends[0]) + first, int(ends[1]) + last + 1) if ends and is_inside else None)
    return (yield x, box_of(x, reached))


def in_band(band_part: Node, box: Box) -> Bounds:
    """Whether it keeps these entries."""
    band = band_of(band_part)
    return _within(ranges_of(band_part.output, box), *band) if band else EITHER


def _within(ranges: Sequence[range], below: int, above: int) -> Bounds:
    rows, columns = ((min(r[0], r[-1]), max(r[0], r[-1])) for r in ranges[-2:])
    least, most = columns[0] - rows[1], columns[1] - rows[0]
    return -below <= least and most <= above, -below <= most and least <= above


def _long_axes(value: Value) -> set[int]:
    return {axis for axis, n in enumerate(value.shape) if n != 1}


def _only_moves(node: Node) -> bool:
    rule = rule_for(node)
    is_view = rule and rule.kind in _MOVES
    return bool(is_view or (rule and node.op in (*IDENTITIES, *traits.SLICES, "ReverseV2", "Tile")))


def _moved(node: Node) -> Value:
    return node.inputs[node.op == "Fill"]


def _deciding(node: Node) -> Sequence[int]:
    """The operands of an elementwise op that can decide its result alone."""
    if node.op in ("Mul", "LogicalAnd", "LogicalOr", "Add", "AddV2"):
        return 0, 1
    if node.op == "Sub":  # -inf less its row's maximum is NaN, if the row is masked everywhere
        return (1,)
    if node.op == "RealDiv" and node.inputs[1].size != 1:  # 0/0 is what a fully masked row may come to
        return ()
    return (0,) if node.op in SELECTS else (traits.LINEAR_IN[node.op],) if node.op in traits.LINEAR_IN else ()


def _of_elementwise(node: Node, operands: list[Bounds | None]) -> Bounds | None:
    op = node.op
    if op in SELECTS:
        return _chosen(operands[0] or EITHER, *operands[1:])
    if op == "Cast" and node.output.dtype == BOOL:
        return operands[0] and _negated(_equal(operands[0], ZERO))
    known = [bounds for bounds in operands if bounds]
    if op in _ARITHMETIC and len(known) == len(operands):
        is_exact = all(a == b for a, b in known) or all(end % 1 == 0 for ends in known for end in ends)
        if is_exact or node.output.dtype == BOOL:
            return _ARITHMETIC[op](*known)
    for position in _deciding(node):
        if op in traits.ADDS:
            if operands[position] == ((math.inf,) * 2 if op == "Sub" else (-math.inf,) * 2):
                return -math.inf, -math.inf
        elif operands[position] == ZERO:
            return ZERO
    return None


def _chosen(condition: Bounds, if_true: Bounds | None, if_false: Bounds | None) -> Bounds | None:
    return _hull([if_true] * int(condition[1]) + [if_false] * int(1 - condition[0]))


def _hull(choices: Sequence[Bounds | None]) -> Bounds | None:
    ends = [end for bounds in choices if bounds for end in bounds]
    return (min(ends), max(ends)) if len(ends) == 2 * len(choices) and _are_exact(ends) else None


def _are_exact(numbers: Sequence[float]) -> bool:
    return len(set(numbers)) == 1 or all(x % 1 == 0 for x in numbers)


def _of_array(array: np.ndarray, ranges: Sequence[range]) -> Bounds | None:
    part = array[tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)]
    if array.dtype.kind == "c":
        return None if part.any() else ZERO
    # A large constant has two values at most.
    numbers = np.unique(part) if part.size <= 256 else (part.min(), part.max())
    ends = [int(x) if array.dtype.kind in "biu" else float(x) for x in numbers]
    return (ends[0], ends[-1]) if _are_exact(ends) else None


def _in_type(bounds: Bounds, dtype: DType) -> Bounds | None:
    """None if the entries may have been rounded or wrapped to get there."""
    low, high = bounds
    if low == high and dtype.is_float:
        with np.errstate(over="ignore"):
            return (float(dtype.numpy(low)),) * 2
    is_held = max(-low, high) <= dtype.largest_count and (low >= 0 or not dtype.startswith("u"))
    if not (is_held and low % 1 == high % 1 == 0):
        return None
    return (float(low), float(high)) if dtype.is_inexact else (int(low), int(high))
