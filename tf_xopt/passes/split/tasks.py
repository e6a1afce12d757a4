"""What one trip of a loop computes: requests for tiles, and the tasks that make them.

A request passes from an op's result to its operands by the op's rule, until it reaches a stored value.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tf_xopt.graph.extents import Size, common_divisor, has_extents, number, planned
from tf_xopt.graph.ir import Node, Value, post_order
from tf_xopt.graph.types import TensorType
from tf_xopt.rules import Kind, Rule, rule_for, traits
from tf_xopt.rules.regions import LOOP, Clip, Listed, Reach, Region, Window, mapped
from tf_xopt.rules.rule import Label


class Request(NamedTuple):
    """A tile of a value."""

    value: Value
    region: Region

    @property
    def is_whole(self) -> bool:
        return not any(self.region)

    def type(self, tile: Size, units: Size) -> TensorType:
        """For a trip that takes `tile` of the loop's `units`."""
        sizes = (
            window.size(tile, units) if window else n for window, n in zip(self.region, self.value.shape)
        )
        return TensorType(self.value.dtype, tuple(sizes))


class Task(NamedTuple):
    """Running a node on one tile. `cuts` has a window for some of its rule's labels; the rest are whole."""

    node: Node
    cuts: tuple[tuple[Label, Window], ...]

    @staticmethod
    def along(node: Node, label: Label, scale: int | None = None) -> Task:
        """The task whose trips go through one of the node's indices from end to end.

        They cover `scale` positions, or else the fewest that will do. Any excess lies before the axis.
        """
        whole = Task(node, ())
        extent, grain = whole.extent(label), whole.rule.grains.get(label, 1)
        if scale is None and grain == 1:
            return Task(node, ((label, Window(LOOP, extent)),))
        scale = scale or -(-number(extent) // grain) * grain
        return Task(node, ((label, Window(LOOP, scale, number(extent) - scale)),))

    @property
    def rule(self) -> Rule:
        rule = rule_for(self.node)
        assert rule is not None
        return rule

    @property
    def is_reducing(self) -> bool:
        """Whether it cuts a reduced index, and so gives a partial result."""
        reduced = self.rule.reduced
        return bool(reduced) and any(label in reduced for label, _ in self.cuts)

    @property
    def is_mapped(self) -> bool:
        """Whether it reads other positions than it writes, on an axis that it cuts."""
        maps = self.rule.index_maps
        return bool(maps) and any(label == cut for _, label in maps for cut, _ in self.cuts)

    @property
    def slides(self) -> bool:
        """Whether it cuts an axis along which each result reads a window of the operand."""
        grains = self.rule.grains
        return bool(grains) and any(label in grains for label, _ in self.cuts)

    @property
    def cuts_batch_of_images(self) -> bool:
        return bool(self.rule.grains) and [label for label, _ in self.cuts] == [0] and not self.slides

    @property
    def is_mostly_halo(self) -> bool:
        """Whether a halo has grown so long that the cut saves little."""
        return any(2 * window.halo > self.extent(label) for label, window in self.cuts)

    @property
    def overhang(self) -> int:
        """For a sink: how many positions its window starts before its axis, to keep in step with others."""
        return -self.cuts[0][1].offset

    def extent(self, label: Label) -> Size:
        """The length of the axis that has this label, on the result or on an operand that has no map."""
        rule, node = self.rule, self.node
        pairs = zip((rule.results[0], *rule.operands), (node.output, *node.inputs))
        for position, (labels, value) in enumerate(pairs, -1):
            if label in labels and (position, label) not in rule.index_maps:
                return value.shape[labels.index(label)]
        raise KeyError(label)

    def result(self, index: int) -> Request:
        cuts = dict(self.cuts)
        return Request(self.node.outputs[index], tuple(map(cuts.get, self.rule.results[index])))  # type: ignore[arg-type]

    def windows(self) -> dict[Label, Window]:
        """The cuts, kept within their axes if the op may raise on the arbitrary values beyond."""
        node, rule, windows = self.node, self.rule, dict(self.cuts)
        divides = node.op in traits.INTEGER_DIVISION and node.output.dtype.is_integer
        is_unknown = rule.kind is Kind.OTHER and not (rule.may_overreach or node.op in traits.REDUCES)
        # The first trip cuts a reduction's overhang off its operands.
        if (divides or node.op in traits.GATHERS or is_unknown) and not self.is_reducing:
            for label, window in self.cuts:
                if not window.stays_within(length := self.extent(label)):
                    windows[label] = mapped(window, Clip(number(length)))
        return windows

    def hull(self, other: Task, tile_bytes: float) -> Task | None:
        """One task that makes both tasks' tiles, if those overlap when each has about `tile_bytes`."""
        if [label for label, _ in self.cuts] != [label for label, _ in other.cuts]:
            return None
        cuts = []
        for (label, ours), (_, theirs) in zip(self.cuts, other.cuts):
            size = max(2, min(1 / 2, tile_bytes / self.node.output.nbytes) * planned(self.extent(label)))
            if (window := ours.hull(theirs, size)) is None:
                return None
            cuts.append((label, window))
        return Task(self.node, tuple(cuts))

    def overlaps(self, other: Task, tile_bytes: float) -> bool:
        return self.hull(other, tile_bytes) is not None


class Tasks:
    """A cache for one graph: what each task requests, and which task makes each request."""

    def __init__(self) -> None:
        self.operands = functools.cache(_operands)
        self.making = functools.cache(_making)


def _operands(task: Task) -> list[Request]:
    """The tile of each operand that a task reads."""
    rule, node, windows = task.rule, task.node, task.windows()

    def request(position: int) -> Request:
        value = node.inputs[position]
        if position >= len(rule.operands) or not rule.operands[position]:
            return Request(value, (None,) * value.rank)
        region = []
        for label, length in zip(rule.operands[position], value.shape):
            window = None if label is None else windows.get(label)
            if window and label is not None:
                if map := rule.index_maps.get((position, label)):
                    window = mapped(window, map, request(map.operand) if isinstance(map, Listed) else None)
                elif rule.kind is Kind.RESHAPE:
                    window = window.regrouped(task.extent(label), length)
            region.append(window)
        return Request(value, tuple(region))

    return [request(position) for position in range(len(node.inputs))]


def _making(request: Request) -> Task | None:
    """The task that computes a tile, or a little more. None if the value's op cannot make such a part."""
    value = request.value
    rule = rule_for(value.node)
    if rule is None:
        return None
    cuts = {}
    for label, window, length in zip(rule.results[value.index], request.region, value.shape):
        if window is None:
            continue
        is_inside = rule.may_overreach or not rule.needs_runs or window.stays_within(length)
        if label is None or not is_inside or (rule.needs_runs and not window.is_run):
            return None
        if grain := _grain(value, rule, label, window):
            if (window := window.filled()) is None or window.scale % grain:
                return None
            if rule.kind is Kind.RESHAPE:
                window = Reach.blocks(grain).of(window)
        if (
            rule.kind is Kind.RESHAPE
            and window.regrouped(length, _reshaped_length(value, rule, label)) is None
        ):
            return None
        cuts[label] = window
    return Task(value.node, tuple(sorted(cuts.items(), key=lambda cut: cut[0])))


def misfit(request: Request) -> tuple[int, int] | None:
    """A window's scale, and what it must be a multiple of, if that is why no task makes this tile."""
    value, rule = request.value, rule_for(request.value.node)
    for label, window in zip(rule.results[value.index], request.region) if rule else ():
        if rule and label is not None and window and (run := window.filled()):
            grain = _grain(value, rule, label, window)
            if grain and isinstance(run.scale, int) and run.scale % grain:
                return run.scale, grain
    return None


def _grain(value: Value, rule: Rule, label: Label, window: Window) -> int | None:
    """If the op needs a run in place of this window, the step in which that run must move."""
    if rule.kind is not Kind.RESHAPE:
        return rule.grains.get(label)
    ours, theirs = value.shape[rule.results[0].index(label)], _reshaped_length(value, rule, label)
    if window.regrouped(ours, theirs) or has_extents((ours, theirs, window.scale)):
        return None
    return number(ours // common_divisor(ours, theirs))


def _reshaped_length(value: Value, rule: Rule, label: Label) -> Size:
    return value.node.inputs[0].shape[rule.operands[0].index(label)]


class Result(NamedTuple):
    """What a loop gives for one sink: partial results to merge, or tiles to put side by side."""

    sink: Task
    values: tuple[Value, ...]  # the sink's results that the loop gives; all of them if it is reducing

    def part_types(self, tile: Size, units: Size) -> list[TensorType]:
        """What one trip gives."""
        if (combiner := self.sink.rule.combiner) and self.sink.is_reducing:
            return combiner.state_types(self.sink.node)
        return [self.sink.result(value.index).type(tile, units) for value in self.values]

    def axis(self, value: Value) -> int:
        """The axis along which the tiles of one of the values lie."""
        return next(axis for axis, window in enumerate(self.sink.result(value.index).region) if window)


@dataclass(frozen=True)
class Work:
    """Equal for bodies that do the same to other operands, so that repeated blocks are worked out once."""

    description: Hashable

    @cached_property
    def _hash(self) -> int:
        return hash(self.description)

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True)
class Body:
    """All that a trip does, whatever the size of its tile."""

    results: tuple[Result, ...]
    units: Size  # the smallest equal parts that all the cut axes divide into. A tile is a number of them
    # The task whose tile holds each requested one. Any other request is read from a stored value.
    makers: Mapping[Request, Task] = field(hash=False)
    tasks: Tasks = field(default_factory=Tasks, compare=False)

    def giving_only(self, wanted: Container[Value]) -> Body:
        """Without the results that nothing wants, or the tasks that only they need."""
        results = tuple(
            Result(sink, values if sink.is_reducing else tuple(v for v in values if v in wanted))
            for sink, values in self.results
            if any(value in wanted for value in values)
        )
        return self if results == self.results else replace(self, results=results)

    @cached_property
    def order(self) -> list[Task]:
        """The tasks, each after those that it needs."""
        return post_order((result.sink for result in self.results), self.prerequisites)

    def prerequisites(self, task: Task) -> list[Task]:
        """The tasks that make this one's operands, after those that list the positions to read them at."""
        operands, maps = self.tasks.operands(task), task.rule.index_maps.values()
        lists = [operands[map.operand] for map in maps if isinstance(map, Listed)]
        return [self.makers[request] for request in (*lists, *operands) if request in self.makers]

    @cached_property
    def reads(self) -> Sequence[Request]:
        """The tiles that come from stored values."""
        requests = dict.fromkeys(request for task in self.order for request in self.tasks.operands(task))
        return [request for request in requests if request not in self.makers]

    @cached_property
    def operands(self) -> Sequence[Value]:
        """The stored values that are handed to the loop. It makes its own constants."""
        values = dict.fromkeys(request.value for request in self.reads)
        return [value for value in values if value.contents is None and not value.extents]

    @cached_property
    def work(self) -> Work:
        places = {task: place for place, task in enumerate(self.order)}
        stored = {value: place for place, value in enumerate(self.operands)}

        def source(request: Request) -> Hashable:
            value = request.value
            contents = value.extents if value.contents is None else value.contents.tobytes()
            if maker := self.makers.get(request):
                return "made", places[maker], value.index, contents, request.region
            return "read", stored.get(value), value.type, contents, request.region

        tasks = [
            (
                task.node.op,
                task.node.device,
                frozenset(task.node.attrs.items()),
                task.cuts,
                *map(source, self.tasks.operands(task)),
                *[value.type for value in task.node.outputs],
            )
            for task in self.order
        ]
        results = [(places[sink], *[value.index for value in values]) for sink, values in self.results]
        return Work((self.units, tuple(tasks), tuple(results)))

    @cached_property
    def least_tile(self) -> int:
        return max(least_tile(result.sink, self.units) for result in self.results)

    @property
    def keeps_order(self) -> bool:
        """Whether a result depends on the order in which the tiles are merged."""
        combiners = (sink.rule.combiner for sink, _ in self.results if sink.is_reducing)
        return any(combiner and combiner.keeps_order for combiner in combiners)

    @cached_property
    def overhangs(self) -> bool:
        """Whether the first trip must leave out positions before a sink's axis, and so be the remainder."""
        return any(result.sink.overhang for result in self.results)

    def remainder(self, tile: int) -> int:
        """The units that go before the loop. A remainder too small to work with takes a whole tile along."""
        left = number(self.units) % tile
        return left + tile if left < self.least_tile and (left or self.overhangs) else left


def least_tile(sink: Task, units: Size) -> int:
    """The fewest units in a tile that this sink can work with, as a top-k needs k."""
    combiner = sink.rule.combiner if sink.is_reducing else None
    positions = sink.overhang + (combiner.least_tile(sink.node) if combiner else 1)
    return 1 if positions == 1 else -(-positions // planned(sink.cuts[0][1].scale // units))
