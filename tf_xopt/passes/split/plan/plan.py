"""A plan, as plain data.

| Move | How a plan says it |
| --- | --- |
| Keep a value | a `Compute` step |
| Drop a value and compute it again | a second step for it, `after` another. Later steps read that |
| Tile an index, such as the batch | a `Loop` |
| Tile with a halo | a `Loop` whose windows have one |
| Share tiles out among replicas | a `Loop` that has a `cluster` |
| Cut a user's loop into segments | a graph that `is_reformed`, with nested loops in its place |

The schedule pass holds the back end to an order, where the budget needs that.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.cost.heap import Footprint
from tf_xopt.cost.hoisting import Hoisted
from tf_xopt.graph.extents import Size, derived
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.types import TensorType
from tf_xopt.passes.split.tasks import Body, Result
from tf_xopt.rules.exchanges import Cluster

# A float32 total of this many like terms, added one by one, is off by about one part in 100,000.
_MOST_NARROW_TRIPS = 1024


class Role(enum.Enum):
    """What a graph is for, which decides what its outputs cost."""

    FUNCTION = enum.auto()  # they are the caller's, and cost nothing
    LOOP_BODY = enum.auto()  # of a user's loop: they count, unless they overwrite the state
    TRIP = enum.auto()  # of a generated loop: each counts until it is merged into the loop's result

    @staticmethod
    def of(node: Node, subgraph: Graph) -> Role:
        return Role.LOOP_BODY if subgraph is node.attrs.get("body") else Role.FUNCTION


class Price(NamedTuple):
    peak: int  # in bytes, the libraries' included
    library: int = 0  # the part of the peak that libraries allocate, and keep
    peak_outside_loops: int = 0  # smaller tiles cannot bring the peak below this
    is_given_up: bool = False  # for a hopeless plan nested in it, or for leaving its loops almost no room
    tensor_sizes: frozenset[int] = frozenset()  # of what it allocates, which decide the allocator's waste
    tensors_at_peak: tuple[int, ...] = ()  # the sizes of the stored tensors that are live at the peak
    loop_at_peak: int = 0  # the working memory of the generated loop that runs then, if one does
    next_budget: int = 0  # for a large graph that does not fit, a guess at a budget that it would
    hoisted: tuple[Hoisted, ...] = ()  # for a loop's body, what the back end makes outside the loop
    made: frozenset[int] = frozenset()  # the sizes of the new buffers that it takes, at any depth

    def footprint(self, is_same_backend: bool = True) -> Footprint:
        """For the graph around it."""
        return Footprint.around(self.peak, self.library, is_same_backend, self.hoisted, self.made)


@dataclass(frozen=True)
class Compute:
    """Runs a node on whole tensors. Each result is stored until its last use."""

    node: Node
    nested: tuple[Plan, ...] = ()  # for its branches, its body or its callee, in the order of its subgraphs
    after: Node | None = None  # it may start only once the latest step that computes this has finished


class Division(NamedTuple):
    """A loop's units, as `trips` tiles after a remainder. If the units are unknown, so are these."""

    tile: Size
    remainder: Size
    trips: Size


