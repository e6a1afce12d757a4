"""Finds an axis that runs through a loop's state, and along which no trip mixes one position with another.

The rules of the body's ops, and the way from each result to its parameter, say which axes are one index. If
no op needs that index whole, the loop can run on a tile of it. Each value of the body is then one of three:

- *cut*: it has the axis, and a tile of the loop has a tile of it.
- *summed*: it comes from a sum along the axis by linear ops alone, so the tiles' values add up to it. A
  weight's gradient is of this kind.
- *whole*: every tile has all of it.

A list counts as its items stacked, with time as its first axis. A loop in the body counts as part of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tf_xopt.graph import stacks
from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.extents import number
from tf_xopt.graph.ir import PARAMETER, RESIZES, Graph, Node, Value
from tf_xopt.graph.ops import with_dim
from tf_xopt.graph.trip_counts import is_loop
from tf_xopt.graph.types import VARIANT, Shape, TensorType
from tf_xopt.rules import Kind, Rule, combiners, rule_for, traits
from tf_xopt.rules.rule import Label, Labels, Tile

Axis = tuple[Value, int]
# For each op on a list: the positions of its operands, and of its results, that are a list or an item.
LIST_OPS: Mapping[str, tuple[list[int], list[int]]] = {
    **dict.fromkeys(stacks.BLANK_LISTS, ([], [0])),
    "TensorListGetItem": ([0], [0]),
    "TensorListSetItem": ([0, 2], [0]),
    "TensorListPushBack": ([0, 1], [0]),
    "TensorListPopBack": ([0], [0, 1]),
}
# Beyond those that the traits name: the position of the one operand that the op is linear in.
_LINEAR_IN = {
    **dict.fromkeys(["BiasAddGrad", "GatherV2", "Pad", "ReverseV2", "SplitV", "Tile", "Unpack"], 0),
    **dict.fromkeys(["TensorListGetItem", "TensorListPopBack", "UnsortedSegmentSum"], 0),
    "Split": 1,
    "StridedSliceGrad": 4,
}


@dataclass(frozen=True)
class BatchAxis:
    extent: int  # a value's axis is a multiple of this if a reshape has merged it with a later one
    axes: Mapping[Value, int]  # of the cut values
    labels: Mapping[Node, Label]  # for each op that reads or makes one, the axis in its rule
    summed: frozenset[Value]

    def scale(self, value: Value) -> int:
        """How many positions of a cut value each row of the batch has."""
        return _shape(value)[self.axes[value]] // self.extent

    def tile_shape(self, value: Value, rows: int) -> Shape:
        shape, axis = tuple(_shape(value)), self.axes.get(value)
        return shape if axis is None else with_dim(shape, axis, rows * self.scale(value))

    def unmerged_shape(self, value: Value) -> Shape:
        """With the batch as an axis of its own."""
        shape, axis = tuple(_shape(value)), self.axes.get(value)
        if axis is None or self.scale(value) == 1:
            return shape
        return (*shape[:axis], self.extent, self.scale(value), *shape[axis + 1 :])


def tensor_type(value: Value) -> TensorType:
    return value.type.holds if value.dtype == VARIANT and value.type.holds else value.type


def batch_axis(body: Graph) -> BatchAxis | None:
    """Of several, the first axis of the largest part of the state."""
    nest = _Nest(body)
    if not all(stacks.is_sized(tensor_type(x)) and (x.nbytes or x.op == "Const") for x in nest.values):
        return None
    indices = _Indices(nest)
    for parameter in sorted(body.parameters, key=lambda value: -value.nbytes):
        for axis in range(len(_shape(parameter))):
            if found := indices.as_batch((parameter, axis)):
                return found
    return None


def _shape(value: Value) -> list[int]:
    return [number(n) for n in tensor_type(value).shape or ()]


class _Nest:
    """A body and the loops in it, as one graph."""

    def __init__(self, body: Graph) -> None:
        self.values: list[Value] = []
        self.ops: list[Node] = []  # all but parameters, constants and loops
        self.handed = list(zip(body.outputs, body.parameters))  # from where to where a loop hands its state
        pending = [body]
        while pending:
            for node in pending.pop().nodes:
                self.values += node.outputs
                if is_loop(node):
                    inner, cond = node.attrs["body"], node.attrs["cond"]
                    pending += [inner, cond]
                    self.handed += [
                        *zip(node.inputs, inner.parameters),
                        *zip(inner.outputs, inner.parameters),
                    ]
                    self.handed += [
                        *zip(inner.parameters, node.outputs),
                        *zip(inner.parameters, cond.parameters),
                    ]
                elif node.op not in (PARAMETER, "Const"):
                    self.ops.append(node)


class _Indices:
    """The axes of a body's values, in classes that must be cut together."""

    def __init__(self, nest: _Nest) -> None:
        self._nest = nest
        self._classes: DisjointSets[Axis] = DisjointSets()
        self._whole: list[Axis] = []
        self._labelled: list[tuple[Node, Label, Axis]] = []
        self._tried: set[Axis] = set()
        for node in nest.ops:
            self._add(node, rule_in_loop(node))
        for source, target in nest.handed:
            for axis in range(len(_shape(target))):
                self._classes.join((source, axis), (target, axis))

    def _add(self, node: Node, rule: Rule | None) -> None:
        operands: Sequence[Labels] = [*(rule.operands if rule else ()), *[()] * len(node.inputs)]
        results: Sequence[Labels] = rule.results if rule else [()] * len(node.outputs)
        moved = {label for _, label in rule.index_maps} if rule else set()
        by_label: dict[Label, list[Axis]] = defaultdict(list)
        for value, labels in (*zip(node.inputs, operands), *zip(node.outputs, results)):
            for axis in range(len(_shape(value))):
                label = labels[axis] if labels else None
                if label is None or label in moved:
                    self._whole.append((value, axis))
                else:
                    by_label[label].append((value, axis))
        for label, (first, *others) in by_label.items():
            self._labelled.append((node, label, first))
            for other in others:
                self._classes.join(first, other)

    def as_batch(self, member: Axis) -> BatchAxis | None:
        """None also if its class has been asked for before."""
        find, values = self._classes.find, self._nest.values
        if (root := find(member)) in self._tried:
            return None
        self._tried.add(root)
        cut = [(x, axis) for x in values for axis in range(len(_shape(x))) if find((x, axis)) == root]
        labelled = [(node, label) for node, label, axis in self._labelled if find(axis) == root]
        axes, labels, extent = dict(cut), dict(labelled), math.gcd(*(_shape(x)[axis] for x, axis in cut))
        if (
            extent < 2
            or len(axes) < len(cut)
            or len(labels) < len(labelled)
            or root in map(find, self._whole)
        ):
            return None
        summed = _summed_values(self._nest, axes, labels)
        return None if summed is None else BatchAxis(extent, axes, labels, summed)


