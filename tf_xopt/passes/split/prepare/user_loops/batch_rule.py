"""An op of our own that stands for a user's loop, and whose rule runs the loop on a tile of its batch.

Its operands and results are tensors, with each list stacked, so the splitter treats it like any other op. A
rule cannot both cut some results and sum others, so one loop may become two nodes. Where both run on the
same tile, they are built as one While. So that they do, the second has a result of the first as one more
operand, which it never reads.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tf_xopt.graph import stacks
from tf_xopt.graph.extents import number
from tf_xopt.graph.ir import INTERNAL, PARAMETER, Graph, Node, Value
from tf_xopt.graph.loops import Carried, add_loop, counting_to
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.trip_counts import is_loop
from tf_xopt.graph.types import INT32, VARIANT, TensorType
from tf_xopt.passes.split.prepare.user_loops.batch_axis import LIST_OPS, BatchAxis, rule_in_loop, tensor_type
from tf_xopt.rules import Kind, Rule, traits
from tf_xopt.rules.combiners import Fold, State
from tf_xopt.rules.rule import Labels, Positions, Tile, describes

BATCHED = f"{INTERNAL}Batched"
_BATCH = 0  # the label


class Cost(NamedTuple):
    """Of all trips."""

    flops: int
    effort: float  # as in `Rule`
    seconds_per_tile: float  # what does not shrink with the tile: launches, and reading the weights
    scratch_per_row: float
    scratch_per_tile: int


@dataclass(eq=False)
class BatchedLoop:
    """What the nodes for one loop share. Positions are in its state."""

    loop: Node  # with only the state that the results need
    trips: int
    batch: BatchAxis
    blank: dict[int, str]  # lists that start with no items, each with the op that makes one
    built: WeakKeyDictionary[Builder, dict[Hashable, Node]] = field(default_factory=WeakKeyDictionary)

    @property
    def body(self) -> Graph:
        return self.loop.attrs["body"]

    @property
    def given(self) -> list[Value]:
        """The body's parameters that the nodes have an operand for."""
        return [x for i, x in enumerate(self.body.parameters) if i not in self.blank]

    def labels(self, parameter: Value) -> Labels:
        cut, shape = self.batch.axes.get(parameter), self.batch.unmerged_shape(parameter)
        return tuple(_BATCH if axis == cut else None for axis in range(len(shape)))


def batched(
    builder: Builder, loop: BatchedLoop, operands: Sequence[Value], parts: Sequence[Sequence[int]], cost: Cost
) -> dict[int, Value]:
    """The results, by position. `parts` has the positions of the cut ones, of the summed ones, or both."""
    batch, parameters = loop.batch, loop.body.parameters
    results: dict[int, Value] = {}
    operands = [builder.reshape(x, batch.unmerged_shape(given)) for x, given in zip(operands, loop.given)]
    labelled = loop.given
    for part in parts:
        types = [
            TensorType(tensor_type(parameters[i]).dtype, batch.unmerged_shape(parameters[i])) for i in part
        ]
        attrs = {"loop": loop, "operands": tuple(labelled), "results": tuple(part), "cost": cost}
        made = dict(zip(part, builder.append(BATCHED, operands, attrs, types).outputs))
        results |= {
            i: builder.reshape(x, batch.tile_shape(parameters[i], batch.extent)) for i, x in made.items()
        }
        largest = max(part, key=lambda i: parameters[i].nbytes)
        operands, labelled = [*operands, made[largest]], [*labelled, parameters[largest]]
        cost = cost._replace(flops=0, seconds_per_tile=0)
    return results


class _Sums(Fold):
    def state_types(self, node: Node) -> list[TensorType]:
        return [TensorType(value.dtype.accumulator, value.shape) for value in node.outputs]

    def passes(self, node: Node, is_compiled: bool) -> list[bool]:
        return [False]

    def partial(self, tile: Tile) -> State:
        return [tile.builder.cast(x, x.dtype.accumulator) for x in tile.build()]

    def merge(self, builder: Builder, node: Node, old: State, new: State) -> list[Value]:
        return [builder.map(self.op, a, b) for a, b in zip(old, new)]


_SUMS = _Sums("AddV2")


def _scratch_bytes(node: Node) -> int:
    """Also for a node with a tile's shapes."""
    loop, cost = node.attrs["loop"], node.attrs["cost"]
    axes = loop.batch.axes
    rows = next(
        x.shape[axes[parameter]] for x, parameter in zip(node.inputs, loop.given) if parameter in axes
    )
    return int(cost.scratch_per_tile + cost.scratch_per_row * number(rows))


traits.needs_scratch(BATCHED, _scratch_bytes)


@describes(BATCHED, "")
def _batched(node: Node) -> Rule:
    loop, cost = node.attrs["loop"], node.attrs["cost"]
    results = [loop.labels(loop.body.parameters[i]) for i in node.attrs["results"]]
    return Rule(
        Kind.OTHER,
        [loop.labels(x) for x in node.attrs["operands"]],
        results,
        cost.flops,
        cost.effort,
        combiner=None if _BATCH in results[0] else _SUMS,
        rebuild=_rebuild,
        needs_runs=True,
        seconds_per_tile=cost.seconds_per_tile,
    )


