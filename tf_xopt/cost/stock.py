"""The memory that stock TensorFlow most likely takes for a graph, beyond its inputs and results."""

from __future__ import annotations

from tf_xopt.backends import Backend
from tf_xopt.backends.stock import stock_of
from tf_xopt.cost.heap import Heap, Simulation
from tf_xopt.graph.ir import Graph, Value


class _StockHeap(Heap):
    """Until a result is made, temporaries use its memory. So results count here, and are taken off after."""

    def _returned(self) -> set[Value]:
        return set(self._written_in_place())

    def result_bytes(self) -> int:
        return sum(self.sizes[value] for value in super()._returned())


def simulated(graph: Graph, backend: Backend) -> Simulation:
    heap = _StockHeap(graph, stock_of(backend), is_loop_body=False)
    run, results = heap.expected(), heap.result_bytes()
    return Simulation(run.order, [max(0, live - results) for live in run.live])


def fused_values(graph: Graph, backend: Backend) -> set[Value]:
    """Those that it does not store, in nested graphs too."""
    found: set[Value] = set()
    pending = {graph: stock_of(backend)}
    while pending:
        inner, stock = pending.popitem()
        found.update(stock.views(inner.nodes, set(inner.outputs)))
        pending.update((g, stock.inside(node, g)) for node in inner.nodes for g in node.subgraphs)
    return found
