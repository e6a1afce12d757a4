import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import check, normal, plan, with_gradients

N = 48
Q, K, V = (normal(2, N, 8, seed=seed) for seed in range(3))
A, B = normal(N, N), normal(N, N, seed=1)
IN_LOOP = {"tensor_size_threshold": 4 * 8 * N}


def distance(n=N):
    return tf.range(n)[:, None] - tf.range(n)


def lower(n=N):
    return tf.linalg.band_part(tf.ones([n, n]), -1, 0)


def attention(mask, after=lambda weights: weights):
    def fn(q, k, v):
        return after(tf.nn.softmax(mask(tf.matmul(q, k, transpose_b=True) / 3))) @ v

    return fn


def squared(fn):
    return with_gradients(lambda *args: tf.reduce_sum(fn(*args) ** 2))


def is_skipped(rewritten):
    return any("blank blocks" in message for message in rewritten.messages("split"))


def assert_skipped(fn, *args, most_share=0.9, **options):
    rewritten = check(fn, *args, **options)
    assert is_skipped(rewritten)
    assert rewritten.flops < most_share * plan(fn, *args, **options, disable_passes="skip-masked").flops


MASKS = {
    "causal": lambda s: tf.where(distance() >= 0, s, -1e9),
    "infinite": lambda s: tf.where(lower() > 0, s, -np.inf),
    "window": lambda s: tf.where(tf.abs(distance()) < 5, s, -1e9),
    "chunks": lambda s: tf.where(tf.range(N)[:, None] // 12 == tf.range(N) // 12, s, -1e9),
    "multiplied": lambda s: s * lower() - 1e10 * (1 - lower()),
    "added": lambda s: s + (1 - lower()) * -1e9,
    "added, then scaled": lambda s: 0.7 * (s - 1e9 * (1 - lower())),
    "constant": lambda s: s + np.triu(np.full([N, N], -np.inf, "float32"), 1),
    "slight": lambda s: tf.where(distance() >= 0, s, -2.0),
    "rows masked everywhere": lambda s: tf.where(distance() >= 7, s, -1e9),
    "rows of NaN": lambda s: tf.where(distance() >= 7, s, -np.inf),
}


@pytest.mark.parametrize("mask", MASKS)
def test_masked_blocks_are_left_out(mask, eager):
    assert_skipped(attention(MASKS[mask]), Q, K, V)


@pytest.mark.parametrize(
    ("mask", "jit_compile"),
    [("added", True), ("added", False), ("rows masked everywhere", True), ("causal", False)],
)
def test_loops_run_in_phases_forward_and_backward(mask, jit_compile, eager):
    fn = squared(attention(MASKS[mask]))
    assert_skipped(fn, Q[0], K[0], V[0], jit_compile=jit_compile, **IN_LOOP)


@pytest.mark.parametrize("mask", ["causal", "added"])
def test_masked_entries_count_if_the_scores_are_lower_still(mask, eager):
    q, k = 1e5 * tf.abs(Q), -1e5 * tf.abs(K)
    assert_skipped(attention(MASKS[mask]), q, k, V)


@pytest.mark.parametrize("is_added", [True, False])
def test_padding_from_data_can_mask_whole_rows(is_added, eager):
    def fn(q, k, v, is_token):
        visible = (distance() >= 0) & is_token[:, None]
        if is_added:
            return attention(lambda s: s - 1e9 * tf.cast(~visible, s.dtype))(q, k, v)
        return attention(lambda s: tf.where(visible, s, -1e9))(q, k, v)

    assert_skipped(fn, Q, K, V, tf.range(N) >= tf.constant([[0], [9]]))


def test_a_spelled_out_softmax_keeps_the_nan_of_rows_that_are_masked_everywhere(eager):
    def fn(a, b):
        scores = tf.where(distance() >= N // 2, a @ b, -np.inf)
        return tf.reduce_sum(tf.exp(scores - tf.reduce_max(scores, 1, keepdims=True)), 1)

    assert_skipped(fn, A, B)


def test_a_huge_fill_stays_in_range(eager):
    assert_skipped(lambda a, b: tf.where(distance() >= 0, a @ b, -2e38) @ (1e-9 * b), A, B)


def test_a_value_that_cannot_be_made_in_blocks_stays_whole(eager):
    def fn(a, b, divisor):
        quotient = tf.where(distance() >= 0, a @ b, 0) // divisor
        return quotient, quotient @ b

    check(fn, tf.cast(9 * A, tf.int32), tf.cast(9 * B, tf.int32), tf.constant(3), jit_compile=False)


def test_dropout_may_follow_the_softmax(eager):
    fn = attention(MASKS["causal"], lambda p: tf.nn.experimental.stateless_dropout(p, 0.5, [1, 2]))
    assert_skipped(fn, Q, K, V, most_share=1)


def test_keras_causal_mask(eager):
    layer = keras.layers.MultiHeadAttention(2, 8)
    layer(Q, Q)
    assert_skipped(squared(lambda x: layer(x, x, use_causal_mask=True)), Q)


def blocks(a, b):
    zeros = tf.zeros([20, 28])
    return (
        tf.concat([tf.concat([a[:20, :20], zeros], 1), tf.concat([tf.transpose(zeros), a[20:, 20:]], 1)], 0)
        @ b
    )


STRUCTURED = {
    "triangular": lambda a, b: tf.linalg.band_part(a, -1, 0) @ b,
    "transposed": lambda a, b: b @ tf.transpose(tf.linalg.band_part(a, 0, -1)),
    "banded": lambda a, b: tf.linalg.band_part(a, 2, 3) @ b,
    "triangle of a product": lambda a, b: tf.linalg.band_part(a @ b, 0, -1),
    "blocks": blocks,
    "pairs once": lambda a, b: tf.reduce_mean(tf.where(distance() > 0, tf.sin(a @ b), 0)),
    "running maximum": lambda a, b: tf.reduce_max(tf.where(distance() >= 0, a @ b, -5.0), 1),
}


@pytest.mark.parametrize("case", STRUCTURED)
def test_zeros_that_the_graph_shows_are_left_out(case, eager):
    assert_skipped(STRUCTURED[case], A, B, most_share=0.75)


def test_sums_of_whole_numbers_stay_exact(eager):
    def fn(a, b):
        return tf.where(distance() >= 0, a @ b, 3.0) @ b

    a, b = tf.round(A), tf.round(B)
    rewritten = check(fn, a, b)
    assert is_skipped(rewritten)
    np.testing.assert_array_equal(rewritten.function(a, b), fn(a, b))


@pytest.mark.parametrize(
    "mask",
    [
        lambda s: tf.where(A > 0, s, -1e9),
        lambda s: tf.where(distance() % 2 == 0, s, -1e9),
        lambda s: s + (1 - lower()) * -5,
        lambda s: s - 0.1 * tf.cast(distance(), s.dtype),
    ],
)
def test_masks_that_blank_no_block_are_left(mask, eager):
    assert not is_skipped(check(attention(mask), Q, K, V))


def test_long_sequences_take_about_half_of_the_arithmetic_within_the_limit():
    def flops(n, **options):
        fn = squared(attention(lambda s: tf.where(distance(n) >= 0, s, -1e9)))
        rewritten = plan(fn, *[tf.TensorSpec([4, n, 64])] * 3, memory_limit="100MB", **options)
        assert rewritten.peak <= 100e6
        return rewritten.flops / rewritten.report["flops_before"]

    assert flops(8192) < 0.62
    assert flops(8192, disable_passes="skip-masked") > 0.99
    assert flops(64) > 0.99


def test_the_report_says_when_there_is_no_room_to_skip():
    def fn(a, b):
        return tf.linalg.band_part(a, -1, 0) @ b

    def reasons(limit):
        rewritten = plan(fn, *[tf.TensorSpec([2000, 2000])] * 2, memory_limit=limit)
        return [
            message for message in rewritten.messages("split", "left_alone") if "a mask blanks" in message
        ]

    assert "more memory" in reasons("27MB")[0]
    assert not reasons("1GB")


NORMALISED = {
    "logsumexp": lambda s: tf.reduce_logsumexp(s, -1),
    "softmax": lambda s: tf.nn.softmax(s) @ tf.ones([s.shape[-1], 8]),
    "log softmax": lambda s: tf.reduce_max(tf.nn.log_softmax(s), -1),
}


@pytest.mark.parametrize("name", NORMALISED)
def test_huge_scores_cancel_their_maximum_where_the_mask_is_dropped(name, eager, monkeypatch):
    monkeypatch.setattr("tf_xopt.backends.scores._LEAST_STORED_SIZE", 0)  # as for tiles of any size
    assert_skipped(lambda a: NORMALISED[name](MASKS["chunks"](a * 1.1e10)), A, most_share=1)


@pytest.mark.parametrize("name", NORMALISED)
def test_huge_scores_cancel_their_maximum_in_small_tiles(name):
    def fn(a):
        return NORMALISED[name](a * 1.1e10)

    a = normal(64, 64)
    rewritten = plan(fn, a, tensor_size_threshold=4096)
    assert rewritten.loops
    np.testing.assert_allclose(rewritten.function(a), fn(a), rtol=1e-6)
