"""How long a loop takes with a given tile, and which tile is best."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.cost import work
from tf_xopt.graph.extents import Extent, derived
from tf_xopt.graph.ir import Node, Value, post_order
from tf_xopt.passes.split.loops import Loop, least_tile
from tf_xopt.passes.split.tasks import Request, Task, Tasks
from tf_xopt.rules import Kind, traits
from tf_xopt.rules.contractions import copied_operands

_NESTING_OVERHEAD = 1.25
_LAUNCHES_OF_A_TRIP = 4  # the cost of going round a loop once, in launches of an op


class Tiling(NamedTuple):
    seconds: float
    tile: int  # in units
    is_nested: bool = False
    is_turned: bool = True  # whether narrow tiles are turned on their side


@dataclass
class _Bytes:
    """A tile's size as `scale · fraction ** power`."""

    scale: float
    power: int

    def at(self, fraction: float) -> float:
        return self.scale * fraction**self.power


@dataclass
class _PartialBytes:
    """What a reduction on one tile of its operand stores between its stages."""

    node: Node
    operand: Request
    backend: Backend

    def at(self, fraction: float) -> float:
        shape = [
            max(1, round(fraction * (frame.extent or n))) if frame else n
            for frame, n in zip(self.operand.cut, self.operand.value.shape)
        ]
        return self.backend.partial_bytes(self.node, shape)


def _bytes_of(request: Request) -> _Bytes:
    return _Bytes(request.value.nbytes * request.share(1), sum(frame is not None for frame in request.cut))


def stored_seconds(nodes: Iterable[Node], fused: Collection[Value], backend: Backend) -> float:
    """The time for these ops on whole tensors."""
    return sum(
        work.op_seconds(
            node,
            backend,
            backend.arithmetic_seconds(node),
            [value.nbytes for value in node.inputs if value not in fused],
            [value.nbytes for value in node.outputs if value not in fused],
        )
        for node in nodes
        if not traits.is_free(node)
    )


