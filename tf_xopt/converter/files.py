"""Reading and writing GraphDefs, MetaGraphs and SavedModels, which are told apart by their content."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import shutil
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from tf_xopt.converter.output import files_in
from tf_xopt.errors import XoptWarning
from tf_xopt.tf_internals import SavedModel
from tf_xopt.tf_internals.ahead_of_time import CompileConfig
from tf_xopt.tf_internals.fingerprint import fingerprint_of

GraphDef, MetaGraphDef = tf.compat.v1.GraphDef, tf.compat.v1.MetaGraphDef
_TEXT_SUFFIXES = (".pbtxt", ".txt", ".textproto", ".prototxt", ".txtpb")
_MARKS = ((codecs.BOM_UTF8, "utf-8-sig"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_SHARDS = "00000-of-00000".replace("0", "[0-9]")
# What TensorFlow and Keras read in a SavedModel's folder, besides the graph and its assets.
_PARTS = (
    "saved_model.cpb", "fingerprint.pb", "keras_metadata.pb", "debug/saved_model_debug_info.pb",
    "variables/variables.index", f"variables/variables.data-{_SHARDS}",
    "variables/variables", f"variables/variables-{_SHARDS}",  # the first format of checkpoints
)  # fmt: skip
_ASSETS_KEY = "saved_model_assets"  # the collection in which TensorFlow 1 lists them
_MOST_BYTES = 2**31 - 1  # protobuf's own limit
_KINDS = "a GraphDef, a MetaGraph or a SavedModel"


@dataclass
class Model:
    proto: Any  # a GraphDef, MetaGraphDef or SavedModel
    is_text: bool
    file: Path

    @property
    def is_saved_model(self) -> bool:
        return isinstance(self.proto, SavedModel)

    @property
    def meta_graphs(self) -> list[Any]:
        if self.is_saved_model:
            return list(self.proto.meta_graphs)
        return [self.proto] if isinstance(self.proto, MetaGraphDef) else []

    @property
    def graph_defs(self) -> list[Any]:
        return [self.proto] if isinstance(self.proto, GraphDef) else [m.graph_def for m in self.meta_graphs]


def read(path: Path) -> Model:
    if path.is_dir():
        files = _model_files(path)
        if not files:
            raise ValueError("it is a folder without a saved_model.pb")
        path = files[0]
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError("it is larger than the limit of 2 GiB")
    data = path.read_bytes()
    text = as_text(data)
    if not (text or data).strip():
        raise ValueError("it is empty")
    if text is not None:
        words = re.findall(r"^\s*(\w+)", text, re.MULTILINE)[:1]
        kind = next(
            (k for k in (SavedModel, MetaGraphDef) if set(words) & {*k.DESCRIPTOR.fields_by_name}), GraphDef
        )
        model = Model(_parsed(text, kind()), True, path)
        if not _has_nodes(model):
            raise ValueError("it holds no graph nodes, or one without a name or an op")
        return model
    for kind in (SavedModel, MetaGraphDef, GraphDef):
        with contextlib.suppress(message.DecodeError, UnicodeDecodeError, RecursionError):
            if _has_nodes(model := Model(kind.FromString(data), False, path)):
                return model
    raise ValueError(f"it is neither text nor the whole binary form of {_KINDS}")


def read_config(path: Path) -> Any:
    """A tfcompile configuration."""
    data = path.read_bytes()
    try:
        text = as_text(data)
        config = CompileConfig.FromString(data) if text is None else _parsed(text, CompileConfig())
    except (ValueError, message.DecodeError) as error:
        raise ValueError(f"{path}: {error}") from None
    if not config.fetch:
        raise ValueError(f"{path}: it names nothing to fetch")
    return config


def _model_files(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if path.name.lower() in _SAVED_MODEL_FILES and not path.is_dir()
    )


def _has_nodes(model: Model) -> bool:
    """One kind of file can parse as another, but then its nodes make no sense."""
    graphs = model.graph_defs
    nodes = (node for graph in graphs for node in graph.node)
    return (
        bool(graphs)
        and all(g.node for g in graphs)
        and all(n.name and n.op.isprintable() and n.op for n in nodes)
    )


def as_text(data: bytes) -> str | None:
    """None if it is binary."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    # A binary graph gives each node's op under the tag 0x12, which no text holds.
    if encoding is None and (b"\x12" in data or b"\0" in data):
        return None
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not UTF-8 text (byte {error.start}) nor the binary form of {_KINDS}"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _parsed(text: str, proto: Any) -> Any:
    try:
        return text_format.Parse(text, proto)
    except text_format.ParseError as error:
        raise ValueError(f"it is not a valid text {proto.DESCRIPTOR.name}: {str(error)[:200]}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parts_of(folder: Path, model: Model | None = None) -> list[Path]:
    """The files that the SavedModel in a folder consists of, relative to it, with its graph first.

    Anything else is the user's: an asset is a part only if the graph names it.
    """
    graphs = _model_files(folder) if folder.is_dir() else []
    assets = _assets(model) if model else []
    for graph in graphs if model is None else ():
        with contextlib.suppress(ValueError):  # a damaged graph names none
            assets += _assets(read(graph))
    found = [*graphs, *(path for pattern in _PARTS for path in sorted(folder.glob(pattern)))]
    for asset in (folder / "assets" / name for name in assets):
        found += [asset / name for name in files_in(asset)] if asset.is_dir() else [asset]
    names = (path.relative_to(folder) for path in found if path.is_file() or path.is_symlink())
    return list(dict.fromkeys(names))


def _assets(model: Model) -> list[Path]:
    """Their names within the folder `assets`."""
    names = [asset.filename for meta in model.meta_graphs for asset in meta.asset_file_def]
    for meta in (meta for meta in model.meta_graphs if _ASSETS_KEY in meta.collection_def):
        for packed in meta.collection_def[_ASSETS_KEY].any_list.value:
            if packed.Unpack(asset := MetaGraphDef().asset_file_def.add()):
                names.append(asset.filename)
    return [path for path in map(Path, names) if path.parts and not path.anchor and ".." not in path.parts]


def input_files(model: Model) -> set[Path]:
    """All that the model is read from, with links resolved."""
    folder = model.file.parent
    parts = parts_of(folder, model) if model.is_saved_model else []
    return {path.resolve() for path in (model.file, *(folder / name for name in parts))}


def folder_for(model: Model, path: Path) -> Path:
    """Where a converted SavedModel goes. Raises ValueError if writing there would lose something."""
    if path.name.lower() in _SAVED_MODEL_FILES:
        path = path.parent
    source, target = model.file.parent.resolve(), path.resolve()
    if target.is_relative_to(source) or source.is_relative_to(target):
        place = "lie within" if target != source and target.is_relative_to(source) else "overwrite"
        raise ValueError(f"the output {path} would {place} the input; give it another name")
    if path.exists() and not (path.is_dir() and (_model_files(path) or not any(path.iterdir()))):
        raise ValueError(f"the output {path} exists and is not a SavedModel, so it is not replaced")
    return path


def check_file(path: Path, inputs: Collection[Path]) -> None:
    """Raises ValueError if writing a file there would lose something. `inputs` are resolved."""
    if path.resolve() in inputs:
        raise ValueError(f"the output {path} would overwrite the input; give it another name")
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a device, a pipe or a socket"
        raise ValueError(f"the output {path} is {kind}; give a file name")


def write(model: Model, path: Path) -> None:
    """Text or binary as the suffix says, else like the input. A SavedModel takes its folder's files along."""
    suffix = path.suffix.lower()
    is_text = suffix in _TEXT_SUFFIXES or (model.is_text and suffix != ".pb")
    if model.is_saved_model:
        _copy_all_but_the_graph(model, path)
        is_text, path = model.is_text, path / _SAVED_MODEL_FILES[model.is_text]
    proto = model.proto
    path.write_bytes(
        text_format.MessageToBytes(proto) if is_text else proto.SerializeToString(deterministic=True)
    )
    if model.is_saved_model and not is_text:  # TensorFlow defines no fingerprint for a text graph
        _write_fingerprint(path.parent)


def _write_fingerprint(folder: Path) -> None:
    if fingerprint := fingerprint_of(str(folder)):
        (folder / "fingerprint.pb").write_bytes(fingerprint)
    else:
        warnings.warn(
            "tf_xopt: TensorFlow cannot hash this model, so it has no fingerprint.pb", XoptWarning, 1
        )


def _copy_all_but_the_graph(model: Model, folder: Path) -> None:
    source = model.file.parent
    parts = parts_of(source, model)
    # These would describe the old graph.
    stale = {model.file.name, "fingerprint.pb", "saved_model.cpb", *(p.name for p in _model_files(source))}
    folders = {parent for name in parts for parent in name.parents}
    folders.update(Path(name) for name in ("variables", "assets") if (source / name).is_dir())
    for name in folders:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys((*parts, *files_in(source))):
        if str(name) in stale or name in folders:
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (source / name).is_file():
            shutil.copy2(source / name, folder / name)
        elif (source / name).is_symlink():  # to a folder, which could hold the output, or to nothing
            (folder / name).symlink_to(os.path.realpath(source / name))
