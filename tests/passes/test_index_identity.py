"""Two indices are the same by their labels, never because their extents are equal."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, integers, normal, op_counts

import tf_xopt
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.registry import has_xla_kernel
from tf_xopt.graph.types import FLOAT32, TensorType


@pytest.mark.parametrize(
    ("equation", "length", "is_folded"),
    [("ij,i->i", 8192, False), ("ij,j->i", 1024, True)],
)
def test_only_weights_on_the_summed_index_are_folded(equation, length, is_folded):
    def fn(x, y, w):
        return tf.einsum(equation, tf.exp(0.1 * x[:, None] * y), w)

    arguments = normal(8192), normal(1024), 1 + tf.abs(normal(length, seed=1))
    rewritten = check(fn, *arguments, disable_passes="reorder")
    assert rewritten.outer_loops[0]["tile"] == 1024  # the tile is square
    ops = op_counts(rewritten.function.get_concrete_function(*arguments).graph.as_graph_def())
    assert (ops["Exp"] > 4) == is_folded


@pytest.mark.parametrize(
    ("equation", "is_lookup"), [("ij,jk->ik", True), ("ii,ik->ik", False), ("ij,jj->ij", False)]
)
def test_a_one_hot_product_with_a_repeated_index_is_no_lookup(equation, is_lookup, jit):
    def fn(ids, table):
        return tf.einsum(equation, tf.one_hot(ids, 64), table)

    rewritten = check(fn, integers(64, 64), normal(64, 64), jit_compile=jit, fast_math=True)
    assert bool(rewritten.messages("sparse")) == is_lookup


def test_a_one_hot_may_be_both_operands(jit):
    def fn(ids):
        hot = tf.one_hot(ids, 64)
        return hot @ hot, tf.matmul(hot, hot, transpose_b=True), tf.matmul(hot, hot, transpose_a=True)

    assert len(check(fn, integers(66, 64) - 1, jit_compile=jit, fast_math=True).messages("sparse")) == 1


def _rows_of_a_square(keep, table):
    """As many slots as each row has elements. With a string op, lists of unknown length stay outside XLA."""
    rows = tf.gather(table, tf.where(keep)[:, 0])
    return tf.reduce_sum(tf.reshape(rows, [8, -1])[:, :1], 0), tf.strings.length(tf.as_string(table))


def _pairs_of_words(keep, table):
    words = tf.as_string(tf.where(keep) % 2)
    return tf.reduce_sum(tf.cast(words == tf.squeeze(words, 1), tf.float32))


@pytest.mark.parametrize("fn", [_rows_of_a_square, _pairs_of_words])
def test_an_axis_as_long_as_the_slots_is_not_the_list(fn):
    arguments = tf.constant([True, False, True, True, False, False, True, False]), normal(8, 8)
    got = tf_xopt.function(fn, autograph=False)(*arguments)
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(fn(*arguments))):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def test_a_broadcast_to_as_many_elements_is_not_any_reshape():
    builder = Builder()
    column = builder.parameter(TensorType(FLOAT32, (5, 1)))
    assert builder.broadcast(column, (1, 5, 1)).op == "Reshape"
    with pytest.raises(ValueError, match="does not broadcast"):
        builder.broadcast(column, (1, 5))


def test_a_norm_over_no_axis_keeps_its_magnitude_past_a_reshape(jit):
    if jit and not has_xla_kernel("EuclideanNorm"):
        pytest.skip("this version of XLA does not have the op")

    def fn(x, y):
        flat = tf.reshape(x[:, None] * y, [-1])
        return tf.reduce_sum(tf.reshape(tf.math.reduce_euclidean_norm(flat, []), [60, 60]), 1)

    rewritten = check(fn, normal(60), normal(60, seed=1), jit_compile=jit, tensor_size_threshold="4KB")
    assert rewritten.messages("sink-reshapes")
