"""What the report says of a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from tf_xopt.cost.timing import fused_values
from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.passes.context import Note
from tf_xopt.passes.split.plan.plan import Compute, Loop, Plan, values_of
from tf_xopt.passes.split.plan.pricing import loop_seconds
from tf_xopt.passes.split.plan.shares import WORTHWHILE, Shares, is_sized
from tf_xopt.passes.split.prepare.draws import draw_notes
from tf_xopt.passes.split.prepare.user_loops import loop_notes
from tf_xopt.proto import report_pb2
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.rules import traits
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.rules.exchanges import Cluster
from tf_xopt.rules.regions import LOOP, Window
from tf_xopt.rules.rule import rule_for, why_no_rule
from tf_xopt.sizes import format_size

_MOST_NAMED = 4


def describe(plan: Plan, depth: int = 0) -> Iterator[Note]:
    """`depth` counts the generated loops around the plan."""
    for value, blocker in plan.left_whole.items() if not depth else ():
        message = f"{value.describe()} is stored whole: {why_whole(blocker)}"
        yield Note(Entry.LEFT_ALONE, message, value.node.origin, nbytes=value.nbytes)
    yield from loop_notes(plan.graph)
    yield from draw_notes(plan.graph)
    yield from _checkpoints(plan, depth) if plan.has_checkpoints else ()
    tiled_before: set[Node] = set()
    for step in plan.steps:
        if isinstance(step, Loop):
            yield _loop(step, tiled_before, depth)
            tiled_before.update(task.node for task in step.body.order)
            yield from describe(step.inner, depth + 1) if step.inner else ()
        elif isinstance(step, Compute):
            yield from (note for nested in step.nested for note in describe(nested, depth))


def why_whole(blocker: Node | None) -> str:
    """For an entry of a plan's `left_whole`."""
    if blocker is None:
        return "it fits, and tiles would be no faster"
    if blocker.op == ONCE:
        return (
            "parts of it are compared with each other, no tile holds both, and computing it twice could "
            "round them differently"
        )
    if not rule_for(blocker):
        return f"it is the smallest form of the result of {blocker.origin.name!r}, and {why_no_rule(blocker)}"
    return f"{blocker.op} {blocker.origin.name!r} cannot be cut along any axis that its readers can"


def _checkpoints(plan: Plan, depth: int) -> Iterator[Note]:
    runs = Counter(value for step in plan.steps for value in values_of(step))
    fused = fused_values(plan.graph, plan.backend)
    dropped = [v for v, count in runs.items() if count > 1 and v not in fused and not traits.is_free(v.node)]
    if dropped:
        largest, most = max(dropped, key=lambda value: value.nbytes), max(map(runs.__getitem__, dropped))
        message = (
            f"{'inside a loop, ' if depth else ''}dropped {len(dropped)} of the tensors, "
            f"{format_size(sum(value.nbytes for value in dropped))} in all, and computed them again from "
            f"checkpoints{f', up to {most - 1} times' if most > 2 else ''}; "
            f"the largest is {largest.describe()}"
        )
        yield Note(Entry.REWRITTEN, message, largest.node.origin, nbytes=sum(v.nbytes for v in dropped))


def main_cut(loop: Loop) -> tuple[Value, int, Window]:
    """The largest recipe that the loop's own index cuts, with the axis and the window on it."""
    body = loop.body
    results = {value for result in body.results for value in result.values}
    made = [t.result(i) for t in body.order[::-1] if not t.is_reducing for i in range(len(t.node.outputs))]
    cuts = [
        (requests is made, request.value not in results, request.value, axis, window)
        for requests in (made, body.reads)
        for request in requests
        for axis, window in enumerate(request.region)
        if window and window.index is LOOP
    ]
    *_, value, axis, window = max(cuts, key=lambda cut: (*cut[:2], cut[2].nbytes, cut[4].halo))
    return value, axis, window


def _loop(loop: Loop, tiled_before: Collection[Node], depth: int) -> Note:
    body, (tile, left, trips) = loop.body, loop.division
    value, axis, window = main_cut(loop)
    stride = planned(window.scale // body.units)
    details = report_pb2.Loop(
        extent=planned(window.scale),
        tile=planned(tile) * stride,
        trips=planned(trips),
        remainder=planned(left) * stride,
        depth=depth,
        results=_names(result.sink.node for result in body.results),
        recomputed=_names(task.node for task in body.order[::-1] if task.node in tiled_before),
    )
    if loop.cluster:
        shares = Shares(loop, loop.cluster)
        details.trips_per_replica, details.received_bytes = shares.trips, shares.received_bytes
    most = "" if isinstance(left, int) else "up to "
    message = (
        f"{'inside a loop, ' if depth else ''}cut axis {axis} of {value.describe()}, "
        f"{format_size(value.nbytes)}, into {details.trips} tiles of {details.tile}"
        f"{f' and one of {most}{details.remainder}' if details.remainder else ''}"
        f"{f', each with a halo of {window.halo}' if window.halo > 0 else ''}, "
        f"to compute {_listed(details.results)}"
        f"{f'; recomputes {_listed(details.recomputed)}' if details.recomputed else ''}"
    )
    return Note(
        Entry.REWRITTEN,
        message,
        value.node.origin,
        details,
        value.nbytes,
        loop_seconds(loop) if loop.cluster else loop.seconds,
    )


def on_spreading(plan: Plan, cluster: Cluster, obstacle: str) -> Iterator[Note]:
    """For each outermost loop. `obstacle` is why none could be spread, if anything kept them all from it."""
    steps = list(plan.steps)
    for step in steps:
        if isinstance(step, Compute):
            steps += [inner for nested in step.nested for inner in nested.steps]
            continue
        value, shares = main_cut(step)[0], Shares(step, cluster)
        if step.cluster:
            message = (
                f"spread the {shares.tiles} tiles of {value.describe()} over {cluster.replicas} replicas, "
                f"{shares.trips} for each; {format_size(shares.received_bytes)} then travel to each"
            )
        else:
            message = (
                f"each replica computes all of {value.describe()}: {obstacle or _why_not_spread(shares)}"
            )
        kind = Entry.REWRITTEN if step.cluster else Entry.LEFT_ALONE
        yield Note(kind, message, value.node.origin, nbytes=value.nbytes, seconds=step.seconds)
    if not any(isinstance(step, Loop) for step in steps):
        reason = obstacle or "no loop was found that would save more time than its results take to travel"
        yield Note(Entry.LEFT_ALONE, f"each replica does all of the work: {reason}")


def _why_not_spread(shares: Shares) -> str:
    loop = shares.loop
    if not is_sized(loop.body):
        return "the size of its loop is not known until it runs"
    if shares.seconds(loop.seconds) < WORTHWHILE * loop.seconds:
        return (
            f"the limit leaves no room for the {format_size(shares.exchange_bytes)} that its exchange takes"
        )
    return f"sharing its loop would save too little, with {format_size(shares.received_bytes)} to travel"


def _names(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(node.origin.name for node in nodes))


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, list(names)[:_MOST_NAMED])) + more
