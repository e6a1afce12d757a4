"""What a plan holds at its peak, and which of that is most to blame for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tf_xopt.cost.heap import Heap, Simulation
from tf_xopt.cost.updates import unawaited_readers
from tf_xopt.graph.ir import CALL_OPS, Graph, Node, Origin, Value, post_order
from tf_xopt.passes.split.notes import why_whole
from tf_xopt.passes.split.plan.plan import Compute, Loop, Plan, Role
from tf_xopt.passes.split.plan.pricing import Pricer
from tf_xopt.passes.split.plan.recipes import why_stored
from tf_xopt.passes.split.prepare.trips import trip_graph
from tf_xopt.passes.split.prepare.user_loops import why_in_loop
from tf_xopt.report import names
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.sizes import format_size

_TYPE_WIDTH = 40
_MANY = 8  # among so many tensors, one that is below its share of the peak is not the cause alone


class Held(NamedTuple):
    """A tensor of a plan, in the user's terms."""

    value: Value
    origin: Origin
    relation: str  # to that op's own result: "" if it is that, or else words that go before the op's name

    @property
    def type(self) -> str:
        type = self.value.type
        return names.head(f"a list, {type.holds}" if type.holds else str(type), _TYPE_WIDTH)

    def __str__(self) -> str:
        return f"{self.relation}{self.origin.op} {self.origin.name!r} ({self.type})"


class Culprit(NamedTuple):
    sentence: str
    origin: Origin
    whole: Value | None = None  # if it is a tensor that an op or a loop keeps from being split


class _Level(NamedTuple):
    """One plan at its own peak."""

    plan: Plan
    pricer: Pricer
    heap: Heap
    run: Simulation
    is_in_trip: bool

    @property
    def node(self) -> Node:
        return self.run.order[self.run.peak_step]

    @property
    def working(self) -> int:
        return self.heap.footprints[self.node].working

    @property
    def live(self) -> list[Value]:
        """Each buffer once, although the op that runs may write a result over an operand."""
        live = self.heap.live_at_peak(self.run)
        twice = sum(value.nbytes for value in live) + self.working + self.heap.library - self.run.peak
        for value in self.node.outputs:
            if value in live and value.nbytes <= twice:
                live.remove(value)
                twice -= value.nbytes
        return [self.pricer.sketch.originals.get(value, value) for value in live]


class Peak:
    """`written` is the graph as the user wrote it. `scheduler` is the schedule pass's, if that is on."""

    def __init__(self, plan: Plan, written: Graph, scheduler: str | None) -> None:
        self._plan, self._levels = plan, list(_levels(plan, scheduler))
        self._written = {
            (node.origin.name, value.size)
            for graph in written.walk()
            for node in graph.nodes
            for value in node.outputs
        }

    def tensors(self) -> list[Held]:
        return [self._held(value, level) for level in self._levels for value in level.live]

    def scratch(self) -> tuple[Node, int]:
        """The op that runs at the peak, and its working memory."""
        innermost = self._levels[-1]
        return innermost.node, innermost.working

    @property
    def library(self) -> int:
        """The bytes that libraries and the allocator keep."""
        return self._plan.price.library or self._levels[0].heap.library

    def culprit(self) -> Culprit:
        """The largest thing that is live, in a nested plan if that takes most."""
        for level in self._levels:
            live = level.live
            held = sum(value.nbytes for value in live)
            if copy := _copied_variable(level, held):
                return copy
            if live and held >= level.working:
                return self._largest(live, level)
        node = level.node
        operands = names.head(", ".join(str(x.type) for x in node.inputs), 2 * _TYPE_WIDTH)
        on = f" on {operands}" * bool(operands)
        origin, size = origin_of(node), format_size(level.working or self.library)
        sentence = (
            f"{origin.op} {origin.name!r} needs {size} of working memory{on}, and cannot be split further"
        )
        return Culprit(sentence, origin)

    def compared(self) -> str | None:
        """A tensor that is compared with itself may be the cause although another is larger."""
        found = (
            f"{self._held(value, self._levels[0])} is stored whole: {why_whole(blocker)}"
            for plan in self._plan.walk()
            for value, blocker in plan.left_whole.items()
            if blocker and blocker.op == ONCE
        )
        return next(found, None)

    def _largest(self, live: list[Value], level: _Level) -> Culprit:
        value, reason = _cause(level.plan, max(live, key=lambda value: value.nbytes))
        while value.op in CALL_OPS and value.node.subgraphs:
            value = value.node.subgraphs[0].outputs[value.index]
        held, size = self._held(value, level), format_size(value.nbytes)
        outcome = f"cannot be split: {reason}" if reason else "no way was found to cut it further"
        sentence = f"{held} takes {size} and {outcome}"
        if len(live) >= _MANY and _MANY * value.nbytes < level.run.peak:
            sentence = f"No plan was found that holds fewer tensors at once. The largest: {sentence}"
        return Culprit(sentence, held.origin, value if reason else None)

    def _held(self, value: Value, level: _Level) -> Held:
        origin = origin_of(value.node)
        if (origin.name, value.size) in self._written:
            return Held(value, origin, "")
        return Held(value, origin, "a tile of " if level.is_in_trip else "a step of ")


