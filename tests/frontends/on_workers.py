"""What each worker of test_workers.py runs: `python on_workers.py SCENE`. It prints what it saw, as JSON."""

import faulthandler
import json
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import tensorflow as tf
from forcing import eager_spreading
from harness import kernel_arguments, kernel_product, with_gradients

import tf_xopt

SCENE, TIMEOUT = sys.argv[1], 8
faulthandler.dump_traceback_later(140, exit=True)
tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=120 if SCENE == "work" else TIMEOUT)
strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
WORKER = strategy.cluster_resolver.task_id
X, Y, V = kernel_arguments()
tf.random.set_seed(WORKER)


def spread(fn, **options):
    return tf_xopt.function(fn, strategy=strategy, autograph=False, **{"memory_limit": "120KB", **options})


def error(got, want):
    pairs = zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True)
    return max(float(tf.norm(a - b) / tf.norm(b)) for a, b in pairs)


def raised(fn, *args):
    try:
        fn(*args)
    except Exception as caught:
        return f"{type(caught).__name__}: {caught}"
    return ""


def loss(x, y, v):
    return tf.reduce_sum(kernel_product(x, y, v) ** 2)


def twice(fn, args):
    return tf.while_loop(lambda i, total: i < 2, lambda i, total: (i + 1, total + fn(*args)), (0, 0.0))[1]


def values():
    want, outside = with_gradients(loss)(X, Y, V), with_gradients(spread(loss))
    signature = [tf.TensorSpec([None, width]) for width in (3, 3, 2)]
    ways = {
        "inside": spread(with_gradients(loss)),
        "executor": spread(with_gradients(loss), jit_compile=False),
        "outside": outside,
        "in a graph": tf.function(outside, autograph=False),
        "in a loop": tf.function(with_gradients(lambda *xs: twice(spread(loss), xs) / 2), autograph=False),
        "open sizes": tf.function(outside, signature, autograph=False),
    }
    return {name: error(way(X, Y, V), want) for name, way in ways.items()}


def draws():
    generator = tf.random.Generator.from_seed(WORKER)

    def fn(x):
        own = tf.py_function(lambda: float(WORKER), [], tf.float32)  # of unknown shape
        v = tf.random.uniform([151, 2]) + generator.uniform([151, 2]) + tf.reshape(own, [])
        return v, kernel_product(x, Y, v)

    v, product = spread(fn)(X)

    def of_data(x):
        chosen = tf.boolean_mask(x, x[:, 0] > 0)
        return chosen + tf.random.normal(tf.shape(chosen))

    in_loop = spread(lambda x: tf.map_fn(lambda row: row + tf.random.normal([3]), x))
    others = [in_loop(X), *(spread(of_data, jit_compile=jit)(X) for jit in (False, True))]
    large = spread(lambda: tf.random.normal([300, 300]), memory_limit="9MB")()
    return {
        "drawn": [v.numpy().tolist(), *(x.numpy().tolist() for x in (large[-1], *others))],
        "error": error(product, kernel_product(X, Y, v)),
    }


def training():
    with strategy.scope():
        weights, steps = tf.Variable(V), tf.Variable(0)

    def step(x, nudge):
        def body(i, size):
            size = tf.reduce_sum(kernel_product(x, Y, weights)) + tf.reduce_sum(nudge)
            weights.assign(weights / size + tf.reduce_sum(nudge) + tf.random.uniform([]))
            steps.assign_add(1)
            return i + 1, size

        return tf.while_loop(
            lambda i, size: tf.cast(i, tf.float32) < 2 + tf.reduce_sum(nudge), body, (0, 0.0)
        )

    # As if the workers' sums rounded differently. The handshake's samples miss this entry.
    spread(step)(X, tf.one_hot(1, 1000) * 1e-3 * WORKER)
    return {"weights": weights.numpy().tolist(), "steps": int(steps.numpy())}


