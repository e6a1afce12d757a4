"""What a forward pass hands to its gradient: the results of its stateful ops, and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tf_xopt.graph.attributes import Literal
from tf_xopt.graph.ir import PARAMETER, SIZED_BY_DATA, Graph, Node, Value, behind_identities, post_order
from tf_xopt.graph.rewriter import Rewriter, replace_where
from tf_xopt.options import overlay
from tf_xopt.passes.same_bits.flow import Flow
from tf_xopt.passes.same_bits.marking import meeting_candidates
from tf_xopt.passes.simplify.control_flow import hoist_reads
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.rules.continuity import compared_operands

# The name scope around the call of the function that is being differentiated.
FORWARD = "xopt_forward"
NO_DERIVATIVE = "its gradient cannot be rewritten, as it passes through a loop or branch with side effects"


class Key(NamedTuple):
    """Names a result of a stateful op."""

    op: str  # its name within the user's function
    result: int
    variable: int  # the position of the parameter whose value it is, or -1


def offered(graph: Graph) -> list[Key]:
    return list(_stateful_results(hoist_reads(graph)))


def saving(graph: Graph, keys: Sequence[Key]) -> Graph:
    """The graph with these values as further outputs."""
    graph = hoist_reads(graph)
    values = _stateful_results(graph)
    return replace(graph, outputs=[*graph.outputs, *(values[key] for key in keys)])


def _stateful_results(graph: Graph) -> dict[Key, Value]:
    return {
        _key(graph, value, node.origin.name): value
        for node in graph.nodes
        if not node.is_pure and node.op != PARAMETER
        for value in node.outputs
        if value.dtype.is_plain
        and value.contents is None
        and (graph.consumers[value] or value in graph.outputs)
    }


def _key(graph: Graph, value: Value, name: str) -> Key:
    # The reads that were moved out of one loop all have its name.
    handle = behind_identities(value.node.inputs[0]) if value.op == "ReadVariableOp" else None
    return Key(name, value.index, graph.parameters.index(handle) if handle and handle.op == PARAMETER else -1)


@dataclass
class Backward:
    graph: Graph
    reads: list[Key]  # its last parameters

    def options(self, forward: Options) -> Options:
        """XLA pads a selection to its bound, and then refuses a gradient of it that has its true size."""
        is_sized = not any(
            SIZED_BY_DATA in x.node.attrs and self.graph.consumers[x] for x in self.graph.parameters
        )
        return forward if is_sized else overlay(forward, Options(jit_compile=False))


def with_gathers_as_reads(graph: Graph) -> Graph:
    """Rows of a variable are then taken from its value, which can be saved in their place."""

    def gather(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Node:
        (handle, indices), types = inputs, [node.output.type]
        whole = rewriter.add("ReadVariableOp", [handle], dtype=node.output.dtype).output
        if node.op == "ResourceGatherNd":
            return rewriter.add("GatherNd", [whole, indices], types)
        batch_dims = node.attrs["batch_dims"]
        return rewriter.add(
            "GatherV2", [whole, indices, rewriter.ints(batch_dims)], types, batch_dims=batch_dims
        )

    return replace_where(graph, lambda node: node.op in ("ResourceGather", "ResourceGatherNd"), gather)


def backward_part(
    joint: Graph, order: int, is_available: Callable[[Key], bool], is_repeated: Callable[[Node], bool]
) -> Backward | None:
    """Takes the forward pass's stateful ops out of a graph of it and its gradient, but for those to repeat.

    Returns None if the gradient needs something from them that is not available, or must not be
    computed apart from them.
    """
    joint = hoist_reads(joint)

    def is_forward(node: Node) -> bool:
        return node.origin.name.startswith(f"{FORWARD}/")

    def in_users_terms(node: Node) -> str | None:
        """Each order of derivative puts a scope and a call in front of a name."""
        parts = node.origin.name.split("/")
        return "/".join(parts[2 * order :]) if set(parts[: 2 * order : 2]) == {FORWARD} else None

    def is_saved(node: Node) -> bool:
        is_stateful = not node.is_pure and node.op != PARAMETER
        return is_stateful and in_users_terms(node) is not None and not is_repeated(node)

    def needs(node: Node) -> list[Node]:
        if is_saved(node) or (node.outputs and all(value.contents is not None for value in node.outputs)):
            return []
        return [*(value.node for value in node.inputs), *(c for c in node.controls if not is_forward(c))]

    effects = [node for node in joint.effects if not is_forward(node)]
    needed = set(post_order([*(value.node for value in joint.outputs), *effects], needs))
    if _compares_with_saved(joint, needed, is_saved):
        return None
    rewriter, reads = Rewriter(joint), []
    read = {*joint.outputs, *(value for node in needed if needs(node) for value in node.inputs)}
    for node in joint.nodes:
        if node not in needed or node.op == PARAMETER:
            rewriter.stand_ins.setdefault(node, ())
            continue
        rewriter.stand_for(node)
        rewriter.stand_ins[node] = ()
        if node.outputs and all(value.contents is not None for value in node.outputs):
            rewriter.values.update(
                (value, rewriter.literal(Literal(value.contents))) for value in node.outputs
            )
        elif is_saved(node):
            for value in (value for value in node.outputs if value in read):
                reads.append(_key(joint, value, in_users_terms(node) or ""))
                if not is_available(reads[-1]):
                    return None
                rewriter.values[value] = rewriter.parameter(value.type)
        else:
            rewriter.replace(node, rewriter.copy(node, [rewriter.values[value] for value in node.inputs]))
    return Backward(rewriter.result(), reads)


def _compares_with_saved(joint: Graph, needed: Container[Node], is_saved: Callable[[Node], bool]) -> bool:
    """Whether a recomputed value would meet entries of itself that went through a saved stateful op."""
    flow = Flow(joint)
    for node in meeting_candidates(flow):
        if node in joint.positions and node not in needed:
            continue
        operands = compared_operands(node)
        for subject in flow.shared_sources(operands):
            ways = flow.ahead(subject, flow.behind(operands, {subject}.__contains__))
            if any(is_saved(v.node) and v.node in joint.positions for v in ways) and flow.roundings(
                [subject]
            ):
                return True
    return False
