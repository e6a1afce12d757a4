"""Gathers with batch dimensions, and their gradients, on tables that are never stored."""

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, check, imported, integers, normal, plan, with_gradients

from tf_xopt.passes.split.prepare.pairing import with_paired_axes

ROWS, LIMIT = 301, "300KB"
X, Y = normal(ROWS, 3), normal(480, 3)


def table(x, y, *shape):
    return tf.reshape(tf.sin(tf.matmul(x, y, transpose_b=True)), [ROWS, *shape])


def row_and(labels):
    return tf.stack([tf.range(tf.shape(labels)[0]), labels], 1)


def sampled(images, at, last_row=11):
    rows, columns = tf.clip_by_value(at[:, 0], 0, last_row), at[:, 1] % 40
    return tf.gather(tf.reshape(images, [-1]), tf.range(ROWS)[:, None] * 480 + rows * 40 + columns)


# Each has the table's shape after its rows, the indices, and the gather.
GATHERS = {
    "nd": ((12, 20, 2), integers(12, ROWS, 3, 2, 2), lambda t, i: tf.gather_nd(t, i, 1)),
    "nd of two": ((12, 20, 2), integers(20, ROWS, 12, 1, dtype="int64"), lambda t, i: tf.gather_nd(t, i, 2)),
    "rows": ((240, 2), integers(240, ROWS, 5), lambda t, i: tf.gather(t, i, batch_dims=1)),
    "two batches": ((4, 1, 120), integers(120, ROWS, 4, 1), lambda t, i: tf.gather(t, i, batch_dims=3)),
    "later axis": ((2, 240), integers(240, ROWS, 5), lambda t, i: tf.gather(t, i, axis=2, batch_dims=1)),
    "labels": ((480,), integers(480, ROWS), lambda t, i: tf.gather_nd(t, row_and(i))),
    "merged batches": (
        (2, 240),
        integers(240, ROWS, 2),
        lambda t, i: tf.gather(tf.reshape(t, [-1, 240]), tf.reshape(i, [-1, 1]), batch_dims=1),
    ),
    "top k": ((2, 240), tf.constant(0), lambda t, i: tf.math.top_k(t, 3)[0]),
    "clipped and flat": ((480,), integers(99, ROWS, 2, 7) - 30, sampled),
    "update": (
        (480,),
        integers(480, ROWS),
        lambda t, i: tf.tensor_scatter_nd_update(t, row_and(i), t[:, 0] * 9),
    ),
    "add": ((480,), integers(480, ROWS), lambda t, i: tf.tensor_scatter_nd_add(t, row_and(i), t[:, 0] * 9)),
    "columns": ((480,), integers(ROWS, 480), lambda t, i: tf.gather_nd(t, tf.stack([i, tf.range(480)], -1))),
}


@pytest.mark.parametrize(
    ("name", "jit"),
    [*((name, False) for name in GATHERS), *((name, True) for name in ("nd", "rows", "top k", "update"))],
)
def test_a_batched_gather_and_its_gradient(name, jit):
    shape, indices, gather = GATHERS[name]
    step = with_gradients(lambda x, y, i: tf.reduce_sum(tf.square(gather(table(x, y, *shape), i))))
    rewritten = check(step, X, Y, indices, memory_limit=LIMIT, jit_compile=jit)
    assert rewritten.loops and rewritten.flops < 1.5 * rewritten.report["flops_before"]


def test_a_gradient_whose_gather_is_not_needed():
    step = with_gradients(lambda x, y, i: tf.reduce_mean(tf.gather(table(x, y, 480), i, batch_dims=1)))
    assert check(lambda *args: step(*args)[1], X, Y, integers(480, ROWS), memory_limit=LIMIT).loops


def test_each_example_s_own_segment_sum_drops_negative_ids(jit):
    def fn(data, ids):
        sums = tf.vectorized_map(lambda pair: tf.math.unsorted_segment_sum(*pair, 240), (data, ids))
        return tf.reduce_sum(tf.square(sums) * tf.range(240.0)[:, None], [1, 2])

    args = normal(ROWS, 9, 2), integers(290, ROWS, 9) - 50
    assert check(fn, *args, memory_limit=LIMIT, jit_compile=jit).loops


def test_few_long_rows_whose_ranges_are_constants():
    def loss(x, y, i):
        return tf.reduce_sum(tf.gather_nd(tf.sin(x[:, :, None] * y), i, 2) ** 2)

    args = normal(5, 7), normal(4000), integers(4000, 5, 7, 1)
    assert check(with_gradients(loss), *args, memory_limit=LIMIT).loops


@pytest.mark.parametrize("name", ["nd", "rows", "labels"])
def test_an_unknown_batch(name):
    shape, indices, gather = GATHERS[name]

    @with_gradients
    def step(x, y, i):
        scores = tf.reshape(tf.sin(tf.matmul(x, y, transpose_b=True)), [tf.shape(i)[0], *shape])
        return tf.reduce_sum(tf.square(gather(scores, i)))

    specs = [
        tf.TensorSpec([None, 3]),
        tf.TensorSpec(Y.shape),
        tf.TensorSpec([None, *indices.shape[1:]], tf.int32),
    ]
    rewritten = plan(step, *specs, input_signature=specs, max_unknown_dim=ROWS, memory_limit=LIMIT)
    assert rewritten.loops
    args = X[:203], Y, indices[:203]
    assert_close(tf.function(rewritten.function, specs)(*args), step(*args), source=lambda: step(*args))


def test_a_bad_index_does_what_it_does_in_stock():
    def fn(x, y, i):
        return tf.gather_nd(table(x, y, 480), i[:, None], 1)

    indices = tf.tensor_scatter_nd_update(integers(480, ROWS), [[5], [200]], [480, -1])
    assert check(fn, X, Y, indices, memory_limit=LIMIT).loops
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not index into"):
        plan(fn, X, Y, indices, memory_limit=LIMIT, jit_compile=False).function(X, Y, indices)


def overlap_add(t, i):
    ids = tf.reshape(i + tf.range(ROWS)[:, None] * 4, [-1])
    return tf.gather(t, i, batch_dims=1), tf.math.unsorted_segment_sum(tf.reshape(t, [-1]), ids, 4 * ROWS)


@pytest.mark.parametrize(
    "fn",
    [
        overlap_add,
        lambda t, i: sampled(tf.tile(t[:, :1], [1, 480]), tf.stack([i, i], 1), last_row=12),
        lambda t, i: tf.math.unsorted_segment_sum(t, i + tf.range(ROWS)[:, None] * 9, 9 * ROWS),
        lambda t, i: tf.gather_nd(t, tf.stack([tf.range(1, ROWS), i[1:, 0]], 1)),
        lambda t, i: tf.gather_nd(t, tf.stack([tf.range(ROWS - 1), i[1:, 0]], 1)),
        lambda t, i: tf.gather_nd(t, tf.stack([tf.range(ROWS) * 2, i[:, 0]], 1)),
        lambda t, i: tf.gather_nd(t, tf.stack([np.arange(ROWS, dtype="int32")[::-1], i[:, 0]], 1)),
    ],
    ids=["overlap", "clipped too wide", "unbounded", "shifted", "short", "strided", "reversed"],
)
def test_indices_that_do_not_keep_to_their_rows(fn):
    _, graph = imported(fn, normal(ROWS, 9), integers(9, ROWS, 9))
    assert with_paired_axes(graph, 0) is graph
