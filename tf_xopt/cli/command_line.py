"""The words that `xopt` takes."""

from __future__ import annotations

import argparse
import math
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from tf_xopt import options as option_table


def parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command with its own arguments, and the rewriter's flags. Raises ValueError for a bad value."""
    parser, own_flags = _parser()
    rest, flags = _separate_flags(list(words), own_flags)
    arguments = parser.parse_args(rest)
    if arguments.command != "run":
        arguments.input_shape = list(map(_input_shape, arguments.input_shape))
    if arguments.command == "convert":
        arguments.tolerance = None if arguments.tolerance is None else _tolerance(arguments.tolerance)
        arguments.samples = list(map(_named_file, arguments.samples))
        arguments.verify |= bool(arguments.samples) or arguments.tolerance is not None
    return arguments, flags + ["--autotune"] * (arguments.command == "tune")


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
    flag([convert], "verify", "run both models, and fail if their results differ", action="store_true")
    flag(
        [convert],
        "samples",
        "verify on these inputs, not random ones: .npz, .npy, TFRecord or a JSON request; may be repeated",
        metavar="[NAME=]FILE",
        **repeated,
    )
    flag([convert], "tolerance", "verify to this relative error (default: 1e-4 for float32)", metavar="ERROR")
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


def _input_shape(text: str) -> tuple[str, list[int]]:
    name, _, dims = text.rpartition(":")
    sizes = dims.lower().replace(",", "x").split("x") if dims else []
    if not name or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"--input_shape={text} is not of the form NAME:1000x3")
    return name, [int(size) for size in sizes]


def _tolerance(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < 1:
        raise ValueError(f"--tolerance={text} is not a relative error, from 0 to below 1, such as 1e-3")
    return number


def _named_file(text: str) -> tuple[str, Path]:
    """The name is empty if there is none. No shell expands a ~ that follows an equals sign."""
    name, is_named, file = text.partition("=")
    if not is_named or Path(text).expanduser().exists():
        name, file = "", text
    if not Path(file).expanduser().is_file():
        raise ValueError(f"--samples={text}: no such file")
    return name, Path(file).expanduser()
