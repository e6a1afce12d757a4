"""Fuses columns of like shape: stack(f(a), f(b)) = f(stack(a, b)).

Only the rows that were looked up are stacked, never the tables. Many small kernels become a few, which
pays on a device where starting one is dear. Large columns keep the device busy alone, and stay apart.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from tf_xopt.graph.extents import has_extents
from tf_xopt.graph.ir import Graph, Node, Value, post_order
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import TensorType
from tf_xopt.passes.context import Context
from tf_xopt.rules import rule_for, traits
from tf_xopt.rules.combiners import reduced_axes
from tf_xopt.rules.elementwise import BROADCASTING, UNARY
from tf_xopt.rules.layout import RESHAPES

Columns = tuple[Value, ...]
_LEAST_COLUMNS = 4
_MOST_BYTES = 16 * 10**6
_ELEMENTWISE, _REDUCTIONS = UNARY | BROADCASTING, traits.SELECTS | {"Sum", "Mean"}
_STACKABLE = _ELEMENTWISE | _REDUCTIONS | RESHAPES


def fuse(graph: Graph, context: Context) -> Graph:
    forms = _forms(graph)
    groups = {node: found for node in graph.nodes if (found := _groups(node, forms))}
    if not groups:
        return graph
    rewriter = Rewriter(graph)
    stacked: dict[Columns, Value] = {}

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in groups:
            return None
        parts: dict[Value, Value] = {}
        for group in groups[node]:
            for columns in post_order([group], _operands):
                stacked[columns] = stacked.get(columns) or _stack(rewriter, columns, stacked)
            if group[0].rank:
                context.rewrote(f"fused {len(group)} columns like {group[0].describe()}", node)
            if len(group) == node.attrs["N"]:
                axis = node.attrs["axis"] if node.op == "Pack" else int(node.inputs[-1].contents)  # type: ignore[arg-type]
                joined = rewriter.move_axis(stacked[group], 0, axis % node.output.rank)
                return rewriter.reshape(joined, node.output.shape)
            types = [value.type for value in group]
            parts.update(zip(group, rewriter.add("Unpack", [stacked[group]], types, num=len(group)).outputs))
        return rewriter.copy(node, [parts.get(old, new) for old, new in zip(node.inputs, inputs)])

    return rewriter.run(visit)


def _is_stackable(node: Node) -> bool:
    if node.op not in _STACKABLE or not rule_for(node) or node.controls:
        return False
    return node.output.contents is None and not any(has_extents(x.shape) for x in node.inputs)


def _forms(graph: Graph) -> dict[Value, int]:
    """Values have the same number if the same ops make them from operands of the same types."""
    numbers: dict[Hashable, int] = {}
    forms: dict[Value, int] = {}
    for node in graph.nodes:
        made: Hashable = None
        if _is_stackable(node):
            made = node.op, node.device, frozenset(node.attrs.items()), *map(forms.get, node.inputs)
        for value in node.outputs:
            contents = None if value.contents is None else value.contents.tobytes()
            forms[value] = numbers.setdefault((value.type, made, contents), len(numbers))
    return forms


def _groups(node: Node, forms: dict[Value, int]) -> list[Columns]:
    if node.op not in traits.JOINS or not rule_for(node):
        return []
    alike = defaultdict(list)
    for value in node.inputs[: node.attrs["N"]]:
        alike[forms[value]].append(value)
    return [
        group
        for group in map(tuple, alike.values())
        if len(set(group)) >= _LEAST_COLUMNS and _is_stackable(group[0].node)
        if all(len(c) * c[0].nbytes <= _MOST_BYTES for c in post_order([group], _operands))
    ]


def _is_made_together(columns: Columns) -> bool:
    return len(set(columns)) > 1 and _is_stackable(columns[0].node)


def _operands(columns: Columns) -> list[Columns]:
    if not _is_made_together(columns):
        return []
    operands = list(zip(*(value.node.inputs for value in columns)))
    return operands if columns[0].op in _ELEMENTWISE else operands[:1]


def _stack(rewriter: Rewriter, columns: Columns, stacked: dict[Columns, Value]) -> Value:
    """With a new first axis, which has size 1 if all columns are one value."""
    first, node = columns[0], columns[0].node
    if len(set(columns)) == 1 or first.contents is not None:
        return rewriter.reshape(rewriter.values[first], (1, *first.shape))
    if not _is_made_together(columns):
        return rewriter.stack([rewriter.values[value] for value in columns], 0)
    operands = [stacked[operand] for operand in _operands(columns)]
    shape = (max(x.shape[0] for x in operands), *first.shape)
    if node.op in _ELEMENTWISE:
        padded = [(x.shape[0], *[1] * (len(shape) - x.rank), *x.shape[1:]) for x in operands]
        operands = list(map(rewriter.reshape, operands, padded))
        result = rewriter.add(node.op, operands, [TensorType(first.dtype, shape)], **node.attrs).output
    elif node.op in _REDUCTIONS:
        result = rewriter.reduce(node.op, operands[0], [axis + 1 for axis in reduced_axes(node)])
    else:
        result = operands[0]
    return rewriter.broadcast(rewriter.reshape(result, shape), (len(columns), *first.shape))
