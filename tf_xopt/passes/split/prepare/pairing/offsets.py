"""Takes apart positions in a flattened table: each is a row's offset plus a position within that row."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tf_xopt.graph.batch_offsets import POSITIONS_BELOW
from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import Node, Value, post_order
from tf_xopt.graph.types import Shape
from tf_xopt.passes.split.prepare.pairing.ramps import NO_DIGIT, Digit, ramp_in
from tf_xopt.rules import Kind, kind_of, traits
from tf_xopt.rules.continuity import is_zero

# What `tf.vectorized_map` calls the one segment sum that it makes of each example's own.
_VECTORISED = re.compile(r"/pfor/UnsortedSegmentSum$")
_MOST_TERMS = 16
_MOVING = (Kind.RESHAPE, Kind.TRANSPOSE)

Interval = tuple[float, float]  # with both of its ends
_ANY: Interval = (-np.inf, np.inf)
_APPLIED: Mapping[str, Callable[..., float]] = {
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Minimum": min,
    "Maximum": max,
}


class Offsets(NamedTuple):
    shape: Shape  # of the positions
    digits: list[Digit]  # those that count through the rows, the slowest first
    row_length: Size
    terms: list[Value]  # their sum is the position within the row
    drops_negatives: bool


def offsets_in(node: Node, ids: Value, length: Size) -> Offsets | None:
    """For the positions that a node takes on an axis of this length. None if one may leave its row."""
    while kind_of(ids.node) is Kind.RESHAPE:
        ids = ids.node.inputs[0]
    is_vectorised = bool(_VECTORISED.search(node.origin.name)) and _spares_negatives(ids)
    ids = ids.node.inputs[1] if is_vectorised else ids
    terms, row_lengths = (list(ids.node.inputs), {}) if is_vectorised else _terms(ids)
    ramps = {term: ramp for term in terms if terms.count(term) == 1 and (ramp := ramp_in(term, ids.shape))}
    terms = [term for term in terms if term not in ramps or ramps[term].digit != NO_DIGIT]
    found, digits = None, list[Digit]()
    for term, (digit, step) in sorted(ramps.items(), key=lambda item: item[1].step, reverse=True):
        if digit == NO_DIGIT:
            continue
        if step * digit.length != length or len(terms) == 1:
            break
        length, digits, terms = step, [*digits, digit], [other for other in terms if other is not term]
        low, high = map(sum, zip(*map(_interval, terms)))
        is_given = (
            terms == [ids.node.inputs[0]]
            if is_vectorised
            else [row_lengths.get(x) for x in terms] == [length]
        )
        if is_given or (isinstance(length, int) and low >= 0 and high < length):
            found = Offsets(ids.shape, digits, length, terms, is_vectorised)
    return found


def _spares_negatives(ids: Value) -> bool:
    """Whether it is where(i >= 0, i + offsets, i)."""
    if ids.op not in ("Select", "SelectV2"):
        return False
    test, moved, given = ids.node.inputs
    is_test = test.op == "GreaterEqual" and test.node.inputs[0] is given and is_zero(test.node.inputs[1])
    return is_test and moved.op == "AddV2" and moved.node.inputs[0] is given


def _terms(total: Value) -> tuple[list[Value], dict[Value, int]]:
    """Those of a sum, and for each that was a batched gather's indices, the length of that gather's axis."""
    terms, lengths, pending = list[Value](), {}, [total]
    while pending:
        value = pending.pop()
        if value.op != "AddV2" or value in lengths or len(terms) + len(pending) > _MOST_TERMS:
            terms.append(value)
            continue
        if POSITIONS_BELOW in value.node.attrs:
            lengths[value.node.inputs[0]] = value.node.attrs[POSITIONS_BELOW]
        pending += value.node.inputs
    return terms, lengths


def _interval(value: Value) -> Interval:
    """One that holds every entry of an integer tensor."""
    found: dict[Value, Interval] = {}
    for each in post_order([value], _bounding_operands):
        low, high = _bounds(each, [found[x] for x in _bounding_operands(each)])
        limits = np.iinfo(each.dtype.numpy)  # beyond which it may have wrapped around
        found[each] = (low, high) if limits.min <= low and high <= limits.max else (limits.min, limits.max)
    return found[value]


def _bounding_operands(value: Value) -> Sequence[Value]:
    node = value.node
    if node.op in (*_APPLIED, "FloorMod"):
        return node.inputs
    only_moves = kind_of(node) in _MOVING or node.op in ("BroadcastTo", "Cast") or node.op in traits.SLICES
    return node.inputs[:1] if only_moves and node.inputs[0].dtype.is_integer else ()


def _bounds(value: Value, operands: Sequence[Interval]) -> Interval:
    node = value.node
    if value.contents is not None and value.size:
        return int(value.contents.min()), int(value.contents.max())
    if node.op == "Range" and (start := node.inputs[0].ints()) and (end := node.inputs[1].ints()):
        return (start[0], end[0] - 1) if start < end else _ANY
    if node.op in traits.FINDS_POSITION or (node.op == "TopKV2" and value.index == 1):
        axis = [-1] if node.op == "TopKV2" else node.inputs[1].ints()
        length = node.inputs[0].shape[axis[0]] if axis and node.inputs[0].is_static else None
        return (0, length - 1) if isinstance(length, int) else _ANY
    if node.op == "FloorMod":
        return (0, operands[1][1] - 1) if operands[1][0] > 0 else _ANY
    if not operands:
        return _ANY
    # Each of the other ops is monotonic in each operand, so its extremes are at the corners.
    corners = [_APPLIED.get(node.op, int)(*corner) for corner in product(*operands)]
    return min(corners), max(corners)
