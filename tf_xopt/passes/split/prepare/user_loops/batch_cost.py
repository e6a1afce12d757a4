"""The time and the working memory of a user's loop, by the rows of the batch that it is run on."""

from __future__ import annotations

from collections.abc import Sequence

from tf_xopt.backends import Backend
from tf_xopt.cost import work
from tf_xopt.cost.heap import heap_of
from tf_xopt.graph import stacks
from tf_xopt.graph.ir import Graph, Node, Value, invariant_operands
from tf_xopt.graph.trip_counts import expected_trips, is_loop
from tf_xopt.graph.types import VARIANT
from tf_xopt.passes.split.prepare.user_loops.batch_axis import BatchAxis
from tf_xopt.passes.split.prepare.user_loops.batch_rule import BatchedLoop, Cost
from tf_xopt.rules import traits


def cost_of(loop: BatchedLoop, results: set[int], backend: Backend) -> Cost:
    """For the results at these positions."""
    whole, fixed = (
        loop.trips * _trip_seconds(loop.body, loop.batch, backend, has_rows) for has_rows in (True, False)
    )
    flops = max(1, loop.trips * work.flops(loop.body))
    effort = max(whole - fixed, 0) / flops / backend.profile.elementwise_flop
    with_rows, without = _scratch_bytes(loop, results, backend)
    return Cost(flops, effort, fixed, with_rows / loop.batch.extent, without)


def _trip_seconds(body: Graph, batch: BatchAxis, backend: Backend, has_rows: bool) -> float:
    """For the whole batch, or for none of it."""
    views = heap_of(body, backend, is_loop_body=True).views

    def sizes(values: Sequence[Value]) -> list[int]:
        stored = (x for x in values if x.dtype != VARIANT and x not in views)
        return [x.nbytes if has_rows or x not in batch.axes else 0 for x in stored]

    def seconds(node: Node) -> float:
        if is_loop(node):
            return expected_trips(node) * _trip_seconds(node.attrs["body"], batch, backend, has_rows)
        arithmetic = backend.arithmetic_seconds(node) if has_rows or node not in batch.labels else 0
        return work.op_seconds(node, backend, arithmetic, sizes(node.inputs), sizes(node.outputs))

    return sum(seconds(node) for node in body.nodes if not traits.is_free(node))


def _scratch_bytes(loop: BatchedLoop, results: set[int], backend: Backend) -> tuple[int, int]:
    """The part that shrinks with the tile, and the rest."""
    heap, axes = heap_of(loop.body, backend, is_loop_body=True), loop.batch.axes
    settled = {*results, *invariant_operands(loop.loop)}

    def is_copied(position: int, x: Value) -> bool:
        """A list is a copy of its tensor, unless it is a stack, which goes straight to the next loop."""
        if x.dtype != VARIANT:
            return position not in settled
        return not any(
            stacks.sole_update(loop.loop, position, f"TensorList{op}Back") for op in ("Push", "Pop")
        )

    copied = [x for position, x in enumerate(loop.body.parameters) if is_copied(position, x)]
    listed = sorted((x for x in loop.given if x.dtype == VARIANT and x in copied), key=lambda x: x.nbytes)
    copied += listed[-1:] * backend.copies_to_list
    sizes = {x: size for x, size in heap.sizes.items() if x.dtype != VARIANT or x.op in stacks.BLANK_LISTS}
    share = sum(size for x, size in sizes.items() if x in axes) / max(1, sum(sizes.values()))
    trip = heap.expected().peak
    headers = sum(backend.header_bytes(stacks.item_count(x)) for x in copied)
    return (
        int(share * trip) + sum(x.nbytes for x in copied if x in axes),
        int((1 - share) * trip) + sum(x.nbytes for x in copied if x not in axes) + headers,
    )
