"""Runs a loop's gradient in segments of time, so that only one segment's stacks exist at once.

The forward loop stacks nothing. It keeps its state as it is at the start of each segment: a *checkpoint*.
The backward loop becomes a loop over the segments, last first. Each of its trips runs the forward body again
from a checkpoint, this time with stacks (the *replay*), and then the backward body for as many trips.

A replay counts its trips and never asks the forward condition. It holds only pure ops. What it needs from
others, such as a draw or a variable that the loop changes, the forward loop *records* on every trip.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.graph import stacks
from tf_xopt.graph.ir import PARAMETER, Graph, Node, Value, behind_identities, invariant_operands
from tf_xopt.graph.loops import (
    Carried,
    Copier,
    add_loop,
    carried_into,
    counting_to,
    is_users_loop,
    restricted,
    state_of,
    without_dead_state,
)
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.stacks import Stack, Tape, item_count, tapes_into
from tf_xopt.graph.trip_counts import exact_trips, trip_bound, trip_counter
from tf_xopt.graph.types import INT32, VARIANT
from tf_xopt.passes.same_bits.verifier import broken_tags
from tf_xopt.passes.split.prepare.user_loops.declined import Declined
from tf_xopt.rules import Kind, kind_of
from tf_xopt.sizes import format_size

_DONE = "_xopt_segments"  # on a loop over segments: what the report says of it
_LEVEL = "_xopt_replay"  # on a replay: how many times its trips have run before
_MOST_LEVELS = 2
_WORTHWHILE = 0.75  # segments must bring the stacks down to this share
_LEAST_SEGMENTS = 2


def with_segments(graph: Graph, most_bytes: float, backend: Backend) -> Graph:
    """For each loop whose stacks together take more than this; the same object if none can be cut."""
    result = graph
    # A loop over segments takes the place of the backward loop, so the loops keep their numbers.
    for number in range(sum(map(is_users_loop, graph.nodes))):
        backward = [node for node in result.nodes if is_users_loop(node)][number]
        tape = max(tapes_into(result, backward), key=lambda tape: tape.nbytes, default=None)
        if tape is not None and _held_bytes(tape, backend) > most_bytes:
            try:
                result = _segmented(result, tape, most_bytes, backend)
            except Declined:
                continue
    return graph if result is graph else without_dead_state(result)


def _held_bytes(tape: Tape, backend: Backend) -> int:
    return tape.nbytes + sum(backend.header_bytes(item_count(stack.filled)) for stack in tape.stacks)


def segments_among(nodes: Iterable[Node]) -> Iterator[tuple[Node, str]]:
    """The loops over segments, each with what was done."""
    return ((node, node.attrs[_DONE].decode()) for node in nodes if _DONE in node.attrs)


def why_unsegmented(graph: Graph, tape: Tape, backend: Backend) -> str | None:
    try:
        _segmented(graph, tape, math.inf, backend)
    except Declined as reason:
        return str(reason)
    return None


class _Replay(NamedTuple):
    """What it takes to compute a tape's elements again. Positions are in the forward loop's state."""

    changing: list[int]  # these get checkpoints
    unchanging: list[int]
    recorded: list[Value]

    @staticmethod
    def of(tape: Tape) -> _Replay:
        body: Graph = tape.forward.attrs["body"]
        fixed = {i for i, x in enumerate(body.parameters) if x.contents is not None}
        fixed.update(invariant_operands(tape.forward))
        once = _run_once(body, fixed)
        elements = [stack.pushed for stack in tape.stacks]
        nodes = carried_into(
            body,
            (x.node for x in elements),
            lambda node: () if node in once else [x.node for x in node.inputs],
        )
        positions = [i for i, x in enumerate(body.parameters) if x.node in nodes]
        changing = [i for i in positions if i not in fixed]
        read = [*elements, *(body.outputs[i] for i in changing)]
        read += [x for node in nodes if node not in once for x in node.inputs]
        recorded = list(dict.fromkeys(x for x in read if x.node in once))
        if not all(stacks.is_sized(x.type) for x in (*recorded, *(body.parameters[i] for i in changing))):
            raise Declined("its state holds a list, or a tensor of unknown size")
        return _Replay(changing, [i for i in positions if i in fixed], recorded)


def _run_once(body: Graph, fixed: set[int]) -> set[Node]:
    """The nodes that a replay cannot hold, with those that make their results no larger: a draw's mask."""
    found: set[Node] = set()
    unsaved = {x for i, x in enumerate(body.parameters) if i not in fixed and not x.dtype.is_plain}
    for node in body.nodes:
        data = [x for x in node.inputs if x.size != 1 or x.node in found]
        if node.op == PARAMETER:
            continue
        if not node.is_pure or not unsaved.isdisjoint(node.inputs):
            found.add(node)
            unsaved.update(x for x in node.outputs if not x.dtype.is_plain)
        elif len(data) == 1 and data[0].node in found and len(body.consumers[data[0]]) == 1:
            is_no_larger = kind_of(node) is Kind.ELEMENTWISE and node.output.nbytes <= data[0].nbytes
            found.update([node] * is_no_larger)
    return found


