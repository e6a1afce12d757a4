"""Where TensorFlow infers a shape that the result does not have, we go by the result's."""

import numpy as np
import pytest
import tensorflow as tf
from harness import imported, normal, quietly, split_reports

import tf_xopt

DIAGONALS = {
    "above": lambda v: tf.linalg.diag(v[1:], k=1),
    "below": lambda v: tf.linalg.diag(v[3:], k=-3),
    "band": lambda v: tf.linalg.diag(tf.stack([v[1:], 2 * v[1:]]), k=(1, 2)),
    "second version": lambda v: tf.raw_ops.MatrixDiagV2(
        diagonal=v[2:], k=2, num_rows=-1, num_cols=-1, padding_value=1.0
    ),
}


def assert_as_eager(fn, signature, arguments, is_nested=False, **options):
    function = tf_xopt.function(fn, input_signature=signature, autograph=False, **options)
    results = quietly(tf.function(function, autograph=False) if is_nested else function, *arguments)
    for got, wanted in zip(results, fn(*arguments), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("unknown_dim", [None, 64])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", DIAGONALS)
def test_an_offset_diagonal_of_unknown_length(name, is_nested, unknown_dim, jit, tmp_path):
    def fn(x, v):
        product = tf.sin(tf.matmul(DIAGONALS[name](v), x))
        return tf.reduce_sum(product, 1), tf.reduce_mean(product, 0)

    options = {"tensor_size_threshold": 4096, "max_unknown_dim": unknown_dim, "dump_to": str(tmp_path)}
    signature = [tf.TensorSpec([None, 40]), tf.TensorSpec([None])]
    assert_as_eager(fn, signature, (normal(35, 40), normal(35)), is_nested, jit_compile=jit, **options)
    assert unknown_dim or split_reports(tmp_path)


@pytest.mark.parametrize("offset", [1, -3])
def test_an_offset_diagonal_whose_length_depends_on_data(offset):
    def fn(v):
        return [tf.reduce_sum(tf.exp(tf.linalg.diag(v[v > 0], k=offset)), 1)]

    assert_as_eager(fn, None, [normal(90)], jit_compile=False, tensor_size_threshold=4096)


def test_volume_patches_of_unknown_size():
    def fn(x):
        return [tf.sin(tf.extract_volume_patches(x, [1, 2, 2, 2, 1], [1] * 5, "VALID"))]

    spec = tf.TensorSpec([2, None, 5, 6, 3])
    assert_as_eager(fn, [spec], [normal(2, 4, 5, 6, 3)], jit_compile=False, tensor_size_threshold=4096)
    assert imported(fn, spec, is_compiled=False)[1].outputs[0].rank == 5


@pytest.mark.parametrize("pool", [tf.nn.fractional_max_pool, tf.nn.fractional_avg_pool])
def test_the_boundaries_of_a_fractional_pool(pool):
    def fn(x):
        pooled, rows, columns = pool(x, [1, 1.5, 1.5, 1], seed=1)
        return pooled, rows, tf.concat([rows, columns], 0)[-8:]

    x = normal(2, 8, 10, 3)
    assert_as_eager(fn, None, [x], jit_compile=False, memory_limit="1MB")
    _, graph = imported(fn, x, is_compiled=False)
    assert [value.is_static for value in graph.outputs] == [True, False, False]