def origin_of(node: Node) -> Origin:
    """A node that a pass added for no one op stands for the nearest that it is computed from."""
    sources = post_order([node], lambda each: () if each.origin.name else [x.node for x in each.inputs])
    return next((each.origin for each in sources if each.origin.name), Origin(node.op, node.op))


def _levels(plan: Plan, scheduler: str | None) -> Iterator[_Level]:
    """The plan, the one nested in it that runs at its peak, and so on."""
    is_in_trip = False
    while True:
        pricer = Pricer(plan, scheduler)
        level = _Level(plan, pricer, *pricer.tightest(), is_in_trip)
        yield level
        if level.node not in pricer.sketch.runners or (level.live and not level.working):
            return
        plan = max(
            _plans_in(plan, pricer.sketch.runners[level.node]),
            key=lambda nested: Pricer(nested, scheduler).simulate(nested.steps)[1].peak,
        )
        is_in_trip |= plan.role is Role.TRIP


def _copied_variable(level: _Level, held: int) -> Culprit | None:
    heap, run = level.heap, level.run
    copied = list(unawaited_readers(heap.updates, run.order, heap.backend.awaited, {}))
    if not copied or run.peak - heap.library - held - level.working <= max(held, level.working):
        return None
    update, readers = max(copied, key=lambda pair: pair[0].nbytes)
    write, who = update.write.origin, "XLA" if heap.backend.is_compiled else "The executor"
    sentence = (
        f"{who} copies the variable that {write.name!r} updates, which takes {format_size(update.nbytes)}, "
        f"as {origin_of(readers[0]).name!r} may read its old value later"
    )
    return Culprit(sentence, write)


def _plans_in(plan: Plan, position: int) -> list[Plan]:
    step, backend = plan.steps[position], plan.backend
    if isinstance(step, Loop):
        return [
            step.inner
            or Plan.as_written(trip_graph(step.body, step.tile, backend.is_compiled), backend, Role.TRIP)
        ]
    assert isinstance(step, Compute)
    node = step.node
    return list(step.nested) or [
        Plan.as_written(g, backend.inside(node, g), Role.of(node, g)) for g in node.subgraphs
    ]


def _cause(plan: Plan, value: Value) -> tuple[Value, str | None]:
    """A value can be stored only because a neighbour of its size must be. That one is then the cause."""
    graph = plan.graph

    def neighbours(x: Value) -> list[Value]:
        later = [result for reader in graph.consumers[x] for result in reader.outputs]
        return [
            other for other in (*later, *x.node.inputs) if other.nbytes >= value.nbytes and other.node.inputs
        ]

    queue, seen = [value], {value}
    for each in queue:
        if reason := _why_stored(plan, each):
            return each, reason
        fresh = [other for other in dict.fromkeys(neighbours(each)) if other not in seen]
        queue += fresh
        seen.update(fresh)
    return value, None


def _why_stored(plan: Plan, value: Value) -> str | None:
    if value in plan.graph.outputs and plan.role is not Role.TRIP:
        is_state = plan.role is Role.LOOP_BODY
        return (
            "a loop hands it to its next trip"
            if is_state
            else "it is a result, and on its way there it is copied"
        )
    if reason := why_in_loop(plan.graph, value, plan.backend):
        return reason
    blocker = plan.left_whole.get(value)
    return why_stored(plan.graph, value) or (why_whole(blocker) if blocker else None)
