"""From typed graphs to GraphDefs of stock ops."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_xopt.graph import attributes, registry
from tf_xopt.graph.attributes import Literal, ShapeAttr
from tf_xopt.graph.ir import MUST_COMPILE, PARAMETER, Graph, Node, Value
from tf_xopt.graph.subgraphs import for_xla

_COLOCATION = "_class"


@dataclass
class Exported:
    """A GraphDef with the names of what were the graph's parameters, outputs and effects."""

    graph_def: Any
    parameters: list[str]
    outputs: list[str]
    effects: list[str]


class _Names:
    """Gives nodes unique names, keeping the ones that they had where possible."""

    def __init__(self, nodes: Sequence[Node], reserved: Iterable[str] = ()) -> None:
        self.taken = set(reserved)
        self._counts: dict[str, int] = {}
        self.of: dict[Node, str] = {}
        for node in nodes:
            if node.name and node.name not in self.taken:
                self.of[node] = self.fresh(node.name)
        for node in nodes:
            if node not in self.of:
                self.of[node] = self.fresh(f"{node.origin.name or 'xopt'}/{node.op.lstrip('_')}")

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self.taken.add(name)
        return name


def export(graph: Graph, library: Any = None, output_names: Sequence[str] = ()) -> Exported:
    """`library` holds the functions that were not imported. `output_names` are `node:index` to keep."""
    graph_def = tf.compat.v1.GraphDef()
    graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
    if library is not None:
        graph_def.library.CopyFrom(library)
    writer = _Writer(graph_def.library)

    wanted: dict[str, dict[int, Value]] = {}
    for output, value in zip(output_names, graph.outputs):
        name, _, index = output.partition(":")
        wanted.setdefault(name, {})[int(index or 0)] = value
    aliases = {
        name: values
        for name, values in wanted.items()
        if not all(value.node.name == name and value.index == index for index, value in values.items())
    }
    names = _Names(graph.nodes, aliases)

    def reference(value: Value) -> str:
        return f"{names.of[value.node]}:{value.index}" if value.index else names.of[value.node]

    for node in graph.nodes:
        if node.op == PARAMETER:
            attrs = {"dtype": node.output.dtype, "shape": ShapeAttr.of(node.output.type.shape)}
            writer.attrs(attrs, graph_def.node.add(name=names.of[node], op="Placeholder"))
        else:
            writer.node(node, graph_def.node.add(), names, reference)
    for name, values in aliases.items():
        # Results of the old node that nobody asked for are filled in with one that was.
        ordered = [values.get(index, values[max(values)]) for index in range(max(values) + 1)]
        dtypes = tuple(value.dtype for value in ordered)
        op, attr = ("IdentityN", dtypes) if len(ordered) > 1 else ("Identity", dtypes[0])
        alias = graph_def.node.add(
            name=name, op=op, input=map(reference, ordered), device=ordered[0].node.device
        )
        writer.attrs({"T": attr}, alias)
    return Exported(
        graph_def,
        [f"{names.of[value.node]}:0" for value in graph.parameters],
        [f"{names.of[value.node]}:{value.index}" for value in graph.outputs],
        [names.of[node] for node in graph.effects],
    )


def without_parameters(exported: Exported) -> None:
    """Takes out the placeholders, and what ties other nodes to them other than their data."""
    nodes, names = exported.graph_def.node, {name.partition(":")[0] for name in exported.parameters}
    for index in reversed([i for i, node in enumerate(nodes) if node.name in names]):
        del nodes[index]
    for node in nodes:
        if node.input and node.input[-1].startswith("^"):
            node.input[:] = [name for name in node.input if name[0] != "^" or name[1:] not in names]
        if _COLOCATION in node.attr:
            peers = node.attr[_COLOCATION].list.s
            peers[:] = [peer for peer in peers if peer.decode().removeprefix("loc:@") not in names]


def call_node(name: str, graph: Graph, operands: Sequence[str], library: Any) -> Any:
    """A NodeDef that calls the graph, which is added to the library."""
    node_def = tf.compat.v1.NodeDef(name=name, op="StatefulPartitionedCall", input=operands)
    attrs = {
        "f": graph,
        "Tin": tuple(value.dtype for value in graph.parameters),
        "Tout": tuple(value.dtype for value in graph.outputs),
        "_output_shapes": tuple(ShapeAttr.of(value.type.shape) for value in graph.outputs),
        **dict.fromkeys(["config", "config_proto", "executor_type"], b""),
        **graph.attrs,
    }
    _Writer(library).attrs(attrs, node_def)
    return node_def


