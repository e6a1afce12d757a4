"""Moves that leave less arithmetic to do. Each module finds one kind, and `search` keeps those that gain."""

from tf_xopt.graph.ir import Graph
from tf_xopt.passes.algebra import expansion, factoring, padding, sharing, slices
from tf_xopt.passes.algebra.search import Finder, improved
from tf_xopt.passes.context import Context, everywhere


def run(graph: Graph, context: Context) -> Graph:
    finders: list[Finder] = [padding.moved_outward, slices.pushed_inward]
    if "long-chains" in context.enabled and "reorder" in context.enabled:
        finders += [expansion.multiplied_out, factoring.factored, sharing.shared]
    return everywhere(graph, context, lambda graph, context: improved(graph, context, finders))
