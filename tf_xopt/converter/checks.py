"""Decides which outputs of a model are run to verify it, and on which inputs."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_xopt.converter import graph_def as graph_defs
from tf_xopt.converter import models, samples, signatures
from tf_xopt.converter.files import Model
from tf_xopt.converter.samples import SOLE, Samples
from tf_xopt.converter.sessions import Feeds
from tf_xopt.graph.importer import node_name
from tf_xopt.graph.ir import CALL_OPS
from tf_xopt.options import nearest
from tf_xopt.rules.opaque import PLACEHOLDERS
from tf_xopt.tf_internals import is_inexact

_CHECKPOINT_OPS = ("Save", "SaveSlices", "SaveV2", "Restore", "RestoreSlice", "RestoreV2")


@dataclass
class Input:
    tensor: str
    name: str  # its key in the signature, if it has one
    spec: tf.TensorSpec
    is_required: bool


@dataclass
class Check:
    """One run of a signature, or of a graph that has none."""

    original: Model
    index: int  # of the graph in the model
    signature: str | None
    outputs: Mapping[str, str]  # from tensors to their keys
    inputs: Sequence[Input]
    feeds: Feeds | None = None  # None stands for random ones
    source: str = "random inputs"

    @property
    def subject(self) -> str:
        return "the graph" if self.signature is None else f"the signature {self.signature!r}"

    @property
    def required(self) -> list[Input]:
        return [each for each in self.inputs if each.is_required]

    @property
    def has_free_sizes(self) -> bool:
        shapes = (each.spec.shape for each in self.required)
        return self.feeds is None and any(shape.rank and not shape.is_fully_defined() for shape in shapes)

    def random_feeds(self, unknown_size: int, are_equal: bool) -> Feeds:
        """Unless they are to be equal, unknown sizes fall by one from axis to axis."""
        rng, feeds = np.random.default_rng(0), {}
        for each in self.required:
            dtype, sizes = each.spec.dtype, each.spec.shape if each.spec.shape.rank else ()
            shape = [
                max(unknown_size - axis * (not are_equal), 1) if n is None else n
                for axis, n in enumerate(sizes)
            ]
            values = np.asarray(
                rng.standard_normal(shape) if is_inexact(dtype) else rng.integers(0, 2, shape)
            )
            feeds[each.tensor] = (values.astype(bytes) if dtype == tf.string else values).astype(
                dtype.as_numpy_dtype
            )
        return feeds


def checks_for(
    model: Model, pins: models.Pins, given: Sequence[tuple[str, Samples]], most_records: int
) -> list[Check]:
    """Each set of samples goes to all the signatures that it fits. The others get random inputs."""
    blanks = list(_blank_checks(model, pins))
    sets = _sets_of(given, {check.signature for check in blanks})
    checks = [check for each in sets for check in _fitting(each, blanks, most_records)]
    covered = {(check.index, check.signature) for check in checks}
    return checks + [check for check in blanks if (check.index, check.signature) not in covered]


def nodes_behind(graph_def: Any, tensor: str, with_controls: bool = False) -> list[Any]:
    """Those whose results can flow into a tensor, in the functions that the graph calls too."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    scopes = {name: {node.name: node for node in function.node_def} for name, function in functions.items()}
    scopes[""] = {node.name: node for node in graph_def.node}
    found, pending = {}, [("", tensor)]
    while pending:
        scope, name = place = pending.pop()
        node = scopes[scope].get(node_name(name))
        if place in found or node is None or (name.startswith("^") and not with_controls):
            continue
        found[place] = node
        pending += [(scope, operand) for operand in node.input]
        port = int(name.rpartition(":")[2]) if ":" in name else 0
        references = (f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func))
        for callee in filter(None, map(functions.get, references)):
            results = [callee.ret[result.name] for result in callee.signature.output_arg]
            wanted = results[port : port + 1] if node.op in CALL_OPS else results
            wanted += list(callee.control_ret.values()) * with_controls
            pending += [(callee.signature.name, result) for result in wanted]
    return list(found.values())


def _blank_checks(model: Model, pins: models.Pins) -> Iterator[Check]:
    if pins.config:
        model = replace(model, proto=copy.deepcopy(model.proto))
        pins = models.resolved(model, pins)
    for index, graph_def in enumerate(model.graph_defs):
        served = signatures.served(model.meta_graphs[index]) if model.meta_graphs else {}
        nodes = {node.name: node for node in graph_def.node}
        if served and not pins.outputs:
            for key, signature in served.items():
                outputs = _keys_of(signature.outputs)
                yield Check(
                    model, index, key, outputs, _inputs(nodes, outputs, signature.inputs, pins.shapes)
                )
            continue
        names = [name for name in graph_defs.output_names(graph_def, pins.outputs or None) if name[0] != "^"]
        if not pins.outputs:
            names = [name for name in names if not _is_saver_s(graph_def, name)]
        inputs = _inputs(nodes, names, {}, {})
        needed = {each.tensor for each in inputs}
        infos = {
            k: info for each in served.values() for k, info in each.inputs.items() if info.name in needed
        }
        outputs = {name: name.removesuffix(":0") for name in names}
        yield Check(model, index, None, outputs, _inputs(nodes, names, infos, pins.shapes))


