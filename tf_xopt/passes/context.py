"""What a pass is given besides the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tf_xopt.backends import Backend
from tf_xopt.graph.ir import Graph, Node, Origin
from tf_xopt.graph.rewriter import map_subgraphs
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.proto.report_pb2 import Entry, Loop
from tf_xopt.proto.tuning_pb2 import Measurement
from tf_xopt.rules.exchanges import Cluster

if TYPE_CHECKING:
    from tf_xopt.passes.split.plan.plan import Plan


@dataclass
class Note:
    """A report entry. Its source line is looked up only if it reaches the report."""

    kind: Entry.Kind
    message: str
    origin: Origin = field(default_factory=Origin)
    loop: Loop | None = None
    nbytes: int = 0  # of the tensor that it is about. The report ranks its entries by this and their time
    seconds: float = 0

    @staticmethod
    def about(node: Node | None, kind: Entry.Kind, message: str) -> Note:
        if node is None:
            return Note(kind, message)
        return Note(kind, message, node.origin, nbytes=max((v.nbytes for v in node.outputs), default=0))


@dataclass
class Candidate:
    """One way to run a loop."""

    facts: Measurement  # all but what has to be measured
    trip: Graph
    # From a number of trips to the loop alone with at most that many, how many it has, and its peak.
    sample: Callable[[int], tuple[Graph, int, int]]


# From candidates, a back end and the memory limit to the position of the fastest, or why there is none.
Tuner = Callable[[Sequence[Candidate], Backend, float], int | str]


@dataclass
class Context:
    options: Options
    backend: Backend
    enabled: frozenset[str]
    limit: float  # the user's limit, else the default, else infinity
    # Whether the result is handed over as a graph. Someone may differentiate it, so ops that only steer
    # gradients must stay.
    is_stored: bool = False
    tuner: Tuner | None = None
    cluster: Cluster | None = None  # the replicas that each run the graph, if there are several
    is_probe: bool = (
        False  # whether this is a try in the search for the smallest limit, where a near miss will do
    )
    # What the pass leaves for the report.
    notes: list[Note] = field(default_factory=list)
    plan: Plan | None = None

    @property
    def scheduler(self) -> str | None:
        """What the schedule pass will use, if it is on."""
        return self.options.scheduler if "schedule" in self.enabled else None

    def rewrote(self, message: str, node: Node | None = None) -> None:
        self.notes.append(Note.about(node, Entry.REWRITTEN, message))

    def left_alone(self, message: str, node: Node | None = None) -> None:
        self.notes.append(Note.about(node, Entry.LEFT_ALONE, message))

    def inside(self, node: Node, subgraph: Graph) -> Context:
        return replace(self, backend=self.backend.inside(node, subgraph))


Rewrite = Callable[[Graph, Context], Graph]


def everywhere(graph: Graph, context: Context, rewrite: Rewrite) -> Graph:
    """Rewrites every nested graph, innermost first, and then the graph itself."""
    nested = map_subgraphs(graph, lambda node, sub: everywhere(sub, context.inside(node, sub), rewrite))
    return rewrite(nested, context)
