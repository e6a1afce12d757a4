"""Turns loops whose trips are independent into maps, whose rows are a free index.

Each list becomes the tensor that stacks it, and each total becomes a sum of its stacked terms. Both can then
be recipes, and one generated loop can run a tile of rows through a map, its gradient and the ops between.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tf_xopt.backends import Backend
from tf_xopt.cost import work
from tf_xopt.cost.heap import peak_bytes
from tf_xopt.graph import stacks
from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import PARAMETER, Graph, Node, Value, behind_identities
from tf_xopt.graph.loops import Copier
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import VARIANT, TensorType
from tf_xopt.passes.same_bits.meetings import Tag, tags_of
from tf_xopt.passes.split.prepare.independent_trips import RowLoop, row_loops
from tf_xopt.rules import traits
from tf_xopt.rules.continuity import is_zero
from tf_xopt.rules.maps import MAP, RowFunction


def with_maps(graph: Graph, cap: float, budget: float, backend: Backend) -> Graph:
    """The same object unless some such loop stores rows above the `cap`."""
    found = row_loops(graph)
    if not any(_stored_rows(graph, node, loop) > cap for node, loop in found.items()):
        return graph
    loops = {node: loop for node, loop in found.items() if _gains(graph, node, loop, cap, budget)}
    while stranded := [node for node in loops if _needs_its_lists(graph, node, loops)]:
        for node in stranded:
            del loops[node]
    if not any(_stored_rows(graph, node, loop) > cap for node, loop in loops.items()):
        return graph
    mapper = _Mapper(graph, backend)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node in loops:
            return mapper.results(node, loops[node], inputs)
        items = behind_identities(inputs[0]) if node.op == "TensorListStack" else None
        return stacks.stacked(mapper, items) if items and items.op == "TensorListFromTensor" else None

    return mapper.run(visit)


def _stored_rows(graph: Graph, node: Node, loop: RowLoop) -> int:
    """The bytes of the largest temporary that the loop reads or writes by rows."""
    rows = [row for row, source in loop.reads.items() if not _is_given(source)]
    rows += [row for update in loop.updates.values() for row in update.rows]
    return planned(loop.rows) * max((row.nbytes for row in rows), default=0)


def _is_blank(source: Value) -> bool:
    return source.op == "TensorListReserve"


def _is_given(source: Value) -> bool:
    tensor = source.node.inputs[0] if source.op == "TensorListFromTensor" else source
    return traits.behind_aliases(tensor).op in traits.GIVEN


def _gains(graph: Graph, node: Node, loop: RowLoop, cap: float, budget: float) -> bool:
    """Whether it is better as a map. Only a loop can take large operands into its body."""
    body: Graph = node.attrs["body"]
    shared = [node.inputs[body.parameters.index(x)] for x in loop.used if x.op == PARAMETER]
    if any(x.nbytes > cap and not _is_given(x) for x in shared) or _shares_a_subject(graph, node):
        return False
    stored = _stored_rows(graph, node, loop)
    terms = planned(loop.rows) * max((x.nbytes for u in loop.updates.values() for x in u.terms), default=0)
    largest = max(x.nbytes for inner in body.nodes for x in inner.outputs if not _is_whole(inner, x))
    # The body of a map that runs whole gets no loops, so a large one is worth it only if the rows cannot fit.
    return stored > budget or (largest <= cap and (stored > cap or terms <= cap))


def _is_whole(node: Node, value: Value) -> bool:
    """Whether a value of a loop's body has all rows, or is not made there."""
    return node.op in (PARAMETER, "StridedSliceGrad", "AddN") or value.dtype == VARIANT


def _shares_a_subject(graph: Graph, loop: Node) -> bool:
    """Whether the same-bits rule binds a value inside the loop to one outside, where a map would hide it."""
    inside = set(_tags_within(loop))
    others = (node for node in graph.nodes if node is not loop) if inside else ()
    return any(tag in inside for node in others for tag in _tags_within(node))


def _tags_within(node: Node) -> Iterator[Tag]:
    yield from tags_of(node)
    for subgraph in node.subgraphs:
        yield from (tag for graph in subgraph.walk() for inner in graph.nodes for tag in tags_of(inner))


