"""Ahead-of-time compilation of a rewritten model, with the tfcompile in TensorFlow's wheel."""

from __future__ import annotations

import copy
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.converter import graph_def as graph_defs
from tf_xopt.converter import linking, models, signals, signatures
from tf_xopt.converter.files import Model
from tf_xopt.graph.importer import Argument, Importer, node_name
from tf_xopt.graph.types import DType, TensorType
from tf_xopt.options import nearest, overlay
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.report import Report
from tf_xopt.runtime.source import runnable
from tf_xopt.sizes import format_size
from tf_xopt.tf_internals import ahead_of_time

_FILES = ("build.sh", "model.h", "model.o", "model_metadata.o", "model_constants.o")


@dataclass
class Frozen:
    """A graph without variables. Its inputs and outputs are tensors, by the names that C++ knows them by."""

    graph_def: Any
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    def input_type(self, tensor: str) -> tuple[tf.TensorShape, tf.DType]:
        node = next(node for node in self.graph_def.node if node.name == node_name(tensor))
        shape = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
        return shape, tf.as_dtype(node.attr["dtype"].type)


def prepare(
    model: Model, pins: models.Pins, key: str | None, options: Options
) -> tuple[Frozen, Frozen, Report]:
    """The model as it was written, and rewritten."""
    model = replace(model, proto=copy.deepcopy(model.proto))
    graph_defs.check_size(model.graph_defs[0])
    original = _frozen(model, pins, key)
    for name, tensor in original.inputs.items():
        if not (shape := original.input_type(tensor)[0]).is_fully_defined():
            raise ValueError(
                f"compiled code has fixed sizes, and {name!r} is {shape}: pass --input_shape={name}:SIZES"
            )
    compiled = overlay(options, Options(jit_compile=True))
    graph_def, report = graph_defs.convert(original.graph_def, list(original.outputs.values()), {}, compiled)
    return original, replace(original, graph_def=graph_def), report


def _frozen(model: Model, given: models.Pins, key: str | None) -> Frozen:
    pins, graph_def = models.resolved(model, given), model.graph_defs[0]
    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
    served = signatures.served(model.meta_graphs[0]) if model.meta_graphs else {}
    if served and not pins.outputs:
        key = key or ("serving_default" if len(served) > 1 else next(iter(served)))
        if key not in served:
            raise ValueError(f"it has no signature {key!r}; did you mean --signature={nearest(key, served)}?")
        inputs, outputs = (
            {k: io[k].name for k in sorted(io)} for io in (served[key].inputs, served[key].outputs)
        )
    else:
        names = graph_defs.output_names(graph_def, pins.outputs or None)
        outputs = {name.removesuffix(":0"): name for name in names if not name.startswith("^")}
    if given.config:
        inputs = {feed.name or feed.id.node_name: f"{feed.id.node_name}:0" for feed in given.config.feed}
        outputs = {
            fetch.name or fetch.id.node_name: name for fetch, name in zip(given.config.fetch, pins.outputs)
        }
    graph_def = graph_defs.with_shapes(
        graph_def, {inputs.get(name, name): dims for name, dims in pins.shapes.items()}
    )
    nodes = [node_name(name) for name in outputs.values()]
    if model.is_saved_model:
        for node in tf.compat.v1.graph_util.extract_sub_graph(graph_def, nodes).node:
            if node.op == "VarHandleOp" and tf.as_dtype(node.attr["dtype"].type) == tf.string:
                raise ValueError(f"it needs the asset or text variable {node.name!r}, and XLA has no strings")
        tags = model.meta_graphs[0].meta_info_def.tags
        graph_def = ahead_of_time.freeze(str(model.file.parent), tags, graph_def, nodes)
    graph_def = tf.compat.v1.graph_util.extract_sub_graph(graph_def, nodes)
    if any(node.op in ("VarHandleOp", "VariableV2") for node in graph_def.node):
        raise ValueError("it has variables but not their values; freeze it, or give a SavedModel")
    used = [node.name for node in graph_def.node if node.op == "Placeholder"]
    inputs = {name: tensor for name, tensor in inputs.items() if node_name(tensor) in used}
    inputs |= {name: f"{name}:0" for name in used if name not in map(node_name, inputs.values())}
    return Frozen(graph_def, inputs, outputs)


