"""Why a plan is over a memory limit, in the user's terms."""

from __future__ import annotations

from tf_xopt.cost.updates import unawaited_readers
from tf_xopt.graph.ir import CALL_OPS, Value
from tf_xopt.passes.split.notes import why_whole
from tf_xopt.passes.split.plan.plan import Compute, Loop, Plan, Role
from tf_xopt.passes.split.plan.pricing import Pricer
from tf_xopt.passes.split.plan.recipes import why_stored
from tf_xopt.passes.split.prepare.trips import trip_graph
from tf_xopt.passes.split.prepare.user_loops import why_in_loop
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.sizes import format_size


def describe_excess(plan: Plan, peak: int, limit: float, scheduler: str | None) -> str:
    culprit = _culprit(plan, scheduler)
    # A tensor that is compared with itself may be the cause although another is larger.
    compared = [
        f". {value.describe()} is stored whole: {why_whole(blocker)}"
        for each in plan.walk()
        for value, blocker in each.left_whole.items()
        if blocker and blocker.op == ONCE and why_whole(blocker) not in culprit
    ]
    kept = plan.price.library
    share = f". About {format_size(kept)} of that is kept by libraries and the allocator" * (4 * kept > peak)
    return (
        f"the temporaries need {format_size(peak)} and a margin, which is over the memory limit of "
        f"{format_size(limit)}{share}. {culprit}{''.join(compared[:1])}"
    )


def _culprit(plan: Plan, scheduler: str | None) -> str:
    """Describes the largest thing that is live at the peak, in a nested plan if that takes most."""
    while True:
        pricer = Pricer(plan, scheduler)
        heap, run = pricer.tightest()
        node, live = run.order[run.peak_step], heap.live_at_peak(run)
        working, library, *_ = heap.footprints[node]
        held = sum(value.nbytes for value in live)
        copied = list(unawaited_readers(heap.updates, run.order, heap.backend.awaited, {}))
        if copied and run.peak - heap.library - held - working > max(held, working):
            update, readers = max(copied, key=lambda pair: pair[0].nbytes)
            reader = readers[0].origin.name or readers[0].op
            write, who = update.write.origin, "XLA" if heap.backend.is_compiled else "the executor"
            return (
                f"{who} copies the variable that {write.name!r}{at(write.locate())} updates, which takes "
                f"{format_size(update.nbytes)}, as {reader!r} may read its old value later"
            )
        if live and held >= working:
            break
        if node not in pricer.sketch.runners:
            return (
                f"{node.op} {node.origin.name!r} on {', '.join(str(x.type) for x in node.inputs)}"
                f"{at(node.origin.locate())} needs {format_size(working + library)} of working memory, and "
                "cannot be split further"
            )
        plan = max(
            _plans_in(plan, pricer.sketch.runners[node]),
            key=lambda p: Pricer(p, scheduler).simulate(p.steps)[1].peak,
        )
    largest = max(live, key=lambda value: value.nbytes)
    is_one_of_many = len(live) > 1 and 2 * largest.nbytes < run.peak
    others = f", one of {len(live)} tensors that are live together," if is_one_of_many else ""
    value, reason = _cause(plan, pricer.sketch.originals.get(largest, largest))
    while value.op in CALL_OPS and value.node.subgraphs:
        value = value.node.subgraphs[0].outputs[value.index]
    return (
        f"{value.describe()}{at(value.node.origin.locate())}{others} takes {format_size(value.nbytes)} and "
        f"cannot be split: {reason}"
    )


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


def _cause(plan: Plan, value: Value) -> tuple[Value, str]:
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
    return value, "no way was found to cut it further"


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


def at(source: str) -> str:
    return f" at {source}" if source else ""