def _summed_values(
    nest: _Nest, axes: Mapping[Value, int], labels: Mapping[Node, Label]
) -> frozenset[Value] | None:
    """None if a trip needs a finished reduction along the axis."""
    reducing = [node for node in labels if axes.keys().isdisjoint(node.outputs)]
    if not all(_adds_up(node) for node in reducing):
        return None
    following = defaultdict(list)
    for source, target in (*nest.handed, *((x, y) for n in nest.ops for x in n.inputs for y in n.outputs)):
        following[source].append(target)
    summed = {value for node in reducing for value in node.outputs}
    pending = list(summed)
    while pending:
        fresh = set(following[pending.pop()]) - summed
        summed |= fresh
        pending += fresh
    readers = (node for node in nest.ops if not summed.isdisjoint(node.inputs))
    sources = (source for source, target in nest.handed if target in summed)
    is_linear = all(node not in labels and _is_linear(node, summed) for node in readers)
    return frozenset(summed) if is_linear and all(x in summed or _is_zeros(x) for x in sources) else None


def _adds_up(node: Node) -> bool:
    rule = rule_for(node)
    return rule is not None and (rule.combiner is combiners.SUM or isinstance(rule.combiner, combiners.Mean))


def _is_linear(node: Node, summed: set[Value]) -> bool:
    """In the summed operands, taken together."""
    op, positions = node.op, [i for i, x in enumerate(node.inputs) if x in summed]
    if terms := _terms(node):
        return terms.issuperset(positions) and all(i in positions or _is_zeros(node.inputs[i]) for i in terms)
    rule = rule_in_loop(node)
    if rule is None or len(positions) > 1 or not all(tensor_type(x).dtype.is_inexact for x in node.outputs):
        return False
    if op == "Mul" or (rule.kind is Kind.CONTRACTION and op in traits.PRODUCT):
        return True
    only_moves = op in traits.KEEPS_MAGNITUDES or op in traits.SLICES
    return positions[0] == (0 if only_moves else _LINEAR_IN.get(op, traits.LINEAR_IN.get(op)))