def _has_sized_elements(stack: Stack) -> bool:
    """An element may also be an inner loop's stack, or what a branch saves for its gradient."""
    if stack.pushed.dtype != VARIANT:
        return stacks.is_sized(stack.pushed.type)
    empty = behind_identities(stack.filled.node.inputs[stack.filled.index]).node
    return stack.pushed.type.shape == () and empty.inputs[0].contents is not None


def _most_trips(tape: Tape) -> int:
    """Also checks that the backward loop makes one trip for each of the forward loop's."""
    forward, backward = tape.forward, tape.backward
    bound, counter = trip_bound(forward), trip_counter(forward)
    if bound is None or counter is None or forward.outputs[counter].dtype != INT32:
        raise Declined("its trips have no bound, which maximum_iterations would give")
    cond = backward.attrs["cond"]
    test, operands = behind_identities(cond.outputs[0]).node, dict(zip(cond.parameters, backward.inputs))
    own_counter = trip_counter(backward)
    counts_along = (
        test.op == "Less"
        and own_counter is not None
        and test.inputs[0] is cond.parameters[own_counter]
        and test.inputs[1] in [cond.parameters[i] for i in invariant_operands(backward)]
        and behind_identities(operands[test.inputs[1]]) is forward.outputs[counter]
    )
    if not cond.is_pure or not (counts_along or (bound.is_exact and exact_trips(backward) == bound.most)):
        raise Declined("the loop that reads its stacks may make another number of trips")
    return bound.most


def _segmented(graph: Graph, tape: Tape, most_bytes: float, backend: Backend) -> Graph:
    segments = _Segments(tape, most_bytes, backend)
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node is tape.forward:
            return segments.forward(rewriter, inputs)
        return segments.backward(rewriter, node, inputs) if node is tape.backward else None

    result = rewriter.run(visit)
    if broken_tags(result, has_earlier_copies=_LEVEL in tape.forward.attrs):
        raise Declined(
            "it compares values of different trips, and computing one again could round it differently"
        )
    return result


