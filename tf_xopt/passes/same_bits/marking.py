"""Finds the meetings of a graph and tags them, and takes the tags off again."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping

from tf_xopt.backends import Backend
from tf_xopt.backends.barriers import is_stored_once, stored_once
from tf_xopt.graph.ir import PARAMETER, Graph, Node, Value
from tf_xopt.graph.memo import per_graph
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter, map_subgraphs
from tf_xopt.graph.steering import has_generated_loops
from tf_xopt.passes.same_bits.flow import Flow
from tf_xopt.passes.same_bits.meetings import Tag, is_marked, tags_of, with_tags
from tf_xopt.passes.same_bits.verifier import subjects_by_operand
from tf_xopt.rules.continuity import can_tell_apart, compared_operands
from tf_xopt.rules.elementwise import ONCE


def marked(graph: Graph) -> Graph:
    flow = Flow(graph)
    return with_meetings(graph, flow, meeting_candidates(flow), b"")


def meeting_candidates(flow: Flow) -> list[Node]:
    """The nodes that are meetings if their operands share a rounded value."""
    sensitivities = flow.sensitivities()
    return [node for node in flow.nodes if node.outputs and can_tell_apart(node, sensitivities[node.output])]


def with_meetings(graph: Graph, flow: Flow, nodes: Iterable[Node], prefix: Tag) -> Graph:
    """Tags those of the nodes whose operands share a rounded value. The new tags start with `prefix`."""
    added: dict[Node | Value, tuple[Tag, ...]] = defaultdict(tuple)
    tags = (b"%s%d." % (prefix, number) for number in itertools.count())
    for node in nodes:
        for subject in flow.shared_sources(compared_operands(node)):
            if subject.is_static and subject.dtype.is_plain and _may_be_recomputed(flow, subject):
                tag = next(tags)
                added[node] += (tag,)
                added[subject] += (tag,)
    return _with_added_tags(graph, dict(added))


def _may_be_recomputed(flow: Flow, subject: Value) -> bool:
    return subject.nbytes > 0 and bool(flow.roundings([subject]))


def once(builder: Builder, value: Value, tags: tuple[Tag, ...]) -> Value:
    return builder.add(ONCE, [value], [value.type], **with_tags({}, tags)).output if tags else value


def _with_added_tags(root: Graph, added: Mapping[Node | Value, tuple[Tag, ...]]) -> Graph:
    def rewrite(graph: Graph) -> Graph:
        if not any(key in added for node in graph.nodes for key in (node, *node.outputs)):
            return graph
        rewriter, outputs = Rewriter(graph), set(graph.outputs)

        def visit(node: Node, inputs: list[Value]) -> Replacement:
            # A loop's body must still be seen to hand its parameter on unchanged.
            if node.op != "Identity" or node.output not in outputs:
                inputs = [
                    once(rewriter, new, added.get(old, ())) if old.op == PARAMETER else new
                    for old, new in zip(node.inputs, inputs)
                ]
            copy = retagged(rewriter, node, inputs, tags_of(node) + added.get(node, ()))
            results = zip(node.outputs, copy.outputs)
            rewriter.forward(
                node, {old.index: once(rewriter, new, added.get(old, ())) for old, new in results}
            )
            return copy

        return rewriter.run(visit)

    return _everywhere(root, rewrite)


def _everywhere(root: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """Outermost first, so that `rewrite` sees the nodes as they are in `root`."""

    @functools.cache
    def nested(graph: Graph) -> Graph:
        return map_subgraphs(rewrite(graph), lambda _, subgraph: nested(subgraph))

    return nested(root)


def retagged(builder: Builder, node: Node, inputs: list[Value], tags: tuple[Tag, ...]) -> Node:
    return builder.copy(node, inputs, None if tags == tags_of(node) else with_tags(node.attrs, tags))


def _without_tags(root: Graph, dropped: Container[tuple[Node, Tag]]) -> Graph:
    """A ONCE op goes with its last tag."""

    def rewrite(graph: Graph) -> Graph:
        if not any((node, tag) in dropped for node in graph.nodes for tag in tags_of(node)):
            return graph
        rewriter = Rewriter(graph)

        def visit(node: Node, inputs: list[Value]) -> Replacement:
            left = tuple(tag for tag in tags_of(node) if (node, tag) not in dropped)
            return inputs[0] if node.op == ONCE and not left else retagged(rewriter, node, inputs, left)

        return rewriter.run(visit)

    return _everywhere(root, rewrite)


def without_idle_tags(graph: Graph, among: Container[Tag] | None = None) -> Graph:
    """Frees the copies of a subject that reach no meeting, of all tags or of those in `among`."""
    if not is_marked(graph):
        return graph
    flow = Flow(graph)
    busy = {(x.node, tag) for _, tag, sides in subjects_by_operand(flow) for side in sides for x in side}
    tagged = {(node, tag) for node in flow.nodes if node.op == ONCE for tag in tags_of(node)}
    return _without_tags(graph, {pair for pair in tagged - busy if among is None or pair[1] in among})


@per_graph
def unmarked(graph: Graph, backend: Backend, keeps_gradient: bool = False) -> Graph:
    """The graph in stock ops.

    Under XLA each subject gets a barrier, which has no gradient. With `keeps_gradient`, only a graph that
    has lost its own to a generated loop gets any.
    """
    if not is_marked(graph):
        return graph
    is_fenced = not keeps_gradient or has_generated_loops(graph)
    graph = map_subgraphs(graph, lambda node, sub: unmarked(sub, backend.inside(node, sub), not is_fenced))
    rewriter = Rewriter(graph)
    subjects = {
        node.inputs[0] for node in graph.nodes if node.op == ONCE and backend.is_compiled and is_fenced
    }

    @functools.cache
    def stored(x: Value) -> Value:
        return x if x.op == PARAMETER or is_stored_once(x) else stored_once(rewriter, x)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        # Every reader takes the stored copy: XLA does not merge equal ops on the two sides of a barrier.
        inputs = [stored(new) if old in subjects else new for old, new in zip(node.inputs, inputs)]
        return inputs[0] if node.op == ONCE else retagged(rewriter, node, inputs, ())

    return rewriter.run(visit)
