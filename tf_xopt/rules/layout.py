"""Ops that change a tensor's shape, or make a tensor from a shape."""

from collections.abc import Iterator

from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.types import Shape
from tf_xopt.rules import traits
from tf_xopt.rules.rule import Kind, Label, Rule, Tile, axes, broadcast_labels, describes

RESHAPES = frozenset(["Reshape", "ExpandDims", "Squeeze"])

traits.KEEPS_MAGNITUDES.declare("BroadcastTo")
traits.DATA_OPERANDS.update(dict.fromkeys([*RESHAPES, "BroadcastTo", "Transpose"], 1))


def reshape_groups(source: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes, axes of size 1 aside."""
    remaining = [[axis for axis, n in enumerate(shape) if n != 1][::-1] for shape in (source, target)]
    while remaining[0]:
        groups: tuple[list[int], list[int]] = ([], [])
        sizes: list[Size] = [1, 1]
        while not groups[0] or sizes[0] != sizes[1]:
            # An unknown size may be planned as 1, and then only divisibility shows which side is behind.
            side = int(sizes[1] < sizes[0] or (sizes[0] != sizes[1] and not sizes[0] % sizes[1]))
            groups[side].append(remaining[side].pop())
            sizes[side] *= (source, target)[side][groups[side][-1]]
        yield groups


@describes(
    RESHAPES, "the major axis of each run of merged or split axes", traits.ALIAS, traits.KEEPS_MAGNITUDES
)
def _reshape(node: Node) -> Rule | None:
    """The two axes with one label may differ in length. Each is then cut into as many equal parts."""
    x = node.inputs[0]
    if x.size != node.output.size:  # it runs only if an unknown size has one particular value
        return None
    operand: list[Label | None] = [None] * x.rank
    result: list[Label | None] = [None] * node.output.rank
    for label, (before, after) in enumerate(reshape_groups(x.shape, node.output.shape)):
        operand[before[0]] = result[after[0]] = label
    return Rule(
        Kind.RESHAPE,
        [tuple(operand)],
        [tuple(result)],
        rebuild=lambda t: t.builder.reshape(t.operands[0], t.shape()),
    )


@describes("Transpose ConjugateTranspose", "any axis", traits.KEEPS_MAGNITUDES)
def _transpose(node: Node) -> Rule | None:
    x, permutation = node.inputs[0], node.inputs[1].ints()
    if permutation is None:
        return None
    conjugated = (node.op == "ConjugateTranspose" and x.dtype.is_complex,)
    return Rule(Kind.TRANSPOSE, [axes(x)], [tuple(a % x.rank for a in permutation)], conjugated=conjugated)


@describes("BroadcastTo Fill", "any axis")
def _broadcast(node: Node) -> Rule:
    position = int(node.op == "Fill")
    operands = [(None,)] * position + [broadcast_labels(node.inputs[position].shape, node.output.shape)]
    return Rule(
        Kind.BROADCAST,
        operands,
        [axes(node.output)],
        rebuild=lambda tile: tile.builder.broadcast(tile.operands[position], tile.shape()),
    )


@describes("Range", "its axis")
def _range(node: Node) -> Rule | None:
    def rebuild(tile: Tile) -> Value:
        builder, (start, _, step) = tile.builder, tile.operands
        return builder.map(
            "AddV2", builder.map("Mul", builder.cast(tile.positions(0), step.dtype), step), start
        )

    return None if node.output.dtype.is_half else Rule(Kind.MOVE, [], [(0,)], rebuild=rebuild)


@describes("Pack", "any axis but the new one", traits.JOINS)
def _pack(node: Node) -> Rule:
    result = axes(node.output, [node.attrs["axis"]])
    return Rule(Kind.MOVE, [tuple(a for a in result if a is not None)] * len(node.inputs), [result])


@describes("Unpack", "any axis but the unpacked one")
def _unpack(node: Node) -> Rule:
    operand = axes(node.inputs[0], [node.attrs["axis"]])
    return Rule(Kind.MOVE, [operand], [tuple(a for a in operand if a is not None)] * len(node.outputs))
