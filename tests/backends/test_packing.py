"""What is copied for a product, a solve or a convolution. A CPU's sizes were measured with AVX-512."""

import pytest
import tensorflow as tf
from harness import check, imported, normal
from memory.meters import buffer_bytes

from tf_xopt.backends import backend_for
from tf_xopt.cost.heap import peak_bytes


def predicted(fn, *shapes, is_compiled=True, dtype="float32", device="cpu"):
    graph = imported(fn, *(tf.TensorSpec(shape, dtype) for shape in shapes), is_compiled=is_compiled)[1]
    return peak_bytes(graph, backend_for(device, is_compiled))


def by_rows(a, b):
    return tf.matmul(a, b, transpose_b=True)


def einsum(equation):
    return lambda a, b: tf.einsum(equation, a, b)


@pytest.mark.parametrize(
    ("fn", "left", "right", "megabytes"),
    [
        (by_rows, [32, 50_001], [1000, 50_001], 205),
        (by_rows, [256, 8191], [1001, 8191], 34),
        (by_rows, [256, 8000], [1001, 8000], 3.8),
        (by_rows, [32, 262_144], [65, 262_144], 134),
        (tf.matmul, [512, 50_001], [50_001, 300], 64),
        (tf.matmul, [2, 200_000], [200_000, 9], 9.4),
        (einsum("ik,jk->ji"), [300, 50_001], [64, 50_001], 64),
        (lambda a, b: tf.transpose(by_rows(a, b)), [300, 50_001], [64, 50_001], 64),
        (einsum("ik,jlk->ijl"), [20, 100], [10_000, 10, 100], 40),
        (einsum("kil,jk->jil"), [100_003, 15, 4], [200, 100_003], 126),
    ],
)
def test_an_operand_that_is_packed_counts(fn, left, right, megabytes):
    assert predicted(fn, left, right) >= megabytes * 1e6


@pytest.mark.parametrize(
    ("fn", "left", "right"),
    [
        (by_rows, [256, 16_384], [4992, 16_384]),
        (by_rows, [256, 2048], [20_001, 2048]),
        (tf.matmul, [16, 100_003], [100_003, 300]),
        (tf.matmul, [4000, 100_003], [100_003, 1]),
    ],
    ids=["whole blocks", "a short sum", "few rows", "a vector"],
)
def test_an_operand_that_is_not_packed_whole_does_not_count(fn, left, right):
    assert predicted(fn, left, right) < 12e6


def test_a_product_whose_packed_operand_would_pass_the_limit_runs_in_tiles():
    rewritten = check(by_rows, normal(8, 20_011), normal(300, 20_011, seed=1), memory_limit="12MB")
    assert rewritten.loops


def test_the_patches_of_a_volumes_gradient_count_whatever_the_processors_cache():
    def gradient(x, dy):
        return tf.raw_ops.Conv3DBackpropFilterV2(
            input=x, filter_sizes=[3, 3, 3, 8, 8], out_backprop=dy, strides=[1] * 5, padding="SAME"
        )

    shape = [64, 8, 16, 16, 8]
    assert predicted(gradient, shape, shape, is_compiled=False) >= 27 * 4 * 64 * 8 * 16 * 16 * 8


@pytest.mark.parametrize(
    ("is_compiled", "dtype", "left", "right", "megabytes"),
    [
        (False, "float32", [500, 500], [500, 10_000], 21),
        (False, "float32", [2, 500], [500, 50_000], 74),
        (False, "float32", [64, 400], [400, 5000], 8),
        (False, "float64", [1000, 1000], [1000, 3000], 20.3),
        (False, "float32", [5, 3000, 500], [500, 64], 5.9),
        (False, "float32", [1000, 100, 8, 2], [2, 1], 1.6),
        (True, "complex64", [500, 400], [400, 10_000], 33.4),
        (True, "int32", [256, 500, 500], [256, 500, 64], 57.5),
    ],
)
def test_what_eigen_packs_counts(is_compiled, dtype, left, right, megabytes):
    assert predicted(tf.matmul, left, right, is_compiled=is_compiled, dtype=dtype) >= megabytes * 1e6


def test_the_small_products_of_a_batch_do_not_overlap():
    assert predicted(tf.matmul, [10**5, 16, 16], [10**5, 16, 16], dtype="int32") < 20e6


@pytest.mark.parametrize(("left", "right"), [([10**6, 400], [400, 64]), ([64, 400], [400, 10**6])])
def test_a_long_side_that_threads_share_out_is_not_packed_whole(left, right):
    assert predicted(tf.matmul, left, right, is_compiled=False) < 20e6


def test_the_packed_operands_of_several_products_add_up():
    def fn(a, b, c):
        return tf.tanh(a @ b) * tf.tanh(a @ c)

    assert predicted(fn, [65, 30_001], [30_001, 129], [30_001, 129]) >= 46.1e6


@pytest.mark.parametrize(
    ("fn", "left", "right"),
    [
        (lambda a, b: a @ b, [8, 50], [200, 50, 64]),
        (lambda a, b: a @ b, [4, 1, 8, 50], [4, 50, 50, 64]),
        (lambda a, b: a @ b, [20, 100, 5], [300, 1, 5, 1]),
        (lambda a, b: tf.linalg.triangular_solve(0.1 * a + 3 * tf.eye(48), b), [48, 48], [300, 48, 2]),
    ],
)
def test_the_copies_that_xla_makes_for_a_shared_operand_stay_in_the_limit(fn, left, right):
    a, b = normal(*left), normal(*right, seed=1)
    assert buffer_bytes(tf.function(fn, jit_compile=True), a, b) > 2e6
    assert buffer_bytes(check(fn, a, b, memory_limit="2MB").function, a, b) <= 2e6


def test_a_batch_times_one_matrix_is_not_copied():
    assert predicted(tf.matmul, [1000, 64, 500], [500, 64]) < 12e6


@pytest.mark.parametrize(
    ("dtype", "left", "right", "megabytes"),
    [
        ("float32", [500, 64], [1000, 500, 64], 144.4),
        ("float16", [1000, 8, 500], [8, 100], 108.2),
        ("bfloat16", [100, 2, 100, 3000], [100, 17], 244.8),
    ],
)
def test_the_copies_for_a_shared_operand_count_on_a_gpu(dtype, left, right, megabytes):
    def fn(a, b):
        return tf.matmul(a, b, transpose_a=True)

    assert predicted(fn, left, right, dtype=dtype, device="gpu:h100") >= megabytes * 1e6


@pytest.mark.parametrize(
    ("is_compiled", "is_for_kernel", "channels", "megabytes"),
    [(False, True, (1024, 512), 73.5), (False, False, (1024, 128), 33.2), (True, False, (128, 2048), 53.8)],
)
def test_a_gradient_counts_the_copies_of_a_large_kernel(is_compiled, is_for_kernel, channels, megabytes):
    image, kernel, result = [1, 14, 14, channels[0]], [5, 5, *channels], [1, 14, 14, channels[1]]

    def gradient(x, w, dy):
        if is_for_kernel:
            return tf.compat.v1.nn.conv2d_backprop_filter(x, kernel, dy, [1] * 4, "SAME")
        return tf.compat.v1.nn.conv2d_backprop_input(image, w, dy, [1] * 4, "SAME")

    assert predicted(gradient, image, kernel, result, is_compiled=is_compiled) >= megabytes * 1e6
