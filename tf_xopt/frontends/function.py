"""`tf_xopt.function`: a `tf.function` whose graph is rewritten before it runs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.frontends import dispatch
from tf_xopt.frontends.dispatch import Dispatcher
from tf_xopt.frontends.refusals import raising_refusals
from tf_xopt.frontends.shortcuts import Shortcuts
from tf_xopt.options import FIELDS, from_keywords, nearest, overlay, with_environment
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.report import Report
from tf_xopt.runtime.spread.calls import INSIDE_RUN, calling_on
from tf_xopt.runtime.spread.replicas import Replicas, replicas_of
from tf_xopt.tf_internals import Concrete, interception

_TRACING_ARGUMENTS = (
    "input_signature", "autograph", "reduce_retracing", "experimental_implements",
    "experimental_autograph_options", "experimental_attributes",
)  # fmt: skip
_OLDER_NAMES = {"experimental_compile": "jit_compile", "experimental_relax_shapes": "reduce_retracing"}
_DISPATCHER = "_xopt_dispatcher"


def function(
    func: Callable[..., Any] | None = None,
    input_signature: Any = None,
    *,
    strategy: Any = None,
    **keywords: Any,
) -> Any:
    """Use in place of `tf.function(jit_compile=True)`, as a decorator or around something callable.

    Args:
        func: A Python function or method, a `tf.function` or a concrete function. Around a
            `tf.function`, the arguments that it was made with carry over.
        input_signature: As for `tf.function`.
        strategy: A `MirroredStrategy` or a `MultiWorkerMirroredStrategy`, over whose replicas the loops of
            each call are spread. Call the function outside `strategy.run`, with the whole inputs.
        **keywords: tf_xopt's options, such as `memory_limit="1GB"`, and `tf.function`'s own arguments.

    Returns:
        A `tf.function` with one more method, `explain`; or a decorator, if `func` is not given.
    """
    keywords.pop("experimental_follow_type_hints", None)  # TensorFlow ignores it too
    keywords = {_OLDER_NAMES.get(name, name): value for name, value in keywords.items() if value is not None}
    for name in keywords:
        if name not in FIELDS and name not in _TRACING_ARGUMENTS:
            meant = nearest(name, [*FIELDS, *_TRACING_ARGUMENTS, "strategy"])
            raise TypeError(f"unknown option {name!r}; did you mean {meant!r}?")
    options = from_keywords({name: value for name, value in keywords.items() if name in FIELDS})
    tracing = {name: value for name, value in keywords.items() if name not in FIELDS}
    if input_signature is not None:
        tracing["input_signature"] = input_signature
    replicas = None if strategy is None else replicas_of(strategy)
    wrap = functools.partial(_wrap, options=options, tracing=tracing, replicas=replicas)
    return wrap if func is None else wrap(func)


def _wrap(func: Any, options: Options, tracing: dict[str, Any], replicas: Replicas | None = None) -> Any:
    if not callable(func):
        raise TypeError(
            f"tf_xopt.function needs something callable, not {func!r}; options are given by keyword"
        )
    inherited: dict[str, Any] = {}
    if isinstance(func, XoptFunction):
        inherited, options = tf_internals.settings_of(func), overlay(func.options, options)
        inherited["jit_compile"], replicas, func = None, replicas or func.replicas, func.python_function
    elif isinstance(func, tf_internals.Function):
        inherited, func = tf_internals.settings_of(func), func.python_function
    elif isinstance(func, tf_internals.ConcreteFunction):
        inherited, func = _calling(func)
    options = overlay(Options(jit_compile=inherited.pop("jit_compile", None)), options)
    wrapped = XoptFunction(func, getattr(func, "__name__", "function"), **{**inherited, **tracing})
    wrapped.options, wrapped.replicas = options, replicas
    return tf_internals.decorate(func, wrapped, decorator_name="tf_xopt.function")


def _calling(concrete: Concrete) -> tuple[dict[str, Any], Callable[..., Any]]:
    """A Python function that calls a concrete one, and the `tf.function` arguments that suit it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return concrete(*args, **kwargs)

    call.__name__ = concrete.graph.name
    settings: dict[str, Any] = {"jit_compile": tf_internals.compile_setting(concrete), "autograph": False}
    positional, named = concrete.structured_input_signature or ((), {"": None})
    if not named and all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(positional)):
        parameters = [inspect.Parameter(p.name, p.kind) for p in concrete.function_type.parameters.values()]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        settings["input_signature"] = positional
    return settings, call


