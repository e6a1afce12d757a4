"""The forms in which tiles are computed: two-level top-k, tiles on their side, products and fences."""

import re

import numpy as np
import pytest
import tensorflow as tf
from harness import check, distances, integers, normal, op_counts, with_gradients

import tf_xopt


def top_ten(x):
    return tuple(tf.math.top_k(x, 10))


def ops_of(rewritten, *args):
    return op_counts(rewritten.function.get_concrete_function(*args).graph.as_graph_def())


@pytest.mark.parametrize("length", [10_000, 10_007])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_two_level_top_k_keeps_ties_zeros_and_nan_in_order(length, dtype):
    x = integers(50, 8, length, dtype=dtype).numpy()
    x[1], x[2], x[3] = -np.inf, normal(length).numpy(), np.arange(length)
    x[4] = np.where(x[4] < 1, 0.0, -0.0)
    x[5, [7, 5000, -1]], x[6, [9, 6000]], x[7, 100:] = np.nan, -np.nan, -np.nan
    assert "maxima of groups" in check(top_ten, x, tolerance=0).messages("split")[0]


def test_two_level_top_k_within_a_loop():
    arguments = integers(9, 400, 3, dtype="float32"), integers(9, 30_011, 3, dtype="float32")
    rewritten = check(lambda q, p: top_ten(-distances(q, p)), *arguments, memory_limit="20MB")
    assert rewritten.loops
    assert "maxima of groups" in rewritten.messages("split")[-1]


@pytest.mark.parametrize(("length", "options"), [(500, {}), (10_000, {"jit_compile": False})])
def test_short_rows_and_the_executor_keep_the_plain_top_k(length, options):
    assert not check(top_ten, normal(200, length), **options).messages("split")


def test_a_tile_of_columns_is_turned_on_its_side(jit, tmp_path):
    step = with_gradients(lambda x, y: tf.reduce_sum(tf.reduce_min(distances(x, y), 0)))
    options = {"tensor_size_threshold": "100KB", "jit_compile": jit, "dump_to": tmp_path}
    [loop] = check(step, normal(1009, 3), normal(400, 3), **options).loops
    text = next(tmp_path.glob("*/*split.txt")).read_text()
    assert loop["extent"] == 400
    assert f"[{loop['tile']},1009]" in text
    assert f"[1009,{loop['tile']}]" not in text


def test_a_batch_of_one_in_a_trip_is_a_plain_product():
    def fn(a, b):
        return tf.reduce_max(tf.tanh(tf.einsum("bik,bjk->bij", a, b)), [1, 2])

    arguments = normal(5, 200, 200), normal(5, 200, 200, seed=1)
    assert ops_of(check(fn, *arguments, tensor_size_threshold="170KB"), *arguments)["MatMul"] == 1


