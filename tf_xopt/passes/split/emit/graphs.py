"""A plan's steps, as a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from tf_xopt.backends import Backend
from tf_xopt.backends.backend import Place
from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import INTERNAL, PARAMETER, WHILE_OPS, Graph, Node, Value, invariant_operands
from tf_xopt.graph.loops import without_dead_state
from tf_xopt.graph.measuring import anchored
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.passes.context import Note
from tf_xopt.passes.split.emit.loops import Phase, WhileLoop
from tf_xopt.passes.split.emit.lowering import Lowerer
from tf_xopt.passes.split.emit.shares import SharedLoop
from tf_xopt.passes.split.emit.skipping import Setting, Skipper
from tf_xopt.passes.split.plan.plan import Compute, Division, Loop, Plan, Role, nested_plans
from tf_xopt.passes.split.plan.shares import Shares
from tf_xopt.passes.split.prepare.trips import trip_graph
from tf_xopt.rules import rule_for
from tf_xopt.rules.rule import Tile


class Emitter:
    """`ceiling` is the user's, on a tensor of a trip.

    With `shares_bodies`, innermost loops that do the same work on different operands get one body. It is then
    built, checked and exported once, and its ops have the names of the first loop's.
    """

    def __init__(self, ceiling: float, shares_bodies: bool, skipper: Skipper | None = None) -> None:
        self._lowerer, self._skipper = Lowerer(ceiling), skipper
        self._shares_bodies = shares_bodies
        self._shared: dict[Hashable, Graph] = {}

    @property
    def notes(self) -> list[Note]:
        return [*self._lowerer.notes.values(), *(self._skipper.notes if self._skipper else ())]

    def graph(self, plan: Plan) -> Graph:
        """The plan's own graph, and the same object, if there is nothing to do."""
        return self._lowered(plan, Place.OUTSIDE if plan.changes_graph else Place.NO_LOOPS, Setting())

    def trip(
        self,
        loop: Loop,
        units: Size,
        inner: Plan | None,
        backend: Backend,
        is_first: bool = False,
        setting: Setting = Setting(),  # noqa: B008 (immutable)
    ) -> Graph:
        graph = (
            self._steps(inner, Place.BODY, setting)
            if inner
            else trip_graph(loop.body, units, backend.is_compiled, is_first)
        )
        return self._lowerer.trip(self._skipped(graph, backend, setting, loop.room), backend, loop.is_turned)

    def loop(
        self,
        rewriter: Rewriter,
        loop: Loop,
        division: Division,
        zero: Value,
        backend: Backend,
        setting: Setting = Setting(),  # noqa: B008 (immutable)
    ) -> Node:
        """Adds a loop, and makes its results stand for the sinks'. All of its work depends on `zero`.

        `setting` is that of the body's operands.
        """
        tile, left, trips = division
        masked = self._skipper.in_loop(loop.body, division, backend, setting) if self._skipper else None
        is_like_others = not (nested_plans(loop) or masked or loop.cluster)
        shared = self._shared if self._shares_bodies and is_like_others else {}
        shares = Shares(loop, loop.cluster) if loop.cluster else None
        takes_turns = bool(masked) and not loop.body.keeps_order
        if shares:
            trips = shares.trips
            masked = masked and masked.shared_by(shares.cluster.replicas, takes_turns)

        def once(part: str, build: Callable[[], Graph]) -> Graph:
            key = part, loop.body.work, division, loop.is_turned, backend
            return shared[key] if key in shared else shared.setdefault(key, build())

        first = None
        if left:
            at_start = masked.remainder if masked else Setting()
            first = once(
                "first", lambda: self.trip(loop, left, loop.inner_remainder, backend, True, at_start)
            )

        def trip_in(setting: Setting) -> Graph:
            return self.trip(loop, tile, loop.inner, backend, setting=setting)

        parts: Sequence[tuple[Size, Size, Graph]] = (
            masked.phases(trip_in) if masked else [(trips, trips, once("trip", lambda: trip_in(Setting())))]
        )
        index_type = parts[0][2].parameters[0].dtype
        built = (
            SharedLoop(rewriter, shares, takes_turns, backend, index_type, first, zero)
            if shares
            else WhileLoop(rewriter, loop, division, backend, index_type, first, zero)
        )

        def phase(count: Size, end: Size, trip: Graph) -> Phase:
            body = once(f"body to {end}", lambda: built.body(trip))
            lowered = self._lowerer.within(loop.room, body, backend, Place.BODY, is_loop_body=True)
            return Phase(count, once(f"condition to {end}", lambda: built.condition(end)), lowered)

        return built.finish([phase(*part) for part in parts])

    def _skipped(self, graph: Graph, backend: Backend, setting: Setting, room: float) -> Graph:
        return self._skipper.skipped(graph, backend, setting, room) if self._skipper else graph

    def _lowered(self, plan: Plan, place: Place, setting: Setting) -> Graph:
        graph = self._skipped(self._steps(plan, place, setting), plan.backend, setting, plan.budget)
        return self._lowerer.within(plan.budget, graph, plan.backend, place, plan.role is Role.LOOP_BODY)

    def _steps(self, plan: Plan, place: Place, setting: Setting) -> Graph:
        backend = plan.backend
        setting_of = setting.within(plan.graph) if self._skipper else lambda values: setting
        runners = Counter(graph for node in plan.graph.nodes for graph in node.subgraphs)
        subgraphs = {
            old: new
            for step in plan.steps
            if isinstance(step, Compute)
            for old, nested in zip(step.node.subgraphs, step.nested)
            if (
                new := self._lowered(
                    nested, place, setting_of(_unchanging(step.node) if runners[old] == 1 else [])
                )
            )
            is not old
        }
        if plan.keeps_graph and not subgraphs:
            return plan.graph
        rewriter = Rewriter(plan.graph, backend.is_compiled)
        last_loop: Node | None = None
        for step in plan.steps:
            after = rewriter.stand_ins[step.after] if step.after else ()
            if isinstance(step, Loop):
                sinks = [result.sink.node for result in step.body.results]
                rewriter.stand_for(sinks[0], [task.node for task in step.body.order])
                backend.waiting_for(rewriter, [], after)
                zero = backend.zero_after(rewriter, after[0] if after else last_loop)
                last_loop = self.loop(
                    rewriter, step, step.division, zero, backend, setting_of(step.body.operands)
                )
                rewriter.stand_ins.update(dict.fromkeys(sinks, (last_loop,)))
            elif step.node.op != PARAMETER:
                _compute(rewriter, step.node, subgraphs, backend, after)
        return anchored(without_dead_state(rewriter.result()))


def _unchanging(node: Node) -> list[Value | None]:
    """The values that the parameters of its nested graphs always are."""
    fixed = invariant_operands(node) if node.op in WHILE_OPS else range(len(node.inputs))
    return [x if position in fixed else None for position, x in enumerate(node.passed_inputs)]


def _compute(
    rewriter: Rewriter,
    node: Node,
    subgraphs: dict[Graph, Graph],
    backend: Backend,
    after: Sequence[Node],
) -> None:
    rewriter.stand_for(node)
    inputs = [rewriter.values[value] for value in node.inputs]
    for value in node.outputs:  # from an earlier step that computed the same node
        rewriter.values.pop(value, None)
    inputs = backend.inputs_after(rewriter, node, inputs, after)
    if node.subgraphs:
        rewriter.replace(
            node, rewriter.copy(node, inputs, node.attrs_with(lambda old: subgraphs.get(old, old)))
        )
    elif node.op.startswith(INTERNAL) and (rule := rule_for(node)):  # its rule spells it out in stock ops
        rewriter.replace(node, Tile(rewriter, node, rule, inputs, {}).build())
    else:
        rewriter.replace(node, rewriter.copy(node, inputs))
