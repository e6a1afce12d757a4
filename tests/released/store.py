"""Stores what a user of a release could have stored, in a folder beside this file.

Run it with that release's code first on the path, and the oldest TensorFlow that it supports:

    PYTHONPATH=RELEASE python tests/released/store.py tests/released/COMMIT

The files are then never made again, since the point is that later code still opens them.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_xopt

X, Y, V = (
    np.sin(np.arange(rows * columns, dtype="float32") ** 2 % 97).reshape(rows, columns)
    for rows, columns in [(203, 3), (151, 3), (151, 2)]
)
LIMIT = "60KB"
TUNING = {"autotune": True, "autotune_candidates": 3}
# Rows and options. A planner that counts memory otherwise starts from another tile in the second loop.
TUNED = [
    (200, {"tensor_size_threshold": "50KB", "tensor_split_size": "30KB"}),
    (203, {"memory_limit": "100KB"}),
]


def kernel_product(x, y, v):
    return tf.exp(-0.5 * tf.reduce_sum((x[:, None] - y[None]) ** 2, -1)) @ v


def xopt(*words):
    subprocess.run([sys.executable, "-P", "-m", "tf_xopt", *words], check=True)


def save(path, wrap, **options):
    module = tf.Module()
    module.v = tf.Variable(V)
    module.f = wrap(lambda x: kernel_product(x, Y, module.v), [tf.TensorSpec([None, 3], name="x")], **options)
    tf.saved_model.save(module, str(path), module.f)


def store(folder, scratch):
    os.environ["XOPT_CACHE"] = str(folder / "cache")
    graph = tf.function(kernel_product).get_concrete_function(X, Y, V).graph
    (scratch / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    save(scratch / "model", tf.function)
    save(folder / "saved", tf_xopt.function, memory_limit=LIMIT, max_unknown_dim=300)
    limit = f"--memory_limit={LIMIT}"
    for words in (
        ["convert", scratch / "graph.pb", folder / "graph.pb", limit, "--jit_compile=false"],
        ["convert", scratch / "model", folder / "converted", limit, "--max_unknown_dim=300"],
        ["explain", scratch / "graph.pb", "--output", folder / "report.json", limit],
    ):
        xopt(*words)
    for rows, options in TUNED:
        tf_xopt.function(kernel_product, **TUNING, **options).explain(X[:rows], Y, V)
    xopt("tune", "--fit")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        store(Path(sys.argv[1]), Path(scratch))
