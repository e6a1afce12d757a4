"""Leaves out the blocks that a mask, a band or a piece of zeros blanks, forward and backward.

`sheets` finds the values that share a masked matrix's rows and columns, `layout` divides them into blocks,
and `bands` builds those. The splitter's emitter calls this on each graph that it builds.
"""

from __future__ import annotations

from collections.abc import Iterator

from tf_xopt.graph.ir import Graph, Value
from tf_xopt.passes.algebra.known import Known
from tf_xopt.passes.algebra.search import Move, builder_at, improved, is_worth_a_move
from tf_xopt.passes.context import Context
from tf_xopt.passes.masks.bands import Bands
from tf_xopt.passes.masks.layout import Divider, Layout
from tf_xopt.passes.masks.sheets import Sheet, sheets_in
from tf_xopt.rules import Kind, kind_of


def without_blank_blocks(graph: Graph, known: Known, context: Context, most_bands: int) -> Graph:
    """One graph, and none that is nested in it."""

    def finder(graph: Graph, context: Context) -> Iterator[Iterator[Move]]:
        for sheets in costly_sheets(graph, known, context):
            yield (
                _move(context, known, sheet, layout, whole)
                for sheet in sheets
                if (whole := _to_put_together(graph, sheet)) or sheet.sinks
                for layout in Divider(sheet, known).layouts(most_bands)
            )

    return improved(graph, context, [finder], most_rounds=1)


def costly_sheets(graph: Graph, known: Known, context: Context) -> list[list[Sheet]]:
    """Each in the orientations that it can have."""
    return [
        each for each in sheets_in(graph, known) if each and is_worth_a_move(each[0].nodes, context.backend)
    ]


def _to_put_together(graph: Graph, sheet: Sheet) -> list[Value]:
    """A mask on a stored matrix is as fast the way it was written."""
    has_product = any(kind_of(value.node) is Kind.CONTRACTION for value in sheet.computed)
    return sheet.needed_whole(graph) if has_product else []


def _move(context: Context, known: Known, sheet: Sheet, layout: Layout, whole: list[Value]) -> Move:
    bands = Bands(builder_at(sheet.seed.node, context), known, sheet, layout)
    results = {value: bands.whole(value) for value in (*whole, *(node.output for node in sheet.sinks))}
    origin = sheet.seed.node.origin
    return Move(sheet.nodes, results, f"left out the blank blocks of {origin.op} {origin.name!r}")
