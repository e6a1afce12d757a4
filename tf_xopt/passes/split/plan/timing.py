"""How long a loop takes with a given tile, and which tiles are worth trying."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.cost import work
from tf_xopt.cost.timing import without_page_faults
from tf_xopt.graph.extents import Size, planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.passes.split.plan.shares import balanced_tile
from tf_xopt.passes.split.tasks import Body, Request, Task
from tf_xopt.rules import Kind, traits
from tf_xopt.rules.contractions import copied_operands, is_of_matrices
from tf_xopt.rules.exchanges import Cluster
from tf_xopt.rules.regions import Window

_NESTING_OVERHEAD = 1.25
_OVERSIZE_PENALTY = 16  # ranks a tiling that cannot be made small enough behind those that can
_LAUNCHES_OF_A_TRIP = 4  # the cost of going round a loop once, in launches of an op


class Tiling(NamedTuple):
    seconds: float
    tile: int  # in units
    is_nested: bool = False  # whether the time assumes that a nested loop cuts the tile further
    is_turned: bool = True  # as in `Loop`


class _Amount(NamedTuple):
    """The bytes or the time of one trip, for the fraction of the loop that it covers."""

    total: float  # for a fraction of 1, without the halos
    halos: tuple[float, ...]  # one for each axis that is cut, as a fraction of its scale

    @staticmethod
    def of(whole: float, cuts: Iterable[tuple[Window | None, Size]]) -> _Amount:
        """From the amount for the whole tensor, and the windows on its axes with those axes' lengths."""
        halos = []
        for window, length in cuts:
            if window and length:
                whole *= window.scale / length
                halos.append(window.halo / window.scale)
        return _Amount(whole, tuple(halos))

    def at(self, fraction: float) -> float:
        amount = self.total
        for halo in self.halos:
            amount *= fraction + halo
        return amount


def _bytes_of(request: Request) -> _Amount:
    return _Amount.of(request.value.nbytes, zip(request.region, request.value.shape))


class _PartialBytes(NamedTuple):
    """What a reduction of one tile stores between its stages."""

    node: Node
    operand: Request
    backend: Backend

    def at(self, fraction: float) -> float:
        shape = [
            max(1, round(fraction * planned(window.scale)) + window.halo) if window else n
            for window, n in zip(self.operand.region, self.operand.value.shape)
        ]
        return self.backend.partial_bytes(self.node, shape)


class _Tensor(NamedTuple):
    """Something that a trip stores."""

    bytes: _Amount | _PartialBytes
    can_nest: bool  # whether it has an axis left for a nested loop to cut


class _Op(NamedTuple):
    node: Node
    arithmetic_seconds: _Amount
    read: list[_Amount]
    written: list[_Amount]


