"""Builds a sheet's results block by block.

In a blank block the values do not change along a row, so they are single columns. Those still count: a
row that is masked everywhere has all of its weight there, as in stock.
"""

from __future__ import annotations

from collections.abc import Sequence

from tf_xopt.graph.extents import number
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder, with_dim
from tf_xopt.passes.algebra import boxes
from tf_xopt.passes.algebra.boxes import Box, shape_of, with_axes
from tf_xopt.passes.algebra.known import Known
from tf_xopt.passes.algebra.parts import Part, Parts, Steps, is_zero
from tf_xopt.passes.masks import uniform
from tf_xopt.passes.masks.layout import Band, Layout, Run
from tf_xopt.passes.masks.sheets import Sheet
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.rule import Label
from tf_xopt.rules.softmax import SOFTMAXES


class Bands(Parts):
    def __init__(self, builder: Builder, known: Known, sheet: Sheet, layout: Layout) -> None:
        def is_open(value: Value) -> bool:
            return value in sheet.values or value in sheet.row_values or bool(known.patterns.get(value))

        super().__init__(builder, known, is_open)
        self._sheet, self._layout = sheet, layout
        self._has_extremum = any(node.op in (*SOFTMAXES, "Max", "Min") for node in sheet.nodes)
        self.multiplies_blanks = False  # whether a product was left with the whole of a blank block

    def whole(self, value: Value) -> Value:
        """A sink's result, or one of the sheet's values put together."""
        if value.node in self._sheet.sinks:
            return self.in_full(value, boxes.everything(value))
        rows, columns = self._sheet.values[value]
        strips = [
            [
                self.in_full(value, with_axes(value, {rows: band.rows, columns: run.columns}))
                for run in band.runs
            ]
            for band in self._layout
        ]
        self.stand_for(value.node)
        return self.builder.concat([self.builder.concat(strip, columns) for strip in strips], rows)

    def steps(self, part: Part) -> Steps:
        value, box = part
        if value.node in self._sheet.sinks:
            return (yield from self._of_sink(value.node, box))
        if value.op in SOFTMAXES and value in self._sheet.values and box[-1]:
            return (yield from self._of_softmax(value, box))
        return (yield from super().steps(part))

    def handed_on(self, x: Value) -> Value:
        """A mask has its scores rounded, so that the largest of them cancels its maximum exactly."""
        is_rounded = self._has_extremum and self.builder.is_compiled and x.dtype.is_float
        return self.builder.rounded(x) if is_rounded and x.contents is None else x

    def _band_of(self, rows: object) -> Band | None:
        return next(
            (band for band in self._layout if band.rows == (rows or range(self._sheet.shape[0]))), None
        )

    def _of_sink(self, node: Node, box: Box) -> Steps:
        result, rule, (row, _) = node.output, rule_for(node), self._sheet.sinks[node]
        assert rule is not None
        axis = rule.results[0].index(row) if row in rule.free else None
        band = None if axis is None else self._band_of(box[axis])
        own = with_axes(result, {axis: band.rows} if band and axis is not None else {})
        if box != own:
            made = self.builder.broadcast((yield result, own), shape_of(result, own))
            return boxes.read(self.builder, made, boxes.relative(box, own) or ())
        if band:
            return self._finished(node, (yield from self._of_band(node, band)))
        pieces = []
        for band in self._layout:
            if axis is None:
                pieces.append((yield from self._of_band(node, band)))
            else:
                pieces.append((yield result, with_axes(result, {axis: band.rows})))
        self.stand_for(node)
        if axis is None:
            return self._finished(node, self._merged(node, pieces))
        return self._joined(result, boxes.everything(result), axis, pieces, [b.rows for b in self._layout])

    def _of_band(self, node: Node, band: Band) -> Steps:
        """Where it is yet to be merged with others, it is in the type in which they are added up."""
        rule, (row, column) = rule_for(node), self._sheet.sinks[node]
        assert rule is not None
        pieces = []
        for run in band.runs:
            pieces.append((yield from self._of_block(node, {row: band.rows, column: run.columns}, run)))
        self.stand_for(node)
        if column not in rule.free:
            return self._merged(node, pieces)
        box = boxes.box_of(node.output, [band.rows if label == row else None for label in rule.results[0]])
        axis = rule.results[0].index(column)
        return self._joined(node.output, box, axis, pieces, [run.columns for run in band.runs])

    def _of_block(self, node: Node, cuts: dict[Label, range], run: Run) -> Steps:
        builder, rule, result = self.builder, rule_for(node), node.output
        assert rule is not None
        parts = (boxes.mapped_parts(node, {**cuts}) or [])[: len(rule.operands)]
        is_sum = rule.kind is Kind.CONTRACTION or node.op in ("Sum", "Mean")
        if is_sum and any(self.known.constant(*part) == 0 for part in parts):
            return self.filled(0, result)
        operands = []
        for part in parts:
            operands.append((yield part))
        self.stand_for(node)
        if is_sum and self._is_merged(node):
            operands = [builder.cast(x, x.dtype.accumulator) for x in operands]
        shapes = [shape_of(*part) for part in parts]
        if run.is_blank and rule.kind is Kind.CONTRACTION:
            matrices = [
                x.shape[axis]
                for x, (old, _) in zip(operands, parts)
                for axis in self._sheet.values.get(old, ())
            ]
            self.multiplies_blanks |= bool(matrices) and 1 not in matrices
        if is_sum:
            return uniform.contracted(builder, node, operands, shapes, run.is_blank)
        gone = [axis for axis, label in enumerate(rule.operands[0]) if label in rule.reduced]
        return builder.reduce(node.op, operands[0], gone, node.attrs["keep_dims"])

    def _is_merged(self, node: Node) -> bool:
        """Whether the block's result is one of several terms, aside from those of blank blocks."""
        rule, (row, _) = rule_for(node), self._sheet.sinks[node]
        assert rule is not None
        is_one_run = all(sum(not run.is_blank for run in band.runs) <= 1 for band in self._layout)
        return node.op == "Mean" or row in rule.reduced or not is_one_run

    def _merged(self, node: Node, pieces: Sequence[Value]) -> Value:
        builder, op = self.builder, traits.REDUCES_WITH.get(node.op, "AddV2")
        if op == "AddV2":
            terms = [x for x in pieces if not is_zero(x)] or pieces[:1]
            return (
                builder.fold(op, [builder.cast(x, x.dtype.accumulator) for x in terms])
                if terms[1:]
                else terms[0]
            )
        shape = uniform.common_shape(pieces)
        # Maximum and Minimum can treat NaN otherwise than the reductions.
        return builder.reduce(node.op, builder.stack([builder.broadcast(x, shape) for x in pieces], 0), [0])

    def _finished(self, node: Node, total: Value) -> Value:
        builder = self.builder
        if node.op == "Mean":
            total = builder.map("RealDiv", total, node.inputs[0].size // node.output.size)
        return builder.cast(total, node.output.dtype)

    def _joined(
        self, value: Value, box: Box, axis: int, pieces: Sequence[Value], runs: Sequence[range]
    ) -> Value:
        builder, shape = self.builder, shape_of(value, box)
        dtype = max((x.dtype for x in pieces), key=lambda dtype: dtype.size)
        full = [
            builder.broadcast(builder.cast(x, dtype), with_dim(shape, axis, len(r)))
            for x, r in zip(pieces, runs)
        ]
        filled = [i for i, x in enumerate(pieces) if not is_zero(x)]
        if len(filled) != 1:
            return builder.concat(full, axis) if filled else pieces[0]
        run, length = runs[filled[0]], number(shape[axis])
        margins = [(run.start, length - run.stop) if a == axis else (0, 0) for a in range(value.rank)]
        return builder.pad(full[filled[0]], margins)

    def _of_softmax(self, value: Value, box: Box) -> Steps:
        builder, node, last = self.builder, value.node, value.rank - 1
        rows, columns = self._sheet.values[value]
        band = self._band_of(box[rows])
        if columns != last or not band or all(box[last] != run.columns for run in band.runs):
            whole = with_axes(value, {last: None}, box)
            made = builder.broadcast((yield value, whole), shape_of(value, whole))
            return boxes.read(builder, made, boxes.relative(box, whole) or ())
        blocks = [with_axes(value, {last: run.columns}, box) for run in band.runs]
        blocks = [block for block in blocks if self.known.constant(value, block) != 0]
        if box not in blocks:
            return self.filled(0, value)
        scores = []
        for block in blocks:
            scores.append((yield node.inputs[0], block))
        self.stand_for(node)
        scores = [builder.cast(x, x.dtype.accumulator) for x in scores]
        top = builder.fold("Maximum", [uniform.reduced(builder, "Max", x, [last]) for x in scores])
        shifted = [builder.map("Sub", x, top) for x in scores]
        masses = (
            builder.times(
                uniform.reduced(builder, "Sum", builder.map("Exp", x), [last]),
                shape_of(value, block)[last] // x.shape[last],
            )
            for x, block in zip(shifted, blocks)
        )
        total, own = builder.fold("AddV2", masses), shifted[blocks.index(box)]
        if node.op == "LogSoftmax":
            return builder.cast(builder.map("Sub", own, builder.map("Log", total)), value.dtype)
        return builder.cast(builder.map("RealDiv", builder.map("Exp", own), total), value.dtype)
