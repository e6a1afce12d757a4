"""Checks the same-bits rule on a marked graph, whatever made it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.verifier import MalformedGraphError
from tf_xopt.passes.same_bits.flow import Flow
from tf_xopt.passes.same_bits.meetings import Tag, is_marked, is_meeting, subjects_behind, tags_of
from tf_xopt.rules.continuity import compared_operands
from tf_xopt.rules.elementwise import ONCE


def verify_same_bits(graph: Graph) -> None:
    for node in broken_tags(graph).values():
        raise MalformedGraphError(f"{node} meets two computations of one value, whose bits may differ")


def broken_tags(graph: Graph, has_earlier_copies: bool = False) -> dict[Tag, Node]:
    """The meetings whose operands have their subject from different ops.

    `has_earlier_copies` is for a nested graph whose subjects are also computed before it.
    """
    if not is_marked(graph):
        return {}
    flow = Flow(graph)
    blended = functools.cache(lambda: Flow(graph, through_blends=True))

    def only_hides_tiles(node: Node, tag: Tag) -> bool:
        """A masked sum may pass for a blend in a loop, and for a pick in the loop's shorter first tile."""
        sides = {x: flow.roundings(subjects_behind(flow, x, tag, 0)) for x in compared_operands(node)}
        most = max(sides.values(), key=len)
        return all(
            side < most and flow.roundings(subjects_behind(blended(), x, tag, 0)) >= most
            for x, side in sides.items()
            if side and side != most
        )

    return {
        tag: node
        for node, tag, sides in subjects_by_operand(flow, has_earlier_copies)
        if len({frozenset(flow.roundings(subjects)) for subjects in sides}) > 1
        and not only_hides_tiles(node, tag)
    }


def subjects_by_operand(
    flow: Flow, has_earlier_copies: bool = False
) -> Iterator[tuple[Node, Tag, list[list[Value]]]]:
    """For each tag of each meeting, the copies of the subject behind each operand that has any."""
    earliest: dict[Tag, int] = {}
    for node in flow.nodes:
        for tag in tags_of(node) if node.op == ONCE else ():
            earliest.setdefault(tag, 0 if has_earlier_copies else flow.positions[node.output])
    for node in filter(is_meeting, flow.nodes):
        for tag in filter(earliest.__contains__, tags_of(node)):
            sides = (subjects_behind(flow, x, tag, earliest[tag]) for x in compared_operands(node))
            yield node, tag, [side for side in sides if side]
