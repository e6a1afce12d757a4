"""A tape outside the function."""

import json

import numpy as np
import pytest
import tensorflow as tf
from harness import (
    assert_close,
    assert_computes,
    integers,
    kernel,
    kernel_arguments,
    kernel_product,
    normal,
    quietly,
    with_gradients,
)

import tf_xopt

X, Y, V = kernel_arguments(dtype="float64")
LIMIT = 100_000


@pytest.fixture
def wrap(jit, tmp_path):
    """Wraps a function, and checks afterwards that a gradient was split and every plan fitted."""
    yield tf_xopt.function(memory_limit=LIMIT, jit_compile=jit, dump_to=tmp_path)
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("*/report.json")]
    assert all(report["peak_bytes_after"] <= LIMIT for report in reports)
    assert any("gradient" in r["name"] and any("loop" in entry for entry in r["entries"]) for r in reports)


def gradients(fn, *args, variables=(), upstream=None):
    with tf.GradientTape() as tape:
        tape.watch(args)
        value = fn(*args)
    return value, tape.gradient(value, [*args, *variables], upstream)


def assert_same_gradients(wrap, fn, *args, **kwargs):
    assert_computes(gradients(wrap(fn), *args, **kwargs), lambda: gradients(fn, *args, **kwargs))


def test_arguments_and_variables_for_any_upstream_gradient(wrap):
    weights, unused = tf.Variable(V), tf.Variable(1.0)
    upstream = normal(203, 2, dtype="float64")
    assert_same_gradients(
        wrap, lambda x, y: kernel_product(x, y, weights), X, Y, variables=[weights, unused], upstream=upstream
    )


def test_a_captured_tensor_and_unused_outputs(wrap):
    def fn(x):
        k = kernel(x, Y)
        return tf.argmax(k, 1), tf.reduce_sum(k, 0), k @ V

    def captured_gradient(f):
        with tf.GradientTape() as tape:
            tape.watch(Y)
            value = f(X)[2]
        return tape.gradient(value, Y)

    assert_computes(captured_gradient(wrap(fn)), captured_gradient, fn)


def test_custom_gradients_and_stops_are_honoured(wrap):
    @tf.custom_gradient
    def steep(k):
        return tf.sin(k), lambda upstream: 3 * upstream * k

    assert_same_gradients(
        wrap, lambda x, y: steep(kernel(x, y)) * tf.stop_gradient(kernel(y[:1], y)) @ V, X, Y
    )


def test_second_derivatives(wrap):
    scale = tf.Variable(0.7, dtype="float64")

    def fn(x):
        return tf.reduce_sum(kernel_product(x * scale, Y, V) ** 2)

    def second(f):
        return gradients(lambda x: tf.reduce_sum(tf.sin(gradients(f, x)[1][0])), X, variables=[scale])

    assert_computes(second(wrap(fn)), second, fn)


def test_forward_mode(wrap):
    def directional(f):
        with tf.autodiff.ForwardAccumulator(X, tf.cos(X)) as accumulator:
            value = f(X, Y, V)
        return accumulator.jvp(value)

    assert_computes(directional(wrap(kernel_product)), directional, kernel_product)


def test_side_effects_happen_once_and_the_gradient_sees_the_old_values(wrap):
    def run(wrap):
        scale, calls = tf.Variable(0.5, dtype="float64"), tf.Variable(0)

        def fn(x):
            result = kernel_product(x * scale, Y, V)
            calls.assign_add(1), scale.assign_add(1)
            return result * scale

        with tf.GradientTape() as tape:
            tape.watch(X)
            value = wrap(fn)(X)
        scale.assign_add(10)
        return tape.gradient(value, [X, scale]), calls.read_value()

    assert_close(run(wrap), run(lambda fn: fn), 1e-10)


def test_random_draws_match_the_forward_pass(wrap):
    value, [gradient] = gradients(
        wrap(lambda v: kernel_product(X + tf.random.normal(X.shape, dtype=X.dtype), Y, v)), V
    )
    np.testing.assert_allclose(tf.reduce_sum(gradient * V), tf.reduce_sum(value), rtol=1e-10)


def test_a_lookup_s_gradient_stays_sparse(wrap):
    table, ids = tf.Variable(normal(50, 3, dtype="float64")), integers(50, 203)

    def fn(y):
        return kernel_product(tf.gather(table, ids), y, V)

    def table_gradient(f):
        return gradients(f, Y, variables=[table])[1][1]

    got = table_gradient(wrap(fn))
    assert isinstance(got, tf.IndexedSlices)
    assert_computes(tf.convert_to_tensor(got), lambda: tf.convert_to_tensor(table_gradient(fn)))


def test_through_a_user_s_loop(wrap):
    scale = tf.Variable(0.5, dtype="float64")

    def fn(x):
        return kernel_product(tf.map_fn(lambda row: tf.sin(row * scale), x), Y, V)

    assert_same_gradients(wrap, fn, X, variables=[scale])


