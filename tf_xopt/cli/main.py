"""The `xopt` command. TensorFlow is imported only once there is work for it."""

from __future__ import annotations

import argparse
import os
import runpy
import shlex
import sys
import warnings
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from tf_xopt import options as option_table
from tf_xopt.errors import MemoryLimitError, XoptWarning
from tf_xopt.proto.options_pb2 import Options


class _UserError(Exception):
    """Shown as one line, without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    parser, own_flags = _parser()
    words, flags = _separate_flags(list(sys.argv[1:] if argv is None else argv), own_flags)
    arguments = parser.parse_args(words)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    flags += ["--autotune"] * (arguments.command == "tune")
    try:
        try:
            options = option_table.with_environment(option_table.from_flags(flags))
        except ValueError as error:
            raise _UserError(error) from None
        if arguments.command == "run":
            _run(arguments.script, arguments.arguments, flags)
        elif arguments.command == "tune":
            _tune(arguments, options, flags)
        else:
            _on_model(arguments, options)
    except _UserError as error:
        print(f"xopt: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0


def _parser() -> tuple[argparse.ArgumentParser, set[str]]:
    """The parser, and the names of the flags that are not the rewriter's options."""
    about = "Reorder and tile TensorFlow graphs so that they run fast within a memory limit."
    parser = argparse.ArgumentParser(prog="xopt", description=about)
    commands, own = parser.add_subparsers(dest="command", required=True), {"help"}

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")

    def flag(parsers: Sequence[argparse.ArgumentParser], name: str, help: str, **settings: Any) -> None:
        own.add(name)
        for each in parsers:
            each.add_argument(f"--{name}", help=help, **settings)

    convert = command("convert", "rewrite a GraphDef, a MetaGraph or a SavedModel")
    explain = command("explain", "report what a conversion would do")
    aot = command("aot", "rewrite a model and compile it for use from C++")
    tune = command("tune", "time a model's or a script's loops, for --autotune to use later")
    run = command("run", "run a script with its tf.functions rewritten; options go before the script")
    for each in (convert, explain, aot):
        each.add_argument(
            "input", metavar="IN", type=Path, help="a binary or text file, or a SavedModel folder"
        )
    convert.add_argument("output", metavar="OUT", type=Path, help="text if .pbtxt, binary if .pb, else as IN")
    aot.add_argument(
        "output", metavar="OUT", type=Path, help="a folder; with --emit=hlo or stablehlo, a file"
    )
    tune.add_argument(
        "input", metavar="IN", type=Path, nargs="?", help="a model, or a script that ends in .py"
    )
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    readers, repeated = (convert, explain, aot, tune), {"action": "append", "default": []}
    flag(
        readers,
        "outputs",
        "tensors to keep (default: the signatures, or all that nothing reads)",
        metavar="A,B",
        **repeated,
    )
    flag(readers, "input_shape", "repeat for each input", metavar="NAME:1000x3", **repeated)
    flag(readers, "config", "a tfcompile configuration of feeds and fetches", metavar="FILE", type=Path)
    flag(
        [convert],
        "verify",
        "run both models on random inputs, and report the difference",
        action="store_true",
    )
    flag([explain, aot], "signature", "which signature of a SavedModel", metavar="KEY")
    flag([explain], "output", "write to this file", metavar="FILE", type=Path)
    flag([explain], "format", "default: as the file's suffix says, or text", choices=["text", "json", "html"])
    flag([aot], "emit", "what to write", choices=["objects", "hlo", "stablehlo"], default="objects")
    flag([aot], "cpp_class", "the generated class (default: Model)", metavar="NAME", default="Model")
    flag([tune], "fit", "learn a ranking model from the cache, and use it if it wins", action="store_true")
    flag([tune], "export", "write the cached measurements as TpuGraphs arrays", metavar="FOLDER", type=Path)
    # These are here for the help. Their values are parsed like XOPT_FLAGS, by `_separate_flags`.
    for each in (*readers, run):
        group = each.add_argument_group("rewriter options (also read from XOPT_FLAGS)")
        for name in option_table.FIELDS:
            count = "?" if option_table.is_switch(name) else None
            group.add_argument(f"--{name}", nargs=count, metavar="VALUE", help=option_table.help_for(name))
    return parser, own


