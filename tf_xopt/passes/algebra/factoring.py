"""Factors sums of products: AB + AC = A(B + C).

The error bound is that of the written sum, |A|(|B| + |C|), whatever cancels.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from tf_xopt.graph.ir import Graph
from tf_xopt.passes.algebra.products import Operand, Products
from tf_xopt.passes.algebra.search import Move, builder_at, is_worth_a_move
from tf_xopt.passes.algebra.sums import Sum, Term, has_one_reader, read_product, sums_in
from tf_xopt.passes.context import Context
from tf_xopt.passes.reorder.network import Factor, Network, term_of

_MOST_ALTERNATIVES = 4


@dataclass
class _Product:
    """A term, as the factors that it has in common with others are taken from it."""

    term: Term
    network: Network
    names: dict[
        int, int
    ]  # for its indices that are the result's or a common factor's, a number for all terms
    rest: list[Factor]

    def key(self, factor: Factor) -> Hashable:
        """Equal for factors that are the same in two terms. Indices without a name count from -1."""
        new = list(dict.fromkeys(i for i in factor.indices if i is not None and i not in self.names))
        indices = (
            i if i is None else self.names[i] if i in self.names else ~new.index(i) for i in factor.indices
        )
        return factor._replace(indices=tuple(indices))

    def named(self, factor: Factor, sizes: list[int], first: int) -> Factor:
        """Its new indices are numbered from `first`, and added to `sizes` if that lacks them."""
        new = dict.fromkeys(i for i in factor.indices if i is not None and i not in self.names)
        for name, index in enumerate(new, first):
            self.names[index] = name
            sizes[name : name + 1] = [self.network.sizes[index]]
        return factor._replace(indices=tuple(i if i is None else self.names[i] for i in factor.indices))


def factored(graph: Graph, context: Context) -> Iterator[Iterator[Move]]:
    is_private = has_one_reader(graph)
    for total in sums_in(graph):
        terms = [t for t in total.terms if t.value.shape == total.result.shape and is_private(t.value)]
        networks = {
            t: n for t in terms if len(terms) > 1 and (n := read_product(graph, t.value.node, is_private))
        }
        sharers = defaultdict(list)
        for product in _products(networks):
            for key in dict.fromkeys(product.key(x) for x in product.rest if x.value.size != 1):
                sharers[key].append(product.term)
        groups = sorted(
            dict.fromkeys(tuple(g) for g in sharers.values() if len(g) > 1), key=len, reverse=True
        )
        yield (
            _move(context, total, _products({term: networks[term] for term in group}))
            for group in groups[:_MOST_ALTERNATIVES]
            if is_worth_a_move((node for term in group for node in networks[term].absorbed), context.backend)
        )


def _products(networks: dict[Term, Network]) -> list[_Product]:
    """A term whose result is a diagonal matrix has one index for two axes, and is left out."""
    return [
        _Product(term, network, names, list(network.factors))
        for term, network in networks.items()
        if len(names := {i: axis for axis, i in enumerate(network.output) if i is not None})
        == sum(i is not None for i in network.output)
    ]


def _move(context: Context, total: Sum, terms: list[_Product]) -> Move:
    first = terms[0].network
    output = tuple(i if i is None else axis for axis, i in enumerate(first.output))
    sizes = [1 if i is None else first.sizes[i] for i in first.output]
    common: list[Factor] = []
    while shared := _next_in_common(terms):
        start = len(sizes)
        for term, factor in zip(terms, shared):
            term.rest.remove(factor)
            named = term.named(factor, sizes, start)
        common.append(named)
    builder = builder_at(total.nodes[0], context)
    kept = term_of(output).union(*(term_of(factor.indices) for factor in common))
    rests = [[term.named(factor, sizes, len(sizes)) for factor in term.rest] for term in terms]
    products = Products(builder, context, [term.network for term in terms], sizes)
    addends: list[Operand] = []
    for term, rest in zip(terms, rests):
        addend = products.product([*map(products.operand, rest), *products.constants(term.network)], kept)
        # The result takes the first term's place, and its sign.
        is_flipped = term.term.is_negated != terms[0].term.is_negated
        addends.append(addend._replace(is_negated=addend.is_negated != is_flipped))
    result = products.result([*map(products.operand, common), products.sum(addends)], output, total.result)
    changed = dict(itertools.zip_longest((term.term.slot for term in terms), [result]))
    rebuilt = total.rebuilt(builder, changed)
    assert rebuilt is not None
    scope = [*total.nodes, *(node for term in terms for node in term.network.absorbed)]
    description = f"took a common factor out of {len(terms)} terms of {total.result.describe()}"
    return Move(scope, {total.result: rebuilt}, description)


def _next_in_common(terms: list[_Product]) -> list[Factor]:
    """The same factor in each term. Those with the fewest new indices come first, to follow a chain."""

    def new_indices(factor: Factor) -> int:
        return len(term_of(factor.indices) - terms[0].names.keys())

    for factor in sorted(terms[0].rest, key=new_indices):
        key = terms[0].key(factor)
        found = [next((x for x in term.rest if term.key(x) == key), None) for term in terms]
        if None not in found and factor.value.size != 1:
            return list(filter(None, found))
    return []
