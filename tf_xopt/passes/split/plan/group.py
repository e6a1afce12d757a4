"""A loop while it is being formed. Sets of nodes are ints, with a bit for each that could be a sink."""

from __future__ import annotations

from dataclasses import dataclass, field

from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import Node, Value
from tf_xopt.passes.split.tasks import Body, Request, Result, Task, Tasks


@dataclass(eq=False)
class Group:
    """Sinks that share a loop, and the tasks that a trip runs for them."""

    sinks: dict[Node, Task] = field(default_factory=dict)
    tasks: dict[Node, list[Task]] = field(default_factory=dict)  # the sinks' own among them
    makers: dict[Request, Task] = field(default_factory=dict)  # as in `Body`
    units: Size = 0  # as in `Body`
    members: int = 0  # the sinks
    reductions: int = 0  # the sinks whose results are whole only after the last trip
    needs: int = 0  # what must be finished before the loop starts
    followers: int = 0  # what cannot finish before this loop: its sinks, and those of loops that wait for it
    seconds: float = 0  # a rough time for all of its tasks
    has_maps: bool = False  # whether a task reads other positions than it writes, on an axis that is cut

    def body(self, tasks: Tasks) -> Body:
        results = tuple(Result(sink, node.outputs) for node, sink in self.sinks.items())
        return Body(results, self.units, self.makers, tasks)


def touched(node: Node) -> tuple[Value, ...]:
    """The values that make a node a sink if one is a recipe and a result is stored."""
    return (*node.inputs, *node.outputs) if len(node.outputs) > 1 else node.inputs