@pytest.mark.parametrize("signature", [None, [tf.TensorSpec([None, 3], "float64")]], ids=["sized", "open"])
@pytest.mark.parametrize("tape_is_inside", [True, False])
def test_from_a_stock_function(wrap, tape_is_inside, signature):
    weights = tf.Variable(V)

    def fn(x):
        return kernel_product(x, Y, weights)

    inner = wrap(fn)
    if tape_is_inside:
        got = tf.function(lambda x: gradients(inner, x, variables=[weights]), signature)(X)
    else:
        got = gradients(tf.function(lambda x: inner(x), signature), X, variables=[weights])
    assert_computes(got, lambda: gradients(fn, X, variables=[weights]))


def test_a_concrete_function_under_a_tape(wrap):
    assert_same_gradients(lambda fn: wrap(fn).get_concrete_function(X, Y, V), kernel_product, X, Y, V)


def test_with_nothing_to_rewrite_the_gradient_is_tensorflow_s(jit):
    weights = tf.Variable(V)
    wrap = tf_xopt.function(jit_compile=jit)
    assert_same_gradients(wrap, lambda v: tf.tanh(v * weights), V, variables=[weights])


def test_a_loop_with_side_effects_falls_back_or_is_refused():
    trips = tf.Variable(0)

    def fn(x):
        for _ in tf.range(2):
            trips.assign_add(1)
            x = tf.sin(x)
        return kernel_product(x, Y, V)

    want = gradients(fn, X)
    with pytest.warns(tf_xopt.XoptWarning, match="runs as written under a tape"):
        assert_close(gradients(tf_xopt.function(fn, jit_compile=False), X), want, 1e-10)
    assert trips.numpy() == 4
    with pytest.raises(tf_xopt.MemoryLimitError, match="side effects"):
        gradients(tf_xopt.function(fn, jit_compile=False, memory_limit=LIMIT), X)


def test_a_branch_that_saves_values_of_unknown_size():
    def loss(x, y):
        k = tf.matmul(x, y, transpose_b=True)

        def shifted():
            return tf.reduce_sum(tf.sin(k + tf.cast(tf.range(tf.shape(k)[1]), tf.float32)), 1)

        return tf.reduce_sum(tf.cond(x[0, 0] > 99, lambda: x[:, 0], shifted) ** 2)

    x, y, step = normal(31, 5), normal(29, 5), with_gradients(loss)
    ours = tf_xopt.function(step, [tf.TensorSpec([None, 5])] * 2, autograph=False, tensor_size_threshold=1000)
    assert_computes(quietly(ours, x, y), step, x, y)


def test_a_result_whose_traced_shape_is_false(jit):
    def fn(v):
        return tf.linalg.diag(v, k=2)

    signature, v = [tf.TensorSpec([None], tf.float64)], X[:6, 0]
    ours, stock = (wrap(fn, signature, jit_compile=jit) for wrap in (tf_xopt.function, tf.function))
    upstream = normal(8, 8, dtype="float64")
    assert_close(gradients(ours, v, upstream=upstream), gradients(stock, v, upstream=upstream))


def test_a_result_whose_size_depends_on_data(jit):
    def fn(x):
        return tf.boolean_mask(tf.sin(kernel_product(x, Y, V)), x[:, 0] > 0)[:3]

    ours = tf_xopt.function(fn, memory_limit=LIMIT, jit_compile=jit)
    for x in (X, -X, -tf.abs(X)):
        assert_computes(quietly(gradients, ours, x), lambda x=x: gradients(fn, x))


def test_variables_that_are_read_in_loops_branches_and_lookups(wrap):
    """Differentiating a function renames these ops, by whose names the saved values are known."""
    weights, tables = tf.Variable(V), [tf.Variable(X + i) for i in range(3)]

    def step(i, x):
        return i + 1, tf.sin(x + kernel_product(x, Y, weights)[:, :1])

    def fn(x):
        for i, table in enumerate(tables):
            x *= tf.gather(table, tf.roll(tf.range(203), i, 0), name="rows")
        x = tf.while_loop(lambda i, _: i < 2, step, (0, x), maximum_iterations=2)[1]
        return tf.cond(x[0, 0] < 2, lambda: x * weights[0, 0], lambda: x)

    def dense(fn):
        return list(map(tf.convert_to_tensor, gradients(fn, X, variables=[weights, *tables])[1]))

    assert_close(dense(wrap(fn)), dense(fn), 1e-7)


@pytest.mark.parametrize(
    "fn",
    [lambda x: tf.tanh(tf.boolean_mask(x, x[:, 0] > 0)), lambda x: tf.map_fn(tf.sin, x)],
    ids=["mask", "loop"],
)
def test_small_gradients_that_stock_xla_cannot_take_from_outside(fn):
    assert_same_gradients(tf_xopt.function(autograph=False), fn, X)


def test_saved_draws_that_are_over_the_limit_get_a_warning():
    function = tf_xopt.function(lambda x: tf.nn.dropout(kernel(x, Y), 0.1) @ V, memory_limit=2 * LIMIT)
    with pytest.warns(tf_xopt.XoptWarning, match=r"hands 24. KB of random draws"):
        gradients(function, X)
