"""Each call is planned for the device that runs it. A pretended card's calls run on the first CPU."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from cards import A100, T4, pretending
from harness import assert_close, kernel_arguments, kernel_product, normal, split_reports

import tf_xopt
from tf_xopt.runtime import devices
from tf_xopt.tuning import cache, tuner

X, Y, V = kernel_arguments()
V = abs(V)  # nothing cancels, so each entry can be held to its own size
SECOND, OPEN = "/CPU:1", tf.TensorSpec([None, 3])
GB = 10**9


def variable_on(device, value=V):
    with tf.device(device):
        return tf.Variable(value)


def wrapped(fn, jit=True, **options):
    return tf_xopt.function(fn, memory_limit="80KB", jit_compile=jit, autograph=False, **options)


def in_graph(fn, spec):
    return tf.function(fn, input_signature=[spec], autograph=False)


CALLERS = {
    "eager": lambda fn: fn,
    "graph": lambda fn: in_graph(lambda x: fn(x), tf.TensorSpec(X.shape)),
    "open": lambda fn: in_graph(lambda x: fn(x), OPEN),
}


def planned_limits(folder):
    """Without a limit of the user's, each tells which device its plan is for."""
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("*/report.json"))]
    return [report["memory_limit"] / GB if report["device"] == "gpu" else "cpu" for report in reports]


@pytest.fixture
def two_cards():
    with pretending([A100, T4], [70 * GB, 14 * GB]):
        yield


@pytest.mark.parametrize(
    ("scope", "name"),
    [("", "GPU:0"), ("/gpu:1", "GPU:1"), ("/device:CPU:*", "CPU:0"), (SECOND, "CPU:1"), ("/GPU:2", "GPU:0"),
     ("/CPU:7", "GPU:0"), ("/job:localhost/device:GPU:1", "GPU:1")],
)  # fmt: skip
def test_placement_is_soft(two_cards, scope, name):
    assert devices.placed(scope).name == f"/job:localhost/replica:0/task:0/device:{name}"


@pytest.mark.parametrize("scope", [None, "/GPU:0", "/GPU:7", "/CPU:0", SECOND, "/CPU:7"])
def test_placement_is_tensorflow_s(scope):
    with tf.device(scope):
        assert tf.function(tf.exp, jit_compile=True)(X).device == devices.current().name


def test_a_device_of_another_task_is_not_taken_for_ours(two_cards):
    assert devices.placed("/job:worker/task:1/device:CPU:0")[1:] == ("cpu", False)


def test_each_device_has_one_plan(two_cards, tmp_path):
    function = tf_xopt.function(kernel_product, dump_to=tmp_path, autograph=False)
    for scope in 2 * [None, "/CPU:0", "/GPU:1", SECOND, "/GPU:0"]:
        with tf.device(scope):
            assert_close(function(X, Y, V), kernel_product(X, Y, V))
    assert planned_limits(tmp_path) == [35, "cpu", 7]


def test_a_call_in_a_graph_is_planned_for_the_scopes_around_it(two_cards, tmp_path):
    inner = tf_xopt.function(lambda x: kernel_product(x, Y, V), dump_to=tmp_path, autograph=False)

    def nested(x):
        with tf.device("/GPU:1"):
            return CALLERS["graph"](inner)(x)

    with tf.device("/CPU:0"):
        CALLERS["graph"](inner)(X)
        CALLERS["graph"](nested)(X)
    assert planned_limits(tmp_path) == ["cpu", 7]


def test_the_executor_s_plan_follows_a_scope_in_the_function(two_cards):
    def on_the_host(x):
        with tf.device("/CPU:0"):
            return kernel_product(x, Y, V)

    for jit, device in [(False, "CPU"), (True, "GPU")]:  # XLA ignores the scope
        report = tf_xopt.function(on_the_host, jit_compile=jit, autograph=False).explain(X)
        assert f" on {device}" in str(report)


