"""Times the planning of one large graph, or the refusal of its limit. Nothing is run."""

import itertools
import json
import sys
import time

import keras
import tensorflow as tf

import tf_xopt
from benchmarks.catalogue import broadcast_distances


def stencil():
    def fn(u):
        for _ in range(20):
            u = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u

    return fn, [tf.TensorSpec([8000, 8000])], "64MB"


def kernel_chain():
    def fn(x, v):
        for _ in range(1176):
            v = tf.tanh(tf.exp(tf.matmul(x + v, x, transpose_b=True)) @ v)
        return v

    return fn, [tf.TensorSpec([4000, 8])] * 2, "16MB"


def all_pairs():
    def fn(*clouds):
        pairs = itertools.combinations(clouds, 2)
        return tf.stack([tf.reduce_mean(tf.exp(-broadcast_distances(x, y))) for x, y in pairs])

    return fn, [tf.TensorSpec([4000, 3])] * 49, "16MB"


def _training_step(model):
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def step(x, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(x, training=True))
            )
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return step


def _refused_step(block):
    model = keras.Sequential([keras.Input((512,)), *(layer for _ in range(6) for layer in block())])
    return _training_step(model), [tf.TensorSpec([8192, 512]), tf.TensorSpec([8192], tf.int32)], "100KB"


def dense_step():
    return _refused_step(lambda: [keras.layers.Dense(512, "relu")])


def batch_norm_step():
    return _refused_step(lambda: [keras.layers.Dense(512), keras.layers.BatchNormalization()])


def resnet50_step(limit="700MB"):
    step = _training_step(keras.applications.ResNet50(weights=None, classifier_activation=None))
    return step, [tf.TensorSpec([16, 224, 224, 3]), tf.TensorSpec([16], tf.int32)], limit


def resnet50_refused():
    return resnet50_step("10MB")


GRAPHS = {
    f.__name__: f
    for f in (stencil, kernel_chain, all_pairs, dense_step, batch_norm_step, resnet50_step, resnet50_refused)
}


def measure(name):
    fn, specs, limit = GRAPHS[name]()
    start = time.perf_counter()
    wrapped = tf_xopt.function(fn, memory_limit=limit, autograph=False)
    concrete = super(type(wrapped), wrapped).get_concrete_function(*specs)  # traces, and does not plan
    traced = time.perf_counter()
    try:
        report = wrapped.explain(*specs)
    except tf_xopt.MemoryLimitError:
        report = None
    planned, outcome = time.perf_counter(), "refused"
    if report:
        loops = sum("loop" in entry for entry in json.loads(report.to_json())["entries"])
        arithmetic = report.flops_after / report.flops_before
        outcome = f"{loops:,} loop{'s' * (loops != 1)}, {arithmetic:.2f} × the arithmetic"
    return {
        "ops": len(concrete.graph.get_operations()),
        "outcome": outcome,
        "tracing_seconds": traced - start,
        "seconds": planned - traced,
    }


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
