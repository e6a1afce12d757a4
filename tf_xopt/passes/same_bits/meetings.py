"""The meetings of a marked graph, each with the ways from its subject."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.passes.same_bits.flow import Flow
from tf_xopt.rules import rule_for
from tf_xopt.rules.continuity import carried_operands, compared_operands
from tf_xopt.rules.elementwise import ONCE

Tag = bytes
_TAGS = "_xopt_tags"


def tags_of(node: Node) -> tuple[Tag, ...]:
    """The tags of a meeting, or of a ONCE op."""
    return node.attrs.get(_TAGS, ())


def with_tags(attrs: Mapping[str, Any], tags: tuple[Tag, ...]) -> dict[str, Any]:
    return {key: value for key, value in {**attrs, _TAGS: tags}.items() if key != _TAGS or tags}


def is_meeting(node: Node) -> bool:
    return _TAGS in node.attrs and node.op != ONCE


def tags_met_in(*graphs: Graph) -> set[Tag]:
    nodes = (node for graph in graphs for inner in graph.walk() for node in inner.nodes)
    return {tag for node in nodes if is_meeting(node) for tag in tags_of(node)}


def is_marked(graph: Graph) -> bool:
    return any(_TAGS in node.attrs for inner in graph.walk() for node in inner.nodes)


def made_from(graph: Graph, subjects: Iterable[Value]) -> set[Value]:
    """The subjects, and the values of this graph that ops with a rule carry their elements to."""
    found = set(subjects)
    for node in graph.nodes if found else ():
        if rule_for(node):
            found.update(value for value in node.outputs if not found.isdisjoint(carried_operands(value)))
    return found


def subjects_behind(flow: Flow, operand: Value, tag: Tag, earliest: int) -> list[Value]:
    """The results of ONCE ops with this tag that an operand comes from. None stands before `earliest`."""

    def is_subject(value: Value) -> bool:
        return value.op == ONCE and tag in tags_of(value.node)

    found = flow.behind([operand], lambda value: is_subject(value) or flow.positions[value] < earliest)
    return list(filter(is_subject, found))


@dataclass(frozen=True)
class Meeting:
    """One tag of a subject, as the graph that computes the subject sees it."""

    tag: Tag
    subject: Value
    # None if the meeting is in another graph, or an op without a rule stands between it and the subject.
    node: Node | None = None
    bridge: tuple[Value, ...] = ()  # in the graph's order


def meetings_in(graph: Graph, least_bytes: float) -> list[Meeting]:
    """Those whose subject is in this very graph, and above this size."""
    subjects = [node.output for node in graph.nodes if node.op == ONCE and node.output.nbytes > least_bytes]
    if not subjects:
        return []
    flow, nodes = Flow(graph), defaultdict(list)
    for node in filter(is_meeting, flow.nodes):
        for tag in tags_of(node):
            nodes[tag].append(node)
    return [
        meeting
        for subject in subjects
        for tag in tags_of(subject.node)
        for meeting in _traced(graph, flow, Meeting(tag, subject), nodes[tag])
    ]


def _traced(graph: Graph, flow: Flow, distant: Meeting, nodes: list[Node]) -> list[Meeting]:
    subject, found = distant.subject, []
    for node in nodes:
        operands = compared_operands(node)
        cone = flow.behind(operands, lambda value: flow.positions[value] <= flow.positions[subject])
        if subject not in cone:
            continue
        bridge = flow.ahead(subject, cone) - {subject}
        is_whole = sum(x is subject or x in bridge for x in operands) > 1
        steps = (node, *(value.node for value in bridge))
        if not is_whole or not all(step in graph.positions and rule_for(step) for step in steps):
            return [distant]
        ordered = sorted(bridge, key=lambda value: (flow.positions[value], value.index))
        found.append(Meeting(distant.tag, subject, node, tuple(ordered)))
    return found or [distant]
