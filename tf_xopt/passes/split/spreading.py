"""Plans whose loops are spread over replicas, with loops that only spreading calls for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tf_xopt.cost.timing import fused_values
from tf_xopt.graph.ir import SELDOM, Graph, Node
from tf_xopt.graph.rewriter import map_subgraphs
from tf_xopt.graph.trip_counts import expected_trips
from tf_xopt.passes.split.plan import shares
from tf_xopt.passes.split.plan.plan import Loop, Plan
from tf_xopt.passes.split.plan.planner import Effort, Planner
from tf_xopt.passes.split.plan.pricing import seconds, step_seconds
from tf_xopt.passes.split.prepare.stored_values import with_aliases_for
from tf_xopt.rules import rule_for
from tf_xopt.rules.exchanges import Cluster

# Of the time of a plan: the share that may be repeated on every replica without a search for more loops.
_REPEATED = 0.1


def spread_plan(
    planner: Planner, graph: Graph, budget: float, cluster: Cluster
) -> tuple[Plan, Planner, Graph] | None:
    """With the planner and the form of the graph that gave it. None unless one fits and spreads a loop."""
    planner = replace(planner, cluster=cluster, effort=Effort())
    if seconds(Plan.as_written(graph, planner.backend)) < shares.BREAK_SECONDS:
        return None
    found = [(plan := planner.plan(graph, budget), planner, graph)]
    if plan.fits and (costly := _costly_and_repeated(plan)):
        largest = (max(value.nbytes for value in (*node.inputs, *node.outputs)) for node in costly)
        eager = replace(planner, least_recipe=min(largest), effort=Effort())
        aliased = _with_aliases(graph, {node.origin.name for node in costly})
        other = eager.plan(aliased, budget)
        if is_faster(other, plan):
            found.insert(0, (other, eager, aliased))
    return next((each for each in found if each[0].fits and each[0].is_spread), None)


def is_faster(plan: Plan, other: Plan) -> bool:
    """By more than the estimates' error. A loop's gain is diluted by the rest of the plan."""
    return seconds(plan) < (1 + shares.WORTHWHILE) / 2 * seconds(other)


def _costly_and_repeated(plan: Plan) -> list[Node]:
    """The fewest ops outside loops that leave little of the plan's time to the others."""
    timed = sorted(_whole_ops(plan, 1), key=lambda pair: pair[0])
    spare = max(_REPEATED * seconds(plan), shares.BREAK_SECONDS)
    return [node for time, node in timed if (spare := spare - time) < 0]


def _whole_ops(plan: Plan, runs: int) -> Iterator[tuple[float, Node]]:
    fused = fused_values(plan.graph, plan.backend)
    for step in plan.steps:
        if isinstance(step, Loop) or SELDOM in step.node.attrs:
            continue
        if (rule := rule_for(step.node)) and (rule.free or rule.reduced):
            yield runs * step_seconds(step, fused, plan.backend), step.node
        for nested in step.nested:
            yield from _whole_ops(nested, runs * expected_trips(step.node))


def _with_aliases(graph: Graph, names: set[str]) -> Graph:
    """An op whose large tensors all have to exist can then run in tiles too."""
    graph = map_subgraphs(graph, lambda _, subgraph: _with_aliases(subgraph, names))
    return with_aliases_for(graph, lambda node: node.origin.name in names)
