"""Differentiates a rewritten GraphDef, as someone who loads it would."""

import json

import numpy as np
import tensorflow as tf

import tf_xopt


def assert_same_gradients(fn, args, pass_name):
    """Asserts that the pass rewrote `fn`, and that the gradients of its sum are those of the original."""
    args = [tf.convert_to_tensor(arg) for arg in args]
    concrete = tf.function(fn, autograph=False).get_concrete_function(*args)
    inputs, outputs = ([t.name for t in tensors] for tensors in (concrete.inputs, concrete.outputs))
    graph_def, report = tf_xopt.optimize_graph_def(concrete.graph.as_graph_def(), outputs)
    entries = json.loads(report.to_json())["entries"]
    assert (pass_name, "rewritten") in [(entry["pass_name"], entry["kind"]) for entry in entries]

    def stored(*args):
        return tf.graph_util.import_graph_def(graph_def, dict(zip(inputs, args)), outputs)

    def gradients(function):
        return tf.function(lambda *xs: tf.gradients(function(*xs), xs), autograph=False)(*args)

    for got, want in zip(gradients(stored), gradients(fn), strict=True):
        np.testing.assert_allclose(tf.convert_to_tensor(got), want, rtol=1e-4, atol=1e-5)
