"""Plans for a GPU. Their values are checked on whatever device there is."""

import numpy as np
import pytest
import tensorflow as tf
from harness import (
    check,
    distances,
    imported,
    kernel,
    kernel_arguments,
    kernel_product,
    normal,
    plan,
    with_gradients,
)

needs_gpu = pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="there is no GPU")


def test_a_plan_for_a_gpu_has_aligned_tiles():
    arguments = kernel_arguments(2048, 1531)
    [loop] = check(kernel_product, *arguments, device="gpu", memory_limit="4MB").loops
    assert loop["tile"] % 128 == 0


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: tf.reduce_sum(tf.exp(x - tf.transpose(x)), 1),
        lambda x: tf.exp(tf.matmul(x, x, transpose_b=True)) @ x,
    ],
)
def test_what_a_gpu_fuses_gets_no_loop(fn):
    x = tf.TensorSpec([50_000, 1])
    assert not plan(fn, x, device="gpu", memory_limit="100MB").loops
    assert plan(fn, x, device="cpu", memory_limit="100MB").loops


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, v: tf.exp(tf.matmul(x, v, transpose_b=True)) @ v,
        lambda x, v: tf.matmul(x, tf.sin(x - tf.transpose(v)), transpose_a=True),
        lambda x, v: tf.einsum(
            "ibj,jb->bi", tf.sin(x[..., None] * [[1.0], [2.0]] - v[:, 0]), tf.tile(v, [1, 2])
        ),
    ],
)
def test_products_with_a_vector_are_spelled_out(fn):
    assert "spelled out" in check(fn, normal(2100, 1), normal(2003, 1), device="gpu").messages("split")[0]


LONG_REDUCTIONS = {
    "product": lambda x, y: kernel(x, y) @ y[:, :1],
    "transposed product": lambda x, y: tf.matmul(kernel(x, y), x[:, :1], transpose_a=True),
    "row minimum": lambda x, y: tf.reduce_min(distances(x, y), 1),
    "column sum": lambda x, y: tf.reduce_sum(kernel(x, y), 0),
    "row argmin": lambda x, y: tf.argmin(distances(x, y), 1),
    "gradients": with_gradients(lambda x, y: tf.reduce_sum(tf.reduce_sum(kernel(x, y), 1) ** 2)),
}


@pytest.mark.parametrize("name", LONG_REDUCTIONS)
def test_partial_results_are_tiled_only_where_the_limit_needs_it(name):
    x = tf.TensorSpec([250_000, 3])
    if name != "gradients":  # whose tensors have several readers, and are stored
        roomy = plan(LONG_REDUCTIONS[name], x, x, device="gpu", memory_limit="8GB")
        assert not roomy.loops
        assert roomy.peak >= 250_000 * 500 * 4  # rows times the root of the columns
    tight = plan(LONG_REDUCTIONS[name], x, x, device="gpu", memory_limit="100MB")
    assert tight.loops
    assert tight.peak <= 100e6


@pytest.mark.parametrize("name", LONG_REDUCTIONS)
def test_values_of_tiles_that_are_sized_by_partial_results(name):
    shapes = [(2003, 3), (201, 3)] if name == "gradients" else [(20_011, 3), (601, 3)]
    x, y = (
        normal(*shape) for shape in (shapes if "column" in name or "transposed" in name else shapes[::-1])
    )
    assert check(LONG_REDUCTIONS[name], x, y, device="gpu", memory_limit="300KB").loops


def best(k):
    return lambda q, p: tuple(tf.math.top_k(tf.matmul(q, p, transpose_b=True), k))


@pytest.mark.parametrize(
    ("k", "dtype", "is_sort"),
    [(10, "float32", False), (16, "float32", False), (17, "float32", True), (10, "float16", True)],
)
def test_a_top_k_that_xla_sorts_gets_smaller_tiles(k, dtype, is_sort):
    specs = tf.TensorSpec([4096, 64], dtype), tf.TensorSpec([100_000, 64], dtype)
    whole = plan(best(k), *specs, device="gpu", disable_passes="all")
    scores = 4096 * 100_000 * tf.as_dtype(dtype).size
    assert (whole.peak >= 3 * scores) == is_sort
    tiled = plan(best(k), *specs, device="gpu", memory_limit="256MB")
    assert any("maxima of groups" in message for message in tiled.messages("split")) == is_sort


@pytest.mark.parametrize(("k", "dtype"), [(17, "float32"), (3, "float16"), (20, "bfloat16"), (2, "float64")])
def test_two_levels_give_the_positions_of_a_sort(k, dtype):
    x = np.round(normal(12, 9001).numpy() * 4)  # with ties
    x[0, [5, 77]], x[1, 3], x[2], x[3, 8000] = np.nan, -np.nan, -np.abs(x[2]) * 0, np.inf
    x[2, 4000] = 0.0
    rewritten = check(lambda x: tuple(tf.math.top_k(x, k)), tf.cast(x, dtype), device="gpu", tolerance=0)
    assert "maxima of groups" in rewritten.messages("split")[0]


