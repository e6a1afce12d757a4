"""What the `xopt` commands that take a model do."""

from __future__ import annotations

import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path

from tf_xopt.converter import aot, files, models, output, samples, verify
from tf_xopt.converter.checks import checks_for
from tf_xopt.options import nearest
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.report.summary import Report, page_of


def convert(arguments: argparse.Namespace, options: Options) -> None:
    model, pins = files.read(arguments.input), _pins(arguments)
    path, inputs = arguments.output, _inputs(model, arguments)
    inputs |= {file.resolve() for _, file in arguments.samples}
    if model.is_saved_model:
        path = files.folder_for(model, path)
    else:
        files.check_file(path, inputs)
    given = samples.read(arguments.samples)
    checks = checks_for(model, pins, given, options.max_unknown_dim) if arguments.verify else []
    converted, reports = models.convert(model, pins, options)
    lines = [str(report) for report in reports]
    with (output.drafting if model.is_saved_model else output.replacing)(path) as draft:
        files.write(converted, draft)
        if arguments.verify:
            written = replace(converted, file=draft / model.file.name)
            lines.append(verify.compare(checks, written, arguments.tolerance, options.max_unknown_dim))
        if not model.is_saved_model:
            _show(*lines)
            return
        merge = output.plan_merge(draft, path, files.parts_of(path), files.parts_of(draft, converted), inputs)
        _show(
            *lines, *(f"Kept {path / n}, and left out the input's file of that name." for n in merge.left_out)
        )
        merge.carry_out()


def explain(arguments: argparse.Namespace, options: Options) -> None:
    model, path = files.read(arguments.input), arguments.output
    if path:
        files.check_file(path, _inputs(model, arguments))
    reports = _selected(models.convert(model, _pins(arguments), options)[1], arguments.signature)
    suffix = path.suffix.lower()[1:] if path else ""
    form = arguments.format or (suffix if suffix in ("json", "html") else "text")
    if form == "html":
        text = page_of(arguments.input.name, reports)
    elif form == "json":
        loaded = [json.loads(report.to_json()) for report in reports]
        text = json.dumps(loaded if len(loaded) > 1 else loaded[0], indent=2)
    else:
        text = "\n\n".join(map(str, reports))
    if path:
        with output.replacing(path) as draft:
            draft.write_text(f"{text}\n", encoding="utf-8")
    else:
        _show(text)


def tune(arguments: argparse.Namespace, options: Options) -> None:
    _show(*models.convert(files.read(arguments.input), _pins(arguments), options)[1])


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
            _show(report, f"Wrote {path}")
    else:
        with output.drafting(path) as draft:
            sizes = aot.build(original, rewritten, draft, arguments.cpp_class)
            merge = output.plan_merge(draft, path, aot.parts_of(path), aot.parts_of(draft))
            script = shlex.quote(str(path / "build.sh"))
            _show(report, f'{sizes}\nInclude "model.h", and build with: {script} main.cc -o program')
            merge.carry_out()


def _show(*paragraphs: object) -> None:
    """Comes before an output takes its place, so that a command that fails here has changed nothing.

    It is one write, which a reader such as `head` cannot cut short.
    """
    print("\n\n".join(map(str, paragraphs)) + "\n", end="", flush=True)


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
