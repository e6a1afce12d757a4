"""The first batch that Keras would hand to a step, as tensors or as their specs."""

from __future__ import annotations

import numbers
import types
import warnings
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers.data_adapters import get_data_adapter

from tf_xopt.errors import XoptWarning
from tf_xopt.tf_internals.datasets import first_element_spec

_DEFAULT_BATCH_SIZE = 32  # Keras's


class Batch(NamedTuple):
    data: Any
    spec: Any  # of all the batches, so with no size where theirs differ


def first_batch(model: Any, x: Any, y: Any, batch_size: int | None) -> Batch:
    """Reads data only if its shapes cannot be had otherwise, as reading can move a shuffle or a seed on."""
    if batch_size is not None and (not isinstance(batch_size, numbers.Integral) or batch_size < 1):
        raise ValueError(f"batch_size must be a positive whole number, not {batch_size!r}")
    size = int(batch_size or _DEFAULT_BATCH_SIZE)
    # A KerasHub task preprocesses what it is given, before Keras sees it.
    is_raw = getattr(model, "preprocessor", None) is not None and hasattr(model, "preprocess_samples")
    if isinstance(x, (tf.data.Dataset, keras.utils.PyDataset, types.GeneratorType)):
        if y is not None:
            raise ValueError(f"a {type(x).__name__.lstrip('_')} holds its own targets, so leave y out")
        batch = _first_of(x) if isinstance(x, tf.data.Dataset) else _first_from_python(x)
    elif any(isinstance(leaf, (tf.TensorSpec, keras.KerasTensor)) for leaf in keras.tree.flatten((x, y))):
        batch = _batch_of_specs(keras.utils.pack_x_y_sample_weight(x, y), size)
    elif is_raw:
        samples = tf.data.Dataset.from_tensor_slices(keras.utils.pack_x_y_sample_weight(x, y))
        return _first_of(samples.batch(size).map(model.preprocess_samples))
    else:
        batch = _first_of_arrays(x, y, size)
    return _first_of(_dataset_of(batch.data).map(model.preprocess_samples)) if is_raw else batch


def _first_of(dataset: Any) -> Batch:
    spec = first_element_spec(dataset)
    if all(isinstance(s, tf.TensorSpec) and s.shape.is_fully_defined() for s in tf.nest.flatten(spec)):
        return Batch(_unless_empty(spec if dataset.cardinality() != 0 else None), dataset.element_spec)
    return _read(dataset)


def _read(dataset: Any) -> Batch:
    def present(leaf: Any) -> Any:
        return None if isinstance(leaf, (tf.experimental.Optional, tf.OptionalSpec)) else leaf

    data = _unless_empty(next(iter(dataset), None))
    return Batch(
        keras.tree.map_structure(present, data), tf.nest.map_structure(present, dataset.element_spec)
    )


def _unless_empty(batch: Any) -> Any:
    if batch is None:
        raise ValueError("x holds no samples")
    return batch


def _dataset_of(batch: Any) -> Any:
    if any(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(batch)):
        return tf.data.Dataset.from_generator(tuple, output_signature=batch)
    return tf.data.Dataset.from_tensors(batch)


def _first_from_python(batches: Any) -> Batch:
    if isinstance(batches, types.GeneratorType):
        batch = _unless_empty(next(batches, None))
        message = "tf_xopt: explain_model took a batch from the generator. To lose none, pass it a batch"
        warnings.warn(message, XoptWarning, stacklevel=4)
    else:
        batch = _unless_empty(batches[0] if batches.num_batches != 0 else None)
        batch = tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)
    return _read(get_data_adapter(each for each in [batch]).get_tf_dataset())


def _first_of_arrays(x: Any, y: Any, size: int) -> Batch:
    leaves = keras.tree.flatten((x, y))
    if x is None or any(isinstance(leaf, (numbers.Number, str, bytes)) for leaf in leaves):
        raise TypeError("x and y must be arrays, tensors, TensorSpecs, lists or dicts of them, or a dataset")
    if get_data_adapter(x, y, batch_size=size).num_batches == 0:  # which also checks that the lengths agree
        raise ValueError("x holds no samples")
    if all(leaf is None or isinstance(leaf, (np.ndarray, tf.Tensor)) for leaf in leaves):
        # Keras would copy all of them. A whole batch and the short last one give the same spec.
        count = size + next(leaf.shape[0] for leaf in leaves if leaf is not None) % size
        x, y = keras.tree.map_structure(lambda leaf: None if leaf is None else leaf[:count], (x, y))
    return _read(get_data_adapter(x, y, batch_size=size).get_tf_dataset())


def _batch_of_specs(data: Any, size: int) -> Batch:
    """Each spec stands for an array of all the samples, whose floats Keras casts to its own type."""
    leaves = [leaf for leaf in keras.tree.flatten(data) if leaf is not None]
    for shape in (tf.TensorShape(leaf.shape) for leaf in leaves):
        if not shape.rank or not shape[1:].is_fully_defined():
            raise ValueError(f"a spec needs an axis of samples, and a size on each other axis, not {shape}")
    counts = {leaf.shape[0] for leaf in leaves} - {None}
    if len(counts) > 1:
        raise ValueError(f"x and y must hold the same number of samples, not {sorted(counts)}")

    def specs(rows: int | None) -> Any:
        def batched(leaf: Any) -> tf.TensorSpec | None:
            if leaf is None:
                return None
            dtype = tf.as_dtype(leaf.dtype)
            return tf.TensorSpec(
                [rows, *leaf.shape[1:]], keras.config.floatx() if dtype.is_floating else dtype
            )

        return keras.tree.lists_to_tuples(keras.tree.map_structure(batched, data))

    first = min([size, *counts])
    _unless_empty(first or None)
    return Batch(specs(first), specs(None if any(count % first for count in counts) else first))
