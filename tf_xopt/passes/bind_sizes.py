"""Computes, at run time, the sizes that the other passes only named.

Each is read from an input's shape or, if it depends on data, from that of the result that first has it.
Sizes travel into loops and branches as the shape of an empty tensor, which XLA always knows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tf_xopt.graph import measuring
from tf_xopt.graph.extents import (
    Extent,
    Size,
    Unknown,
    has_extents,
)
from tf_xopt.graph.ir import EXTENTS, PARAMETER, Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.subgraphs import with_more_operands
from tf_xopt.graph.types import INT64, TensorType
from tf_xopt.passes.context import Context

_NO_SIZE = -2  # a reshape to it fails, under XLA too


def inputs_with_extents(graph: Graph) -> list[Value]:
    nodes = (node for node in graph.nodes if node.op in (PARAMETER, "Placeholder"))
    return [node.output for node in nodes if has_extents(node.output.type.shape)]


def run(graph: Graph, context: Context) -> Graph:
    inputs, rewriter = inputs_with_extents(graph), _rewriter(graph)
    for value in inputs:
        if value.op != PARAMETER:
            rewriter.stand_for(value.node)
            rewriter.replace(value.node, rewriter.copy(value.node, []))
    sizes: dict[Unknown, Value] = {}
    for value in inputs:
        x = rewriter.values[value]
        rewriter.stand_for(value.node)
        dims, actual = list(map(_plain_unknown, value.shape)), _dimensions(rewriter, x)
        named = [unknown for unknown in dims if unknown]
        is_repeated = len(set(named) - set(sizes)) < len(named)
        for unknown, size in zip(dims, actual):
            if unknown:
                sizes.setdefault(unknown, size)
        if is_repeated:  # the plan takes some sizes to be equal, so it must fail if they are not
            given = (size if isinstance(n, Extent) else n for n, size in zip(value.shape, actual))
            shape = rewriter.vector([sizes[u] if u else n for u, n in zip(dims, given)], INT64)
            if len(named) > 1:  # the same number of elements is then no proof
                equal = (rewriter.map("Equal", sizes[u], size) for u, size in zip(dims, actual) if u)
                shape = rewriter.select(rewriter.fold("LogicalAnd", equal), shape, _NO_SIZE)
            rewriter.values[value] = rewriter.add("Reshape", [x, shape], [value.type]).output
    return _bound(rewriter, sizes, {value.node for value in inputs})


def _plain_unknown(size: Size) -> Unknown | None:
    """None for a size that follows from others, as that of a result's gradient can."""
    unknowns = list(size.unknowns.elements()) if isinstance(size, Extent) and size.coefficient == 1 else []
    return unknowns[0] if len(unknowns) == 1 and not unknowns[0].op else None


def _dimensions(builder: Builder, x: Value) -> Sequence[Value]:
    shape = builder.add("Shape", [x], [TensorType(INT64, (x.rank,))], out_type=INT64).output
    return builder.add("Unpack", [shape], [TensorType(INT64, ())] * x.rank, num=x.rank).outputs


def _bound(rewriter: Rewriter, sizes: dict[Unknown, Value], done: set[Node]) -> Graph:
    def computed(size: Size) -> Value:
        if not isinstance(size, Extent):
            return rewriter.constant(size, INT64)
        factors = [
            sizes[u] if u.is_measured or not u.op else rewriter.map(u.op, *map(computed, u.operands))
            for u in size.unknowns.elements()
        ]
        return rewriter.times(rewriter.fold("Mul", factors), size.coefficient)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node in done:
            return rewriter.stand_ins[node][0]
        if node.op == EXTENTS:
            parts = [computed(size) for size in node.attrs["sizes"]]
            return rewriter.cast(
                rewriter.stack(parts, 0) if node.output.rank else parts[0], node.output.dtype
            )
        if measuring.MEASURES in node.attrs:
            copy = rewriter.copy(node, inputs, measuring.unmarked_attrs(node))
            for unknown, (value, axis) in measuring.measured_by(node).items():
                sizes.setdefault(unknown, _dimensions(rewriter, copy.outputs[value.index])[axis])
            return copy
        nested = [n for sub in node.subgraphs for inner in sub.walk() for n in inner.nodes]
        if not any(n.op == EXTENTS or measuring.MEASURES in n.attrs for n in nested):
            return None
        needed = measuring.needed_by(node)
        passed = {u: size for u, size in sizes.items() if not u.is_measured or u in needed}
        if not passed:
            return rewriter.copy(node, inputs, node.attrs_with(lambda sub: _bound(_rewriter(sub), {}, set())))
        shape = rewriter.vector([*passed.values(), 0], INT64)
        type = TensorType(INT64, (*(Extent(1, [unknown]) for unknown in passed), 0))
        carrier = rewriter.add("Fill", [shape, rewriter.constant(0, INT64)], [type]).output
        return with_more_operands(rewriter, node, inputs, [carrier], _binding(list(passed)))

    return rewriter.run(visit)


def _rewriter(graph: Graph) -> Rewriter:
    return Rewriter(measuring.in_order(graph))


def _binding(unknowns: list[Unknown]) -> Callable[[Rewriter, Sequence[Value]], Graph]:
    def bind(inner: Rewriter, added: Sequence[Value]) -> Graph:
        inner.graph = measuring.in_order(inner.graph)
        return _bound(inner, dict(zip(unknowns, _dimensions(inner, added[0]))), set())

    return bind
