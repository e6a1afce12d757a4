"""Keeps TensorFlow's logs off stderr, and ends a command cleanly on a signal or a crash.

Python handles a signal only between calls into C++, which can take minutes, and some of TensorFlow's logs
ignore its log level. So the work is done by a child process. Signals kill it at once, and its C++ code writes
to a file. The parent removes its drafts, and shows that file only if it crashed.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import logging
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

from tf_xopt.converter import output, signals
from tf_xopt.errors import XoptWarning

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_CRASH_LINES = 60
_PR_SET_PDEATHSIG = 1
_ERASE_LINE = "\r\x1b[K"


def supervised(work: Callable[[], int]) -> int:
    """Runs `work` in a child process, and returns its status or dies of its signal."""
    # TensorFlow's threads would not survive a fork.
    if "tensorflow" in sys.modules or os.name != "posix" or sys.stderr is None:
        return work()
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPS)
    has_ended = mmap.mmap(-1, 1)  # shared: the child sets it unless C++ code exits or aborts
    with output.sweeping(), tempfile.TemporaryFile() as log:
        child = multiprocessing.get_context("fork").Process(
            target=_work_as_child, args=(work, log, has_ended)
        )
        child.start()
        with signals.postponed(lambda number: _forward(number, child)) as received:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOPS)
            child.join()
            signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPS)
            received.clear()
        log.seek(0)
        last_words = log.read().decode(errors="replace").splitlines()[-_CRASH_LINES:]
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOPS)
    status = child.exitcode or 0
    if status < 0 and sys.stderr.isatty():
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)  # it may hold the planner's progress
    if -status in (*signals.STOPS, signal.SIGPIPE):
        return signals.die_of(-status)
    if status == -signal.SIGKILL:
        print("xopt: error: it was killed, most likely because the memory ran out", file=sys.stderr)
        return 128 - status
    if status < 0 or not has_ended[0]:
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        print(*last_words, f"xopt: error: TensorFlow crashed ({cause})", sep="\n", file=sys.stderr)
    return status if status >= 0 else 128 - status


def _are_logs_wanted() -> bool:
    """The level 3 asks for fatal errors alone, which are shown anyway."""
    return os.environ.get(_LOG_LEVEL, "3") != "3"


def _forward(number: int, child: Any) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(child.pid, number)


def _work_as_child(work: Callable[[], int], log: IO[bytes], has_ended: mmap.mmap) -> None:
    for number in (*signals.heeded(), signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOPS)
    if sys.platform == "linux":  # SIGKILL cannot be forwarded
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if not _are_logs_wanted():
        os.environ.setdefault(_LOG_LEVEL, "2")
        logging.disable(logging.ERROR)
        sys.stderr = os.fdopen(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace")
        os.dup2(log.fileno(), 2)
    warnings.showwarning = _show_warning
    faulthandler.enable(2, all_threads=False)
    try:
        sys.exit(work())
    finally:
        has_ended[0] = True


def _show_warning(message: Warning | str, category: type[Warning], *place: Any, **rest: Any) -> None:
    """Other libraries' warnings go where TensorFlow's logs go."""
    if issubclass(category, XoptWarning):
        print(f"xopt: warning: {str(message).removeprefix('tf_xopt: ')}", file=sys.stderr)
    else:
        print(warnings.formatwarning(message, category, *place[:2]), end="", file=sys.__stderr__)


@contextlib.contextmanager
def starting_tensorflow() -> Iterator[None]:
    """For a process that will run a user's script, and so must keep its own signals and stderr afterwards.

    What the block writes to stderr goes to `tail`, which shows it only if this process crashes.
    """
    os.environ.setdefault(_LOG_LEVEL, "3")
    if _are_logs_wanted() or os.name != "posix" or sys.stderr is None:
        yield
        return
    command = ["tail", "-n", str(_CRASH_LINES)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, start_new_session=True) as tail:

        def stop(number: int) -> None:
            tail.kill()
            tail.wait()
            os._exit(signals.die_of(number))

        stderr = os.dup(2)
        assert tail.stdin
        os.dup2(tail.stdin.fileno(), 2)
        try:
            with signals.postponed(stop):
                yield
        finally:
            tail.kill()
            os.dup2(stderr, 2)
            os.close(stderr)