def _needs_its_lists(graph: Graph, node: Node, loops: Mapping[Node, RowLoop]) -> bool:
    """Whether a list that it fills or reads is shared with anything but the other loops and a stack op."""
    filled = [node.outputs[i] for i in loops[node].updates if node.outputs[i].dtype == VARIANT]
    makers = [source.node for source in loops[node].reads.values() if source.dtype == VARIANT]
    return (
        any(maker.subgraphs and maker not in loops for maker in makers)
        or any(items in graph.outputs for items in filled)
        or any(
            reader.op != "TensorListStack" and reader not in loops
            for items in filled
            for reader in graph.consumers[items]
        )
    )


class _Mapper(Rewriter):
    def __init__(self, graph: Graph, backend: Backend) -> None:
        super().__init__(graph, backend.is_compiled)
        self._backend = backend

    def results(self, node: Node, loop: RowLoop, inputs: list[Value]) -> list[Value]:
        """A result that has no update is unchanged or is not read, so its operand will do for it."""
        parameters = node.attrs["body"].parameters
        positions = {x: parameters.index(x) for x in loop.used if x.op == PARAMETER}
        stacked = {row: self._stacked(source) for row, source in loop.reads.items() if not _is_blank(source)}
        stacked |= {x: self._counts(loop, i, inputs[i]) for x, i in positions.items() if i in loop.steps}
        shared = {x: inputs[i] for x, i in positions.items() if i not in loop.steps}
        function = self._function(node, loop, list(stacked), list(shared))
        types = [TensorType(row.dtype, (loop.rows, *row.shape)) for row in function.graph.outputs]
        made = iter(self.add(MAP, [*stacked.values(), *shared.values()], types, function=function).outputs)
        results = list(inputs)
        for i, step in loop.steps.items():
            results[i] = self.map(
                "AddV2", inputs[i], self.times(self.constant(loop.rows, inputs[i].dtype), step)
            )
        for i, update in loop.updates.items():
            parts = [next(made)] if update.rows else []
            parts += [self.reduce("Sum", next(made), [0])] if update.terms else []
            if inputs[i].dtype == VARIANT:
                results[i] = stacks.listed(self, parts[0])
            else:
                results[i] = self.fold("AddV2", parts if is_zero(inputs[i]) else [inputs[i], *parts])
        return results

    def _stacked(self, source: Value) -> Value:
        new = self.values[source]
        return stacks.stacked(self, behind_identities(new)) if new.dtype == VARIANT else new

    def _counts(self, loop: RowLoop, position: int, start: Value) -> Value:
        """What a counter holds on the trip of each row."""
        trips = self.iota(loop.rows, start.dtype)
        if loop.is_reversed:
            trips = self.map("Sub", self.plus(self.constant(loop.rows, start.dtype), -1), trips)
        return self.map("AddV2", self.times(trips, loop.steps[position]), start)

    def _function(self, node: Node, loop: RowLoop, stacked: list[Value], shared: list[Value]) -> RowFunction:
        body, inner, backend = node.attrs["body"], self.nested(), self._backend
        values = {x: inner.parameter(x.type) for x in (*stacked, *shared)}
        values |= {x: inner.known(x) for x in body.parameters if x.contents is not None}
        values |= {row: inner.zeros(row.type) for row, source in loop.reads.items() if _is_blank(source)}
        copy = Copier(inner, body, values, keeps_controls=False)
        for item in sorted(loop.read_back, key=lambda item: body.positions[item.node]):
            [copy.values[item]] = copy([loop.read_back[item]])
        sums = [terms for update in loop.updates.values() for terms in (update.rows, update.terms) if terms]
        graph = inner.finish(body.name, [inner.fold("AddV2", copy(terms)) for terms in sums])
        flops = max(1, work.flops(graph))
        seconds = sum(
            work.op_seconds(
                each,
                backend,
                backend.arithmetic_seconds(each) * backend.slowdown_in_loop(each),
                [x.nbytes for x in each.inputs],
                [x.nbytes for x in each.outputs],
            )
            for each in graph.nodes
            if not traits.is_free(each)
        )
        rows = sum(x.nbytes for x in (*stacked, *graph.outputs))
        effort = seconds / flops / backend.profile.elementwise_flop
        return RowFunction(
            graph, len(stacked), flops, effort, peak_bytes(graph, backend) + rows, not backend.is_compiled
        )
