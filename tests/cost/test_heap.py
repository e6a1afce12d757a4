import numpy as np
import pytest
import tensorflow as tf
from harness import imported

from tf_xopt.backends import backend_for
from tf_xopt.cost.heap import heap_of, peak_bytes
from tf_xopt.cost.schedulers import SCHEDULERS, schedule
from tf_xopt.graph.builder import NodeBuilder
from tf_xopt.graph.ir import INTERNAL
from tf_xopt.graph.types import FLOAT32, TensorType

EXECUTOR, XLA = backend_for("cpu", False), backend_for("cpu", True)
OPAQUE = f"{INTERNAL}Opaque"  # an op with no scratch space
SPEC, UNIT = tf.TensorSpec([1000]), 4000


def flip(x):
    """Needs a buffer of its own."""
    return tf.reverse(x, [0])


def loop(body, *state, **kwargs):
    return tf.while_loop(
        lambda *s: tf.reduce_sum(s[0]) < 1, body, state, **{"parallel_iterations": 1, **kwargs}
    )


@pytest.mark.parametrize(
    ("fn", "units"),
    [
        (flip, 0),
        (lambda x: tf.reshape(flip(x), [10, -1]), 0),
        (lambda x: tf.reduce_max(flip(x)), 1),
        (lambda x: tf.reduce_max(flip(flip(flip(x)))), 2),
        (lambda x: tf.reduce_max(tf.exp(tf.sin(flip(x)))), 1),
        (lambda x: tf.reduce_max(tf.identity(tf.reshape(flip(x), [10, -1]))), 1),
        (lambda x: tf.reduce_max(tf.reshape(y := flip(x), [1, -1]) + flip(flip(y))), 3),
        (lambda x: tf.reduce_max(tf.function(lambda y: flip(flip(y)), jit_compile=True)(x)), 2),
        (
            lambda x: tf.cond(x[0] > 0, lambda: tf.reduce_max(flip(flip(x))), lambda: tf.reduce_max(flip(x))),
            2,
        ),
        (lambda x: tf.reduce_max(loop(lambda y: [y + 1], flip(x))[0]), 1),
        (lambda x: tf.reduce_max(loop(lambda y: [flip(y)], flip(x))[0]), 2),
        (lambda x: loop(lambda s: [s + tf.reduce_max(flip(x))], 0.0), 1),
        (lambda x: loop(lambda s: [s + tf.reduce_max(flip(x))], 0.0, parallel_iterations=4), 4),
    ],
)
def test_peak_in_units_of_the_input(fn, units):
    assert round(peak_bytes(imported(fn, SPEC, is_compiled=False)[1], EXECUTOR) / UNIT) == units


def test_on_the_executor_a_list_of_scalars_is_mostly_headers():
    """Such a scan took 450 bytes for each element."""
    graph = imported(lambda x: tf.reduce_max(tf.scan(tf.add, x)), SPEC, is_compiled=False)[1]
    assert 450 < peak_bytes(graph, EXECUTOR) / SPEC.shape[0] < 1000


def test_under_xla_a_fused_tensor_takes_nothing():
    graph = imported(lambda x: tf.exp(tf.cast(x, tf.float64) * 2) > 1, SPEC)[1]
    assert peak_bytes(graph, XLA) == 0
    assert peak_bytes(graph, EXECUTOR) == 2 * UNIT


def test_independent_branches_are_expected_to_run_together():
    graph = imported(lambda x: sum(tf.reduce_max(flip(x + i)) for i in range(5)), SPEC)[1]
    assert peak_bytes(graph, XLA) >= 5 * UNIT


def reading(x, start, depth):
    """Loops, one inside the other, whose last reads a tensor that no trip changes."""

    def step(total):
        return [reading(x, total, depth - 1) if depth > 1 else total + tf.sin(x)[tf.cast(total, tf.int32)]]

    return loop(step, start)[0]


@pytest.mark.parametrize("depth", [1, 2])
def test_what_two_loops_hoist_is_held_between_them(depth):
    def between(start, x):
        return tf.reduce_max(tf.reverse(tf.concat([x, x, x, x], 0) + start, [0]))

    def peak(fn):
        return peak_bytes(imported(fn, SPEC)[1], XLA) / UNIT

    alone = peak(lambda x: between(reading(x, 0.0, depth), x))
    assert peak(lambda x: reading(x, between(reading(x, 0.0, depth), x), depth)) - alone == pytest.approx(
        1, 0.05
    )


def test_what_is_hoisted_is_not_held_before_its_operand_is_there():
    def fn(x, reader):
        return reader(x * tf.reduce_max(flip(tf.concat([x, x, x, x], 0))))

    peaks = [
        peak_bytes(imported(lambda x, reader=reader: fn(x, reader), SPEC)[1], XLA)
        for reader in (lambda y: y[0], lambda y: reading(y, 0.0, 1))
    ]
    assert peaks[1] == pytest.approx(peaks[0], 0.01)