def test_a_compiled_function_is_planned_for_where_its_variables_are(two_cards):
    weights = variable_on(SECOND)
    assert " on CPU" in str(wrapped(lambda x: kernel_product(x, Y, weights)).explain(X))


def test_with_open_sizes_each_run_finds_its_device(monkeypatch):
    seen, placed = [], devices.placed
    outer = CALLERS["open"](wrapped(lambda x: x + 1))
    outer(X)
    monkeypatch.setattr(devices, "placed", lambda scope: seen.append(scope[-5:]) or placed(scope))
    for scope in (SECOND, "/CPU:0"):
        with tf.device(scope):
            outer(X)
    assert seen == ["CPU:1", "CPU:0"]


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("is_tape_inside", [False, True])
def test_a_gradient_runs_where_its_forward_pass_did(caller, is_tape_inside, jit, tmp_path):
    weights = variable_on(SECOND)

    def loss(x):
        return tf.reduce_sum(kernel_product(x, Y, weights) ** 2)

    def gradient(fn, x):
        with tf.GradientTape() as tape, tf.device(SECOND):
            value = fn(x)
        return value, tape.gradient(value, weights)

    ours, call = wrapped(loss, jit, dump_to=tmp_path), CALLERS[caller]
    got = call(lambda x: gradient(ours, x))(X) if is_tape_inside else gradient(call(ours), X)
    assert_close(got, gradient(loss, X), 1e-4)
    assert any(report["name"] == "loss_gradient" for report in split_reports(tmp_path))


def test_variables_on_two_devices_with_open_sizes_are_updated_in_order():
    first, second = variable_on("/CPU:0", 1.0), variable_on(SECOND, 2.0)
    inner = wrapped(lambda x: first.assign_add(second * tf.reduce_sum(x)), jit=False)

    def outer(x):
        before = first.read_value()
        second.assign(3.0)
        inner(x)
        second.assign(5.0)
        return before, first.read_value()

    outer = in_graph(outer, OPEN)
    assert [np.array(outer(tf.ones([2, 3]))).tolist() for _ in range(2)] == [[1, 19], [19, 37]]


def test_keras_on_a_second_device(jit):
    x, y = normal(21, 3).numpy(), normal(21, 1).numpy()

    def run(prepare):
        keras.utils.set_random_seed(0)
        with tf.device(SECOND):
            model = keras.Sequential(
                [keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
            )
            model.compile("sgd", "mse")
            prepare(model).fit(x, y, batch_size=8, shuffle=False, verbose=0)
            return model.evaluate(x, y, batch_size=8, verbose=0), model.predict(x, batch_size=8, verbose=0)

    got = run(lambda model: tf_xopt.optimize_model(model, memory_limit="1MB", jit_compile=jit))
    assert_close(got, run(lambda model: model), 1e-4)


def test_loops_are_timed_and_cached_for_the_device_that_runs_them(two_cards, monkeypatch, tmp_path):
    timed = []
    monkeypatch.setenv("XOPT_CACHE", str(tmp_path))
    monkeypatch.setattr(tuner, "_seconds", lambda graph, backend, device: timed.append(device.name[-5:]) or 1)

    def devices_timed(scope, device=None):
        timed.clear()
        options = {"tensor_size_threshold": "20KB", "autotune": True, "device": device, "jit_compile": False}
        with tf.device(scope):
            tf_xopt.function(kernel_product, autograph=False, **options).explain(X, Y, V)
        return set(timed)

    assert devices_timed(SECOND) == {"CPU:1"}
    assert devices_timed("/GPU:0", "gpu:t4") == {"GPU:1"}
    assert devices_timed("/GPU:0") == {"GPU:0"}
    assert devices_timed("/CPU:0") == devices_timed("/GPU:0", "gpu:h100") == set()
    assert {loop.platform.split(",")[0] for loop in cache.loops().values()} > {A100[0], T4[0]}


def test_no_scope_stays_no_scope(two_cards):
    with tf.device(SECOND), devices.only_under(""):
        assert devices.current().target == "gpu:0"
