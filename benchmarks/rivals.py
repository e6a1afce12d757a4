"""The engines that tf_xopt is compared with, each as a call that takes no arguments."""

import functools

import numpy as np
import tensorflow as tf

from benchmarks.peers import PEERS

OURS, UNMERGED = "tf_xopt", "unmerged"
STOCK, BY_HAND, EXECUTOR = "stock XLA", "by hand", "TensorFlow without XLA"


def rival(name, engine, program):
    """None if the program has no such version."""
    if engine not in (STOCK, BY_HAND, EXECUTOR):
        return PEERS[name][engine](*tf.nest.map_structure(np.array, program.args))
    fn = program.by_hand if engine == BY_HAND else program.fn
    return fn and functools.partial(tf.function(fn, jit_compile=engine != EXECUTOR), *program.args)


def not_installed(error):
    return {"skipped": f"{error.name.partition('.')[0]} is not installed"}