def random_graph(rng, is_tree):
    builder = NodeBuilder()
    source, unread, made = builder.parameter(TensorType(FLOAT32, ())), [], []
    for _ in range(7):
        pool = unread if is_tree else made
        picked = [pool[i] for i in rng.permutation(len(pool))[: rng.integers(0, 3)]]
        made.append(
            builder.append(
                OPAQUE, picked or [source], {}, [TensorType(FLOAT32, (int(rng.integers(1, 99)),))]
            ).output
        )
        unread = [value for value in unread if value not in picked] + made[-1:]
    return builder.finish("random", builder.append(OPAQUE, unread, {}, [TensorType(FLOAT32, ())]).outputs)


def every_order(nodes, done=()):
    ready = [node for node in nodes if node not in done and set(node.predecessors) <= set(done)]
    if not ready:
        yield list(done)
    for node in ready:
        yield from every_order(nodes, (*done, node))


def peak_by_definition(graph, order):
    def is_live(value, step):
        return value.node in order[: step + 1] and any(value in node.inputs for node in order[step:])

    values = [node.output for node in order if node.output not in (*graph.parameters, *graph.outputs)]
    return max(sum(value.nbytes for value in values if is_live(value, step)) for step in range(len(order)))


@pytest.mark.parametrize("is_tree", [True, False])
def test_schedulers_against_exhaustive_search(is_tree):
    ratios = []
    for seed in range(40):
        graph = random_graph(np.random.default_rng(seed), is_tree)
        heap, orders = heap_of(graph, EXECUTOR), list(every_order(graph.nodes))
        peaks = {}
        for name in (*SCHEDULERS, "best"):
            order = schedule(graph, heap, name)
            assert order in orders
            peaks[name] = heap.simulate(order).peak
            assert peaks[name] == peak_by_definition(graph, order)
        assert peaks["best"] == min(peaks.values())
        ratios.append(peaks["best"] / min(heap.simulate(order).peak for order in orders))
    assert np.mean(ratios) < 1.03
    assert max(ratios) < 1.35


IMAGES, POOLED = tf.TensorSpec([16, 128, 128, 32]), tf.TensorSpec([16, 64, 64, 32])


def kernel_gradient(x, _):
    return tf.raw_ops.Conv2DBackpropFilter(
        input=x, filter_sizes=[3, 3, 32, 32], out_backprop=x, strides=[1] * 4, padding="SAME"
    )


def pooling_gradient(x, pooled):
    window = [1, 2, 2, 1]
    return tf.raw_ops.MaxPoolGrad(
        orig_input=x, orig_output=pooled, grad=pooled, ksize=window, strides=window, padding="VALID"
    )


@pytest.mark.parametrize(
    ("fn", "target", "measured"),
    [
        (kernel_gradient, XLA, 102e6),
        (kernel_gradient, EXECUTOR, 38e6),
        (pooling_gradient, XLA, 184e6),
        (pooling_gradient, EXECUTOR, 25e6),
    ],
)
def test_the_scratch_space_of_image_gradients_counts(fn, target, measured):
    assert 0.95 * measured < peak_bytes(imported(fn, IMAGES, POOLED)[1], target) < 1.6 * measured


@pytest.mark.parametrize(("target", "copies"), [(XLA, 2), (EXECUTOR, 1)])
def test_xla_does_not_write_over_the_result_of_a_loop(target, copies):
    def fn(x):
        [grown] = loop(lambda state: [state + 1], flip(x))
        return tf.math.top_k(-grown, 3).values

    assert peak_bytes(imported(fn, SPEC)[1], target) // UNIT == copies


def test_the_holes_of_nested_loops_add_up():
    def turned_twice(x):
        return [flip(flip(x))]

    def short_loop(body, x):
        return loop(body, x, maximum_iterations=2)

    def holes(body):
        return heap_of(imported(lambda x: short_loop(body, x), tf.TensorSpec([10**6]))[1], EXECUTOR).library

    assert holes(lambda x: turned_twice(*short_loop(turned_twice, x))) >= 2 * holes(turned_twice) > 0


def contracted(x, weights):
    return tf.einsum("jk,jlk->l" if weights.shape.rank == 3 else "jk,lk->l", x, weights)


@pytest.mark.parametrize(
    ("shape", "dtype", "is_copied"),
    [((8, 4000, 8), "float32", True), ((4000, 64), "float16", True), ((4000, 64), "float32", False)],
)
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_product_in_a_loop_leaves_holes_where_it_copies_its_operand(shape, dtype, is_copied, device):
    """A copy of 1 MB on each trip makes the resident set grow by up to 6 MB. The margin covers 30% of it."""

    def fn(x, weights):
        return loop(lambda y: [y + tf.reduce_sum(contracted(y, weights))], x)

    graph = imported(fn, tf.TensorSpec([8, shape[-1]], dtype), tf.TensorSpec(shape, dtype))[1]
    assert (peak_bytes(graph, backend_for(device, False)) > 4.2e6) == (is_copied and device == "cpu")


@pytest.mark.parametrize(("length", "has_holes"), [(2**14, False), (2**15, True)])
def test_small_tiles_leave_holes_unless_they_are_always_reused(length, has_holes):
    graph = imported(lambda x: loop(lambda y: [flip(flip(y))], x), tf.TensorSpec([length]))[1]
    assert (heap_of(graph, EXECUTOR).library > 1_500_000) == has_holes