@dataclass(frozen=True)
class Loop:
    """Runs a body on one tile after another."""

    body: Body
    tile: int  # in units
    is_turned: bool = True  # whether tall, narrow tiles are transposed, to give vector instructions long rows
    # Plans for the graph of a trip and for that of the remainder, where they have loops of their own.
    inner: Plan | None = None
    inner_remainder: Plan | None = None
    after: Node | None = None  # as in `Compute`
    cluster: Cluster | None = None  # the replicas that share its trips
    # What the planner knew. These follow from the rest, or do not change what the loop computes.
    room: float = field(default=math.inf, compare=False)  # the bytes that it may take while it runs
    footprint: Footprint = field(default=Footprint(), compare=False)  # the bytes that it will take
    seconds: float = field(default=0, compare=False)  # for all of its trips on one device

    @property
    def division(self) -> Division:
        """XLA clamps a slice with a moving start, so a short last trip would count rows twice."""
        tile, units, least = self.tile, self.body.units, self.body.least_tile
        if isinstance(units, int):
            left = self.body.remainder(tile)
            return Division(tile, left, (units - left) // tile)
        # The remainder takes at least `least` units, if there are so many, and the trips take the rest.
        after_least = units.planned - least
        spare = derived(after_least, "Maximum", derived(after_least, "Sub", units, least), 0)
        trips = derived(after_least // tile, "FloorDiv", spare, tile)
        before = derived(tile + least - 1, "Sub", units, trips * tile)
        # XLA compiles the body even for no trips, and its slices must then still lie within their operands.
        return Division(derived(tile, "Minimum", units, tile), before, trips)

    def state_types(self, result: Result) -> list[TensorType]:
        """What the loop carries for a reduction. A long running total is kept in a wider type."""
        node, combiner = result.sink.node, result.sink.rule.combiner
        assert combiner is not None
        types = combiner.state_types(node)
        # A half-precision result is added up in float32 as it is.
        if combiner.drifts and self.division.trips > _MOST_NARROW_TRIPS and not node.output.dtype.is_half:
            return [type._replace(dtype=type.dtype.wider) for type in types]
        return types


def partial_bytes(body: Body) -> int:
    """The largest partial result that a trip gives. No tile makes it smaller."""
    return max((x.nbytes for sink, values in body.results if sink.is_reducing for x in values), default=0)


Step = Compute | Loop


@dataclass(frozen=True)
class Plan:
    """How to run one graph. A node runs whole in a `Compute`, in tiles in a `Loop`, both, or not at all."""

    graph: Graph
    backend: Backend
    steps: tuple[Step, ...]
    role: Role = Role.FUNCTION
    is_reformed: bool = False  # whether the graph is another form of the given one, that takes less memory
    budget: float = field(default=math.inf, compare=False)  # the bytes that it was meant to stay within
    cap: float = field(default=math.inf, compare=False)  # on a stored tensor, in the attempt that found it
    price: Price = field(default=Price(0), compare=False)
    # Large values that could have been recipes, each with the op in the way. None means that it is faster so.
    left_whole: Mapping[Value, Node | None] = field(default_factory=dict, compare=False)

    @staticmethod
    def as_written(graph: Graph, backend: Backend, role: Role = Role.FUNCTION) -> Plan:
        return Plan(graph, backend, tuple(map(Compute, graph.nodes)), role)

    @property
    def fits(self) -> bool:
        return self.price.peak <= self.budget and not self.is_hopeless

    @property
    def is_hopeless(self) -> bool:
        """Whether no tiles could make it fit, or the search gave up. Its tiles are then not all chosen."""
        return self.price.peak_outside_loops > self.budget or self.price.is_given_up

    @property
    def least_peak(self) -> int:
        """The budget that it calls for. For a hopeless plan, this is a guess above the one that it had."""
        return max(self.price.peak, math.ceil(self.budget) + 1) if self.is_hopeless else self.price.peak

    @property
    def keeps_graph(self) -> bool:
        """Whether it runs each node once and whole, leaving aside the plans that are nested in it."""
        return all(isinstance(step, Compute) and not step.after for step in self.steps)

    @property
    def has_checkpoints(self) -> bool:
        return any(step.after for step in self.steps)

    def walk(self) -> Iterator[Plan]:
        """This plan and all that are nested in it."""
        yield self
        for step in self.steps:
            for plan in nested_plans(step):
                yield from plan.walk()

    @property
    def is_spread(self) -> bool:
        return any(isinstance(step, Loop) and step.cluster for plan in self.walk() for step in plan.steps)

    @property
    def changes_graph(self) -> bool:
        return any(plan.is_reformed or not plan.keeps_graph for plan in self.walk())


def values_of(step: Step) -> Sequence[Value]:
    """Those that the step gives."""
    if isinstance(step, Loop):
        return [value for result in step.body.results for value in result.values]
    return step.node.outputs


def nested_plans(step: Step) -> tuple[Plan, ...]:
    if isinstance(step, Loop):
        return tuple(plan for plan in (step.inner, step.inner_remainder) if plan)
    return step.nested
