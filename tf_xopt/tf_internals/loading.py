"""Reads a SavedModel's functions as `tf.saved_model.load` would, and describes new ones to it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.core.function.capture.restore_captures import get_tensor_from_node
from tensorflow.python.framework import func_graph
from tensorflow.python.saved_model import load, nested_structure_coder

from tf_xopt.tf_internals import Concrete, SavedModel, Tensor


class Functions(load.Loader):
    """With their custom gradients. No value is read, and no table is filled."""

    def __init__(self, meta_graph: Any) -> None:
        saved = SavedModel(meta_graphs=[meta_graph])  # a copy, as loading renames its functions
        skipping = tf.saved_model.LoadOptions(experimental_skip_checkpoint=True)
        with tf.init_scope():
            super().__init__(saved.meta_graphs[0].object_graph_def, saved, "", None, skipping, None)

    def _load_all(self) -> None:
        super()._load_all()
        self._objects: list[Any] = self._nodes
        self._nodes: list[Any] = []  # which the loader goes on to initialise

    def __getitem__(self, name: str) -> Concrete:
        return self._concrete_functions[name]

    def object_behind(self, tensor: Tensor) -> int:
        """The number of the saved object that some function captures as this tensor."""
        bound = (number for saved in self._proto.concrete_functions.values() for number in saved.bound_inputs)
        return next(number for number in bound if get_tensor_from_node(self._objects[number]) is tensor)


def describe(saved: Any, arguments: list[tf.TensorSpec], results: Any) -> None:
    """Fills in a `SavedConcreteFunction`. `results` is a structure of specs or tensors."""
    saved.canonicalized_input_signature.CopyFrom(
        nested_structure_coder.encode_structure((tuple(arguments), {}))
    )
    signature = func_graph.convert_structure_to_signature(results)
    saved.output_signature.CopyFrom(nested_structure_coder.encode_structure(signature))
