"""What each back end most likely stores for a graph as it was written.

The back ends that plans are made for count whatever may be stored, as they guard a limit. These count what
usually is. They serve the report's figure for stock TensorFlow, and no decision rests on them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from tf_xopt.backends.backend import Backend, Views
from tf_xopt.backends.executor import Executor
from tf_xopt.backends.xla_cpu import XlaCpu
from tf_xopt.backends.xla_gpu import XlaGpu
from tf_xopt.graph.ir import Node, Value, post_order
from tf_xopt.rules import Kind, kind_of, rule_for, traits
from tf_xopt.rules.neural import CONVOLUTIONS
from tf_xopt.tf_internals import TENSORFLOW

_HAS_FUSING_LIBRARY = TENSORFLOW >= (2, 22)  # on a CPU, one that computes a reduction's operand on the fly
_LONGEST_FUSED = 32  # without it, XLA does so itself for a reduction of up to so many elements


def stock_of(backend: Backend) -> Backend:
    executor = _StockExecutor(backend.profile)
    return executor.compiled() if backend.is_compiled else executor


class _StockExecutor(Executor):
    def compiled(self) -> Backend:
        return (_StockXlaCpu if self._is_on_cpu else _StockXlaGpu)(self.profile)

    def views(self, nodes: Sequence[Node], outputs: Collection[Value]) -> Views:
        """Grappler folds a transpose into the products that read it. A softmax overwrites its operand."""
        found = super().views(nodes, outputs)
        for node, readers in _with_readers(nodes, outputs):
            if node.op == "Transpose" and all(each.op in traits.PRODUCT for each in readers):
                found[node.output] = node.inputs[:1]
            elif node.inputs and len(readers) == 1 and readers[0].op in ("Softmax", "LogSoftmax"):
                found[readers[0].output] = node.outputs[:1]
        return found

    def waste_bytes(self, sizes: Iterable[int]) -> int:
        return 0

    def concurrent_trips(self, node: Node) -> int:
        """Most loops need one trip's state for the next."""
        return 1


class _StockXlaCpu(XlaCpu):
    def views(self, nodes: Sequence[Node], outputs: Collection[Value]) -> Views:
        found = super().views(nodes, outputs) | _also_fused(nodes, outputs)
        for node, (reader, *others) in _with_readers(nodes, outputs):
            if others or reader.op not in traits.REDUCES or kind_of(node) is not Kind.ELEMENTWISE:
                continue
            if node.output.size <= _LONGEST_FUSED * reader.output.size:
                found[node.output] = node.inputs
            elif _HAS_FUSING_LIBRARY and _suits_library(node):
                found[node.output] = node.inputs
                _store_what_library_cannot_compute(node, found)
        return found

    def library_bytes(self, node: Node, is_lowered: bool = False) -> int:
        is_packed = kind_of(node) is Kind.CONTRACTION or node.op in CONVOLUTIONS
        return super().library_bytes(node, is_lowered=node.op not in CONVOLUTIONS) if is_packed else 0


class _StockXlaGpu(XlaGpu):
    def views(self, nodes: Sequence[Node], outputs: Collection[Value]) -> Views:
        """In float64, a product with a vector becomes a sum, which computes its operand on the fly."""
        found = super().views(nodes, outputs) | _also_fused(nodes, outputs)
        for node, readers in _with_readers(nodes, outputs):
            is_summed = kind_of(node) is Kind.ELEMENTWISE and all(map(_becomes_a_sum, readers))
            if is_summed or (node.op == "Tile" and {*map(kind_of, readers)} == {Kind.ELEMENTWISE}):
                found[node.output] = node.inputs
            elif _becomes_a_sum(node) and node.output.size > max(x.size for x in node.inputs):
                found[node.output] = node.inputs  # an outer product is only a broadcast
        return found

    def scratch_bytes(self, node: Node) -> int:
        """A top-k is sorted with its positions."""
        return max(super().scratch_bytes(node), 2 * node.inputs[0].nbytes if node.op == "TopKV2" else 0)

    def contraction_bytes(self, node: Node) -> int:
        """Without the padded operands and the partial results that a product may or may not have."""
        return Backend.contraction_bytes(self, node)


def _suits_library(node: Node) -> bool:
    """It does arithmetic in single precision or less, and neither compares nor selects."""
    return all(x.dtype == "float32" or x.dtype.is_half for x in (*node.inputs, node.output))


def _store_what_library_cannot_compute(last: Node, views: Views) -> None:
    def fused_operands(node: Node) -> list[Node]:
        is_taken = node.op in traits.ALIAS or _suits_library(node)
        return [x.node for x in node.inputs if x in views] if is_taken else []

    for node in post_order([last], fused_operands):
        if kind_of(node) is Kind.ELEMENTWISE and node.op not in traits.ALIAS and not _suits_library(node):
            del views[node.output]


def _becomes_a_sum(node: Node) -> bool:
    rule = rule_for(node)
    if not rule or rule.kind is not Kind.CONTRACTION or node.output.dtype != "float64":
        return False
    return bool(rule.flops <= 2 * max(x.size for x in (node.output, *node.inputs)))


def _also_fused(nodes: Sequence[Node], outputs: Collection[Value]) -> Views:
    """What XLA does not store, although a plan cannot count on that."""
    found: Views = {}
    for node, readers in _with_readers(nodes, outputs):
        kinds, rule = {kind_of(reader) for reader in readers}, rule_for(node)
        if rule is None:
            continue
        if rule.kind is Kind.TRANSPOSE:
            is_fused = kinds <= {Kind.CONTRACTION, Kind.ELEMENTWISE, Kind.TRANSPOSE}
        elif node.op in traits.JOINS or node.op in traits.PADS:
            is_fused = all(reader.op in traits.JOINS for reader in readers)
        else:  # a cheap op with one large operand is computed again in each of its readers
            large = [x for x in dict.fromkeys(node.inputs) if x.size >= node.output.size]
            is_cheap = rule.kind is Kind.ELEMENTWISE and rule.effort <= 1 and len(large) == 1
            is_fused = is_cheap and kinds <= {Kind.ELEMENTWISE}
        if is_fused:
            found[node.output] = node.inputs
    return found


def _with_readers(nodes: Sequence[Node], outputs: Collection[Value]) -> Iterator[tuple[Node, list[Node]]]:
    """The nodes whose one result is a temporary, each with the ops that read it or an alias of it."""
    returned = set(map(traits.behind_aliases, outputs))
    readers: dict[Value, dict[Node, None]] = defaultdict(dict)
    for node in nodes:
        for x in () if node.op in traits.ALIAS else node.inputs:
            readers[traits.behind_aliases(x)][node] = None
    for node in nodes:
        if len(node.outputs) == 1 and node.output not in returned and readers[node.output]:
            yield node, list(readers[node.output])