class LoopModel:
    """Estimates for one loop. `fused` holds the values that the back end does not store when they are whole.

    Where fusion can be relied on, only the tiles that are stored bound the tile size, unless the user has
    put a ceiling on every tensor (`counts_fused`).
    """

    def __init__(
        self, loop: Loop, tasks: Tasks, fused: Collection[Value], backend: Backend, counts_fused: bool = False
    ) -> None:
        self._loop = loop
        unstored: Collection[Value] = ()
        if backend.fuses_reductions:
            fused = _fused_in_trip(loop, tasks, backend)
            unstored = () if counts_fused else fused
        # XLA gives every trip the same buffers, so only the first has to fault in their pages.
        profile = backend.profile
        self._first_write = backend.page_fault_seconds
        self._backend = replace(
            backend, profile=replace(profile, fresh_byte=profile.fresh_byte - self._first_write)
        )
        self._ops: list[tuple[Node, _Bytes, list[_Bytes], list[_Bytes]]] = []
        # Each with whether a nested loop could cut it further.
        self._tiles: list[tuple[_Bytes | _PartialBytes, bool]] = []
        self._state_bytes = 0
        self._inner_states: list[tuple[_Bytes, int]] = []  # what a nested loop would merge, and the effort
        self.reads: set[Value] = set()  # the stored values
        self._copied: dict[Request, _Bytes] = {}
        for task in loop.tasks:
            node, operands = task.node, tasks.operands(task)
            results = [task.result(index) for index in range(len(node.outputs))]
            for request in operands:
                if request not in loop.computed:
                    self.reads.add(request.value)
                    if not request.is_whole:
                        self._copied[request] = _bytes_of(request)
            if traits.is_free(node):
                continue
            if task.is_reducing and task.rule.combiner:
                self._state_bytes += task.rule.combiner.effort * sum(value.nbytes for value in node.outputs)
            else:
                self._tiles += [(_bytes_of(r), _can_nest(r)) for r in results if r.value not in unstored]
                if task.rule.combiner and task.rule.reduced and task.node in loop.sinks:
                    self._inner_states += [(_bytes_of(r), task.rule.combiner.effort) for r in results]
            if x := backend.staged_operand(node):
                operand = operands[node.inputs.index(x)]
                self._tiles.append((_PartialBytes(node, operand, backend), _can_nest(operand)))
                if task.is_reducing and traits.behind_aliases(x) in unstored:
                    self._tiles += [(_bytes_of(r), True) for r in results]
            share = math.prod(
                (frame.extent or task.extent(label)) / task.extent(label) for label, frame in task.cuts
            )
            if padded := backend.lowered_bytes(node):
                self._tiles.append((_Bytes(padded * share, len(task.cuts)), False))
            share *= backend.slowdown_in_loop(node)
            arithmetic = _Bytes(backend.arithmetic_seconds(node) * share, len(task.cuts))
            read, written = (
                [_bytes_of(r) for r in requests if r.value not in fused or r.value in self.reads]
                for requests in (operands, results)
            )
            if node.op == "Einsum":
                copied = copied_operands(node)
                written += [_bytes_of(r) for r in (*operands, *results) if r.value in copied]
            self._ops.append((node, arithmetic, read, written))
        if backend.fuses_reductions:  # the slices that fused tiles are made from may be the largest stored
            self._tiles += [(size, _can_nest(request)) for request, size in self._copied.items()]
            # Those that do not shrink with the tile must fit side by side.
            fixed = [size for size, _ in self._tiles if isinstance(size, _Bytes) and not size.power]
            self._tiles.append((_Bytes(sum(size.scale for size in fixed), 0), True))
        # The cache's size is given for an op with one large operand and one large result.
        self._crowding = max(1, _most_live_tiles(loop, tasks, fused) / 2)
        self._launches = _LAUNCHES_OF_A_TRIP + sum(bool(written) for *_, written in self._ops)
        self.least = max(least_tile(sink, loop.units) for sink in loop.sinks.values())

    def largest_bytes(self, tile: int) -> float:
        return max((size.at(tile / self._loop.units) for size, _ in self._tiles), default=0)

    def seconds(self, tile: int, ceiling: float = math.inf) -> float:
        """With a ceiling, nested loops are assumed to cut each tile down to it."""
        fraction, backend = tile / self._loop.units, self._backend
        trip = sum(
            work.op_seconds(
                node,
                backend,
                arithmetic.at(fraction),
                [size.at(fraction) for size in read],
                [size.at(fraction) for size in written],
                ceiling,
                self._crowding,
            )
            for node, arithmetic, read, written in self._ops
        )
        moved = 2 * self._state_bytes + sum(size.at(fraction) for size in self._copied.values())
        inner_trips = self.largest_bytes(tile) / ceiling
        moved += 2 * inner_trips * sum(effort * size.at(fraction) for size, effort in self._inner_states)
        trip += moved * backend.profile.streamed_byte + _LAUNCHES_OF_A_TRIP * backend.launch_seconds
        trip += inner_trips * self._launches * backend.nested_launch_seconds
        first = self._first_write * self._crowding * min(self.largest_bytes(tile), ceiling)
        trip *= backend.slowdown_of_tile(min(self.largest_bytes(tile), ceiling))
        return first + trip / fraction * (1 if ceiling == math.inf else _NESTING_OVERHEAD)

    def best(self, ceiling: float) -> Tiling:
        return self.ranked(ceiling, is_complete=False)[0]

    def ranked(self, ceiling: float, is_complete: bool = True) -> list[Tiling]:
        """The tiles whose tensors, after any nesting, are at most `ceiling` bytes each, fastest first."""
        units, profile = self._loop.units, self._backend.profile
        tiles = sorted(
            {max(self.least, int(units / 2 ** (step / 2))) for step in range(2, 2 * units.bit_length() + 2)}
        )
        flat: list[Tiling] = []
        for tile in reversed(tiles):
            if self.largest_bytes(tile) <= ceiling:
                flat.append(Tiling(self.seconds(evened(tile, units, self.least, profile.alignment)), tile))
                # Once a tile is within the cache, smaller ones only add overhead.
                if not is_complete and self.largest_bytes(tile) * self._crowding <= profile.cache_size:
                    break
        inner = min(ceiling, profile.cache_size)
        nested = [
            Tiling(self.seconds(tile, inner), tile, is_nested=True)
            for tile in self._outer_tiles(max((tiling.tile for tiling in flat), default=0))
            if self.largest_bytes(tile) > inner
            and all(can_nest or size.at(tile / units) <= inner for size, can_nest in self._tiles)
        ]
        # If nothing is small enough, an index that comes closer is worth any amount of time.
        excess = self.largest_bytes(self.least) / max(ceiling, 1)
        return sorted(flat + nested) or [Tiling(self.seconds(self.least) * 16 * excess, self.least)]

    def _outer_tiles(self, longest_flat: int) -> set[int]:
        """The tiles under which to try a nested loop."""
        loop, tiles = self._loop, self._backend.outer_tiles
        if self._backend.fuses_reductions:
            # With no cache to stay in, nesting only helps a tile that is too thin.
            if longest_flat >= self._backend.profile.alignment:
                return set()
            # A nested loop cannot cut an axis that is reduced on the way to the results.
            if any(self._backend.staged_operand(t.node) for t in loop.tasks if t.node not in loop.sinks):
                tiles = tiles[:1]
        return {self.least, *(max(self.least, tile) for tile in tiles if loop.units >= 4 * tile)}


