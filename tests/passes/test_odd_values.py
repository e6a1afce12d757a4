"""NaN, infinities, wide integers and bad indices come out of a rewrite as they do out of stock."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, integers, normal, plan, quietly

import tf_xopt

ODD = np.array([1, np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 2, 3, -1], np.float32)
SMALL_TILES = {"tensor_size_threshold": "10KB"}


def assert_same_as_stock(fn, *args, jit_compile=True, **options):
    rewritten = plan(fn, *args, jit_compile=jit_compile, **options)
    want = tf.function(fn, autograph=False, jit_compile=jit_compile)(*args)
    for a, b in zip(tf.nest.flatten(rewritten.function(*args)), tf.nest.flatten(want), strict=True):
        np.testing.assert_array_equal(a, b)
    return rewritten


@pytest.mark.parametrize("direction", ["ASCENDING", "DESCENDING"])
@pytest.mark.parametrize("part", [np.s_[:9], np.s_[-9:]], ids=["start", "end"])
def test_a_sliced_sort_keeps_nan_and_signed_zeros_in_place(part, direction, jit):
    def fn(x, a):
        return tf.argsort(3 * x, direction=direction)[:, part], a @ a @ a[:, :1]

    arguments = tf.gather(ODD, integers(10, 30, 40)), tf.eye(20)
    rewritten = assert_same_as_stock(fn, *arguments, jit_compile=jit)
    is_selected = jit and part.start is None
    assert any("instead of sorting" in message for message in rewritten.messages("simplify")) == is_selected
    assert (
        any("fast_math" in message for message in rewritten.messages("simplify", "left_alone")) != is_selected
    )


@pytest.mark.parametrize("part", [np.s_[:9], np.s_[-9:]], ids=["start", "end"])
def test_fast_math_selects_from_either_end(part, jit):
    x = integers(5, 30, 40, dtype="float32")
    rewritten = assert_same_as_stock(lambda x: tf.argsort(x)[:, part], x, jit_compile=jit, fast_math=True)
    assert any("instead of sorting" in message for message in rewritten.messages("simplify"))


def test_top_k_in_tiles_treats_nan_as_stock_does(jit):
    x = normal(20_000).numpy()
    x[50::3], x[[7000, 15_000]] = np.nan, -np.nan
    rewritten = assert_same_as_stock(lambda x: tuple(tf.math.top_k(-x, 9)), x, jit_compile=jit, **SMALL_TILES)
    assert rewritten.loops[0]["extent"] == 20_000


def test_argmax_in_tiles_among_the_lowest_numbers(jit):
    x = np.full(20_000, np.inf, np.float32)
    x[15_001] = np.finfo(np.float32).max
    assert assert_same_as_stock(lambda x: tf.argmax(-x), x, jit_compile=jit, **SMALL_TILES).loops


def test_classes_that_the_ids_cannot_name(jit):
    def fn(ids, x):
        return tf.reduce_sum(tf.one_hot(ids, 300), 0), tf.reduce_max(tf.one_hot(ids[:2], 20_000) * x, 0)

    arguments = tf.constant([0, 3, 255], tf.uint8), normal(20_000)
    assert assert_same_as_stock(fn, *arguments, jit_compile=jit, tensor_size_threshold="90KB").loops


def band(x, width):
    return tf.reduce_max(tf.linalg.band_part(x[:, None] * x, width, width), 1)


@pytest.mark.parametrize("width", [2**32, 2**63 - 1, 1 - 2**32, 2])
def test_a_band_width_is_not_narrowed(width):
    assert assert_same_as_stock(band, normal(200), tf.constant(width, tf.int64), **SMALL_TILES).loops


def entropy(x, labels):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.tile(x, [100])[None] * x[:1, None])


def rows_at(make):
    def fn(x, index):
        return tf.reduce_max(tf.gather(make(x), tf.concat([tf.range(199, dtype=tf.int64), index], 0)), 1)

    return fn


# A function, the last value that it takes, and some that it rejects.
INDEXED = {
    "label": (entropy, [19_999], [[20_000], [-1]]),
    "band": (band, 200, [201, 2**32]),
    "gather": (rows_at(lambda x: x[:, None] * x), [199], [[200], [-1], [2**32 + 1]]),
    "gather from a slice": (rows_at(lambda x: (x[:, None] * x)[:199]), [198], [[199]]),
    "gather from padding": (
        rows_at(lambda x: tf.pad(x[:, None] * x, [[1, 1], [0, 0]])),
        [201],
        [[202], [-1]],
    ),
    "gather from a broadcast": (rows_at(lambda x: tf.broadcast_to(x, [200, 200])), [199], [[200]]),
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_raises_on_the_executor_and_goes_on_under_xla(name, jit):
    fn, good, bad = INDEXED[name]
    x = 0.1 * normal(200)
    rewritten = check(fn, x, tf.constant(good, tf.int64), jit_compile=jit, **SMALL_TILES)
    assert rewritten.loops
    stock = tf.function(fn, autograph=False, jit_compile=jit)
    for index in (tf.constant(value, tf.int64) for value in bad):
        if jit:
            np.testing.assert_allclose(rewritten.function(x, index), stock(x, index), rtol=1e-6)
            continue
        for function in (stock, rewritten.function):
            with pytest.raises(tf.errors.InvalidArgumentError, match=str(index.numpy().item())):
                function(x, index)


def test_a_row_too_long_for_its_index_type_still_raises():
    def fn(x, y):
        return tf.math.top_k(x[:, None] * y, 2, index_type=tf.int16).indices

    ours = tf_xopt.function(fn, jit_compile=False, tensor_size_threshold="200KB")
    with pytest.raises(tf.errors.InvalidArgumentError, match="32767"):
        quietly(ours, normal(2), normal(90_000))


def test_segment_ids_out_of_order_still_raise():
    def fn(ids, table):
        return tf.nn.embedding_lookup_sparse(table, ids, None, combiner="sum")

    ids = tf.SparseTensor([[0, 0], [2, 0], [1, 0], [2, 1]], tf.constant([3, 1, 2, 0], tf.int64), [3, 2])
    for function in (fn, tf_xopt.function(fn)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="not increasing"):
            function(ids, normal(5, 2))


def test_a_shape_that_was_ensured_is_still_checked(jit):
    def fn(x, a):
        return tf.ensure_shape(x, [3]) + 1, a @ a @ a[:, :1]

    specs = tf.TensorSpec([None]), tf.TensorSpec([20, 20])
    ours = tf_xopt.function(fn, input_signature=specs, jit_compile=jit)
    np.testing.assert_array_equal(ours(tf.zeros([3]), tf.eye(20))[0], [1, 1, 1])
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match=r"not compatible|must be equal"):
        ours(tf.zeros([4]), tf.eye(20))


def test_an_infinite_weight_spoils_only_the_pixels_that_it_reaches():
    def fn(x, kernel, u):
        return tf.nn.conv2d_transpose(tf.sin(x * u), kernel, [101, 13, 12, 3], 2)

    kernel = normal(3, 3, 3, 64).numpy()
    kernel[0, 0, 0, 0] = np.inf
    arguments = normal(101, 7, 6, 1), kernel, normal(64)
    rewritten = plan(fn, *arguments, tensor_size_threshold="200KB")
    assert rewritten.loops
    got, want = rewritten.function(*arguments).numpy(), tf.function(fn, jit_compile=True)(*arguments).numpy()
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))
    np.testing.assert_allclose(got[np.isfinite(want)], want[np.isfinite(want)], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"tensor_size_threshold": 800}])
def test_attributes_that_differ_in_the_sign_of_a_zero_stay_apart(options):
    def fn(x, y):
        def block(x, slope):
            return tf.reduce_sum(tf.atan2(tf.nn.leaky_relu(x[:, None] - 0.5 * x[None], slope), -1.0), 1)

        return block(x, 0.0), block(x, -0.0), block(y, 0.0), block(y, -0.0)

    check(fn, normal(37), normal(37, seed=1), jit_compile=False, **options)


@pytest.mark.parametrize("shape", [(), (3000,)])
def test_a_band_of_what_is_no_matrix_raises_as_in_stock(shape, jit):
    def fn(x, a):
        band = tf.linalg.band_part(x, -1, 0)
        return tf.reduce_sum((a * band) @ tf.transpose(a) + a @ tf.transpose(a), 0)

    rewritten = quietly(
        plan, fn, normal(*shape), normal(8, 3000), jit_compile=jit, tensor_size_threshold=4096
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        rewritten.function(normal(*shape), normal(8, 3000))
