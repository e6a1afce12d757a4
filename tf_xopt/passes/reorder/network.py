"""Products, sums, transposes and diagonals, read as one index network."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tf_xopt.graph.disjoint_sets import DisjointSets
from tf_xopt.graph.extents import Size, number, planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.passes.reorder.search import Pair, Term
from tf_xopt.rules import Kind, rule_for
from tf_xopt.rules.linear_algebra import DIAGONAL_MATRICES, DIAGONAL_PARTS

Indices = tuple[int | None, ...]  # one for each axis; None where its size is 1


class Factor(NamedTuple):
    value: Value
    indices: Indices
    is_conjugated: bool = False
    is_divisor: bool = False


class Constant(NamedTuple):
    """A sign, a mean's count, or the length of an axis that was broadcast and then summed."""

    number: int
    is_divisor: bool = False


@dataclass
class Network:
    """The product of the factors and constants, summed over the indices that `output` lacks.

    Terms are numbered in order: the factors, the constants, and then the result of each written pair.
    """

    root: Node
    output: Indices = ()
    factors: list[Factor] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # by index, as planned
    absorbed: dict[Node, None] = field(default_factory=dict)  # the nodes that it stands for
    written_pairs: list[Pair] = field(default_factory=list)  # what the program multiplies, in its order
    written_terms: list[Term] = field(default_factory=list)  # the indices with which it uses each term

    @property
    def leaves(self) -> list[Term]:
        """The indices of each factor and constant."""
        return [*(term_of(factor.indices) for factor in self.factors), *[Term()] * len(self.constants)]

    @property
    def divisors(self) -> frozenset[int]:
        leaves: list[Factor | Constant] = [*self.factors, *self.constants]
        return frozenset(term for term, leaf in enumerate(leaves) if leaf.is_divisor)


@dataclass(eq=False)
class _Op:
    """An absorbed node, in the tree of the expression as it was written."""

    indices: Indices
    operands: list[_Op | int] = field(default_factory=list)  # a number is a factor's
    constants: list[Constant] = field(default_factory=list)


def term_of(indices: Indices) -> Term:
    return frozenset(index for index in indices if index is not None)


def is_view(node: Node) -> bool:
    """Whether the node only relabels its operand, so that looking through it repeats no work."""
    rule = rule_for(node)
    return bool(rule) and (
        rule.kind in (Kind.TRANSPOSE, Kind.RESHAPE, Kind.BROADCAST)  # type: ignore[union-attr]
        or node.op in ("Identity", "Conj", *DIAGONAL_MATRICES)
    )