def _separate_flags(words: list[str], own: Container[str]) -> tuple[list[str], list[str]]:
    """The words for argparse, and the rewriter's flags. Whatever follows a script is the script's."""
    rest: list[str] = []
    flags: list[str] = []
    while words and not (len(rest) > 1 and rest[0] == "run"):
        word = words.pop(0)
        name, has_value, _ = word.removeprefix("--").replace("-", "_").partition("=")
        if not word.startswith("--") or name in own:
            rest.append(f"--{name}{word[2 + len(name) :]}" if word.startswith("--") else word)
            continue
        flags.append(word)
        if words and not has_value and option_table.takes_value(name):
            flags.append(words.pop(0))
    return rest + words, flags


def _on_model(arguments: argparse.Namespace, options: Options) -> None:
    arguments.input_shape = list(map(_input_shape, arguments.input_shape))
    if not arguments.input.exists():
        raise _UserError(f"{arguments.input}: No such file or directory")
    from tf_xopt.cli import commands

    table = {"convert": commands.convert, "explain": commands.explain, "aot": commands.compile_ahead}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=XoptWarning, module="tf_xopt.converter")
            table.get(arguments.command, commands.tune)(arguments, options)
    except OSError as error:
        raise _UserError(f"{error.filename or arguments.input}: {error.strerror or error}") from None
    except (ValueError, MemoryLimitError) as error:
        raise _UserError(f"{arguments.input}: {error}") from None


def _tune(arguments: argparse.Namespace, options: Options, flags: list[str]) -> None:
    from tf_xopt.tuning import cache, learning, tpugraphs

    if arguments.input and arguments.input.suffix.lower() == ".py":
        _run(str(arguments.input), [], flags)
    elif arguments.input:
        _on_model(arguments, options)
    elif not arguments.fit and not arguments.export:
        raise _UserError("tune needs a model or a script, --fit or --export")
    loops = cache.loops()
    if not loops and (arguments.fit or arguments.export):
        raise _UserError(f"{cache.folder()} holds no measurements; tune something first")
    if arguments.fit:
        print(learning.learn(loops.values()))
    if arguments.export:
        try:
            tpugraphs.export(loops, arguments.export)
        except OSError as error:
            raise _UserError(f"{arguments.export}: {error.strerror}") from None
        print(f"Wrote {len(loops)} loops to {arguments.export}")


def _input_shape(text: str) -> tuple[str, list[int]]:
    name, _, dims = text.rpartition(":")
    sizes = dims.lower().replace(",", "x").split("x") if dims else []
    if not name or not all(size.isdecimal() for size in sizes):
        raise _UserError(f"--input_shape={text} is not of the form NAME:1000x3")
    return name, [int(size) for size in sizes]


def _run(script: str, arguments: list[str], flags: list[str]) -> None:
    if not os.path.exists(script):
        raise _UserError(f"{script}: no such file")
    # Through the variable, the flags also reach the script's own tf_xopt.functions.
    os.environ["XOPT_FLAGS"] = f"{os.environ.get('XOPT_FLAGS', '')} {shlex.join(flags)}".strip()
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    from tf_xopt.frontends import dispatch, install

    with install.install():
        try:
            runpy.run_path(script, run_name="__main__")
        finally:
            if not dispatch.has_rewritten.is_set():
                is_all = option_table.with_environment(Options()).all_functions
                advice = "Use --dump_to=FOLDER to see why" if is_all else install.UNCOMPILED_ADVICE
                print(f"xopt: warning: nothing was rewritten. {advice}.", file=sys.stderr)
