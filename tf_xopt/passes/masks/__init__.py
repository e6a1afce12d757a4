"""Leaves out the blocks that a mask, a band or a piece of zeros blanks, forward and backward.

`sheets` finds the values that share a masked matrix's rows and columns, `layout` divides them into blocks,
and `bands` builds those, if need be with `speculation`.
The splitter's emitter calls this on each graph that it builds.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from tf_xopt.graph.ir import Graph, Value, post_order
from tf_xopt.passes.algebra.known import Known
from tf_xopt.passes.algebra.search import Move, builder_at, improved, is_worth_a_move
from tf_xopt.passes.context import Context
from tf_xopt.passes.masks.bands import Bands
from tf_xopt.passes.masks.layout import Divider
from tf_xopt.passes.masks.sheets import Sheet, sheets_in
from tf_xopt.passes.masks.speculation import Speculation, hoping
from tf_xopt.rules import Kind, kind_of


def without_blank_blocks(graph: Graph, known: Known, context: Context, most_bands: int) -> Graph:
    """One graph, and none that is nested in it."""

    def moves(sheet: Sheet) -> Iterator[Move]:
        wanted = [*_to_put_together(graph, sheet), *(node.output for node in sheet.sinks)]
        if not wanted:
            return
        has_softmax = any(value.op == "Softmax" for value in sheet.values)
        # XLA applies a softmax's mask in a pass that it makes anyway.
        may_drop_masks = not (has_softmax and context.backend.is_compiled)
        exact, needs_speculation = Divider(sheet, known).layouts(most_bands, may_drop_masks), has_softmax
        for layout in exact:
            bands = Bands(builder_at(sheet.seed.node, context), known, sheet, layout)
            yield _move(graph, sheet, {value: bands.whole(value) for value in wanted})
            needs_speculation = has_softmax and bands.multiplies_blanks
        if needs_speculation:
            hopeful = hoping(graph, known)
            for layout in exact or Divider(sheet, hopeful).layouts(most_bands, may_drop_masks):
                if guess := Speculation(graph, known, hopeful, sheet, layout):
                    bands = Bands(builder_at(sheet.seed.node, context), guess.known, sheet, layout)
                    yield _move(graph, sheet, {x: guess.checked(bands, x, bands.whole(x)) for x in wanted})

    def finder(graph: Graph, context: Context) -> Iterator[Iterator[Move]]:
        return (chain.from_iterable(map(moves, sheets)) for sheets in costly_sheets(graph, known, context))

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


def _move(graph: Graph, sheet: Sheet, results: dict[Value, Value]) -> Move:
    """A value whose op cannot make blocks was sliced for them, and stays as it is."""
    read = set(post_order(results.values(), lambda x: () if x.node in graph.positions else x.node.inputs))
    results = {old: new for old, new in results.items() if old not in read or old.node in sheet.sinks}
    origin = sheet.seed.node.origin
    return Move(sheet.nodes, results, f"left out the blank blocks of {origin.op} {origin.name!r}")
