"""A tape inside the function: the forward and backward passes are split together."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, distances, integers, kernel, kernel_arguments, normal, plan, with_gradients

import tf_xopt

X, Y, V = kernel_arguments()


def split(loss, *args, memory_limit=60_000, **options):
    rewritten = check(with_gradients(loss), *args, memory_limit=memory_limit, **options)
    assert rewritten.loops
    return rewritten


def attention(q, k, v):
    return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k)), v)


def test_attention_needs_only_one_loop(jit):
    args = [normal(1, 101, 2, 3, seed=seed) for seed in range(3)]
    assert len(split(lambda *a: tf.reduce_sum(attention(*a) ** 2), *args, jit_compile=jit).outer_loops) == 1


def test_a_vocabulary_loss(jit):
    def loss(hidden, weights, labels):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, hidden @ weights))

    assert len(split(loss, X, normal(3, 307), integers(307, 203), jit_compile=jit).outer_loops) == 1


def test_a_small_factorisation_between_two_loops(jit):
    def loss(z, x):
        a = kernel(z, x)
        return tf.linalg.logdet(tf.matmul(a, a, transpose_b=True) + tf.eye(9, dtype=a.dtype))

    args = normal(9, 3, dtype="float64"), normal(2003, 3, dtype="float64")
    assert len(split(loss, *args, memory_limit=250_000, jit_compile=jit, tolerance=1e-10).outer_loops) == 2


def chamfer(d):
    return tf.reduce_mean(tf.reduce_min(d, 0)) + tf.reduce_mean(tf.reduce_min(d, 1))


EXTREMES = {
    "chamfer": chamfer,
    "chamfer of roots": lambda d: chamfer(tf.sqrt(d + 1)),
    "waiting for a total": lambda d: tf.math.log(tf.reduce_sum(tf.reduce_min(d, 0))),
    "hausdorff": lambda d: tf.reduce_max(tf.reduce_min(d, 1)),
    "diameter": lambda d: tf.reduce_max(d),
}


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("name", EXTREMES)
def test_the_gradient_of_an_extreme_finds_it_and_shares_it_among_ties(name, has_ties, jit):
    x, y = (integers(4, *p.shape, dtype="float32") if has_ties else p for p in (X, Y))
    split(lambda x, y: EXTREMES[name](distances(x, y)), x, y, jit_compile=jit)


def test_a_comparison_with_a_minimum_is_made_in_the_minimum_s_own_tile():
    def loss(x, y):
        return EXTREMES["waiting for a total"](distances(x, y))

    backward = split(loss, X, Y).outer_loops[-1]
    assert backward["extent"] == 151
    assert "Min" in backward["recomputed"] or len(backward["results"]) > 1


@pytest.mark.parametrize("columns", [151, 152])
def test_stateless_dropout_has_the_same_bits_in_tiles(columns, jit):
    def loss(x, y, seed):
        dropped = tf.nn.experimental.stateless_dropout(kernel(x, y), 0.3, seed)
        return tf.math.log(tf.reduce_sum(tf.sin(dropped)))

    rewritten = split(loss, X, normal(columns, 3), tf.constant([1, 2]), memory_limit=25_000, jit_compile=jit)
    assert rewritten.peak < 203 * 151  # not even the mask is stored


@pytest.mark.parametrize(("jit", "seed"), [(True, None), (False, None), (False, 7)])
def test_both_passes_see_one_mask_of_a_stateful_dropout(jit, seed):
    """A draw with a sequence of its own stays whole if it can, and only its mask is kept."""
    tf.random.set_seed(None)  # a global seed would give every draw a sequence

    def loss(x, y, v):
        return tf.math.log(tf.reduce_sum(tf.nn.dropout(kernel(x, y), 0.3, seed=seed) @ v))

    v = tf.abs(V)
    rewritten = plan(
        with_gradients(loss), X, Y, v, memory_limit=250_000, tensor_size_threshold=0, jit_compile=jit
    )
    assert rewritten.loops
    # The loss is the log of something linear in v, which makes this 1 only if both passes saw one mask.
    np.testing.assert_allclose(tf.reduce_sum(rewritten.function(X, Y, v)[1][2] * v), 1, rtol=1e-5)
    left_alone = rewritten.messages("split", "left_alone")
    assert any("bool[203,151]" in m and "smallest form" in m for m in left_alone) == bool(seed)
    assert any("draws other numbers" in m for m in rewritten.messages("split")) != bool(seed)


def test_sparse_gradients_of_a_gather(jit):
    def loss(table, y, ids):
        return tf.reduce_sum(tf.reduce_logsumexp(tf.matmul(tf.gather(table, ids), y, transpose_b=True), 1))

    split(loss, normal(20, 3), Y, integers(20, 203), jit_compile=jit)


def test_no_nested_loop_only_cuts_the_same_axis_again():
    def loss(hidden, weights, labels):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, hidden @ weights))

    specs = tf.TensorSpec([8192, 128]), tf.TensorSpec([128, 50_257]), tf.TensorSpec([8192], tf.int32)
    report = tf_xopt.function(with_gradients(loss), memory_limit="128MB", strict=True).explain(*specs)
    assert str(report).count("cut axis") == 1
    assert report.peak_bytes_after < 100e6
