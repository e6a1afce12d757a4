"""`tf_xopt.optimize_model`: rewrites the steps of one Keras model."""

import functools
from collections.abc import Callable
from typing import Any

from tf_xopt.frontends.function import function

_STEPS = ("train", "test", "predict")


def optimize_model(model: Any, **options: Any) -> Any:
    """Sends a Keras 3 model's `fit`, `evaluate`, `predict` and `*_on_batch` through the rewriter.

    It holds for this model object from now on, however often it is compiled. The options are those of
    `tf_xopt.function`, and add to those of an earlier call. Returns the model.
    """
    if not all(hasattr(model, f"{step}_step") for step in _STEPS):
        raise TypeError(f"tf_xopt.optimize_model needs a Keras model, not {type(model).__name__}")
    wrap = function(**{"autograph": False, "reduce_retracing": True, **options})
    is_first = not any(isinstance(getattr(model, f"{step}_step"), _Step) for step in _STEPS)
    for step in _STEPS:
        method = getattr(model, f"{step}_step")
        setattr(model, f"{step}_step", _Step(wrap(method.function if isinstance(method, _Step) else method)))
        setattr(model, f"{step}_function", None)
    if is_first:
        _follow_compile(model)
        for step in _STEPS:
            _follow_make_function(model, step)
    model.jit_compile = False
    return model


class _Step:
    """A step method that is rewritten. Its traces hold the optimiser, loss and trainable weights they saw."""

    def __init__(self, rewritten: Any) -> None:
        self.function = rewritten

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function.explain(*args, **kwargs)


def _start_afresh(model: Any, step: str) -> None:
    if isinstance(method := getattr(model, f"{step}_step"), _Step):
        method.function = function(method.function)  # the same options, and no traces
    # Keras's own function around the step must stay uncompiled, so that each batch size can get its plan.
    model.jit_compile = False


def _follow_compile(model: Any) -> None:
    """For those who call a step themselves, and not through `fit` and its like."""
    stock: Callable[..., Any] = model.compile

    @functools.wraps(stock)
    def compile(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        for step in _STEPS:
            _start_afresh(model, step)
        return result

    model.compile = compile


def _follow_make_function(model: Any, step: str) -> None:
    """Whenever Keras is about to drop its own traces of the step, ours go too."""
    stock: Callable[..., Any] = getattr(model, f"make_{step}_function")

    @functools.wraps(stock)
    def make(*args: Any, **kwargs: Any) -> Any:
        is_forced = args[0] if args else kwargs.get("force")
        if is_forced or getattr(model, f"{step}_function") is None:
            _start_afresh(model, step)
        return stock(*args, **kwargs)

    setattr(model, f"make_{step}_function", make)
