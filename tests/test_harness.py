"""The comparison that the other tests rely on fails when it should, and only then."""

import numpy as np
import pytest
import tensorflow as tf
from comparison import assert_close, assert_computes
from harness import check, convert, distances, integers, normal, with_gradients
from rounding import Reference

import tf_xopt

DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64"]


def differs():
    return pytest.raises(AssertionError, match="entries differ")


def row_sums(x):
    return tf.reduce_sum(x, 1)


def cancelling_rows(dtype):
    """Each row adds up to nearly nothing. The first row's terms are far larger than the second's."""
    half = normal(2, 500, dtype=dtype) * [[1e6], [1e-6]]
    return tf.concat([half, -half[:, ::-1] * (1 + 4 * np.finfo(dtype).eps)], 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("small", [0.0, 1.25e-3, -1e-3])
def test_a_wrong_small_entry_beside_a_large_one_fails(small, dtype):
    got, x = tf.cast([2e4, 2 * small], dtype), tf.cast([1e4, 1e-3], dtype)
    assert_computes(x + x, lambda x: 2 * x, x)
    with differs():
        assert_close(got, 2 * x)
    with differs():
        assert_computes(got, lambda x: 2 * x, x)


@pytest.mark.parametrize(
    "got",
    [[1, np.nan, np.inf], [np.nan, np.nan, np.inf], [1, 1, np.inf], [np.nan, 1, -np.inf], [np.nan, 1, 3e38]],
)
def test_a_misplaced_nan_or_infinity_fails(got):
    x = np.array([np.nan, 1, 3e38], "float32")
    assert_computes(np.array([np.nan, 1, np.inf], "float32"), tf.square, x)
    with differs():
        assert_computes(np.array(got, "float32"), tf.square, x)


def test_integers_types_shapes_and_missing_results_are_exact():
    with differs():
        assert_computes(tf.constant([10**8 + 1]), tf.identity, tf.constant([10**8]))
    for got in (tf.ones(2, "float64"), tf.ones([1, 2]), None):
        with pytest.raises(AssertionError):
            assert_close([got], [tf.ones(2)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_reordered_cancelling_sum_passes(dtype):
    x = cancelling_rows(dtype)
    for order in (np.arange(1000)[::-1], np.random.default_rng(0).permutation(1000)):
        one_by_one = np.cumsum(x.numpy()[:, order], 1)[:, -1]
        assert_computes(one_by_one, row_sums, x)
        with differs():
            assert_close(one_by_one, row_sums(x))


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-8), ("float64", 1e-16)])
def test_a_cancelling_sum_borrows_no_bound_from_a_larger_one(dtype, error):
    x = cancelling_rows(dtype)
    assert_computes(row_sums(x) + tf.constant([error, 0], dtype), row_sums, x)
    with differs():
        assert_computes(row_sums(x) + tf.constant([0, error], dtype), row_sums, x)


def test_the_gradient_of_a_power_of_negative_numbers_has_a_bound():
    x = cancelling_rows("float32")
    step = with_gradients(lambda shift: tf.reduce_sum((x + shift) ** 2))
    value, [gradient] = step(tf.zeros([2, 1]))
    assert_computes((value, [gradient + np.float32([[1], [1e-12]])]), step, tf.zeros([2, 1]))


def test_cancellation_that_the_program_does_not_have_fails():
    x, y = normal(9, 3) + 100, normal(7, 3) + 100
    expanded = row_sums(x * x)[:, None] - 2 * x @ tf.transpose(y) + row_sums(y * y)
    with differs():
        assert_computes(expanded, distances, x, y)


def test_a_tie_widens_no_bound():
    step = with_gradients(lambda x: tf.reduce_max(x * 3))
    x = integers(2, 9, dtype="float32")
    value, [shared] = step(x)
    with differs():
        assert_computes((value, [shared * 1.01]), step, x)


def test_a_reference_with_other_random_draws_excuses_nothing():
    def draw():
        return tf.random.uniform([1], 1, 2) * 3

    want = tf.constant([100.0])
    with differs():
        assert_close(want - 1, want, source=draw)


def test_the_reference_widens_constants_variables_branches_and_loops():
    small, total = tf.constant(2.0**-30), tf.Variable(1.0)

    def fn():
        total.assign_add(small)
        grown = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x + small), (0, total + 0))[1]
        mapped = tf.map_fn(
            lambda x: tf.cast(x, tf.float32) + grown, tf.range(2), fn_output_signature="float32"
        )
        return tf.cond(grown > 0, lambda: tf.function(tf.add)(mapped, small), lambda: mapped)

    [exact] = Reference(fn).values
    assert exact.tolist() == [1 + 2.0**-28, 2 + 2.0**-28]
    assert total.numpy() == 1


def test_the_reference_draws_what_the_back_end_draws(jit):
    @tf.function(jit_compile=jit, autograph=False)
    def draw(seed):
        return tf.stack([tf.random.stateless_normal([5], seed), tf.random.stateless_uniform([5], [3, 4])])

    seed = tf.constant([1, 2])
    np.testing.assert_allclose(Reference(lambda: draw(seed), jit).values[0], draw(seed), rtol=1e-5)


def test_check_and_convert_notice_a_small_entry_that_a_rewrite_lost(monkeypatch):
    def fn(x):
        return x * 3

    def faulty(x):
        return tf.where(x < 1, 0.0, x * 3)

    x, function, optimize = tf.constant([1e6, 1e-3]), tf_xopt.function, tf_xopt.optimize_graph_def
    monkeypatch.setattr(tf_xopt, "function", lambda fn, **options: function(faulty, **options))
    graph_def = tf.function(faulty).get_concrete_function(x).graph.as_graph_def()
    monkeypatch.setattr(tf_xopt, "optimize_graph_def", lambda _, outputs: optimize(graph_def, outputs))
    for compare in (check, convert):
        with differs():
            compare(fn, x)