def _makers(loop: Loop, tasks: Tasks, task: Task) -> list[Task]:
    return [loop.computed[request] for request in tasks.operands(task) if request in loop.computed]


def _fused_in_trip(loop: Loop, tasks: Tasks, backend: Backend) -> set[Value]:
    """A value that is stored when whole, for its several readers, may have only one in this loop."""
    order = post_order(loop.sinks.values(), functools.partial(_makers, loop, tasks))
    stored = {value for node in loop.sinks for value in node.outputs}
    # To merge tiles' results, an op such as ArgMax reduces each tile a second time.
    stored.update(
        task.node.inputs[0] for task in order if task.is_reducing and task.rule.kind is not Kind.REDUCTION
    )
    views = backend.views(list(dict.fromkeys(task.node for task in order)), stored)
    return {value for value in views if traits.behind_aliases(value) in views}


def _most_live_tiles(loop: Loop, tasks: Tasks, fused: Collection[Value]) -> float:
    """How much one trip holds at once, in multiples of its largest tile."""
    makers = functools.partial(_makers, loop, tasks)

    def size(task: Task) -> float:
        is_stored = not (task.is_reducing or traits.is_free(task.node) or task.node.output in fused)
        return task.node.output.nbytes * is_stored

    order = post_order(loop.sinks.values(), makers)
    last_use: dict[Task, int] = {}
    for step, task in reversed(list(enumerate(order))):
        until = step if size(task) else last_use.get(task, step)
        for maker in makers(task):
            last_use[maker] = max(until, last_use.get(maker, 0))
    changes = [0.0] * (len(order) + 1)
    for step, task in enumerate(order):
        changes[step] += size(task)
        changes[last_use.get(task, step) + 1] -= size(task)
    return max(accumulate(changes)) / max(1, *map(size, order))


def _can_nest(request: Request) -> bool:
    return any(frame is None and n > 1 for frame, n in zip(request.cut, request.value.shape))


@functools.lru_cache(maxsize=4096, typed=True)
def evened(tile: int, units: int, least: int, alignment: int) -> int:
    """A tile of nearly this size, no larger, that leaves no remainder or else a small one."""
    if tile <= least:
        return least
    units = 0 if isinstance(units, Extent) else units
    lowest = max(least, math.ceil(0.7 * tile))
    step = max(1, (tile - lowest) // 4096)
    candidates = range(tile, lowest - 1, -step)
    return min(
        candidates, key=lambda t: (units % t > 0, t % alignment > 0, remainder(t, units, least) * 8 // t)
    )


def division(tile: int, units: int, least: int) -> tuple[int, int, int]:
    """The tile, the units that go before the loop, and the trips.

    If the units are unknown so are these, and some always go before the loop, unless there are none.
    """
    if not isinstance(units, Extent):
        left = remainder(tile, units, least)
        return tile, left, (units - left) // tile
    spare = derived(units - least, "Maximum", derived(units - least, "Sub", units, least), 0)
    trips = derived((units - least) // tile, "FloorDiv", spare, tile)
    # XLA compiles the body even for no trips, and its slices must then still lie within their operands.
    return derived(tile, "Minimum", units, tile), derived(tile + least - 1, "Sub", units, trips * tile), trips


def remainder(tile: int, units: int, least: int) -> int:
    """The units that go before the loop. A remainder too small to work with takes a whole tile along."""
    left = units % tile
    return left + tile if 0 < left < least else left
