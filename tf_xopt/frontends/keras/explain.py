"""`tf_xopt.explain_model`: the report on a Keras model's step."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_xopt.frontends import install
from tf_xopt.frontends.keras.batches import first_batch
from tf_xopt.frontends.keras.steps import check_model, is_optimized, needs_graph, step_of
from tf_xopt.report import Report


def explain_model(model: Any, x: Any, y: Any = None, batch_size: int | None = None) -> Report:
    """Plans a Keras model's training step, or its prediction if there are no targets. Runs nothing.

    Args:
        model: The options are those of an earlier `optimize_model`, or else of `install` or `XOPT_FLAGS`.
        x: As for `fit` and `predict`, or with `tf.TensorSpec`s in place of arrays.
        y: The targets, unless `x` is a dataset that holds them.
        batch_size: As for `fit`: 32 by default. A dataset has its own.

    Raises:
        MemoryLimitError: If the step cannot be held within the limit.
    """
    check_model(model, "explain_model")
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise ValueError(
            "explain_model plans for one replica. Give it a model that was made outside the strategy's "
            "scope, and one replica's batch size"
        )
    batch = first_batch(model, x, y, batch_size)
    is_training = keras.utils.unpack_x_y_sample_weight(batch.data)[1] is not None
    if is_training and getattr(model, "optimizer", None) is None and not getattr(model, "compiled", False):
        raise ValueError("the model must be compiled before its training step can be explained")
    options = {} if is_optimized(model) else install.keywords_for(model.jit_compile)
    if is_training and needs_graph(model, "train") and None not in tf.nest.flatten(batch.spec):
        options["input_signature"] = [batch.spec]  # as Keras's graph takes the batch from an iterator
    # A step of its own, so that `fit` does not find this trace and generalise its shapes.
    step = step_of(model, "train" if is_training else "predict").with_options(options)
    with _optimizers_left_unbuilt(model):
        return step.explain(batch.data)


@contextlib.contextmanager
def _optimizers_left_unbuilt(model: Any) -> Iterator[None]:
    """A trace builds an optimiser, which then holds its slots and takes no other weights. Copies stand in."""
    unbuilt = _unbuilt_optimizers(model)
    shared = {id(model): model}
    vars(model).update({name: _copy(optimizer, shared) for name, optimizer in unbuilt.items()})
    try:
        yield
    finally:
        vars(model).update(unbuilt)


def _unbuilt_optimizers(owner: Any) -> dict[str, Any]:
    return {n: o for n, o in vars(owner).items() if isinstance(o, keras.Optimizer) and not o.built}


def _copy(optimizer: Any, memo: dict[int, Any]) -> Any:
    """It shares the variables so far. Keras's own copy goes through the config, which leaves settings out."""
    if id(optimizer) not in memo:
        memo[id(optimizer)] = twin = object.__new__(type(optimizer))
        for inner in _unbuilt_optimizers(optimizer).values():
            _copy(inner, memo)
        for value in (*optimizer.variables, *vars(optimizer).values()):
            if not isinstance(value, (list, dict, set, type(optimizer._tracker))):
                memo.setdefault(id(value), value)
        vars(twin).update(copy.deepcopy(vars(optimizer), memo))
    return memo[id(optimizer)]
