"""A plan's steps as the choice of checkpoints sees them: which large stored values each reads and makes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from tf_xopt.cost.schedulers import written_order
from tf_xopt.cost.timing import fused_values
from tf_xopt.graph.ir import Node, Value, post_order
from tf_xopt.passes.same_bits.meetings import Meeting, is_meeting, meetings_in, tags_of
from tf_xopt.passes.split.plan.plan import Loop, Plan, Step, values_of
from tf_xopt.passes.split.plan.pricing import Pricer, step_seconds
from tf_xopt.rules import Kind, kind_of, traits
from tf_xopt.rules.elementwise import ONCE

# The smallest stored values, up to this share of the budget in all, are always kept. A batch's statistics and
# a draw's seed are among them.
_KEPT_SHARE = 1 / 64


@dataclass(eq=False)
class Stage:
    """A step. A *view* is a stage that stores nothing, as it is an alias or is fused into its reader."""

    step: Step
    node: Node  # what a later step names to wait for this one
    seconds: float
    working: int  # the bytes that it takes while it runs, beyond its results
    inputs: list[Stage] = field(default_factory=list)  # those that make its operands
    views: list[Stage] = field(default_factory=list)  # behind its operands, in an order in which they can run
    sources: list[Value] = field(default_factory=list)  # that it or those views read. The latest come first
    results: list[Value] = field(default_factory=list)
    # For each subject that is compared in it or in its views: the stored value, and the stages of the bridge.
    meetings: list[tuple[Value, list[Stage]]] = field(default_factory=list)
    is_in_place: bool = False  # whether its result can overwrite a source
    can_repeat: bool = False
    can_wait: bool = True
    copied_to_wait: int = 0  # bytes
    can_be_awaited: bool = False


class Dataflow:
    """For steps that have their tiles and nested plans. `pricer` is their plan's.

    Without `counts_runners` they need not have those, and loops and nested graphs take no memory.
    """

    def __init__(
        self, plan: Plan, steps: Sequence[Step], pricer: Pricer, counts_runners: bool = True
    ) -> None:
        self._plan, sketch, graph = plan, pricer.sketch, plan.graph
        heap, fused = pricer.heap(steps if counts_runners else None), fused_values(graph, plan.backend)
        held = {value: sketch.holder(value) for step in steps for value in values_of(step)}
        ascending = sorted(heap.sizes[x] for x in held.values())
        totals = zip(ascending, accumulate(ascending))
        self._least = next((n for n, total in totals if total > _KEPT_SHARE * plan.budget), 2**62)
        self.sizes = {value: heap.sizes[x] for value, x in held.items() if heap.sizes[x] >= self._least}
        self.reserve = heap.library + sum(n for n in ascending if n < self._least) // 2
        self.stages: list[Stage] = []  # in order, without the views, which go with their readers
        self.makers: dict[Value, Stage] = {}
        self._views: set[Stage] = set()
        self._behind: dict[Value, list[Value]] = {value: [value] for value in self.sizes}
        # These must stay as they are first computed.
        self._pinned = {*graph.outputs, *(value for node in graph.awaited for value in node.outputs)}
        places = {node: place for place, node in enumerate(written_order(sketch.graph, heap))}
        pairs = [(step, sketch.stand_in(position)) for position, step in enumerate(steps)]
        for step, stand_in in sorted(pairs, key=lambda pair: places.get(pair[1], len(places))):
            node = step.body.results[0].sink.node if isinstance(step, Loop) else step.node
            seconds = step_seconds(step, fused, plan.backend)
            self._add(Stage(step, node, seconds, heap.footprints[stand_in].working), heap.is_view(stand_in))
        self.ranks = {value: rank for rank, value in enumerate(self.makers)}  # each comes after its sources
        for meeting in meetings_in(graph, 0):
            self._add_meeting(meeting)
        self.seconds = sum(stage.seconds for stage in self.stages)
        self.uses: dict[Value, list[int]] = defaultdict(list)  # positions in `stages`
        for position, stage in enumerate(self.stages):
            stage.meetings += [meeting for view in stage.views for meeting in view.meetings]
            stage.sources += {subject for subject, _ in stage.meetings}.difference(stage.sources)
            for value in stage.sources:
                self.uses[value].append(position)
        for value in (x for pinned in self._pinned for x in self._behind.get(pinned, ())):
            self.makers[value].can_repeat = False
        for value in (x for output in graph.outputs for x in self._behind.get(output, ())):
            self.uses[value].append(len(self.stages))

    @property
    def least_budget(self) -> int:
        """What the largest step takes by itself."""
        return self.reserve + max(map(self.need, self.stages))

    def need(self, stage: Stage) -> int:
        return stage.working + sum(
            self.sizes[x] for x in (*stage.sources, *stage.results[stage.is_in_place :])
        )

    def _add(self, stage: Stage, is_view: bool) -> None:
        step, node, backend = stage.step, stage.node, self._plan.backend
        reads, made = step.body.operands if isinstance(step, Loop) else node.inputs, values_of(step)
        stage.inputs = list(dict.fromkeys(self.makers[x] for x in reads))
        stage.views = post_order(
            (each for each in stage.inputs if each in self._views),
            lambda view: [each for each in view.inputs if each in self._views],
        )
        sources = dict.fromkeys(source for x in reads for source in self._behind.get(x, ()))
        positions = self._plan.graph.positions
        stage.sources = sorted(sources, key=lambda value: -positions[value.node])
        stage.results = [value for value in made if value in self.sizes]
        stage.seconds += 0 if is_view else sum(view.seconds for view in stage.views)
        if isinstance(step, Loop):
            stage.can_repeat = _holds_its_meetings(step)
            stage.can_be_awaited = True
        else:
            stage.can_wait = backend.can_wait(node) and node.op not in traits.ALIAS
            stage.can_repeat = node.is_pure and (stage.can_wait or is_view)
            stage.can_be_awaited = bool(stage.results) and backend.can_be_awaited(node)
            copied = backend.copied_to_hold(node)
            stage.copied_to_wait = copied.nbytes if copied else 0
            stage.is_in_place = (kind_of(node) is Kind.ELEMENTWISE or node.op in traits.UPDATE) and any(
                self.sizes[x] == node.output.nbytes for x in sources
            )
        self.makers.update(dict.fromkeys(made, stage))
        if is_view and (sources or max(value.nbytes for value in made) >= self._least):
            self._behind.update(dict.fromkeys(made, stage.sources))
            if node.is_pure and self._pinned.isdisjoint(made):
                self._views.add(stage)
                return
            self._pinned.update(made)
        self.stages.append(stage)

    def _add_meeting(self, meeting: Meeting) -> None:
        """A stored subject may be dropped only if its bridge can be repeated with it, op by op."""
        sources = self._behind.get(meeting.subject)
        if not sources:
            return
        stages = [
            self.makers.get(x) for x in (*meeting.bridge, *(meeting.node.outputs[:1] if meeting.node else ()))
        ]
        whole = [stage for stage in stages if stage and not isinstance(stage.step, Loop)]
        if meeting.node and len(whole) == len(stages) and len(sources) == 1:
            whole[-1].meetings.append((sources[0], whole[:-1]))
        else:
            self._pinned.add(meeting.subject)


def _holds_its_meetings(loop: Loop) -> bool:
    """Whether each subject that the loop computes is compared within it."""
    nodes = [task.node for task in loop.body.order]
    met = {tag for node in nodes if is_meeting(node) for tag in tags_of(node)}
    return all(met.issuperset(tags_of(node)) for node in nodes if node.op == ONCE)