class LoopModel:
    """Estimates of time for one body. `fused` is what `fused_values` gives for its graph.

    Where fusion can be relied on, only the tiles that are stored bound the tile's size, unless the user has
    put a ceiling on every tensor (`counts_fused`).
    """

    def __init__(self, body: Body, fused: Collection[Value], backend: Backend, counts_fused: bool) -> None:
        self.body, self._backend = body, without_page_faults(backend)
        self._page_fault_seconds = backend.page_fault_seconds
        self._fused = _fused_in_trip(body, backend) if backend.fuses_reductions else fused
        self._uncounted = self._fused if backend.fuses_reductions and not counts_fused else ()
        self._sinks = {result.sink.node for result in body.results}
        self._stored = {request.value for request in body.reads}
        slices = {request: _bytes_of(request) for request in body.reads if not request.is_whole}
        self._slices = list(slices.values())  # of stored values, which each trip copies
        self._evened: dict[tuple[int, Cluster | None], int] = {}
        self._ops: list[_Op] = []
        self._tensors: list[_Tensor] = []
        # The operands of products that no trip changes, and that each lays out anew: for the kernel, beside
        # the product's other tensors, and before that for an einsum whose batch axes are not the first.
        self._repacked: list[tuple[int, list[_Amount]]] = []
        self._merged_bytes = 0  # by each trip, weighted by the effort of merging
        self._merged_if_nested: list[
            tuple[_Amount, int]
        ] = []  # by each trip of a nested loop, and the effort
        for task in body.order:
            if not traits.is_free(task.node):
                self._add(task)
        if backend.fuses_reductions:  # the slices that fused tiles are made from may be the largest stored
            self._tensors += [_Tensor(size, _can_nest(request)) for request, size in slices.items()]
            # Those that do not shrink with the tile must fit side by side.
            fixed = [size.total for size, _ in self._tensors if isinstance(size, _Amount) and not size.halos]
            self._tensors.append(_Tensor(_Amount(sum(fixed), ()), True))
        self._seconds_per_tile = sum(task.rule.seconds_per_tile for task in body.order)
        if self._seconds_per_tile:  # a nested loop cannot cut the other axes of a user's loop
            self._tensors = [tensor._replace(can_nest=False) for tensor in self._tensors]
        self._tensors = list(dict.fromkeys(self._tensors))
        # How many times over the tiles press on the cache, whose size allows for an operand and a result.
        self._crowding = max(1, _most_live_tiles(body, self._fused) / 2)
        self._launches = _LAUNCHES_OF_A_TRIP + sum(bool(op.written) for op in self._ops)

    def _add(self, task: Task) -> None:
        node, combiner, backend = task.node, task.rule.combiner, self._backend
        operands = self.body.tasks.operands(task)
        results = [task.result(index) for index in range(len(node.outputs))]
        if combiner and task.is_reducing:
            self._merged_bytes += combiner.effort * sum(value.nbytes for value in node.outputs)
        else:
            counted = [result for result in results if result.value not in self._uncounted]
            self._tensors += [_Tensor(_bytes_of(result), _can_nest(result)) for result in counted]
            if combiner and task.rule.reduced and node in self._sinks:
                self._merged_if_nested += [(_bytes_of(result), combiner.effort) for result in results]
        if staged := backend.staged_operand(node):
            operand = operands[node.inputs.index(staged)]
            self._tensors.append(_Tensor(_PartialBytes(node, operand, backend), _can_nest(operand)))
            if task.is_reducing and traits.behind_aliases(staged) in self._uncounted:
                self._tensors += [_Tensor(_bytes_of(result), True) for result in results]
        cuts = [(window, task.extent(label)) for label, window in task.cuts]
        if lowered := backend.lowered_bytes(node):
            self._tensors.append(_Tensor(_Amount.of(lowered, cuts), False))
        read, written = (
            [_bytes_of(r) for r in requests if r.value not in self._fused or r.value in self._stored]
            for requests in (operands, results)
        )
        if node.op == "Einsum":
            copied = copied_operands(node)
            written += [_bytes_of(r) for r in (*operands, *results) if r.value in copied]
            self._repacked += [(r.value.nbytes, []) for r in operands if r.is_whole and r.value in copied]
        seconds = backend.arithmetic_seconds(node) * backend.slowdown_in_loop(node)
        self._ops.append(_Op(node, _Amount.of(seconds, cuts), read, written))
        if task.rule.kind is Kind.CONTRACTION and is_of_matrices(node):
            others = [_bytes_of(request) for request in (*operands, *results) if not request.is_whole]
            self._repacked += [(r.value.nbytes, others) for r in operands if r.is_whole]

    def largest_bytes(self, tile: Size) -> float:
        """The size of a trip's largest tensor."""
        fraction = tile / self.body.units
        return max((size.at(fraction) for size, _ in self._tensors), default=0)

    def _largest_cut_bytes(self, tile: Size) -> float:
        """Of the tensors that shrink with the tile. Only a nested loop can make the others smaller."""
        cut = (size for size, _ in self._tensors if size.at(0) < size.at(1))
        return max((size.at(tile / self.body.units) for size in cut), default=0)

    def seconds(self, tile: int, inner_bytes: float = math.inf) -> float:
        """For the whole loop. Nested loops are assumed to cut each tensor down to `inner_bytes`."""
        fraction, backend, largest = tile / self.body.units, self._backend, self.largest_bytes(tile)
        inner_bytes = max(inner_bytes, 1)  # there may be no room
        trip = sum(
            work.op_seconds(
                op.node,
                backend,
                op.arithmetic_seconds.at(fraction),
                [size.at(fraction) for size in op.read],
                [size.at(fraction) for size in op.written],
                inner_bytes,
                self._crowding,
            )
            for op in self._ops
        )
        trip += self._seconds_per_tile
        # A product's largest tensor is taken to need no packing, which holds only for a tile.
        for size, others in self._repacked:
            unpacked = max((other.at(fraction) for other in others), default=0)
            trip += backend.profile.packed_byte * max(0, size - unpacked)
        inner_trips = largest / inner_bytes
        moved = 2 * self._merged_bytes + sum(size.at(fraction) for size in self._slices)
        moved += 2 * inner_trips * sum(effort * size.at(fraction) for size, effort in self._merged_if_nested)
        trip += moved * backend.profile.streamed_byte + _LAUNCHES_OF_A_TRIP * backend.launch_seconds
        trip += inner_trips * self._launches * backend.nested_launch_seconds
        trip *= backend.slowdown_of_tile(min(largest, inner_bytes))
        first_trip = self._page_fault_seconds * self._crowding * min(largest, inner_bytes)
        if inner_bytes < math.inf:
            trip *= _NESTING_OVERHEAD * self._overlap(inner_bytes / max(largest, inner_bytes))
        return first_trip + trip / fraction

    def _overlap(self, fraction: float) -> float:
        """How many times over the arithmetic is done in tiles of this fraction of an axis, for their halos.

        The other axes of an image are taken to have halos like those of the one that the loop cuts.
        """
        amounts = [op.arithmetic_seconds for op in self._ops if op.arithmetic_seconds.halos]
        total = sum(amount.total for amount in amounts)
        repeated = sum(amount.total * max(0, *amount.halos) for amount in amounts)
        return 1 + repeated / total / fraction if repeated else 1

    def best(self, ceiling: float) -> Tiling:
        return self.ranked(ceiling, is_complete=False)[0]

    def ranked(self, ceiling: float, is_complete: bool = True) -> list[Tiling]:
        """The tilings whose tensors, after any nesting, are at most `ceiling` bytes each, fastest first."""
        units, least, cache_size = (
            planned(self.body.units),
            self.body.least_tile,
            self._backend.profile.cache_size,
        )
        tiles = {max(least, int(units / 2 ** (step / 2))) for step in range(2, 2 * units.bit_length() + 2)}
        flat: list[Tiling] = []
        for tile in sorted(tiles, reverse=True):
            if (largest := self.largest_bytes(tile)) <= ceiling:
                flat.append(Tiling(self.seconds(self.evened(tile)), tile))
                # Once a tile is within the cache, smaller ones only add overhead.
                if not is_complete and largest * self._crowding <= cache_size:
                    break
        inner = min(ceiling, cache_size)
        outer = self._outer_tiles(flat[0].tile if flat else 0)
        if not flat and not self._backend.fuses_reductions:
            outer.add(max((tile for tile in tiles if self._largest_cut_bytes(tile) <= inner), default=least))
        nested = [
            Tiling(self.seconds(tile, inner), tile, is_nested=True)
            for tile in outer
            if self.largest_bytes(tile) > inner
            and all(can_nest or size.at(tile / units) <= inner for size, can_nest in self._tensors)
        ]
        if flat or nested:
            return sorted(flat + nested)
        # If nothing is small enough, an index that comes closer is worth any amount of time.
        return [
            Tiling(
                self.seconds(least) * _OVERSIZE_PENALTY * self.largest_bytes(least) / max(ceiling, 1), least
            )
        ]

    def evened(self, tile: int, cluster: Cluster | None = None) -> int:
        """A workable tile of at most this size, with the least remainder or the evenest shares."""
        if (tile, cluster) not in self._evened:
            body, alignment = self.body, self._backend.profile.alignment
            self._evened[tile, cluster] = (
                balanced_tile(body, tile, cluster, alignment) if cluster else _evened(tile, body, alignment)
            )
        return self._evened[tile, cluster]

    def _outer_tiles(self, longest_flat_tile: int) -> set[int]:
        """The tiles inside which to try a nested loop."""
        backend, least, tiles = self._backend, self.body.least_tile, self._backend.outer_tiles
        if backend.fuses_reductions:
            # With no cache to stay in, nesting only helps a tile that is too thin.
            if longest_flat_tile >= backend.profile.alignment:
                return set()
            # A nested loop cannot cut an axis that is reduced on the way to the results.
            if any(backend.staged_operand(t.node) for t in self.body.order if t.node not in self._sinks):
                tiles = tiles[:1]
        return {least, *(max(least, tile) for tile in tiles if self.body.units >= 4 * tile)}


