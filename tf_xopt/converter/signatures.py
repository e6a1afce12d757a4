"""Rewrites the signatures of a MetaGraph, and leaves everything else in it as it is.

Each signature's work becomes a function. Nothing is shared between them, so running one never needs
another's inputs, an initialiser or a training step. Work is left alone where that would put a stateful op
in two functions, and a caller could tell.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tf_xopt import pipeline
from tf_xopt.autodiff.stored import NOT_ASKED, Stored, plan_stored
from tf_xopt.converter import graph_def as graph_defs
from tf_xopt.converter.functions import Library, as_callee
from tf_xopt.graph import attributes
from tf_xopt.graph.exporter import call_node
from tf_xopt.graph.importer import Argument, Importer, node_name
from tf_xopt.graph.ir import CALL_OPS, MUST_COMPILE, Graph, Node
from tf_xopt.graph.types import DType, TensorType, refined
from tf_xopt.options import nearest, overlay
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.report import Report
from tf_xopt.report.summary import amended, warnings_in
from tf_xopt.rules.state import has_sequence, is_repeatable
from tf_xopt.runtime import memory_check
from tf_xopt.sizes import format_size
from tf_xopt.tuning.tuner import tuner_for

_SOURCES = (
    *graph_defs.PLACEHOLDERS,
    "VarHandleOp",
    "VariableV2",
    "Variable",
    "HashTableV2",
    "MutableHashTableV2",
)


def served(meta_graph: Any) -> dict[str, Any]:
    """The signatures, less those that only start the model."""
    return {key: value for key, value in sorted(meta_graph.signature_def.items()) if not key.startswith("__")}


def tensor_names(infos: Mapping[str, Any]) -> list[str]:
    """Sparse and ragged tensors count as their parts."""

    def names(info: Any) -> Iterator[str]:
        yield from filter(None, [info.name, *(value for _, value in info.coo_sparse.ListFields())])
        for part in info.composite_tensor.components:
            yield from names(part)

    return [name if ":" in name else f"{name}:0" for key in sorted(infos) for name in names(infos[key])]


def convert(
    meta_graph: Any, outputs: Sequence[str], shapes: graph_defs.Shapes, options: Options
) -> list[Report]:
    """Changes the MetaGraph in place. `outputs` stand in for the signatures, if given."""
    converter = _Converter(meta_graph, shapes, options)
    if outputs or not served(meta_graph):
        wanted = graph_defs.output_names(meta_graph.graph_def, outputs or converter.inferred_outputs())
        return [converter.cone("graph", wanted)]
    reports = []
    users = defaultdict(list)
    for key, signature in served(meta_graph).items():
        names = tensor_names(signature.outputs)
        calls = {node_name(name) for name in names}
        if meta_graph.HasField("object_graph_def") and len(calls) == 1 and converter.is_call(*calls):
            reports += converter.signature_function(key, *calls)
            continue
        for name in names:
            users[node_name(name)].append((key, name))
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for uses in users.values():
        groups[tuple(dict.fromkeys(key for key, _ in uses))] += dict.fromkeys(name for _, name in uses)
    for keys, names in groups.items():
        others = {other: tensors for other, tensors in groups.items() if other != keys}
        beside = [name for other, tensors in others.items() if set(other) & set(keys) for name in tensors]
        elsewhere = [name for tensors in others.values() for name in tensors]
        reports.append(converter.cone("+".join(keys), names, beside, elsewhere))
    return reports


class _Converter:
    def __init__(self, meta_graph: Any, shapes: graph_defs.Shapes, options: Options) -> None:
        self._meta_graph, self._options = meta_graph, options
        # Everything is read from this copy, and written to the MetaGraph.
        self._graph_def = graph_defs.with_shapes(meta_graph.graph_def, _by_tensor(meta_graph, shapes))
        if graph_defs.uncompile_if_asked(self._graph_def, options):
            for saved in meta_graph.object_graph_def.nodes:  # or else loading compiles them again
                if (spec := saved.function.function_spec).jit_compile == spec.ON:
                    spec.jit_compile = spec.OFF
        self._nodes = {node.name: node for node in self._graph_def.node}
        self._pinned = {node_name(name) for name in _by_tensor(meta_graph, shapes)}
        meta_graph.graph_def.CopyFrom(self._graph_def)
        infos = [info for signature in served(meta_graph).values() for info in signature.inputs.values()]
        self._fed = {node_name(info.name) for info in infos}
        for info in infos:
            if node_name(info.name) in self._pinned:
                info.tensor_shape.CopyFrom(self._nodes[node_name(info.name)].attr["shape"].shape)
        self._importer = Importer(self._graph_def.library, unknown_dim=options.max_unknown_dim)
        self._functions = {function.signature.name: function for function in self._graph_def.library.function}
        self._library = Library(meta_graph)
        self._reports: dict[str, Report] = {}  # of the functions that are done

    def is_call(self, name: str) -> bool:
        return name in self._nodes and self._nodes[name].op in CALL_OPS

    def inferred_outputs(self) -> list[str]:
        """The results that nothing reads and that come from an input."""
        cones = (
            (name, self._ancestors([name]))
            for name in graph_defs.output_names(self._graph_def, None)
            if not name.startswith("^")
        )
        return [name for name, cone in cones if any(self._nodes[n].op == "Placeholder" for n in cone)]

    def signature_function(self, key: str, call: str) -> list[Report]:
        """Rewrites what the signature calls, and the saved object's own functions that it wraps."""
        node = self._nodes[call]
        name, operands = node.attr["f"].func.name, [n for n in node.input if not n.startswith("^")]
        if name in self._reports:
            return []
        if name not in self._functions:
            raise ValueError(f"the signature {key!r} calls {name!r}, which is not in the graph")
        pins = [node_name(operand) in self._pinned for operand in operands]
        declared = _declared_types(self._functions[name])
        types = [
            known._replace(shape=refined(known.shape, type.shape)) if known else type
            for type, known in zip(declared, map(self._type_of, operands))
        ]
        function, saved = self._functions[name], self._meta_graph.object_graph_def.concrete_functions
        parameters = [arg.name for arg in function.signature.input_arg]
        given = dict(zip(parameters, types))
        for inner in function.node_def if not any(pins) else ():
            callee = inner.attr["f"].func.name if inner.op in CALL_OPS else ""
            if callee in saved and given.keys() >= set(inner.input):
                own, passed = _declared_types(self._functions[callee]), [given[x] for x in inner.input]
                # The object's function may take more shapes than its signature does.
                known = [x if type.dtype == "resource" else type for x, type in zip(passed, own)]
                if all(a.is_static or not b.is_static for a, b in zip(known, passed)):
                    if callee not in self._reports:
                        self._reports[callee] = self._function(key, callee, known, [False] * len(known))
                    is_all = all(n is inner or n.op in ("Identity", "NoOp") for n in function.node_def)
                    if is_all and list(map(str, known)) == list(map(str, passed)):
                        self._reports[name] = amended(self._reports[callee], name=key)
        if name not in self._reports:
            self._reports[name] = self._function(key, name, types, pins)
        return [self._reports[name]]

    def _function(self, key: str, name: str, types: list[TensorType], pins: list[bool]) -> Report:
        marks = self._functions[name].attr
        options = self._options
        if MUST_COMPILE in marks and marks[MUST_COMPILE].b:
            options = overlay(options, Options(jit_compile=True))
        if not self._importer.is_readable(name):
            return pipeline.unchanged(key, f"{name!r} has an op that is not registered", options)
        graph = replace(self._importer.library_function(name, types, options.jit_compile), name=key, attrs={})
        arguments = [Argument(value.type) for value in graph.parameters]
        trace = functools.partial(self._library.traced, name, options.jit_compile)
        stored = plan_stored(graph, arguments, trace, _plan, options)
        report = memory_check.for_a_file(stored.forward.report, options)
        if not stored.is_worth_storing and not _must_be_compiled(stored.forward, options):
            return report
        self._library.replace(name, stored, types, pins)
        return amended(report, *_gradient_entries(stored))

    def cone(
        self, key: str, outputs: Sequence[str], beside: Sequence[str] = (), elsewhere: Sequence[str] = ()
    ) -> Report:
        """Rewrites all that these tensors need, and gives their names to the results.

        Other cones give the tensors `elsewhere`, of which those `beside` are fetched in the same run.
        """
        names = self._ancestors(outputs)
        sources = {name: type for name in names if self._is_source(name) and (type := self._type_of(name))}
        nodes = [self._nodes[name] for name in names if name not in sources]
        computed = [name for name in outputs if node_name(name) not in sources]
        if reason := graph_defs.why_not_rewritten(nodes, as_function=True):
            return pipeline.unchanged(key, reason, self._options)
        parameters = [(name, Argument(type)) for name, type in sources.items()]
        graph = self._importer.function_graph(key, nodes, parameters, computed, [], self._options.jit_compile)
        if shared := self._shared_state(graph, beside, elsewhere):
            reason = f"{shared.op} {shared.origin.name!r} has state that another signature shares"
            return pipeline.unchanged(key, reason, self._options)
        outcome = graph_defs.planned(graph, _plan, self._options)
        if outcome.is_worth_running or _must_be_compiled(outcome, self._options):
            graph_def = self._meta_graph.graph_def
            call = f"{node_name(computed[0])}/xopt"
            _take_over(
                graph_def, {name: (f"{call}:{i}", graph.outputs[i].dtype) for i, name in enumerate(computed)}
            )
            graph_def.node.append(call_node(call, as_callee(outcome), list(sources), graph_def.library))
        return memory_check.for_a_file(outcome.report, self._options)

    def _shared_state(self, graph: Graph, beside: Sequence[str], elsewhere: Sequence[str]) -> Node | None:
        """An op that would run twice in one run, or start its sequence again, if two cones had a copy."""

        def among(tensors: Sequence[str], nodes: Sequence[Node]) -> list[Node]:
            names = set(self._ancestors(tensors)) if nodes else set()
            inlined = tuple(f"{name}/" for name in names if self.is_call(name))
            return [n for n in nodes if n.origin.name in names or n.origin.name.startswith(inlined)]

        def is_seeded(node: Node) -> bool:
            nested = (inner for sub in node.subgraphs for g in sub.walk() for inner in g.nodes)
            return any(has_sequence(n.op, n.attrs) for n in (node, *nested))

        acting = [node for node in graph.nodes if not is_repeatable(node)]
        return next(iter(among(beside, acting) + among(elsewhere, list(filter(is_seeded, acting)))), None)

    def _is_source(self, name: str) -> bool:
        return name in self._fed or self._nodes[name].op in _SOURCES

    def _ancestors(self, tensors: Sequence[str]) -> list[str]:
        found: dict[str, None] = {}
        pending = [node_name(name) for name in tensors]
        while pending:
            if (name := pending.pop()) not in self._nodes:
                raise ValueError(f"{name!r} is needed, and is not in the graph")
            if name not in found and not self._is_source(name):
                pending += map(node_name, self._nodes[name].input)
            found[name] = None
        return sorted(found)

    def _type_of(self, tensor: str) -> TensorType | None:
        """For a source. A variable of the older kind is passed by value."""
        node = self._nodes.get(node_name(tensor))
        if node is None or not self._is_source(node.name):
            return None
        if "Table" in node.op:
            return TensorType(DType("resource"), ())
        dtype = attributes.dtype_from(next(node.attr[key].type for key in ("dtype", "T") if key in node.attr))
        recorded = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
        shape = node.attr["shape"].shape if "shape" in node.attr else next(iter(recorded), None)
        type = TensorType(dtype, None if shape is None else attributes.decode_shape(shape))
        return TensorType(DType("resource"), (), type) if node.op == "VarHandleOp" else type


