"""Changing the operands and results of a loop, branch or call."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tf_xopt.graph.attributes import ShapeAttr
from tf_xopt.graph.extents import has_extents
from tf_xopt.graph.ir import BRANCH_OPS, MUST_COMPILE, WHILE_OPS, Graph, Node, Value, behind_identities
from tf_xopt.graph.loops import ORIGINAL_RESULTS
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Rewriter, map_subgraphs, replace_marked, replace_where

LOWERED = "_lower_using_switch_merge"


def has_branches(graph: Graph) -> bool:
    """Outside its compiled parts."""
    return not graph.attrs.get(MUST_COMPILE) and any(
        node.op in BRANCH_OPS or any(map(has_branches, node.subgraphs)) for node in graph.nodes
    )


def has_loops(graph: Graph) -> bool:
    return any(node.op in WHILE_OPS for inner in graph.walk() for node in inner.nodes)


def unlowered(graph: Graph) -> Graph:
    """The executor runs its loops and branches as calls, and not as Switch and Merge ops."""

    def copy(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Node:
        return rewriter.copy(node, inputs, {key: attr for key, attr in node.attrs.items() if key != LOWERED})

    return replace_marked(graph, LOWERED, copy)


def for_xla(graph: Graph) -> Graph:
    """Without the marks that have Grappler turn its ops into ones that XLA lacks.

    Grappler lowers a marked loop, and fuses an op that names a device. XLA runs all on its caller's device.
    """
    return unplaced(unlowered(graph))


def unplaced(graph: Graph) -> Graph:
    def copy(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Node:
        new = rewriter.copy(node, inputs)
        new.device = ""
        return new

    nested = map_subgraphs(graph, lambda _, subgraph: unplaced(subgraph))
    return replace_where(nested, lambda node: bool(node.device), copy)


def with_more_operands(
    builder: Builder,
    node: Node,
    inputs: Sequence[Value],
    extra: Sequence[Value],
    rewrite: Callable[[Rewriter, Sequence[Value]], Graph],
    unused: Collection[int] = (),
) -> Node:
    """Copies `node` with `extra` operands at the end.

    `rewrite` builds each subgraph from a rewriter and the new parameters. It must leave nothing that
    reads the parameters at the positions `unused`, whose operands are replaced with a scalar.
    """
    is_loop, first = node.op in WHILE_OPS, int(node.op in BRANCH_OPS)
    inputs = [builder.ints(0) if i - first in unused else value for i, value in enumerate(inputs)]

    def extend(subgraph: Graph) -> Graph:
        rewriter = Rewriter(subgraph)
        added = [rewriter.parameter(value.type) for value in extra]
        for parameter, value in zip(added, extra):
            parameter.contents = value.contents
        graph = rewrite(rewriter, added)
        stubs = {i: Builder().parameter(inputs[i + first].type) for i in unused}
        parameters = [stubs.get(i, value) for i, value in enumerate(graph.parameters)]
        outputs = graph.outputs
        if subgraph is node.attrs.get("body"):
            outputs = [
                *(stubs.get(i, value) for i, value in enumerate(outputs)),
                *parameters[len(subgraph.parameters) :],
            ]
        nodes = [*(stub.node for stub in stubs.values()), *graph.nodes]
        return replace(graph, nodes=nodes, parameters=parameters, outputs=outputs).pruned()

    attrs = node.attrs_with(extend)
    operands = [*inputs, *extra]
    attrs["T" if is_loop else "Tin"] = tuple(value.dtype for value in operands[first:])
    types = [value.type for value in (attrs["body"].parameters if is_loop else node.outputs)]
    if is_loop:
        attrs["output_shapes"] = tuple(ShapeAttr.of(type.shape) for type in types)
        attrs.pop(ORIGINAL_RESULTS, None)
    elif len({inner.device for subgraph in node.subgraphs for inner in subgraph.nodes}) == 1:
        # Once a branch is lowered to Switch ops, Grappler can tie a sum of its operands to the wrong side.
        attrs.pop(LOWERED, None)
    copy = builder.append(node.op, operands, attrs, types)
    copy.name, copy.trips = node.name, node.trips
    return copy


def with_sized_fakes(branch: Graph, siblings: Sequence[Graph]) -> Graph:
    """Gives each FakeParam the shape of the result that it stands in for.

    Under XLA, a branch returns one for each value that a sibling saves for its gradient. Sizes that the trace
    left unknown are zero in it.
    """
    builder, outputs = Builder(), list(branch.outputs)
    for position, results in enumerate(zip(*(sibling.outputs for sibling in siblings))):
        real = [value.type for value in results if behind_identities(value).op != "FakeParam"]
        if len(real) != 1 or not real[0].is_static or has_extents(real[0].shape):
            continue
        if outputs[position].type.shape != real[0].shape:
            attrs = {"dtype": real[0].dtype, "shape": ShapeAttr.of(real[0].shape)}
            outputs[position] = builder.add("FakeParam", [], real, **attrs).output
    if not builder.nodes:
        return branch
    return replace(branch, nodes=[*branch.nodes, *builder.nodes], outputs=outputs).pruned()
