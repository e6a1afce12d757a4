"""Carries a refusal out of a running graph, which turns every Python exception into one of its own."""

from __future__ import annotations

import collections
import contextlib
import uuid
from collections.abc import Iterator

import tensorflow as tf

from tf_xopt.errors import MemoryLimitError

# With the marks that their messages carry. A plain `tf.function` never collects its own.
_under_way: collections.deque[tuple[str, MemoryLimitError]] = collections.deque(maxlen=64)


@contextlib.contextmanager
def sending_refusals() -> Iterator[None]:
    """For around Python that a graph calls. The graph's caller gets a `ResourceExhaustedError`."""
    try:
        yield
    except MemoryLimitError as error:
        mark = f"tf_xopt refusal {uuid.uuid4().hex[:12]}"
        _under_way.append((mark, MemoryLimitError(str(error), error.smallest_limit)))
        raise MemoryError(f"{error}\n({mark})") from None


@contextlib.contextmanager
def raising_refusals() -> Iterator[None]:
    """For around an eager call of a graph. What was sent from within arrives as a `MemoryLimitError`."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        for mark, refusal in list(_under_way):
            if mark in error.message:
                raise refusal from None
        raise