def _rebuild(tile: Tile) -> list[Value]:
    builder, loop, cut = tile.builder, tile.node.attrs["loop"], tile.cuts.get(_BATCH)
    key = tuple(tile.operands[: len(loop.given)]), builder.controls, cut and (cut.size, cut.start)
    built = loop.built.setdefault(builder, {})
    if key not in built:
        built[key] = _Tiled(loop, cut).loop(builder, tile.operands)
    results = (built[key].outputs[_Tiled.FRONT + i] for i in tile.node.attrs["results"])
    tensors = (stacks.stacked(builder, x) if x.dtype == VARIANT else x for x in results)
    return [builder.reshape(x, tile.shape(index)) for index, x in enumerate(tensors)]


class _Tiled:
    """Builds a loop for one tile, or for the whole batch if there is no cut."""

    FRONT = 3  # its state starts with a counter, the number of trips, and the tile's first row

    def __init__(self, loop: BatchedLoop, cut: Positions | None) -> None:
        self._loop, self._batch, self._cut = loop, loop.batch, cut
        self._rows = number(cut.size) if cut else loop.batch.extent

    def _type(self, value: Value) -> TensorType:
        type = tensor_type(value)._replace(shape=self._batch.tile_shape(value, self._rows))
        return value.type._replace(holds=type) if value.dtype == VARIANT else type

    def loop(self, builder: Builder, operands: Sequence[Value]) -> Node:
        first = self._cut.start if self._cut and self._cut.start else builder.ints(0)
        state = [*map(Carried.of, (builder.ints(0), builder.ints(self._loop.trips), first))]
        given = dict(zip(self._loop.given, operands))
        for position, parameter in enumerate(self._loop.body.parameters):
            type = self._type(parameter)
            if op := self._loop.blank.get(position):
                start = stacks.new_list(builder, op, stacks.length_of(type), stacks.item_type(type))
            else:
                start = builder.reshape(given[parameter], self._batch.tile_shape(parameter, self._rows))
                if self._cut and parameter in self._batch.summed:  # only one tile adds what it starts from
                    start = builder.select(builder.map("Equal", first, 0), start, 0)
                start = self._listed(builder, start, position) if parameter.dtype == VARIANT else start
            state.append(Carried(start, type))
        return add_loop(builder, state, counting_to(1), self._step, self._loop.loop, parallel_iterations=1)

    def _listed(self, builder: Builder, tensor: Value, position: int) -> Value:
        """A list that was stacked only to get here is used as it is. XLA pops only what was pushed."""
        if tensor.op == "TensorListStack":
            items = tensor.node.inputs[0]
            is_popped = stacks.sole_update(self._loop.loop, position, "TensorListPopBack")
            if not is_popped or (
                is_loop(items.node) and stacks.sole_update(items.node, items.index, "TensorListPushBack")
            ):
                return items
        return stacks.listed(builder, tensor)

    def _step(self, builder: Builder, state: list[Value]) -> tuple[list[Value], list[Node]]:
        count, trips, first = state[: self.FRONT]
        results = self._inlined(builder, self._loop.body, state[self.FRONT :], first)
        return [builder.plus(count, 1), trips, first, *results], []

    def _inlined(
        self, builder: Builder, graph: Graph, arguments: Sequence[Value], first: Value
    ) -> list[Value]:
        values = dict(zip(graph.parameters, arguments))
        for node in (node for node in graph.nodes if node.op != PARAMETER):
            builder.origin, builder.device = node.origin, node.device
            values.update(
                zip(node.outputs, self._run(builder, node, [values[x] for x in node.inputs], first))
            )
        return [values[x] for x in graph.outputs]

    def _nested(self, builder: Builder, loop: Node, operands: list[Value], first: Value) -> Sequence[Value]:
        """The tile's first row goes at the end of its state."""
        body, cond = loop.attrs["body"], loop.attrs["cond"]
        return add_loop(
            builder,
            [
                *(Carried(x, self._type(like)) for x, like in zip(operands, body.parameters)),
                Carried.of(first),
            ],
            lambda inner, state: (self._inlined(inner, cond, state, state[-1]), []),
            lambda inner, state: ([*self._inlined(inner, body, state, state[-1]), state[-1]], []),
            loop,
            parallel_iterations=1,
        ).outputs

    def _run(self, builder: Builder, node: Node, operands: list[Value], first: Value) -> Sequence[Value]:
        if self._cut and is_loop(node):
            return self._nested(builder, node, operands, first)
        cut = [x for x in (*node.outputs, *node.inputs) if x in self._batch.axes]
        if not cut or not self._cut:
            return builder.copy(node, operands).outputs
        positions = Positions(
            self._rows * self._batch.scale(cut[0]), builder.times(first, self._batch.scale(cut[0]))
        )
        if node.op == "Const":
            whole, axis = builder.copy(node, []).output, self._batch.axes[node.output]
            return [builder.gather(whole, positions.all(builder), axis)]
        if node.op in LIST_OPS:
            types = [self._type(x) for x in node.outputs]
            if node.op in stacks.BLANK_LISTS:
                operands = [builder.constant(stacks.item_type(types[0]).shape, INT32), operands[1]]
            elif node.op == "TensorListGetItem":
                operands = [*operands[:2], builder.constant(types[0].shape, INT32)]
            elif node.op == "TensorListPopBack":
                operands = [operands[0], builder.constant(types[1].shape, INT32)]
            return builder.add(node.op, operands, types, **node.attrs).outputs
        rule = rule_in_loop(node)
        assert rule is not None
        tile = Tile(builder, node, rule, operands, {self._batch.labels[node]: positions})
        if node.output in self._batch.axes or rule.combiner is None:
            return tile.build()
        return rule.combiner.finish(builder, node, rule.combiner.partial(tile))