def _fused_in_trip(body: Body, backend: Backend) -> set[Value]:
    """A value that is stored when whole, for its several readers, may have only one in this loop."""
    stored = {value for result in body.results for value in result.sink.node.outputs}
    # To merge tiles' results, an op such as ArgMax reduces each tile a second time.
    stored.update(t.node.inputs[0] for t in body.order if t.is_reducing and t.rule.kind is not Kind.REDUCTION)
    views = backend.views(list(dict.fromkeys(task.node for task in body.order)), stored)
    return {value for value in views if traits.behind_aliases(value) in views}


def _most_live_tiles(body: Body, fused: Collection[Value]) -> float:
    """Roughly how many tiles compete for the cache, in multiples of the largest."""
    sizes = {
        task: 0
        if task.is_reducing or traits.is_free(task.node) or task.node.output in fused
        else task.node.output.nbytes
        for task in body.order
    }
    last_use: dict[Task, int] = {}
    for step, task in reversed(list(enumerate(body.order))):
        until = step if sizes[task] else last_use.get(task, step)
        for maker in body.prerequisites(task):
            last_use[maker] = max(until, last_use.get(maker, 0))
    changes = [0.0] * (len(sizes) + 1)
    for step, (task, size) in enumerate(sizes.items()):
        changes[step] += size
        changes[last_use.get(task, step) + 1] -= size
    return max(accumulate(changes)) / max(1, *sizes.values())


def _can_nest(request: Request) -> bool:
    return any(window is None and n > 1 for window, n in zip(request.region, request.value.shape))


def _evened(tile: int, body: Body, alignment: int) -> int:
    if tile <= (least := body.least_tile):
        return least
    lowest = max(least, math.ceil(0.7 * tile))
    candidates = range(tile, lowest - 1, -max(1, (tile - lowest) // 4096))

    def unevenness(tile: int) -> tuple[int, ...]:
        left = body.remainder(tile) if isinstance(body.units, int) else 0
        return left > 0, left > tile, tile % alignment > 0, left * 8 // tile

    return min(candidates, key=unevenness)
