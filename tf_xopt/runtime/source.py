"""A traced function as input to the pipeline, and the pipeline's output as a function again."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_xopt import pipeline, tf_internals
from tf_xopt.graph import attributes, registry
from tf_xopt.graph.exporter import Exported, export, without_parameters
from tf_xopt.graph.extents import Bounded
from tf_xopt.graph.importer import Argument, Importer, node_name
from tf_xopt.graph.ir import Graph, post_order
from tf_xopt.graph.subgraphs import for_xla
from tf_xopt.graph.types import DType, TensorType, known_dims, refined, shape_from
from tf_xopt.rules.exchanges import has_exchanges
from tf_xopt.rules.state import has_sequence
from tf_xopt.runtime.source_lines import SourceLines
from tf_xopt.runtime.spread.copies import for_worker
from tf_xopt.runtime.spread.digests import digest
from tf_xopt.runtime.spread.replicas import Replicas
from tf_xopt.tf_internals import Concrete, Tensor

# On a seeded op, the function that it is from: both branches of a `cond` give their ops the same names.
DRAWN_IN = "_xopt_drawn_in"


def type_of(tensor: Tensor) -> TensorType:
    shape = None if tensor.shape.rank is None else shape_from(tensor.shape.as_list())
    return TensorType(DType(tensor.dtype.name), shape)


class UnreadableError(ValueError):
    """TensorFlow traced a graph that we cannot import."""


class Source:
    """A concrete function's graph as it was traced, and the replicas that run it if there are any."""

    def __init__(
        self,
        concrete: Concrete,
        is_compiled: bool,
        unknown_dim: int = 0,
        has_one_plan: bool = True,
        replicas: Replicas | None = None,
    ) -> None:
        self.concrete, self.is_compiled, self.replicas = concrete, is_compiled, replicas
        self._graph_def = concrete.graph.as_graph_def(add_shapes=True)
        tf_internals.note_traced_names(concrete.graph, self._graph_def.library)
        self._effects = [op.name for op in concrete.graph.control_outputs]
        self._mark_draws(must_run=not has_one_plan and not is_compiled)
        self._importer = Importer(self._graph_def.library, SourceLines(concrete).locate, unknown_dim)

    def _mark_draws(self, must_run: bool) -> None:
        """A plan whose shapes rule out all uses of a draw must still make it, if another plan goes on."""
        if must_run:
            results = [tensor.name for tensor in tf_internals.flat_outputs(self.concrete)]
            self._effects += [n.name for n in _draws_for(self._graph_def.node, [*results, *self._effects])]
        for function in self._graph_def.library.function:
            for node in _draws_for(
                function.node_def, [*function.ret.values(), *function.control_ret.values()]
            ):
                node.attr[DRAWN_IN].s = function.signature.name.encode()
                if must_run:
                    function.control_ret[node.name] = node.name

    def arguments(
        self,
        inputs: Sequence[Tensor],
        contents: Mapping[int, np.ndarray],
        bounds: Mapping[int, Bounded] | None = None,
    ) -> list[Argument]:
        """What the trace knew of its parameters, with these tensors' shapes and some of their values."""
        arguments = []
        for position, (placeholder, tensor) in enumerate(zip(self.concrete.graph.inputs, inputs)):
            traced = type_of(placeholder)
            if traced.dtype.is_plain or traced.dtype == "string":
                type = TensorType(traced.dtype, refined(traced.shape, type_of(tensor).shape))
                if bounds and position in bounds and type.shape:
                    type = type._replace(shape=(bounds[position], *type.shape[1:]))
            else:
                held = tf_internals.variable_type(placeholder) if traced.dtype == "resource" else None
                holds = held and TensorType(attributes.dtype_from(held[0]), attributes.decode_shape(held[1]))
                type = traced._replace(holds=holds)
            arguments.append(Argument(type, contents.get(position)))
        return arguments

    def has_any_of(self, ops: Container[str]) -> bool:
        bodies = (self._graph_def.node, *(function.node_def for function in self._graph_def.library.function))
        return any(node.op in ops for body in bodies for node in body)

    @functools.cached_property
    def calls_uncompilable_op(self) -> bool:
        """Whether a branch, loop or call holds an op that XLA has no kernel for."""
        ops = {node.op for function in self._graph_def.library.function for node in function.node_def}
        return any(registry.signature(op) and not registry.has_xla_kernel(op) for op in ops)

    def graph(self, arguments: Sequence[Argument]) -> Graph:
        traced = self.concrete.graph
        try:
            return self._importer.function_graph(
                traced.name,
                self._graph_def.node,
                [(tensor.op.name, argument) for tensor, argument in zip(traced.inputs, arguments)],
                [tensor.name for tensor in tf_internals.flat_outputs(self.concrete)],
                self._effects,
                self.is_compiled,
            )
        except Exception as error:
            raise UnreadableError(f"the graph cannot be read ({error}), so it is not rewritten") from error

    def function(
        self,
        outcome: pipeline.Outcome,
        is_twin: bool = False,
        is_alone: bool = False,
        plan: Graph | None = None,
    ) -> Concrete:
        """With `is_alone`, it must run on the caller's thread. `plan` is what its graph is a form of."""
        graph = outcome.graph
        if self.replicas and has_exchanges(graph):
            graph = for_worker(graph, self.replicas, digest(plan or graph), is_alone)
        return runnable(graph, outcome.is_compiled, self.concrete, is_twin)


