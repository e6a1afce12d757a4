"""Keeps the signals that end a command away from steps that must not be cut in half."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator

STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def heeded() -> list[signal.Signals]:
    """Those that this process was not told to ignore, as by nohup."""
    return [number for number in STOPS if signal.getsignal(number) != signal.SIG_IGN]


@contextlib.contextmanager
def postponed(react: Callable[[int], object] = lambda number: None) -> Iterator[list[int]]:
    """Gives the list of the signals that arrive. `react` hears of each at once.

    If the list is not empty when the block ends, its first signal then has its usual effect.
    """
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        react(number)

    previous = {number: signal.signal(number, handle) for number in heeded()}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def die_of(number: int) -> int:
    """Ends the process so that a shell sees the signal, and stops its loop or script too.

    Returns the shell's status for it where a signal cannot do that, as in a container's first process.
    """
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    return 128 + number
