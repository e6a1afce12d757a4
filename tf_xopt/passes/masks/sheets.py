"""A sheet: the values that share the rows and columns of a masked matrix, and the ops that reduce them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tf_xopt.graph.extents import number
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.passes.algebra.known import Known
from tf_xopt.passes.algebra.search import is_movable
from tf_xopt.rules import Kind, kind_of, rule_for
from tf_xopt.rules.rule import Label, Labels, axes
from tf_xopt.rules.softmax import SOFTMAXES

_MOST_VALUES = 96
_MOST_ROW_VALUES = 32
_POINTWISE = (Kind.ELEMENTWISE, Kind.TRANSPOSE, Kind.RESHAPE, Kind.BROADCAST)
_MERGEABLE = ("Sum", "Mean", "Max", "Min", "Any", "All")

Axes = tuple[int, int]  # of the rows and of the columns


@dataclass
class Sheet:
    seed: Value
    values: dict[Value, Axes] = field(default_factory=dict)  # that are cut into blocks
    masked: list[Value] = field(default_factory=list)  # those of them that come from the seed
    sinks: dict[Node, tuple[Label, Label]] = field(default_factory=dict)  # with their labels for both axes
    # Made from sinks' results row by row, like a loss's gradient. A band computes its own rows of these.
    row_values: set[Value] = field(default_factory=set)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.values[self.seed]
        return number(self.seed.shape[rows]), number(self.seed.shape[columns])

    @property
    def computed(self) -> list[Value]:
        return [value for value in self.values if value.node.inputs]

    @property
    def nodes(self) -> list[Node]:
        return [*(value.node for value in self.computed), *self.sinks]

    def needed_whole(self, graph: Graph) -> list[Value]:
        inside = set(self.nodes)
        read = (x for x in self.masked if x in graph.outputs or not inside.issuperset(graph.consumers[x]))
        return [x for x in read if x.node in inside]


def sheets_in(graph: Graph, known: Known) -> Iterator[list[Sheet]]:
    """Each with its rows along either axis, unless a softmax decides that."""
    seen: set[Value] = set()
    for seed, pattern in known.patterns.items():
        if len(pattern) < 2 or seed in seen or (seed.node.inputs and not is_movable(graph, seed.node)):
            continue
        if seed in known.masks and not any(kind_of(n) is Kind.CONTRACTION for n in graph.consumers[seed]):
            continue
        *_, first, second = sorted(pattern, key=lambda axis: (seed.shape[axis], axis))
        pairs = [(first, second), (second, first)][:: 1 if first < second else -1]
        found = [_grown(graph, known, seed, pair) for pair in pairs]
        seen.update(found[0].values)
        yield [sheet for sheet in found if not any(_is_across_rows(*item) for item in sheet.values.items())]


def labels_of(node: Node) -> tuple[list[Labels], Labels]:
    """Those of its operands and of its result. A softmax keeps its last axis in place too."""
    rule = rule_for(node)
    assert rule is not None
    return (
        ([axes(node.output)], axes(node.output))
        if node.op in SOFTMAXES
        else ([*rule.operands], rule.results[0])
    )


def _is_across_rows(value: Value, pair: Axes) -> bool:
    return value.op in SOFTMAXES and pair[0] == value.rank - 1


def _keeps_axes(graph: Graph, node: Node) -> bool:
    """Whether a block of its result comes from the same block of its operands."""
    if not is_movable(graph, node):
        return False
    kinds = (*_POINTWISE, Kind.CONTRACTION, Kind.REDUCTION)
    return kind_of(node) in kinds or node.op in (*SOFTMAXES, "MatrixBandPart", "BiasAdd")


def _grown(graph: Graph, known: Known, seed: Value, pair: Axes) -> Sheet:
    sheet = Sheet(seed, {seed: pair}, [seed])
    lengths = sheet.shape

    def axes_in(value: Value, labels: Labels, wanted: tuple[Label | None, Label | None]) -> Axes | None:
        if None in wanted or wanted[0] == wanted[1] or any(labels.count(label) != 1 for label in wanted):
            return None
        rows, columns = map(labels.index, wanted)
        return (rows, columns) if (value.shape[rows], value.shape[columns]) == lengths else None

    for value in sheet.masked:
        for node in graph.consumers[value]:
            if not _keeps_axes(graph, node) or node.output in sheet.values or node in sheet.sinks:
                continue
            operands, result = labels_of(node)
            if (position := node.inputs.index(value)) >= len(operands) or not operands[position]:
                continue
            rows, columns = (operands[position][axis] for axis in sheet.values[value])
            if own := axes_in(node.output, result, (rows, columns)):
                if value not in known.masks and len(sheet.masked) < _MOST_VALUES:
                    sheet.values[node.output] = own
                    sheet.masked.append(node.output)
            elif rows is not None and columns is not None and _can_merge(node, rows, columns):
                sheet.sinks[node] = rows, columns

    # What only the sheet reads is computed in blocks too. A value's readers all come before it here.
    inside, returned = set(sheet.nodes), set(graph.outputs)
    pending = sorted(inside, key=graph.positions.__getitem__)
    while pending and len(sheet.values) < 2 * _MOST_VALUES:
        node = pending.pop()
        if not _keeps_axes(graph, node):
            continue
        operands, result = labels_of(node)
        row, column = sheet.sinks.get(node) or (result[axis] for axis in sheet.values[node.output])
        for x, labels in zip(node.inputs, operands):
            is_own = x not in returned and x not in known.masks and inside.issuperset(graph.consumers[x])
            is_new = is_own and x.node not in inside and _keeps_axes(graph, x.node)
            if is_new and (own := axes_in(x, labels, (row, column))):
                sheet.values[x] = own
                inside.add(x.node)
                pending = sorted([*pending, x.node], key=graph.positions.__getitem__)
    sheet.row_values = _row_values(graph, sheet)
    return sheet


def _can_merge(node: Node, row: Label, column: Label) -> bool:
    rule = rule_for(node)
    assert rule is not None
    is_plain = all(term.count(label) <= 1 for term in rule.operands for label in term if label is not None)
    is_known = rule.kind is Kind.CONTRACTION or node.op in _MERGEABLE
    return is_plain and is_known and not rule.reduced.isdisjoint([row, column])


def _row_values(graph: Graph, sheet: Sheet) -> set[Value]:
    found = [node.output for node, (row, _) in sheet.sinks.items() if row in labels_of(node)[1]]
    count = len(found)
    for value in found:
        for node in graph.consumers[value]:
            is_new = kind_of(node) in _POINTWISE and node.output not in (*found, *sheet.values)
            if is_new and is_movable(graph, node) and len(found) < count + _MOST_ROW_VALUES:
                found.append(node.output)
    return set(found[count:])
