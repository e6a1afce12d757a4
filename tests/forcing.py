"""A function that only preparatory passes change runs as written, which would hide their faults."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from tf_xopt import pipeline

_optimize = pipeline.optimize


@contextmanager
def always_rewritten():
    """What is planned in this context runs in its rewritten form, whether or not that is any better."""

    def optimize(*args, **kwargs):
        return replace(_optimize(*args, **kwargs), is_worth_running=True)

    with mock.patch.object(pipeline, "optimize", optimize):
        yield
