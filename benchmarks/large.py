"""Measures one program that is too large to run as written, in the process that it is given."""

import json
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import tf_xopt
from benchmarks.catalogue import MB, Program, broadcast_distances, normal
from benchmarks.measure import load_compiler, measure_calls
from benchmarks.records import machine
from benchmarks.rivals import not_installed


def conjugate_gradients(points=50_000):
    def solve(x, b):
        k = tf.exp(-0.5 * broadcast_distances(x, x)) + tf.eye(points, dtype=x.dtype)

        def step(i, u, r, p):
            kp, norm = k @ p, tf.reduce_sum(r * r)
            length = norm / tf.reduce_sum(p * kp)
            rest = r - length * kp
            return i + 1, u + length * p, rest, rest + tf.reduce_sum(rest * rest) / norm * p

        return tf.while_loop(lambda i, *_: i < 3, step, (0, tf.zeros_like(b), b, b))[1]

    return Program(solve, tuple(normal(points, width, dtype=np.float64) for width in (3, 1)))


def gpflow_sgpr(points=200_000, inducing=1_000):
    import gpflow

    x = normal(points, 4, dtype=np.float64).numpy()
    y = np.sin(x[:, :1]) + normal(points, 1, dtype=np.float64, scale=0.1).numpy()
    model = gpflow.models.SGPR((x, y), gpflow.kernels.Matern32(), x[:inducing].copy())

    def loss_and_gradients():
        with tf.GradientTape() as tape:
            loss = model.training_loss()
        return loss, tape.gradient(loss, model.trainable_variables)

    return Program(loss_and_gradients, ())


class Large(NamedTuple):
    build: Callable[[], Program]
    title: str
    limit: int


LARGE = {
    "conjugate_gradients": Large(
        conjugate_gradients, "Three steps of conjugate gradients on a 50,000-point kernel, float64", 256 * MB
    ),
    "gpflow_sgpr": Large(
        gpflow_sgpr,
        "[GPflow's SGPR](../examples/gpflow_sgpr.py), 200,000 points and 1,000 inducing points, "
        "loss and gradients",
        512 * MB,
    ),
}


def measure(name):
    load_compiler()
    try:
        program = LARGE[name].build()
    except ModuleNotFoundError as error:
        return not_installed(error)
    function = tf_xopt.function(program.fn, memory_limit=LARGE[name].limit, strict=True)
    result = measure_calls(lambda: function(*program.args))
    if "seconds" in result:
        result["bytes_as_written"] = json.loads(function.explain(*program.args).to_json())[
            "counted_bytes_before"
        ]
    return result | {"machine": machine()}  # GPflow's environment has another TensorFlow


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
