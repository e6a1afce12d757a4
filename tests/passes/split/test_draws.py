"""Large random draws in loops: stateless ones keep their bits, and stateful ones their distribution."""

import math

import numpy as np
import pytest
import tensorflow as tf
from harness import check, normal, op_counts, plan, with_gradients

SEED = tf.constant([3, 4])
SHAPE, LIMIT = (600, 501), "300KB"
X = normal(SHAPE[1])


@pytest.fixture(autouse=True)
def no_seed_afterwards():
    yield
    tf.random.set_seed(None)


def normal_cdf(x):
    return (1 + math.erf(x / math.sqrt(2))) / 2


def test_attention_dropout_on_one_sequence_with_its_gradient(jit):
    def loss(x, seed):
        weights = tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 4)
        return tf.reduce_sum(tf.sin(tf.nn.experimental.stateless_dropout(weights, 0.25, seed) @ x))

    assert check(with_gradients(loss), normal(1, 2, 301, 4), SEED, memory_limit=LIMIT, jit_compile=jit).loops


def test_a_stored_dropout_mask_is_made_by_the_loop_that_first_uses_it():
    def loss(x, seed):
        weights = tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 4)
        attended = tf.nn.experimental.stateless_dropout(weights, 0.25, seed) @ x
        return tf.reduce_sum(tf.sin(attended / tf.reduce_max(attended)))

    fn, args = with_gradients(loss), (normal(8, 12, 625, 32), SEED)
    rewritten = plan(fn, *args, memory_limit="200MB")
    assert len(rewritten.outer_loops) == 2
    assert "'stateless_dropout/GreaterEqual', 'matmul_1'" in rewritten.messages("split")[0]
    # A smaller input gets another plan, and at this size the bounds on rounding of `check` take 20 GB.
    stock = tf.function(fn, jit_compile=True)
    for got, want in zip(*(tf.nest.flatten(f(*args)) for f in (rewritten.function, stock))):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * np.abs(want).mean())


@pytest.mark.parametrize("axis", [0, 1])
def test_the_round_keys_of_a_tile_get_no_kernels_of_their_own(axis):
    def fn(x, seed):
        return tf.reduce_max(tf.cumsum(tf.random.stateless_uniform(SHAPE, seed) * x, axis), axis)

    rewritten = check(fn, X, SEED, memory_limit=LIMIT)
    module = rewritten.function.experimental_get_compiler_ir(X, SEED)("optimized_hlo")
    assert rewritten.loops and module.count("= u32[] fusion(") < 10


def test_a_draw_that_only_its_columns_can_cut():
    def fn(x, seed):
        return tf.reduce_max(tf.cumsum(tf.random.stateless_normal(SHAPE, seed) * x), 0)

    [loop] = check(fn, X, SEED, memory_limit=LIMIT).loops
    assert loop["extent"] == SHAPE[1]


def test_a_draw_that_is_read_at_listed_positions():
    def fn(rows, seed):
        return tf.reduce_sum(tf.gather(tf.random.stateless_uniform(SHAPE, seed), rows), 1)

    assert check(fn, tf.range(900) * 7 % SHAPE[0], SEED, memory_limit=LIMIT).loops


def test_a_tile_whose_halo_starts_before_the_draw(jit):
    def fn(seed):
        padded = tf.pad(tf.random.stateless_normal(SHAPE, seed), [[3, 3], [0, 0]])
        return tf.reduce_max(padded[6:] * padded[:-6], 1)

    assert check(fn, SEED, memory_limit=LIMIT, jit_compile=jit).loops


def test_a_draw_with_unknown_rows_that_start_within_a_block(jit):
    def fn(x, seed):
        return tf.reduce_sum(x * tf.random.stateless_uniform([tf.shape(x)[0], 501], seed), 1)

    specs = [tf.TensorSpec([None, 1]), tf.TensorSpec([2], tf.int32)]
    rewritten = plan(
        fn, *specs, input_signature=specs, max_unknown_dim=600, memory_limit=LIMIT, jit_compile=jit
    )
    assert rewritten.loops
    caller, stock = tf.function(rewritten.function, specs), tf.function(fn, jit_compile=jit)
    np.testing.assert_allclose(caller(normal(203, 1), SEED), stock(normal(203, 1), SEED), rtol=1e-5)


