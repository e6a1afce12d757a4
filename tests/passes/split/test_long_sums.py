"""Sums, counts and positions past what float32 and int32 hold."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, normal, plan, quietly

import tf_xopt


def test_a_count_of_one_hots_goes_past_two_to_the_24():
    ids = tf.zeros([2**24 + 1000], tf.uint8)
    rewritten = plan(lambda ids: tf.reduce_sum(tf.one_hot(ids, 64), 0), ids)
    assert rewritten.messages("sparse")
    np.testing.assert_array_equal(rewritten.function(ids), [2**24 + 1000] + [0] * 63)


@pytest.mark.parametrize("weight", [0.1, np.inf])
def test_a_small_one_hot_weight_does_not_drift(weight, jit):
    arguments = tf.range(10**6) % 2, tf.constant(weight)
    rewritten = plan(lambda i, w: tf.reduce_sum(tf.one_hot(i, 64, w, 0.0), 0), *arguments, jit_compile=jit)
    assert rewritten.messages("sparse")
    np.testing.assert_allclose(rewritten.function(*arguments), [weight * 500_000] * 2 + [0] * 62, rtol=2e-7)


def test_a_long_segment_does_not_drift():
    def fn(keep, table, segments):
        ids = tf.where(keep)[:, 0]
        return tf.sparse.segment_mean(table, ids % 3, tf.gather(segments, ids), num_segments=2)

    arguments = tf.ones([10**6], tf.bool), tf.fill([3, 2], 0.1), tf.zeros([10**6], tf.int32)
    rewritten = plan(fn, *arguments)
    assert rewritten.messages("sparse")
    np.testing.assert_allclose(rewritten.function(*arguments), [[0.1, 0.1], [0, 0]], rtol=2e-7)


STATISTICS = {
    "sum": (tf.reduce_sum, np.sum),
    "mean": (tf.reduce_mean, np.mean),
    "norm": (tf.math.reduce_euclidean_norm, np.linalg.norm),
    "variance": (tf.math.reduce_variance, np.var),
    "log-sum-exp": (tf.reduce_logsumexp, lambda x: np.log(np.exp(x).sum())),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_total_over_many_trips_does_not_drift(name, jit):
    statistic, exact = STATISTICS[name]
    x = tf.tile(tf.constant([0.1, 1.3]), [200_000])
    rewritten = quietly(plan, lambda x: statistic(tf.abs(x)), x, tensor_size_threshold=128, jit_compile=jit)
    assert max(loop["extent"] // loop["tile"] for loop in rewritten.loops) > 10_000
    np.testing.assert_allclose(rewritten.function(x), exact(x.numpy().astype(np.float64)), rtol=5e-7)


@pytest.mark.parametrize("planned", [0, 1000], ids=["at the call", "max_unknown_dim"])
def test_the_gradient_of_a_mean_of_billions(planned, jit):
    """Each element's share is the same, so it takes no loop to find."""

    def fn(x, a):
        matrix = x[:, None] * x
        with tf.GradientTape() as tape:
            tape.watch(matrix)
            mean = tf.reduce_mean(matrix)
        return tf.reduce_max(tape.gradient(mean, matrix)[:, :1]), a @ a @ a[:, :1]

    specs, options = (tf.TensorSpec([None]), tf.TensorSpec([20, 20])), {"max_unknown_dim": planned or None}
    ours = tf_xopt.function(fn, input_signature=specs, jit_compile=jit, **options)
    np.testing.assert_allclose(ours(tf.ones([50_000]), tf.eye(20))[0], 50_000.0**-2, rtol=1e-6)


COUNTS = {
    "size": lambda k, n: tf.cast(tf.size(k), tf.float64),
    "product of the shape": lambda k, n: tf.cast(tf.reduce_prod(tf.shape(k)), tf.float64),
    "product of two sizes": lambda k, n: tf.cast(n * tf.shape(k)[1], tf.int64),
    "flattened": lambda k, n: tf.cast(tf.shape(tf.reshape(k, [n * n]))[0], tf.int64),
    "divided again": lambda k, n: tf.cast(tf.size(k) // n, tf.int64) * 50_000,
    "compared": lambda k, n: tf.cast(tf.size(k) > 7, tf.int64) * 50_000**2,
}


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.parametrize("planned", [0, 1000], ids=["at the call", "max_unknown_dim"])
def test_an_element_count_does_not_wrap(name, planned, jit):
    def fn(x, a):
        return COUNTS[name](x[:, None] * x, tf.shape(x)[0]), a @ a @ a[:, :1]

    specs, options = (tf.TensorSpec([None]), tf.TensorSpec([20, 20])), {"max_unknown_dim": planned or None}
    ours = tf_xopt.function(fn, input_signature=specs, jit_compile=jit, **options)
    assert ours(tf.ones([50_000]), tf.eye(20))[0] == 50_000**2


def test_other_integer_products_wrap_as_in_stock(jit):
    def fn(x):
        hashed = tf.constant(1103515245) * tf.shape(x)[0], tf.reduce_prod(tf.range(1, 15))
        return [tf.cast(n, tf.int64) for n in hashed], x @ x @ x[:, :1]

    assert check(fn, normal(40, 40), jit_compile=jit).messages("reorder")


def test_group_numbers_that_float32_cannot_hold_keep_the_plain_top_k():
    def is_in_two_levels(length):
        report = tf_xopt.function(lambda x: tf.math.top_k(x, 3), memory_limit="100GB").explain(
            tf.TensorSpec([length])
        )
        return "maxima of groups" in str(report)

    assert is_in_two_levels(2**29)
    assert not is_in_two_levels(2**29 + 64)


@pytest.mark.parametrize("scale", [1, 0.3, 1e10])
def test_a_softmax_of_one_stored_row_is_split(scale):
    def fn(x, v):
        return tf.reduce_sum(tf.nn.softmax(scale * x) * v, 1)

    assert check(fn, normal(1, 600_000), 1 + tf.abs(normal(1, 600_000, seed=1)), memory_limit="1MB").loops
