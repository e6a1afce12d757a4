"""A line on the terminal while planning takes long. Elsewhere, and for a quick plan, it is silent."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

from tf_xopt.report import names

_QUIET_SECONDS, _FRAME_SECONDS = 2.0, 0.2
_screen = threading.Lock()  # threads that plan at the same time take turns at the one line
_current: ContextVar[_Line | None] = ContextVar("progress", default=None)


class _Line:
    """A thread of its own draws it, so the clock runs on during a long step."""

    def __init__(self, title: str, terminal: TextIO) -> None:
        self.title, self.step = title, ""
        self._terminal, self._start = terminal, time.monotonic()

    def show(self) -> None:
        self._hidden = threading.Event()
        self._painter = threading.Thread(target=self._paint, args=[self._hidden], daemon=True)
        self._painter.start()

    def hide(self) -> None:
        """Returns when the line is blank."""
        self._hidden.set()
        self._painter.join()

    def _paint(self, hidden: threading.Event) -> None:
        if hidden.wait(max(_FRAME_SECONDS, self._start + _QUIET_SECONDS - time.monotonic())):
            return
        while not _screen.acquire(blocking=False):
            if hidden.wait(_FRAME_SECONDS):
                return
        try:
            with contextlib.suppress(OSError, ValueError):  # the terminal has gone
                self._paint_until(hidden)
        finally:
            _screen.release()

    def _paint_until(self, hidden: threading.Event) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        console = Console(file=self._terminal, force_jupyter=False)

        def text() -> Text:
            """It leaves room for the terminal's echo of Ctrl-C, which must not start a second line."""
            words = f"tf_xopt, {time.monotonic() - self._start:.0f} s: {self.title}{self.step}"
            return Text(names.head(words, max(console.width - 4, 8)), no_wrap=True, overflow="crop")

        if not console.is_interactive:
            return
        # Other threads write to the streams too, so they must not be swapped for rich's own.
        live = Live(
            console=console, get_renderable=text, transient=True, auto_refresh=False,
            redirect_stdout=False, redirect_stderr=False,
        )  # fmt: skip
        with live:
            console.show_cursor()  # a process that is killed could not bring it back
            while not hidden.wait(_FRAME_SECONDS):
                live.refresh()


@contextlib.contextmanager
def showing(title: str) -> Iterator[None]:
    """Within another such block, the outer one's line goes on."""
    if _current.get() or not _is_terminal(sys.stderr):
        yield
        return
    line = _Line(title, sys.stderr)
    line.show()
    token = _current.set(line)
    try:
        yield
    finally:
        _current.reset(token)
        line.hide()


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """For around a warning, which needs a line of its own."""
    if line := _current.get():
        line.hide()
    try:
        yield
    finally:
        if line:
            line.show()


def step(words: str) -> None:
    """Says what is being done now."""
    if line := _current.get():
        line.step = f", {words}"


def _is_terminal(stream: TextIO | None) -> bool:
    """Programs put all sorts of objects in the place of a stream, and may close it."""
    try:
        return bool(stream and stream.isatty())
    except (AttributeError, ValueError):
        return False
