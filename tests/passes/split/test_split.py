"""The splitter, on programs small enough to run whole beside it."""

import numpy as np
import pytest
import tensorflow as tf
from harness import (
    assert_close,
    check,
    distances,
    integers,
    kernel,
    kernel_arguments,
    kernel_product,
    normal,
    plan,
    quietly,
)

import tf_xopt

X, Y, V = kernel_arguments()
LIMIT = 40_000  # a third of one 203 x 151 kernel matrix


def split(fn, *args, memory_limit=LIMIT, **options):
    rewritten = check(fn, *args, memory_limit=memory_limit, **options)
    assert rewritten.loops
    assert rewritten.peak <= memory_limit < rewritten.report["peak_bytes_before"]
    return rewritten


ONE_LOOP = {
    "product": lambda k, v: k @ v,
    "transposed product": lambda k, v: tf.matmul(k, k @ v, transpose_a=True),
    "rows and columns": lambda k, v: (tf.reduce_sum(k, 0), tf.reduce_max(k, 1), tf.reduce_mean(k)),
    "positions": lambda k, v: (tf.argmax(k, 0), tf.argmin(k, 1, tf.int32)),
    "softmax": lambda k, v: tf.nn.softmax(k) @ v,
    "softmax by hand": lambda k, v: (
        (e := tf.exp(k - tf.reduce_max(k, 1, True))) / tf.reduce_sum(e, 1, True) @ v
    ),
    "mask": lambda k, v: tf.where(tf.range(203)[:, None] >= tf.range(151), k, 0.0) @ v,
    "reshape": lambda k, v: tf.reduce_max(tf.reshape(k, [7, 29, 151]), [1, 2]),
    "flattened": lambda k, v: tf.reduce_max(tf.reshape(k, [-1])),
    "top k": lambda k, v: (*tf.math.top_k(k, 3), *tf.math.top_k(tf.transpose(k), 4)),
    "sorted and sliced": lambda k, v: tf.argsort(k)[:, :5],
    "variance": lambda k, v: tf.math.reduce_variance(k, 0),
    "slices": lambda k, v: tf.reduce_sum(k[1:, :-1] * k[:-1, 1:], 1),
    "gather": lambda k, v: tf.reduce_sum(
        tf.gather(tf.gather(k, integers(203, 190)), integers(151, 140), axis=1), 0
    ),
    "gather in rows": lambda k, v: tf.gather(k, integers(151, 203, 2), batch_dims=1),
    "pad": lambda k, v: tf.reduce_min(tf.pad(k, [[1, 2], [3, 0]], constant_values=0.1), 0),
    "blocks": lambda k, v: tf.reduce_sum(
        tf.concat([tf.concat([k, -k], 0), tf.tile(k * k, [2, 1])], 1) ** 3, 0
    ),
    "halves": lambda k, v: tf.reduce_max(tf.multiply(*tf.split(k[1:], 2)), 0),
    "cumulative sum": lambda k, v: tf.cumsum(k) @ v,
    "band": lambda k, v: tf.linalg.band_part(k, 5, -1) @ v,
    "eye": lambda k, v: (k[:151] + 0.1 * tf.eye(151)) @ v,
    "diagonal": lambda k, v: tf.linalg.diag_part(k),
    "set diagonal": lambda k, v: tf.reduce_max(tf.linalg.set_diag(k, v[:, 0]), 0),
    "symmetrised": lambda k, v: (k[:151] + tf.transpose(k[:151])) @ v,
    "segments": lambda k, v: tf.math.unsorted_segment_sum(k, integers(4, 203), 4),
    "one hot": lambda k, v: tf.reduce_max(tf.one_hot(integers(151, 203), 151) - k, 0),
    "bias": lambda k, v: tf.reduce_max(tf.nn.bias_add(k, v[:, 0]), 0),
    "sparse cross-entropy": lambda k, v: tf.nn.sparse_softmax_cross_entropy_with_logits(
        integers(151, 203), k
    ),
    "cross-entropy": lambda k, v: tf.nn.softmax_cross_entropy_with_logits(k * k, k),
    "returned whole": lambda k, v: tf.nn.softmax(k) * k,
}


