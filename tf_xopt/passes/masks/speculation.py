"""Takes a softmax to be zero where a mask pushes its scores far down, and checks that when the graph runs.

A mask that is added, as in `scores - 1e9 * mask`, leaves no constant behind, and its entries do carry weight
if the scores are huge or if a row is masked everywhere. So the blocks that are left out get a bound, from
the magnitudes of their operands. Unless the exponential of that is exactly zero beside each row's maximum,
the results are computed again as written.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from tf_xopt.graph.extents import size_of
from tf_xopt.graph.ir import Graph, Value, post_order
from tf_xopt.graph.ops import Builder
from tf_xopt.passes.algebra import boxes
from tf_xopt.passes.algebra.boxes import Box, with_axes
from tf_xopt.passes.algebra.known import Known
from tf_xopt.passes.algebra.parts import Part, Parts
from tf_xopt.passes.masks import uniform
from tf_xopt.passes.masks.layout import Layout
from tf_xopt.passes.masks.sheets import Sheet
from tf_xopt.rules import Kind, kind_of, rule_for, traits

_FAR = 1000  # a mask's entries are at least this large
_DEEPEST = 8  # ops between a mask, or a product, and the softmax
# exp(-x) is zero from here on.
_UNDERFLOW = {"float32": 110, "float64": 750}
_ROUNDING = 1 / 32  # more than the relative error of a few ops, in any precision
_VIEWS = (Kind.TRANSPOSE, Kind.RESHAPE, Kind.BROADCAST)


def hoping(graph: Graph, known: Known) -> Known:
    """What would be known if no masked score carried weight. It serves only to choose blocks."""

    def is_negligible(softmax: Value, box: Box) -> bool:
        def sources(part: Part) -> list[Part]:
            is_open = known.patterns.get(part[0]) and kind_of(part[0].node) in (Kind.ELEMENTWISE, *_VIEWS)
            return (boxes.operand_parts(part[0].node, part[1], True) or []) if is_open else []

        parts = post_order([(softmax.node.inputs[0], box)], sources)
        return any(known.patterns.get(x) and abs(known.constant(x, part) or 0) >= _FAR for x, part in parts)

    return known.assuming(graph, is_negligible)


class Speculation:
    """For one layout of a sheet."""

    def __init__(self, graph: Graph, known: Known, hopeful: Known, sheet: Sheet, layout: Layout) -> None:
        self._sheet = sheet
        # For each softmax and band: the blocks that are left out, and the others.
        self._bands: list[tuple[Value, list[Box], list[Box]]] = []
        for x, (rows, columns) in sheet.values.items():
            for band in layout if x.op == "Softmax" and columns == x.rank - 1 else ():
                blocks = [with_axes(x, {rows: band.rows, columns: run.columns}) for run in band.runs]
                gone = [box for box in blocks if hopeful.constant(x, box) == 0]
                ends = (with_axes(x, {rows: band.rows[end:][:1]}) for end in (0, -1))
                if 0 < len(gone) < len(blocks) and all(hopeful.constant(x, row) != 0 for row in ends):
                    self._bands.append((x, gone, [box for box in blocks if box not in gone]))
        assumed = {(x, box) for x, gone, _ in self._bands for box in gone}
        self.known = known.assuming(graph, lambda x, box: (x, box) in assumed)

    def __bool__(self) -> bool:
        return bool(self._bands)

    def checked(self, parts: Parts, old: Value, new: Value) -> Value:
        """`new` if all that it was made on holds, and else `old` as it was written."""
        sheet, builder = self._sheet, parts.builder

        def is_inside(x: Value) -> bool:
            is_rebuilt = x in sheet.values or x.node in sheet.sinks or x in sheet.row_values
            is_cheap = (self.known.patterns.get(x) and rule_for(x.node)) or x.op == "Const"
            return bool(x.node.is_pure and not x.node.controls and (is_rebuilt or is_cheap))

        cone = post_order([old], lambda x: x.node.inputs if is_inside(x) else ())
        conditions = list(self._conditions(parts, cone))
        if not conditions:
            return new
        operands = [x for x in cone if not is_inside(x)]

        def as_written(inner: Builder, _: Value, *arguments: Value) -> list[Value]:
            values = dict(zip(operands, arguments))
            for x in filter(is_inside, cone):
                values[x] = inner.copy(x.node, [values[y] for y in x.node.inputs]).output
            return [values[old]]

        parts.stand_for(old.node)
        is_wrong = builder.map("LogicalNot", builder.fold("LogicalAnd", conditions))
        return builder.seldom(is_wrong, new, operands, "as_written", as_written)

    def _conditions(self, parts: Parts, cone: Sequence[Value]) -> Iterator[Value]:
        builder = parts.builder
        for softmax, gone, kept in self._bands:
            if softmax not in cone:
                continue
            scores, dtype = softmax.node.inputs[0], softmax.dtype.accumulator
            runs = [builder.cast(parts.of(scores, box), dtype) for box in kept]
            top = builder.fold("Maximum", [uniform.reduced(builder, "Max", x, [x.rank - 1]) for x in runs])
            for box in gone:
                bound = _Bounds(builder, softmax, parts.of(scores, box)).upper
                rounded = [builder.times(bound, 1 + sign * _ROUNDING) for sign in (-1, 1)]
                gap = builder.map("Sub", top, builder.fold("Maximum", rounded))
                yield builder.reduce("All", builder.map("Greater", gap, _UNDERFLOW[dtype]), range(gap.rank))


class _Bounds:
    """Scalars that bound a block, without computing it. They are taken where its operands are smaller."""

    def __init__(self, builder: Builder, softmax: Value, block: Value) -> None:
        self._builder, self._dtype, self._block = builder, softmax.dtype.accumulator, block
        self._made = set(builder.nodes)

    @functools.cached_property
    def upper(self) -> Value:
        return self._upper(self._block, _DEEPEST)

    def _operands(self, x: Value, depth: int, bound: Callable[[Value, int], Value]) -> Iterator[Value]:
        rule = rule_for(x.node)
        return (bound(y, depth - 1) for y in x.node.inputs[: len(rule.operands) if rule else 0])

    def _is_open(self, x: Value, depth: int) -> bool:
        is_float = all(y.dtype.is_float for y in x.node.inputs[:1])
        return bool(depth) and is_float and x.size == self._block.size and x.node in self._made

    def _upper(self, x: Value, depth: int) -> Value:
        builder, node = self._builder, x.node
        if not self._is_open(x, depth):
            return self._largest(x)
        if node.op in ("Add", "AddV2", "AddN"):
            return builder.fold("AddV2", self._operands(x, depth, self._upper))
        if node.op == "Sub":
            terms = node.inputs[0], builder.map("Neg", node.inputs[1])
            return builder.fold("AddV2", [self._upper(y, depth - 1) for y in terms])
        if node.op == "Cast" or kind_of(node) in _VIEWS:
            return self._upper(node.inputs[0], depth - 1)
        sources = post_order([x], lambda y: y.node.inputs if self._is_open(y, depth) else ())
        if not any(
            y.contents is not None and abs(y.contents).max() >= _FAR for y in sources if y.dtype.is_float
        ):
            return self._magnitude(x, depth)
        # The mask is among its sources, so a magnitude would never pass the check.
        operands = sorted(node.inputs, key=lambda y: y.size == 1) if node.op == "Mul" else node.inputs
        if node.op not in ("Mul", "RealDiv") or operands[1].size != 1:
            return self._largest(x)
        factor = builder.cast(builder.reshape(operands[1], ()), self._dtype)
        scaled = builder.map(node.op, self._upper(operands[0], depth - 1), factor)
        return builder.select(builder.map("Greater", factor, 0), scaled, math.inf)

    def _largest(self, x: Value) -> Value:
        return self._builder.reduce("Max", self._builder.cast(x, self._dtype), range(x.rank))

    def _magnitude(self, x: Value, depth: int) -> Value:
        builder, node, rule = self._builder, x.node, rule_for(x.node)
        if rule and self._is_open(x, depth):
            operands = self._operands(x, depth, self._magnitude)
            if node.op == "Tanh":
                return builder.constant(1, self._dtype)
            if node.op in traits.ADDS:
                return builder.fold("AddV2", operands)
            if node.op in ("Cast", "Neg") or rule.kind in _VIEWS:
                return next(operands)
            if node.op == "RealDiv" and node.inputs[1].size == 1:
                return builder.fold("RealDiv", operands)
            if node.op == "Mul" or rule.kind is Kind.CONTRACTION:
                lengths = {k: n for y, term in zip(node.inputs, rule.operands) for k, n in zip(term, y.shape)}
                return builder.times(builder.fold("Mul", operands), size_of(lengths[k] for k in rule.reduced))
        return self._largest(builder.map("Abs", builder.cast(x, self._dtype)))
