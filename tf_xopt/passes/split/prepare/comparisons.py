"""Keeps a tensor in one tile with the parts of itself that it is compared with.

A recomputed tile is not bit-identical, so `x == min(x)`, the heart of the gradient of a minimum,
could match nothing if the minimum came from an earlier loop. Each such use gets a private copy of
the reduction, which is pinned: computed from the very tile that it is compared with.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.passes.same_bits.marking import once, retagged
from tf_xopt.passes.same_bits.meetings import Meeting, Tag, is_meeting, meetings_in, tags_of
from tf_xopt.passes.split.prepare.self_reference import core, path_from_reduction
from tf_xopt.passes.split.prepare.terms import Axes, with_separate_terms
from tf_xopt.passes.split.tasks import Task, Tasks
from tf_xopt.rules import rule_for
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.rules.regions import common_region


@dataclass
class Pins:
    graph: Graph
    # For each large value, the small ones that must be recipes if it is one.
    companions: dict[Value, list[Value]] = field(default_factory=lambda: defaultdict(list))
    # For each of those, what to store if it cannot be computed in the tile.
    fallbacks: dict[Value, Value] = field(default_factory=dict)
    tags: set[Tag] = field(default_factory=set)  # of the meetings that are pinned
    stored: set[Value] = field(default_factory=set)  # values that must not be recipes


class _Preference(NamedTuple):
    """A reduction that is more accurate if it comes from the tile, and may be stored if it cannot."""

    subject: Value
    path: list[Node]
    instead: Value | None = None  # what to store in its place


def cuttable_axes(meeting: Meeting) -> Axes:
    """The axes of the subject along which one tile holds all that a tile of the meeting needs."""
    rule = rule_for(meeting.node) if meeting.node else None
    if meeting.node is None or rule is None:
        return frozenset()
    tasks, bridge, found = Tasks(), set(meeting.bridge), set[int]()
    for label in rule.free:
        pending: list[Task | None] = [Task.along(meeting.node, label)]
        seen, regions = set(), []
        while pending and None not in pending:
            for request in tasks.operands(pending.pop()):
                if request.value is meeting.subject:
                    regions.append(request.region)
                elif request.value in bridge and request not in seen:
                    seen.add(request)
                    pending.append(None if request.is_whole else tasks.making(request))
        found.update(axis for axis, window in enumerate(common_region(regions)) if window and not pending)
    return frozenset(found)


def pin(graph: Graph, least_bytes: float, forced: Container[Tag], stored: Container[Tag]) -> Pins:
    """Pins the meetings that have a large operand or a `forced` tag, unless the tag is `stored`."""

    def pinnable(meetings: list[Meeting]) -> dict[Meeting, Axes]:
        return {
            meeting: axes
            for meeting in meetings
            if meeting.node and meeting.tag not in stored
            if meeting.tag in forced or any(x.nbytes > least_bytes for x in meeting.node.inputs)
            if (axes := cuttable_axes(meeting))
        }

    meetings = meetings_in(graph, least_bytes)
    pinned = pinnable(meetings)
    separate = with_separate_terms(graph, {m.node: axes for m, axes in pinned.items() if m.node}, least_bytes)
    if separate is not graph:
        graph, meetings = separate, meetings_in(separate, least_bytes)
        pinned = pinnable(meetings)
    by_node: dict[Node, list[Meeting]] = defaultdict(list)
    for meeting in pinned:
        assert meeting.node is not None
        by_node[meeting.node].append(meeting)
    preferences = _preferences(graph, least_bytes, by_node)
    pins, rewriter = Pins(graph, tags={meeting.tag for meeting in pinned}), Rewriter(graph)
    moved = {(m.subject, m.tag) for m in pinned} - {(m.subject, m.tag) for m in meetings if m not in pinned}

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node.op == ONCE:
            return once(rewriter, inputs[0], tuple(t for t in tags_of(node) if (node.output, t) not in moved))
        if node in by_node:
            values = {value for meeting in by_node[node] for value in (meeting.subject, *meeting.bridge)}
            steps = sorted({value.node for value in values}, key=graph.positions.__getitem__)
            copies = private_copies(rewriter, [*steps, node], {})
            for meeting in by_node[node]:
                pins.companions[copies[meeting.subject]] += [copies[value] for value in meeting.bridge]
            pins.fallbacks.update((copies[value], copies[node.output]) for value in values)
            return copies[node.output].node
        if node in preferences:
            subject, path, instead = preferences[node]
            copies = private_copies(rewriter, [*path, node], {})
            for value in (copies[value] for step in path for value in step.outputs):
                pins.companions[rewriter.values[subject]].append(value)
                pins.fallbacks[value] = rewriter.values[instead] if instead else value
            return copies[node.output].node
        return None

    kept = [value for m in meetings if m.tag in stored for value in (m.subject, m.subject.node.inputs[0])]
    if by_node or preferences:
        pins.graph = rewriter.run(visit)
        kept = [rewriter.values[value] for value in kept]
        # A private copy that another was made from may be left without a reader.
        live = pins.graph.positions
        pins.fallbacks = {value: instead for value, instead in pins.fallbacks.items() if value.node in live}
        pins.companions = {x: [v for v in values if v.node in live] for x, values in pins.companions.items()}
    pins.stored.update(kept)
    return pins


def private_copies(
    rewriter: Rewriter, steps: Sequence[Node], given: dict[Value, Value]
) -> dict[Value, Value]:
    """Copies the steps for the last one's use alone, with the `given` values in place of old ones."""
    copies = dict(given)
    met = {tag for step in steps if is_meeting(step) for tag in tags_of(step)}
    for step in steps:
        # A step that was itself pinned keeps its private operands.
        made = rewriter.stand_ins[step][0].inputs if is_meeting(step) and step is not steps[-1] else None
        inputs = [
            copies.get(old) or (made[i] if made else rewriter.values[old])
            for i, old in enumerate(step.inputs)
        ]
        tags = tuple(tag for tag in tags_of(step) if tag in met)
        if step.op == ONCE and not tags:
            copies[step.output] = inputs[0]
        else:
            copies.update(zip(step.outputs, retagged(rewriter, step, inputs, tags).outputs))
    return copies


def _preferences(graph: Graph, least_bytes: float, pinned: Iterable[Node]) -> dict[Node, _Preference]:
    found, masks = {}, set(pinned)
    for node in graph.nodes:
        if node.op not in ("Sub", "RealDiv", "DivNoNan", "Mul") or not rule_for(node) or is_meeting(node):
            continue
        for x, other in (node.inputs, node.inputs[::-1]):
            if x.nbytes <= least_bytes or not x.dtype.is_float:
                continue
            if node.op == "Sub":
                # exp(x - max(x)) magnifies a last bit by the size of x.
                feeds_exp = any(reader.op == "Exp" for reader in graph.consumers[node.output])
                if feeds_exp and (path := path_from_reduction(x, other, ["Max"])):
                    found[node] = _Preference(x, path)
                continue
            # The ties of a maximum share its gradient, so they must be counted where they are found.
            mask = core(core(x).node.inputs[0]) if core(x).op == "Cast" else None
            if mask and mask.node in masks and (path := path_from_reduction(x, other, ["Sum"])):
                found[node] = _Preference(x, path, mask)
    return found
