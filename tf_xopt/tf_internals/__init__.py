"""Every use of TensorFlow's private modules is in this package. They are the same from 2.19 to 2.22."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism import function_type
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.eager import backprop_util, context, execute, record
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    function_context,
    function_type_utils,
    polymorphic_function,
)
from tensorflow.python.framework import auto_control_deps_utils, func_graph, kernels, op_def_registry, ops
from tensorflow.python.ops import (
    control_flow_util,
    handle_data_util,
    resource_variable_ops,
    script_ops,
)
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import tf_decorator

TENSORFLOW = tuple(map(int, tf.__version__.split(".")[:2]))  # the release

Tensor = Any
Concrete = Any  # a ConcreteFunction
Call = Callable[[list[Tensor], list[Tensor]], Any]  # from flat arguments and captures to structured results

Function: Any = polymorphic_function.Function
ConcreteFunction: Any = concrete_function.ConcreteFunction
EagerTensor: Any = ops.EagerTensor
SavedModel: Any = saved_model_pb2.SavedModel
shape_tuple = EagerTensor._shape_tuple
stock_call = ConcreteFunction._call_flat
decorate = tf_decorator.make_decorator
stop_recording = record.stop_recording
is_differentiable = backprop_util.IsTrainable
is_saving = save_context.in_save_context

# --- Ops


def is_inexact(dtype: tf.DType) -> bool:
    return bool(dtype.is_floating or dtype.is_complex)


def op_def(op: str) -> Any:
    return op_def_registry.get(op)


def has_xla_kernel(op: str) -> bool:
    _load_xla_kernels()
    return any(k.device_type == "XLA_CPU_JIT" for k in kernels.get_registered_kernels_for_op(op).kernel)


@functools.cache
def _load_xla_kernels() -> None:
    """They are registered when something is first compiled."""
    with context.eager_mode(), tf.device("/CPU:0"):
        call_raw(build_function("start_xla", [], lambda inputs: ([tf.constant(0)], []), True), [])


def run_kernel(
    op: str, arrays: Sequence[Any], attrs: Mapping[str, Any], results: int
) -> tuple[np.ndarray, ...]:
    with context.eager_mode(), tf.device("/CPU:0"), stop_recording():
        flat_attrs = tuple(item for pair in attrs.items() for item in pair)
        inputs = [tf.constant(array) for array in arrays]
        outputs = execute.execute(op.encode(), results, inputs, flat_attrs, context.context())
        return tuple(np.asarray(output.numpy()) for output in outputs)


class Callback:
    """A function of eager tensors that `EagerPyFunc` ops can call by its token, while this object lives."""

    def __init__(self, function: Callable[..., Any], dtypes: Sequence[tf.DType]) -> None:
        self._registered = script_ops.EagerFunc(function, dtypes, is_grad_func=False)
        self.token: str = script_ops._py_funcs.insert(self._registered)


# --- Where we are


def enclosing_graphs() -> Iterator[Any]:
    """The function graphs that are being traced, innermost first."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while isinstance(graph, func_graph.FuncGraph):
        yield graph
        graph = graph.outer_graph


def is_being_compiled() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def saves_custom_gradients() -> bool:
    """While saving."""
    return bool(save_context.get_save_options().experimental_custom_gradients)


def eager_call_context() -> Any:
    """What decides an eager call's trace, besides its arguments."""
    return function_context.make_function_context().context


# --- Traced functions


def settings_of(function: Any) -> dict[str, Any]:
    """The arguments that a `tf.function` was made with."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "reduce_retracing": function._reduce_retracing,
        "experimental_autograph_options": function._experimental_autograph_options,
        "experimental_attributes": function._attributes,
        "jit_compile": function._jit_compile,
    }


def compile_setting(concrete: Concrete) -> bool | None:
    attr = concrete._attrs.get("_XlaMustCompile")
    return None if attr is None else bool(attr.b)


def is_from_python(concrete: Concrete) -> bool:
    """Whether the function was traced from Python, as opposed to derived by TensorFlow for a gradient."""
    return concrete._garbage_collector is not None


def flat_outputs(concrete: Concrete) -> list[Tensor]:
    """Without those that differentiating the function has added to its graph."""
    return list(concrete.graph.outputs[: len(concrete.function_type.flat_outputs)])


def flat_arguments(function: Any, concrete: Concrete, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that a call would pass, captures included. Specs become placeholders."""

    def stand_in(item: Any) -> Any:
        if not isinstance(item, tf.TypeSpec):
            return item
        parts = tf.nest.flatten(item, expand_composites=True)
        placeholders = [tf.compat.v1.placeholder(part.dtype, part.shape) for part in parts]
        return tf.nest.pack_sequence_as(item, placeholders, expand_composites=True)

    leaves = tf.nest.flatten((args, kwargs))
    if not leaves or any(isinstance(leaf, resource_variable_ops.VariableSpec) for leaf in leaves):
        return list(concrete.graph.inputs)
    has_specs = any(isinstance(leaf, tf.TypeSpec) for leaf in leaves)
    with func_graph.FuncGraph("arguments").as_default() if has_specs else contextlib.nullcontext():
        args, kwargs = tf.nest.map_structure(stand_in, (args, kwargs)) if has_specs else (args, kwargs)
        bound = function_type_utils.canonicalize_function_inputs(
            args, kwargs, function._function_type, function._default_values, function._is_pure
        )
        bound = concrete.function_type.bind(*bound.args, **bound.kwargs)
        return [*concrete.function_type.unpack_inputs(bound), *concrete.captured_inputs]