def two_devices_each():
    """As workers with two GPUs have. TensorFlow's own strategy takes only one CPU of each."""
    function = spread(with_gradients(loss))
    [first] = function.replicas.devices
    function.replicas = function.replicas._replace(devices=(first, first.replace("CPU:0", "CPU:1")))
    replicas = json.loads(function.explain(X, Y, V).to_json())["replicas"]
    return {"replicas": replicas, "error": error(function(X, Y, V), with_gradients(loss)(X, Y, V))}


def mismatches():
    product, small = spread(kernel_product), spread(lambda x: x + 1)
    product(X, Y, V), product(X[1:], Y, V)
    table = tf.Variable(V + WORKER)

    def checked(x):
        tf.debugging.assert_negative(tf.reduce_sum(x**2), "it is positive")
        return kernel_product(x, Y, V)

    cases = {
        "shapes": lambda: product(X[WORKER:], Y, V),
        "nothing to spread": lambda: small(X[WORKER:]),
        "in a graph": tf.function(lambda: product(X[WORKER:], Y, V), autograph=False),
        "options": lambda: spread(kernel_product, fast_math=bool(WORKER))(X, Y, V),
        "plans": lambda: spread(lambda x: kernel_product(x, Y, V) * (2 + WORKER))(X),
        "functions": lambda: product(X, Y, V) if WORKER else small(X),
        "values": lambda: product(X, Y, V + WORKER),
        "a small entry": lambda: small(tf.constant([1e4, 1.0 + WORKER])),
        "an embedding": spread(lambda: tf.gather(table, [1, 2])),
        "an assertion": lambda: spread(checked, jit_compile=False)(X),
        "refusal": lambda: spread(kernel_product, memory_limit=9 if WORKER else "1MB")(X, Y, V),
        "trace": lambda: product(X, Y, V[WORKER:]),
    }
    found = {name: raised(case) for name, case in cases.items()}
    if WORKER:
        product.explain(X[5:], Y, V)
    return {**found, "afterwards": error(product(X, Y, V), kernel_product(X, Y, V))}


def lone_failure():
    product = spread(kernel_product)
    product(X, Y, V)
    before = len(os.listdir("/proc/self/task"))
    for _ in range(30):
        product(X, Y, V)
    threads = len(os.listdir("/proc/self/task")) - before

    def fn(x):
        scale = tf.numpy_function(lambda: np.float32(1 / (1 - WORKER)), [], tf.float32)
        return kernel_product(x, Y, V * tf.reshape(scale, []))

    seen = {"raised": raised(spread(fn), X), "threads": threads}
    time.sleep(2 * WORKER)  # the other is to see the failure, and not that this one has left
    return seen


def lost_worker():
    """It stops answering between a call's two exchanges, and its connections stay open."""
    early, late, calls = tf.Variable(V), tf.Variable(0), []

    def maybe_stop(total):
        calls.append(total)
        if WORKER and len(calls) == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        return total

    def step(x):
        late.assign_add(1)
        early.assign_add(kernel_product(Y, x, tf.ones([203, 2])))
        scale = tf.reshape(tf.numpy_function(maybe_stop, [tf.reduce_sum(early)], tf.float32), [])
        return kernel_product(x, Y, early / scale)

    function = spread(step)
    function(X)
    before, start = early.numpy(), time.monotonic()
    message = raised(function, X)
    is_kept = bool(np.array_equal(early, before)) and int(late) == 1
    return {"raised": message, "timeouts": (time.monotonic() - start) / TIMEOUT, "is_kept": is_kept}


with eager_spreading():
    scenes = {
        "work": [values, draws, training, two_devices_each, mismatches],
        "failure": [lone_failure],
        "loss": [lost_worker],
    }[SCENE]
    print(json.dumps({scene.__name__: scene() for scene in scenes}), flush=True)
if SCENE != "work":
    os._exit(0)  # TensorFlow would wait for the other worker
