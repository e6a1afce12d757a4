"""Sees the traces and calls of `tf.function`s: our own, or all of them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import polymorphic_function

from tf_xopt.tf_internals import Call, Concrete, ConcreteFunction, Function, Tensor, decorate, stock_call

_stock_tracing_options = Function._generate_tracing_options
_stock_function_call = Function.__call__


class ObservedFunction(Function):
    """A `tf.function` that reports its traces, and can choose late whether it is compiled."""

    def wants_compilation(self) -> bool:
        raise NotImplementedError

    def tracing(self, graph: Any) -> None:
        """Called as a trace starts."""

    def traced(self, concrete: Concrete) -> None:
        """Called as a trace ends."""

    def saved_traces(self) -> list[Concrete]:
        return list(self._list_all_concrete_functions_for_serialization())

    def count_call(self) -> None:
        """For a call that went round TensorFlow, which warns if too many of those that it sees are traced."""
        polymorphic_function._frequent_tracing_detector_manager.called_without_tracing(
            self._key_for_call_stats
        )

    @property
    def _jit_compile(self) -> bool:
        if self._variable_creation_config is None:
            self._is_compiled = self.wants_compilation()
        return self._is_compiled

    @_jit_compile.setter
    def _jit_compile(self, ignored: Any) -> None:
        pass

    def _generate_tracing_options(self, fn: Any, scope_type: Any) -> Any:
        return _observed(self, fn, scope_type, self.tracing, self.traced)


def uncompiled(function_spec: Any) -> Any:
    spec = copy.copy(function_spec)
    spec._jit_compile = False
    return spec


def _observed(
    function: Any,
    fn: Any,
    scope_type: Any,
    tracing: Callable[[Any], None],
    traced: Callable[[Concrete], None],
) -> Any:
    options = _stock_tracing_options(function, fn, scope_type)
    inner, cache = options.python_function, options.function_cache

    def announced(*args: Any, **kwargs: Any) -> Any:
        tracing(tf.compat.v1.get_default_graph())
        return inner(*args, **kwargs)

    def add(concrete: Concrete, *rest: Any) -> None:
        traced(concrete)
        cache.add(concrete, *rest)

    options.python_function = decorate(inner, announced)
    options.function_cache = _CacheProxy(cache, add)
    return options


class _CacheProxy:
    def __init__(self, cache: Any, add: Callable[..., None]) -> None:
        self._cache, self.add, self.lookup, self.generalize = cache, add, cache.lookup, cache.generalize

    def __len__(self) -> int:
        return len(self._cache)


def intercept_all(
    tracing: Callable[[Any, Any], None],
    calling: Callable[[Callable[[], Any]], Any],
    call_for: Callable[[Concrete], Call | None],
) -> None:
    """Reports each stock function's traces and calls, and lets `call_for` take a concrete call over."""

    def intercepted(self: Concrete, tensor_inputs: list[Tensor], captured_inputs: list[Tensor]) -> Any:
        return (call_for(self) or functools.partial(stock_call, self))(tensor_inputs, captured_inputs)

    def tracing_options(self: Any, fn: Any, scope_type: Any) -> Any:
        return _observed(
            self, fn, scope_type, functools.partial(tracing, self._jit_compile), lambda concrete: None
        )

    ConcreteFunction._call_flat = intercepted
    Function._generate_tracing_options = tracing_options
    Function.__call__ = lambda self, /, *args, **kwargs: calling(
        lambda: _stock_function_call(self, *args, **kwargs)
    )


def stop_intercepting() -> None:
    ConcreteFunction._call_flat = stock_call
    Function._generate_tracing_options = _stock_tracing_options
    Function.__call__ = _stock_function_call