def _plan(graph: Graph, options: Options) -> pipeline.Outcome:
    return pipeline.optimize(graph, options, is_stored=True, tuner=tuner_for(options, graph))


def _must_be_compiled(outcome: pipeline.Outcome, options: Options) -> bool:
    """A limit that was checked for XLA holds only if XLA runs the function."""
    return bool(options.memory_limit) and outcome.is_compiled


def _gradient_entries(stored: Stored) -> list[Entry]:
    def entry(kind: Entry.Kind, message: str) -> Entry:
        return Entry(kind=kind, pass_name="gradient", message=message)

    if stored.backward:
        report = stored.backward.outcome.report
        if doubts := warnings_in(report):
            return [entry(Entry.WARNING, f"in the stored gradient, {message}") for message in doubts]
        peak = format_size(report.peak_bytes_after)
        return [entry(Entry.REWRITTEN, f"stored a rewritten gradient, with a peak of {peak}")]
    if stored.obstacle in ("", NOT_ASKED):
        return []
    advice = "If the model is only to be served, pass --store_gradients=false"
    return [entry(Entry.WARNING, f"no gradient is stored for fine-tuning: {stored.obstacle}. {advice}")]


def _by_tensor(meta_graph: Any, shapes: graph_defs.Shapes) -> graph_defs.Shapes:
    """An input may be given by its key in the signatures, or by its tensor's name."""
    known = defaultdict(list)
    for signature in served(meta_graph).values():
        for key, info in signature.inputs.items():
            known[key].append(info.name)
    nodes = {node.name for node in meta_graph.graph_def.node}
    for name in shapes:
        if known and name not in known and node_name(name) not in nodes:
            raise ValueError(
                f"{name!r} is not an input of any signature; did you mean {nearest(name, known)!r}?"
            )
    return {tensor: dims for name, dims in shapes.items() for tensor in known.get(name, [name])}


