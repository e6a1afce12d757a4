"""Loops whose trips are independent, on rows that are never all stored."""

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, check, imported, normal, plan, with_gradients

from tf_xopt.backends import backend_for
from tf_xopt.passes import simplify
from tf_xopt.passes.context import Context
from tf_xopt.passes.split.prepare.independent_trips import row_loops
from tf_xopt.proto.options_pb2 import Options

ROWS, LIMIT = 101, "400KB"
X, Y, W = normal(ROWS, 3), normal(3, 1500), normal(30, 4)


def layer(row, w):
    return tf.tanh(tf.reshape(row, [-1, 30]) @ w)


def by_map_fn(rows, w):
    return tf.map_fn(lambda row: tf.reduce_sum(layer(row, w), 0), rows)


def by_fallback(rows, w):
    return tf.vectorized_map(lambda row: tf.nn.l2_loss(layer(row, w)) + tf.nn.l2_loss(row), rows)


def with_its_counter_and_a_total(rows, w):
    def step(i, total, written):
        value = tf.reduce_sum(layer(rows[i], w)) * tf.cast(i, w.dtype)
        return i + 1, total + value, written.write(i, value)

    start = 0, tf.reduce_sum(w), tf.TensorArray(w.dtype, ROWS)
    count, total, written = tf.while_loop(lambda i, *_: i < ROWS, step, start, maximum_iterations=ROWS)
    return (total + written.stack()) / tf.cast(count, w.dtype) ** 2


def of_two_with_large_results(rows, w):
    def function(pair):
        return tf.cumsum(pair[0]) * pair[1] / 99, tf.reduce_sum(layer(pair[0], w))

    wide, narrow = tf.map_fn(function, (rows, tf.range(ROWS, dtype=w.dtype) / ROWS))
    return tf.reduce_mean(tf.sin(wide), 1) + narrow


@pytest.mark.parametrize(
    "mapped", [by_map_fn, by_fallback, with_its_counter_and_a_total, of_two_with_large_results]
)
def test_rows_go_through_a_map_and_its_gradient_in_tiles(mapped, jit):
    step = with_gradients(lambda x, y, w: tf.reduce_sum(tf.square(mapped(tf.sin(x @ y), w))))
    args = [tf.cast(x, tf.float64) for x in (X, Y, W)]
    rewritten = plan(step, *args, memory_limit="800KB", jit_compile=jit)
    assert rewritten.loops
    # XLA cannot compile the gradient of a fallback loop as it is traced.
    assert_close(rewritten.function(*args), tf.function(step, autograph=False)(*args), tolerance=1e-8)


def test_clipped_gradients_of_each_example_take_one_loop(jit):
    def fn(x, kernel, w):
        def clipped(image):
            with tf.GradientTape() as tape:
                tape.watch([kernel, w])
                features = tf.nn.conv2d(image[None], kernel, 1, "SAME")
                loss = tf.reduce_sum(tf.tanh(tf.reshape(features, [1, -1]) @ w))
            return tf.clip_by_global_norm(tape.gradient(loss, [kernel, w]), 1.0)[0]

        return [tf.reduce_mean(gradient, 0) for gradient in tf.vectorized_map(clipped, x)]

    args = normal(ROWS, 4, 4, 1), normal(3, 3, 1, 2), normal(32, 50) / 9
    assert len(check(fn, *args, memory_limit=LIMIT, jit_compile=jit).outer_loops) == 1


def test_a_row_that_is_itself_too_large_for_the_limit():
    def fn(x, y):
        return tf.map_fn(lambda row: tf.reduce_sum(tf.cos(row[:, None] * row[:99])), tf.sin(x @ y))

    assert any(loop["depth"] for loop in check(fn, X, Y, memory_limit=LIMIT).loops)


def test_an_unknown_number_of_rows(jit):
    def fn(x, y, w):
        return by_map_fn(tf.sin(x @ y), w)

    specs = [tf.TensorSpec([None, 3]), tf.TensorSpec(Y.shape), tf.TensorSpec(W.shape)]
    rewritten = plan(
        fn, *specs, input_signature=specs, max_unknown_dim=ROWS, memory_limit=LIMIT, jit_compile=jit
    )
    assert rewritten.loops
    for args in ((X[:rows], Y, W) for rows in (77, 1)):
        assert_close(tf.function(rewritten.function, specs)(*args), fn(*args), source=lambda a=args: fn(*a))


def test_a_map_s_results_tie_with_their_own_maximum(jit):
    def fn(x, y):
        rows = tf.map_fn(lambda row: tf.exp(row) * row + 0.1, tf.sin(x @ y))
        return tf.reduce_sum(tf.cast(rows == tf.reduce_max(rows, 1, keepdims=True), tf.int32), 1)

    assert np.all(plan(fn, X, Y, memory_limit="2MB", jit_compile=jit).function(X, Y) >= 1)


def looping(step, start=0, limit=ROWS, size=ROWS):
    def fn(x):
        state = start, 0.0, tf.TensorArray(tf.float32, size, element_shape=[], clear_after_read=False)
        _, total, written = tf.while_loop(
            lambda i, *_: i < limit, lambda i, *s: (i + 1, *step(x, i, *s)), state
        )
        return total, written.stack()

    return fn


def plain(x, i, total, written):
    return total + x[i], written.write(i, x[i])


DEPENDENT = {
    "a running total": looping(lambda x, i, total, written: (total + x[i], written.write(i, total))),
    "a decay": looping(lambda x, i, total, written: (total / 2 + x[i], written.write(i, x[i]))),
    "another trip's item": looping(
        lambda x, i, t, written: (t, written.write(i, written.read(i // 2) + x[i]))
    ),
    "one item for two trips": looping(lambda x, i, total, written: (total, written.write(i // 2, x[i]))),
    "a late start": looping(plain, start=1),
    "an early end": looping(plain, limit=ROWS - 1),
    "a draw": looping(lambda x, i, total, written: (total, written.write(i, tf.random.normal([])))),
    "a scan": lambda x: tf.scan(tf.add, x),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_loop_that_is_no_map(name):
    assert not row_loops(simplified(DEPENDENT[name]))


def test_the_loop_that_those_are_variants_of_is_one():
    assert row_loops(simplified(looping(plain)))


def simplified(fn):
    return simplify.run(
        imported(fn, normal(ROWS))[1], Context(Options(), backend_for("cpu", True), frozenset(), 1e9)
    )
