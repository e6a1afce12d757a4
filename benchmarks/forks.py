"""Runs a job in a new process, forked from one that has imported TensorFlow and has run no op.

That saves several seconds for each case. TensorFlow chooses its allocator as it is imported, so each
allocator has a parent of its own.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

# PyTorch has no pool on a CPU. Huge pages spare it most of its page faults.
POOLED = {"TF_ENABLE_ONEDNN_OPTS": "1", "THP_MEM_ALLOC_ENABLE": "1"}


def plain(job, environment):
    """The parent is this process, which must have imported TensorFlow with TF_ENABLE_ONEDNN_OPTS=0."""
    return _run(job, environment, get_context("fork"))


def pooled(job, environment):
    """The parent is a server, which keeps the environment of the first call."""
    context = get_context("forkserver")
    context.set_forkserver_preload(["tensorflow"])
    return _run(job, environment | POOLED, context)


def _run(job, environment, context):
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as pool:
        outcome = pool.submit(job)
    if error := outcome.exception():
        print(str(error.__cause__ or error)[-1000:], file=sys.stderr)
        return {"skipped": "failed"}
    return outcome.result()
