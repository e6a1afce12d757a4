"""Layers that must be spelled another way before a loop can cut their batch."""

import pytest
import tensorflow as tf
from harness import check, normal, with_gradients

IMAGES, KERNEL = normal(23, 7, 6, 1), 0.3 * normal(3, 2, 8, 8)


def widened(images):
    return tf.sin(images * tf.range(1.0, 9.0))


def phases(images):
    return tf.nn.conv2d(tf.space_to_batch(widened(images), [2, 3], [[1, 0], [0, 0]]), KERNEL, 1, "SAME")


DILATED = {
    "image": lambda x, k: tf.nn.convolution(widened(x), k, padding="SAME", dilations=[2, 3]),
    "signal": lambda x, k: tf.nn.convolution(widened(x[:, :, 0]), k[:, 0], padding="SAME", dilations=2),
}


@pytest.mark.parametrize("name", DILATED)
def test_a_dilated_convolution_is_cut_by_batch(name, jit):
    step = with_gradients(lambda x, k: tf.reduce_sum(tf.tanh(DILATED[name](x, k))))
    threshold = {"image": "12KB", "signal": "2KB"}[name]
    rewritten = check(step, IMAGES, KERNEL, tensor_size_threshold=threshold, jit_compile=jit)
    assert len(rewritten.loops) == 1
    assert "cut axis 0" in rewritten.messages("split")[0]


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: tf.reduce_sum(phases(x), [1, 2]),
        lambda x: tf.batch_to_space(phases(x) * normal(138, 1, 1, 1), [2, 3], [[0, 0], [0, 0]]),
        lambda x: tf.batch_to_space(phases(x), [2, 1], [[0, 0], [0, 0]]),
    ],
    ids=["reduced", "weighted", "other blocks"],
)
def test_phases_keep_their_order_where_it_shows(fn):
    check(fn, IMAGES, tensor_size_threshold="12KB", jit_compile=False)


@pytest.mark.parametrize(("is_training", "share"), [(False, 1.0), (True, 1.0), (True, 0.25)])
def test_fused_batch_normalisation_is_cut(is_training, share, jit):
    def fn(images, scale, offset, mean, variance):
        with tf.GradientTape() as tape:
            tape.watch([images, scale, offset])
            y, *statistics = tf.compat.v1.nn.fused_batch_norm(
                widened(images), scale, offset, mean, variance, 0.01, "NHWC", is_training, None, share
            )
            loss = tf.reduce_sum(tf.sin(y))
        return loss, statistics, tape.gradient(loss, [images, scale, offset])

    vectors = [1 + 0.2 * normal(8, seed=seed) for seed in range(4)]
    rewritten = check(fn, IMAGES, *vectors, tensor_size_threshold="8KB", jit_compile=jit)
    assert rewritten.loops and not rewritten.messages("split", "left_alone")


def test_the_reserve_of_a_fused_normalisation_is_no_size_that_depends_on_data():
    def fn(images, scale):
        with tf.GradientTape() as tape:
            tape.watch(scale)
            loss = tf.reduce_sum(tf.sin(tf.compat.v1.nn.fused_batch_norm(images, scale, scale)[0]))
        return tape.gradient(loss, scale)

    assert not check(fn, normal(4, 6, 6, 8), normal(8), memory_limit="10MB").messages("limit", "warning")
