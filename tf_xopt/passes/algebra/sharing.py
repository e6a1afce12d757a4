"""Computes a product of two factors once for all the chains that hold it: (AᵀB)ᵀAᵀB = SᵀS, with S = AᵀB.

A longer sub-chain is shared a factor at a time.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.passes.algebra.products import Operand, Products
from tf_xopt.passes.algebra.search import Move, builder_at, is_worth_a_move
from tf_xopt.passes.algebra.sums import has_one_reader, read_product
from tf_xopt.passes.context import Context
from tf_xopt.passes.reorder.network import Factor, Network, is_view, term_of


class _Pair(NamedTuple):
    """Two factors of a network that share an index, which no other has."""

    network: Network
    positions: tuple[int, int]
    indices: list[int]  # theirs, in the order in which they come
    kept: frozenset[int]  # the places in `indices` of those that the rest of the network has too

    @property
    def factors(self) -> list[Factor]:
        """With the places in `indices` for indices, so that they are equal wherever the pair occurs."""
        place = {index: place for place, index in enumerate(self.indices)}.get
        pair = (self.network.factors[position] for position in self.positions)
        return [factor._replace(indices=tuple(map(place, factor.indices))) for factor in pair]  # type: ignore[arg-type]

    @property
    def is_written(self) -> bool:
        return not {self.positions, self.positions[::-1]}.isdisjoint(self.network.written_pairs)


def shared(graph: Graph, context: Context) -> Iterator[list[Move]]:
    occurrences: dict[Hashable, list[_Pair]] = defaultdict(list)
    for network in _networks(graph):
        for pair in _pairs(network):
            found = occurrences[tuple(pair.factors), pair.kept]
            if not any(x.network is network and set(x.positions) & set(pair.positions) for x in found):
                found.append(pair)
    seen = set()
    for pairs in sorted(occurrences.values(), key=lambda pairs: not any(x.is_written for x in pairs)):
        places = frozenset((id(pair.network), frozenset(pair.positions)) for pair in pairs)
        scope = dict.fromkeys(node for pair in pairs for node in pair.network.absorbed)
        if len(pairs) > 1 and places not in seen and is_worth_a_move(scope, context.backend):
            seen.add(places)
            names = " and ".join(factor.value.describe() for factor in pairs[0].factors)
            description = f"shared the product of {names} among {len(pairs)} uses"
            yield [Move(scope, _with_shared(context, pairs), description)]


def _networks(graph: Graph) -> Iterator[Network]:
    is_private = has_one_reader(graph)
    absorbed: set[Node] = set()
    for node in reversed(graph.nodes):
        is_root = node not in absorbed and not is_view(node)
        if is_root and (network := read_product(graph, node, is_private)):
            absorbed.update(network.absorbed)
            yield network


def _pairs(network: Network) -> Iterator[_Pair]:
    """Each in both orders."""
    terms = [term_of(factor.indices) for factor in network.factors]
    counts = Counter(index for term in (*terms, term_of(network.output)) for index in term)
    for a, b in itertools.permutations(range(len(terms)), 2):
        summed = {index for index in terms[a] & terms[b] if counts[index] == 2}
        if summed:
            both = (*network.factors[a].indices, *network.factors[b].indices)
            indices = [index for index in dict.fromkeys(both) if index is not None]
            kept = (place for place, i in enumerate(indices) if i not in summed and counts[i] > 1)
            yield _Pair(network, (a, b), indices, frozenset(kept))


def _with_shared(context: Context, pairs: list[_Pair]) -> dict[Value, Value]:
    first = pairs[0]
    builder = builder_at(first.network.root, context)
    networks = list({id(pair.network): pair.network for pair in pairs}.values())
    products = Products(builder, context, networks, [planned(first.network.sizes[i]) for i in first.indices])
    is_formed = any(pair.is_written for pair in pairs)
    made = products.product(list(map(products.operand, first.factors)), first.kept, is_last=is_formed)
    results = {}
    for network in networks:
        builder.origin, builder.device = network.root.origin, network.root.device
        products = Products(builder, context, [network], network.sizes)
        own = [pair for pair in pairs if pair.network is network]
        gone = {position for pair in own for position in pair.positions}
        operands: list[Operand] = [
            *(
                made._replace(
                    tensor=made.tensor._replace(indices=[x.indices[i] for i in made.tensor.indices])
                )
                for x in own
            ),
            *(products.operand(x) for position, x in enumerate(network.factors) if position not in gone),
            *products.constants(network),
        ]
        results[network.root.output] = products.result(operands, network.output, network.root.output)
    return results
