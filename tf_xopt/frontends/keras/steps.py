"""`tf_xopt.optimize_model`: rewrites the steps of one Keras model."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_xopt.frontends.function import function
from tf_xopt.frontends.refusals import raising_refusals

# How Keras traces each step. A model has `{kind}_step`, `make_{kind}_function` and `{kind}_function`.
_AS_IN_KERAS = {"autograph": False, "reduce_retracing": True}
_TRACING = {"train": _AS_IN_KERAS, "test": _AS_IN_KERAS, "predict": _AS_IN_KERAS, "generate": {}}
_making = threading.RLock()  # a model's settings are not its own while a function is made


def optimize_model(model: Any, **options: Any) -> Any:
    """Sends a Keras model's `fit`, `evaluate`, `predict`, `*_on_batch` and `generate` through the rewriter.

    It holds for this model object from now on, however often it is compiled. The options are those of
    `tf_xopt.function`, and add to those of an earlier call. Returns the model.
    """
    check_model(model, "optimize_model")
    steps = {kind: step_of(model, kind).with_options(options) for kind in _kinds(model)}
    if not is_optimized(model):
        _follow_compile(model)
        for kind in steps:
            _follow_make_function(model, kind)
    for kind, step in steps.items():
        setattr(model, f"{kind}_step", step)
        setattr(model, f"{kind}_function", None)
    return model


def check_model(model: Any, caller: str) -> None:
    if isinstance(model, type) or not {"train", "test", "predict"} <= set(_kinds(model)):
        raise TypeError(f"tf_xopt.{caller} needs a Keras model, not {type(model).__name__}")
    if isinstance(model, keras.Model) and keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"tf_xopt.{caller} needs Keras to run on TensorFlow, not on {keras.backend.backend()}. "
            "Set KERAS_BACKEND=tensorflow"
        )


def is_optimized(model: Any) -> bool:
    return any(isinstance(getattr(model, f"{kind}_step"), Step) for kind in _kinds(model))


def _kinds(model: Any) -> list[str]:
    return [k for k in _TRACING if hasattr(model, f"{k}_step") and hasattr(model, f"make_{k}_function")]


class Step:
    """A step method that is rewritten. Its traces hold the optimiser, loss and trainable weights they saw."""

    def __init__(self, rewritten: Any) -> None:
        self.function = rewritten

    def with_options(self, options: dict[str, Any]) -> "Step":
        """Another step, with these options added and no traces."""
        return Step(function(self.function, **options))

    def drop_traces(self) -> None:
        self.function = function(self.function)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function.explain(*args, **kwargs)


def step_of(model: Any, kind: str) -> Step:
    """The model's own if it is optimised, and else one with the default options."""
    method = getattr(model, f"{kind}_step")
    return method if isinstance(method, Step) else Step(function(method, **_TRACING[kind]))


def _drop_traces(model: Any, kind: str) -> None:
    if isinstance(step := getattr(model, f"{kind}_step"), Step):
        step.drop_traces()


def _follow_compile(model: Any) -> None:
    """For those who call a step themselves, and not through `fit` and its like."""
    stock: Callable[..., Any] = model.compile

    @functools.wraps(stock)
    def compile(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        for kind in _kinds(model):
            _drop_traces(model, kind)
        return result

    model.compile = compile


def _follow_make_function(model: Any, kind: str) -> None:
    """Whenever Keras makes its function around the step anew, our traces go with its own."""
    stock: Callable[..., Any] = getattr(model, f"make_{kind}_function")

    @functools.wraps(stock)
    def make(*args: Any, **kwargs: Any) -> Any:
        is_forced = args[0] if args else kwargs.get("force")
        with _making:
            if is_forced or getattr(model, f"{kind}_function") is None:
                return make_anew(*args, **kwargs)
        return stock(*args, **kwargs)

    def make_anew(*args: Any, **kwargs: Any) -> Any:
        _drop_traces(model, kind)
        settings = _uncompiled(model) if needs_graph(model, kind) else {"_run_eagerly": True}
        if _has_strategy(model) and isinstance(step := getattr(model, f"{kind}_step"), Step):
            # A strategy that is handed a `tf.function` puts it around all replicas, which can then meet.
            settings[f"{kind}_step"] = step.function
        with _setting(model, settings):
            returned = stock(*args, **kwargs)
        setattr(model, f"{kind}_function", made := _Runner(model, getattr(model, f"{kind}_function")))
        return None if returned is None else made

    setattr(model, f"make_{kind}_function", make)


def needs_graph(model: Any, kind: str) -> bool:
    """Whether Keras's function does more than call the step. If not, it stays Python, which sees sizes."""
    if not isinstance(model, keras.Model):
        return True
    return kind != "generate" and (model.steps_per_execution > 1 or _has_strategy(model))


def _has_strategy(model: Any) -> bool:
    with model.distribute_strategy.scope():
        return bool(tf.distribute.has_strategy())


class _Runner:
    """Keras's function around a step."""

    def __init__(self, model: Any, made: Callable[..., Any]) -> None:
        self._model, self._made = model, made

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Keras 2 reads `jit_compile` as it traces, and Keras 3 as it makes the function.
        settings = {} if isinstance(self._model, keras.Model) else _uncompiled(self._model)
        with raising_refusals(), _setting(self._model, settings):
            return self._made(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_made"), name)


def _uncompiled(model: Any) -> dict[str, Any]:
    """A graph around the step calls back for the plan of each batch size, which XLA cannot do."""
    return {"_jit_compile": False} if model.jit_compile else {}


@contextlib.contextmanager
def _setting(model: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Goes behind the properties, whose setters would check the model, warn, or drop its functions."""
    before = {name: vars(model)[name] for name in attributes}
    vars(model).update(attributes)
    try:
        yield
    finally:
        vars(model).update(before)
