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

    def gradients(graph_def):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            sources = [tf.constant(arg) for arg in arrays]
            results = tf.graph_util.import_graph_def(graph_def, dict(zip(inputs, sources)), outputs)
            return session.run([tf.convert_to_tensor(g) for g in tf.gradients(results, sources)])

    arrays = [arg.numpy() for arg in args]
    for got, want in zip(gradients(graph_def), gradients(concrete.graph.as_graph_def()), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
