"""Works out the shapes of a dataset's first batch without reading it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

_BATCHING = ("_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset")
_MAPPING = ("_MapDataset", "_ParallelMapDataset")
_SAME_ELEMENTS = (
    "CacheDataset",
    "_OptionsDataset",
    "_PrefetchDataset",
    "_RepeatDataset",
    "_ShuffleDataset",
    "_TakeDataset",
)


def first_element_spec(dataset: Any) -> Any:
    """The element spec with the size of the first batch filled in, as far as the dataset's stages tell it."""
    kind = type(dataset).__name__
    if kind in _SAME_ELEMENTS:
        return first_element_spec(dataset._input_dataset)
    if kind in _MAPPING:
        stand_in = tf.data.Dataset.from_generator(
            tuple, output_signature=first_element_spec(dataset._input_dataset)
        )
        return stand_in.map(dataset._map_func._func).element_spec
    if kind in _BATCHING and all(isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(dataset.element_spec)):
        size, count = int(dataset._batch_size), int(dataset._input_dataset.cardinality())
        first = tf.TensorShape([size if count < 0 else min(size, count)])
        return tf.nest.map_structure(
            lambda spec: tf.TensorSpec(first.concatenate(spec.shape[1:]), spec.dtype), dataset.element_spec
        )
    return dataset.element_spec
