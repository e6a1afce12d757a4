"""Which values are recipes, for one cap on the size of a stored tensor."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from tf_xopt.backends import Backend
from tf_xopt.cost.heap import heap_of
from tf_xopt.cost.timing import fused_values, pooled, seconds_when_whole
from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.passes.split.plan.group import Group
from tf_xopt.passes.split.plan.grouping import Grouper, Grouping, smallest_form
from tf_xopt.passes.split.plan.plan import partial_bytes
from tf_xopt.passes.split.plan.shares import spread_seconds
from tf_xopt.passes.split.plan.timing import LoopModel
from tf_xopt.passes.split.prepare.comparisons import Pins
from tf_xopt.passes.split.prepare.stored_values import FOR_TILES
from tf_xopt.passes.split.tasks import Body
from tf_xopt.rules import Kind, rule_for, traits
from tf_xopt.rules.exchanges import Cluster
from tf_xopt.rules.rule import why_no_rule

# Where memory does not call for loops, they must promise to take at most this share of the time.
_WORTHWHILE = 0.85
_MOST_ALTERNATIVES = 3
# Requests are merged if they overlap in a tile of this share of the cache, or of the ceiling on tiles.
_SMALL_TILE = 1 / 4

_CROWDING = 1 / 2
_TILES_AT_ONCE = (
    16  # the room that a trip is taken to need, in its largest tiles, with what is live around it
)

_POINTWISE = (Kind.ELEMENTWISE, Kind.BROADCAST, Kind.RESHAPE, Kind.MOVE)
_NO_SHARED_AXIS = "its readers and the ops that make it share no axis to cut further"


def why_stored(graph: Graph, value: Value) -> str | None:
    """What rules out making a value in tiles, if any one op does."""
    for reader in sorted(graph.consumers[value], key=_is_our_boundary):
        rule = rule_for(reader)
        if rule is None and _is_our_boundary(reader):
            return _NO_SHARED_AXIS
        if rule is None:
            return f"it is read by {reader.origin.name!r}, and {why_no_rule(reader)}"
        for position, operand in enumerate(reader.inputs):
            if operand is value and not _has_index(
                value, (*rule.operands, *[()] * len(reader.inputs))[position]
            ):
                return f"{reader.op} {reader.origin.name!r} needs all of it at once"
    rule = rule_for(value.node)
    if rule is None:
        return _NO_SHARED_AXIS if _is_our_boundary(value.node) else why_no_rule(value.node)
    if not _has_index(value, rule.results[value.index]):
        return f"{value.op} makes all of it at once"
    return "a control edge waits for it" if value.node in graph.awaited else None


def _is_our_boundary(node: Node) -> bool:
    """A part of a loop, a barrier or a call that a pass made, whose name would tell the user nothing."""
    return node.op != node.origin.op and (bool(node.subgraphs) or node.op.startswith(("Xla", "TensorList")))


def _has_index(value: Value, labels: Iterable[int | None]) -> bool:
    return any(label is not None and n > 1 for label, n in zip(labels, value.shape))


def _candidates(graph: Graph, least_bytes: float) -> list[Value]:
    """The values above this size that could be recipes."""
    outputs = set(graph.outputs)
    return [
        value
        for node in graph.nodes
        for value in node.outputs
        if value.nbytes > least_bytes and value not in outputs and why_stored(graph, value) is None
    ]


def _in_updates(graph: Graph, backend: Backend) -> set[Value]:
    """What is fused into the update of a variable, and the values that it comes from.

    An update takes a whole operand, so a loop would have to store what now takes no memory.
    """
    operands = [node.inputs[1] for node in graph.nodes if node.op in traits.ADDS_TO_VARIABLE]
    views = heap_of(graph, backend).views if operands else {}
    return set(post_order(operands, lambda value: views.get(value, ())))


def _made_from_indices(graph: Graph) -> set[Value]:
    """Such as a causal mask. It is fused into its readers' tiles, and may then be left out of most."""
    found: set[Value] = set()
    for node in graph.nodes:
        rule = rule_for(node)
        is_cheap = rule and rule.effort <= 1 and rule.kind in _POINTWISE
        if is_cheap and all(x in found or x.contents is not None for x in node.inputs):
            found.update(node.outputs)
    return found


