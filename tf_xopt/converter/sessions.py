"""Runs a stored model as a server would: as it is, or with noise that shows what rounding can do."""

from __future__ import annotations

import contextlib
import copy
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from tf_xopt.converter.files import Model
from tf_xopt.runtime.devices import host_bytes
from tf_xopt.tf_internals import is_inexact

v1 = tf.compat.v1
Feeds = Mapping[str, np.ndarray]
_SHARE_OF_FREE_MEMORY = 0.8


@dataclass
class Noise:
    """Changes each float by a random share of itself. A seed's two signs of `size` are mirror images."""

    seed: int
    size: float
    spares_whole_numbers: bool  # in a tensor that holds nothing else, they may be labels, masks or counts

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.seed)

    def added_to(self, array: np.ndarray) -> np.ndarray:
        if array.dtype == object:
            return np.array([self._in_example(text) for text in array.flat], object).reshape(array.shape)
        if not is_inexact(tf.as_dtype(array.dtype)):
            return array
        if self.spares_whole_numbers and np.array_equal(array, np.rint(array)):
            return array
        shares = self._rng.uniform(-1, 1, array.shape)
        with np.errstate(all="ignore"):
            return np.asarray(array * (1 + self.size * shares)).astype(array.dtype)

    def _in_example(self, text: bytes) -> bytes:
        try:
            example = tf.train.Example.FromString(text)
        except DecodeError:
            return text
        lists = [
            f.float_list.value for _, f in sorted(example.features.feature.items()) if f.float_list.value
        ]
        for floats in lists:
            floats[:] = self.added_to(np.array(floats, np.float32))
        return example.SerializeToString() if lists else text


def run(
    model: Model,
    index: int,
    outputs: Sequence[str],
    feeds: Feeds,
    initial: dict[str, np.ndarray | None],
    noise: Noise | None = None,
) -> list[np.ndarray]:
    """Loads one of the model's graphs anew, and runs it once.

    Without a checkpoint, the assignments named in `initial` start the variables. Where it has no value for
    one, the graph's own is used and entered, so that the next run starts alike.
    """
    with tempfile.TemporaryDirectory() as scratch, tf.Graph().as_default(), v1.Session() as session:
        if noise:
            model = _with_noisy_constants(model, noise, Path(scratch))
            feeds = {name: noise.added_to(value) for name, value in feeds.items()}
        if model.is_saved_model:
            v1.saved_model.load(session, model.meta_graphs[index].meta_info_def.tags, str(model.file.parent))
        else:
            tf.graph_util.import_graph_def(model.graph_defs[index], name="")
        for name in initial:
            assignment = session.graph.get_operation_by_name(name)
            if initial[name] is None:
                initial[name] = session.run(assignment.inputs[1])
            session.run(assignment, {assignment.inputs[1]: initial[name]})
        if noise:
            _disturb_variables(session, noise)
        results = session.run(list(outputs), feeds)
    return [np.asarray(result, object if isinstance(result, bytes) else None) for result in results]


def initialisers(model: Model, index: int) -> list[str]:
    """The assignments that start the variables of a model that has no checkpoint."""
    nodes = () if model.is_saved_model else model.graph_defs[index].node
    return [
        n.name for n in nodes if n.op in ("Assign", "AssignVariableOp") and n.name == f"{n.input[0]}/Assign"
    ]


def _with_noisy_constants(model: Model, noise: Noise, folder: Path) -> Model:
    noisy = replace(model, proto=copy.deepcopy(model.proto))
    for graph_def in noisy.graph_defs:
        for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
            for tensor in (node.attr["value"].tensor for node in nodes if node.op == "Const"):
                values = (
                    tf.make_ndarray(tensor)
                    if is_inexact(tf.as_dtype(tensor.dtype)) and _is_listed(tensor)
                    else None
                )
                if values is not None:
                    tensor.CopyFrom(tf.make_tensor_proto(noise.added_to(values)))
    if not model.is_saved_model:
        return noisy
    for name in ("variables", "assets"):
        (folder / name).symlink_to(model.file.parent.resolve() / name)
    (folder / "saved_model.pb").write_bytes(noisy.proto.SerializeToString())
    return replace(noisy, file=folder / "saved_model.pb")


def _is_listed(tensor: Any) -> bool:
    """Whether it has entries of its own, and is not one number that may fill a huge shape."""
    lists = (
        tensor.float_val,
        tensor.double_val,
        tensor.half_val,
        tensor.scomplex_val[1:],
        tensor.dcomplex_val[1:],
    )
    return bool(tensor.tensor_content) or any(len(values) > 1 for values in lists)


def _disturb_variables(session: Any, noise: Noise) -> None:
    updates = []
    for op in session.graph.get_operations():
        if op.type in ("VarHandleOp", "VariableV2") and is_inexact(dtype := op.get_attr("dtype")):
            variable, new = op.outputs[0], v1.placeholder(dtype, op.get_attr("shape"))
            if op.type == "VarHandleOp":
                read = tf.raw_ops.ReadVariableOp(resource=variable, dtype=dtype)
                updates.append((read, new, tf.raw_ops.AssignVariableOp(resource=variable, value=new)))
            else:
                updates.append((variable, new, tf.raw_ops.Assign(ref=variable, value=new).op))
    if not updates:
        return
    reads, placeholders, assignments = zip(*updates)
    # Each run prepares the graph again, so there are few, unless some variable has no value.
    try:
        session.run(
            assignments, dict(zip(placeholders, map(noise.added_to, map(np.asarray, session.run(reads)))))
        )
    except tf.errors.FailedPreconditionError:
        for read, new, assignment in updates:
            with contextlib.suppress(tf.errors.FailedPreconditionError):
                session.run(assignment, {new: noise.added_to(np.asarray(session.run(read)))})


def free_bytes() -> int:
    """What this process may still take, on Linux."""
    free = min(
        _size_in("/proc/meminfo", "MemAvailable"), host_bytes() - _size_in("/proc/self/status", "VmRSS")
    )
    return int(_SHARE_OF_FREE_MEMORY * free)


@contextlib.contextmanager
def within_free_memory() -> Iterator[None]:
    """Makes an allocation fail with an error, where Linux would grant it and later kill some process."""
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    most = _size_in("/proc/self/status", "VmData") + free_bytes()
    resource.setrlimit(
        resource.RLIMIT_DATA, (most if soft == resource.RLIM_INFINITY else min(most, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _size_in(file: str, field: str) -> int:
    return 1024 * int(re.findall(rf"^{field}:\s*(\d+)", Path(file).read_text(), re.MULTILINE)[0])
