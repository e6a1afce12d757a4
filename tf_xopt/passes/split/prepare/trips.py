"""One trip of a loop, written out as a graph.

The emitter makes a loop's body from it. The planner asks for it only when a trip needs loops of its own,
and then plans that graph like any other.
"""

from __future__ import annotations

from collections.abc import Sequence

from tf_xopt.graph.extents import Size, number, planned
from tf_xopt.graph.ir import Graph, Value, post_order
from tf_xopt.graph.loops import without_dead_state
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import INT64, DType, TensorType
from tf_xopt.passes.split.tasks import Body, Request, Result, Task
from tf_xopt.rules.regions import Clip, Lookup, Region, Window, Wrap
from tf_xopt.rules.rule import Positions, Tile, index_type
from tf_xopt.rules.slicing import take_ranges

_MOST_SLICED_AXES = 7


def trip_graph(body: Body, tile: Size, is_compiled: bool, is_first: bool = False) -> Graph:
    """From the tile's first unit and the body's operands to the parts of its results.

    The trip that `is_first` starts at unit 0, and leaves out the sinks' overhangs.
    """
    builder = _TripBuilder(body, tile, is_compiled, is_first)
    for task in body.order:
        builder.run(task)
    parts = [part for result in body.results for part in builder.parts_of(result)]
    builder.parameters[1:] = [builder.stored[value] for value in body.operands]
    return without_dead_state(builder.finish("tile", parts))


def _position_type(body: Body) -> DType:
    """A type that holds every position, those beyond the ends of an axis too."""
    lengths = {n for task in body.order for v in (*task.node.inputs, *task.node.outputs) for n in v.shape}
    windows = {w for task in body.order for r in body.tasks.operands(task) for w in r.region if w}
    reaches = [
        abs(w.offset) + abs(w.step) * (planned(w.scale) + w.halo) for w in windows if w.offset or w.halo
    ]
    return index_type(max(lengths, default=1), *reaches)