def add_function(graph: Graph, library: Any) -> str:
    """Returns its name there."""
    return _Writer(library).function(graph)


class _Writer:
    def __init__(self, library: Any) -> None:
        self._library = library
        self._written = {function.signature.name for function in library.function}
        self._function_names: dict[Graph, str] = {}
        self._encoded: dict[tuple[type, Any], Any] = {}

    def attrs(self, attrs: Mapping[str, Any], holder: Any) -> None:
        for key, value in attrs.items():
            if isinstance(value, Literal) and value.array is None:
                attributes.encode(value, holder.attr[key])
                continue
            # True == 1 == 1.0, but they are different attributes.
            known = (type(value[0] if value and type(value) is tuple else value), value)
            if known not in self._encoded:
                self._encoded[known] = attributes.encode(value, attributes.AttrValue(), self.function)
            holder.attr[key].CopyFrom(self._encoded[known])

    def node(self, node: Node, node_def: Any, names: _Names, reference: Callable[[Value], str]) -> None:
        node_def.name, node_def.op, node_def.device = names.of[node], node.op, node.device
        node_def.input.extend([*map(reference, node.inputs), *(f"^{names.of[c]}" for c in node.controls)])
        attrs = node.attrs
        if _COLOCATION in attrs:
            peers = tuple(p for p in attrs[_COLOCATION] if p.decode().removeprefix("loc:@") in names.taken)
            attrs = {
                k: peers if k == _COLOCATION else v for k, v in attrs.items() if peers or k != _COLOCATION
            }
        self.attrs(attrs, node_def)

    def function(self, graph: Graph) -> str:
        """Writes a nested graph to the library, under a name that follows from its content."""
        if graph not in self._function_names:
            function = self._function_def(for_xla(graph) if graph.attrs.get(MUST_COMPILE) else graph)
            digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:16]
            name = function.signature.name = f"xopt_{re.sub(r'[^A-Za-z0-9_]', '_', graph.name)}_{digest}"
            if name not in self._written:
                self._written.add(name)
                self._library.function.append(function)
            self._function_names[graph] = name
        return self._function_names[graph]

    def _function_def(self, graph: Graph) -> Any:
        function = type(self._library)().function.add()
        signature = function.signature
        signature.is_stateful = not graph.is_pure
        self.attrs(graph.attrs, function)
        arguments = {value.node: f"arg{index}" for index, value in enumerate(graph.parameters)}
        results = [f"result{index}" for index in range(len(graph.outputs))]
        body = [node for node in graph.nodes if node.op != PARAMETER]
        names = _Names(body, [*arguments.values(), *results])
        names.of.update(arguments)

        def reference(value: Value) -> str:
            node = value.node
            return names.of[node] if node.op == PARAMETER else f"{names.of[node]}:{_port(node, value.index)}"

        for index, value in enumerate(graph.parameters):
            signature.input_arg.add(name=names.of[value.node], type=attributes.enum_from(value.dtype))
            if value.dtype.is_plain:
                self.attrs({"_output_shapes": (ShapeAttr.of(value.type.shape),)}, function.arg_attr[index])
        for node in body:
            self.node(node, function.node_def.add(), names, reference)
        for name, value in zip(results, graph.outputs):
            signature.output_arg.add(name=name, type=attributes.enum_from(value.dtype))
            function.ret[name] = reference(value)
        for index, node in enumerate(n for n in graph.effects if n.op != PARAMETER):
            signature.control_output.append(f"effect{index}")
            function.control_ret[f"effect{index}"] = names.of[node]
        return function


def _port(node: Node, index: int) -> str:
    """How a function body refers to a node's result: by output argument and place within it."""
    signature = registry.signature(node.op)
    assert signature is not None
    for argument in signature.outputs:
        count = len(argument.dtypes(node.attrs)) if argument.number_attr or argument.type_list_attr else 1
        if index < count:
            return f"{argument.name}:{index}"
        index -= count
    raise IndexError(f"{node} has no result {index}")
