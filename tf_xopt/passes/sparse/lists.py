"""Lists of unknown length, held as a fixed number of slots and a mask."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_xopt.graph.attributes import Literal, ShapeAttr
from tf_xopt.graph.extents import Bounded, has_extents, number
from tf_xopt.graph.ir import OUTSIDE_XLA, Graph, Node, Value
from tf_xopt.graph.ops import with_dim
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.graph.types import BOOL, INT32, INT64, TensorType


@dataclass(eq=False)
class Slots:
    """Which slots hold the items of a list. Lists of one length share these."""

    mask: Value
    is_prefix: bool = False  # the items come first
    is_ordered: bool = True  # the items lie in the list's own order
    has_repeats: bool = False  # an item may stand in several slots, as those of Unique do

    @property
    def count(self) -> int:
        return number(self.mask.size)


@dataclass
class Listed:
    slots: Slots
    data: Value  # a row for each slot; those outside the mask hold anything
    pattern: np.ndarray | None = None  # the data, if it is known before running
    bounds: np.ndarray | None = None  # for sparse indices, the dense size along each, as a single row
    # Set if the items are positions in another list, each that of its own slot there. `data` is then unused.
    positions_in: Slots | None = None
    is_row: bool = False  # the items, or their first column, name every row up to the bound


class Lists(Rewriter):
    """A rewriter that knows the stand-ins of its new values."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.stand_ins_of: dict[Value, Listed] = {}
        self.shapes: dict[Value, np.ndarray] = {}  # with a mark below -1 for each list's length
        self.marked: list[Slots] = []
        self.shared: dict[Hashable, Any] = {}
        self.asserted: list[Node] = []
        self._checks: list[tuple[Value, str]] = []
        for value in self.parameters:
            if value.type.shape and isinstance(bound := value.shape[0], Bounded):
                self._pad_argument(value, bound)

    def _pad_argument(self, value: Value, bound: Bounded) -> None:
        if not value.dtype.is_plain:
            return
        if bound not in self.shared:
            self.shared[bound] = self.prefix(self.length(value), bound.most)
        is_indices = (
            value.rank == 2 and bound.dense_shape is not None and len(bound.dense_shape) == value.shape[1]
        )
        bounds = np.array([bound.dense_shape]) if is_indices else None
        self.stand_ins_of[value] = Listed(self.shared[bound], self._padded(value, bound.most), bounds=bounds)

    def prefix(self, length: Value, count: int) -> Slots:
        return Slots(self.map("Less", self.iota(count), self.cast(length, INT32)), is_prefix=True)

    def length(self, value: Value) -> Value:
        return self.reshape(self.slice_axis(self.op("Shape", value), 0, 0, 1), ())

    def _padded(self, value: Value, count: int) -> Value:
        margins = self.vector([0, self.map("Sub", count, self.length(value)), *[0] * (2 * value.rank - 2)])
        type = TensorType(value.dtype, with_dim(value.shape, 0, count))
        padded = self.add(
            "Pad", [value, self.reshape(margins, (value.rank, 2))], [type], **{OUTSIDE_XLA: True}
        )
        return self.add("EnsureShape", padded.outputs, [type], shape=ShapeAttr.of(type.shape)).output

    def listed(self, value: Value) -> Listed | None:
        """A value's stand-in. One of known length stands for itself."""
        is_sized = value.is_static and value.rank and value.shape[0] and not has_extents(value.shape)
        if value in self.stand_ins_of or not is_sized:
            return self.stand_ins_of.get(value)
        full = ("full", value.shape[0])
        if full not in self.shared:
            self.shared[full] = Slots(
                self.broadcast(self.constant(True, BOOL), value.shape[:1]), is_prefix=True
            )
        return Listed(self.shared[full], value, value.contents)

    def aligned(self, *values: Value) -> list[Listed] | None:
        """Stand-ins on the same slots, for values that the op requires to have one length."""
        known = [self.listed(value) for value in values]
        slots = next((listed.slots for listed in known if listed), None)
        if slots is None or slots.has_repeats:
            return None
        results = [
            a if a and a.slots is slots else self._spread(value, slots) for a, value in zip(known, values)
        ]
        return None if None in results else results  # type: ignore[return-value]

    def _spread(self, value: Value, slots: Slots) -> Listed | None:
        """Takes a list that was computed as written into these slots."""
        if (
            not slots.is_ordered
            or not value.type.shape
            or not TensorType(value.dtype, value.shape[1:]).is_static
        ):
            return None
        held = self.cast(slots.mask, INT32)
        wrong = self.map("NotEqual", self.length(value), self.reduce("Sum", held, [0]))
        self.require_not(wrong, f"the operands of {self.origin.name} differ in length")
        data = self._padded(value, slots.count)
        if not slots.is_prefix:
            data = self.gather(data, self.op("Cumsum", held, self.ints(0), exclusive=True), 0)
        return Listed(slots, data)

    def masked(self, slots: Slots, data: Value, filler: Value | float = 0) -> Value:
        return self.select(self.along(slots.mask, 0, data.rank), data, filler)

    def within(self, slots: Slots, positions: Value, sizes: Sequence[int], what: str) -> Value:
        """Positions that are safe to use. One that was not, in a slot that counts, raises an error."""
        high = self.constant([n - 1 for n in sizes] if len(sizes) > 1 else sizes[0] - 1, INT64)
        wide = self.cast(positions, INT64)
        safe = self.map("Minimum", self.map("Maximum", wide, 0), high)
        wrong = self.map("LogicalAnd", self.along(slots.mask, 0, wide.rank), self.map("NotEqual", safe, wide))
        limit = ", ".join(map(str, sizes))
        self.require_not(
            self.reduce("Any", wrong, range(wrong.rank)),
            f"{what} of {self.origin.name} is not in [0, {limit})",
        )
        return safe

    def require_not(self, wrong: Value, message: str) -> None:
        self._checks.append((wrong, message))

    def flush_checks(self) -> list[Node]:
        """One assertion for all so far. XLA would drop it, and each op outside XLA costs time."""
        if not self._checks:
            return []
        outer, self.controls = self.controls, ()
        flags, messages = zip(*self._checks)
        wrong = self.stack(flags, 0)
        first = self.op("ArgMax", self.cast(wrong, INT32), self.ints(0))
        texts = self.literal(Literal.of_text(messages))
        is_sound = self.map("LogicalNot", self.reduce("Any", wrong, [0]))
        self.asserted.append(
            self.add("Assert", [is_sound, self.gather(texts, first, 0)], [], **{OUTSIDE_XLA: True})
        )
        self._checks, self.controls = [], outer
        return self.asserted[-1:]