class XoptFunction(interception.ObservedFunction):
    """What `tf_xopt.function` returns."""

    options = Options()
    replicas: Replicas | None = None

    @functools.cached_property
    def _shortcuts(self) -> Shortcuts:
        return Shortcuts()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replicas:
            with calling_on(self.replicas):
                return self._call_function(args, kwargs)
        return self._call_function(args, kwargs)

    def _call_function(self, args: Any, kwargs: Any) -> Any:
        if tf.executing_eagerly() and not tf.config.functions_run_eagerly():
            with raising_refusals():
                return self._shortcuts.call(args, kwargs, super().__call__, self._resolve, self.count_call)
        with dispatch.noting_the_caller():
            return super().__call__(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any) -> Any:
        bound = super().__get__(instance, owner)
        if isinstance(bound, XoptFunction):
            bound.options, bound.replicas = self.options, self.replicas
        return bound

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Plans for these arguments, tensors or `tf.TensorSpec`s, and reports on it. Runs nothing."""
        dispatcher, inputs = self._traced_for(args, kwargs)
        return dispatcher.report(inputs)

    def get_concrete_function(self, /, *args: Any, **kwargs: Any) -> Concrete:
        """Its graph is the rewritten one, unless sizes are left open. Then each call is planned."""
        concrete = super().get_concrete_function(*args, **kwargs)
        dispatcher: Dispatcher = getattr(concrete, _DISPATCHER)
        if tf_internals.is_saving():
            return dispatcher.saved()
        return dispatcher.shown(concrete.graph.inputs) if dispatcher.is_plannable() else concrete

    @property
    def function_spec(self) -> Any:
        """Loading compiles a function whole if this says so, which fails if it is compiled in parts."""
        spec = super().function_spec
        if tf_internals.is_saving() and not all(map(tf_internals.compile_setting, self.saved_traces())):
            return interception.uncompiled(spec)
        return spec

    def experimental_get_compiler_ir(self, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher, inputs = self._traced_for(args, kwargs)
        is_compiled = tf_internals.settings_of(self)["jit_compile"]
        return tf_internals.compiler_ir(dispatcher.compilable(inputs), is_compiled, args, kwargs)

    def _traced_for(self, args: Any, kwargs: Any) -> tuple[Dispatcher, list[Any]]:
        concrete, inputs = self._resolve(args, kwargs)
        return getattr(concrete, _DISPATCHER), inputs

    def _resolve(self, args: Any, kwargs: Any) -> tuple[Concrete, list[Any]]:
        concrete = super().get_concrete_function(*args, **kwargs)
        return concrete, tf_internals.flat_arguments(self, concrete, args, kwargs)

    def wants_compilation(self) -> bool:
        return with_environment(self.options).jit_compile

    def tracing(self, graph: Any) -> None:
        compiled = Options(jit_compile=tf_internals.settings_of(self)["jit_compile"])
        dispatch.start_trace(graph, overlay(with_environment(self.options), compiled), self.replicas)

    def traced(self, concrete: Concrete) -> None:
        trace = dispatch.trace_of(concrete.graph)
        assert trace is not None
        self._shortcuts.clear()
        setattr(concrete, _DISPATCHER, Dispatcher(concrete, trace))
        tf_internals.replace_call(concrete, getattr(concrete, _DISPATCHER))

    def _clone(self, python_function: Callable[..., Any]) -> Any:
        """tf.distribute asks for a function like this one that runs it on all replicas."""
        if self.replicas:
            raise ValueError(INSIDE_RUN)
        return _wrap(
            python_function, self.options, {"autograph": tf_internals.settings_of(self)["autograph"]}
        )