def _draws_for(nodes: Sequence[Any], results: Sequence[str]) -> list[Any]:
    """Of these NodeDefs, the seeded ops that the results need."""

    def seeds(node: Any) -> dict[str, int]:
        return {key: node.attr[key].i for key in ("seed", "seed2") if key in node.attr}

    draws = [node for node in nodes if has_sequence(node.op, seeds(node))]
    if not draws:
        return []
    inputs = {node.name: node.input for node in nodes}
    needed = set(post_order(map(node_name, results), lambda name: map(node_name, inputs.get(name, ()))))
    return [node for node in draws if node.name in needed]


def runnable(
    graph: Graph,
    is_compiled: bool,
    original: Concrete | None = None,
    is_twin: bool = False,
    lender: Concrete | None = None,
    like: Sequence[Tensor | None] = (),
) -> Concrete:
    """A graph as a function of flat tensors. Its first parameters resemble `like`, or the original's.

    The functions that it names without holding them are the lender's, or else the original's.
    """
    exported = export(for_xla(graph) if is_compiled else graph)
    originals = original.graph.inputs if original else like

    def body(inputs: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
        tf_internals.define_functions(
            exported.graph_def.library.function, _functions_named(graph), lender or original
        )
        exported.graph_def.ClearField("library")
        outputs, effects = _splice(exported, inputs)
        for tensor, value in zip(outputs, graph.outputs):
            tensor.set_shape(known_dims(value.type.shape))
        return outputs, effects

    parameters = [
        (spec_of(value.type, value.node.name), originals[i] if i < len(originals) else None)
        for i, value in enumerate(graph.parameters)
    ]
    name = _digest(exported, graph) if is_compiled and not is_twin else ""
    twin_of = original if is_twin else None
    return tf_internals.build_function(graph.name, parameters, body, is_compiled, twin_of, name)


def _digest(exported: Exported, graph: Graph) -> str:
    """XLA keeps its code for good, by name. So a plan that is made again must have its old name."""
    hashed = hashlib.sha256(exported.graph_def.SerializeToString(deterministic=True))
    types = [(str(value.type), str(value.type.holds)) for value in (*graph.parameters, *graph.outputs)]
    hashed.update(repr((types, exported.parameters, exported.outputs, exported.effects)).encode())
    return hashed.hexdigest()[:24]


def _functions_named(graph: Graph) -> list[str]:
    """The functions that the graph calls without our having imported them."""
    nodes = [node for inner in graph.walk() for node in inner.nodes if not node.is_pure]
    items = [
        item for node in nodes for a in node.attrs.values() for item in (a if type(a) is tuple else (a,))
    ]
    return [
        *(item.name for item in items if isinstance(item, attributes.FunctionRef)),
        *(node.op for node in nodes),
    ]


def spec_of(type: TensorType, name: str = "") -> tf.TensorSpec:
    return tf.TensorSpec(known_dims(type.shape), str(type.dtype), name or None)


def _splice(exported: Exported, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Any]]:
    """Adds a GraphDef to the current graph, with these tensors in place of its placeholders."""
    nodes, fed = exported.graph_def.node, dict(zip(exported.parameters, inputs))
    placeholders = {name.partition(":")[0]: tensor.op for name, tensor in fed.items()}
    without_parameters(exported)
    wanted = [
        name
        for name in (*exported.outputs, *exported.effects)
        if name not in fed and name not in placeholders
    ]
    used = {name for node in nodes for name in node.input}
    input_map = {name: tensor for name, tensor in fed.items() if name.partition(":")[0] in used}
    try:
        imported = tf.graph_util.import_graph_def(exported.graph_def, input_map, wanted, name="xopt")
    except ValueError as error:  # sizes that the trace left open do not suit an op
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
    found = {**placeholders, **fed, **dict(zip(wanted, imported or ()))}
    return [found[name] for name in exported.outputs], [
        found[n] for n in exported.effects if n not in placeholders
    ]
