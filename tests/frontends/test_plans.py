"""What many shapes leave behind."""

import gc
import itertools
import logging
import subprocess
import sys
import weakref

import pytest
import tensorflow as tf
from harness import assert_computes, kernel_product, normal, with_gradients

import tf_xopt
from tf_xopt import pipeline, tf_internals
from tf_xopt.frontends import plans

SPEC, NUMBERS = tf.TensorSpec([None, 3]), itertools.count()


def product(x):
    return kernel_product(x, x, x)


@pytest.fixture
def few(monkeypatch):
    monkeypatch.setattr(plans, "MOST_KEPT", 3)
    monkeypatch.setattr(plans, "MOST_KEPT_WHOLE", 1)


def recorded(monkeypatch, module, name, keep):
    stock, results = getattr(module, name), []

    def recording(*args, **kwargs):
        results.append(keep(result := stock(*args, **kwargs)))
        return result

    monkeypatch.setattr(module, name, recording)
    return results


def test_old_plans_lose_their_graphs_and_then_go(few, monkeypatch, jit):
    graphs = recorded(monkeypatch, pipeline, "optimize", lambda outcome: weakref.ref(outcome.graph))
    functions = recorded(monkeypatch, tf_internals, "build_function", weakref.ref)
    function = tf_xopt.function(product, [SPEC], memory_limit="80KB", jit_compile=jit)
    for n in (200, 201, 202, 200, 203, 204, 200):
        assert_computes(function(normal(n, 3)), product, normal(n, 3))
    gc.collect()
    assert [graph() is not None for graph in graphs] == [False] * 4 + [True]
    assert [f() is not None for f in functions[-5:]] == [True, False, False, True, True]


def test_a_plan_that_lost_its_graphs_still_has_reports_and_gradients(few):
    function, x = tf_xopt.function(product, [SPEC], memory_limit="100KB"), normal(200, 3)
    first = with_gradients(function)(x)[1]
    report = function.explain(x)
    function(normal(201, 3))
    second = with_gradients(lambda x: with_gradients(function)(x)[1][0])(x)[1]
    assert function.explain(x).to_json() == report.to_json()
    assert_computes(first, lambda: with_gradients(product)(x)[1])
    assert_computes(second, lambda: with_gradients(lambda x: with_gradients(product)(x)[1][0])(x)[1])


def test_a_plan_that_is_made_again_is_not_compiled_again():
    """XLA keeps its code by the function's name."""

    def name(n, scale):
        function = tf_xopt.function(lambda x: product(x) * scale, memory_limit="80KB")
        graph = tf.function(lambda x: function(x)).get_concrete_function(normal(n, 3)).graph
        return next(op.get_attr("f").name for op in graph.get_operations() if "Call" in op.type)

    assert name(200, 2.0) == name(200, 2.0)
    assert len({name(200, 2.0), name(201, 2.0), name(200, 3.0)}) == 3


@pytest.mark.parametrize(
    ("repeats", "signature", "warns"), [(1, None, True), (4, None, False), (1, [SPEC], False)]
)
def test_tensorflow_warns_of_retracing_only_where_it_would(repeats, signature, warns, caplog):
    def warnings_of(decorator):
        fn = eval(f"lambda x: x + {next(NUMBERS)}")  # TensorFlow counts for equal code together
        function = decorator(fn, input_signature=signature, autograph=False, jit_compile=False)
        caplog.clear()
        with caplog.at_level(logging.WARNING, "tensorflow"):
            for n in range(1, 8):
                [function(tf.ones([n, 3])) for _ in range(repeats)]
        return "retracing" in caplog.text

    assert warnings_of(tf.function) == warnings_of(tf_xopt.function) == warns


def test_a_refusal_at_run_time_is_ours_or_says_that_memory_is_short():
    inner = tf_xopt.function(lambda x: tf.linalg.inv(x @ tf.transpose(x))[0], memory_limit="10KB")

    def selecting(x):
        return inner(tf.boolean_mask(x, x[:, 0] > -9))

    with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
        tf_xopt.function(selecting, jit_compile=False)(normal(200, 3))
    assert refusal.value.smallest_limit > 160_000
    with pytest.raises(tf.errors.ResourceExhaustedError, match="MatrixInverse"):
        tf.function(selecting)(normal(200, 3))


def test_calls_at_run_time_do_not_wait_for_the_threads_that_they_hold():
    """Each call back into Python holds a thread of TensorFlow's pool, which here has one."""
    script = """if True:
        import tensorflow as tf, tf_xopt
        tf.config.threading.set_inter_op_parallelism_threads(1)
        w = tf.Variable(tf.ones([3, 3]))
        def attend(x):
            return tf.nn.softmax(x @ w @ tf.transpose(x)) @ x
        def described(x):
            tf.print(tf.strings.length(tf.strings.as_string(x[0, 0])))
            return attend(x)
        def looped(x):
            return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, attend(x)), (0, x))[1]
        ways = [(attend, jit, limit) for limit in ("1GB", "200KB") for jit in (True, False)]
        calls = [
            tf_xopt.function(fn, autograph=False, jit_compile=jit, memory_limit=limit)
            for fn, jit, limit in [*ways, (described, True, "200KB"), (looped, False, "1GB")]
        ]
        def step(x):
            with tf.GradientTape() as tape:
                ys = [call(x + i) for i, call in enumerate(calls)]
            return [ys, tape.gradient(ys, w)]
        ys, _ = tf.function(step, [tf.TensorSpec([None, 3])], autograph=False)(tf.ones([300, 3]))
        assert [round(float(y[0, 0]), 3) for y in ys] == [1, 2, 3, 4, 5, 6]
        branching = tf_xopt.function(lambda x: tf.cond(x[0] > 0, lambda: x, lambda: -x), jit_compile=False)
        try:
            tf.function(lambda x: branching(x), [tf.TensorSpec([None])])(tf.ones([3]))
        except tf.errors.UnknownError as error:
            print(error.message)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=50)
    assert done.returncode == 0, done.stderr
    assert "set_inter_op_parallelism_threads" in done.stdout