def variable_type(handle: Tensor) -> tuple[Any, Any] | None:
    """The dtype enum and shape proto of the variable behind a handle."""
    data = handle_data_util.get_resource_handle_data(handle)
    return (data.shape_and_type[0].dtype, data.shape_and_type[0].shape) if data.shape_and_type else None


def eager_handles(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """By position."""
    return {i: t for i, t in enumerate(tensors) if t.dtype == tf.resource and isinstance(t, EagerTensor)}


def nested_graphs(graph: Any) -> dict[str, Any]:
    """The Python graphs of the functions that a graph calls, by name, where they still exist."""
    found, pending = {}, list(graph._functions.values())
    while pending:
        function = pending.pop()
        name = tf.compat.as_str(function.name)
        if name not in found:
            found[name] = getattr(function, "_cached_graph", None)
            pending += getattr(function, "children", ())
    return found


def note_traced_names(graph: Any, library: Any) -> None:
    """Gives each node that a function has renamed its traced name, in the debugging information.

    A function numbers a node whose name one of its results has taken, as differentiating it brings about.
    """
    graphs = nested_graphs(graph)
    for function in library.function:
        if traced := graphs.get(function.signature.name):
            parameters = {tensor.op for tensor in traced.inputs}
            for node, op in zip(
                function.node_def, (op for op in traced.get_operations() if op not in parameters)
            ):
                if node.name != op.name and node.name.startswith(f"{op.name}_"):
                    node.experimental_debug_info.original_node_names[:] = [op.name]


def note_call(concrete: Concrete) -> None:
    """Tells tapes and the enclosing graph what a stock call would."""
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function and not concrete.graph.saveable:
        graph.mark_as_unsaveable(concrete.graph.saving_errors)
    if record.could_possibly_record() or hasattr(graph, "watch_variable"):
        for variable in concrete.graph.variables:
            resource_variable_ops.variable_accessed(variable)


def has_live_captures(concrete: Concrete) -> bool:
    """Whether the trace depends on values that are looked up again at each call."""
    return bool(concrete.graph.function_captures.by_ref_external)


def call_flat(concrete: Concrete, inputs: list[Tensor]) -> Any:
    return concrete._call_flat(inputs, concrete.captured_inputs)


def replace_call(concrete: Concrete, call: Call) -> None:
    concrete._call_flat = lambda tensor_inputs, captured_inputs: call(tensor_inputs, captured_inputs)


def compiler_ir(concrete: Concrete, is_compiled: bool, args: Any, kwargs: Any) -> Any:
    holder = types.SimpleNamespace(_jit_compile=is_compiled, get_concrete_function=lambda *_, **__: concrete)
    return Function.experimental_get_compiler_ir(holder, *args, **kwargs)


# --- New functions


def build_function(
    name: str,
    like: Sequence[tuple[tf.TensorSpec, Tensor | None]],
    body: Callable[[list[Tensor]], tuple[Sequence[Tensor], Sequence[Any]]],
    is_compiled: bool,
    twin_of: Concrete | None = None,
    digest: str = "",
    is_inlined: bool = True,
) -> Concrete:
    """A function of flat tensors, with no automatic control edges. `body` returns outputs and ops to run.

    Each parameter has a spec and, for a handle, a tensor that it resembles. A twin takes the other
    function's structured signature and captures. Functions with one `digest` must be equal, and are one
    to the runtime. A compiled function is never inlined into its caller.
    """
    with tf.init_scope(), stop_recording():
        graph = func_graph.FuncGraph(name)
        with graph.as_default(), tf.device(None):
            for spec, model in like:
                graph.inputs.append(tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name))
                if model is not None and spec.dtype in (tf.resource, tf.variant):
                    handle_data_util.copy_handle_data(model, graph.inputs[-1])
            outputs, effects = body(list(graph.inputs))
            with tf.control_dependencies(effects):
                graph.outputs = [tf.identity(output) for output in outputs]
            graph.control_outputs = list(effects)
        graph.structured_outputs, graph.variables = list(graph.outputs), list(graph._watched_variables)
        attrs = {"_XlaMustCompile": True} if is_compiled else {}
        attrs |= {"_noinline": True} if is_compiled or not is_inlined else {}
        if twin_of is not None:
            return _twin(graph, twin_of, attrs)
        flat_type = function_type_utils.derive_from_graph(graph)
        if not digest:
            return ConcreteFunction.from_func_graph(graph, flat_type, attrs)
        # Loading a saved function takes a last number off its name.
        atomic = atomic_function.from_func_graph(f"__inference_{name}_{digest}_0", graph, attrs, flat_type)
        return ConcreteFunction(atomic)


