"""Replaces a user's loops with ops that the splitter can cut along the batch.

Only a pure loop with a known number of trips is replaced. Its results that do not depend on the batch, such
as its counters, come from constants or from a loop with just that part of the state.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container

from tf_xopt.backends import Backend
from tf_xopt.graph import stacks
from tf_xopt.graph.ir import RESIZES, Graph, Node, Value, behind_identities, invariant_operands
from tf_xopt.graph.loops import is_users_loop, needed_state, with_state
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.trip_counts import counters, exact_trips, is_loop
from tf_xopt.graph.types import VARIANT
from tf_xopt.passes.same_bits.meetings import tags_of
from tf_xopt.passes.split.prepare.user_loops.batch_axis import batch_axis
from tf_xopt.passes.split.prepare.user_loops.batch_cost import cost_of
from tf_xopt.passes.split.prepare.user_loops.batch_rule import BatchedLoop, batched
from tf_xopt.passes.split.prepare.user_loops.declined import Declined
from tf_xopt.rules import traits

_PUSH, _POP = "TensorListPushBack", "TensorListPopBack"


def with_batched_loops(graph: Graph, most_bytes: float, backend: Backend) -> Graph:
    """If one has more state than this, all that can be are replaced, as a tile must pass through them all."""
    loops = [node for node in graph.nodes if is_users_loop(node)]
    large = [node for node in loops if _state_bytes(node) > most_bytes]
    if not large:
        return graph
    full, replacements = _full_lists(graph), {}
    for node in loops:
        with contextlib.suppress(Declined):
            replacements[node] = _Replacement(graph, node, full)
    if replacements.keys().isdisjoint(large):
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node.op == "TensorListStack" and inputs[0].op == "TensorListFromTensor":
            tensor = inputs[0].node.inputs[0]
            return tensor if tensor.type == node.output.type else None
        return replacements[node].build(rewriter, inputs, backend) if node in replacements else None

    return rewriter.run(visit)


def why_unbatched(graph: Graph, loop: Node) -> str | None:
    try:
        _Replacement(graph, loop, _full_lists(graph))
    except Declined as reason:
        return str(reason)
    return None


def _state_bytes(loop: Node) -> int:
    unchanged = invariant_operands(loop)
    given = {i for i in unchanged if traits.behind_aliases(loop.inputs[i]).op in traits.GIVEN}
    return sum(x.nbytes for x in loop.outputs if x.index not in given)


def _full_lists(graph: Graph) -> set[Value]:
    """Those that are known to have as many items as their types say."""
    full: set[Value] = set()
    for node in graph.nodes:
        is_like_full = node.op in ("ZerosLike", "AddN", "Identity") and full.issuperset(node.inputs)
        if is_like_full or node.op in ("TensorListFromTensor", "TensorListReserve"):
            full.add(node.output)
        elif is_users_loop(node):
            full.update([x for x in node.outputs if x.dtype == VARIANT and _ends_full(x, full)])
    return full


def _ends_full(result: Value, full: Container[Value]) -> bool:
    """Whether a loop only sets the items of a full list, or pushes an empty one to its capacity."""
    loop, position = result.node, result.index
    start = behind_identities(loop.inputs[position])
    if start.op == "EmptyTensorList":
        fills = start.node.inputs[1].ints() == [exact_trips(loop)]
        return fills and stacks.sole_update(loop, position, _PUSH) is not None
    return start in full and _only_sets(loop, position)


def _only_sets(loop: Node, position: int) -> bool:
    body = loop.attrs["body"]
    items = behind_identities(body.outputs[position])
    while (items.op == "TensorListSetItem" and not items.node.attrs.get(RESIZES)) or (
        is_loop(items.node) and _only_sets(items.node, items.index)
    ):
        items = behind_identities(items.node.inputs[items.index])
    return items is body.parameters[position]


class _Replacement:
    """For one loop. A *position* is in its state, and a *place* in the part of that which is kept."""

    def __init__(self, graph: Graph, loop: Node, full: Container[Value]) -> None:
        trips = exact_trips(loop)
        if not loop.is_pure or loop in graph.awaited:
            raise Declined("it has effects or draws, which must happen once")
        if not trips:
            raise Declined("its number of trips is unknown before it runs")
        if _shares_tags(graph, loop):
            raise Declined("it and other ops compare values that must come from one computation")
        self._loop = loop
        self._ends = {
            i: start[0] + trips * step
            for i, step in counters(loop).items()
            if (start := loop.inputs[i].ints())
        }
        settled = {*self._ends, *invariant_operands(loop)}
        read = [
            x for x in loop.outputs if (graph.consumers[x] or x in graph.outputs) and x.index not in settled
        ]
        self._kept = needed_state(loop, [x.index for x in read])
        builder = Builder()
        builder.origin = loop.origin
        lean = with_state(builder, loop, self._kept, [loop.inputs[i] for i in self._kept])
        starts, parameters = [behind_identities(x) for x in lean.inputs], lean.attrs["body"].parameters
        blank = {place: x.op for place, x in enumerate(starts) if x.op in stacks.BLANK_LISTS}
        given = [x for x in starts if x.op not in stacks.BLANK_LISTS]
        if any(x.dtype == VARIANT and x not in full for x in (*given, *read)) or not _is_regular(lean, blank):
            raise Declined("the length of one of its lists is unknown before it runs")
        if (batch := batch_axis(lean.attrs["body"])) is None:
            raise Declined("its body has no axis whose positions stay apart from trip to trip")
        self._shared = BatchedLoop(lean, trips, batch, blank)
        places = [self._kept.index(x.index) for x in read]
        cut, summed = ([i for i in places if parameters[i] in kind] for kind in (batch.axes, batch.summed))
        self._parts = [part for part in (cut, summed) if part]
        self._whole = [self._kept[i] for i in places if i not in (*cut, *summed)]
        if not self._parts or batch.axes.keys().isdisjoint(self._shared.given):
            raise Declined("its operands and results share no axis to cut")

    def build(self, builder: Builder, inputs: list[Value], backend: Backend) -> list[Value]:
        """The loop's results. One that nothing reads may be anything of its type."""
        loop, shared, kept, results = self._loop, self._shared, self._kept, list(inputs)
        parameters = shared.body.parameters
        for position, end in self._ends.items():
            results[position] = builder.constant(end, inputs[position].dtype)
        operands = [
            stacks.stacked(builder, inputs[i], parameter.type) if parameter.dtype == VARIANT else inputs[i]
            for place, (i, parameter) in enumerate(zip(kept, parameters))
            if place not in shared.blank
        ]
        cost = cost_of(shared, {place for part in self._parts for place in part}, backend)
        for place, x in batched(builder, shared, operands, self._parts, cost).items():
            results[kept[place]] = stacks.listed(builder, x) if parameters[place].dtype == VARIANT else x
        if self._whole:
            own = needed_state(loop, self._whole)
            rest = with_state(builder, loop, own, [inputs[i] for i in own])
            for position in self._whole:
                results[position] = rest.outputs[own.index(position)]
        return results


def _is_regular(loop: Node, blank: Container[int]) -> bool:
    """Whether each push is the one of its trip on a new list, and each pop the one on a given list."""
    regular = {stacks.sole_update(loop, i, _PUSH if i in blank else _POP) for i in range(len(loop.inputs))}
    return all(node in regular for node in loop.attrs["body"].nodes if node.op in (_PUSH, _POP))


def _shares_tags(graph: Graph, loop: Node) -> bool:
    """The same-bits rule cannot look into our op, so each meeting there must have its subject there too."""
    inside = set(loop.attrs["body"].walk())
    tags = {tag for inner in inside for node in inner.nodes for tag in tags_of(node)}
    others = (node for other in graph.walk() if other not in inside for node in other.nodes)
    return bool(tags) and any(not tags.isdisjoint(tags_of(node)) for node in others)
