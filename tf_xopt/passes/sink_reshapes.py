"""Moves reshapes out from between contractions, reductions and elementwise ops.

Where a reshape merges or splits an axis, the ops on the merged side can just as well work on its
factors. Doing so for every op that shares the axis pushes the reshape to the edge of that group,
where it meets its inverse or a small tensor, and leaves the ops adjacent for the later passes.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from operator import mul

from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import Shape, TensorType
from tf_xopt.passes.context import Context, everywhere
from tf_xopt.rules import Kind, Rule, rule_for
from tf_xopt.rules.layout import reshape_groups
from tf_xopt.rules.rule import Label, Labels

Axis = tuple[Value, int]
_MOVABLE = (Kind.ELEMENTWISE, Kind.CONTRACTION, Kind.REDUCTION, Kind.TRANSPOSE, Kind.BROADCAST)
_HIGHEST_RANK = 5  # the ordinary broadcasting kernels take no more


def run(graph: Graph, context: Context) -> Graph:
    return everywhere(graph, context, _sink)


def _sink(graph: Graph, context: Context) -> Graph:
    reshapes = [node for node in graph.nodes if _is_in_the_way(graph, node)]
    if not reshapes:
        return graph
    shared = _shared_axes(graph)
    factors: dict[Axis, Shape] = {}
    for node in reshapes:
        wanted = {shared.find(axis): sizes for axis, sizes in _factors_wanted(node)}
        if all(factors.get(axis, sizes) == sizes for axis, sizes in wanted.items()):
            factors.update(wanted)
    rewriter = Rewriter(graph)
    moved = []

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        rule = rule_for(node)
        if rule and rule.kind is Kind.RESHAPE and inputs[0].op == "Reshape":
            return rewriter.reshape(inputs[0], node.output.shape)
        if not rule or not _is_movable(node):
            return None
        split = {
            label: factors[root]
            for value, labels in zip((*node.inputs[: len(rule.operands)], node.output), _terms(rule))
            for axis, label in enumerate(labels)
            if label is not None and (root := shared.find((value, axis))) in factors
        }
        result = _on_factors(rewriter, node, rule, inputs, split) if split else None
        if result is None:
            return None
        moved.append(node)
        return rewriter.reshape(result, node.output.shape)

    result = rewriter.run(visit)
    if sum(_is_in_the_way(result, node) for node in result.nodes) >= len(reshapes):
        return graph
    context.rewrote(f"moved reshapes past {len(moved)} of the ops", moved[0] if moved else None)
    return result


def _terms(rule: Rule) -> list[Labels]:
    return [*rule.operands, rule.results[0]]


def _is_movable(node: Node) -> bool:
    rule = rule_for(node)
    return bool(rule and rule.kind in _MOVABLE and node.op != "Fill")


def _is_in_the_way(graph: Graph, node: Node) -> bool:
    """Whether the node regroups axes between two ops that it could be moved past."""
    rule = rule_for(node)
    if not rule or rule.kind is not Kind.RESHAPE or not _factors_wanted(node):
        return False
    producer = node.inputs[0].node
    return _is_movable(producer) and any(map(_is_movable, graph.consumers[node.output]))


def _factors_wanted(node: Node) -> list[tuple[Axis, Shape]]:
    """The axes on either side of a reshape that must be split for both sides to agree."""
    sides = (node.inputs[0], node.output)
    wanted: list[tuple[Axis, Shape]] = []
    for groups in reshape_groups(sides[0].shape, sides[1].shape):
        ends = [
            list(accumulate((v.shape[a] for a in axes), mul, initial=1)) for v, axes in zip(sides, groups)
        ]
        cuts = sorted({*ends[0], *ends[1]})
        if any(high % low for low, high in pairwise(cuts)):
            return []
        for value, axes, bounds in zip(sides, groups, ends):
            for axis, (low, high) in zip(axes, pairwise(bounds)):
                sizes = tuple(b // a for a, b in pairwise(cut for cut in cuts if low <= cut <= high))
                if len(sizes) > 1:
                    wanted.append(((value, axis), sizes))
    return wanted


def _shared_axes(graph: Graph) -> DisjointSets[Axis]:
    """Axes that are one index of some op."""
    shared: DisjointSets[Axis] = DisjointSets()
    for node in graph.nodes:
        rule = rule_for(node)
        if rule and (_is_movable(node) or rule.kind is Kind.RESHAPE):
            first: dict[tuple[Label, Size], Axis] = {}
            for value, labels in zip((*node.inputs[: len(rule.operands)], node.output), _terms(rule)):
                for axis, label in enumerate(labels):
                    if label is not None:
                        shared.join(
                            first.setdefault((label, value.shape[axis]), (value, axis)), (value, axis)
                        )
    return shared


def _on_factors(
    rewriter: Rewriter, node: Node, rule: Rule, inputs: list[Value], split: dict[Label, Shape]
) -> Value | None:
    """The op on operands whose axes are split into factors, or None if that is too many axes."""
    aligned = rule.kind in (Kind.ELEMENTWISE, Kind.BROADCAST)

    def refine(value: Value, labels: Labels) -> tuple[list[tuple[Label, int]], list[Size]]:
        """The indices, each a label and the number of a factor, and their sizes."""
        indices: list[tuple[Label, int]] = []
        sizes: list[Size] = []
        for axis, (label, n) in enumerate(zip(labels, value.shape)):
            position = rule.results[0][axis - value.rank] if aligned else label
            if position is not None:
                parts = split.get(position, (n,))
                indices += [(position, i) for i in range(len(parts))]
                sizes += [1] * len(parts) if label is None else parts
        return indices, sizes

    terms = [refine(value, labels) for value, labels in zip(inputs, rule.operands)]
    result, shape = refine(node.output, rule.results[0])
    if max(len(sizes) for _, sizes in (*terms, (result, shape))) > _HIGHEST_RANK:
        return None
    operands = [rewriter.reshape(value, sizes) for value, (_, sizes) in zip(inputs, terms)]
    for position, is_conjugated in enumerate(rule.conjugated):
        if is_conjugated:
            operands[position] = rewriter.map("Conj", operands[position])
    types = [TensorType(node.output.dtype, tuple(shape))]
    first = terms[0][0]
    if rule.kind is Kind.ELEMENTWISE:
        return rewriter.add(node.op, operands, types, **node.attrs).output
    if rule.kind is Kind.BROADCAST:
        return rewriter.broadcast(operands[0], shape)
    if rule.kind is Kind.TRANSPOSE:
        return rewriter.transpose(operands[0], [first.index(index) for index in result])
    if rule.kind is Kind.REDUCTION:
        if None in rule.operands[0]:
            return None
        return rewriter.reduce(
            node.op, operands[0], [a for a, index in enumerate(first) if index not in result]
        )
    return rewriter.einsum(operands, [indices for indices, _ in terms], result)
