"""Has the blank blocks of masked matrices left out of the graphs that are emitted. The plan stays as it is.

A matrix that is whole in a graph is cut into bands of rows. A loop that cuts the matrix itself runs in
phases, each with a body for just the columns that its trips can reach.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.cost.heap import heap_of
from tf_xopt.graph.ir import Graph, Value
from tf_xopt.passes.algebra import search
from tf_xopt.passes.algebra.known import Fact, Given, Known
from tf_xopt.passes.context import Context, Note
from tf_xopt.passes.masks import costly_sheets, without_blank_blocks
from tf_xopt.passes.masks.layout import Divider, worthwhile_counts
from tf_xopt.passes.masks.sheets import Sheet
from tf_xopt.passes.masks.speculation import hoping
from tf_xopt.passes.split.plan.plan import Division
from tf_xopt.passes.split.prepare.trips import trip_graph
from tf_xopt.passes.split.tasks import Body
from tf_xopt.proto.report_pb2 import Entry

# Blocks take time to compile. So the masked ops must take this share of their graph's time, and all their
# bands and phases together may have about so many ops.
LEAST_SHARE, _MOST_OPS = 0.15, 1000
_MOST_COPIES = 16
_LEAST_TRIPS = 2  # in a phase. XLA inlines a loop of one trip, and might then run it beside the others

NO_ROOM = "skipping them would take more memory than the plan leaves"


def not_skipped(reason: str) -> Note:
    return Note(Entry.LEFT_ALONE, f"blocks that a mask blanks are computed: {reason}")


class Setting(NamedTuple):
    """Of a graph that is emitted."""

    given: Given = ()
    copies: int = 1  # how many times it is, for the phases of the loops around it

    def within(self, graph: Graph) -> Callable[[Iterable[Value | None]], Setting]:
        """From values of that graph to the setting of a nested one whose parameters they are."""
        known = Known(graph, self.given)
        return lambda values: Setting([known.fact(x) if x else None for x in values], self.copies)

    def on_trips(self, first_units: range, phases: int = 1) -> Setting:
        """From the setting of a loop's operands to that of its body, on the trips that start there."""
        return Setting([Fact.between(first_units[0], first_units[-1]), *self.given], self.copies * phases)


