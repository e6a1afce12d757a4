"""Measures one point of a network's curve of time against memory, in the process that it is given."""

import json
import sys

import tensorflow as tf

import tf_xopt
from benchmarks.measure import load_compiler, measure_calls
from benchmarks.networks import ACCUMULATION, CURVES, RECOMPUTATION


def measure(name, engine, limit=None, size=None):
    load_compiler()
    network = CURVES[name].build()
    if engine == "tf_xopt":
        function = tf_xopt.function(network.step, memory_limit=limit, strict=True)
    elif engine == ACCUMULATION:
        function = network.accumulating_step(size)
    elif engine in RECOMPUTATION:
        function = tf.function(network.recomputing_step, jit_compile=engine == RECOMPUTATION[0])
    else:
        function = tf.function(network.step, jit_compile=True)
    return measure_calls(lambda: function(*network.args), least_seconds=8)


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
