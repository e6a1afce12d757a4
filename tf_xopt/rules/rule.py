"""What a rule is, and the table of them.

A rule labels each axis of an op's operands and results. Axes with the same label are cut together.
A label that the results carry is free: tiles along it go side by side. One that they lack is
reduced: the rule's combiner merges the tiles' results. An axis labelled None stays whole.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tf_xopt.graph.extents import Extent, Size, UnknownSizeError, fits_int32, has_extents, measured_in, number
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import INT32, INT64, DType, Shape, TensorType
from tf_xopt.rules.regions import IndexMap, Listed, Mirror, Reach, Window
from tf_xopt.rules.traits import Trait, op_names

Label = int
Labels = tuple[Label | None, ...]


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    CONTRACTION = enum.auto()
    REDUCTION = enum.auto()
    TRANSPOSE = enum.auto()
    RESHAPE = enum.auto()
    BROADCAST = enum.auto()
    MOVE = enum.auto()  # any other op that only rearranges or generates elements
    OTHER = enum.auto()


@dataclass(frozen=True, eq=False)
class Positions:
    """What a window covers on one trip: a run from `start`, or those in `listed`."""

    size: Size
    start: Value | None = None
    listed: Value | None = None
    window: Window | None = None

    def all(self, builder: Builder) -> Value:
        """As a vector."""
        if self.start is None:
            assert self.listed is not None
            return self.listed
        return builder.map("AddV2", builder.iota(self.size, self.start.dtype), self.start)


@dataclass
class Tile:
    """One op on one tile: what a rule's hooks are given."""

    builder: Builder
    node: Node
    rule: Rule
    operands: list[Value]
    cuts: Mapping[Label, Positions]
    # From an operand's position and one of its axes to what its tile holds there, or None if that is all.
    read: Callable[[int, int], Positions | None] = lambda operand, axis: None

    def shape(self, result: int = 0) -> Shape:
        sizes: dict[Label | None, Size] = {label: cut.size for label, cut in self.cuts.items()}
        return tuple(map(sizes.get, self.rule.results[result], self.node.outputs[result].shape))

    def cut(self, axis: int) -> Positions | None:
        """Where the first result is cut on this axis, if it is."""
        label = self.rule.results[0][axis]
        return None if label is None else self.cuts.get(label)

    def positions(self, axis: int) -> Value:
        """Each element's index on one axis of the whole result, shaped to broadcast."""
        shape, cut = self.node.output.shape, self.cut(axis)
        dtype = index_type(*shape)
        listed = self.builder.iota(shape[axis], dtype) if cut is None else cut.all(self.builder)
        return self.builder.along(self.builder.cast(listed, dtype), axis % len(shape), len(shape))

    def masked(self, operand: int, filler: float, tile: Value | None = None) -> Value:
        """An operand's tile, or another of its shape, with `filler` wherever it lies beyond the operand."""
        builder, tile = self.builder, tile or self.operands[operand]
        for axis, length in enumerate(self.node.inputs[operand].shape):
            if (cut := self.read(operand, axis)) and cut.window and not cut.window.stays_within(length):
                at = cut.all(builder)
                is_inside = builder.map("Equal", at, builder.clip(at, 0, number(length) - 1))
                tile = builder.select(builder.along(is_inside, axis, tile.rank), tile, filler)
        return tile

    def offset(self, axis: int, operand: int | None = None) -> int:
        """Where the result's tile, or an operand's, starts on an axis when the loop is at unit 0."""
        cut = self.cut(axis) if operand is None else self.read(operand, axis)
        return cut.window.offset if cut and cut.window else 0

    def apply(self, operands: Sequence[Value] | None = None, **changed: Any) -> list[Value]:
        """The op itself, on the tile's operands or on others."""
        node = self.node
        types = [TensorType(value.dtype, self.shape(value.index)) for value in node.outputs]
        inputs = self.operands if operands is None else operands
        return list(self.builder.add(node.op, inputs, types, **{**node.attrs, **changed}).outputs)

    def build(self) -> Sequence[Value]:
        built = self.rule.rebuild(self) if self.rule.rebuild else self.apply()
        return [built] if isinstance(built, Value) else built


