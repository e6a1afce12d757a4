"""Reads sample inputs from NumPy files, TFRecords and TensorFlow Serving's JSON requests."""

from __future__ import annotations

import base64
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_xopt.converter.files import as_text
from tf_xopt.tf_internals import is_inexact

SOLE = ""  # the name of a value that is for a signature's only input
_MOST_RECORDS = 1000
_FORMATS = "an .npz or .npy file, a TFRecord file or a JSON request"


class Records(list[bytes]):
    """The first records of a file. An input takes as many of them as its shape asks for."""


@dataclass
class Samples:
    """The inputs for one run, by signature key or tensor name."""

    label: str
    values: dict[str, Any] = field(default_factory=dict)
    signature: str | None = None


def read(named_files: Sequence[tuple[str, Path]]) -> list[tuple[str, Samples]]:
    """Each file's contents, beside the name that the user gave it."""
    found = []
    for name, path in named_files:
        try:
            found.append((name, _read(path)))
        except (ValueError, EOFError, RecursionError, zipfile.BadZipFile) as error:
            raise ValueError(f"the samples {path}: {error}") from None
    return found


def _read(path: Path) -> Samples:
    with path.open("rb") as file:
        start = file.read(12)
    if not start:
        raise ValueError("it is empty")
    if start.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return Samples(path.name, _arrays(path))
    if records := _records(path):
        return Samples(path.name, {SOLE: records})
    try:
        text = as_text(path.read_bytes())
    except ValueError:
        text = None
    if text is None or not text.lstrip().startswith(("{", "[")):
        raise ValueError(f"it is not {_FORMATS}")
    return _request(path.name, json.loads(text, object_hook=_bytes_if_encoded))


def _arrays(path: Path) -> dict[str, Any]:
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return {SOLE: loaded}
        with loaded:
            return {SOLE: loaded["arr_0"]} if list(loaded) == ["arr_0"] else dict(loaded)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                "it holds pickled objects, which could run code; save text as str arrays"
            ) from None
        raise


def _records(path: Path) -> Records:
    """Empty unless the file starts with a record whose checksum is right."""
    records = Records()
    for compression in ("", "GZIP", "ZLIB"):
        try:
            for record in tf.data.TFRecordDataset(str(path.resolve()), compression).take(_MOST_RECORDS):
                records.append(record.numpy())
        except tf.errors.OpError:
            if records:
                raise ValueError(f"it is damaged or cut short after record {len(records)}") from None
        if records:
            break
    return records


def _bytes_if_encoded(value: dict[str, Any]) -> Any:
    return base64.b64decode(str(value["b64"])) if list(value) == ["b64"] else value


def _request(label: str, request: Any) -> Samples:
    """A predict request in rows or columns, a classify or regress request, or the bare inputs."""
    if not isinstance(request, dict):
        return Samples(label, {SOLE: request})
    signature = str(request.pop("signature_name", "")) or None
    if list(request) == ["instances"]:
        values = _columns(request["instances"])
    elif "examples" in request and _are_objects(request["examples"]):
        context = request["context"] if isinstance(request.get("context"), dict) else {}
        values = [_example({**context, **features}) for features in request["examples"]]
    else:
        values = request["inputs"] if list(request) == ["inputs"] else request
    return Samples(label, values if isinstance(values, dict) else {SOLE: values}, signature)


def _are_objects(rows: Any) -> bool:
    return isinstance(rows, list) and bool(rows) and all(isinstance(row, dict) for row in rows)


def _columns(rows: Any) -> Any:
    if not _are_objects(rows):
        return rows
    for number, row in enumerate(rows):
        if row.keys() != rows[0].keys():
            raise ValueError(f"instance {number} names {sorted(row)}, and the first {sorted(rows[0])}")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _example(features: Mapping[str, Any]) -> bytes:
    example = tf.train.Example()
    for name, value in features.items():
        items, feature = value if isinstance(value, list) else [value], example.features.feature[name]
        if all(isinstance(item, int) for item in items):
            feature.int64_list.value.extend(map(int, items))
        elif all(isinstance(item, int | float) for item in items):
            feature.float_list.value.extend(items)
        elif all(isinstance(item, str | bytes) for item in items):
            feature.bytes_list.value.extend(map(tf.compat.as_bytes, items))
        else:
            raise ValueError(f"the feature {name!r} is not a list of numbers or of strings")
    return bytes(example.SerializeToString())


def as_input(value: Any, spec: tf.TensorSpec, most_records: int) -> np.ndarray:
    """The value in the input's type. Raises ValueError if it is of another shape or kind, or would change."""
    if isinstance(value, Records):
        size = spec.shape[0] if spec.shape.rank else None
        value = value[0] if spec.shape.rank == 0 else value[: size or most_records or None]
        value = [[record] for record in value] if spec.shape.rank == 2 else value
    try:
        # NumPy's own string types would drop the zero bytes at the end of a record.
        array = np.asarray(value, object if spec.dtype == tf.string else None)
    except ValueError:
        raise ValueError("takes rows of equal length") from None
    if not spec.shape.is_compatible_with(array.shape):
        raise ValueError(f"has the shape {spec.shape}, not {array.shape}")
    if spec.dtype == tf.string:
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise ValueError("takes strings")
        return np.array([tf.compat.as_bytes(item) for item in array.flat], object).reshape(array.shape)
    if array.dtype.kind not in ("biufc" if spec.dtype.is_complex else "biuf"):
        raise ValueError(f"takes {spec.dtype.name} numbers")
    with np.errstate(all="ignore"):
        cast = array.astype(spec.dtype.as_numpy_dtype)
    is_rounded = is_inexact(spec.dtype)
    lost = np.isfinite(array) & ~np.isfinite(cast) if is_rounded else cast != array
    if lost.any():
        raise ValueError(f"is of type {spec.dtype.name}, which cannot hold {array[lost].flat[0]}")
    return cast
