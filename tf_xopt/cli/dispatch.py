"""Starts the command that the words ask for. TensorFlow is imported only once there is work for it."""

from __future__ import annotations

import argparse
import functools
import os
import runpy
import shlex
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tf_xopt import options as option_table
from tf_xopt.cli import command_line, process
from tf_xopt.converter import output, signals
from tf_xopt.errors import MemoryLimitError, XoptWarning
from tf_xopt.proto.options_pb2 import Options


class _UserError(Exception):
    """Shown without a traceback: as one line, unless it is laid out in several."""

    def __init__(self, message: object, is_laid_out: bool = False) -> None:
        super().__init__(str(message).rstrip() if is_laid_out else " ".join(str(message).split()))


def prepare(words: Sequence[str]) -> Callable[[], int]:
    """The command, which returns its exit status."""
    try:
        arguments, flags = command_line.parse(words)
        options = option_table.with_environment(option_table.from_flags(flags))
    except ValueError as error:
        return functools.partial(_fail, _UserError(error))
    except SystemExit:
        _flush_help()
        raise
    if arguments.command == "run":
        return functools.partial(_status_of, _run, arguments.script, arguments.arguments, flags)
    if arguments.command == "tune" and _is_script(arguments.input):
        return functools.partial(_status_of, _tune, arguments, options, flags)
    work = (
        (_tune, arguments, options, flags) if arguments.command == "tune" else (_on_model, arguments, options)
    )
    return functools.partial(process.supervised, functools.partial(_status_of, *work))


def _flush_help() -> None:
    try:
        print(end="", flush=True)
    except BrokenPipeError:
        signals.die_of(signal.SIGPIPE)


def _status_of(work: Callable[..., None], *arguments: Any) -> int:
    try:
        work(*arguments)
    except _UserError as error:
        return _fail(error)
    return 0


def _fail(error: _UserError) -> int:
    print(f"xopt: error: {error}", file=sys.stderr)
    return 1


def _is_script(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".py"


def _on_model(arguments: argparse.Namespace, options: Options) -> None:
    if not arguments.input.exists():
        raise _UserError(f"{arguments.input}: No such file or directory")
    from tf_xopt.cli import commands

    table = {"convert": commands.convert, "explain": commands.explain, "aot": commands.compile_ahead}
    try:
        with warnings.catch_warnings():
            # The rewriter's warnings are notes in the report.
            warnings.filterwarnings(
                "ignore", category=XoptWarning, module=r"tf_xopt\.converter\.(?!verify|files)"
            )
            table.get(arguments.command, commands.tune)(arguments, options)
    except OSError as error:
        raise _UserError(f"{error.filename or arguments.input}: {error.strerror or error}") from None
    except (ValueError, MemoryLimitError) as error:
        raise _UserError(f"{arguments.input}: {error}", isinstance(error, MemoryLimitError)) from None


def _tune(arguments: argparse.Namespace, options: Options, flags: list[str]) -> None:
    if _is_script(arguments.input):
        _run(str(arguments.input), [], flags)
    elif arguments.input:
        _on_model(arguments, options)
    elif not arguments.fit and not arguments.export:
        raise _UserError("tune needs a model or a script, --fit or --export")
    if not arguments.fit and not arguments.export:
        return
    from tf_xopt.tuning import cache, learning

    loops = cache.loops()
    if not loops:
        raise _UserError(f"{cache.folder()} holds no measurements; tune something first")
    if arguments.fit:
        print(learning.learn(loops.values()), flush=True)
    if arguments.export:
        try:
            _export(loops, arguments.export)
        except (OSError, ValueError) as error:
            raise _UserError(f"{arguments.export}: {getattr(error, 'strerror', error)}") from None
        print(f"Wrote {len(loops)} loops to {arguments.export}")


def _export(loops: Any, folder: Path) -> None:
    from tf_xopt.tuning import tpugraphs

    folder.parent.mkdir(parents=True, exist_ok=True)
    # After a script, no parent process would remove the draft.
    with signals.postponed() as received, output.drafting(folder) as draft:
        tpugraphs.export(loops, draft)
        new = output.files_in(draft)
        if not received:
            output.plan_merge(draft, folder, [n for n in new if (folder / n).is_file()], new).carry_out()


def _run(script: str, arguments: list[str], flags: list[str]) -> None:
    if not os.path.exists(script):
        raise _UserError(f"{script}: no such file")
    # Through the variable, the flags also reach the script's own tf_xopt.functions.
    os.environ["XOPT_FLAGS"] = f"{os.environ.get('XOPT_FLAGS', '')} {shlex.join(flags)}".strip()
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    with process.starting_tensorflow():
        from tf_xopt.frontends import dispatch, install

    def advise() -> None:
        if not dispatch.has_rewritten.is_set():
            is_all = option_table.with_environment(Options()).all_functions
            advice = "Use --dump_to=FOLDER to see why" if is_all else install.UNCOMPILED_ADVICE
            print(f"xopt: warning: nothing was rewritten. {advice}.", file=sys.stderr)

    with install.install():
        try:
            runpy.run_path(script, run_name="__main__")
        except (Exception, SystemExit):  # but not Ctrl-C, which may have come too early to tell
            advise()
            raise
        advise()