def index_type(*extents: Size) -> DType:
    return INT32 if all(map(fits_int32, extents)) else INT64


class Combiner:
    """Reduces along an index one tile at a time, by way of a running state."""

    starts_at_zero = False  # if not, the first tile's state starts it
    is_sum = False  # whether `merge` only adds
    keeps_order = False  # whether `merge` must get the tiles in order, to break ties as the op does
    drifts = False  # whether each merge rounds a running total; if so, `merge` takes states of any precision
    effort = 1  # the time to merge states, against copying them
    merge_copies = 1  # the scratch space of merging, in multiples of the state

    def least_tile(self, node: Node) -> int:
        return 1

    def state_types(self, node: Node) -> list[TensorType]:
        """What `partial` gives."""
        return [value.type for value in node.outputs]

    def passes(self, node: Node, is_compiled: bool) -> list[bool]:
        """For each time that `partial` reduces the tile, whether it applies an elementwise op first."""
        return [False]

    def partial(self, tile: Tile) -> Sequence[Value]:
        return tile.build()

    def merge(self, builder: Builder, node: Node, old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
        """`old` is the state for all positions before those of `new`."""
        raise NotImplementedError

    def finish(self, builder: Builder, node: Node, state: Sequence[Value]) -> list[Value]:
        return [builder.cast(value, result.dtype) for value, result in zip(state, node.outputs)]


@dataclass(frozen=True)
class Rule:
    kind: Kind
    operands: Sequence[Labels]  # operands past the end of this list stay whole
    results: Sequence[Labels]
    flops: Size = 0
    effort: float = 1  # time for each flop, in multiplications
    combiner: Combiner | None = None
    rebuild: Callable[[Tile], Value | Sequence[Value]] | None = None
    # By operand and label, where the op reads other positions than it writes.
    index_maps: Mapping[tuple[int, Label], IndexMap] = field(default_factory=dict)
    conjugated: tuple[bool, ...] = (False, False)
    needs_runs: bool = False  # whether only windows of consecutive positions will do
    # If `rebuild` makes other ops of a tile: their scratch space, in multiples of the largest tile.
    tile_scratch: float | None = None
    # For `Kind.OTHER`: whether a tile may reach past its axis, as no value there can make the op raise.
    may_overreach: bool = False
    # For an op that stands for a whole loop: the time that it takes however small its tile is.
    seconds_per_tile: float = 0

    @cached_property
    def free(self) -> frozenset[Label]:
        return frozenset(label for label in self.results[0] if label is not None)

    @cached_property
    def grains(self) -> Mapping[Label, int]:
        """The labels whose index maps take only runs, each with the step in which such a run must move."""
        grains: dict[Label, int] = {}
        for (_, label), map in self.index_maps.items():
            if isinstance(map, Reach | Mirror):
                grains[label] = math.lcm(grains.get(label, 1), map.grain if isinstance(map, Reach) else 1)
        return grains

    @cached_property
    def reduced(self) -> frozenset[Label]:
        return (
            frozenset(label for labels in self.operands for label in labels if label is not None) - self.free
        )


Describe = Callable[[Node], Rule | None]


class Family(NamedTuple):
    """Ops that share a rule, and how the manual words it."""

    ops: tuple[str, ...]
    splits: str


FAMILIES: list[Family] = []
_TABLE: dict[str, Describe] = {}


def describes(ops: str | Iterable[str], splits: str, *traits: Trait) -> Callable[[Describe], Describe]:
    """Registers a function that gives these ops' rule, or None for a form that it does not cover.

    The ops all get the `traits`. A rule with no `splits` covers only nodes that a pass made, and the
    manual leaves it out.
    """
    names = op_names(ops)
    for trait in traits:
        trait.declare(names)

    def register(describe: Describe) -> Describe:
        if splits:
            FAMILIES.append(Family(names, splits))
        _TABLE.update(dict.fromkeys(names, describe))
        return describe

    return register


def rule_for(node: Node) -> Rule | None:
    """None unless the op is in the table, is pure, and has numeric tensors of known sizes."""
    if node.rule is NotImplemented:
        describe = _TABLE.get(node.op)
        node.rule = _described(node, describe) if describe and node.is_pure else None
    return node.rule


def _described(node: Node, describe: Describe) -> Rule | None:
    is_sized = True
    for value in (*node.inputs, *node.outputs):
        if not (value.is_static and value.type.dtype.is_plain):
            return None
        # An empty operand will do only as a list of axes or the like.
        if not value.nbytes and (value.contents is None or value.node is node or value is node.inputs[0]):
            return None
        is_sized = is_sized and not has_extents(value.type.shape)
    try:
        rule = describe(node)
    except UnknownSizeError:
        return None
    return rule if rule and (is_sized or _holds_for_any_size(node, rule)) else None


def kind_of(node: Node) -> Kind | None:
    rule = rule_for(node)
    return rule.kind if rule else None


def _holds_for_any_size(node: Node, rule: Rule) -> bool:
    """Offsets along an unknown axis cannot be worked out, nor whether it is broadcast against a known one."""
    is_selection = bool(measured_in(node.output.shape))  # a gather reads the same rows however many it lists
    listed = {key for key, map in rule.index_maps.items() if is_selection and isinstance(map, Listed)}
    moved = {label for _, label in rule.index_maps.keys() - listed}
    sizes: dict[Label, Size] = {}
    terms = (*zip(rule.operands, node.inputs), *zip(rule.results, node.outputs))
    for position, (labels, value) in enumerate(terms):
        for label, n in zip(labels, value.shape):
            if (position, label) in listed:
                continue
            if label is None:
                if isinstance(n, Extent) and rule.kind not in (Kind.RESHAPE, Kind.REDUCTION, Kind.OTHER):
                    return False
            elif has_extents([n, sizes.setdefault(label, n)]) and rule.kind is not Kind.RESHAPE:
                is_same = n == sizes[label] and label not in moved
                if not is_same:
                    return False
    return True


def why_no_rule(node: Node) -> str:
    if not node.is_pure and not node.subgraphs:
        return f"{node.op} is stateful or unknown, so it must run once, on whole tensors"
    if not any(node.op in family.ops for family in FAMILIES):
        return f"{node.op} has no rule for running in tiles"
    if not all(value.is_static for value in (*node.inputs, *node.outputs)):
        return f"{node.op} has a size that is unknown before it runs"
    return f"this form of {node.op} has no rule for running in tiles"


def axes(value: Value, whole: Iterable[int] = ()) -> Labels:
    """Labels each axis with its own number, except those that stay whole."""
    rank = value.rank
    skipped = {axis % rank for axis in whole} if rank else ()
    return tuple(None if axis in skipped else axis for axis in range(rank))


def broadcast_labels(shape: Shape, result: Shape) -> Labels:
    """Labels an operand's axes with the result's axis numbers, aligned on the right."""
    offset = len(result) - len(shape)
    return tuple([offset + axis if n == result[offset + axis] else None for axis, n in enumerate(shape)])


def aligned(builder: Builder, x: Value, labels: Labels, wanted: Labels) -> Value:
    """Shaped to broadcast against a value with the `wanted` labels, which include those of its long axes."""
    own = [label for label, n in zip(labels, x.shape) if n != 1]
    sizes = [n for n in x.shape if n != 1]
    moved = builder.transpose(
        builder.reshape(x, sizes), [own.index(label) for label in wanted if label in own]
    )
    return builder.reshape(moved, [sizes[own.index(label)] if label in own else 1 for label in wanted])


def with_shape_operand(position: int) -> Callable[[Tile], Sequence[Value]]:
    """The hook for an op that takes its result's shape as an operand."""

    def rebuild(tile: Tile) -> Sequence[Value]:
        operands = list(tile.operands)
        operands[position] = tile.builder.ints(tile.shape())
        return tile.apply(operands)

    return rebuild
