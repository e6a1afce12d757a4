"""What XLA does on any device: it fuses elementwise ops, and keeps no order but that of the data."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tf_xopt.backends.backend import Backend, Collector, Tiled, Views
from tf_xopt.backends.scores import with_rounded_scores
from tf_xopt.graph.extents import Extent, Size, derived
from tf_xopt.graph.ir import (
    READ_OPS,
    Graph,
    Node,
    Value,
    invariant_operands,
    post_order,
)
from tf_xopt.graph.loops import unchanging
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import BOOL, INT32, UINT64, VARIANT
from tf_xopt.rules import Kind, kind_of, traits
from tf_xopt.rules.neural import KERNEL_GRADIENTS

_LEFT_IN_LOOP = (Kind.BROADCAST, Kind.RESHAPE, Kind.TRANSPOSE)


class Xla(Backend):
    is_compiled = True
    usable_share = 0.85
    has_predictable_order = True
    chains_loops = True

    def compiled(self) -> Backend:
        return self

    def views(self, nodes: Sequence[Node], outputs: Collection[Value]) -> Views:
        """Also the values that are fused into the ops that read them."""
        found = super().views(nodes, outputs)
        is_fusible: dict[Value, bool] = {}  # whether every reader can compute the value on the fly
        readers: dict[Value, int] = {}
        kernels: dict[Value, Node | None] = {}  # the op that all of its readers are fused into, if any
        for node in reversed(nodes):
            if not node.inputs:
                continue
            op, kind = node.op, kind_of(node)
            fuses_operands, count = False, 1
            least_size: Size = 0
            kernel: Node | None = node
            if op in traits.ADDS_TO_VARIABLE:
                fuses_operands, least_size = True, node.inputs[1].size
            elif not node.outputs or self.blocks_fusion(op):
                pass
            elif op in traits.ALIAS:
                result = node.output
                fuses_operands = is_fusible.get(result, False) and result not in outputs
                count, kernel, least_size = readers.get(result, 1), kernels.get(result), result.size
                if op == "Bitcast" and not fuses_operands:  # to XLA it is an op like any other
                    del found[result]
                    fuses_operands, count, kernel = True, 1, node
            elif kind is Kind.ELEMENTWISE or kind is Kind.BROADCAST:
                result, fuses_operands, least_size = node.output, True, node.output.size
                if is_fusible.get(result) and result not in outputs:
                    is_computed_once = readers[result] == 1 or (self.fuses_reductions and kernels[result])
                    if is_computed_once or kind is Kind.BROADCAST:
                        found[result] = node.inputs
                        count, kernel = readers[result], kernels[result]
            elif kind and op in traits.REDUCES:
                fuses_operands = self.fuses_reductions
            elif op in KERNEL_GRADIENTS and (rearranged := self.rearranged_operand(node)):
                fuses_operands, least_size = True, rearranged.size
            elif op == "Range" and is_fusible.get(node.output) and node.output not in outputs:
                found[node.output] = ()
            for x in dict.fromkeys(node.inputs):
                # A smaller operand would be computed again for each element that it is broadcast to.
                is_fusible[x] = fuses_operands and is_fusible.get(x, True) and x.size >= least_size
                readers[x] = readers.get(x, 0) + count
                kernels[x] = kernel if kernels.get(x, kernel) is kernel else None
        return found

    def scratch_bytes(self, node: Node) -> int:
        known = traits.COMPILED_SCRATCH.get(node.op)
        return super().scratch_bytes(node) + (known(node) if known else 0)

    def blocks_fusion(self, op: str) -> bool:
        return op in traits.BARRIER

    def hoisted(self, body: Graph) -> list[Value]:
        """What no trip changes. Ops that only move elements leave the loop only along with another."""
        fixed = set(unchanging(body))
        read = [x for node in body.nodes if not fixed.issuperset(node.inputs) for x in node.inputs]
        read += body.outputs

        def stays(value: Value) -> bool:
            return (
                value.op in traits.ALIAS or value.op in traits.SLICES or kind_of(value.node) in _LEFT_IN_LOOP
            )

        sources = post_order(filter(fixed.__contains__, read), lambda x: x.node.inputs if stays(x) else ())
        return [x for x in sources if x.node.inputs and not stays(x) and x.op != "Range"]

    def never_overwritten(self, nodes: Sequence[Node]) -> set[Value]:
        """Those whose buffer a loop, a branch or an update shares."""
        found: set[Value] = set()
        for node in nodes:
            if node.op in traits.LOOP:
                fixed = invariant_operands(node) if node.subgraphs else ()
                found.update(x for i, x in enumerate(node.inputs[: len(node.outputs)]) if i not in fixed)
            elif node.op in traits.UPDATE:
                found.add(node.inputs[0])
            elif not node.subgraphs:
                continue
            found.update(node.outputs)
        return found

    def grows_in_place(self, node: Node) -> bool:
        return node.op in traits.LOOP or (node.op in traits.UPDATE and node.output.dtype != VARIANT)

    def awaited(self, node: Node) -> list[Node]:
        """XLA drops control edges. But a variable's accesses are in order, as each takes the last's value."""
        inputs = [x.node for x in node.inputs]
        if node.controls and (node.op in READ_OPS or node.op in traits.CHANGES_VARIABLE):
            writes = (other for other in node.controls if other.op in traits.CHANGES_VARIABLE)
            inputs += [other for other in writes if other.inputs[0] is node.inputs[0]]
        return inputs

    @property
    def page_fault_seconds(self) -> float:
        """Every trip gets the same buffers."""
        return self.profile.fresh_byte - self.profile.streamed_byte

    def before_export(self, graph: Graph, is_stored: bool) -> Graph:
        return with_rounded_scores(graph)

    def collector(self, result: Tiled) -> Collector:
        return _InPlace(result)

    def collection_copies(self, axis: int) -> tuple[int, int]:
        return 0, 0

    def zero_after(self, builder: Builder, loop: Node | None) -> Value:
        signals = _signal(loop) if loop else []
        return _opaque_zero(builder, signals) if signals else builder.ints(0)

    def waiting_for(self, builder: Builder, inputs: list[Value], earlier: Sequence[Node]) -> list[Value]:
        """They go through a select, whose condition comes from the earlier nodes' results."""
        signals = [value for other in earlier for value in _signal(other)]
        if not signals or not inputs:
            return inputs
        is_done = builder.map("Equal", _opaque_zero(builder, signals), 0)
        return [builder.select(is_done, value, 0) for value in inputs]

    def gated_operand(self, node: Node) -> Value | None:
        """The smallest that is sure to be data. XLA must know a shape when it compiles."""
        if (rearranged := self.rearranged_operand(node)) and _is_data(rearranged):
            return rearranged
        count = (
            len(node.inputs) if kind_of(node) is Kind.ELEMENTWISE else traits.DATA_OPERANDS.get(node.op, 0)
        )
        operands = [value for value in node.inputs if _is_data(value) and value.dtype.is_inexact] or [
            value
            for position, value in enumerate(node.inputs)
            if _is_data(value) and (position < count or value.dtype in (BOOL, UINT64))
        ]
        return min(operands, key=lambda value: value.nbytes, default=None)

    def can_wait(self, node: Node) -> bool:
        return self.gated_operand(node) is not None

    def can_be_awaited(self, node: Node) -> bool:
        """One more reader would break the single fusion that a generator's rounds of integer ops need."""
        is_round = kind_of(node) is Kind.ELEMENTWISE and node.output.dtype in ("uint32", "uint64")
        return not is_round and any(map(_is_data, node.outputs))

    def copied_to_hold(self, node: Node) -> Value | None:
        operand = self.gated_operand(node)
        is_fused = operand and kind_of(node) is Kind.ELEMENTWISE and operand.size == node.output.size
        is_fused = is_fused or operand is self.rearranged_operand(node) or node.op in traits.CHANGES_VARIABLE
        return None if is_fused else operand