PRODUCTS = {
    "small left": lambda k, v: tf.matmul(v, k, transpose_a=True),
    "large left": lambda k, v: tf.matmul(k, v, transpose_a=True),
    "batched": lambda k, v: tf.einsum(
        "ibj,ibc->cbj", tf.reshape(k, [-1, 2, 500]), tf.reshape(v, [-1, 2, 32])
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_that_sums_over_rows_is_turned_under_xla_only(name, jit):
    def fn(x, y, v):
        return PRODUCTS[name](tf.cumsum(tf.sin(x[:, None] * y), 1), v)

    arguments = normal(2003), normal(1000), normal(2003, 64)
    rewritten = check(fn, *arguments, tensor_size_threshold="3MB", jit_compile=jit)
    assert bool(ops_of(rewritten, *arguments)["XlaOptimizationBarrier"]) == jit


def product(x, y):
    return tf.matmul(x, y, transpose_b=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("fn", "is_fenced"),
    [
        (lambda x, y: tf.reduce_min(distances(x, y), 1), True),
        (lambda x, y: tf.reduce_sum(tf.exp(-distances(x, y)), 1), True),
        (lambda x, y: tf.reduce_logsumexp(product(x, y), 1), True),
        (lambda x, y: tf.nn.softmax(product(x, y)) @ y, True),
        (lambda x, y: tf.reduce_sum(tf.exp(0.1 * product(x, y) - 1), 1), False),
        (lambda x, y: tf.exp(-distances(x, y)) @ y, False),
    ],
)
def test_what_a_tile_is_made_from_stays_out_of_its_reduction(fn, is_fenced, dtype, jit):
    arguments = normal(503, 3, dtype=dtype), normal(1000, 3, dtype=dtype)
    rewritten = check(fn, *arguments, tensor_size_threshold="1MB", jit_compile=jit)
    assert rewritten.loops
    assert bool(ops_of(rewritten, *arguments)["XlaOptimizationBarrier"]) == (is_fenced and jit)


def matern(x, y):
    r = tf.sqrt(distances(x, y))
    return tf.where(r < 2, (1 + r) * tf.exp(-r), 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("columns", [4200, 4099])
def test_a_tile_times_a_vector_is_folded_under_xla_only(columns, dtype, jit):
    x = normal(150, 3, dtype=dtype)
    y, v = normal(columns, 3, dtype=dtype), normal(columns, 1, dtype=dtype)
    rewritten = check(lambda x, y, v: matern(x, y) @ v, x, y, v, tensor_size_threshold="2MB", jit_compile=jit)
    assert (ops_of(rewritten, x, y, v)["Exp"] > 4) == jit


def gaussian(x, y):
    return tf.exp(-tf.reduce_sum((x[..., None, :] - y[..., None, :, :]) ** 2, -1))


@pytest.mark.parametrize(
    ("fn", "batch", "dtype"),
    [
        (lambda x, y, v: v[None] @ gaussian(y, x), (), "float32"),
        (lambda x, y, v: gaussian(x, y) @ v[..., None], (3,), "float32"),
        (lambda x, y, v: tf.einsum("bj,bji->ib", v, gaussian(y, x)), (3,), "float32"),
        (lambda x, y, v: gaussian(x, y) @ v[:, None], (), "float16"),
    ],
    ids=["from the left", "batch", "einsum", "half"],
)
def test_any_product_of_a_tile_with_a_vector_is_folded(fn, batch, dtype):
    shapes = (*batch, 300, 2), (*batch, 8203, 2), (*batch, 8203)
    arguments = [tf.abs(normal(*shape, dtype=dtype)) for shape in shapes]
    rewritten = check(fn, *arguments, tensor_size_threshold="8MB" if batch else "3MB")
    assert ops_of(rewritten, *arguments)["Exp"] > 4


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: matern(x, y) @ y,
        lambda x, y: (matern(x, y) @ y[:, :1], tf.reduce_max(matern(x, y), 1)),
        lambda x, y: tf.exp(product(x, y)) @ y[:, :1],
    ],
    ids=["times a matrix", "read twice", "made from a matrix"],
)
def test_other_tiles_are_not_folded(fn):
    arguments = normal(120, 3), normal(4200, 3)
    rewritten = check(fn, *arguments, tensor_size_threshold="1MB")
    assert rewritten.loops
    assert ops_of(rewritten, *arguments)["Exp"] <= 2


@pytest.mark.filterwarnings("error::tf_xopt.XoptWarning")
@pytest.mark.parametrize(
    ("strides", "dilations", "padding"),
    [
        (1, 1, "SAME"),
        ((2, 3), 1, "SAME"),
        ((4, 3), 1, "VALID"),
        (1, (2, 3), "SAME"),
        ((2, 1), 1, [[0, 0], [4, 0], [1, 3], [0, 0]]),
    ],
)
def test_a_tile_has_only_forward_convolutions(strides, dilations, padding):
    def loss(x, kernel):
        return tf.reduce_sum(tf.sin(tf.nn.conv2d(x, kernel, strides, padding, dilations=dilations)))

    arguments = normal(101, 13, 12, 3), 0.1 * normal(3, 2, 3, 32)
    # No kernel but XLA's has these gradients with a dilation, so rounding cannot be bounded in float64.
    tolerance = None if dilations == 1 else 1e-2
    rewritten = check(with_gradients(loss), *arguments, tolerance=tolerance, tensor_size_threshold="100KB")
    assert rewritten.loops
    assert not any("Backprop" in op for op in ops_of(rewritten, *arguments))


FORMS = {
    "channels first": (lambda x, k: tf.nn.conv2d(x, k, 2, "SAME", "NCHW"), (4, 7, 6), (3, 2, 4, 32)),
    "groups": (lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), (7, 6, 4), (3, 2, 2, 16)),
    "a group each": (lambda x, k: tf.nn.conv2d(x, k, 1, "VALID"), (7, 6, 4), (3, 2, 1, 16)),
    "depthwise": (lambda x, k: tf.nn.depthwise_conv2d(x, k, [1, 2, 2, 1], "SAME"), (7, 6, 4), (3, 2, 4, 8)),
    "volume": (lambda x, k: tf.nn.conv3d(x, k, [1, 1, 2, 2, 1], "SAME"), (3, 4, 4, 2), (2, 2, 2, 2, 16)),
}


@pytest.mark.parametrize("name", FORMS)
def test_other_forms_become_forward_convolutions_with_channels_last(name):
    convolve, image, kernel = FORMS[name]
    step = with_gradients(lambda x, k: tf.reduce_sum(tf.sin(convolve(x, k))))
    arguments = normal(40, *image), 0.1 * normal(*kernel)
    ours = tf_xopt.function(step, tensor_size_threshold="28KB")
    # The ordinary kernels lack most of these forms, so rounding cannot be bounded in float64.
    stock = tf.function(step, jit_compile=True)
    for got, want in zip(tf.nest.flatten(ours(*arguments)), tf.nest.flatten(stock(*arguments))):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-4)
    text = str(ours.get_concrete_function(*arguments).graph.as_graph_def())
    assert not re.search(r'op: "(\w+Backprop|Depthwise)|s: "NCHW"', text)


