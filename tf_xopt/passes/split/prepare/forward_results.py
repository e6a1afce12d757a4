"""Lets the gradient of a branch or loop compute for itself what it compares a large tensor with.

TensorFlow hands `max(x)` from the forward branch or loop to the backward one, which tests `x == max(x)`.
As long as it does, both must read one stored x. Once the backward one takes the maximum again, x can move
into each of them and be tiled there.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tf_xopt.graph.ir import (
    BRANCH_OPS,
    PARAMETER,
    WHILE_OPS,
    Graph,
    Node,
    Value,
    behind_identities,
    invariant_operands,
    post_order,
)
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.subgraphs import with_more_operands
from tf_xopt.passes.same_bits.meetings import made_from, tags_met_in, tags_of
from tf_xopt.passes.same_bits.verifier import broken_tags
from tf_xopt.rules import rule_for
from tf_xopt.rules.elementwise import ONCE


class _Handover(NamedTuple):
    """A value that one node's subgraph computes, and that a later node's subgraph receives."""

    received: Value
    computed: Value
    operands: dict[Value, Value]  # the earlier subgraph's parameters that never change, with their operands


def with_results_recomputed(graph: Graph, most_bytes: float) -> Graph:
    """For the subjects above `most_bytes`."""
    subjects = [node.output for node in graph.nodes if node.op == ONCE and node.output.nbytes > most_bytes]
    found: dict[Node, dict[Value, tuple[_Handover, list[Node]]]] = {}
    for node in graph.nodes if subjects else ():
        met = tags_met_in(*node.subgraphs)
        compared = made_from(graph, [x for x in subjects if not met.isdisjoint(tags_of(x.node))])
        for handover in _handovers(node) if compared else ():
            if steps := _steps(handover, compared):
                found.setdefault(node, {})[handover.received] = handover, steps
    if not found:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        return _recomputing(rewriter, node, inputs, found[node]) if node in found else None

    # A recomputed tensor may meet a handed-over one that cannot be recomputed, as it reads the loop's state.
    recomputed = rewriter.run(visit)
    return graph if broken_tags(recomputed) else recomputed


def _handovers(node: Node) -> Iterator[_Handover]:
    for position, operand in enumerate(node.passed_inputs):
        forward, index = operand.node, operand.index
        if not forward.subgraphs:
            continue
        if node.op in BRANCH_OPS and forward.op in BRANCH_OPS and node.inputs[0] is forward.inputs[0]:
            for ours, theirs in zip(_branches(node), _branches(forward), strict=True):
                operands = dict(zip(theirs.parameters, forward.passed_inputs))
                received, computed = ours.parameters[position], behind_identities(theirs.outputs[index])
                if computed.op == "OptionalFromValue":
                    readers = (n for n in ours.consumers[received] if n.op == "OptionalGetValue")
                    yield from (_Handover(n.output, computed.node.inputs[0], operands) for n in readers)
                else:
                    yield _Handover(received, computed, operands)
        elif node.op in WHILE_OPS and forward.op in WHILE_OPS:
            ours, theirs = node.attrs["body"], forward.attrs["body"]
            push, pop = (behind_identities(x).node for x in (theirs.outputs[index], ours.outputs[position]))
            is_stack = (
                (forward.inputs[index].op, push.op, pop.op) == _STACK_OPS
                and push.inputs[0] is theirs.parameters[index]
                and pop.inputs[0] is ours.parameters[position]
            )
            if is_stack:
                operands = {theirs.parameters[i]: forward.inputs[i] for i in invariant_operands(forward)}
                yield _Handover(pop.outputs[1], push.inputs[1], operands)


_STACK_OPS = ("EmptyTensorList", "TensorListPushBack", "TensorListPopBack")


def _branches(node: Node) -> Sequence[Graph]:
    return node.attrs.get("branches") or (node.attrs["then_branch"], node.attrs["else_branch"])


def _steps(handover: _Handover, compared: set[Value]) -> list[Node]:
    """The nodes that compute the value again, if it comes from a compared one and they can."""
    steps = post_order([handover.computed.node], lambda node: [x.node for x in node.inputs])
    parameters = [node.output for node in steps if node.op == PARAMETER]
    can_repeat = all(node.op in (PARAMETER, "Const") or rule_for(node) for node in steps)
    if not can_repeat or not handover.operands.keys() >= set(parameters):
        return []
    return steps if any(handover.operands[x] in compared for x in parameters) else []


def _recomputing(
    rewriter: Rewriter, node: Node, inputs: list[Value], found: dict[Value, tuple[_Handover, list[Node]]]
) -> Node:
    fixed = invariant_operands(node) if node.op in WHILE_OPS else range(len(node.passed_inputs))
    passed = {node.passed_inputs[i]: i for i in fixed}
    read = (h.operands[step.output] for h, steps in found.values() for step in steps if step.op == PARAMETER)
    extra = [value for value in dict.fromkeys(read) if value not in passed]

    def rebuild(inner: Rewriter, added: Sequence[Value]) -> Graph:
        outer = {value: inner.parameters[i] for value, i in passed.items()} | dict(zip(extra, added))
        for received, (handover, steps) in found.items():
            if received.node not in inner.graph.positions:
                continue
            values = {x: outer[operand] for x, operand in handover.operands.items() if operand in outer}
            for step in (step for step in steps if step.op != PARAMETER):
                # Handovers share their steps: x and max(x) must come from one computation of x.
                copy = inner.copy_once(step, [values[x] for x in step.inputs])
                values.update(zip(step.outputs, copy.outputs))
            inner.values[received] = values[handover.computed]
        return inner.run(lambda node, inputs: None)

    return with_more_operands(rewriter, node, inputs, [rewriter.values[value] for value in extra], rebuild)