def is_network_op(node: Node) -> bool:
    rule = rule_for(node)
    if rule is None:
        return False
    result = node.output
    if not (result.dtype.is_inexact or result.dtype in ("int32", "int64")):
        return False
    if node.op in ("Mean", "BroadcastTo"):  # these can put a size into a constant, which must be a number
        fewer, more = (result.size, node.inputs[0].size)[:: 1 if node.op == "Mean" else -1]
        if not isinstance(more // fewer, int):
            return False
    if rule.kind is Kind.RESHAPE:
        return [n for n in node.inputs[0].shape if n != 1] == [n for n in result.shape if n != 1]
    if node.op in ("RealDiv", "Mean"):
        return result.dtype.is_inexact and (node.op == "Mean" or node.inputs[1].size < result.size)
    if node.op in DIAGONAL_MATRICES:
        return len(node.inputs) == 1 or (
            node.inputs[4].contents is not None and not node.inputs[4].contents.any()
        )
    if node.op == "Mul":
        # Multiplying out a square would square the condition number of what is under it.
        return node.inputs[0] is not node.inputs[1]
    if node.op in DIAGONAL_PARTS:
        return not rule.index_maps
    return rule.kind in (Kind.CONTRACTION, Kind.TRANSPOSE) or node.op in (
        "Sum", "Neg", "Conj", "Identity", "BroadcastTo", "DiagPart",
    )  # fmt: skip


def read_network(root: Node, may_absorb: Callable[[Node], bool], most_factors: int) -> Network:
    network = Network(root)
    same: DisjointSets[int] = DisjointSets()
    ops = [_Op(())]  # each before its operands; the first stands for the root's reader
    summed_by: list[_Op] = []  # by index
    exact_sizes: list[Size] = []

    def fresh(size: Size) -> int | None:
        exact_sizes.append(size)
        network.sizes.append(planned(size))
        summed_by.append(ops[-1])
        return len(network.sizes) - 1 if size != 1 else None

    def can_open(factor: Factor) -> bool:
        node = factor.value.node
        if node is not root:
            if factor.is_divisor or node.device != root.device or not may_absorb(node):
                return False
            if len(network.factors) + len(pending) + 2 > most_factors and len(_operands(node)) > 1:
                return False
        if node.op in DIAGONAL_MATRICES and factor.indices[-1] is not None:
            kept = {same.find(i) for i in network.output if i is not None}
            row, column = (same.find(i) for i in factor.indices[-2:] if i is not None)
            if row != column and row in kept and column in kept:
                return False
            same.join(row, column)
        return True

    network.output = tuple(map(fresh, root.output.shape))
    pending = [(Factor(root.output, network.output), ops[0])]
    while pending:
        factor, reader = pending.pop()
        if can_open(factor):
            ops.append(_Op(factor.indices, constants=_constants(factor.value.node)))
            reader.operands.append(ops[-1])
            pending += [(operand, ops[-1]) for operand in reversed(_open(network, factor, fresh))]
        else:
            reader.operands.append(len(network.factors))
            network.factors.append(factor)

    def merged(indices: Indices) -> Indices:
        return tuple(None if i is None else same.find(i) for i in indices)

    network.output = merged(network.output)
    network.factors = [factor._replace(indices=merged(factor.indices)) for factor in network.factors]
    used = set(network.output).union(*(factor.indices for factor in network.factors))
    for index, size in enumerate(exact_sizes):
        if size != 1 and same.find(index) not in used:  # a sum over an axis that was only broadcast
            used.add(same.find(index))
            summed_by[index].constants.insert(0, Constant(number(size)))
    for op in ops:
        op.indices = merged(op.indices)
    _record_written_order(network, ops[1:])
    return network


def _record_written_order(network: Network, ops: list[_Op]) -> None:
    network.constants = [constant for op in reversed(ops) for constant in op.constants]
    terms = network.written_terms = network.leaves
    constants = itertools.count(len(network.factors))
    results: dict[_Op, int] = {}

    def multiply(a: int, b: int) -> int:
        network.written_pairs.append((a, b))
        terms.append(terms[a] | terms[b])
        return len(terms) - 1

    for op in reversed(ops):
        result = functools.reduce(multiply, (results[x] if isinstance(x, _Op) else x for x in op.operands))
        terms[result] &= term_of(op.indices)
        results[op] = functools.reduce(multiply, itertools.islice(constants, len(op.constants)), result)


def _constants(node: Node) -> list[Constant]:
    if node.op == "Mean":
        return [Constant(number(node.inputs[0].size // node.output.size), is_divisor=True)]
    return [Constant(-1)] if node.op == "Neg" else []


def _operands(node: Node) -> tuple[Value, ...]:
    rule = rule_for(node)
    assert rule is not None
    return node.inputs[: len(rule.operands)]


def _open(network: Network, factor: Factor, fresh: Callable[[Size], int | None]) -> list[Factor]:
    """The operands of the op that made `factor`, as factors."""
    node = factor.value.node
    rule = rule_for(node)
    assert rule is not None
    network.absorbed[node] = None
    known = {label: index for label, index in zip(rule.results[0], factor.indices) if label is not None}
    factors = []
    for position, (value, labels) in enumerate(zip(node.inputs, rule.operands)):
        for label, size in zip(labels, value.shape):
            if label is not None and label not in known:
                known[label] = fresh(size)
        flips = value.dtype.is_complex and (node.op == "Conj" or rule.conjugated[position])
        indices = tuple(None if label is None else known[label] for label in labels)
        factors.append(
            Factor(value, indices, factor.is_conjugated != flips, node.op == "RealDiv" and position == 1)
        )
    return factors