def test_a_convolution_that_is_slow_in_a_loop_is_split_only_for_the_limit():
    step = with_gradients(lambda x, k: tf.reduce_sum(tf.sin(tf.nn.conv3d(x, k, [1, 1, 1, 2, 1], "SAME"))))
    specs = tf.TensorSpec([64, 16, 32, 64, 4]), tf.TensorSpec([3, 3, 3, 4, 16])
    for limit, is_split in (("8GB", False), ("60MB", True)):
        report = tf_xopt.function(step, memory_limit=limit, strict=True).explain(*specs)
        assert ("Backprop" in str(report).partition("cut axis")[2].partition("Left alone")[0]) == is_split


@pytest.mark.parametrize(
    ("equation", "is_copied"),
    [("ijk,i->jk", True), ("k,ijk->ij", True), ("i,ijk->jk", False), ("ijk,k->ij", False)],
)
def test_a_product_with_a_vector_is_priced_with_the_copy_that_xla_makes(equation, is_copied):
    operands = [normal(*[160] * len(term)) for term in equation.split("->")[0].split(",")]

    def fn(a, b):
        return tf.einsum(equation, a, b)

    module = tf.function(fn, jit_compile=True).experimental_get_compiler_ir(*operands)("optimized_hlo")
    assert ("transpose(" in module) or not is_copied
    peak = tf_xopt.function(fn, disable_passes="all").explain(*operands).peak_bytes_before
    assert (peak >= 4 * 160**3) == is_copied


def test_many_library_calls_are_priced_with_the_holes_that_they_leave():
    def peak(count):
        def fn(image, gradient):
            kernels = [
                tf.compat.v1.nn.conv2d_backprop_filter(image, [n, 1, 8, 8], gradient, [1] * 4, "SAME")
                for n in range(1, count + 1)
            ]
            return tf.add_n([tf.reduce_sum(kernel) for kernel in kernels])

        specs = [tf.TensorSpec([8, 128, 128, 8])] * 2
        return tf_xopt.function(fn, disable_passes="all").explain(*specs).peak_bytes_before

    assert peak(8) - peak(7) > peak(7) - peak(6) + 2 * (4 * 8 * 128 * 128 * 8)


def test_the_indices_for_a_max_pool_s_gradient_are_made_only_when_it_runs():
    def fn(image, x, y):
        pooled = with_gradients(lambda h: tf.reduce_sum(tf.sin(tf.nn.max_pool2d(h, 3, 2, "VALID"))))(image)
        return pooled, tf.reduce_sum(tf.exp(-distances(x, y)))

    args = normal(4, 65, 65, 8), normal(3000, 3), normal(3000, 3)
    rewritten = check(fn, *args, memory_limit="10MB")
    module = rewritten.function.experimental_get_compiler_ir(*args)("optimized_hlo")
    assert "s32[4,65,65,8]" not in module[module.index("\nENTRY") :]
    assert "conditional(" in module


def upsampled(y, kernel, stride):
    shape = [y.shape[0], *(stride * n for n in y.shape[1:-1]), kernel.shape[-2]]
    return tf.nn.conv_transpose(y, kernel, shape, stride)


# The megabytes are the growth of the resident set while stock runs the op.
@pytest.mark.parametrize(
    ("operand", "kernel", "stride", "dtype", "megabytes"),
    [
        ((2, 128, 128, 8), (7, 7, 16, 8), 2, "float32", 102),
        ((2, 128, 128, 8), (7, 7, 16, 8), 2, "float16", 102),
        ((2, 20000, 8), (25, 16, 8), 4, "float32", 64),
        ((2, 128, 128, 8), (7, 7, 16, 8), 1, "float32", 1),
        ((2, 128, 128, 8), (7, 7, 16, 8), 2, "float64", 0),
        ((1, 32, 32, 32, 8), (4, 4, 4, 8, 8), 2, "float32", 8),
    ],
)
def test_a_transposed_convolution_is_priced_with_its_patches(operand, kernel, stride, dtype, megabytes):
    function = tf_xopt.function(lambda y, k: upsampled(y, k, stride), disable_passes="all")
    report = function.explain(tf.TensorSpec(operand, dtype), tf.TensorSpec(kernel, dtype))
    assert megabytes <= report.peak_bytes_before / 1e6 < megabytes + 25


def test_a_decoder_is_split_where_only_its_patches_pass_the_limit():
    def decoder(y, kernel):
        return tf.reduce_sum(tf.tanh(upsampled(y, kernel, 2)), -1)

    args = normal(4, 32, 32, 4), normal(7, 7, 8, 4) / 10  # 0.5 MB of image, and 6.4 MB of patches
    assert check(decoder, *args, memory_limit="4MB").loops
    assert not check(decoder, *args, memory_limit="16MB").loops


def test_a_transposed_convolution_from_an_input_to_a_result_is_split_for_its_patches():
    args = normal(4, 32, 32, 4), normal(7, 7, 8, 4) / 10
    assert check(lambda y, k: upsampled(y, k, 2), *args, memory_limit="4MB").loops
