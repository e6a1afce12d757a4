"""Networks on one image, signal or volume, which only its spatial axes or its channels can cut."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, integers, normal, plan

WIDTH = 8  # channels


def kernel(*taps, read=WIDTH, written=WIDTH, seed=0):
    return normal(*taps, read, written, seed=seed) / np.sqrt(np.prod(taps) * read)


def step_of(loss):
    """The loss, and its gradient for each weight."""

    def step(image, *weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            value = loss(image, *weights)
        return value, tape.gradient(value, list(weights))

    return step


def encoder_decoder(padding, upsampled):
    def forward(image, first, middle, last):
        top = tf.tanh(tf.nn.bias_add(tf.nn.conv2d(image, first, 1, padding), middle[0, 0, 0]))
        low = tf.tanh(tf.nn.conv2d(tf.nn.max_pool2d(top, (3, 1), (2, 1), padding), middle, 1, padding))
        up = upsampled(low, top)
        rows = min(up.shape[1], top.shape[1])
        return tf.nn.conv2d(tf.concat([up[:, :rows], top[:, -rows:]], -1), last, 1, padding)

    return forward


def repeated(low, top):
    return tf.repeat(low, 2, 1)


def transposed(low, top):
    shape = [1, 2 * low.shape[1], *low.shape[2:]]
    return tf.nn.conv2d_transpose(low, kernel(3, 1, seed=2), shape, (2, 1))


def resized(low, top):
    return tf.image.resize(low, [2 * low.shape[1] + 2, top.shape[2]])


WEIGHTS = kernel(3, 1, read=1), kernel(3, 1), kernel(3, 1, read=2 * WIDTH)


@pytest.mark.parametrize(
    ("rows", "padding", "upsampled"),
    [(400, "SAME", repeated), (401, "SAME", transposed), (409, "VALID", resized)],
)
def test_a_step_through_a_skip_connection_is_one_loop(rows, padding, upsampled, jit):
    forward = encoder_decoder(padding, upsampled)
    step = step_of(lambda *xs: tf.reduce_mean(forward(*xs) ** 2))
    rewritten = check(step, normal(1, rows, 1, 1), *WEIGHTS, tensor_size_threshold="6KB", jit_compile=jit)
    assert len(rewritten.loops) == 1
    assert "halo" in rewritten.messages("split")[0]
    assert rewritten.flops < 2 * rewritten.report["flops_before"]


def test_a_result_of_odd_length_is_written_in_step_with_a_stride(jit):
    def fn(image, *weights):
        logits = encoder_decoder("SAME", repeated)(image, *weights)
        return tf.argmax(logits, -1), tf.reduce_max(logits, 1)

    rewritten = check(fn, normal(1, 401, 1, 1), *WEIGHTS, tensor_size_threshold="4KB", jit_compile=jit)
    assert len(rewritten.loops) == 1


def test_labels_beyond_the_image_raise_nothing():
    def loss(image, first, last):
        logits = tf.nn.conv2d(tf.tanh(tf.nn.conv2d(image, first, 1, "SAME")), last, 1, "SAME")
        labels = tf.pad(integers(WIDTH, 1, 301, 3), [[0, 0], [9, 9], [0, 0]], constant_values=-1)[:, 9:-9]
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    arguments = normal(1, 301, 3, 1), *WEIGHTS[:2]
    assert len(check(step_of(loss), *arguments, tensor_size_threshold="3KB", jit_compile=False).loops) == 1


LAYERS = {
    "mirrored": lambda h, k: tf.nn.conv1d(tf.pad(h, [[0, 0], [1, 1], [0, 0]], "REFLECT"), k, 1, "VALID"),
    "dilated": lambda h, k: tf.nn.convolution(h, k, padding="SAME", dilations=3),
    "strided": lambda h, k: tf.nn.conv1d(h[:, 1::2], k, 2, "SAME"),
    "averaged": lambda h, k: tf.nn.conv1d(tf.nn.avg_pool1d(h, 4, 1, "SAME"), k, 1, "VALID"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_signal_of_prime_length(name, jit):
    def loss(signal, first, second):
        h = tf.tanh(tf.nn.conv1d(signal, first, 1, "SAME"))
        return tf.reduce_mean(LAYERS[name](tf.tanh(LAYERS[name](h, second)), second) ** 2)

    arguments = normal(1, 2003, 1), kernel(3, read=1), kernel(3)
    rewritten = check(step_of(loss), *arguments, tensor_size_threshold="10KB", jit_compile=jit)
    assert rewritten.loops and not rewritten.messages("split", "left_alone")
    assert rewritten.flops < 2 * rewritten.report["flops_before"]


def test_many_channels_on_few_positions_are_cut_by_channel(jit):
    def loss(image, first, second):
        return tf.reduce_sum(tf.nn.conv2d(tf.tanh(tf.nn.conv2d(image, first, 1, "SAME")), second, 1, "SAME"))

    arguments = normal(1, 3, 3, 1), kernel(1, 1, read=1, written=999), kernel(1, 1, read=999, written=1)
    rewritten = check(
        step_of(loss), *arguments, tensor_size_threshold="4KB", tensor_split_size="2KB", jit_compile=jit
    )
    assert 999 in {loop["extent"] for loop in rewritten.loops}


def test_padding_takes_no_gradient_from_a_window_of_minus_infinity(jit):
    def fn(rows, columns):
        image = tf.where(rows > 0, rows * columns, -np.inf)
        [gradient] = tf.gradients(tf.nn.max_pool2d(image, (3, 1), 1, "SAME"), image)
        return tf.reduce_sum(tf.cumsum(gradient, 2), 2)

    rows = tf.concat([-tf.ones([1, 4, 1, 1]), normal(1, 297, 1, 1)], 1)
    ours = plan(fn, rows, tf.ones([1, 1, 2, 1]), tensor_size_threshold=1300, jit_compile=jit)
    assert "cut axis 1" in ours.messages("split")[0]
    want = tf.function(fn, jit_compile=jit)(rows, tf.ones([1, 1, 2, 1]))
    np.testing.assert_array_equal(ours.function(rows, tf.ones([1, 1, 2, 1])), want)


def test_a_batch_of_unknown_size_is_still_cut(jit):
    def loss(images, first, second):
        h = tf.tanh(tf.nn.conv2d(images, first, 1, "SAME"))
        h = tf.tanh(tf.nn.depthwise_conv2d(h, second, [1, 2, 2, 1], "SAME"))
        return tf.reduce_sum(tf.nn.max_pool2d(h, 2, 1, "SAME"))

    arguments = normal(21, 6, 5, 1), kernel(3, 3, read=1), kernel(2, 2, written=1)
    specs = [tf.TensorSpec([None, 6, 5, 1]), *map(tf.TensorSpec.from_tensor, arguments[1:])]
    options = {"input_signature": specs, "max_unknown_dim": 100, "tensor_size_threshold": "8KB"}
    assert check(step_of(loss), *arguments, jit_compile=jit, **options).loops


def test_resizing_by_a_ratio_of_large_primes():
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            h = tf.tanh(x)
            loss = tf.reduce_sum((tf.image.resize(tf.image.resize(h, (200, 31)), (517, 46)) + h) ** 2)
        return tape.gradient(loss, x)

    assert check(step, normal(1, 517, 46, 4), memory_limit="1MB").loops
