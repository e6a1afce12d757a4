"""Which values are never stored."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tf_xopt.backends import Backend
from tf_xopt.cost.heap import heap_of
from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.passes.split.comparisons import Pins
from tf_xopt.passes.split.loops import Grouper, Grouping, Loop, smallest_form
from tf_xopt.passes.split.tasks import Tasks
from tf_xopt.passes.split.tiling import LoopModel, stored_seconds
from tf_xopt.rules import rule_for, traits
from tf_xopt.rules.rule import why_no_rule

# Where memory does not call for loops, they must promise to take at most this share of the time.
_WORTHWHILE = 0.85
_MOST_ALTERNATIVES = 3

NO_SHARED_AXIS = "its readers and the ops that make it share no axis to cut further"


def why_stored(graph: Graph, value: Value) -> str | None:
    """What rules out making a value in tiles, if any one op does."""
    for reader in sorted(graph.consumers[value], key=_is_our_boundary):
        rule = rule_for(reader)
        if rule is None and _is_our_boundary(reader):
            return NO_SHARED_AXIS
        if rule is None:
            return f"it is read by {reader.origin.name!r}, and {why_no_rule(reader)}"
        for position, operand in enumerate(reader.inputs):
            if operand is value and not _has_index(
                value, (*rule.operands, *[()] * len(reader.inputs))[position]
            ):
                return f"{reader.op} {reader.origin.name!r} needs all of it at once"
    rule = rule_for(value.node)
    if rule is None:
        return NO_SHARED_AXIS if _is_our_boundary(value.node) else why_no_rule(value.node)
    if not _has_index(value, rule.results[value.index]):
        return f"{value.op} makes all of it at once"
    return "a control edge waits for it" if value.node in graph.awaited else None


def _is_our_boundary(node: Node) -> bool:
    """A part of a loop, a barrier or a call that a pass made, whose name would tell the user nothing."""
    return node.op != node.origin.op and (bool(node.subgraphs) or node.op.startswith(("Xla", "TensorList")))


def _has_index(value: Value, labels: Iterable[int | None]) -> bool:
    return any(label is not None and n > 1 for label, n in zip(labels, value.shape))


def candidates(graph: Graph, least_bytes: float) -> list[Value]:
    """The values above this size that could be recipes."""
    outputs = set(graph.outputs)
    return [
        value
        for node in graph.nodes
        for value in node.outputs
        if value.nbytes > least_bytes and value not in outputs and why_stored(graph, value) is None
    ]


@dataclass
class Limits:
    floor: float  # values up to this size are always stored
    cap: float  # values above this size are never stored, if that can be helped
    tile: float  # the ceiling on a tile
    is_cap_exact: bool  # whether the cap also holds for values that XLA would fuse away


@dataclass
class Choice:
    """The loops of one graph."""

    graph: Graph
    tasks: Tasks
    floor: float
    models: dict[Loop, LoopModel] = field(default_factory=dict)
    recipes: set[Value] = field(default_factory=set)
    blocked: dict[Value, Node] = field(default_factory=dict)
    declined: list[Value] = field(default_factory=list)  # large, but faster whole


def choose(pins: Pins, limits: Limits, backend: Backend, merges_loops: bool) -> Choice:
    """Decides for each connected group of large values, by estimated time."""
    graph = pins.graph
    large = dict.fromkeys(value for value in candidates(graph, limits.floor) if value not in pins.stored)
    kept = {}
    for node in graph.nodes:
        if node.outputs and node.op not in traits.GIVEN and not rule_for(node):
            for value in smallest_form(graph, node.output, large)[1:]:
                del large[value]
                kept[node] = value
    grouper = Grouper(graph, {*large, *pins.fallbacks}, backend, merges_loops)
    chooser = _Chooser(pins, limits, backend, grouper)
    choice = Choice(graph, grouper.tasks, limits.floor, blocked={value: node for node, value in kept.items()})
    for component in _components(list(large), pins):
        best = chooser.best_grouping(component)
        grouper.settled += best.loops
        choice.models.update((loop, chooser.model(loop)) for loop in best.loops)
        choice.recipes |= best.recipes
        choice.blocked.update(best.blocked)
        if not best.loops and not best.blocked:
            choice.declined.append(max(component, key=lambda value: value.nbytes))
    return choice


def _components(large: list[Value], pins: Pins) -> list[list[Value]]:
    nodes: DisjointSets[Node] = DisjointSets()
    for value in (*large, *pins.fallbacks):
        for reader in pins.graph.consumers[value]:
            nodes.join(value.node, reader)
    groups = defaultdict(list)
    for value in large:
        groups[nodes.find(value.node)].append(value)
    return list(groups.values())


class _Chooser:
    def __init__(self, pins: Pins, limits: Limits, backend: Backend, grouper: Grouper) -> None:
        self._pins, self._limits, self._backend, self._grouper = pins, limits, backend, grouper
        views = heap_of(pins.graph, backend).views
        self._fused = {value for value in views if value.op not in traits.ALIAS}
        self._models: dict[Loop, tuple[LoopModel, float]] = {}

    def model(self, loop: Loop) -> LoopModel:
        return self._estimate(loop)[0]

    def _estimate(self, loop: Loop) -> tuple[LoopModel, float]:
        if loop not in self._models:
            model = LoopModel(
                loop, self._grouper.tasks, self._fused, self._backend, self._limits.is_cap_exact
            )
            self._models[loop] = model, model.best(self._limits.tile).seconds
        return self._models[loop]

    def best_grouping(self, component: list[Value]) -> Grouping:
        limits, consumers = self._limits, self._pins.graph.consumers
        nodes = {node: None for value in component for node in (value.node, *consumers[value])}

        def rank(grouping: Grouping) -> tuple[float, float]:
            stored = [v for v in component if v not in grouping.recipes and v.op not in traits.ALIAS]
            # What a loop reads is stored, even if XLA would otherwise fuse it away.
            read = {traits.behind_aliases(v) for loop in grouping.loops for v in self.model(loop).reads}
            fused = {v for v in component if v in self._fused and v not in read}
            excess = sum(
                v.nbytes for v in stored if v.nbytes > limits.cap and (limits.is_cap_exact or v not in fused)
            )
            looped = {node for loop in grouping.loops for node in loop.sinks}
            whole = [n for n in nodes if n not in looped and not grouping.recipes.issuperset(n.outputs)]
            # A reduction of a fused value still stores its partial results.
            excess += sum(size for n in whole if (size := self._backend.partial_bytes(n)) > limits.cap)
            seconds = stored_seconds(whole, fused, self._backend)
            seconds += sum(self._estimate(loop)[1] for loop in grouping.loops) / _WORTHWHILE
            return excess, seconds

        storable = sorted({value.nbytes for value in component if value.nbytes <= limits.cap}, reverse=True)
        thresholds = [*storable[:_MOST_ALTERNATIVES], -math.inf]
        options = [self._group([v for v in component if v.nbytes > threshold]) for threshold in thresholds]
        best = min([Grouping([], set(), {}), *options], key=rank)
        for value in self._recomputed(best)[:_MOST_ALTERNATIVES]:
            kept = [v for v in component if v in best.recipes and v is not value]
            trial = self._group(kept)
            trial.blocked.update(best.blocked)
            best = min(best, trial, key=rank)
        if not best.loops:
            best.blocked = options[-1].blocked
        return best

    def _group(self, values: list[Value]) -> Grouping:
        recipes: dict[Value, None] = {}
        for value in values:
            if value.op not in traits.ALIAS or value.node.inputs[0] in recipes or self._overflows(value):
                recipes[value] = None
                recipes.update(dict.fromkeys(self._pins.companions.get(value, ())))
        return self._grouper.group(recipes, self._pins.fallbacks, lambda loop: self._estimate(loop)[1])

    def _overflows(self, value: Value) -> bool:
        """Whether a reader's partial results are too large, so that it needs tiles even of a stored value."""
        readers = self._pins.graph.consumers[value]
        return any(self._backend.partial_bytes(node) > self._limits.cap for node in readers)

    def _recomputed(self, grouping: Grouping) -> list[Value]:
        """Storable values at which the work that several loops repeat ends, smallest first."""
        counts = Counter(node for loop in grouping.loops for node in {task.node for task in loop.tasks})
        consumers, pins = self._pins.graph.consumers, self._pins
        values = [
            value
            for node in sorted(
                (n for n, count in counts.items() if count > 1), key=pins.graph.positions.__getitem__
            )
            for value in node.outputs
            if value in grouping.recipes and value.nbytes <= self._limits.cap and value not in pins.fallbacks
            if any(counts[reader] == 1 for reader in consumers[value])
        ]
        return sorted(values, key=lambda value: -value.nbytes)[::-1]