@contextlib.contextmanager
def standing_for(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """In the function that is being built, a use of each pair's outer tensor gets its parameter."""
    captures = tf.compat.v1.get_default_graph().function_captures
    for external, parameter in pairs:
        captures.add_or_replace(id(external), external, parameter, is_by_ref=False)
    yield
    for external, _ in pairs:
        captures.pop(id(external), is_by_ref=False)


def _twin(graph: Any, other: Concrete, attrs: Mapping[str, Any]) -> Concrete:
    model = other.graph
    counterparts = {id(old): new for old, new in zip(model.inputs, graph.inputs)}
    for external, internal in model.captures:
        graph.function_captures.add_or_replace(
            id(external), external, counterparts[id(internal)], is_by_ref=False
        )
    for old, new in zip(model.inputs, graph.inputs):
        if "_user_specified_name" in old.op.node_def.attr:
            new.op._set_attr("_user_specified_name", old.op.node_def.attr["_user_specified_name"])
    graph.variables, graph.structured_input_signature = model.variables, model.structured_input_signature
    graph.structured_outputs = other.function_type.pack_output(graph.outputs)
    graph.collective_manager_ids_used = getattr(model, "collective_manager_ids_used", [])
    twin = ConcreteFunction.from_func_graph(graph, other.function_type, attrs)
    twin._captured_inputs = other._captured_inputs
    twin._arg_keywords, twin._num_positional_args = other._arg_keywords, other._num_positional_args
    return twin


def define_functions(function_defs: Sequence[Any], borrowed: Iterable[str], lender: Concrete | None) -> None:
    """Makes new functions, and some that another function calls, known to the graph that is being built.

    Importing a library would tell only the graph, and not the runtime that is to call it.
    """
    graph, known = tf.compat.v1.get_default_graph(), lender.graph._functions if lender else {}
    handles = {name: known[name] for name in borrowed if name in known}
    for function_def in function_defs:  # callees come first
        # Equal functions have equal names, and the runtime keeps one while any handle to it lives.
        name, runtime = tf.compat.as_bytes(function_def.signature.name), context.context()
        callees = [handles[callee] for callee in _callees(function_def) if callee in handles]
        handle = atomic_function.AtomicFunction(name, runtime, _flat_type(function_def), callees)
        handles[function_def.signature.name] = handle
        if not runtime.has_function(name):
            runtime.add_function_def(function_def)
    for handle in handles.values():
        graph._add_function_recursive(handle)


def _callees(function_def: Any) -> list[str]:
    attrs = [attr for node in function_def.node_def for attr in node.attr.values()]
    named = (function.name for attr in attrs for function in (attr.func, *attr.list.func))
    return list(dict.fromkeys([*named, *(node.op for node in function_def.node_def)]))


def _flat_type(function_def: Any) -> Any:
    signature = function_def.signature
    parameters = [
        function_type.Parameter(
            a.name, function_type.Parameter.POSITIONAL_ONLY, False, tf.TensorSpec(None, a.type)
        )
        for a in signature.input_arg
    ]
    results = trace_type.from_value(tuple(tf.TensorSpec(None, a.type) for a in signature.output_arg))
    return function_type.FunctionType(parameters, return_annotation=results)


def call_raw(concrete: Concrete, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Calls with flat tensors, unseen by tapes."""
    return list(concrete._inference_function.call_flat(*inputs) or ())


def call_on_this_thread(concrete: Concrete, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Like an eager `call_raw`. It needs no other thread, except for a branch or a lowered loop."""
    with stop_recording():
        dtypes = [output.dtype for output in flat_outputs(concrete)]
        return list(tf.raw_ops.StatefulPartitionedCall(args=inputs, Tout=dtypes, f=concrete) or ())


def mark_as_writing(call: Any) -> None:
    """Has automatic control edges order a call as if it wrote every variable that it is given."""
    ops.set_int_list_attr(call, auto_control_deps_utils.READ_ONLY_RESOURCE_INPUTS_ATTR, [])


def call_stock_flat(concrete: Concrete, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Calls with flat tensors, leaving gradients to TensorFlow."""
    results = stock_call(concrete, [], list(inputs))
    return [t for t in tf.nest.flatten(results, expand_composites=True) if t is not None]