@dataclass
class Limits:
    """In bytes."""

    always_stored: float  # values up to this size are recipes only where the same-bits rule needs that
    cap: float  # values above this size are never stored, if that can be helped
    tile_bytes: float  # the ceiling on a tensor of a trip
    counts_fused: bool  # whether these also hold for values that XLA would fuse away
    budget: float
    cluster: Cluster | None = None  # the replicas that loops may be spread over

    def is_crowded(self, body: Body) -> bool:
        """Whether a running total and the partial result that a trip adds to it take much of the budget."""
        return 2 * partial_bytes(body) > _CROWDING * self.budget

    def tile_bytes_in(self, body: Body) -> float:
        if not self.is_crowded(body):
            return self.tile_bytes
        return min(self.tile_bytes, max(1, self.budget - 2 * partial_bytes(body)) / _TILES_AT_ONCE)


@dataclass
class Choice:
    """The recipes of one graph, and the loops that their sinks are in. The loops have no tiles yet."""

    graph: Graph
    model: Callable[[Body], LoopModel]
    groups: dict[Group, Body] = field(default_factory=dict)
    recipes: set[Value] = field(default_factory=set)
    blocked: dict[Value, Node] = field(default_factory=dict)  # as in `Grouping`
    faster_whole: list[Value] = field(
        default_factory=list
    )  # of each part that is best left whole, the largest

    def left_whole(self, least_bytes: float) -> dict[Value, Node | None]:
        """As in `Plan`."""
        blocked = {value: node for value, node in self.blocked.items() if value.nbytes > least_bytes}
        return {**dict.fromkeys(self.faster_whole), **blocked}


def choose(pins: Pins, limits: Limits, backend: Backend, merges_loops: bool) -> Choice:
    """Decides for each connected part of the large values on its own, by estimated time."""
    graph = pins.graph
    whole = _in_updates(graph, backend).union(pins.stored)
    large = dict.fromkeys(v for v in _candidates(graph, limits.always_stored) if v not in whole)
    # What an op without a rule gives must be stored, so it is stored in its smallest form.
    smallest_forms = {}
    for node in graph.nodes:
        if node.outputs and node.op not in traits.GIVEN and not rule_for(node):
            for value in smallest_form(graph, node.output, large)[1:]:
                del large[value]
                smallest_forms[node] = value
    small_tile = _SMALL_TILE * min(limits.tile_bytes, backend.profile.cache_size)
    grouper = Grouper(graph, {*large, *pins.fallbacks}, backend, small_tile, merges_loops)
    chooser = _Chooser(pins, limits, backend, grouper)
    choice = Choice(graph, chooser.model, blocked={value: node for node, value in smallest_forms.items()})
    for part in _connected_parts(list(large), pins):
        best = chooser.best_grouping(part)
        grouper.settled += best.groups
        choice.groups.update((group, chooser.body(group)) for group in best.groups)
        choice.recipes |= best.recipes
        choice.blocked.update(best.blocked)
        if not best.groups and not best.blocked:
            choice.faster_whole.append(max(part, key=lambda value: value.nbytes))
    return choice


def _connected_parts(large: list[Value], pins: Pins) -> list[list[Value]]:
    """Two large values are in one part if an op reads or makes both."""
    nodes: DisjointSets[Node] = DisjointSets()
    for value in (*large, *pins.fallbacks):
        for reader in pins.graph.consumers[value]:
            nodes.join(value.node, reader)
    parts = defaultdict(list)
    for value in large:
        parts[nodes.find(value.node)].append(value)
    return list(parts.values())


