"""Runs a model and its converted form on the same random inputs."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_xopt.converter import graph_def as graph_defs
from tf_xopt.converter import models, signatures
from tf_xopt.converter.files import Model

v1 = tf.compat.v1
_UNKNOWN_SIZE = 3


def compare(original: Model, converted: Model, pins: models.Pins, unknown_dim: int) -> str:
    """A sentence on the largest difference. A converted SavedModel must have been written to its `file`."""
    original = replace(original, proto=copy.deepcopy(original.proto))
    pins = models.resolved(original, pins)
    largest = scale = 0.0
    for index, graph_def in enumerate(converted.graph_defs):
        meta_graph = (converted.meta_graphs or [None])[index]
        served = signatures.served(meta_graph).values() if meta_graph and not pins.outputs else ()
        groups = [signatures.tensor_names(signature.outputs) for signature in served]
        groups = groups or [graph_defs.output_names(original.graph_defs[index], pins.outputs or None)]
        try:
            with _session(original, index) as before, _session(converted, index) as after:
                _initialise_alike(before, after, graph_def, original.is_saved_model)
                for names in groups:
                    outputs = [name for name in names if not name.startswith("^")]
                    feeds = _random_feeds(before, after, outputs, unknown_dim or _UNKNOWN_SIZE)
                    for a, b in zip(before.run(outputs, feeds), after.run(outputs, feeds)):
                        difference, size = _difference(np.asarray(a), np.asarray(b))
                        largest, scale = max(largest, difference), max(scale, size)
        except tf.errors.OpError as error:
            cause = [line for line in error.message.splitlines() if line.strip() and "[[" not in line][-1:]
            raise ValueError(f"it cannot be run to verify it: {''.join(cause)}") from None
    return f"Verified on random inputs: the largest difference is {largest:.3g}, in values up to {scale:.3g}."


@contextlib.contextmanager
def _session(model: Model, index: int) -> Iterator[Any]:
    with tf.Graph().as_default(), v1.Session() as session:
        if model.is_saved_model:
            v1.saved_model.load(session, model.meta_graphs[index].meta_info_def.tags, str(model.file.parent))
        else:
            tf.graph_util.import_graph_def(model.graph_defs[index], name="")
        yield session


def _initialise_alike(before: Any, after: Any, graph_def: Any, is_restored: bool) -> None:
    for node in graph_def.node if not is_restored else ():
        if node.op in ("Assign", "AssignVariableOp") and node.name == f"{node.input[0]}/Assign":
            old, new = (session.graph.get_operation_by_name(node.name) for session in (before, after))
            value = before.run(old.inputs[1])
            before.run(old, {old.inputs[1]: value})
            after.run(new, {new.inputs[1]: value})


def _random_feeds(before: Any, after: Any, outputs: Sequence[str], unknown: int) -> Mapping[str, np.ndarray]:
    rng, feeds = np.random.default_rng(0), {}
    pending = [before.graph.get_tensor_by_name(name).op for name in outputs]
    needed = set(pending)
    while pending:
        op = pending.pop()
        fresh = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - needed
        needed |= fresh
        pending += fresh
    for op in sorted((op for op in needed if op.type == "Placeholder"), key=lambda op: op.name):
        tensor = after.graph.get_operation_by_name(op.name).outputs[0]
        shape = [unknown if n is None else n for n in (tensor.shape if tensor.shape.rank else ())]
        is_real = tensor.dtype.is_floating or tensor.dtype.is_complex
        values = np.asarray(rng.standard_normal(shape) if is_real else rng.integers(0, 2, shape))
        feeds[tensor.name] = values.astype(str if tensor.dtype == tf.string else tensor.dtype.as_numpy_dtype)
    return feeds


def _difference(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """The largest difference, infinite if only one side is finite, and the largest finite value."""
    if a.shape != b.shape or a.dtype.kind in "OSU":
        return (0 if np.array_equal(a, b) else np.inf), 0
    a, b = a.astype(np.complex128), b.astype(np.complex128)
    differs = ~((a == b) | (np.isnan(a) & np.isnan(b)))
    gaps = np.nan_to_num(np.abs(a[differs] - b[differs]), nan=np.inf, posinf=np.inf)
    return gaps.max(initial=0), np.abs(a[np.isfinite(a)]).max(initial=0)