@pytest.mark.parametrize("name", ONE_LOOP)
def test_results_of_one_large_tensor_share_a_loop(name, jit):
    # The ordinary executor collects a result's tiles in a list, and then joins them.
    limit = LIMIT * (1 if jit else {"returned whole": 6, "top k": 2, "sorted and sliced": 2}.get(name, 1))
    rewritten = split(
        lambda x, y, v: ONE_LOOP[name](kernel(x, y), v), X, Y, V, jit_compile=jit, memory_limit=limit
    )
    assert len(rewritten.outer_loops) == 1


@pytest.mark.parametrize("sizes", [(2, 9973), (9973, 2), (97, 89), (128, 128)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_any_size(sizes, dtype, jit):
    rewritten = quietly(
        check, kernel_product, *kernel_arguments(*sizes, dtype), jit_compile=jit, tensor_size_threshold=5000
    )
    for loop in rewritten.loops:
        assert loop["trips"] * loop["tile"] + loop["remainder"] == loop["extent"]
    assert rewritten.loops


def test_a_result_that_needs_a_finished_reduction_gets_a_later_loop(jit):
    def fn(x, y, v):
        k = kernel(x, y)
        return tf.sqrt(k / tf.reduce_sum(k) + 1) @ v

    first, second = split(fn, X, Y, V, jit_compile=jit).outer_loops
    assert not first["recomputed"]
    assert "Exp" in second["recomputed"]


def test_without_merging_each_result_has_its_own_loop():
    def fn(x, y, v):
        return ONE_LOOP["rows and columns"](kernel(x, y), v)

    assert len(split(fn, X, Y, V, disable_passes="merge-loops").outer_loops) == 3
    assert len(split(fn, X, Y, V, disable_passes="tensor-splitter-v2").outer_loops) == 3
    assert len(split(fn, X, Y, V, disable_passes="tensor-splitter").outer_loops) == 1


def test_a_row_that_is_too_large_gets_a_nested_loop(jit):
    def fn(a, b, c):
        return tf.reduce_sum(tf.sin(a[:, None, None] * b[:, None] + c), [1, 2])

    rewritten = split(fn, normal(61), normal(67), normal(71), memory_limit=8000, jit_compile=jit)
    assert {loop["depth"] for loop in rewritten.loops} == {0, 1}


def test_two_large_operands_with_a_large_product(jit):
    def fn(x, y):
        return tf.reduce_max(kernel(x, y) @ kernel(y, -x), 1)

    split(fn, X, Y, jit_compile=jit)


def test_solves_go_by_right_hand_side(jit):
    def fn(z, x):
        root = tf.linalg.cholesky(kernel(z, z) + tf.eye(11))
        return tf.reduce_sum(tf.linalg.cholesky_solve(root, kernel(z, x)) ** 2, 0)

    split(fn, normal(11, 3), normal(1009, 3), jit_compile=jit)


def test_batched_linear_algebra_and_convolution_go_by_batch(jit):
    def determinants(a):
        return tf.linalg.logdet(tf.exp(-((a[:, :, None] - a[:, None]) ** 2)) + tf.eye(12))

    def features(images, weights):
        return tf.reduce_mean(
            tf.nn.max_pool2d(tf.nn.conv2d(images, weights, 1, "SAME"), 2, 2, "VALID"), [1, 2]
        )

    split(determinants, normal(101, 12), jit_compile=jit)
    split(features, normal(37, 8, 8, 1), normal(3, 3, 1, 12), jit_compile=jit)


def test_a_large_input_is_read_in_slices(jit):
    split(lambda a, v: tf.tanh(a) @ v, normal(203, 151), V, jit_compile=jit)
    split(
        lambda labels, logits: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits),
        integers(151, 203),
        normal(203, 151),
        jit_compile=jit,
    )


def test_many_middling_tensors_count_together(jit):
    def fn(x, y):
        terms = [tf.tanh(kernel(x, y) * scale) for scale in range(1, 9)]
        total = tf.add_n([tf.reduce_sum(term) for term in terms])
        return [tf.reduce_max(tf.cos(term * total / 1e5)) for term in terms]

    rewritten = check(fn, X, Y, memory_limit=400_000, jit_compile=jit)
    assert rewritten.peak < 400_000 < rewritten.report["peak_bytes_before"]


LONG = {
    "softmax": lambda s, v: tf.nn.softmax(s) @ v,
    "log-softmax": lambda s, v: tf.reduce_min(tf.nn.log_softmax(s), 1),
    "logsumexp": lambda s, v: tf.reduce_logsumexp(s, 1),
    "variance": lambda s, v: tf.nn.moments(s, [1]),
    "positions": lambda s, v: (tf.argmax(s, 1), tf.argmin(s, 1)),
    "top k": lambda s, v: tuple(tf.math.top_k(s, 7)),
    "sparse cross-entropy": lambda s, v: tf.nn.sparse_softmax_cross_entropy_with_logits(
        [5, 9000, 0, 10006, 3], s
    ),
    "cross-entropy": lambda s, v: tf.nn.softmax_cross_entropy_with_logits(
        tf.one_hot([5, 9000, 0, 1, 3], 10007), s
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_reductions_along_the_cut_axis(name, jit):
    """The rows have ties, a masked start, nothing but masked entries, an infinity, and a large offset."""
    scores = integers(9, 5, 10007, dtype="float32").numpy()
    scores[1, :8000], scores[2], scores[3, 7000], scores[4] = -np.inf, -np.inf, np.inf, scores[4] - 1000
    rewritten = split(
        lambda s, v: LONG[name](s * 0.5, v),
        scores,
        normal(10007, 1),
        memory_limit=30_000,
        jit_compile=jit,
    )
    assert any(loop["extent"] == 10007 for loop in rewritten.loops)
    if name in ("logsumexp", "variance"):
        assert len(rewritten.outer_loops) == 1


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "variance", "sparse cross-entropy"])
def test_nan_spreads_along_the_cut_axis(name, jit):
    scores = normal(5, 10007).numpy()
    scores[0, 0], scores[1, 5000], scores[2, -1] = np.nan, np.nan, np.nan
    split(
        lambda s, v: LONG[name](s * 0.5, v),
        scores,
        normal(10007, 1),
        memory_limit=30_000,
        jit_compile=jit,
    )


def test_a_peaked_softmax_along_the_cut_axis_picks_one_value(jit):
    def fn(x, y, v):
        return tf.nn.softmax(-1e7 * distances(x, y) - 3e8 * tf.exp(x[:, :1])[::-1] * distances(x, y)) @ v

    split(fn, normal(2, 3) + 5, *kernel_arguments(m=10007)[1:], memory_limit=160_000, jit_compile=jit)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_added_up_in_float32(dtype, jit):
    ones = tf.ones([40_000], dtype)
    rewritten = plan(lambda x: tf.reduce_sum(tf.abs(x)), ones, memory_limit=1000, jit_compile=jit)
    assert rewritten.loops[0]["trips"] > 256
    assert rewritten.function(ones) == tf.cast(40_000.0, dtype)


def conjugate_gradients(x, b):
    k = kernel(x, x) + tf.eye(x.shape[0])

    def step(i, u, r, p):
        kp, norm = k @ p, tf.reduce_sum(r * r)
        length = norm / tf.reduce_sum(p * kp)
        rest = r - length * kp
        return i + 1, u + length * p, rest, rest + tf.reduce_sum(rest * rest) / norm * p

    return k @ tf.while_loop(lambda i, *_: i < 3, step, (0, tf.zeros_like(b), b, b))[1]


def test_a_tensor_that_a_loop_only_reads(jit):
    assert len(split(conjugate_gradients, Y, V, jit_compile=jit).outer_loops) == 2


def test_a_tensor_that_a_loop_reads_is_stored_if_it_fits():
    specs = tf.TensorSpec([4000, 3]), tf.TensorSpec([4000, 1])
    assert plan(conjugate_gradients, *specs, memory_limit="1GB").peak > 4 * 4000**2


def test_inside_map_fn_and_cond(jit):
    def mapped(x, y, v):
        return tf.map_fn(lambda scale: kernel_product(x * scale, y, v), tf.constant([1.0, 2.0]))

    def branched(x, y, v):
        k = kernel(x, y)
        return tf.cond(v[0, 0] > 0, lambda: k @ v, lambda: tf.sin(kernel(2 * x, y) + k) @ v)

    split(mapped, X, Y, V, jit_compile=jit)
    for sign in (1, -1):
        split(branched, X, Y, sign * V, jit_compile=jit)


def test_a_recomputed_tensor_sees_the_variable_as_it_was(jit):
    def run(wrap):
        scale, calls = tf.Variable(1.0), tf.Variable(0)

        def fn(x, y, v):
            k = kernel(x * scale, y)
            scale.assign(tf.reduce_mean(k))
            calls.assign_add(1)
            return tf.tanh(k / scale) @ v

        function = wrap(fn, jit_compile=jit)
        # With positive weights nothing cancels, so each entry is held to its own size.
        return function(X, Y, abs(V)), function(X, Y, abs(V)), scale.read_value(), calls.read_value()

    assert_close(run(lambda *a, **k: tf_xopt.function(*a, memory_limit=LIMIT, **k)), run(tf.function))


def test_a_stateful_draw_is_made_once(jit):
    def fn(x, y):
        k = kernel(x + tf.random.normal(x.shape), y)
        return tf.reduce_sum(tf.abs(k / tf.reduce_sum(k)))

    rewritten = plan(fn, X, Y, memory_limit=LIMIT, jit_compile=jit)
    assert len(rewritten.loops) == 2
    np.testing.assert_allclose(rewritten.function(X, Y), 1, rtol=1e-5)


@pytest.mark.parametrize("algorithm", ["philox", "auto_select"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(83, 96), (83, 97), (1701, 1601)])
def test_a_draw_from_a_constant_seed(shape, dtype, algorithm, jit):
    """TensorFlow folds a small one before XLA sees it, with other bits than XLA's."""

    def fn(x):
        k = x * tf.random.stateless_uniform(shape, [3, 4], dtype=dtype, alg=algorithm)
        return tf.reduce_sum(k, 1), tf.random.stateless_normal([5], [1, 2], alg=algorithm)

    x = integers(9, shape[1], dtype=dtype)
    options = {"tensor_size_threshold": shape[0] * shape[1], "jit_compile": jit}
    assert quietly(check, fn, x, tolerance=1e-5, **options).loops


def test_the_threshold_and_the_split_size():
    rewritten = check(kernel_product, X, Y, V, tensor_size_threshold="50KB", tensor_split_size="5KB")
    [loop] = rewritten.loops
    assert 4 * loop["tile"] * (203 * 151 // loop["extent"]) <= 5000
    assert not check(kernel_product, X, Y, V, tensor_size_threshold="1MB").loops


def test_a_tensor_above_the_threshold_that_cannot_be_split_is_named():
    with pytest.warns(tf_xopt.XoptWarning, match=r"float32\[203,203\].*(LogMatrixDeterminant|Cholesky)"):
        check(lambda x: tf.linalg.logdet(kernel(x, x) + tf.eye(203)), X, tensor_size_threshold="50KB")


def test_what_fits_and_is_small_is_not_split(jit):
    assert not check(kernel_product, X, Y, V, memory_limit="10MB", jit_compile=jit).loops


def test_on_a_cpu_a_large_tensor_is_split_for_speed_and_on_a_gpu_not():
    specs = [tf.TensorSpec([8000, n]) for n in (3, 3, 1)]
    assert plan(kernel_product, *specs, memory_limit="8GB", device="cpu").loops
    assert not plan(kernel_product, *specs, memory_limit="8GB", device="gpu").loops


@pytest.mark.parametrize(
    ("points", "dtype", "limit"), [(10**6, "float64", 10**8), (10**8, "float32", 3 * 10**9)]
)
def test_work_follows_the_graph_and_not_the_tensors(points, dtype, limit):
    rewritten = plan(
        kernel_product, *(tf.TensorSpec([points, n], dtype) for n in (3, 3, 1)), memory_limit=limit
    )
    assert rewritten.peak <= limit
    assert rewritten.report["peak_bytes_before"] >= 8 * 10**12


def test_a_sum_of_operands_moved_into_a_branch(jit):
    def fn(a, b, c, flag):
        t = a * b + c
        return tf.reduce_sum(tf.cond(flag, lambda: t + t, lambda: -t), 0)

    arguments = normal(13, 1), normal(13), normal(1, 1), tf.constant(True)
    assert quietly(check, fn, *arguments, tensor_size_threshold=120, jit_compile=jit).loops