def _terms(node: Node) -> set[int]:
    """For an op that adds, joins or chooses among its operands, their positions."""
    if node.op in ("TensorListSetItem", "TensorListPushBack"):
        return set(LIST_OPS[node.op][0])
    if node.op in ("Select", "SelectV2"):
        return {1, 2}
    is_sum = node.op in traits.ADDS or node.op in traits.JOINS
    return set(range(len(node.inputs) - (node.op == "ConcatV2"))) if is_sum else set()


def _is_zeros(value: Value) -> bool:
    while value.op == "BroadcastTo":
        value = value.node.inputs[0]
    return value.op in ("ZerosLike", *stacks.BLANK_LISTS) or (
        value.contents is not None and not value.contents.any()
    )


def rule_in_loop(node: Node) -> Rule | None:
    """Also for the ops that pick out one step of time, which have no rule elsewhere."""
    if node.op in LIST_OPS and not node.attrs.get(RESIZES):
        return _list_rule(node)
    if node.op in ("StridedSlice", "StridedSliceGrad") and not rule_for(node):
        return _moving_slice_rule(node)
    rule = rule_for(node)
    if rule and node.op == "GatherV2" and rule.index_maps:  # every tile reads from the whole table
        table = tuple(None if (0, label) in rule.index_maps else label for label in rule.operands[0])
        return replace(rule, operands=[table, *rule.operands[1:]], index_maps={}, rebuild=None)
    return rule


def _list_rule(node: Node) -> Rule:
    def labels(values: Sequence[Value], positions: list[int]) -> Iterator[Labels]:
        for position, value in enumerate(values):
            time = (None,) * (value.dtype == VARIANT)
            yield (*time, *range(len(_shape(value)) - len(time))) if position in positions else ()

    operands, results = LIST_OPS[node.op]
    return Rule(Kind.MOVE, [*labels(node.inputs, operands)], [*labels(node.outputs, results)])


def _moving_slice_rule(node: Node) -> Rule | None:
    """For a slice with computed bounds, or its gradient: the axes that the masks have it take whole."""
    is_gradient = node.op == "StridedSliceGrad"
    whole, part = (node.output, node.inputs[4]) if is_gradient else (node.inputs[0], node.output)
    if (steps := node.inputs[3].ints()) is None:
        return None

    def marked(mask: str, i: int) -> bool:
        return bool(node.attrs[f"{mask}_mask"] >> i & 1)

    named = sum(not marked("ellipsis", i) and not marked("new_axis", i) for i in range(len(steps)))
    of_whole: list[Label | None] = []
    of_part: list[Label | None] = []

    def take(count: int, is_whole: bool = True) -> None:
        labels = [len(of_whole) + i if is_whole else None for i in range(count)]
        of_whole.extend(labels)
        of_part.extend(labels)

    for i, step in enumerate(steps):
        if marked("ellipsis", i):
            take(whole.rank - named)
        elif marked("new_axis", i):
            of_part.append(None)
        elif marked("shrink_axis", i):
            of_whole.append(None)
        else:
            take(1, marked("begin", i) and marked("end", i) and step == 1)
    take(whole.rank - len(of_whole))
    if len(of_part) != part.rank:
        return None
    if not is_gradient:
        return Rule(Kind.MOVE, [tuple(of_whole)], [tuple(of_part)])

    def rebuild(tile: Tile) -> Sequence[Value]:
        return tile.apply([tile.builder.constant(tile.shape(), node.inputs[0].dtype), *tile.operands[1:]])

    return Rule(Kind.MOVE, [(), (), (), (), tuple(of_part)], [tuple(of_whole)], rebuild=rebuild)
