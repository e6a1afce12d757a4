"""Keeps Python that a graph calls from waiting for the very threads that it holds.

A few threads run all graphs. A call back into Python holds one, and a function that it calls needs another.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

import tensorflow as tf


class _Thread(threading.local):
    is_called_back = False


_thread, _lock = _Thread(), threading.Lock()
_waiting: set[int] = set()  # the pool's threads that wait for a function


@contextlib.contextmanager
def called_back() -> Iterator[None]:
    before, _thread.is_called_back = _thread.is_called_back, True
    try:
        yield
    finally:
        _thread.is_called_back = before


def is_called_back() -> bool:
    return _thread.is_called_back


@contextlib.contextmanager
def waiting() -> Iterator[bool]:
    """For around a call from a call back. Tells whether a thread is left to run it."""
    with _lock:
        if has_thread := len(_waiting) + 1 < _size():
            _waiting.add(threading.get_ident())
    try:
        yield has_thread
    finally:
        _waiting.discard(threading.get_ident())


def cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _size() -> int:
    chosen = tf.config.threading.get_inter_op_parallelism_threads()
    return chosen or int(os.environ.get("TF_NUM_INTEROP_THREADS") or 0) or cores()
