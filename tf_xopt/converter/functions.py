"""Puts a rewritten graph, and its gradient, in place of a function of a MetaGraph's library."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_xopt.autodiff.stored import FIRST_ORDER_ONLY, Backward, From, NoGradientError, Stored
from tf_xopt.autodiff.traces import Traced
from tf_xopt.graph import attributes
from tf_xopt.graph.attributes import Literal, ShapeAttr
from tf_xopt.graph.exporter import add_function, call_node
from tf_xopt.graph.ir import MUST_COMPILE, Graph
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import map_subgraphs
from tf_xopt.graph.steering import CUSTOM_GRADIENT
from tf_xopt.graph.types import RESOURCE, DType, TensorType
from tf_xopt.pipeline import Outcome
from tf_xopt.runtime.source import Source, spec_of
from tf_xopt.tf_internals import loading


def as_callee(outcome: Outcome) -> Graph:
    return replace(
        outcome.graph, attrs={MUST_COMPILE: True, "_noinline": True} if outcome.is_compiled else {}
    )


class Library:
    def __init__(self, meta_graph: Any) -> None:
        self._original = type(meta_graph)()
        self._original.CopyFrom(meta_graph)
        self._library, self._objects = meta_graph.graph_def.library, meta_graph.object_graph_def

    @functools.cached_property
    def _loaded(self) -> loading.Functions | str:
        try:
            return loading.Functions(self._original)
        except Exception as error:
            return f"tf.saved_model.load cannot read the model ({str(error).partition('. ')[0][:200]})"

    def traced(self, name: str, is_compiled: bool) -> Traced:
        """The function as it was, for its gradient."""
        if name not in self._objects.concrete_functions:
            raise NoGradientError("no saved object has the function")
        if isinstance(self._loaded, str):
            raise NoGradientError(self._loaded)
        return Traced(Source(self._loaded[name], is_compiled))

    def replace(self, name: str, stored: Stored, types: Sequence[TensorType], pins: Sequence[bool]) -> None:
        """The arguments that `pins` marks are checked against their types."""
        function = next(f for f in self._library.function if f.signature.name == name)
        self._keep_for_custom_gradients(function)
        for field in ("node_def", "ret", "control_ret"):
            function.ClearField(field)
        operands = [arg.name for arg in function.signature.input_arg]
        for i in (i for i, is_pinned in enumerate(pins) if is_pinned):
            attrs = {"T": types[i].dtype, "shape": ShapeAttr.of(types[i].shape)}
            operands[i] = _add(function, f"xopt_shape_{i}", "EnsureShape", [operands[i]], attrs)
        function.node_def.append(call_node("xopt", as_callee(stored.forward), operands, self._library))
        results = [f"xopt:output:{i}" for i in range(len(stored.forward.graph.outputs))]
        if stored.backward:
            results = self._with_gradient(function, stored.forward.graph, stored.backward, operands, results)
        function.ret.update((arg.name, result) for arg, result in zip(function.signature.output_arg, results))
        function.signature.control_output[:], function.control_ret["xopt"] = ["xopt"], "xopt"
        function.signature.is_stateful = True

    def _keep_for_custom_gradients(self, function: Any) -> None:
        """They name the tensors that they read, and the model loads only if some function has those."""
        name = function.signature.name
        captures = [
            n.captured_tensor for n in self._objects.nodes if n.captured_tensor.concrete_function == name
        ]
        if captures:
            self._library.function.append(function)
            self._library.function[-1].signature.name = f"xopt_original_{name}"
        for capture in captures:
            capture.concrete_function = f"xopt_original_{name}"

    def _with_gradient(
        self, function: Any, forward: Graph, backward: Backward, inputs: list[str], results: list[str]
    ) -> list[str]:
        name, gradient = function.signature.name, backward.gradient
        held = [value.type.holds if value.dtype == RESOURCE else value.type for value in forward.parameters]

        @functools.cache
        def value(i: int) -> str:
            if forward.parameters[i].dtype != RESOURCE:
                return _add(
                    function, f"xopt_value_{i}", "Identity", [inputs[i]], {"T": forward.parameters[i].dtype}
                )
            attrs = {"dtype": _known(held[i]).dtype, "_output_shapes": (ShapeAttr.of(_known(held[i]).shape),)}
            return _add(function, f"xopt_value_{i}", "ReadVariableOp", [inputs[i]], attrs, "value")

        def captured(kind: From, i: int) -> int:
            """The number of a saved object."""
            if kind is From.CAPTURE:
                assert not isinstance(self._loaded, str)
                return self._loaded.object_behind(gradient.source.concrete.captured_inputs[i])
            if kind is From.INPUT and forward.parameters[i].dtype == RESOURCE:
                return int(self._objects.concrete_functions[name].bound_inputs[i - len(inputs)])
            if kind is From.SAVED:
                tensor = _add(
                    function, f"xopt_saved_{i}", "StopGradient", [results[i]], {"T": forward.outputs[i].dtype}
                )
            else:
                tensor = value(i)
            saved = self._objects.nodes.add().captured_tensor
            saved.name, saved.concrete_function = f"{tensor.partition(':')[0]}:0", name
            return len(self._objects.nodes) - 1

        types = [
            *(forward.outputs[i].type for i in gradient.flowing),
            *(_known(held[i]) for i in gradient.connected),
        ]
        graph = self._pullback(f"{name}_gradient", backward, types)
        found = gradient.by_input(gradient.source.concrete.graph.outputs)
        structure = [*[None] * len(gradient.flowing), *(found[i] for i in gradient.connected)]
        bound = [captured(*each) for each in backward.operands if each[0] is not From.UPSTREAM]
        attrs = {"T": tuple(t.dtype for t in types), CUSTOM_GRADIENT: self._register(graph, structure, bound)}
        links = [*(results[i] for i in gradient.flowing), *map(value, gradient.connected)]
        if links:
            _add(function, "xopt_gradient", "IdentityN", links, attrs)
        linked = {i: f"xopt_gradient:output:{port}" for port, i in enumerate(gradient.flowing)}
        return [linked.get(i, result) for i, result in enumerate(results)]

    def _pullback(self, name: str, backward: Backward, types: Sequence[TensorType]) -> Graph:
        """Takes a gradient of each of these types, of which it reads the first, and then what it captures."""
        builder, callee = Builder(), _anonymous(as_callee(backward.outcome))
        upstream = [builder.parameter(type) for type in types]
        operands = [
            upstream[i] if kind is From.UPSTREAM else builder.parameter(parameter.type)
            for (kind, i), parameter in zip(backward.operands, callee.parameters)
        ]
        results = [value.type for value in callee.outputs]
        call = builder.add(
            "PartitionedCall",
            operands,
            results,
            f=callee,
            Tout=tuple(t.dtype for t in results),
            **callee.attrs,
        )
        outputs = list(call.outputs)
        if backward.is_first_order:
            found, given = ([x for x in xs if x.dtype.is_inexact] for xs in (outputs, operands))
            types = [x.type for x in (*found, *given)]
            refusal = _refusal(f"{name}_again", types, len(found))
            structure = [*[None] * len(found), *(spec_of(x.type) for x in given)]
            attrs = {CUSTOM_GRADIENT: self._register(refusal, structure, [])}
            linked = dict(zip(found, builder.add("IdentityN", [*found, *given], types, **attrs).outputs))
            outputs = [linked.get(x, x) for x in outputs]
        return builder.finish(name, outputs, [] if call.is_pure else [call])

    def _register(self, graph: Graph, results: Any, bound: Sequence[int]) -> bytes:
        """Stores a gradient function, whose last parameters are these saved objects. Returns its op type."""
        # A fingerprint is only computed if the names of saved functions end in a number.
        name = f"{add_function(graph, self._library)}_{len(self._objects.concrete_functions)}"
        self._library.function[-1].signature.name = name
        self._library.registered_gradients.add(
            gradient_func=name, registered_op_type=f"CustomGradient-{name}"
        )
        arguments = [spec_of(x.type) for x in graph.parameters[: len(graph.parameters) - len(bound)]]
        loading.describe(saved := self._objects.concrete_functions[name], arguments, results)
        saved.bound_inputs[:] = bound
        return f"CustomGradient-{name}".encode()


def _refusal(name: str, types: Sequence[TensorType], skipped: int) -> Graph:
    """A gradient for all but the first few of these, which fails when it runs. XLA drops assertions."""
    builder = Builder()
    given = [builder.parameter(type) for type in types]
    message = builder.literal(Literal(proto=tf.make_tensor_proto(FIRST_ORDER_ONLY)))
    number = builder.add("StringToNumber", [message], [TensorType(DType("float32"), ())]).output
    return builder.finish(
        name,
        [builder.add("Mul", [x, builder.cast(number, x.dtype)], [x.type]).output for x in given[skipped:]],
    )


def _anonymous(graph: Graph) -> Graph:
    """Without the serial numbers that tracing puts in names, which differ from run to run."""
    return replace(
        map_subgraphs(graph, lambda _, inner: _anonymous(inner)), name=re.sub(r"_\d+", "", graph.name)
    )


def _known(type: TensorType | None) -> TensorType:
    assert type is not None
    return type


def _add(
    function: Any, name: str, op: str, inputs: list[str], attrs: dict[str, Any], port: str = "output"
) -> str:
    """Returns the new node's first result."""
    node = function.node_def.add(name=name, op=op, input=inputs)
    for key, attr in attrs.items():
        attributes.encode(attr, node.attr[key])
    return f"{name}:{port}:0"