def _declared_types(function: Any) -> list[TensorType]:
    listed = function.attr["_input_shapes"].list.shape if "_input_shapes" in function.attr else ()
    types = []
    for index, arg in enumerate(function.signature.input_arg):
        attrs = function.arg_attr[index].attr if index in function.arg_attr else {}
        shapes = (
            attrs["_output_shapes"].list.shape if "_output_shapes" in attrs else listed[index : index + 1]
        )
        shape = attributes.decode_shape(shapes[0]) if shapes else None
        types.append(TensorType(attributes.dtype_from(arg.type), shape))
    return types


def _take_over(graph_def: Any, replacements: Mapping[str, tuple[str, DType]]) -> None:
    """Gives these tensors' names to others. The old nodes stay, under new names, for whatever reads them."""
    ports: dict[str, dict[int, tuple[str, DType]]] = defaultdict(dict)
    for tensor, replacement in replacements.items():
        ports[node_name(tensor)][int(tensor.partition(":")[2])] = replacement
    for node in graph_def.node:
        node.input[:] = [
            name.replace(node_name(name), f"{node_name(name)}/original", 1)
            if node_name(name) in ports
            else name
            for name in node.input
        ]
        node.name += "/original" * (node.name in ports)
    for name, given in ports.items():
        inputs, dtypes = zip(*(given.get(port, given[max(given)]) for port in range(max(given) + 1)))
        alias = graph_def.node.add(name=name, op="IdentityN" if len(inputs) > 1 else "Identity", input=inputs)
        attributes.encode(dtypes if len(inputs) > 1 else dtypes[0], alias.attr["T"])
