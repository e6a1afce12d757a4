"""Makes a graph that every replica of a strategy can run, with the loops that the splitter has spread.

`agreement.py` has the replicas agree on what they must, `order.py` puts the exchanges and the updates of
variables in order, and `parts.py` compiles what lies between the exchanges.
"""

from __future__ import annotations

from dataclasses import replace

from tf_xopt.backends import Executor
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
    flat = graph if backend.is_compiled else parts.dissolved(graph)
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
    # Only data can hold XLA to an order, and no data leads from one compiled part into another's middle.
    held = arranged(ordered, context, budget) if backend.is_compiled else ordered
    return arranged(parts.compiled(held, backend.compiled()), replace(context, backend=executor), budget)