def _is_data(value: Value) -> bool:
    return value.is_static and value.dtype.is_plain and value.nbytes > 0 and value.contents is None


def _signal(node: Node) -> list[Value]:
    """The smallest result that cannot be had without running the node, if there is one."""
    results = list(filter(_is_data, node.outputs))
    if node.op in traits.LOOP and node.subgraphs:
        unchanged = invariant_operands(node)
        results = [value for value in results if value.index and value.index not in unchanged]
        # XLA can work out where a counter ends.
        results = [value for value in results if value.rank or value.dtype != INT32] or results
    return _pieces(sorted(results, key=lambda value: value.nbytes)[:1])


def _pieces(values: Sequence[Value]) -> list[Value]:
    """What stands in for padded and joined values, sliced or not, whose corner XLA can foresee."""

    def parts(value: Value) -> list[Value]:
        node = traits.behind_aliases(value).node
        while node.op in traits.SLICES:
            node = traits.behind_aliases(node.inputs[0]).node
        is_placed = node.op in traits.PADS or node.op in traits.JOINS
        return list(filter(_is_data, node.inputs)) if is_placed else []

    return [value for value in post_order(values, parts) if not parts(value)]


def _opaque_zero(builder: Builder, values: Sequence[Value]) -> Value:
    """An int32 zero that XLA cannot know until these values have been computed."""
    flags = []
    for value in values:
        corner = [derived(1, "Minimum", n, 1) if isinstance(n, Extent) else 1 for n in value.shape]
        flag = builder.cast(builder.map("Equal", builder.slice(value, [0] * value.rank, corner), 0), INT32)
        flags.append(
            builder.reshape(flag, ()) if flag.size == 1 else builder.reduce("Sum", flag, range(flag.rank))
        )
    return builder.map("Minimum", builder.fold("Minimum", flags), 0)


class _InPlace(Collector):
    """Tiles are written into the result."""

    def __init__(self, result: Tiled) -> None:
        self._result = result

    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        blank = [builder.zeros_from(zero, self._result.value.type)]
        return self.step(builder, blank, list(first), zero, zero) if first else blank

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        value, start = self._result.value, builder.times(unit, self._result.stride)
        corner = builder.vector([start if axis == self._result.axis else 0 for axis in range(value.rank)])
        return [builder.add("XlaDynamicUpdateSlice", [state[0], new[0], corner], [value.type]).output]

    def finish(self, builder: Builder, state: list[Value]) -> list[Value]:
        return state
