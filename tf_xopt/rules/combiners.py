"""How the results of tiles along a reduced index are put together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tf_xopt.graph.extents import number
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import DType, TensorType
from tf_xopt.rules.rule import Combiner, Tile

State = Sequence[Value]


def reduced_axes(node: Node) -> list[int]:
    """The axes that a reduction names in its second operand."""
    return sorted({axis % node.inputs[0].rank for axis in node.inputs[1].ints() or ()})


def _start(tile: Tile, dtype: DType) -> Value:
    [cut] = tile.cuts.values()
    assert cut.start is not None
    return tile.builder.cast(cut.start, dtype)


@dataclass
class Fold(Combiner):
    """Runs the op on each tile and joins the results with `op`, half precision in float32."""

    op: str

    def __post_init__(self) -> None:
        self.starts_at_zero = self.op in ("AddV2", "LogicalOr")
        self.is_sum = self.drifts = self.op == "AddV2"
        self.merge_copies = int(not self.starts_at_zero)

    def state_types(self, node: Node) -> list[TensorType]:
        return [TensorType(node.output.dtype.accumulator, node.output.shape)]

    def passes(self, node: Node, is_compiled: bool) -> list[bool]:
        return [node.output.dtype.is_half]

    def partial(self, tile: Tile) -> State:
        builder, node, dtype = tile.builder, tile.node, tile.node.output.dtype
        if not dtype.is_half:
            return tile.build()
        wide = dtype.accumulator
        operands = [builder.cast(x, wide) if x.dtype == dtype else x for x in tile.operands]
        attrs = {key: wide if attr == dtype else attr for key, attr in node.attrs.items()}
        widened = Node(node.op, node.inputs, attrs, self.state_types(node), is_pure=True)
        return replace(tile, node=widened, operands=operands).build()

    def merge(self, builder: Builder, node: Node, old: State, new: State) -> list[Value]:
        return [builder.map(self.op, old[0], new[0])]


SUM = Fold("AddV2")


@dataclass
class Extreme(Combiner):
    """Joins with the reduction `op`, since Maximum and Minimum can treat NaN differently from it."""

    op: str
    merge_copies = 3

    def merge(self, builder: Builder, node: Node, old: State, new: State) -> list[Value]:
        return [builder.reduce(self.op, builder.stack([old[0], new[0]], 0), [0])]


class Mean(Fold):
    def partial(self, tile: Tile) -> State:
        x = tile.builder.cast(tile.operands[0], tile.node.output.dtype.accumulator)
        return [tile.builder.reduce("Sum", x, reduced_axes(tile.node), tile.node.attrs["keep_dims"])]

    def finish(self, builder: Builder, node: Node, state: State) -> list[Value]:
        count = node.inputs[0].size // node.output.size
        return super().finish(builder, node, [builder.map("RealDiv", state[0], count)])


class Norm(Fold):
    def passes(self, node: Node, is_compiled: bool) -> list[bool]:
        return [True]

    def partial(self, tile: Tile) -> State:
        x = tile.builder.cast(tile.operands[0], tile.node.output.dtype.accumulator)
        squares = tile.builder.map("Square", x)
        return [tile.builder.reduce("Sum", squares, reduced_axes(tile.node), tile.node.attrs["keep_dims"])]

    def finish(self, builder: Builder, node: Node, state: State) -> list[Value]:
        return super().finish(builder, node, [builder.map("Sqrt", state[0])])


class Position(Combiner):
    """ArgMax and ArgMin: the best value so far, and where it was first seen."""

    keeps_order = True

    def state_types(self, node: Node) -> list[TensorType]:
        return [node.output.type, TensorType(node.inputs[0].dtype, node.output.shape)]

    def passes(self, node: Node, is_compiled: bool) -> list[bool]:
        return [False, node.inputs[0].dtype.is_float]

    def partial(self, tile: Tile) -> State:
        builder, x, is_max = tile.builder, tile.operands[0], tile.node.op == "ArgMax"
        [position] = tile.apply()
        if x.dtype.is_float:
            # The op passes over whatever does not beat its starting value, NaN included, where the reduction
            # may return it. XLA starts from an infinity, and the ordinary kernel from the last finite number.
            worst = (np.inf if builder.is_compiled else x.dtype.largest) * (-1 if is_max else 1)
            x = builder.select(builder.map("Greater" if is_max else "Less", x, worst), x, worst)
        best = builder.reduce("Max" if is_max else "Min", x, reduced_axes(tile.node))
        return [builder.map("AddV2", position, _start(tile, position.dtype)), best]

    def merge(self, builder: Builder, node: Node, old: State, new: State) -> list[Value]:
        better = builder.map("Greater" if node.op == "ArgMax" else "Less", new[1], old[1])
        return [builder.select(better, b, a) for a, b in zip(old, new)]


class TopK(Combiner):
    """The best k so far. The op is stable, so with earlier tiles in front, ties keep their order."""

    keeps_order = True
    effort = 300
    merge_copies = 4

    def passes(self, node: Node, is_compiled: bool) -> list[bool]:
        return [node.inputs[0].dtype.is_float and not is_compiled]

    def least_tile(self, node: Node) -> int:
        return number(node.output.shape[-1])

    def partial(self, tile: Tile) -> State:
        builder, (x, k) = tile.builder, tile.operands
        if x.dtype.is_float and not builder.is_compiled:
            # The ordinary kernel fills a heap with a row's first elements, and then passes over NaN.
            # One at the start of a later tile would get into the heap, and keep better elements out.
            [cut] = tile.cuts.values()
            is_first = builder.map("Less", cut.all(builder), tile.node.output.shape[-1])
            x = builder.select(builder.map("LogicalOr", builder.map("Equal", x, x), is_first), x, -np.inf)
        values, positions = tile.apply([x, k], sorted=True)
        return [values, builder.map("AddV2", positions, _start(tile, positions.dtype))]

    def merge(self, builder: Builder, node: Node, old: State, new: State) -> list[Value]:
        last = node.output.rank - 1
        values, chosen = builder.top_k(builder.concat([old[0], new[0]], last), node.output.shape[-1])
        return [values, builder.gather(builder.concat([old[1], new[1]], last), chosen, last, last)]
