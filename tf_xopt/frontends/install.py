"""`tf_xopt.install`: sends a process's own `tf.function`s through the rewriter."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.errors import XoptWarning
from tf_xopt.frontends import dispatch
from tf_xopt.frontends.dispatch import Dispatcher, Trace
from tf_xopt.frontends.refusals import raising_refusals
from tf_xopt.options import from_keywords, overlay, with_environment
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.rules import traits
from tf_xopt.rules.neural import CONVOLUTIONS
from tf_xopt.tf_internals import Concrete, interception

UNCOMPILED_ADVICE = (
    "Pass --all_functions (in XOPT_FLAGS, or all_functions=True to install) to rewrite uncompiled functions "
    "too, or compile with jit_compile=True"
)
_installations: list[Installation] = []


def install(**options: Any) -> Installation:
    """Rewrites every `tf.function(jit_compile=True)` in the process from now on, until `uninstall()`.

    Options come from `XOPT_FLAGS` and from keywords, which win. With `all_functions`, uncompiled
    functions are rewritten too. The result can be used as a context manager.
    """
    return Installation(from_keywords(options))


def uninstall() -> None:
    """Undoes the latest `install()` that is still in force, if there is one."""
    if _installations:
        _installations[-1].close()


def keywords_for(is_compiled: bool | None) -> dict[str, Any]:
    """The options that the installation in force would give such a function. Empty if it would leave it."""
    options = _installations[-1]._options_for(is_compiled) if _installations else None
    return {field.name: value for field, value in options.ListFields()} if options else {}


class Installation:
    def __init__(self, options: Options) -> None:
        with_environment(options)  # a mistake in the flags should show now, not deep in a library
        self._options = options
        self._has_advised = False
        _installations.append(self)
        self._activate()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self in _installations:
            _installations.remove(self)
            if _installations:
                _installations[-1]._activate()
            else:
                interception.stop_intercepting()

    def _activate(self) -> None:
        interception.intercept_all(self._tracing, _calling, self._call_for)

    def _options_for(self, is_compiled: bool | None) -> Options | None:
        options = overlay(with_environment(self._options), Options(jit_compile=bool(is_compiled)))
        return options if is_compiled or options.all_functions else None

    def _tracing(self, is_compiled: bool | None, graph: Any) -> None:
        options = self._options_for(is_compiled)
        if options is not None:
            dispatch.start_trace(graph, options)

    def _call_for(self, concrete: Concrete) -> tf_internals.Call | None:
        known = concrete.__dict__.setdefault("_xopt_installed", weakref.WeakKeyDictionary())
        if self not in known:
            known[self] = self._dispatcher(concrete)
        return known[self]

    def _dispatcher(self, concrete: Concrete) -> Dispatcher | None:
        if not tf_internals.is_from_python(concrete):
            return None
        options = self._options_for(tf_internals.compile_setting(concrete))
        if options is None:
            self._advise(concrete)
            return None
        trace = dispatch.trace_of(concrete.graph)
        return Dispatcher(concrete, replace(trace, options=options) if trace else Trace(options))

    def _advise(self, concrete: Concrete) -> None:
        """Says once, before it can run out of memory, that a function with real work is being passed over."""
        enclosed = any(dispatch.trace_of(graph) for graph in tf_internals.enclosing_graphs())
        if self._has_advised or enclosed or tf_internals.is_being_compiled():
            return
        if any(
            op.type in traits.PRODUCT or op.type in CONVOLUTIONS for op in concrete.graph.get_operations()
        ):
            self._has_advised = True
            message = (
                f"tf_xopt: {concrete.graph.name} is not compiled, so it runs as written. {UNCOMPILED_ADVICE}"
            )
            warnings.warn(message, XoptWarning, stacklevel=2)


def _calling(call: Callable[[], Any]) -> Any:
    if tf.executing_eagerly():
        with raising_refusals():
            return call()
    with dispatch.noting_the_caller():
        return call()
