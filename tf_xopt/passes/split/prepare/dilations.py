"""Makes the batch of a dilated convolution an axis that a loop can cut.

TensorFlow spells one as SpaceToBatchND, a plain convolution and BatchToSpaceND. In between, the batch axis
holds the first phase of every image, then the second, and so on, so no run on it is a run of images. The ops
there treat each entry of that axis alike, so it may as well hold all phases of one image, then the next's.
"""

from __future__ import annotations

import math
from collections import defaultdict

from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.extents import has_extents, numbers
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.rules import Kind, rule_for
from tf_xopt.rules.sliding import with_margins

_TO_BATCH, _TO_SPACE = "SpaceToBatchND", "BatchToSpaceND"


def with_phases_by_image(graph: Graph, most_bytes: float) -> Graph:
    """Wherever a batch of several images has a tensor above `most_bytes` in phases."""
    if not any(node.op == _TO_BATCH and node.output.nbytes > most_bytes for node in graph.nodes):
        return graph
    if not (chosen := _reorderable(graph)):
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in chosen:
            return None
        return (_to_batch if node.op == _TO_BATCH else _to_space)(rewriter, node, inputs[0])

    return rewriter.run(visit)


def _reorderable(graph: Graph) -> set[Node]:
    """The ops at the edges of each part of the graph out of which the order of the phases cannot be seen."""
    parts: DisjointSets[Value] = DisjointSets()
    phased: set[Value] = set()
    seen, edges = list(graph.outputs), []
    for node in graph.nodes:
        read = [x for x in node.inputs if x in phased]
        if node.op == _TO_BATCH and _can_be_spelled(node) and node.inputs[0].shape[0] != 1:
            phased.add(node.output)
            edges.append((node.output, node))
        elif read and node.op == _TO_SPACE and _can_be_spelled(node):
            edges.append((node.inputs[0], node))
            continue
        elif read and (batched := _batched_values(node)) and set(read) == set(batched) - set(node.outputs):
            phased.update(batched)
            for value in batched:
                parts.join(value, read[0])
            continue
        seen += read
    by_part = defaultdict(list)
    for value, node in edges:
        by_part[parts.find(value)].append(node)
    spoiled = {parts.find(value) for value in seen}
    return {
        node
        for part, nodes in by_part.items()
        if part not in spoiled and len({math.prod(_blocks(node)) for node in nodes}) == 1
        for node in nodes
    }


def _batched_values(node: Node) -> list[Value]:
    """The operands and results whose first axis is the batch, if the op treats its entries alike."""
    rule = rule_for(node)
    if rule is None or not (rule.grains or rule.kind in (Kind.ELEMENTWISE, Kind.RESHAPE)):
        return []
    labelled = [*zip(rule.operands, node.inputs), *zip(rule.results, node.outputs)]
    batched = [value for labels, value in labelled if labels[:1] == (0,)]
    is_moved = any(label == 0 for _, label in rule.index_maps)
    is_alike = sum(0 in labels for labels, _ in labelled) == len(batched) and not is_moved
    return batched if is_alike and len({value.shape[0] for value in batched}) == 1 else []


def _can_be_spelled(node: Node) -> bool:
    is_known = all(x.contents is not None for x in node.inputs[1:])
    return is_known and node.inputs[0].is_static and not has_extents(node.inputs[0].shape[1:])


def _blocks(node: Node) -> list[int]:
    return node.inputs[1].ints() or []


def _margins(node: Node, sign: int) -> dict[int, tuple[int, int]]:
    listed = [sign * n for n in node.inputs[2].ints() or ()]
    return dict(enumerate(zip(listed[::2], listed[1::2]), 1))


def _to_batch(builder: Builder, node: Node, x: Value) -> Value:
    blocks, shape = _blocks(node), node.output.shape
    rank, rest = len(blocks), math.prod(numbers(shape[1 + len(blocks) :]))
    split = (x.shape[0], *(n for pair in zip(shape[1:], blocks) for n in pair), rest)
    order = [0, *range(2, 2 * rank + 1, 2), *range(1, 2 * rank, 2), 2 * rank + 1]
    padded = with_margins(builder, x, _margins(node, 1))
    return builder.reshape(builder.transpose(builder.reshape(padded, split), order), shape)


def _to_space(builder: Builder, node: Node, x: Value) -> Value:
    blocks, batch = _blocks(node), node.output.shape[0]
    rank = len(blocks)
    places, rest = x.shape[1 : 1 + rank], x.shape[1 + rank :]
    order = [0, *(axis + side for axis in range(1, rank + 1) for side in (rank, 0)), 2 * rank + 1]
    mixed = builder.transpose(builder.reshape(x, (batch, *blocks, *places, math.prod(numbers(rest)))), order)
    joined = builder.reshape(mixed, (batch, *(n * block for n, block in zip(places, blocks)), *rest))
    return with_margins(builder, joined, _margins(node, -1))
