"""What the splitter tells the user."""

from collections.abc import Collection

from tf_xopt.graph.ir import Node
from tf_xopt.passes.context import Note
from tf_xopt.passes.split.emit import Schedule
from tf_xopt.passes.split.loops import Loop
from tf_xopt.passes.split.recipes import Choice
from tf_xopt.passes.split.tasks import ROOT
from tf_xopt.proto import report_pb2
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.rules.rule import rule_for, why_no_rule
from tf_xopt.sizes import format_size

_MOST_NAMED = 4
COMPARED_WITH_ITSELF = (
    "parts of it are compared with each other, no tile holds both, and computing it twice could round "
    "them differently"
)


def describe_loop(
    loop: Loop, schedule: Schedule, choice: Choice, computed: Collection[Node], depth: int
) -> Note:
    """`computed` holds the nodes that earlier loops run."""
    tiles = [
        task.result(i) for task in loop.tasks if not task.is_reducing for i in range(len(task.node.outputs))
    ]
    cut = [request for request in (*tiles, *loop.computed) if ROOT in request.cut]
    if not cut:
        cut = [r for task in loop.tasks for r in choice.tasks.operands(task) if ROOT in r.cut]
    largest = max(cut, key=lambda request: (request.value in choice.recipes, request.value.nbytes))
    axis = largest.cut.index(ROOT)
    stride = largest.value.shape[axis] // loop.units
    details = report_pb2.Loop(
        extent=loop.units * stride,
        tile=schedule.tile * stride,
        trips=schedule.trips,
        remainder=schedule.remainder * stride,
        depth=depth,
        results=_names([result.sink.node for result in schedule.results]),
        recomputed=_names([task.node for task in loop.tasks if task.node in computed]),
    )
    message = (
        f"{'within that, ' if depth else ''}cut axis {axis} of {largest.value.describe()}, "
        f"{format_size(largest.value.nbytes)}, into {details.trips} tiles of {details.tile}"
        f"{f' and one of {details.remainder}' if details.remainder else ''}, "
        f"to compute {_listed(details.results)}"
        f"{f'; recomputes {_listed(details.recomputed)}' if details.recomputed else ''}"
    )
    return Note(Entry.REWRITTEN, message, largest.value.node.origin, details)


def left_whole(choice: Choice, depth: int) -> list[Note]:
    """Large values that could have been split on their own account, and were not."""
    if depth:
        return []
    reasons = dict.fromkeys(choice.declined, "it fits, and tiles would be no faster")
    reasons.update(
        (value, blocked_by(node)) for value, node in choice.blocked.items() if value.nbytes > choice.floor
    )
    return [
        Note(Entry.LEFT_ALONE, f"{value.describe()} is stored whole: {reason}", value.node.origin)
        for value, reason in reasons.items()
    ]


def blocked_by(node: Node) -> str:
    if node.op == ONCE:
        return COMPARED_WITH_ITSELF
    if not rule_for(node):
        return f"it is the smallest form of the result of {node.origin.name!r}, and {why_no_rule(node)}"
    return f"{node.op} {node.origin.name!r} cannot be cut along any axis that its readers can"


def _names(nodes: list[Node]) -> list[str]:
    return list(dict.fromkeys(node.origin.name for node in nodes))


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, list(names)[:_MOST_NAMED])) + more
