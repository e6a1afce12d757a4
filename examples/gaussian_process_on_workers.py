"""Exact Gaussian process regression, with a conjugate-gradient solve that is spread over workers.

    python examples/gaussian_process_on_workers.py

That starts two workers on this machine. On a cluster, run it on each machine with TF_CONFIG set, as for any
MultiWorkerMirroredStrategy.
"""

import argparse
import json
import os
import socket
import subprocess
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf

import tf_xopt

LENGTH_SCALE, NOISE, TOLERANCE, MOST_STEPS = 0.3, 0.5, 1e-2, 500


def kernel(a, b):
    return tf.exp(-0.5 * tf.reduce_sum(((a[:, None] - b[None]) / LENGTH_SCALE) ** 2, -1))


def posterior_mean(x, y, x_new):
    """Plain code for one device. It solves (K + noise² I) w = y, and returns K(x_new, x) w."""
    weights, residual, direction = tf.zeros_like(y), y, y
    error, steps = tf.reduce_sum(y**2), 0
    goal = TOLERANCE**2 * error
    while error > goal and steps < MOST_STEPS:
        product = kernel(x, x) @ direction + NOISE**2 * direction
        length = error / tf.reduce_sum(direction * product)
        weights, residual = weights + length * direction, residual - length * product
        last_error, error = error, tf.reduce_sum(residual**2)
        direction, steps = residual + error / last_error * direction, steps + 1
    return kernel(x_new, x) @ weights, steps


def truth(x):
    return np.sin(6 * x[:, :1]) * np.cos(4 * x[:, 1:])


def work(points, memory_limit):
    options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=120)
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    predict = tf_xopt.function(posterior_mean, memory_limit=memory_limit, strategy=strategy)

    rng = np.random.default_rng(0)  # every worker has all of the data
    x, x_new = rng.random((points, 2), "float32"), rng.random((1000, 2), "float32")
    y = truth(x) + NOISE * rng.standard_normal((points, 1), "float32")
    mean, steps = predict(x, y, x_new)

    worker, error = strategy.cluster_resolver.task_id, np.sqrt(np.mean((mean - truth(x_new)) ** 2))
    if worker == 0:
        print(f"{predict.explain(x, y, x_new)}\n", flush=True)
    sys.stdout.write(f"worker {worker}: {steps} steps, and an RMS error of {error:.4f}\n")


def start_local_workers(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]}
    for s in sockets:
        s.close()
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(count)]
    workers = [
        subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "TF_CONFIG": c}) for c in configs
    ]
    return max([abs(worker.wait()) for worker in workers])


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--points", type=int, default=20_000)
parser.add_argument("--memory_limit", default="100MB")
parser.add_argument("--workers", type=int, default=2, help="how many to start, unless TF_CONFIG is set")
arguments = parser.parse_args()
if "TF_CONFIG" not in os.environ:
    sys.exit(start_local_workers(arguments.workers))
work(arguments.points, arguments.memory_limit)