class Skipper:
    def __init__(self, context: Context, most_copies: int) -> None:
        self._context, self._most_copies = context, most_copies
        self._notes: dict[str, Note] = {}
        self.changes = 0

    @staticmethod
    def for_graph(graph: Graph, context: Context) -> Skipper | None:
        """None if masks have too little part in it."""
        backend, count = context.backend, 0
        pending = [(graph, Setting())]
        for inner, setting in pending:
            known = Known(inner, setting.given) if setting.given else Known.of(inner)
            nodes = {node for sheets in costly_sheets(inner, known, context) for node in sheets[0].nodes}
            if nodes:
                own, whole = (search.seconds(inner, some, backend) for some in (nodes, inner.nodes))
                count += len(nodes) * (own >= LEAST_SHARE * whole)
            runners = {subgraph: node for node in inner.nodes for subgraph in node.subgraphs}
            pending += [(g, Setting(list(map(known.fact, n.passed_inputs)))) for g, n in runners.items()]
        copies = min(_MOST_COPIES, _MOST_OPS // max(count, 1))
        return Skipper(context, copies) if count and copies > 1 else None

    @property
    def notes(self) -> list[Note]:
        return list(self._notes.values())

    def skipped(self, graph: Graph, backend: Backend, setting: Setting, room: float) -> Graph:
        """The same graph if the slices of its operands would be too large."""
        context = replace(self._context, backend=backend, enabled=frozenset(), notes=[])
        most_bands = self._most_copies // setting.copies
        result = without_blank_blocks(graph, Known(graph, setting.given), context, most_bands)
        ceiling = context.options.tensor_split_size or context.options.tensor_size_threshold or math.inf
        if result is graph:
            return graph
        if _takes_too_much(graph, result, backend, room, ceiling):
            self._notes[NO_ROOM] = not_skipped(NO_ROOM)
            return graph
        self.changes += 1
        for note in context.notes:
            note.message = note.message.rpartition(": ")[0]  # the gain differs from phase to phase
            self._notes.setdefault(note.message, note)
        return result

    def in_loop(
        self, body: Body, division: Division, backend: Backend, setting: Setting
    ) -> MaskedLoop | None:
        """None unless a trip has a masked matrix, and the trips are known."""
        tile, left, trips = division
        if not (isinstance(tile, int) and isinstance(left, int) and isinstance(trips, int) and trips):
            return None
        trip = trip_graph(body, tile, backend.is_compiled)
        known = Known(trip, setting.on_trips(range(left, left + tile * trips, tile)).given)
        places = costly_sheets(trip, known, self._context)
        most_copies = self._most_copies // setting.copies
        starts = range(left, left + tile * trips, tile)
        return MaskedLoop(self, trip, starts, trips, setting, places, most_copies) if places else None


def _takes_too_much(old: Graph, new: Graph, backend: Backend, room: float, ceiling: float) -> bool:
    before, after = (heap_of(graph, backend) for graph in (old, new))
    is_too_large = max(after.tensor_sizes, default=0) > max([ceiling, *before.tensor_sizes])
    return is_too_large or after.expected().peak > max(room, before.expected().peak)


@dataclass(frozen=True)
class MaskedLoop:
    skipper: Skipper
    trip: Graph  # without any loops of its own
    first_units: range  # of each tile
    trips: int
    setting: Setting  # of its operands
    places: Sequence[Sequence[Sheet]]
    most_copies: int
    at_once: int = 1  # how many consecutive tiles replicas compute in one trip. 0 if a trip may have any

    def shared_by(self, replicas: int, takes_turns: bool) -> MaskedLoop:
        return replace(self, trips=math.ceil(self.trips / replicas), at_once=replicas * takes_turns)

    @property
    def remainder(self) -> Setting:
        return self.setting.on_trips(range(1))

    def setting_on(self, trips: range, phases: int) -> Setting:
        tiles = slice(trips.start * self.at_once, trips.stop * self.at_once or None)
        return self.setting.on_trips(self.first_units[tiles], phases)

    def phases(self, build: Callable[[Setting], Graph]) -> list[tuple[int, int, Graph]]:
        """For each, its trips, the trip before which it ends, and what `build` gives for it."""
        count, changes = self._count(), self.skipper.changes
        built = [(len(run), run.stop, build(self.setting_on(run, count))) for run in self._runs(count)]
        return built if self.skipper.changes > changes else [(self.trips, self.trips, built[0][2])]

    def _runs(self, count: int) -> list[range]:
        ends = (self.trips * phase // count for phase in range(count + 1))
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def _count(self) -> int:
        """Phases cannot help unless a single trip leaves out more than all trips together do."""
        most = min(self.most_copies, self.trips // _LEAST_TRIPS)
        ends = (range(trip, trip + 1) for trip in (0, self.trips - 1))
        if most < 2 or min(map(self._share_left, ends)) >= self._share_left(range(self.trips)):
            return 1

        def share_left(count: int) -> float:
            return sum(len(run) * self._share_left(run) for run in self._runs(count)) / self.trips

        return worthwhile_counts(share_left, most, sum(len(sheets[0].nodes) for sheets in self.places))[-1]

    def _share_left(self, trips: range) -> float:
        known = hoping(self.trip, Known(self.trip, self.setting_on(trips, 1).given))
        weights = [sheets[0].seed.nbytes for sheets in self.places]
        shares = (min(Divider(sheet, known).share_left(1) for sheet in sheets) for sheets in self.places)
        return sum(map(operator.mul, weights, shares)) / sum(weights)
