"""A trip that copies a whole operand gets loops of its own for that copy, and keeps a tile of many rows."""

import pytest
import tensorflow as tf
from harness import check, normal, plan, quietly


def running_sums(scores):
    """It needs whole rows, so no loop can cut the product's columns and go on from there."""
    return tf.reduce_max(tf.cumsum(tf.cast(scores, "float32"), 1), 1)


def widened_by_the_kernel(x, y):
    return running_sums(tf.matmul(x, y, transpose_b=True))


def widened_by_the_user(x, y):
    return running_sums(tf.matmul(tf.cast(x, "float32"), tf.cast(y, "float32"), transpose_b=True))


def rearranged(x, y):
    return running_sums(tf.einsum("jik,jlk->il", x, y))


@pytest.mark.parametrize(
    ("fn", "shape", "dtype"),
    [
        (widened_by_the_kernel, (1500, 256), "float16"),
        (widened_by_the_user, (1500, 512), "float16"),
        (rearranged, (4, 1500, 64), "float32"),
    ],
)
def test_a_copy_that_no_tile_shrinks_does_not_bring_the_tile_down_to_one_row(fn, shape, dtype):
    x, y = (tf.round(normal(*shape, dtype=dtype, seed=seed)) for seed in (0, 1))  # the sums are exact
    loops = quietly(check, fn, x, y, jit_compile=False, memory_limit="8MB").loops
    assert any(loop["depth"] for loop in loops)
    assert min(loop["tile"] for loop in loops) >= 10


def test_a_copy_that_fits_gets_no_loop():
    specs = [tf.TensorSpec([1500, 32], "float16")] * 2
    assert len(plan(widened_by_the_kernel, *specs, jit_compile=False, memory_limit="8MB").loops) == 1


def test_heads_are_cut_outermost_where_each_trip_would_transpose_all_the_keys():
    def attention(q, k, v):
        is_past = tf.range(4096)[:, None] >= tf.range(4096)
        scores = tf.where(is_past, tf.einsum("bqhd,bkhd->bhqk", q, k), -1e9)
        return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores), v)

    loops = plan(attention, *[tf.TensorSpec([1, 4096, 3, 64])] * 3, memory_limit="128MB").loops
    assert [(loop["extent"], loop["depth"]) for loop in loops] == [(3, 0), (4096, 1)]