class _Segments:
    """Builds the two loops that stand for a tape's. `forward` comes first."""

    def __init__(self, tape: Tape, most_bytes: float, backend: Backend) -> None:
        self._tape, self._body = tape, tape.forward.attrs["body"]
        self._level = tape.forward.attrs.get(_LEVEL, 0) + 1
        self._trips = _most_trips(tape)
        if self._level > _MOST_LEVELS:
            raise Declined("it is part of a segment already")
        if not all(map(_has_sized_elements, tape.stacks)):
            raise Declined("it stacks tensors of unknown size")
        self._replay = _Replay.of(tape)
        self._kept = [self._body.parameters[i] for i in self._replay.changing]
        item_bytes = backend.header_bytes(self._trips) // max(self._trips, 1)
        self._state_bytes = sum(x.nbytes + item_bytes for x in self._kept)
        self._trip_bytes = sum(stack.pushed.nbytes + item_bytes for stack in tape.stacks)
        self._recorded_bytes = self._trips * sum(x.nbytes + item_bytes for x in self._replay.recorded)
        self._tape_bytes = _held_bytes(tape, backend)
        self._length = self._best_length(most_bytes)
        self._count = -(-self._trips // self._length)
        if self._count < _LEAST_SEGMENTS or self._bytes(self._length) > _WORTHWHILE * self._tape_bytes:
            raise Declined("what segments would keep is nearly as large")
        self._given: list[Value] = []  # the number of trips, the checkpoints, the records and the invariants

    def _bytes(self, length: int) -> int:
        checkpoints = (-(-self._trips // length) + 1) * self._state_bytes
        return checkpoints + length * self._trip_bytes + self._recorded_bytes

    def _best_length(self, most_bytes: float) -> int:
        """The leanest, since time hardly depends on it. If that is too large, it is to be cut again."""
        ratio = self._trips * self._state_bytes / max(self._trip_bytes, 1)
        length = max(1, round(math.sqrt(ratio)))
        if self._bytes(length) > most_bytes and self._level < _MOST_LEVELS:
            length = max(length, round((ratio * self._trips) ** (1 / 3)))
        # Of lengths that give as many segments, the shortest.
        return -(-self._trips // max(_LEAST_SEGMENTS, -(-self._trips // length))) or 1

    def forward(self, builder: Builder, operands: list[Value]) -> Node:
        loop, body, recorded = self._tape.forward, self._body, self._replay.recorded
        counter, width = trip_counter(loop) or 0, len(operands)
        lists = [stacks.new_list(builder, "TensorListReserve", self._count + 1, x.type) for x in self._kept]
        lists += [stacks.new_list(builder, "TensorListReserve", self._trips, x.type) for x in recorded]

        def step(inner: Builder, state: list[Value]) -> tuple[list[Value], list[Node]]:
            copier, trip = Copier(inner, body, dict(zip(body.parameters, state))), state[counter]
            # Every trip writes its state, and the last to write in a slot is the one that starts a segment.
            slots = [self._segments_for(inner, trip)] * len(self._kept) + [trip] * len(recorded)
            results, items = copier(body.outputs), copier([*self._kept, *recorded])
            results += [stacks.with_item(inner, *each) for each in zip(state[width:], slots, items)]
            return results, copier.effects()

        test = restricted(loop.attrs["cond"], range(width), [0])
        made = add_loop(builder, [*state_of(loop, operands), *map(Carried.of, lists)], test, step, loop)
        unchanging = [operands[i] for i in self._replay.unchanging]
        self._given = [made.outputs[counter], *made.outputs[width:], *unchanging]
        return made

    def _segments_for(self, builder: Builder, trips: Value) -> Value:
        return builder.map("FloorDiv", builder.plus(trips, self._length - 1), self._length)

    def backward(self, rewriter: Rewriter, loop: Node, operands: list[Value]) -> Node:
        body, popped = loop.attrs["body"], [stack.position for stack in self._tape.stacks]
        others = [i for i in range(len(operands)) if i not in popped]
        whole = state_of(loop, operands)
        if exact_trips(self._tape.forward) is None:
            count = rewriter.map("Minimum", self._segments_for(rewriter, self._given[0]), self._count)
        else:
            count = rewriter.ints(self._count)
        state = [*map(Carried.of, (rewriter.ints(0), count)), *(whole[i] for i in others)]
        width = len(state)

        def segment(builder: Builder, state: list[Value]) -> tuple[list[Value], list[Node]]:
            done, count, given = state[0], state[1], state[width:]
            replay = self._replayed(builder, builder.map("Sub", builder.plus(count, -1), done), given)
            filled = replay.outputs[-len(popped) :]
            carried = [whole[i]._replace(start=x) for i, x in zip(others, state[2:])]
            front = map(Carried.of, (builder.ints(0), replay.outputs[0]))
            inner = add_loop(
                builder, [*front, *carried, *map(Carried.of, filled)], counting_to(1), trip, loop
            )
            # What the backward loop hands on unchanged, this one is seen to hand on too.
            results = [x if i in unchanged else y for i, x, y in zip(others, state[2:], inner.outputs[2:])]
            return [builder.plus(done, 1), count, *results, *given], [] if inner.is_pure else [inner]

        def trip(builder: Builder, state: list[Value]) -> tuple[list[Value], list[Node]]:
            values, rests = {body.parameters[i]: x for i, x in zip(others, state[2:])}, []
            for stack, items in zip(self._tape.stacks, state[width:]):
                rest, values[stack.popped] = stacks.popped(builder, items, stack.pushed.type)
                rests.append(rest)
            copier = Copier(builder, body, values)
            results = copier(body.outputs[i] for i in others)
            return [builder.plus(state[0], 1), state[1], *results, *rests], copier.effects()

        unchanged = invariant_operands(loop)
        state += map(Carried.of, self._given)
        made = add_loop(rewriter, state, counting_to(1), segment, None, **{_DONE: self._summary().encode()})
        rewriter.forward(loop, dict(enumerate(operands)) | dict(zip(others, made.outputs[2:])))
        return made

    def _replayed(self, builder: Builder, segment: Value, given: Sequence[Value]) -> Node:
        """The loop that fills one segment's stacks, which are its last results."""
        tape, body, (changing, unchanging, recorded) = self._tape, self._body, self._replay
        total, checkpoints, constant = given[0], given[1 : 1 + len(changing)], given[1 + len(changing) :]
        first = builder.times(segment, self._length)
        trips = builder.map("Minimum", builder.map("Sub", total, first), self._length)
        starts = [stacks.item(builder, items, segment, x.type) for items, x in zip(checkpoints, self._kept)]
        empty = [stacks.new_stack(builder, stack, self._length) for stack in tape.stacks]

        def step(inner: Builder, state: list[Value]) -> tuple[list[Value], list[Node]]:
            count, trips, first, *rest = state
            constant, filling = rest[len(changing) : -len(empty)], rest[-len(empty) :]
            values = dict(zip(self._kept, rest))
            values.update(zip((body.parameters[i] for i in unchanging), constant[len(recorded) :]))
            now = inner.map("AddV2", first, count)
            values.update((x, stacks.item(inner, items, now, x.type)) for x, items in zip(recorded, constant))
            copier = Copier(inner, body, values, keeps_controls=False)
            after, elements = copier(body.outputs[i] for i in changing), copier(s.pushed for s in tape.stacks)
            filled = [stacks.pushed(inner, *each) for each in zip(filling, elements)]
            return [inner.plus(count, 1), trips, first, *after, *constant, *filled], []

        state = [*map(Carried.of, (builder.ints(0), trips, first, *starts, *constant, *empty))]
        return add_loop(builder, state, counting_to(1), step, tape.forward, **{_LEVEL: self._level})

    def _summary(self) -> str:
        trips = f"{'' if exact_trips(self._tape.forward) else 'up to '}{self._trips} trips"
        recorded = f", {format_size(self._recorded_bytes)} of what cannot be computed again"
        return (
            f"{'inside a loop, ' if self._level > 1 else ''}cut the {trips} of the loop "
            f"{self._tape.forward.origin.name!r} into {self._count} segments of {self._length}, each run "
            f"again for its gradient. In place of {format_size(self._tape_bytes)} of stacks it keeps "
            f"{format_size((self._count + 1) * self._state_bytes)} of states"
            f"{recorded if self._recorded_bytes else ''} and the stacks of one segment"
        )