STATEFUL = {
    "uniform": (lambda: tf.random.uniform(SHAPE, -2, 2), lambda x: x / 4 + 0.5),
    "integers": (lambda: tf.random.uniform(SHAPE, -4, 4, tf.int32), lambda x: (math.ceil(x) + 4) / 8),
    "normal": (lambda: tf.random.normal(SHAPE), normal_cdf),
    "half normal": (lambda: tf.random.normal(SHAPE, dtype=tf.float16), normal_cdf),
    "truncated": (
        lambda: tf.random.truncated_normal(SHAPE, dtype=tf.float64),
        lambda x: (normal_cdf(x) - normal_cdf(-2)) / (normal_cdf(2) - normal_cdf(-2)),
    ),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_stateful_draw_keeps_its_distribution_and_draws_anew(name, jit):
    draw, cdf = STATEFUL[name]
    points = [-1.9, -0.5, 0.1, 1.5]

    def fn():
        x = tf.cast(draw(), tf.float32)
        return [tf.reduce_mean(tf.cast(x < point, tf.float32)) for point in points], tf.reduce_sum(x, 1)

    rewritten = plan(fn, memory_limit=LIMIT, jit_compile=jit)
    (shares, rows), (_, later_rows) = rewritten.function(), rewritten.function()
    assert rewritten.loops
    np.testing.assert_allclose(shares, [cdf(point) for point in points], atol=0.005)
    assert abs(np.corrcoef(rows, later_rows)[0, 1]) < 0.25
    # No tile repeats another.
    assert max(abs(np.corrcoef(rows[lag:], rows[:-lag])[0, 1]) for lag in range(1, 200)) < 0.3


def test_a_later_loop_sees_the_same_stateful_draw_and_another_op_does_not(jit):
    def fn(x):
        first, second = (tf.nn.dropout(x[:, None] * x, 0.5) for _ in "ab")
        total = tf.reduce_sum(first)
        return [tf.reduce_sum(y / total) for y in (first, second)], tf.reduce_sum(tf.sin(first / total))

    rewritten = plan(fn, tf.abs(X), memory_limit=LIMIT, jit_compile=jit)
    (same, other), again = rewritten.function(tf.abs(X))
    assert len(rewritten.outer_loops) > 1
    np.testing.assert_allclose([same, again], 1, rtol=1e-5)
    assert 1e-6 < abs(other - same) < 0.05


def test_a_stateful_draw_ties_with_its_own_maxima():
    def fn():
        z = tf.raw_ops.RandomStandardNormal(shape=SHAPE, dtype=tf.float32)
        return [tf.reduce_all(tf.reduce_any(z == tf.reduce_max(z, axis, True), axis)) for axis in (0, 1)]

    rewritten = plan(fn, memory_limit=LIMIT)
    assert rewritten.loops and all(rewritten.function())


def test_a_seeded_run_repeats_with_plans_that_tile_and_plans_that_do_not():
    def run():
        tf.random.set_seed(7)
        rewritten = plan(
            lambda x: tf.reduce_sum(x * tf.random.normal([tf.shape(x)[0], 501])),
            tf.ones([600, 1]),
            input_signature=[tf.TensorSpec([None, 1])],
            memory_limit=LIMIT,
            jit_compile=False,
        )
        assert rewritten.loops
        return [float(rewritten.function(tf.ones([rows, 1]))) for rows in (600, 2, 600, 2)]

    assert len(set(first := run())) == 4
    assert run() == first


def test_a_stateful_draw_that_fits_stays_as_it_is(jit):
    def fn(x):
        return tf.reduce_sum(tf.exp(x[:, None] * x * tf.random.normal([501])))

    rewritten = plan(fn, X, memory_limit=LIMIT, jit_compile=jit)
    ops = op_counts(rewritten.function.get_concrete_function(X).graph.as_graph_def())
    assert rewritten.loops and ops["RandomStandardNormal"] and not ops["RandomUniformInt"]


def test_a_seeded_draw_above_the_threshold_keeps_its_sequence_while_it_fits():
    def fn(x):
        return tf.reduce_sum(tf.nn.dropout(x[:, None] * x, 0.5), 1)

    tf.random.set_seed(7)
    with pytest.warns(UserWarning, match="threshold"):
        rewritten = plan(fn, X, tensor_size_threshold="300KB", jit_compile=False)
        got = rewritten.function(X)
    tf.random.set_seed(7)
    assert rewritten.loops
    np.testing.assert_allclose(got, tf.function(fn)(X), atol=1e-3)
