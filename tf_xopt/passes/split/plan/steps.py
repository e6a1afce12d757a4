"""The steps of a plan, in an order in which they can run."""

from __future__ import annotations

from tf_xopt.graph.ir import Node, post_order
from tf_xopt.passes.split.plan.group import Group
from tf_xopt.passes.split.plan.plan import Compute, Loop, Step
from tf_xopt.passes.split.plan.recipes import Choice


def steps_of(choice: Choice) -> tuple[Step, ...]:
    """The ops and loops that the outputs and effects need. Each loop has its smallest tile for now."""
    graph = choice.graph
    group_of = {node: group for group in choice.groups for node in group.sinks}
    read = {*graph.outputs, *(value for node in graph.awaited for value in node.outputs)}
    known: dict[Node | Group, list[Node | Group]] = {}

    def home(node: Node) -> Node | Group:
        return group_of.get(node, node)

    def prerequisites(step: Node | Group) -> list[Node | Group]:
        if step not in known:
            if isinstance(step, Node):
                values, controls = list(step.inputs), list(step.controls)
            else:
                values = [request.value for request in choice.groups[step].reads]
                controls = [source for node in step.tasks for source in node.controls]
            read.update(values)
            known[step] = [home(node) for node in (*(value.node for value in values), *controls)]
        return known[step]

    roots = [*(value.node for value in (*graph.parameters, *graph.outputs)), *graph.effects]
    needed = set(post_order(map(home, roots), prerequisites))
    # A loop takes the place of its last sink.
    last = {step: position for position, step in enumerate(map(home, graph.nodes)) if step in needed}
    steps: list[Step] = []
    for step in post_order(sorted(last, key=last.__getitem__), prerequisites):
        if isinstance(step, Node):
            steps.append(Compute(step))
        else:
            body = choice.groups[step].giving_only(read)
            steps.append(Loop(body, body.least_tile))
    return tuple(steps)
