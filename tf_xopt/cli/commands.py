"""What the `xopt` commands that take a model do."""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from pathlib import Path

from tf_xopt.converter import aot, files, models, output, verify
from tf_xopt.options import nearest
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.report import Report, page


def convert(arguments: argparse.Namespace, options: Options) -> None:
    model, pins = files.read(arguments.input), _pins(arguments)
    path, inputs = arguments.output, _inputs(model, arguments)
    if model.is_saved_model:
        path = files.folder_for(model, path)
    else:
        files.check_file(path, inputs)
    converted, reports = models.convert(model, pins, options)
    lines = [str(report) for report in reports]
    with (output.drafting if model.is_saved_model else output.replacing)(path) as draft:
        files.write(converted, draft)
        if arguments.verify:
            written = replace(converted, file=draft / model.file.name)
            lines.append(verify.compare(model, written, pins, options.max_unknown_dim))
        if model.is_saved_model:
            kept = output.merge(draft, path, files.parts_of(path), files.parts_of(draft, converted), inputs)
            lines += [f"Kept {path / name}, and left out the input's file of that name." for name in kept]
    print(*lines, sep="\n\n")


def explain(arguments: argparse.Namespace, options: Options) -> None:
    model, path = files.read(arguments.input), arguments.output
    if path:
        files.check_file(path, _inputs(model, arguments))
    reports = _selected(models.convert(model, _pins(arguments), options)[1], arguments.signature)
    suffix = path.suffix.lower()[1:] if path else ""
    form = arguments.format or (suffix if suffix in ("json", "html") else "text")
    if form == "html":
        text = page.document(arguments.input.name, [report._repr_html_() for report in reports])
    elif form == "json":
        loaded = [json.loads(report.to_json()) for report in reports]
        text = json.dumps(loaded if len(loaded) > 1 else loaded[0], indent=2)
    else:
        text = "\n\n".join(map(str, reports))
    if path:
        with output.replacing(path) as draft:
            draft.write_text(f"{text}\n", encoding="utf-8")
    else:
        print(text)


def tune(arguments: argparse.Namespace, options: Options) -> None:
    print(*models.convert(files.read(arguments.input), _pins(arguments), options)[1], sep="\n\n")


def compile_ahead(arguments: argparse.Namespace, options: Options) -> None:
    model, path = files.read(arguments.input), arguments.output
    if arguments.emit != "objects":
        files.check_file(path, _inputs(model, arguments))
    elif path.exists() and not (
        path.is_dir() and {Path(p.name) for p in path.iterdir()} <= {*aot.parts_of(path)}
    ):
        raise ValueError(f"the output {path} holds other files, so it is not replaced")
    original, rewritten, report = aot.prepare(model, _pins(arguments), arguments.signature, options)
    if arguments.emit != "objects":
        with output.replacing(path) as draft:
            draft.write_text(aot.compiler_input(rewritten, arguments.emit), encoding="utf-8")
        lines = [f"Wrote {path}"]
    else:
        with output.drafting(path) as draft:
            sizes = aot.build(original, rewritten, draft, arguments.cpp_class)
            output.merge(draft, path, aot.parts_of(path), aot.parts_of(draft))
        lines = [sizes, f'Include "model.h", and build with: {path / "build.sh"} main.cc -o program']
    print(report, "", *lines, sep="\n")


def _inputs(model: files.Model, arguments: argparse.Namespace) -> set[Path]:
    return files.input_files(model) | ({arguments.config.resolve()} if arguments.config else set())


def _selected(reports: list[Report], signature: str | None) -> list[Report]:
    names = [report.name for report in reports]
    if signature and signature not in names:
        raise ValueError(f"it has no signature {signature!r}; did you mean {nearest(signature, names)!r}?")
    return [report for report in reports if signature in (None, report.name)]


def _pins(arguments: argparse.Namespace) -> models.Pins:
    outputs = [name.strip() for names in arguments.outputs for name in names.split(",") if name.strip()]
    return models.Pins(
        outputs, dict(arguments.input_shape), arguments.config and files.read_config(arguments.config)
    )
