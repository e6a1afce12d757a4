"""Plans for a GPU. Their values are checked on whatever device there is."""

import pytest
import tensorflow as tf
from harness import check, distances, kernel, kernel_arguments, kernel_product, normal, plan, with_gradients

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
    shapes = [(20_011, 3), (601, 3)]
    x, y = (
        normal(*shape) for shape in (shapes if "column" in name or "transposed" in name else shapes[::-1])
    )
    assert check(LONG_REDUCTIONS[name], x, y, device="gpu", memory_limit="300KB").loops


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