def _is_saver_s(graph_def: Any, tensor: str) -> bool:
    """Whether fetching the tensor would write or read a checkpoint."""
    return any(node.op in _CHECKPOINT_OPS for node in nodes_behind(graph_def, tensor, with_controls=True))


def _keys_of(infos: Mapping[str, Any]) -> dict[str, str]:
    return {tensor: key for key in sorted(infos) for tensor in signatures.tensor_names({key: infos[key]})}


def _inputs(
    nodes: Mapping[str, Any], outputs: Collection[str], declared: Mapping[str, Any], pinned: graph_defs.Shapes
) -> list[Input]:
    """A signature's inputs, and any other placeholders that the outputs need."""
    found = {}
    for key, info in declared.items():
        if info.name:  # the parts of a sparse or ragged input go by their tensors' names
            [tensor] = signatures.tensor_names({key: info})
            found[tensor] = Input(
                tensor, key, tf.TensorSpec(tf.TensorShape(info.tensor_shape), info.dtype), False
            )
    seen, pending = set(), list(outputs)
    while pending:
        name = pending.pop()
        tensor = name if ":" in name else f"{node_name(name)}:0"
        if tensor in seen or (node := nodes.get(node_name(name))) is None:
            continue
        seen.add(tensor)
        if node.op in PLACEHOLDERS and tensor not in found:
            shape = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
            found[tensor] = Input(tensor, node.name, tf.TensorSpec(shape, node.attr["dtype"].type), False)
        if tensor in found and node.op != "PlaceholderWithDefault":
            found[tensor].is_required = True
        else:
            pending += node.input
    for name, dims in pinned.items():
        if each := _named(name, found.values()):
            each.spec = tf.TensorSpec([None if n == -1 else n for n in dims], each.spec.dtype)
    return [found[tensor] for tensor in sorted(found)]


def _named(name: str, inputs: Collection[Input]) -> Input | None:
    by_key = (each for each in inputs if name == each.name)
    return next(by_key, None) or next((each for each in inputs if each.tensor in (name, f"{name}:0")), None)


def _sets_of(given: Sequence[tuple[str, Samples]], keys: Collection[str | None]) -> list[Samples]:
    """A file's name is a signature's, or an input's. All the files for single inputs make one set."""
    sets, joined = [], {}
    for name, each in given:
        if not name or name in keys:
            sets.append(replace(each, signature=name or each.signature))
        elif list(each.values) != [SOLE]:
            hint = f"; did you mean {nearest(name, list(filter(None, keys)))!r}?" if any(keys) else ""
            raise ValueError(
                f"{each.label} names its inputs itself, and there is no signature {name!r}{hint}"
            )
        elif name in joined:
            raise ValueError(f"--samples gives the input {name!r} twice")
        else:
            joined[name] = each
    label = " and ".join(each.label for each in joined.values())
    return sets + [Samples(label, {name: each.values[SOLE] for name, each in joined.items()})] * bool(joined)


def _fitting(given: Samples, blanks: Sequence[Check], most_records: int) -> list[Check]:
    candidates = [
        check
        for check in blanks
        if None in (given.signature, check.signature) or given.signature == check.signature
    ]
    if not candidates:
        hint = nearest(str(given.signature), [str(check.signature) for check in blanks])
        raise ValueError(
            f"it has no signature {given.signature!r}, which {given.label} names; did you mean {hint!r}?"
        )
    checks, reasons = [], []
    for check in candidates:
        try:
            checks.append(replace(check, feeds=_feeds(given, check, most_records), source=given.label))
        except ValueError as error:
            reasons.append(f"{check.subject}: {error}")
    if not checks:
        raise ValueError(f"the samples in {given.label} do not fit {'; nor '.join(reasons[:4])}")
    return checks


def _feeds(given: Samples, check: Check, most_records: int) -> Feeds:
    feeds, names = {}, ", ".join(repr(each.name) for each in check.required or check.inputs) or "none"
    for name, value in given.values.items():
        if name == SOLE and len(check.required) != 1:
            raise ValueError(f"its inputs are {names}, so say which this is, as in --samples=NAME=FILE")
        each = check.required[0] if name == SOLE else _named(name, check.inputs)
        if each is None:
            raise ValueError(f"it has no input {name!r}, only {names}")
        try:
            feeds[each.tensor] = samples.as_input(value, each.spec, most_records)
        except ValueError as error:
            raise ValueError(f"its input {each.name!r} {error}") from None
    for each in check.required:
        if each.tensor not in feeds:
            raise ValueError(f"there is no value for its input {each.name!r}")
    return feeds
