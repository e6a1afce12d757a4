"""Finds the loops in which each trip reads and writes only its own row, and otherwise only adds to totals.

Such are `tf.map_fn`, the loops that `tf.vectorized_map` falls back on, and the gradients of both, which go
through the rows from last to first.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import PARAMETER, Graph, Node, Value, invariant_operands, post_order
from tf_xopt.graph.loops import is_users_loop
from tf_xopt.graph.trip_counts import counters
from tf_xopt.graph.types import VARIANT
from tf_xopt.rules import Kind, kind_of

_ADDITIONS = ("Add", "AddV2", "AddN")


@dataclass
class Update:
    """How a part of the state changes, by values of the loop's body."""

    rows: list[Value] = field(default_factory=list)  # their sum is this trip's row
    terms: list[Value] = field(default_factory=list)  # each is added to the whole


@dataclass
class RowLoop:
    """A loop as a map over rows."""

    rows: Size
    is_reversed: bool = False  # whether the first trip has the last row
    # Values of the body that are a trip's row of something, each with that: a tensor or a list outside.
    reads: dict[Value, Value] = field(default_factory=dict)
    # Items that a trip reads from a list after it has set them, each with what it set.
    read_back: dict[Value, Value] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)  # of the counters, by position
    updates: dict[int, Update] = field(default_factory=dict)  # by position, for the results that are read
    used: list[Value] = field(default_factory=list)  # what the updates need: reads, counters and invariants


class _Dependent(Exception):
    """The loop is not known to be a map."""


def row_loops(graph: Graph) -> dict[Node, RowLoop]:
    """Those of this very graph. A list that one reads is blank, or was made from a tensor or by another."""
    found: dict[Node, RowLoop] = {}
    for node in graph.nodes:
        if is_users_loop(node) and node.is_pure:
            try:
                found[node] = _Analysis(graph, node, found).result
            except _Dependent:
                continue
    return found


def behind_loops(value: Value) -> Value:
    """What a value was before loops handed it on."""
    while is_users_loop(value.node) and value.index in invariant_operands(value.node):
        value = value.node.inputs[value.index]
    return value


def size_in(value: Value, earlier: Mapping[Node, RowLoop]) -> Size | None:
    """What an integer scalar holds, if that is known. It may be where an earlier loop's counter ended."""
    value = behind_loops(value)
    while kind_of(value.node) is Kind.RESHAPE and value.contents is None:
        value = value.node.inputs[0]
    if (loop := earlier.get(value.node)) and loop.steps.get(value.index) == 1:
        return loop.rows if value.node.inputs[value.index].ints() == [0] else None
    held = (value.extents or value.ints() or ()) if value.dtype.is_integer else ()
    return held[0] if len(held) == 1 else None


