"""Builds part of a value from parts of its operands, leaving out what is known to be constant."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence

import numpy as np

from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.memo import Recursion
from tf_xopt.graph.ops import Builder, broadcast_shape
from tf_xopt.graph.types import TensorType
from tf_xopt.passes.algebra import boxes
from tf_xopt.passes.algebra.boxes import Batch, Box, Picked, ranges_of, shape_of
from tf_xopt.passes.algebra.known import SELECTS, Known, in_band
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.elementwise import BROADCASTING, UNARY
from tf_xopt.rules.rule import Label, Positions, Tile, index_type

Part = tuple[Value, Box]
Steps = Generator[Part, Value, Value]
# For each op, the operands that leave the other one as it is, and the number that they must be.
_NEUTRAL = {"Add": ((0, 1), 0), "AddV2": ((0, 1), 0), "Sub": ((1,), 0), "Mul": ((0, 1), 1),
            "LogicalAnd": ((0, 1), 1), "LogicalOr": ((0, 1), 0)}  # fmt: skip


class Parts:
    """A part has its value's rank, and a size of 1 on any axis along which it is seen not to change.

    A value that `is_open` is computed anew for each part, if its op allows that. Any other is read.
    """

    def __init__(self, builder: Builder, known: Known, is_open: Callable[[Value], bool]) -> None:
        self.builder, self.known, self._is_open = builder, known, is_open
        self._of = Recursion(self.steps)

    def of(self, value: Value, box: Box) -> Value:
        return self._of((value, box))

    def in_full(self, value: Value, box: Box) -> Value:
        return self.builder.broadcast(self.of(value, box), shape_of(value, box))

    def steps(self, part: Part) -> Steps:
        value, box = part
        if value.contents is None and (number := self.known.constant(value, box)) is not None:
            return self.filled(number, value)
        node, builder = value.node, self.builder
        operands = boxes.operand_parts(node, box, builder.is_compiled) if self._is_open(value) else None
        if operands is None:
            builder.origin = node.origin
            return boxes.read(builder, value, box)
        if decider := self._decider(node, box, operands):
            return self._with_rank(self.handed_on((yield decider)), value)
        made = []
        for operand in operands:
            made.append((yield operand))
        self.stand_for(node)
        return self._applied(node, box, operands, made)

    def handed_on(self, x: Value) -> Value:
        """An operand that takes the place of its op."""
        return x

    def stand_for(self, node: Node) -> None:
        self.builder.origin, self.builder.device = node.origin, node.device

    def filled(self, number: float, like: Value) -> Value:
        return self.builder.constant(np.full((1,) * like.rank, number), like.dtype)

    def tile(self, node: Node, cuts: Mapping[Label, range | Picked | Batch], operands: list[Value]) -> Tile:
        """For the node's rule. The operands must have their full shapes."""
        rule = rule_for(node)
        assert rule is not None
        positions = {label: self._positions(cut) for label, cut in cuts.items() if not isinstance(cut, Batch)}
        return Tile(self.builder, node, rule, operands, positions)

    def _positions(self, cut: range | Picked) -> Positions:
        if isinstance(cut, Picked):
            return Positions(cut.size)
        builder, dtype = self.builder, index_type(max(cut[0], cut[-1]) + 1)
        if cut.step == 1:
            return Positions(len(cut), builder.constant(cut.start, dtype))
        listed = builder.plus(builder.times(builder.iota(len(cut), dtype), cut.step), cut.start)
        return Positions(len(cut), listed=listed)

    def _decider(self, node: Node, box: Box, operands: Sequence[Part]) -> Part | None:
        """The operand that the op just hands on, in this box."""
        if node.op in SELECTS and (truth := self.known.constant(*operands[0])) is not None:
            return operands[1 if truth else 2]
        if node.op == "MatrixBandPart" and in_band(node, box)[0]:
            return operands[0]
        positions, neutral = _NEUTRAL.get(node.op, ((), 0))
        return next(
            (operands[1 - i] for i in positions if self.known.constant(*operands[i]) == neutral), None
        )

    def _with_rank(self, x: Value, like: Value) -> Value:
        return self.builder.reshape(x, (1,) * (like.rank - x.rank) + x.shape)

    def _applied(self, node: Node, box: Box, operands: Sequence[Part], made: list[Value]) -> Value:
        builder, result, rule = self.builder, node.output, rule_for(node)
        assert rule is not None
        if rule.kind is Kind.ELEMENTWISE:
            shape = broadcast_shape(x.shape for x in made)
            if node.op not in UNARY and node.op not in BROADCASTING:
                made = [builder.broadcast(x, shape) if old.rank else x for x, old in zip(made, node.inputs)]
            return builder.add(node.op, made, [TensorType(result.dtype, shape)], **node.attrs).output
        if rule.kind is Kind.BROADCAST:
            return self._with_rank(made[node.op == "Fill"], result)
        if rule.kind is Kind.TRANSPOSE:
            moved = builder.transpose(made[0], [axis or 0 for axis in rule.results[0]])
            return builder.map("Conj", moved) if rule.conjugated[0] else moved
        if rule.kind is Kind.RESHAPE and _long(node.inputs[0]) == _long(result):
            sizes = iter(m for m, n in zip(made[0].shape, node.inputs[0].shape) if n != 1)
            return builder.reshape(made[0], [1 if n == 1 else next(sizes) for n in result.shape])
        full = [builder.broadcast(x, shape_of(*part)) for x, part in zip(made, operands)]
        if boxes.placements(node):
            return self._placed(node, box, full)
        if rule.kind is Kind.RESHAPE or (node.op in traits.SLICES and len(operands) == 1):
            return builder.reshape(full[0], shape_of(result, box))
        return self.tile(node, boxes.cuts_of(node, box) or {}, full).build()[0]

    def _placed(self, node: Node, box: Box, pieces: list[Value]) -> Value:
        builder, result = self.builder, node.output
        if node.op == "ConcatV2":
            return builder.concat(pieces, boxes.joined_axis(node))
        filler, ranges = node.inputs[2] if node.op == "PadV2" else None, ranges_of(result, box)
        if not (overlap := boxes.placements(node)[0].overlap(ranges)):
            return self._with_rank(filler, result) if filler else self.filled(0, result)
        inside = builder.reshape(pieces[0], shape_of(result, boxes.box_of(result, overlap[1])))
        return builder.pad(inside, margins(overlap[1], ranges), filler)


def margins(inner: Sequence[range], outer: Sequence[range]) -> list[tuple[int, int]]:
    return [(a.start - b.start, b.stop - a.stop) for a, b in zip(inner, outer)]


def is_zero(x: Value) -> bool:
    return x.contents is not None and not x.contents.any()


def _long(value: Value) -> list[object]:
    return [n for n in value.shape if n != 1]
