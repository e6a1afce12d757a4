"""The graph that computes one trip of a loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tf_xopt.graph.ir import Graph, Value, post_order
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import DType, TensorType
from tf_xopt.passes.split.loops import Loop
from tf_xopt.passes.split.tasks import ROOT, Frame, Request, Task, Tasks
from tf_xopt.rules.rule import Tile, Window


@dataclass
class Result:
    """What a loop gives back for one sink: a state to merge, or tiles to put side by side."""

    sink: Task
    values: list[Value]  # those of the sink's results that are needed


@dataclass
class Trip:
    """A graph from the first unit of a tile and the stored values to the results' tiles or states."""

    graph: Graph
    stored: list[Value]
    widths: list[int]  # how many of the graph's outputs belong to each result


def build_trip(
    loop: Loop, tasks: Tasks, results: Sequence[Result], units: int, index_type: DType, is_compiled: bool
) -> Trip:
    """For a tile of `units` units."""
    builder = _TripBuilder(loop, tasks, units, index_type, is_compiled)
    for task in post_order((result.sink for result in results), builder.prerequisites):
        builder.run(task)
    outputs = [
        builder.made[r.sink]
        if r.sink.is_reducing
        else [builder.made[r.sink][value.index] for value in r.values]
        for r in results
    ]
    graph = builder.finish("tile", [value for group in outputs for value in group])
    return Trip(graph, list(builder.stored), [len(group) for group in outputs])


class _TripBuilder(Builder):
    def __init__(self, loop: Loop, tasks: Tasks, units: int, index_type: DType, is_compiled: bool) -> None:
        super().__init__(is_compiled)
        self._loop, self._tasks, self._units = loop, tasks, units
        self._first_unit = self.parameter(TensorType(index_type, ()))
        self.stored: dict[Value, Value] = {}
        self.made: dict[Task, Sequence[Value]] = {}
        self._windows: dict[Frame, Window] = {}

    def prerequisites(self, task: Task) -> list[Task]:
        """The tasks that make this one's operands, after those that make the positions to read them at."""
        operands, rule = self._tasks.operands(task), task.rule
        first = [operands[remap.using] for remap in rule.remaps.values() if remap.using is not None]
        return [
            self._loop.computed[request] for request in (*first, *operands) if request in self._loop.computed
        ]

    def run(self, task: Task) -> None:
        self.origin, self.device = task.node.origin, task.node.device
        operands = [self._tile(request) for request in self._tasks.operands(task)]
        windows = {label: self._window(frame, task.extent(label)) for label, frame in task.cuts}
        tile = Tile(self, task.node, task.rule, operands, windows)
        combiner = task.rule.combiner
        self.made[task] = combiner.partial(tile) if combiner and task.is_reducing else tile.build()

    def _tile(self, request: Request) -> Value:
        value, cut = request
        if request in self._loop.computed:
            task = self._loop.computed[request]
            x = self.made[task][value.index]
            # The task may make a larger tile, to serve other requests too.
            cut = tuple(None if done else frame for done, frame in zip(task.result(value.index).cut, cut))
            if not any(cut):
                return x
        elif value.contents is not None or value.extents:
            x = self.known(value)
        else:
            if value not in self.stored:
                self.stored[value] = self.parameter(value.type)
                self.stored[value].node.origin = value.node.origin
            x = self.stored[value]
        windows = [self._window(frame, n) if frame else None for frame, n in zip(cut, value.shape)]
        begin = [w.start if w and w.start else 0 for w in windows]
        x = self.slice(x, begin, [w.size if w and w.start else n for w, n in zip(windows, x.shape)])
        for axis, window in enumerate(windows):
            if window and window.listed:
                x = self.gather(x, window.listed, axis)
        return x

    def _window(self, frame: Frame, extent: int) -> Window:
        """The positions of a frame on an axis of this length."""
        if frame is ROOT:
            stride = extent // self._loop.units
            return Window(self._units * stride, self.times(self._first_unit, stride))
        lineage = []
        while frame is not ROOT and frame not in self._windows:
            assert frame.task is not None
            lineage.append((frame, frame.task))
            frame = dict(frame.task.cuts)[frame.label]
        for child, task in reversed(lineage):
            remap = task.rule.remaps[child.operand, child.label]
            guide = None if remap.using is None else self._tile(self._tasks.operands(task)[remap.using])
            self._windows[child] = remap.find(self, self._window(frame, task.extent(child.label)), guide)
            frame = child
        return self._windows[frame]
