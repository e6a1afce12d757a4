"""A plan as text."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tf_xopt.cost.timing import fused_values
from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import INTERNAL, Node, Value
from tf_xopt.passes.split.plan.plan import Loop, Plan
from tf_xopt.passes.split.plan.pricing import seconds
from tf_xopt.passes.split.tasks import Request
from tf_xopt.rules import traits
from tf_xopt.rules.elementwise import ONCE
from tf_xopt.rules.regions import LOOP, Window
from tf_xopt.sizes import format_size

_INDICES = "ijk"  # one for each depth of generated loop


def as_text(plan: Plan) -> str:
    """A line for each step and task that does any work."""
    budget = f" of {format_size(plan.budget)}" if plan.budget < math.inf else ""
    title = f"{plan.graph.name} on {plan.backend.name}: peak {format_size(plan.price.peak)}{budget}"
    return "".join(f"{line}\n" for line in (f"{title}, about {seconds(plan):.2g} s", *_steps(plan, 0)))


def _steps(plan: Plan, depth: int) -> Iterator[str]:
    computed: set[Node] = set()
    fused = fused_values(plan.graph, plan.backend)
    for step in plan.steps:
        if isinstance(step, Loop):
            lines = list(_loop(step, depth))
            lines[0] = f"{'then ' * bool(step.after)}{lines[0]}"
        elif traits.is_free(step.node):
            lines = []
        else:
            is_fused = bool(step.node.outputs) and step.node.output in fused
            verb = "recompute" if step.node in computed else "fuse" if is_fused else "keep"
            types = ", ".join(str(value.type) for value in step.node.outputs)
            lines = [f"{'then ' * bool(step.after)}{verb} {_name(step.node)} {types}".rstrip()]
            lines += [
                line for nested in step.nested if nested.changes_graph for line in _steps(nested, depth)
            ]
            computed.add(step.node)
        yield from (f"  {line}" for line in lines)


def _loop(loop: Loop, depth: int) -> Iterator[str]:
    body, (tile, left, trips), index = loop.body, loop.division, _INDICES[depth]
    first = f" after one of {left}" if left else ""
    size = format_size(loop.footprint.total)
    spread = f", spread over {loop.cluster.replicas} replicas" if loop.cluster else ""
    yield f"loop {index} over {body.units}: {trips} tiles of {tile}{first}{spread}, in {size}"

    def line(verb: str, request: Request) -> str:
        windows = ", ".join(_window(window, body.units, index) for window in request.region)
        return f"  {verb} {_name(request.value.node)} [{windows}] {request.type(tile, body.units)}"

    yield from (line("read", request) for request in body.reads if not request.is_whole)
    given: set[Value] = {value for result in body.results for value in result.values}
    for task in body.order:
        for value in task.node.outputs:
            if value in given:
                yield line("merge" if task.is_reducing else "write", task.result(value.index))
            elif not traits.is_free(task.node):
                yield line("tile", task.result(value.index))
    if loop.inner:
        yield "  each trip:"
        yield from (f"  {line}" for line in _steps(loop.inner, depth + 1))


def _name(node: Node) -> str:
    op = node.origin.op if node.op.startswith(INTERNAL) and node.op != ONCE else node.op
    return f"{'input' if op in traits.GIVEN else op} {node.origin.name!r}"


def _window(window: Window | None, units: Size, index: str) -> str:
    if window is None:
        return ":"
    speed = window.step * (window.scale // units if window.index is LOOP else 1)
    text = f"{'' if speed == 1 else speed}{index if window.index is LOOP else f'lookup({index})'}"
    text += f"{window.offset:+}" if window.offset else ""
    text += f" step {window.step}" if window.step != 1 and window.index is LOOP else ""
    return f"{text} halo {window.halo}" if window.halo else text
