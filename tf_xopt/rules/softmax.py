"""Softmax and the two cross-entropies."""

from collections.abc import Sequence

from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder, with_dim
from tf_xopt.graph.types import INT64
from tf_xopt.rules import traits
from tf_xopt.rules.bounds import is_below, zeros_or_error
from tf_xopt.rules.rule import Kind, Rule, Tile, axes, describes, index_type

SOFTMAXES = ("Softmax", "LogSoftmax")
DENSE_ENTROPY, SPARSE_ENTROPY = "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"

traits.scratch_grows_with(
    [*SOFTMAXES, DENSE_ENTROPY, SPARSE_ENTROPY],
    lambda node: (
        node.inputs[0].nbytes // max(1, planned((node.inputs[0].type.shape or (1,))[-1]))
    ),  # a column
)


@describes(SOFTMAXES, "any axis", traits.NORMALISES_ROWS, traits.COMPOSITE)
def _softmax(node: Node) -> Rule:
    """To cut the last axis, the splitter spells the op out with a running maximum."""
    labels = axes(node.output, [-1])
    return Rule(Kind.OTHER, [labels], [labels], 5 * node.output.size, 4, may_overreach=True)


@describes([DENSE_ENTROPY, SPARSE_ENTROPY], "any axis", traits.NORMALISES_ROWS, traits.COMPOSITE)
def _cross_entropy(node: Node) -> Rule | None:
    """To cut the class axis, the splitter spells the op out with a running maximum."""
    logits, labels = node.inputs
    if labels.shape != logits.shape[: labels.rank]:
        return None

    def rebuild(tile: Tile) -> Sequence[Value]:
        """XLA's own sparse form stores the labels one-hot, and the log-softmax."""
        builder = tile.builder
        if node.op != SPARSE_ENTROPY:
            return tile.apply()
        if not builder.is_compiled:  # the ordinary kernel raises for a label that is out of range
            return tile.apply([tile.operands[0], tile.masked(1, 0)])
        x = builder.cast(tile.operands[0], logits.dtype.accumulator)
        shifted = builder.map("Sub", x, builder.reduce("Max", x, [1], keep_dims=True))
        total = builder.reduce("Sum", builder.map("Exp", shifted), [1], keep_dims=True)
        return spelled_out(builder, node, tile.operands, shifted, total)

    operands = [(0, None), (0, None)[: labels.rank]]
    return Rule(
        Kind.OTHER,
        operands,
        [(0,), (0, None)],
        8 * logits.size,
        4,
        rebuild=rebuild,
        tile_scratch=0 if node.op == SPARSE_ENTROPY else None,
        may_overreach=True,
    )


def is_at(builder: Builder, x: Value, positions: Value, axis: int) -> Value:
    """A mask that is true at one position on each line along `axis`."""
    dtype = index_type(x.shape[axis]) if positions.dtype.size <= 4 else INT64
    along = builder.along(builder.iota(x.shape[axis], dtype), axis, x.rank)
    return builder.map(
        "Equal", along, builder.reshape(builder.cast(positions, dtype), with_dim(x.shape, axis, 1))
    )


def spelled_out(
    builder: Builder, node: Node, inputs: Sequence[Value], shifted: Value, total: Value
) -> list[Value]:
    """The op's results, from the logits less their maximum and the sum of the exponentials of that."""
    last = shifted.rank - 1
    softmax = builder.map("RealDiv", builder.map("Exp", shifted), total)
    log_softmax = builder.map("Sub", shifted, builder.map("Log", total))
    if node.op in SOFTMAXES:
        return [builder.cast(softmax if node.op == "Softmax" else log_softmax, node.output.dtype)]
    if node.op == DENSE_ENTROPY:
        labels = builder.cast(inputs[1], shifted.dtype)
        terms = builder.map("Mul", labels, log_softmax)
        if builder.is_compiled:  # XLA's form of the op takes 0 · log(0) as 0
            terms = builder.select(builder.map("NotEqual", labels, 0), terms, 0)
        loss = builder.map("Neg", builder.reduce("Sum", terms, [last]))
        gradient = builder.map("Sub", softmax, labels)
    else:
        labels = builder.along(inputs[1], 0, 2)
        is_valid = is_below(builder, labels, shifted.shape[last])
        if not builder.is_compiled:  # the ordinary CPU kernel raises, where XLA gives NaN
            labels = builder.map(
                "AddV2", labels, zeros_or_error(builder, labels, is_valid, "label out of range")
            )
        is_label = is_at(builder, shifted, labels, last)
        picked = builder.reduce("Sum", builder.select(is_label, shifted, 0), [last], keep_dims=True)
        loss = builder.select(is_valid, builder.map("Sub", builder.map("Log", total), picked), float("nan"))
        gradient = builder.map("Sub", softmax, builder.cast(is_label, shifted.dtype))
        gradient = builder.select(is_valid, gradient, float("nan"))
    return [builder.cast(x, node.output.dtype) for x in (builder.reshape(loss, shifted.shape[:1]), gradient)]
