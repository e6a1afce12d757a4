"""Ends a wait for other workers once the strategy's timeout has passed.

Collectives can time themselves, but each then leaves threads asleep for the whole timeout, and a solver that
makes hundreds a second runs out of them.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator

import tensorflow as tf

from tf_xopt.runtime.spread.replicas import Replicas
from tf_xopt.tf_internals import strategies

_CHECKS = 4  # in one timeout


class _Watchdog:
    """For the one call that is under way. An aborted worker fails those that wait for it in turn."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._deadline = self._next_check = math.inf
        self._problem, self._peer, self._timeout = "", "", 0.0

    def waiting(self, seconds: float, problem: str) -> None:
        """The wait that starts now may last this long."""
        with self._changed:
            self._deadline, self._next_check, self._problem = time.monotonic() + seconds, math.inf, problem
            self._wake()

    def running(self, replicas: Replicas) -> None:
        """A call may take any time, for as long as the next worker answers."""
        with self._changed:
            self._peer, self._timeout = replicas.peer, replicas.timeout
            self._deadline, self._next_check = math.inf, time.monotonic() + replicas.timeout / _CHECKS
            self._wake()

    def resting(self) -> None:
        with self._changed:
            self._deadline = self._next_check = math.inf

    def _wake(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="tf_xopt watchdog", daemon=True)
            self._thread.start()
        self._changed.notify()

    def _watch(self) -> None:
        while True:
            with self._changed:
                while (left := min(self._deadline, self._next_check) - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                problem = self._problem if self._deadline < math.inf else ""
                self._deadline, self._next_check = math.inf, time.monotonic() + self._timeout / _CHECKS
            if not problem and not strategies.answers(self._peer, self._timeout / 2):
                # It may have left in good order, after a call that has ended here too by now.
                problem = f"{self._peer} does not answer" if self._next_check < math.inf else ""
            if problem:
                self.resting()
                strategies.abort_collectives(tf.errors.DEADLINE_EXCEEDED, f"tf_xopt: {problem}")


watchdog = _Watchdog()


@contextlib.contextmanager
def waiting_at_most(seconds: float, problem: str) -> Iterator[None]:
    watchdog.waiting(seconds, problem)
    try:
        yield
    finally:
        watchdog.resting()
