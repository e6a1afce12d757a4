"""Forms that keep XLA from copying a whole tensor: a loop's operands, a bitcast and a strided gradient."""

import pytest
import tensorflow as tf
from harness import check, normal, op_counts, plan, quietly, with_gradients
from memory import meters
from memory.meters import buffer_bytes

needs_gpu_compiler = pytest.mark.skipif(
    not meters.JAX_PYTHON.exists(), reason="scripts/check_gpu_memory sets it up"
)


def loop_shapes(rewritten, *args):
    """Those of all operands of all loops."""
    graph = rewritten.function.get_concrete_function(*args).graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    shapes = (
        shape for node in nodes if "While" in node.op for shape in node.attr["output_shapes"].list.shape
    )
    return {tuple(tf.TensorShape(shape).as_list()) for shape in shapes}


def rows_in_turn(shape):
    def fn(x, count):
        rows = tf.reshape(x, shape)

        def step(i, total):
            return i + 1, total + tf.reduce_sum(tf.sin(tf.gather(rows, i)))

        return tf.while_loop(lambda i, _: i < count, step, (0, 0.0))[1], rows[0, 0]

    return fn


@pytest.mark.parametrize("shape", [(70, 1, 71, 64), (70, 71, 1, 64), (70, 71, 64, 1)])
def test_a_new_axis_does_not_make_a_loop_copy_its_operand(shape):
    fn, arguments = rows_in_turn(shape), (normal(70, 71, 64), tf.constant(9))
    rewritten = check(fn, *arguments, memory_limit="400kB")
    assert shape not in loop_shapes(rewritten, *arguments)
    assert buffer_bytes(rewritten.function, *arguments) < 400e3


@pytest.mark.parametrize("shape", [(1, 70, 71, 64), (70, 71, 8, 8)])
def test_other_operands_are_handed_over_as_they_are(shape):
    arguments = normal(70, 71, 64), tf.constant(1)
    assert shape in loop_shapes(check(rows_in_turn(shape), *arguments, memory_limit="4MB"), *arguments)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_an_operand_is_reshaped_in_the_innermost_loop(device):
    def fn(x, kernel):
        y = tf.nn.conv1d(x, kernel / 8, 1, "SAME")
        return tf.reduce_mean(tf.nn.softmax(tf.matmul(y, y, transpose_b=True) / 4) @ y, 1)

    arguments = normal(3, 701, 64), normal(1, 64, 3)
    rewritten = check(fn, *arguments, device=device, tensor_size_threshold="40kB")
    assert any(loop["depth"] for loop in rewritten.loops)
    assert (3, 1, 701, 64) not in loop_shapes(rewritten, *arguments)


def convolved(x, kernel):
    return tf.reduce_mean(tf.sin(tf.nn.conv2d(x, kernel, 1, "VALID")))


def test_images_reach_a_loop_on_a_gpu_without_an_axis_of_channels():
    arguments = normal(12, 40, 41, 3, dtype="float64"), normal(3, 2, 3, 6, dtype="float64")
    shapes = loop_shapes(check(convolved, *arguments, device="gpu", memory_limit="600kB"), *arguments)
    assert (12, 40 * 41 * 3) in shapes
    assert (12, 40, 41, 3) not in shapes


def strided_gradient(scale):
    return with_gradients(lambda x, w: tf.reduce_sum(tf.nn.conv2d(x, scale(w), 2, "SAME") ** 2))


@pytest.mark.parametrize(("scale", "barriers"), [(lambda w: w / 4, 1), (lambda w: w, 0)])
def test_a_computed_kernel_is_fenced_for_a_strided_gradient_on_a_gpu(scale, barriers):
    arguments = normal(2, 9, 9, 3), normal(3, 3, 3, 4)
    function = check(strided_gradient(scale), *arguments, device="gpu").function
    ops = op_counts(function.get_concrete_function(*arguments).graph.as_graph_def())
    assert ops["XlaOptimizationBarrier"] == barriers


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("fn", "shapes", "dtype"),
    [
        (convolved, [(36, 523, 499, 3), (3, 2, 3, 6)], "float64"),
        (strided_gradient(lambda w: w / 4), [(500, 64, 64, 4), (3, 3, 4, 32)], "float32"),
    ],
)
def test_the_compiler_for_an_h100_makes_no_such_copy(fn, shapes, dtype):
    specs = [tf.TensorSpec(shape, dtype) for shape in shapes]
    assert meters.h100_bytes(plan(fn, *specs, device="gpu", memory_limit="200MB").function, *specs) <= 200e6


def along_columns(x):
    return tf.reduce_sum(tf.sort(x, 0)[::3])


TURNING = {
    "sort": (along_columns, (3000, 5000)),
    "result": (lambda x: tf.sort(tf.sin(x), 0), (3000, 5000)),
    "fourier": (lambda x: tf.reduce_max(tf.abs(tf.signal.rfft(tf.transpose(x))), 1), (3000, 5000)),
    "solve": (lambda x: tf.reduce_sum(tf.linalg.triangular_solve(x, x), [1, 2]), (1000, 120, 120)),
    "batch": (lambda x: tf.einsum("ikb,jkb->ijb", tf.cumsum(x, 1), x[:120]), (1000, 120, 120)),
}


@needs_gpu_compiler
@pytest.mark.parametrize("name", TURNING)
def test_on_a_gpu_the_layout_of_a_tile_stays_in_the_loop(name):
    fn, shape = TURNING[name]
    x = tf.TensorSpec(shape)
    assert meters.h100_bytes(plan(fn, x, device="gpu", memory_limit="20MB").function, x) <= 20e6


@pytest.mark.parametrize(
    ("fn", "is_fenced"),
    [
        (along_columns, True),
        (TURNING["result"][0], True),
        (lambda x: tf.reduce_sum(tf.sort(x)[:, ::3]), False),
    ],
)
def test_only_a_tile_that_is_turned_passes_a_barrier_as_a_vector(fn, is_fenced):
    x = normal(300, 500)
    rewritten = check(fn, x, device="gpu", memory_limit="400kB")
    ops = op_counts(rewritten.function.get_concrete_function(x).graph.as_graph_def())
    assert rewritten.loops
    assert bool(ops["XlaOptimizationBarrier"]) == is_fenced


def test_a_bitcast_counts_unless_it_is_fused():
    def bits(x):
        return tf.bitcast(x, tf.int32)

    x = tf.TensorSpec([1000, 1000])
    assert plan(lambda x: bits(x) + 1, x).peak == 0
    assert plan(lambda x: tf.gather(bits(x), [1, 5]), x).peak >= 4e6


def test_a_sum_of_bfloat16_that_another_op_reads_too_stays_in_its_limit():
    def fn(x):
        return x - tf.reduce_sum(x, 1, True)

    x = normal(601, 500, dtype="bfloat16")
    assert buffer_bytes(tf.function(fn, jit_compile=True), x) > 1e6
    assert buffer_bytes(check(fn, x, memory_limit="500kB").function, x) <= 500e3


@pytest.mark.parametrize(("limit", "is_nested"), [("3MB", True), ("9MB", False)])
def test_the_holes_of_an_operand_that_each_trip_widens_decide_whether_loops_nest(limit, is_nested):
    def fn(x, y):
        return tf.reduce_sum(tf.cumsum(tf.matmul(x, y, transpose_b=True), 1), 1)

    specs = [tf.TensorSpec([4001, 64], "float16")] * 2
    rewritten = quietly(plan, fn, *specs, jit_compile=False, memory_limit=limit)
    assert ("inside a loop" in str(rewritten.report)) == is_nested
