"""What the CPU's libraries copy for a product or a convolution. The sizes were measured with AVX-512."""

import pytest
import tensorflow as tf
from harness import check, imported, normal

from tf_xopt.backends import backend_for
from tf_xopt.cost.heap import peak_bytes


def predicted(fn, *shapes, is_compiled=True):
    graph = imported(fn, *map(tf.TensorSpec, shapes), is_compiled=is_compiled)[1]
    return peak_bytes(graph, backend_for("cpu", is_compiled))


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
