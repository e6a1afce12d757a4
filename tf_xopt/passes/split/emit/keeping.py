"""Has XLA keep, from a forward pass to its backward pass, the values that were counted and no others.

It computes a cheap elementwise op again in each reader, however late, and keeps the operands for that. What
is costly among those it stores, as early as it can. It also spells out ops such as erfc, and keeps the parts
that a gradient has too. Each of these can double the memory of a layer.
"""

from __future__ import annotations

from itertools import accumulate

from tf_xopt.backends.barriers import stored_once
from tf_xopt.cost.heap import Heap, heap_of
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter, map_subgraphs
from tf_xopt.passes.context import Context, everywhere
from tf_xopt.passes.split.plan.plan import Plan
from tf_xopt.rules import Kind, kind_of, traits

# Time is counted in ops on large tensors, elementwise ones aside.
_DEEP = 12  # a shorter graph keeps little, and gains most from fusion
_LATE = 2  # after the last reader of a value
_LEAST_BYTES = 2**12  # XLA may have to know a smaller value when it compiles
# Of the budget. XLA has been seen to keep up to 3.6 times what was counted, which is no proven bound.
_ROOMY = 1 / 4


def with_barriers(graph: Graph, plan: Plan, context: Context) -> Graph:
    """For what was emitted of a function's plan, if that leaves XLA too little room to keep what it likes."""
    is_tight = plan.has_checkpoints or plan.price.peak > _ROOMY * plan.budget
    # Barriers have no gradient, and a stored model keeps its own as long as it is not split.
    if not (is_tight and (plan.changes_graph or not context.is_stored)):
        return graph
    graph = map_subgraphs(
        graph, lambda node, sub: everywhere(sub, context.inside(node, sub), _with_kept_values)
    )
    return _with_kept_values(graph, context, least_depth=0 if plan.has_checkpoints else _DEEP)


def _with_kept_values(graph: Graph, context: Context, least_depth: int = _DEEP) -> Graph:
    """The graph's nodes are in the order in which they are to run."""
    if not context.backend.is_compiled or len(graph.nodes) < least_depth:
        return graph
    kept, late = _kept_and_late(graph, heap_of(graph, context.backend), least_depth)
    if not kept and not late:
        return graph
    rewriter = Rewriter(graph)
    fenced: dict[Value, Value] = {}

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        for position, x in enumerate(node.inputs if kind_of(node) is Kind.ELEMENTWISE else ()):
            if (node, x) in late:
                fenced[x] = rewriter.fenced(fenced.get(x, inputs[position]))
            inputs[position] = fenced.get(x, inputs[position])
        copy = rewriter.copy(node, inputs)
        if node not in kept:
            return copy
        result = copy.output
        return stored_once(rewriter, result) if result.dtype.is_inexact else rewriter.fenced(result)

    return rewriter.run(visit)


def _kept_and_late(graph: Graph, heap: Heap, least_depth: int) -> tuple[set[Node], set[tuple[Node, Value]]]:
    """The fusible ops whose results are stored for later, and the elementwise ops that return to a value."""

    def is_large(value: Value) -> bool:
        return value.is_static and value.nbytes >= max(heap.heavy_from, _LEAST_BYTES)

    def is_stored(value: Value) -> bool:
        return is_large(value) and value.dtype.is_plain and heap.sizes[traits.behind_aliases(value)] > 0

    def is_work(node: Node) -> bool:
        is_fused = kind_of(node) is Kind.ELEMENTWISE or heap.is_view(node)
        return not is_fused and any(map(is_large, node.inputs))

    kept: set[Node] = set()
    late: set[tuple[Node, Value]] = set()
    clock = [*accumulate(map(is_work, graph.nodes), initial=0)]
    if clock[-1] < least_depth:
        return kept, late
    last_use, last_read = heap.last_uses(graph.nodes), dict[Value, int]()
    for node, now in zip(graph.nodes, clock):
        is_elementwise = kind_of(node) is Kind.ELEMENTWISE
        for x in filter(is_stored, node.inputs) if is_elementwise else ():
            if now - last_read.get(x, now) > _LATE:
                late.add((node, x))
            last_read[x] = now
        is_fusible = (is_elementwise or node.op in traits.NORMALISES_ROWS) and not heap.is_view(node)
        if (
            is_fusible
            and len(node.outputs) == 1
            and is_stored(node.output)
            and clock[last_use[node.output]] > now
        ):
            kept.add(node)
    return kept, late
