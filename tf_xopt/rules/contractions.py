"""Products that sum over shared indices."""

from collections.abc import Sequence

from tf_xopt.graph.extents import Size, planned, size_of
from tf_xopt.graph.ir import Node, Value
from tf_xopt.rules import traits
from tf_xopt.rules.combiners import SUM
from tf_xopt.rules.rule import Kind, Label, Labels, Rule, axes, broadcast_labels, describes, rule_for

# A library's kernel packs blocks of its operands, which stop growing once they fill a cache.
PACKED_BYTES = 2 * 10**6


def _contraction(
    node: Node, operands: Sequence[Labels], result: Labels, conjugated: tuple[bool, ...] = (False, False)
) -> Rule | None:
    if any(value.dtype != node.output.dtype or not value.size for value in node.inputs):
        return None
    sizes: dict[Label | None, Size] = {}
    for labels, value in zip(operands, node.inputs):
        sizes.update((label, n) for label, n in zip(labels, value.shape) if label is not None)
    products = size_of(sizes.values())
    flops = products * (len(operands) - 1 + (products > node.output.size))
    return Rule(Kind.CONTRACTION, operands, [result], flops, combiner=SUM, conjugated=conjugated)


@describes(
    "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3",
    "rows, columns, batch axes and the summed axis",
    traits.PRODUCT,
)
def _matmul(node: Node) -> Rule | None:
    names = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    flipped = [bool(node.attrs[name]) for name in names]
    batch = node.output.shape[:-2]
    row, column, summed = range(len(batch), len(batch) + 3)
    operands = [
        (*broadcast_labels(value.shape[:-2], batch), *(pair[::-1] if flip else pair))
        for value, pair, flip in zip(node.inputs, [(row, summed), (summed, column)], flipped)
    ]
    conjugated = tuple(flip and node.op != "MatMul" and node.output.dtype.is_complex for flip in flipped)
    return _contraction(node, operands, axes(node.output), conjugated)


@describes("Einsum", "any index", traits.PRODUCT)
def _einsum(node: Node) -> Rule | None:
    def parse(term: str, rank: int) -> list[Label]:
        before, dots, after = term.partition("...")
        # Axes under an ellipsis line up on the right, so they are counted from there.
        hidden = range(len(before) + len(after) - rank, 0) if dots else ()
        return [*map(ord, before), *hidden, *map(ord, after)]

    sources, _, target = node.attrs["equation"].decode().replace(" ", "").partition("->")
    terms = [parse(term, value.rank) for term, value in zip(sources.split(","), node.inputs)]
    result = parse(target, node.output.rank)
    if len(set(result)) < len(result):
        return None
    sizes: dict[Label, Size] = {}
    for term, value in zip(terms, node.inputs):
        sizes.update((label, max(n, sizes.get(label, 1))) for label, n in zip(term, value.shape))
    operands = [
        tuple(label if n == sizes[label] else None for label, n in zip(term, value.shape))
        for term, value in zip(terms, node.inputs)
    ]
    return _contraction(node, operands, tuple(result))


traits.scratch_grows_with(traits.PRODUCT, lambda node: min(traits.all_operands(node), PACKED_BYTES))


def is_of_matrices(node: Node) -> bool:
    """Whether neither operand of a contraction is a vector."""
    rule = rule_for(node)
    assert rule is not None
    return len(node.inputs) == 2 and all(rule.flops > 2 * x.size for x in node.inputs)


def length_without(node: Node, value: Value) -> int:
    """Of the axes that a product's operand or result lacks: its columns, rows or sum. To plan with."""
    rule = rule_for(node)
    assert rule is not None
    return planned(rule.flops) // (2 * planned(value.size))


def sums_along_rows(node: Node, position: int) -> bool:
    """Whether a contraction's summed index, if it has one, is this operand's last."""
    rule = rule_for(node)
    assert rule is not None
    labels = [label for label, n in zip(rule.operands[position], node.inputs[position].shape) if n > 1]
    return rule.reduced.isdisjoint(labels) or labels[-1] in rule.reduced


def is_broadcast(node: Node) -> bool:
    """Whether it is a batch of matrix products whose operands have different batches."""
    return node.op != "Einsum" and node.inputs[0].shape[:-2] != node.inputs[1].shape[:-2]


def _has_general_form(node: Node) -> bool:
    """To XLA, a batch axis that only one operand has is one more axis of its rows or columns."""
    return node.op == "Einsum" or is_broadcast(node)


def _axes_to_arrange(node: Node, value: Value, labels: Labels) -> list[Label | None]:
    """Those longer than 1, and those of a broadcast matrix, which XLA keeps apart from the batch anyway."""
    first_kept = value.rank - 2 if is_broadcast(node) else value.rank
    return [label for axis, label in enumerate(labels) if value.shape[axis] > 1 or axis >= first_kept]


def unfolded_transposes(node: Node) -> list[Value]:
    """The operands with their summed axes on the wrong side, and with several axes in one role.

    Each is transposed and then reshaped, so the product cannot take the transpose in.
    """
    rule = rule_for(node)
    assert rule is not None
    found = []
    for position, (value, term) in enumerate(
        zip(node.inputs, rule.operands) if _has_general_form(node) else ()
    ):
        other = rule.operands[position - 1]
        own = [
            label
            for label, n in zip(term, value.shape)
            if n > 1 and (label in rule.reduced or label not in other)
        ]
        is_summed = [label in rule.reduced for label in own]
        if len(own) > 2 and is_summed != sorted(is_summed, reverse=bool(position)):
            found.append(value)
    return found


def copied_operands(node: Node) -> list[Value]:
    """A contraction's operands and result that must be rearranged around a batched matrix product."""
    rule = rule_for(node)
    assert rule is not None
    values, terms = (*node.inputs, node.output), (*rule.operands, rule.results[0])
    if not _has_general_form(node):
        return []
    long = [[label for label, n in zip(term, x.shape) if n > 1] for x, term in zip(node.inputs, terms)]
    summed = set(rule.reduced).intersection(*long)
    is_crossed = len({tuple(label for label in term if label in summed) for term in long}) > 1
    copied = []
    for position, (value, term) in enumerate(zip(values, terms)):
        roles = [tuple(label in other for other in terms) for label in _axes_to_arrange(node, value, term)]
        runs = [role for i, role in enumerate(roles) if i == 0 or role != roles[i - 1]]
        if len(set(runs)) < len(runs) or any(map(all, runs[1:])) or (is_crossed and position == 1):
            copied.append(value)
    return copied