class _Chooser:
    def __init__(self, pins: Pins, limits: Limits, backend: Backend, grouper: Grouper) -> None:
        self._pins, self._limits, self._backend, self._grouper = pins, limits, backend, grouper
        self._fused = fused_values(pins.graph, backend)
        self._from_indices = _made_from_indices(pins.graph)
        self.body = functools.cache(lambda group: group.body(grouper.tasks))
        self._models: dict[Hashable, LoopModel] = {}
        self._best_seconds = functools.cache(self._least_seconds)

    def _least_seconds(self, model: LoopModel) -> float:
        limits = self._limits
        tiling = model.best(limits.tile_bytes_in(model.body))
        return min(tiling.seconds, spread_seconds(model, tiling, limits.cluster, limits.budget))

    def model(self, body: Body) -> LoopModel:
        """Repeated blocks share one, as do different sets of recipes that come to the same loop."""
        key = body.work, *[value in self._fused for task in body.order for value in task.node.outputs]
        if key not in self._models:
            self._models[key] = LoopModel(body, self._fused, self._backend, self._limits.counts_fused)
        return self._models[key]

    def best_grouping(self, part: list[Value]) -> Grouping:
        """Tries no recipes, all of them, and all but those of the few largest sizes that may be stored."""
        storable = sorted({value.nbytes for value in part if value.nbytes <= self._limits.cap}, reverse=True)
        largest_stored = [*storable[:_MOST_ALTERNATIVES], -math.inf]
        options = [
            self._group([v for v in part if v.nbytes > size or v in self._from_indices])
            for size in largest_stored
        ]
        best = self._best_of(part, [Grouping([], set(), {}), *options])
        for value in self._computed_repeatedly(best)[:_MOST_ALTERNATIVES]:
            trial = self._group([v for v in part if v in best.recipes and v is not value])
            trial.blocked.update(best.blocked)
            best = self._best_of(part, [best, trial])
        if not best.groups:
            best.blocked = options[-1].blocked
        return best

    def _best_of(self, part: list[Value], groupings: list[Grouping]) -> Grouping:
        """The fastest of those that store least in tensors above the cap."""
        costs = [(grouping, *self._cost_outside_loops(part, grouping)) for grouping in groupings]
        least = min(excess for _, excess, _ in costs)
        leanest = [(grouping, seconds) for grouping, excess, seconds in costs if excess == least]
        if len(leanest) == 1:
            return leanest[0][0]
        return min(leanest, key=lambda pair: pair[1] + sum(map(self._seconds, pair[0].groups)) / _WORTHWHILE)[
            0
        ]

    def _cost_outside_loops(self, part: list[Value], grouping: Grouping) -> tuple[float, float]:
        """The bytes that it stores in tensors above the cap, and the time of the ops that it leaves whole."""
        limits, consumers = self._limits, self._pins.graph.consumers
        # What a loop reads is stored, even if XLA would otherwise fuse it away.
        read = {traits.behind_aliases(r.value) for group in grouping.groups for r in self.body(group).reads}
        fused = {v for v in part if v in self._fused and v not in read}
        stored = [v for v in part if v not in grouping.recipes and v.op not in traits.ALIAS]
        excess = sum(
            v.nbytes for v in stored if v.nbytes > limits.cap and (limits.counts_fused or v not in fused)
        )
        sinks = {node for group in grouping.groups for node in group.sinks}
        nodes = dict.fromkeys(node for value in part for node in (value.node, *consumers[value]))
        whole = [
            node for node in nodes if node not in sinks and not grouping.recipes.issuperset(node.outputs)
        ]
        excess += sum(size for node in whole if (size := self._scratch_to_cut(node)) > limits.cap)
        # Loops must gain on the plain allocator, and not lose on one that keeps its pages.
        plain, kept = (
            seconds_when_whole(whole, fused, each) for each in (self._backend, pooled(self._backend))
        )
        return excess, min(plain, kept / _WORTHWHILE)

    def _seconds(self, group: Group) -> float:
        return self._best_seconds(self.model(self.body(group)))

    def _group(self, values: list[Value]) -> Grouping:
        """With these recipes and the small values that are pinned to them, less aliases of stored values."""
        recipes: dict[Value, None] = {}
        for value in values:
            if (
                value.op not in traits.ALIAS
                or value.node.inputs[0] in recipes
                or self._is_read_in_tiles(value)
            ):
                recipes[value] = None
                recipes.update(dict.fromkeys(self._pins.companions.get(value, ())))
        return self._grouper.group(recipes, self._pins.fallbacks, self._seconds)

    def _is_read_in_tiles(self, value: Value) -> bool:
        """Whether a reader needs tiles even of a stored value: to be spread, or for its scratch space."""
        return bool(self._limits.cluster and FOR_TILES in value.node.attrs) or any(
            self._scratch_to_cut(n) > self._limits.cap for n in self._pins.graph.consumers[value]
        )

    def _scratch_to_cut(self, node: Node) -> int:
        """What no lower cap on tensors would remove: the op's operand is fused into it, or has to exist."""
        is_stored = any(FOR_TILES in x.node.attrs for x in node.inputs)
        return self._backend.held_bytes(node) if is_stored else self._backend.partial_bytes(node)

    def _computed_repeatedly(self, grouping: Grouping) -> list[Value]:
        """The last of the recipes that several loops each compute, if they may be stored. Smallest first."""
        counts = Counter(node for group in grouping.groups for node in group.tasks)
        graph, fallbacks = self._pins.graph, self._pins.fallbacks
        values = [
            value
            for node in sorted(
                (n for n, count in counts.items() if count > 1), key=graph.positions.__getitem__
            )
            for value in node.outputs
            if value in grouping.recipes and value.nbytes <= self._limits.cap and value not in fallbacks
            if value not in self._from_indices
            if any(counts[reader] == 1 for reader in graph.consumers[value])
        ]
        values.reverse()  # the latest of equals first
        return sorted(values, key=lambda value: value.nbytes)
