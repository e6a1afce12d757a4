"""Reorders and tiles TensorFlow graphs so that they run fast within a memory limit."""

import importlib
from typing import TYPE_CHECKING, Any

from tf_xopt.errors import MemoryLimitError, XoptWarning

if TYPE_CHECKING:
    from tf_xopt.converter.graph_def import optimize_graph_def
    from tf_xopt.frontends.function import function
    from tf_xopt.frontends.install import install, uninstall
    from tf_xopt.frontends.keras.explain import explain_model
    from tf_xopt.frontends.keras.steps import optimize_model
    from tf_xopt.report import Report

__all__ = [
    "MemoryLimitError",
    "Report",
    "XoptWarning",
    "explain_model",
    "function",
    "install",
    "optimize_graph_def",
    "optimize_model",
    "uninstall",
]

# Loaded on first use, so that the command line can answer without importing TensorFlow.
_HOMES = {
    "Report": "tf_xopt.report",
    "explain_model": "tf_xopt.frontends.keras.explain",
    "function": "tf_xopt.frontends.function",
    "optimize_graph_def": "tf_xopt.converter.graph_def",
    "optimize_model": "tf_xopt.frontends.keras.steps",
    "install": "tf_xopt.frontends.install",
    "uninstall": "tf_xopt.frontends.install",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tf_xopt' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
