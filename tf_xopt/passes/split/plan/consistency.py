"""Chooses loops under the same-bits rule: both uses of a subject come from one computation of it.

In `x == max(x)`, x is the *subject*, the comparison is the *meeting*, and its result is the *outcome*.
A meeting that a choice would break gets the first of these that suits it, and the choice is made again:

1. It is *pinned*: one tile of x gives both operands. If its readers need other tiles, its outcome is stored.
2. Each recomputed row of the subject is *anchored*: made to tie with its stored extreme.
3. The subject is stored, if it fits.
4. The entries that it is compared with are put back into the subject, by position.
5. The subject is stored although it does not fit, and the limit is refused.
"""

from __future__ import annotations

from collections import defaultdict

from tf_xopt.backends import Backend
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.passes.same_bits.meetings import Meeting, Tag, meetings_in
from tf_xopt.passes.split.plan import recipes
from tf_xopt.passes.split.plan.group import Group
from tf_xopt.passes.split.plan.grouping import smallest_form
from tf_xopt.passes.split.plan.recipes import Choice, Limits
from tf_xopt.passes.split.prepare.anchors import anchored
from tf_xopt.passes.split.prepare.comparisons import cuttable_axes, pin


def choose_consistently(graph: Graph, limits: Limits, backend: Backend, merges_loops: bool) -> Choice:
    forced: set[Tag] = set()
    stored: set[Tag] = set()
    while True:
        pins = pin(graph, limits.always_stored, forced, stored)
        choice = recipes.choose(pins, limits, backend, merges_loops)
        meetings = meetings_in(pins.graph, limits.always_stored)
        placement = _Placement(choice)
        broken = {meeting.tag for meeting in meetings if not placement.is_consistent(meeting)}
        costly = {meeting.tag for meeting in meetings if _stores_too_much(meeting, choice, limits.cap)}
        before = (graph, len(forced), len(stored))
        for tag in sorted((broken | costly) - stored):
            meeting = next((m for m in meetings_in(graph, limits.always_stored) if m.tag == tag), None)
            if meeting is None:  # an anchor has replaced it
                continue
            can_pin = bool(cuttable_axes(meeting))
            if can_pin and tag not in pins.tags | forced:
                forced.add(tag)
                continue
            patched = None if can_pin else anchored(graph, meeting, limits.cap, keeps_ties=True)
            if not patched and meeting.subject.nbytes > limits.cap:
                patched = anchored(graph, meeting, limits.cap, keeps_ties=False)
            if patched:
                graph = patched
            elif tag in broken:
                stored.add(tag)
        if before == (graph, len(forced), len(stored)):
            choice.blocked.update((m.subject, m.subject.node) for m in meetings if m.tag in stored)
            return choice


def _stores_too_much(meeting: Meeting, choice: Choice, cap: float) -> bool:
    """Whether the subject or the outcome is stored for the meeting's sake, and is above the cap."""
    if meeting.node is None:
        return False
    subject, outcome = meeting.subject, meeting.node.output
    forms = smallest_form(choice.graph, outcome, choice.blocked.keys() | choice.recipes)
    kept = [*forms, *[subject] * (choice.blocked.get(subject) is subject.node)]
    return any(value in choice.blocked and value.nbytes > cap for value in kept)


class _Placement:
    """Which loops compute what. None stands for the graph outside the loops."""

    def __init__(self, choice: Choice) -> None:
        self._recipes = choice.recipes
        self._sink_of = {node: loop for loop in choice.groups for node in loop.sinks}
        self._running: dict[Node, set[Group]] = defaultdict(set)
        for loop in choice.groups:
            for node in loop.tasks:
                self._running[node].add(loop)

    def is_consistent(self, meeting: Meeting) -> bool:
        subject, node = meeting.subject, meeting.node
        if subject not in self._recipes:  # but it may have been one when an earlier loop was formed
            return self._running[subject.node] <= {self._sink_of.get(subject.node)}
        if node is None:
            return self._is_one_computation(subject, self._running[subject.node], None)
        places: set[Group | None] = {*self._running[node]}
        if not self._recipes.issuperset(node.outputs):
            places.add(self._sink_of.get(node))
        return all(self._is_one_computation(subject, self._loops_behind(meeting, p), p) for p in places)

    def _loops_behind(self, meeting: Meeting, place: Group | None) -> set[Group]:
        """The loops whose tiles of the subject reach the meeting, where it runs in this place."""
        subject, ways = meeting.subject, {meeting.subject, *meeting.bridge}

        def makers(step: tuple[Node, Group | None]) -> list[tuple[Node, Group | None]]:
            node, loop = step
            operands = [x for x in node.inputs if x in ways]
            return [
                *((x.node, loop) for x in operands if loop in self._running[x.node]),
                *((x.node, self._sink_of.get(x.node)) for x in operands if x not in self._recipes),
            ]

        assert meeting.node is not None
        steps = post_order([(meeting.node, place)], makers)
        return {loop for node, loop in steps if node is subject.node and loop}

    @staticmethod
    def _is_one_computation(subject: Value, loops: set[Group], place: Group | None) -> bool:
        """Unless a loop uses its tiles on the spot, they must not overlap."""
        return len(loops) < 2 and all(
            any(window and window.partitions(n) for window, n in zip(task.result(0).region, subject.shape))
            for loop in loops - {place}
            for task in loop.tasks[subject.node]
        )
