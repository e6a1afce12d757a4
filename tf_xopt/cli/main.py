"""The `xopt` command's entry point. It imports next to nothing, so that Ctrl-C is quiet from the start."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from tf_xopt.converter import signals


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from tf_xopt.cli import dispatch

        command = dispatch.prepare(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return signals.die_of(signal.SIGINT)
    return command()