def compiler_input(frozen: Frozen, stage: str) -> str:
    """`stage` is `hlo` or `stablehlo`."""
    graph_def = frozen.graph_def
    nodes = [node for node in graph_def.node if node.op != "Placeholder"]
    types = {node_name(tensor): frozen.input_type(tensor) for tensor in frozen.inputs.values()}
    parameters = [
        (name, Argument(TensorType(DType(t.name), tuple(shape)))) for name, (shape, t) in types.items()
    ]
    graph = Importer(graph_def.library).function_graph(
        "main", nodes, parameters, [*frozen.outputs.values()], [], True
    )
    specs = [tf.TensorSpec(*type) for type in types.values()]
    function = runnable(graph, is_compiled=True)
    main = tf.function(
        lambda *inputs: tf_internals.call_raw(function, inputs), autograph=False, jit_compile=True
    )
    return str(main.experimental_get_compiler_ir(*specs)(stage))


def parts_of(folder: Path) -> list[Path]:
    """What `build` wrote in a folder, relative to it. The names are common, so its script must be there."""
    script = folder / "build.sh"
    is_ours = script.is_file() and linking.USAGE.encode() in script.read_bytes()
    return [Path(name) for name in _FILES if is_ours and (folder / name).is_file()]


def build(original: Frozen, rewritten: Frozen, folder: Path, cpp_class: str) -> str:
    """Writes the objects, the header and a build script. Returns a sentence on the temporary buffer."""
    if not re.fullmatch(r"([A-Za-z_]\w*::)*[A-Za-z_]\w*", cpp_class, re.ASCII):
        raise ValueError(f"--cpp_class={cpp_class} is not a C++ class name")
    folder.mkdir()
    after = _compile(rewritten, folder, cpp_class)
    (folder / "build.sh").write_text(linking.build_script(folder))
    (folder / "build.sh").chmod(0o755)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            before = _compile(original, Path(scratch), cpp_class)
        except ValueError:
            before = "does not compile"
    return f"Temporary buffer: {before} -> {after}"


def _compile(frozen: Frozen, folder: Path, cpp_class: str) -> str:
    config = ahead_of_time.CompileConfig()
    for entries, tensors in ((config.feed, frozen.inputs), (config.fetch, frozen.outputs)):
        for name, tensor in tensors.items():
            entry = entries.add(name=re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII))
            entry.id.node_name, entry.id.output_index = node_name(tensor), int(tensor.partition(":")[2] or 0)
    for feed, tensor in zip(config.feed, frozen.inputs.values()):
        feed.shape.CopyFrom(frozen.input_type(tensor)[0].as_proto())
    with tempfile.TemporaryDirectory() as scratch:
        graph, settings = Path(scratch, "graph.pb"), Path(scratch, "config.pb")
        graph.write_bytes(frozen.graph_def.SerializeToString(deterministic=True))
        settings.write_bytes(config.SerializeToString())
        system = "apple-darwin" if sys.platform == "darwin" else "pc-linux"
        arguments = [
            str(graph),
            str(settings),
            cpp_class,
            f"{platform.machine()}-{system}",
            str(folder / "model"),
        ]
        # In a process of its own, because XLA reads its flags once, and aborts on some graphs.
        code = f"import sys; from {ahead_of_time.__name__} import tfcompile; tfcompile(*sys.argv[1:])"
        status, log = _run([sys.executable, "-c", code, *arguments], scratch)
    if status:
        # An exception, or a fatal log line in either of TensorFlow's formats.
        causes = re.findall(r"^(?:[\w.]+Error: |(?:F\d+|[\d :.-]+ F) .*?\] )(.*)", log, re.MULTILINE)
        raise ValueError(f"tfcompile cannot compile it: {causes[-1][:400] if causes else f'status {status}'}")
    size = re.search(r"temp bytes total:\s*(\d+)", (folder / "model.h").read_text())
    return format_size(int(size[1])) if size else "unknown"


def _run(command: list[str], scratch: str) -> tuple[int, str]:
    """Its status, and what it logged. A signal that ends this process ends that one first."""
    environment = {**os.environ, "TMPDIR": scratch}
    children: list[subprocess.Popen[bytes]] = []

    def kill(number: int) -> None:
        for child in children:
            child.kill()

    with signals.postponed(kill) as received:
        children.append(
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        )
        if received:
            kill(received[0])
        log = children[0].communicate()[0].decode(errors="replace")
    if sys.__stderr__:  # where this process's own TensorFlow logs
        sys.__stderr__.write(log)
    return children[0].returncode, log
