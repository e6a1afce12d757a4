"""The sizes that a memory limit cannot cover, as they are unknown before the graph runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from tf_xopt.errors import MemoryLimitError
from tf_xopt.graph.extents import Bounded, Capped, Extent, Symbol
from tf_xopt.graph.ir import OUTSIDE_XLA, SIZED_BY_DATA, Graph, Node, Value, behind_identities
from tf_xopt.graph.loops import is_users_loop
from tf_xopt.graph.stacks import is_list, length_of
from tf_xopt.graph.types import UNKNOWN, VARIANT
from tf_xopt.passes.data_sizes.bounds import SELECTIONS, is_bounded
from tf_xopt.report.names import at, head, short, with_short_names, wrapped
from tf_xopt.report.refusal import function_name, refusal
from tf_xopt.rules import traits
from tf_xopt.sizes import format_size

_MOST_LISTED = 3


@dataclass
class UnknownSizes:
    from_inputs: list[Value] = field(default_factory=list)  # inputs whose unknown size sets a temporary's
    from_data: list[Value] = field(default_factory=list)  # results whose size depends on values

    def describe_inputs(self) -> str:
        return (
            f"memory cannot be planned while these sizes are unknown: {_listed(self.from_inputs)}. "
            "Give the inputs full shapes, or plan for a largest size with --max_unknown_dim"
        )

    def refusal(self, name: str) -> MemoryLimitError:
        problem = f"{function_name(name)} cannot be held to a memory limit without its inputs' sizes"
        remedies = [
            "Give the inputs full shapes (on the command line, --input_shape)",
            "Or plan for a largest size, with max_unknown_dim (on the command line, --max_unknown_dim)",
        ]
        return refusal(problem, remedies, wrapped(f"These are unknown: {_listed(self.from_inputs)}.", "", 6))

    def describe_data(self) -> str:
        return f"the memory limit does not cover sizes that depend on data: {_listed(self.from_data)}"


def describe_bounds(
    graph: Graph, unbounded: list[Value], needed: float, most_selected: int | None, higher_limit: float | None
) -> str:
    """For selections whose bounds do not fit. `needed` is the limit that a full selection calls for.

    `higher_limit` is one for which a plan was found that holds the bounds.
    """
    nodes = (node for inner in graph.walk() for node in inner.nodes if node.op in SELECTIONS)
    listed = UnknownSizes(from_data=[node.output for node in nodes if not node.output.is_static])
    outcome = (
        f"The plan fits as long as none of them passes {most_selected:,} items"
        if most_selected
        else f"At their bounds the plan needs about {format_size(needed)}"
    )
    rest = f", leaving aside {_listed(unbounded)}" if unbounded else ""
    advice = f". A memory limit of {format_size(higher_limit)} would cover the bounds" if higher_limit else ""
    return f"{listed.describe_data()}. {outcome}{rest}{advice}"


def describe_trips(loop: Node, most_trips: int, higher_limit: int | None) -> str:
    """`higher_limit` is one for which a plan was found that holds for any number of trips."""
    advice = f". A memory limit of {format_size(higher_limit)} would cover any number" if higher_limit else ""
    return (
        f"the memory limit covers only {most_trips} trips of a loop whose length depends on data, such as "
        f"{short(loop.origin.name)!r}{at(loop.origin.locate())}. With more, the allocator may keep more"
        f"{advice}"
    )


def unknown_sizes(graph: Graph) -> UnknownSizes:
    unknown = UnknownSizes()
    outputs = set(graph.outputs)
    inputs: dict[Value, None] = {}
    sources: dict[Value, Value] = {}
    for node in graph.nodes:
        source = next((sources[x] for x in node.inputs if x in sources), None)
        for value in node.outputs:
            if value.is_static or not value.dtype.is_plain:
                if source and not value.dtype.is_inexact and value.size <= 8 and value.contents is None:
                    sources[value] = source  # a shape
            elif node.op in traits.GIVEN and node.op != "ReadVariableOp":
                if SIZED_BY_DATA in node.attrs or any(isinstance(n, Bounded) for n in value.type.shape or ()):
                    continue
                sources[value] = value
            elif source:
                sources[value] = source
                if node.op not in traits.ALIAS and not _is_returned(graph, value, outputs):
                    inputs[source] = None
    unknown.from_inputs = list(inputs)
    for inner in graph.walk() if not inputs else [graph]:
        for node in inner.nodes:
            is_exempt = node.op in traits.GIVEN or node.op in traits.RESERVES or OUTSIDE_XLA in node.attrs
            if all(map(_is_counted, node.inputs)) and not is_exempt:
                unknown.from_data += [
                    v
                    for v in node.outputs
                    if not _is_counted(v) and v not in sources and (v.dtype.is_plain or v.dtype == UNKNOWN)
                ]
            if is_users_loop(node):
                unknown.from_data += _open_lists(node)[:1]
            for subgraph in node.subgraphs[:1]:
                passed = zip(node.passed_inputs, subgraph.parameters)
                unknown.from_data += [x for x, inside in passed if is_bounded(x) and not _is_counted(inside)]
    return unknown


def _open_lists(loop: Node) -> list[Value]:
    """Those that it adds to, with nothing to bound their length."""
    body = loop.attrs["body"]
    return [
        x
        for x, result in zip(loop.outputs, body.outputs)
        if behind_identities(result).op in ("TensorListSetItem", "TensorListPushBack")
        if not is_list(x) or type(length_of(x.type)) is Symbol
    ]


def _is_counted(value: Value) -> bool:
    shape = value.type.shape
    return value.is_static or (shape is not None and all(type(n) in (int, Extent, Capped) for n in shape))


def _is_returned(graph: Graph, value: Value, outputs: set[Value]) -> bool:
    return value in outputs or any(r.op == "Identity" and r.output in outputs for r in graph.consumers[value])


def _described(value: Value) -> str:
    is_items = value.dtype == VARIANT
    text = f"the lists that the loop {value.node.origin.name!r} fills" if is_items else value.describe()
    return head(with_short_names(text), 160)


def _listed(values: list[Value]) -> str:
    more = f" and {len(values) - _MOST_LISTED} more" if len(values) > _MOST_LISTED else ""
    return ", ".join(f"{_described(v)}{at(v.node.origin.locate())}" for v in values[:_MOST_LISTED]) + more