@pytest.mark.parametrize(("rows", "columns"), [(100_000, 10**6), (600, 10**8)])
def test_a_tile_can_be_indexed_with_32_bits(rows, columns, jit):
    specs = tf.TensorSpec([rows, 8]), tf.TensorSpec([columns, 8])
    function = plan(best(10), *specs, device="gpu", memory_limit="40GB", jit_compile=jit).function
    _, graph = imported(function.get_concrete_function(*specs), *specs, is_compiled=jit)
    products = [node for inner in graph.walk() for node in inner.nodes if node.op == "MatMul"]
    assert 2**24 < max(node.output.size for node in products) < 2**31


@pytest.mark.parametrize(("depth", "is_padded"), [(8209, True), (8192, False), (301, False)])
def test_a_product_whose_summed_axis_is_cut_unevenly_copies_its_operands(depth, is_padded):
    specs = tf.TensorSpec([81_910, depth]), tf.TensorSpec([depth, 8])
    peak = plan(tf.matmul, *specs, device="gpu", disable_passes="all").peak
    assert peak >= 32 * 2**20  # cuBLAS's workspace
    assert (peak > 81_910 * depth * 4) == is_padded


def test_the_workspace_is_the_card_s():
    specs = [tf.TensorSpec([4096, 256]), tf.TensorSpec([256, 40_960])]
    peaks = [
        plan(tf.matmul, *specs, device=f"gpu:{card}", disable_passes="all").peak for card in ("a100", "h100")
    ]
    assert peaks[1] - peaks[0] == 28 * 2**20


def products_in(rewritten, *args):
    graph_def = rewritten.function.get_concrete_function(*args).graph.as_graph_def()
    nodes = [
        *graph_def.node,
        *(node for function in graph_def.library.function for node in function.node_def),
    ]
    return {tf.as_dtype(node.attr["T"].type).name for node in nodes if node.op in ("MatMul", "Einsum")}


def summed_products(a, b):
    return tf.reduce_sum(a[:, None] * b, -1)


def summed_with_a_vector(a, b):
    return tf.reduce_sum(tf.reduce_sum(a[:, None] * b, -1) * b[:, 0], 1)


@pytest.mark.parametrize(
    ("fn", "device", "types"),
    [
        (summed_products, "cpu", {"float32"}),
        (summed_products, "gpu:t4", {"float32"}),
        (summed_products, "gpu:h100", {"float64"}),
        (summed_products, "gpu:l4", set()),  # whose float64 is slower than the sum as written
        (summed_with_a_vector, "gpu:l4", set()),
        (lambda a, b: summed_products(a, b) @ b, "gpu:h100", {"float64"}),
        (lambda a, b: tf.matmul(a, b, transpose_b=True) @ b, "gpu:h100", {"float32"}),
    ],
)
def test_no_sum_in_full_precision_becomes_a_product_in_tf32(fn, device, types):
    args = normal(1400, 48), normal(101, 48, seed=1)
    rewritten = check(fn, *args, device=device)
    assert products_in(rewritten, *args) == types
    assert bool(rewritten.messages("reorder")) == (bool(types) or fn is summed_with_a_vector)


@pytest.mark.parametrize(
    ("device", "fast_math", "types"),
    [
        ("gpu:h100", True, {"float64"}),
        ("gpu:h100", False, {"float64"}),
        ("gpu:t4", True, {"float32"}),
        ("gpu:t4", False, set()),
        ("gpu:rtx4090", True, set()),
    ],
)
def test_distances_are_a_product_only_where_that_is_accurate_and_faster(device, fast_math, types):
    args = normal(150, 48), normal(141, 48, seed=1)
    rewritten = check(distances, *args, device=device, fast_math=fast_math, tolerance=1e-4)
    assert products_in(rewritten, *args) == types
    assert bool(rewritten.messages("distances", "left_alone")) == (not types)


@needs_gpu
def test_values_and_memory_on_a_gpu(jit):
    step = with_gradients(lambda *arguments: tf.reduce_sum(kernel_product(*arguments) ** 2))
    with tf.device("/GPU:0"):
        arguments = kernel_arguments(8000, 7001)
        rewritten = check(step, *arguments, memory_limit="50MB", jit_compile=jit, tolerance=5e-3)
        tf.config.experimental.reset_memory_stats("GPU:0")
        rewritten.function(*arguments)[0].numpy()
    memory = tf.config.experimental.get_memory_info("GPU:0")
    assert rewritten.report["device"] == "gpu"
    assert memory["peak"] - memory["current"] < 50e6


@pytest.mark.parametrize(("dtype", "is_whole"), [("complex64", True), ("float64", False)])
def test_a_small_complex_product_gets_a_whole_workspace(dtype, is_whole):
    specs = tf.TensorSpec([2, 3000], dtype), tf.TensorSpec([3000, 16], dtype)
    assert (plan(tf.matmul, *specs, device="gpu").peak >= 2**22) == is_whole
