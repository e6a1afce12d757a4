"""A graph with its sinks replaced by their loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tf_xopt.backends import Backend
from tf_xopt.graph.ir import INTERNAL, PARAMETER, Graph, Node, post_order
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.passes.split.emit import Schedule, emit_loop
from tf_xopt.passes.split.loops import Loop
from tf_xopt.passes.split.recipes import Choice
from tf_xopt.passes.split.tiles import Result
from tf_xopt.rules import rule_for
from tf_xopt.rules.rule import Tile

Step = Node | Loop


class Assembly:
    """The loops and remaining nodes that are needed, in an order in which they can run."""

    def __init__(self, choice: Choice, backend: Backend) -> None:
        self._choice, self._backend = choice, backend
        graph = choice.graph
        self._loop_of = {node: loop for loop in choice.models for node in loop.sinks}
        self._read = set(graph.outputs)
        roots = [*(value.node for value in graph.outputs), *graph.effects]
        needed = set(post_order(map(self._step, roots), self._prerequisites))
        # A loop takes the place of its last sink.
        last = {
            step: position for position, step in enumerate(map(self._step, graph.nodes)) if step in needed
        }
        self.steps = post_order(sorted(last, key=last.__getitem__), self._prerequisites)

    def _step(self, node: Node) -> Step:
        return self._loop_of.get(node, node)

    def _prerequisites(self, step: Step) -> list[Step]:
        if isinstance(step, Node):
            values, controls = list(step.inputs), list(step.controls)
        else:
            requests = (request for task in step.tasks for request in self._choice.tasks.operands(task))
            values = [request.value for request in requests if request not in step.computed]
            controls = [source for task in step.tasks for source in task.node.controls]
        self._read.update(values)
        return [self._step(node) for node in (*(value.node for value in values), *controls)]

    def results(self, loop: Loop) -> list[Result]:
        awaited = self._choice.graph.awaited
        results = [
            Result(sink, [v for v in node.outputs if v in self._read or node in awaited])
            for node, sink in loop.sinks.items()
        ]
        return [result for result in results if result.values]

    def build(
        self, schedule_of: Callable[[Loop], Schedule], nested: Callable[[Node, Graph], Graph]
    ) -> tuple[Graph, Mapping[Step, Node]]:
        """The new graph, and the nodes in it that run each loop and each nested graph."""
        rewriter = Rewriter(self._choice.graph, self._backend.is_compiled)
        emitted: dict[Step, Node] = {}
        previous: Node | None = None
        for step in self.steps:
            if isinstance(step, Loop):
                rewriter.stand_for(next(iter(step.sinks)), [task.node for task in step.tasks])
                zero = self._backend.zero_after(rewriter, previous)
                emitted[step] = loop = emit_loop(rewriter, schedule_of(step), zero, self._backend)
                rewriter.stand_ins.update(dict.fromkeys(step.sinks, (loop,)))
                previous = loop
            elif step.op != PARAMETER:
                rewriter.stand_for(step)
                inputs = [rewriter.values[value] for value in step.inputs]
                if step.subgraphs:
                    attrs = step.attrs_with(lambda subgraph, node=step: nested(node, subgraph))  # type: ignore[misc]
                    emitted[step] = rewriter.copy(step, inputs, attrs)
                    rewriter.replace(step, emitted[step])
                elif step.op.startswith(INTERNAL) and (rule := rule_for(step)):
                    rewriter.replace(step, Tile(rewriter, step, rule, inputs, {}).build())
                else:
                    rewriter.replace(step, rewriter.copy(step, inputs))
        return rewriter.result(), emitted
