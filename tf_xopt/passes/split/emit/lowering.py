"""Applies a back end's lowerings, each graph at a time."""

from __future__ import annotations

import functools

from tf_xopt.backends import Backend
from tf_xopt.backends.backend import Place, Site
from tf_xopt.cost.heap import heap_of
from tf_xopt.graph.ir import Graph, Node
from tf_xopt.passes.context import Note
from tf_xopt.proto.report_pb2 import Entry


class Lowerer:
    """`ceiling` is the user's, on the size of any tensor that a lowering adds."""

    def __init__(self, ceiling: float) -> None:
        self._ceiling = ceiling
        self._lowered = functools.cache(self._apply)  # loops that share a body lower it once
        self.notes: dict[str, Note] = {}  # the last for each of the user's ops

    def trip(self, graph: Graph, backend: Backend, is_turned: bool) -> Graph:
        return self._apply(graph, backend, Place.TRIP, False, is_turned)[0]

    def within(self, room: float, graph: Graph, backend: Backend, place: Place, is_loop_body: bool) -> Graph:
        """With the forms that take memory only if the result then fits the room."""
        lowered, notes, takes_memory = self._lowered(graph, backend, place, True)
        if takes_memory:
            before, after = (heap_of(g, backend, is_loop_body) for g in (graph, lowered))
            is_too_large = max(after.tensor_sizes, default=0) > max([self._ceiling, *before.tensor_sizes])
            if is_too_large or after.expected().peak > room:
                lowered, notes, _ = self._lowered(graph, backend, place, False)
        self.notes.update((note.origin.name, note) for note in notes)
        return lowered

    def _apply(
        self, graph: Graph, backend: Backend, place: Place, may_take_memory: bool, is_turned: bool = True
    ) -> tuple[Graph, list[Note], bool]:
        notes: list[Note] = []

        def rewrote(message: str, node: Node) -> None:
            notes.append(Note(Entry.REWRITTEN, message, node.origin))

        site, takes_memory = Site(rewrote, self._ceiling, is_turned), False
        for lowering in backend.lowerings:
            if place in lowering.places and (may_take_memory or not lowering.takes_memory):
                before, graph = graph, lowering.rewrite(graph, site)
                takes_memory |= lowering.takes_memory and graph is not before
        return graph, notes, takes_memory