class _TripBuilder(Builder):
    def __init__(self, body: Body, tile: Size, is_compiled: bool, is_first: bool) -> None:
        super().__init__(is_compiled)
        self._body, self._tile, self._is_first = body, tile, is_first
        self._first_unit = self.parameter(TensorType(_position_type(body), ()))
        self.stored: dict[Value, Value] = {}
        self.made: dict[Task, Sequence[Value]] = {}
        self._listed: dict[Lookup, Value] = {}

    def run(self, task: Task) -> None:
        self.origin, self.device = task.node.origin, task.node.device
        operands = [self._requested(request) for request in self._body.tasks.operands(task)]
        kept = task
        if self._is_first and task.is_reducing and task.overhang:
            [(label, window)] = task.cuts
            kept = Task(task.node, ((label, window._replace(offset=0, halo=window.offset)),))
            operands = list(map(self._end_of, operands, self._body.tasks.operands(kept)))

        def read(operand: int, axis: int) -> Positions | None:
            window = self._body.tasks.operands(kept)[operand].region[axis]
            return None if window is None else self._positions(window)

        cuts = {label: self._positions(window) for label, window in kept.windows().items()}
        tile, combiner = Tile(self, task.node, task.rule, operands, cuts, read), task.rule.combiner
        self.made[task] = combiner.partial(tile) if combiner and task.is_reducing else tile.build()

    def parts_of(self, result: Result) -> Sequence[Value]:
        sink, made = result.sink, self.made[result.sink]
        if sink.is_reducing:
            return made
        if not (self._is_first and sink.overhang):
            return [made[value.index] for value in result.values]
        size = number(sink.cuts[0][1].size(self._tile, self._body.units)) - sink.overhang
        return [self.slice_axis(made[v.index], result.axis(v), sink.overhang, size) for v in result.values]

    def slice(self, x: Value, begin: Sequence[Value | Size], shape: Sequence[Size]) -> Value:
        """The gradient of a repeat has more axes than the ordinary kernel takes, but most are of size 1."""
        if x.rank <= _MOST_SLICED_AXES or tuple(shape) == x.shape:
            return super().slice(x, begin, shape)
        long = [axis for axis, n in enumerate(x.shape) if n != 1]
        squeezed = self.reshape(x, (x.shape[axis] for axis in long))
        part = super().slice(squeezed, [begin[axis] for axis in long], [shape[axis] for axis in long])
        return self.reshape(part, shape)

    def _end_of(self, tile: Value, request: Request) -> Value:
        """The last positions of a tile, as many as the request has."""
        shape = request.type(self._tile, self._body.units).shape or ()
        return self.slice(
            tile, [0 if m == n else number(m) - number(n) for m, n in zip(tile.shape, shape)], shape
        )

    def _requested(self, request: Request) -> Value:
        value, region = request
        if task := self._body.makers.get(request):
            return self._part(self.made[task][value.index], task.result(value.index).region, region)
        if value.contents is not None or value.extents:
            return self._read(self.known(value), region)
        if value not in self.stored:
            self.stored[value] = self.parameter(value.type)
            self.stored[value].node.origin = value.node.origin
        return self._read(self.stored[value], region)

    def _part(self, tile: Value, made: Region, wanted: Region) -> Value:
        """A region, out of a tile that was made for a larger one."""
        if made == wanted:
            return tile
        ranges = [range(planned(n)) for n in tile.shape]
        for axis, (outer, inner) in enumerate(zip(made, wanted)):
            if outer and inner and outer != inner:
                start, step = (inner.offset - outer.offset) // outer.step, inner.step // outer.step
                ranges[axis] = ranges[axis][start::step][: number(inner.size(self._tile, self._body.units))]
        left = tuple(None if outer else inner for outer, inner in zip(made, wanted))
        return self._read(take_ranges(self, tile, ranges), left)

    def _read(self, x: Value, region: Region) -> Value:
        """A region of a tensor that is whole on the axes that the region cuts."""
        if not any(region):
            return x
        cuts = [window and self._positions_within(window, n) for window, n in zip(region, x.shape)]
        begin = [cut.start if cut and cut.start else 0 for cut in cuts]
        x = self.slice(x, begin, [cut.size if cut and cut.start else n for cut, n in zip(cuts, x.shape)])
        for axis, cut in enumerate(cuts):
            if cut and cut.listed:
                x = self.gather(x, cut.listed, axis)
        return x

    def _positions_within(self, window: Window, length: Size) -> Positions:
        positions = self._positions(window)
        if window.stays_within(length):
            return positions
        return Positions(positions.size, listed=self.clip(positions.all(self), 0, number(length) - 1))

    def _positions(self, window: Window) -> Positions:
        size = window.size(self._tile, self._body.units)
        if isinstance(window.index, Lookup):
            counted = self._lookup(window.index)
        else:
            first = self.times(self._first_unit, window.scale // self._body.units)
            if window.is_run:
                return Positions(size, self.plus(first, window.offset), window=window)
            counted = Positions(size, first).all(self)
        if window.offset or window.step != 1:
            wide = INT64 in (counted.dtype, self._first_unit.dtype)
            counted = self.times(self.cast(counted, INT64) if wide else counted, window.step)
        return Positions(size, listed=self.plus(counted, window.offset), window=window)

    def _lookup(self, lookup: Lookup) -> Value:
        def unlisted(lookup: Lookup) -> list[Lookup]:
            inner = lookup.window.index
            return [inner] if isinstance(inner, Lookup) and inner not in self._listed else []

        for each in post_order([lookup], unlisted):
            if each not in self._listed:
                self._listed[each] = self._list(each)
        return self._listed[lookup]

    def _list(self, lookup: Lookup) -> Value:
        length = lookup.map.length
        if isinstance(lookup.map, Wrap):
            return self.map("FloorMod", self._positions(lookup.window).all(self), length)
        if isinstance(lookup.map, Clip):
            return self.clip(self._positions(lookup.window).all(self), 0, length - 1)
        assert isinstance(lookup.source, Request)
        listed = self.cast(self._requested(lookup.source), INT64)
        # XLA reads the nearest row, where the executor's kernel raises.
        return self.cast(self.clip(listed, 0, length - 1), index_type(length)) if self.is_compiled else listed
