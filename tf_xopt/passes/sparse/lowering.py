"""What each op does to lists of slots.

A lowering is given the old node and its new copy. For each result it returns a stand-in, a value
that replaces the result, or None; or it returns None if it does not apply.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tf_xopt.graph import registry
from tf_xopt.graph.attributes import Literal
from tf_xopt.graph.extents import Extent, Size, has_extents, number, numbers
from tf_xopt.graph.ir import OUTSIDE_XLA, Node, Value
from tf_xopt.graph.types import BOOL, INT32, INT64, TensorType
from tf_xopt.passes.sparse.lists import Listed, Lists, Slots
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.combiners import reduced_axes
from tf_xopt.rules.layout import RESHAPES
from tf_xopt.rules.opaque import SPARSE_SEGMENT_OPS
from tf_xopt.rules.slicing import slice_ranges

Results = Sequence[Listed | Value | None] | None
Lowering = Callable[[Lists, Node, Node], Results]
LOWERINGS: dict[str, Lowering] = {}
TABLE_FIND = "LookupTableFindV2"
SEGMENT_OPS = ("SegmentSum", "SegmentMean", *SPARSE_SEGMENT_OPS)
LOOKUP_OPS = frozenset(["SparseReshape", "SparseFillEmptyRows", "Unique", *SEGMENT_OPS])
SOURCES = LOOKUP_OPS | {"Where"}
_MOST_SLOTS = 2**22
_ON_EACH_ITEM = frozenset([
    "Bucketize", "AsString", "StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong",
    "StringLength", "Equal", "NotEqual", "Identity", TABLE_FIND,
])  # fmt: skip
_SAME_FOR_EVERY_ROW = frozenset([
    "Tile", "StridedSlice", "Slice", "ConcatV2", "Pack", "Unpack", "Select", "OneHot", "BiasAdd", "Softmax",
])  # fmt: skip
_ON_SHAPES = frozenset(["StridedSlice", "Slice", "ConcatV2", "Pack", "Reshape", "Cast", "Identity"])


def lowers(*ops: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def slot_by_slot(lists: Lists, old: Node, node: Node) -> Results:
    """An op that treats every item alike runs on all slots."""
    if node.op in _ON_SHAPES and any(
        x in lists.shapes for x in node.inputs[:1] if node.op != "Reshape" or x.is_static
    ):
        return _on_shapes(lists, node)
    if node.op in traits.JOINS and any(x in lists.shapes for x in node.inputs):
        return _on_shapes(lists, node)
    given = [lists.stand_ins_of.get(x) for x in node.inputs]
    found = [listed for listed in given if listed]
    if (
        not found
        or any(x.slots is not found[0].slots for x in found)
        or not (node.is_pure or node.op == TABLE_FIND)
    ):
        return None
    first, slots = found[0], found[0].slots
    operands = [listed.data if listed else x for listed, x in zip(given, node.inputs)]
    if node.op == "Reshape" and (shape := _shape_on(lists, node.inputs[1])) and shape[0] is slots:
        operands[1] = lists.ints([-1, *shape[1]])
    keeps_items = node.op in (*RESHAPES, "Identity", "Cast")
    can_raise = node.op in traits.INTEGER_DIVISION and node.output.dtype.is_integer and given[1] is not None
    if (
        can_raise
        or node.subgraphs
        or not all(x.is_static for x in operands)
        or registry.signature(node.op) is None
    ):
        return None
    if any(listed.positions_in for listed in found) and not (keeps_items and node.output.dtype.is_integer):
        return None
    is_scalar_lookup = node.op == TABLE_FIND and operands[2].shape == ()  # as its default value is
    types = [TensorType(node.output.dtype, first.data.shape)] if is_scalar_lookup else None
    made = lists.add(node.op, operands, types, **node.attrs)
    if node.op in ("Sum", "Mean") and rule_for(made) and 0 in reduced_axes(made):
        return _over_items(lists, made, slots)
    if any(value.is_static for value in node.outputs) or not _keeps_rows(made, given, slots.count):
        return None
    if node.op == "Reshape" and (operands[1].ints() or [0])[0] != -1:  # a fixed size is not the list's length
        return None
    results = [Listed(slots, value, positions_in=first.positions_in) for value in made.outputs]
    if node.op in traits.SLICES and (selection := slice_ranges(made)):
        index: Any = (slice(None), *np.ix_(*selection[0][1:]))
        picked = (None if a is None else a[index] for a in (first.pattern, first.bounds))
        results[0].pattern, results[0].bounds = (_like(a, made.output) for a in picked)
        results[0].is_row = first.is_row and list(selection[0][-1]) == [0] and made.output.rank == 1
    elif keeps_items and made.output.dtype in (INT32, INT64):
        results[0].pattern, results[0].bounds = (_like(a, made.output) for a in (first.pattern, first.bounds))
        results[0].is_row = first.is_row and made.output.shape == first.data.shape
    return results


def _like(array: np.ndarray | None, value: Value) -> np.ndarray | None:
    return None if array is None else array.reshape(len(array), *value.shape[1:])


def _keeps_rows(made: Node, given: Sequence[Listed | None], count: int) -> bool:
    """Whether each row of the results comes from that row of the lists alone."""
    if not all(v.is_static and v.shape[:1] == (count,) for v in made.outputs):
        return False
    rule = rule_for(made)
    if rule is None:
        is_scalar = all(listed or x.size == 1 for listed, x in zip(given, made.inputs))
        is_aligned = all(listed.data.rank == made.output.rank for listed in given if listed)
        is_reshape = made.op in RESHAPES
        return is_scalar and (is_reshape or (is_aligned and made.op in _ON_EACH_ITEM))
    label = rule.results[0][0]
    is_uniform = rule.kind not in (Kind.MOVE, Kind.OTHER, Kind.BROADCAST) or made.op in _SAME_FOR_EVERY_ROW
    terms = [*rule.operands, *[()] * len(given)]
    return (
        is_uniform
        and label is not None
        and not any(moved == label for _, moved in rule.index_maps)
        and all(
            term[:1] == (label,) and label not in term[1:] if x else label not in term
            for x, term in zip(given, terms)
        )
    )


def _over_items(lists: Lists, made: Node, slots: Slots) -> Results:
    x, result = made.inputs[0], made.output
    if slots.has_repeats or (made.op == "Mean" and not x.dtype.is_float):
        return None
    wide = lists.cast(lists.masked(slots, x), x.dtype.accumulator)
    total = lists.reduce("Sum", wide, reduced_axes(made), made.attrs["keep_dims"])
    if made.op == "Mean":
        items = lists.cast(lists.reduce("Sum", lists.cast(slots.mask, INT32), [0]), total.dtype)
        total = lists.map("RealDiv", total, lists.times(items, x.size // result.size // slots.count))
    return [lists.cast(total, result.dtype)]


@lowers("Shape")
def _shape(lists: Lists, old: Node, node: Node) -> Results:
    if listed := lists.stand_ins_of.get(node.inputs[0]):
        if listed.slots not in lists.marked:
            lists.marked.append(listed.slots)
        mark = -2 - lists.marked.index(listed.slots)
        lists.shapes[node.output] = np.array([mark, *listed.data.shape[1:]], node.output.dtype.numpy)
    return None


def _on_shapes(lists: Lists, node: Node) -> Results:
    """Only the first operand of a slice may hold marks, as the others say where to cut."""
    arrays = [lists.shapes.get(x, x.contents) for x in node.inputs]
    is_cut_by_marks = node.op not in traits.JOINS and any(x in lists.shapes for x in node.inputs[1:])
    if any(array is None for array in arrays) or is_cut_by_marks or node.output.dtype not in (INT32, INT64):
        return None
    attrs = tuple(sorted(item for item in node.attrs.items() if not item[0].startswith("_")))
    results = registry.evaluate(node.op, attrs, tuple(map(Literal, arrays)), 1)
    if results and (results[0] >= -1).all():
        return [lists.literal(Literal(results[0]))]
    if results:
        lists.shapes[node.output] = results[0]
    return None


def _shape_on(lists: Lists, shape: Value) -> tuple[Slots, list[int]] | None:
    """For a shape that starts with a list's length: the list's slots, and the other sizes."""
    first, *rest = lists.shapes[shape].ravel().tolist() if shape in lists.shapes else [0]
    return (lists.marked[-2 - first], rest) if first < -1 and min(rest, default=0) >= 0 else None


@lowers("Fill")
def _fill(lists: Lists, old: Node, node: Node) -> Results:
    shape = _shape_on(lists, node.inputs[0])
    return shape and [Listed(shape[0], lists.broadcast(node.inputs[1], (shape[0].count, *shape[1])))]


def _unravelled(lists: Lists, flat: Value, shape: Sequence[int]) -> Value:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    quotients = lists.map("FloorDiv", lists.along(flat, 0, 2), lists.constant(strides, INT64))
    return lists.map("FloorMod", quotients, lists.constant([2**62, *shape[1:]], INT64))


def _ravelled(lists: Lists, indices: Value, shape: Sequence[int]) -> Value:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return lists.reduce(
        "Sum", lists.map("Mul", lists.cast(indices, INT64), lists.constant(strides, INT64)), [1]
    )


def _grid(shape: Sequence[int]) -> np.ndarray:
    return np.indices(shape).reshape(len(shape), -1).T


def _is_grid(listed: Listed, shape: Sequence[Size]) -> bool:
    """Whether slot i holds the index of the i-th element of this shape."""
    is_sized = listed.pattern is not None and listed.slots.count == math.prod(shape)
    return is_sized and np.array_equal(np.reshape(listed.pattern, (listed.slots.count, -1)), _grid(shape))  # type: ignore[arg-type]


@lowers("Where")
def _where(lists: Lists, old: Node, node: Node) -> Results:
    [x], listed = node.inputs, lists.stand_ins_of.get(node.inputs[0])
    data = listed.data if listed else x
    if (
        not data.is_static
        or not data.rank
        or not 1 < data.size <= _MOST_SLOTS
        or isinstance(data.size, Extent)
    ):
        return None
    truth = lists.reshape(data if data.dtype == BOOL else lists.map("NotEqual", data, 0), [data.size])
    if listed is None:
        shape = numbers(x.shape)
        indices = _unravelled(lists, lists.iota(x.size, INT64), shape)
        return [Listed(Slots(truth), indices, _grid(shape), np.array([shape]))]
    if data.rank > 1 or listed.slots.has_repeats or listed.positions_in:
        return None
    kept = Slots(lists.map("LogicalAnd", listed.slots.mask, truth), is_ordered=listed.slots.is_ordered)
    return [Listed(kept, lists.zeros(TensorType(INT64, (data.size, 1))), positions_in=listed.slots)]


@lowers("Unique")
def _unique(lists: Lists, old: Node, node: Node) -> Results:
    """Nothing is removed: what is computed for each distinct item is computed for each of its repeats."""
    listed = lists.listed(node.inputs[0])
    if listed is None or listed.positions_in or listed.data.dtype.is_inexact:
        return None
    distinct = Slots(listed.slots.mask, has_repeats=True)
    blank = lists.zeros(TensorType(node.outputs[1].dtype, (distinct.count,)))
    return [Listed(distinct, listed.data), Listed(listed.slots, blank, positions_in=distinct)]


@lowers("GatherV2", "ResourceGather", "GatherNd")
def _gather(lists: Lists, old: Node, node: Node) -> Results:
    table, indices = node.inputs[0], lists.stand_ins_of.get(node.inputs[1])
    if (
        node.attrs.get("batch_dims")
        or (node.op == "GatherV2" and node.inputs[2].ints() != [0])
        or not indices
    ):
        return None
    if node.op != "GatherNd":
        rows = _rows(lists, table, indices, node)
    elif indices.data.rank != 2:
        return None
    elif indices.positions_in:
        rows = _rows(
            lists, table, replace(indices, data=lists.reshape(indices.data, [indices.slots.count])), node
        )
    elif (
        table.is_static
        and table.size
        and _is_grid(indices, table.shape[: (depth := number(indices.data.shape[1]))])
    ):
        rows = Listed(indices.slots, lists.reshape(table, (indices.slots.count, *table.shape[depth:])))
    else:
        return None
    return [rows.data if node.inputs[1].is_static else rows] if rows else None


def _rows(lists: Lists, table: Value, indices: Listed, node: Node) -> Listed | None:
    slots = indices.slots
    if indices.positions_in:
        source = lists.stand_ins_of.get(table)
        is_aligned = source and source.slots is indices.positions_in and indices.data.rank == 1
        return replace(source, slots=slots, is_row=False) if source and is_aligned else None
    held = table.type.holds if node.op == "ResourceGather" else table.type
    if held is None or not held.is_static or not held.shape or not held.size or has_extents(held.shape):
        return None
    if node.op != "ResourceGather" and indices.data.rank == 1 and _is_grid(indices, held.shape[:1]):
        return Listed(slots, table)
    safe = lists.within(slots, indices.data, numbers(held.shape[:1]), "an id")
    if node.op != "ResourceGather":
        return Listed(slots, lists.gather(table, safe, 0))
    return Listed(slots, lists.add(node.op, [table, safe], **node.attrs).output)


@lowers("SparseReshape")
def _sparse_reshape(lists: Lists, old: Node, node: Node) -> Results:
    listed, before, after = lists.listed(node.inputs[0]), node.inputs[1].ints(), node.inputs[2].ints()
    if listed is None or listed.positions_in or not before or not after or 0 in (*before, *after):
        return None
    after = [math.prod(before) // -math.prod(after) if n == -1 else n for n in after]
    if math.prod(after) != math.prod(before) or min(after) < 1:
        return None
    if after != before:
        data = _unravelled(lists, _ravelled(lists, listed.data, before), after)
        listed = Listed(
            listed.slots, data, _grid(after) if _is_grid(listed, before) else None, np.array([after])
        )
    return [listed.data if node.inputs[0].is_static else listed, lists.constant(after, INT64)]


@lowers("SparseFillEmptyRows")
def _fill_empty_rows(lists: Lists, old: Node, node: Node) -> Results:
    shape, default, both = node.inputs[2].ints(), node.inputs[3], lists.aligned(*node.inputs[:2])
    if not both or not shape or 0 in shape or shape[0] > _MOST_SLOTS or any(x.positions_in for x in both):
        return None
    (indices, values), rows = both, shape[0]
    slots, bounds = indices.slots, np.array([shape])
    if _is_grid(indices, shape):  # an empty row's first slot is free, and has the right index
        mask = lists.reshape(slots.mask, (rows, slots.count // rows))
        is_empty = lists.map("LogicalNot", lists.reduce("Any", mask, [1], keep_dims=True))
        added = lists.map("LogicalAnd", is_empty, lists.map("Equal", lists.iota(mask.shape[1]), 0))
        filled = Slots(lists.reshape(lists.map("LogicalOr", mask, added), [slots.count]))
        data = [indices.data, lists.masked(slots, values.data, default)]
    else:
        own = lists.reshape(lists.slice_axis(indices.data, 1, 0, 1), [slots.count])
        own = lists.within(slots, own, [rows], "a row")
        counts = lists.op("UnsortedSegmentSum", lists.cast(slots.mask, INT32), own, lists.ints(rows))
        is_empty = lists.map("Equal", counts, 0)
        filled = Slots(lists.concat([slots.mask, is_empty], 0), is_ordered=False)
        firsts = lists.map(
            "Mul",
            lists.along(lists.iota(rows, INT64), 0, 2),
            lists.constant([1] + [0] * (len(shape) - 1), INT64),
        )
        data = [
            lists.concat([indices.data, firsts], 0),
            lists.concat([values.data, lists.broadcast(default, [rows])], 0),
        ]
    filled = lists.shared.setdefault((node.inputs[0], slots, tuple(shape)), filled)
    pattern = indices.pattern if filled.is_ordered else None
    return [
        Listed(filled, data[0], pattern, bounds, is_row=True),
        Listed(filled, data[1]),
        lists.reshape(is_empty, [rows]),
    ]


@lowers("SparseToDense")
def _to_dense(lists: Lists, old: Node, node: Node) -> Results:
    where, size, given, default = node.inputs
    shape, is_scalar = size.ints(), given.type.shape == ()
    both = lists.aligned(where, *[given] * (not is_scalar)) if where in lists.stand_ins_of else None
    if not both or not shape or 0 in shape or both[0].data.rank != 2 or any(x.positions_in for x in both):
        return None
    indices, slots, count = both[0], both[0].slots, math.prod(shape)
    values = lists.broadcast(given, [slots.count]) if is_scalar else both[1].data
    if _is_grid(indices, shape):
        return [lists.reshape(lists.masked(slots, values, default), shape)]
    if not slots.is_ordered or (node.attrs["validate_indices"] and not slots.is_prefix):
        return None
    flat = _ravelled(lists, lists.within(slots, indices.data, shape, "an index"), shape)
    flat = lists.masked(slots, flat, lists.plus(lists.iota(slots.count, INT64), count))
    if node.attrs["validate_indices"] and slots.count > 1:
        pairs = (lists.slice_axis(flat, 0, start, slots.count - 1) for start in (0, 1))
        wrong = lists.reduce("Any", lists.map("GreaterEqual", *pairs), [0])
        lists.require_not(wrong, f"the indices of {node.origin.name} are out of order or repeated")
    blank = lists.broadcast(default, [count + slots.count])
    dense = lists.op("TensorScatterUpdate", blank, lists.along(flat, 0, 2), values)
    return [lists.reshape(lists.slice_axis(dense, 0, 0, count), shape)]


@lowers(*SEGMENT_OPS)
def _segments(lists: Lists, old: Node, node: Node) -> Results:
    is_sparse = node.op.startswith("Sparse")
    both = lists.aligned(*node.inputs[is_sparse : is_sparse + 2])
    if not both or both[1].positions_in or not node.output.dtype.is_float:
        return None
    items, ids = _rows(lists, node.inputs[0], both[0], node) if is_sparse else both[0], both[1]
    is_counted = node.op.endswith("WithNumSegments")
    rows = (node.inputs[3].ints() or [0])[0] if is_counted else _most_rows(ids, node.inputs[is_sparse + 1])
    if items is None or items.positions_in or not 0 < rows <= _MOST_SLOTS:
        return None
    slots = ids.slots
    is_regular = ids.pattern is not None and np.array_equal(
        ids.pattern, np.arange(rows).repeat(slots.count // rows)
    )
    segments = ids.data if is_regular else lists.within(slots, ids.data, [rows], "a segment id")
    if slots.is_prefix and slots.count > 1 and not is_regular:
        in_order = lists.masked(slots, segments, rows)
        pairs = (lists.slice_axis(in_order, 0, start, slots.count - 1) for start in (0, 1))
        wrong = lists.reduce("Any", lists.map("Greater", *pairs), [0])
        lists.require_not(wrong, f"the segment ids of {node.origin.name} are not increasing")
    # A scatter adds its terms one after another, so a long segment would drift, or stall at 2²⁴.
    dtype = items.data.dtype.accumulator if is_regular else items.data.dtype.wider

    def summed(data: Value) -> Value:
        data = lists.masked(slots, lists.cast(data, dtype))
        if is_regular:
            return lists.reduce("Sum", lists.reshape(data, (rows, slots.count // rows, *data.shape[1:])), [1])
        return lists.op("UnsortedSegmentSum", data, segments, lists.ints(rows))

    total = summed(items.data)
    if "Sum" not in node.op:
        counts = lists.map("Maximum", lists.along(summed(slots.mask), 0, total.rank), 1)
        total = lists.map("RealDiv", total, lists.map("Sqrt", counts) if "SqrtN" in node.op else counts)
    total = lists.cast(total, node.output.dtype)
    if is_counted or ids.is_row or node.output.is_static:
        return [total]
    # The result ends with the last segment that has an item.
    length = lists.plus(lists.reduce("Max", lists.masked(slots, lists.cast(segments, INT32), -1), [0]), 1)
    size = lists.vector([length, *total.shape[1:]])
    cut = lists.add(
        "Slice", [total, lists.ints([0] * total.rank), size], [node.output.type], **{OUTSIDE_XLA: True}
    )
    lists.stand_ins_of[cut.output] = Listed(
        lists.shared.setdefault(length, lists.prefix(length, rows)), total
    )
    return [cut.output]


def _most_rows(ids: Listed, value: Value) -> int:
    """A bound on the number of segments; 0 if none is known."""
    if ids.pattern is not None or ids.bounds is not None:
        return int(ids.pattern.max()) + 1 if ids.pattern is not None else int(ids.bounds.max())  # type: ignore[union-attr]
    while value.op in (
        "GatherV2",
        "Reshape",
        "Tile",
        "BroadcastTo",
        "Cast",
        "Squeeze",
        "ExpandDims",
        "Identity",
    ):
        value = value.node.inputs[0]
    if value.op == "Range" and value.is_static and [x.ints() for x in value.node.inputs[::2]] == [[0], [1]]:
        return value.size if isinstance(value.size, int) else 0
    return int(value.contents.max(initial=-1)) + 1 if value.contents is not None else 0
