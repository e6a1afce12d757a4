"""Makes a graph that every replica of a strategy can run, with the loops that the splitter has spread.

`agreement.py` finds what the replicas must agree on, and `sending.py` has it sent. `order.py` puts the
exchanges and the updates of variables in order, and `parts.py` compiles what lies between the exchanges.
"""

from __future__ import annotations

from dataclasses import replace

from tf_xopt.backends import Executor
from tf_xopt.cost.heap import peak_bytes
from tf_xopt.graph.ir import Graph
from tf_xopt.passes.context import Context
from tf_xopt.passes.replicas import agreement, order, parts
from tf_xopt.passes.schedule import arranged
from tf_xopt.rules import exchanges
from tf_xopt.sizes import format_size


def run(graph: Graph, context: Context) -> Graph:
    """The result is for the executor. It is the same graph if the replicas have nothing to exchange."""
    cluster, backend = context.cluster, context.backend
    assert cluster is not None
    if cluster.workers == 1 and not exchanges.has_exchanges(graph):
        return graph
    flat = parts.with_trip_bounds(graph if backend.is_compiled else parts.dissolved(graph))
    agreed = agreement.agreed(flat, cluster)
    if not exchanges.has_exchanges(agreed):
        return graph
    if sent := exchanges.received_bytes(agreed) - exchanges.received_bytes(flat):
        context.rewrote(
            f"sent {format_size(sent)} from the first replica to the others, so that all have the same "
            "draws, take the same branches and write the same values"
        )
    ordered = order.in_order(agreed, cluster)
    executor = Executor(backend.profile, backend.open_trips)
    budget = executor.usable(context.limit)

    def in_parts(graph: Graph) -> Graph:
        return arranged(parts.compiled(graph, backend.compiled()), replace(context, backend=executor), budget)

    result = in_parts(ordered)
    if peak_bytes(result, executor) <= budget or not backend.is_compiled:
        return result
    # Each op goes in the earliest part that it can, unless the planned order is first made one of data.
    held = arranged(ordered, context, budget)
    return result if held is ordered else min(result, in_parts(held), key=lambda g: peak_bytes(g, executor))