class _Analysis:
    """Raises _Dependent at the first thing that does not fit."""

    def __init__(self, graph: Graph, loop: Node, earlier: Mapping[Node, RowLoop]) -> None:
        self._loop, self._earlier, self._body = loop, earlier, loop.attrs["body"]
        self._positions = {parameter: i for i, parameter in enumerate(self._body.parameters)}
        self._fixed, self._steps = set(invariant_operands(loop)), counters(loop)
        self._starts = {i: size_in(loop.inputs[i], earlier) for i in self._steps}
        self._directions: set[bool] = set()  # for each access to a row, whether it goes from last to first
        self.result = result = RowLoop(self._trips(), steps=self._steps)
        for value in loop.outputs:
            is_read = graph.consumers[value] or value in graph.outputs
            if is_read and value.index not in self._fixed and value.index not in self._steps:
                result.updates[value.index] = self._update(value.index)
        made = [value for update in result.updates.values() for value in (*update.rows, *update.terms)]
        needed = post_order(made, self._operands)
        result.used = [x for x in needed if x in result.reads or (x.op == PARAMETER and x.contents is None)]
        is_plain = all(x.dtype.is_plain and x.nbytes for x in (*made, *result.used))
        is_plain = is_plain and all(x.is_static for x in needed)
        is_carried = any(
            x.op == PARAMETER and self._positions[x] not in {*self._fixed, *self._steps} for x in result.used
        )
        if not made or not is_plain or is_carried or len(self._directions) > 1:
            raise _Dependent
        result.is_reversed = True in self._directions

    def _trips(self) -> Size:
        """The condition must be that counters from zero are below limits."""
        cond, limits = self._loop.attrs["cond"], []
        positions = {parameter: i for i, parameter in enumerate(cond.parameters)}
        for test in post_order(cond.outputs, lambda x: x.node.inputs if x.op == "LogicalAnd" else ()):
            if test.op == "LogicalAnd":
                continue
            if test.op != "Less":
                raise _Dependent
            counter, limit = test.node.inputs
            if positions.get(limit) in self._fixed:
                limit = self._loop.inputs[positions[limit]]
            position = positions.get(counter, -1)
            if self._steps.get(position) != 1 or self._starts[position] != 0:
                raise _Dependent
            limits.append(size_in(limit, self._earlier))
        known = [limit for limit in limits if limit is not None]
        is_certain = len(set(known)) == 1 or all(isinstance(limit, int) for limit in known)
        if len(known) < len(limits) or not is_certain or min(known) < 2:
            raise _Dependent
        return min(known)

    def _is_own_row(self, index: Value) -> bool:
        """Whether the trips have each row once, in order or in reverse."""
        shift = 0
        while index.op in ("Add", "AddV2", "Sub") and index.node.inputs[1].contents is not None:
            shift += sum(index.node.inputs[1].ints() or ()) * (-1 if index.op == "Sub" else 1)
            index = index.node.inputs[0]
        position = self._positions.get(index, -1)
        form = self._steps.get(position), self._starts.get(position), shift
        if form not in ((1, 0, 0), (-1, self.result.rows, -1)):
            return False
        self._directions.add(form[0] == -1)
        return True

    def _is_row_slice(self, node: Node, whole: Value, row: Value) -> bool:
        """For a StridedSlice or its gradient: whether it is whole[i]."""
        begin, strides, attrs = node.inputs[1], node.inputs[3].ints(), node.attrs
        is_first_index = (
            attrs["shrink_axis_mask"] & 1 and not (attrs["ellipsis_mask"] | attrs["new_axis_mask"]) & 1
        )
        if not (is_first_index and whole.is_static and row.is_static and begin.op == "Pack"):
            return False
        is_whole_row = whole.shape == (self.result.rows, *row.shape) and set(strides or ()) == {1}
        return is_whole_row and self._is_own_row(begin.node.inputs[0])

    def _operands(self, value: Value) -> tuple[Value, ...]:
        """Those that the body computes the value from, which are none if it is a row of something."""
        node = value.node
        if (
            node.op == "TensorListGetItem"
            and self._sets_own_row(node.inputs[0])
            and self._is_own_row(node.inputs[1])
        ):
            written = self.result.read_back[value] = node.inputs[0].node.inputs[2]
            return (written,)
        if node.op != PARAMETER and (source := self._source(value)):
            self.result.reads[value] = source
            return ()
        return node.inputs

    def _source(self, row: Value) -> Value | None:
        node = row.node
        position = self._positions.get(node.inputs[0]) if node.inputs else None
        if position is None:
            return None
        state, handed_on = node.inputs[0], self._body.outputs[position]
        source, is_fixed = behind_loops(self._loop.inputs[position]), position in self._fixed
        if node.op == "StridedSlice":
            return source if is_fixed and source.is_static and self._is_row_slice(node, source, row) else None
        if node.op == "GatherV2":
            is_row = node.inputs[2].ints() == [0] and source.type.shape == (
                self.result.rows,
                *(row.type.shape or ()),
            )
            return source if is_fixed and is_row and self._is_own_row(node.inputs[1]) else None
        if node.op == "TensorListPopBack" and row.index == 1 and handed_on is node.output:
            self._directions.add(True)
            return source if self._holds_rows(source, row) else None
        is_item = node.op == "TensorListGetItem" and self._is_own_row(node.inputs[1])
        is_as_given = is_item and (is_fixed or self._before_own_rows(handed_on) is state)
        return source if is_as_given and self._holds_rows(source, row) else None

    def _holds_rows(self, items: Value, row: Value) -> bool:
        """Whether a list has an item like this for each row, and is known as a tensor."""
        if loop := self._earlier.get(items.node):
            update = loop.updates.get(items.index)
            return bool(update and loop.rows == self.result.rows and update.rows[0].type == row.type)
        if items.op == "TensorListReserve":  # its items read as zeros
            return self._length(items) == self.result.rows
        wanted = row.type._replace(shape=(self.result.rows, *(row.type.shape or ())))
        return items.op == "TensorListFromTensor" and items.node.inputs[0].type == wanted

    def _sets_own_row(self, items: Value) -> bool:
        return items.op == "TensorListSetItem" and self._is_own_row(items.node.inputs[1])

    def _before_own_rows(self, items: Value) -> Value:
        """A list as it was before the trip set its own item, however often."""
        while self._sets_own_row(items):
            items = items.node.inputs[0]
        return items

    def _length(self, items: Value) -> Size | None:
        items = behind_loops(items)
        if items.op == "TensorListReserve":
            return size_in(items.node.inputs[1], self._earlier)
        if loop := self._earlier.get(items.node):
            return loop.rows
        shape = items.node.inputs[0].type.shape if items.op == "TensorListFromTensor" else None
        return shape[0] if shape else None

    def _update(self, position: int) -> Update:
        state, result = self._body.parameters[position], self._body.outputs[position]
        node, start = result.node, self._loop.inputs[position]
        if node.op == "TensorListPushBack" and node.inputs[0] is state and start.op == "EmptyTensorList":
            self._directions.add(False)
            return Update([node.inputs[1]])
        if state.dtype == VARIANT:
            if self._length(start) != self.result.rows or self._before_own_rows(result) is not state:
                raise _Dependent
            return Update([node.inputs[2]])
        is_alike = all(x.type == start.type for x in node.inputs)
        if node.op not in _ADDITIONS or node.inputs.count(state) != 1 or not is_alike:
            raise _Dependent
        update = Update()
        for term in (x for x in node.inputs if x is not state):
            if term.op == "StridedSliceGrad" and self._is_row_slice(term.node, term, term.node.inputs[4]):
                update.rows.append(term.node.inputs[4])
            else:
                update.terms.append(term)
        return update
