"""The other forms that the search may give a graph's own loops, and what the report says of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.graph.ir import Graph
from tf_xopt.graph.stacks import tapes_into
from tf_xopt.passes.context import Note
from tf_xopt.passes.split.prepare.user_loops.segments import segments_in, why_unsegmented, with_segments
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.sizes import format_size

_NOTABLE_BYTES = 2**20


class Form(NamedTuple):
    graph: Graph
    needs_tiles: bool  # if so it has ops of our own, and must be dropped unless its plan has a generated loop


def loop_forms(graph: Graph, most_bytes: float, backend: Backend) -> list[Form]:
    """Graphs that compute the same, in which the loops with lists above this size can take less."""
    return [form for form in [Form(with_segments(graph, most_bytes), False)] if form.graph is not graph]


def loop_notes(graph: Graph) -> Iterator[Note]:
    """For the loops of this very graph."""
    for node, summary in segments_in(graph):
        yield Note(Entry.REWRITTEN, summary, node.origin)
    for tape in (tape for node in graph.nodes for tape in tapes_into(graph, node)):
        if tape.nbytes > _NOTABLE_BYTES and (reason := why_unsegmented(graph, tape)):
            origin, size = tape.forward.origin, format_size(tape.nbytes)
            message = (
                f"the loop {origin.name!r} stacks {size} for its gradient, and has no segments: {reason}"
            )
            yield Note(Entry.LEFT_ALONE, message, origin)
