"""Values that are dropped and computed again, and the training steps that need that."""

import math
import re

import numpy as np
import pytest
import tensorflow as tf
from harness import check, integers, normal, plan, with_gradients

import tf_xopt
from tf_xopt.passes.split.plan import planner
from tf_xopt.passes.split.plan.outline import Outline
from tf_xopt.pipeline import limits

ROWS, WIDTH = 512, 64
TENSOR = 4 * ROWS * WIDTH


def normalised(h):
    """It ties the rows together, so that no loop over them can hold two layers."""
    mean, variance = tf.nn.moments(h, [0])
    return (h - mean) * tf.math.rsqrt(variance + 1e-3)


def network(depth, layer=lambda h, i: h):
    def loss(x, w):
        for i in range(depth):
            x = layer(tf.tanh(normalised(x @ w[i])), i)
        return tf.reduce_sum(x[:, 0] * x[:, 1])

    return with_gradients(loss), normal(ROWS, WIDTH), normal(depth, WIDTH, WIDTH) / 8


def has_checkpoints(rewritten):
    return any("from checkpoints" in message for message in rewritten.messages("split"))


def tight(jit):
    return (16 if jit else 20) * TENSOR


def test_a_deep_network_is_computed_again_from_checkpoints(jit):
    rewritten = check(*network(10), memory_limit=tight(jit), jit_compile=jit)
    assert has_checkpoints(rewritten)
    assert rewritten.peak < tight(jit) < rewritten.report["peak_bytes_before"] / 1.5


@pytest.mark.parametrize("depth", [16, pytest.param(64, marks=pytest.mark.slow)])
def test_arithmetic_grows_by_about_one_forward_pass_at_any_depth(depth):
    step, *_ = network(depth)
    specs = tf.TensorSpec([2**15, 256]), tf.TensorSpec([depth, 256, 256])
    rewritten = plan(step, *specs, memory_limit=int((6 + 4 * depth**0.5) * 2**25), device="gpu")
    assert has_checkpoints(rewritten)
    assert rewritten.flops < 1.4 * rewritten.report["flops_before"]


def test_a_network_that_fits_is_left_alone(jit):
    rewritten = plan(*network(10), memory_limit=200 * TENSOR, jit_compile=jit)
    assert not rewritten.messages("split")


def test_independent_examples_get_one_loop_and_nothing_is_computed_twice():
    def loss(x, w):
        for i in range(24):
            x = tf.tanh(x @ w[i])
        return tf.reduce_sum(x)

    def step(x, w):
        return with_gradients(lambda w: loss(x, w))(w)

    rewritten = plan(step, tf.TensorSpec([2**16, 256]), tf.TensorSpec([24, 256, 256]), memory_limit="500MB")
    assert len(rewritten.outer_loops) == 1
    assert rewritten.flops < 1.02 * rewritten.report["flops_before"]


def test_xla_does_not_merge_what_is_computed_again():
    step, *args = network(10)

    def products(function):
        module = function.experimental_get_compiler_ir(*args)("optimized_hlo")
        return len(re.findall(rf"f32\[{ROWS},{WIDTH}\]\S* dot\(", module))

    rewritten = plan(step, *args, memory_limit=tight(True))
    assert products(rewritten.function) >= products(tf.function(step, jit_compile=True)) + 4


@pytest.mark.slow
def test_stateless_masks_are_the_same_the_second_time(jit):
    def dropout(h, i):
        return tf.nn.experimental.stateless_dropout(h, 0.25, tf.cast(seed + i, tf.int32))

    seed = tf.Variable([1, 2], dtype=tf.int64)
    assert has_checkpoints(check(*network(10, dropout), memory_limit=tight(jit), jit_compile=jit))


def test_stateful_masks_are_the_same_the_second_time(jit):
    """The loss is linear in `scale` for given masks, so it equals its gradient only if they are the same."""

    def loss(x, w, scale):
        x *= scale
        for i in range(12):
            x = tf.nn.dropout(tf.nn.relu(x @ w[i] - tf.reduce_mean(x, 0)), 0.25)
        return tf.reduce_sum(x)

    args = normal(ROWS, WIDTH), normal(12, WIDTH, WIDTH) / 6, tf.constant(1.0)
    rewritten = plan(with_gradients(loss), *args, memory_limit=tight(jit), jit_compile=jit)
    assert has_checkpoints(rewritten)
    (first, (*_, gradient)), (second, _) = rewritten.function(*args), rewritten.function(*args)
    np.testing.assert_allclose(gradient, first, rtol=1e-4)
    assert first != second


def test_a_value_that_is_compared_with_its_maximum_is_computed_again_with_it(jit):
    def scaled(h, _):
        return h / tf.reduce_max(h, 1, keepdims=True)

    assert has_checkpoints(check(*network(10, scaled), memory_limit=tight(jit), jit_compile=jit))


def training_step(depth):
    weights = [tf.Variable(normal(WIDTH, WIDTH, seed=i) / 8) for i in range(depth)]
    averages = [tf.Variable(tf.zeros(WIDTH)) for _ in weights]

    def step(x):
        with tf.GradientTape() as tape:
            for weight, average in zip(weights, averages):
                x = x @ weight
                average.assign_add(0.1 * (tf.reduce_mean(x, 0) - average))
                x = tf.tanh(normalised(x))
            loss = tf.reduce_mean(x[:, 0] * x[:, 1])
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.1 * gradient)
        return loss

    return step, [*weights, *averages]


def test_old_weights_are_used_again_and_averages_are_updated_once(jit):
    (ours, our_state), (stock, stock_state), x = training_step(10), training_step(10), normal(ROWS, WIDTH) + 1
    rewritten, stock = (
        plan(ours, x, memory_limit=tight(jit), jit_compile=jit),
        tf.function(stock, jit_compile=jit),
    )
    assert has_checkpoints(rewritten)
    for _ in range(2):
        np.testing.assert_allclose(rewritten.function(x), stock(x), atol=1e-5)
    for got, want in zip(our_state, stock_state):
        np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-5)


def test_each_weight_is_updated_in_place_once_its_gradient_is_whole():
    weights = [tf.Variable(normal(256, 256, seed=i) / 16) for i in range(8)]

    def step(x):
        with tf.GradientTape() as tape:
            for weight in weights:
                x = tf.tanh(x @ weight)
        for weight, gradient in zip(weights, tape.gradient(x, weights)):
            weight.assign_sub(0.1 * gradient)

    def copies(function):
        module = function.experimental_get_compiler_ir(x)("optimized_hlo")
        return len(re.findall(r"f32\[256,256\]\S* copy\(", module[module.index("\nENTRY") :]))

    x, one = normal(4, 256), 4 * 256 * 256
    rewritten = plan(step, x, memory_limit=4 * one)
    assert rewritten.peak < 4 * one < rewritten.report["peak_bytes_before"]
    assert copies(rewritten.function) == 0 < copies(tf.function(step, jit_compile=True))


def tied_step(ids, table):
    with tf.GradientTape() as tape:
        tape.watch(table)
        logits = tf.matmul(tf.tanh(tf.gather(table, ids)), table, transpose_b=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(ids[::-1], logits))
    return loss, tf.cumsum(tf.convert_to_tensor(tape.gradient(loss, table)))


def ops_of(rewritten, *args):
    graph = rewritten.function.get_concrete_function(*args).graph.as_graph_def()
    return {node.op for node in (*graph.node, *(n for f in graph.library.function for n in f.node_def))}


def test_a_tied_embedding_gets_its_rows_added_in_place(jit):
    args = integers(1000, 200), normal(1000, 32) / 4
    rewritten = check(tied_step, *args, memory_limit=600_000, jit_compile=jit)
    assert "TensorScatterAdd" in ops_of(rewritten, *args)


def test_rows_with_a_negative_id_are_still_skipped(jit):
    def fn(a, b, rows, ids):
        dense = tf.matmul(tf.sin(tf.matmul(a, b, transpose_b=True)), b)
        return tf.cumsum(dense + tf.math.unsorted_segment_sum(rows, ids, 1000))

    args = normal(1000, 32), normal(400, 32), normal(5, 4, 32), integers(6, 5, 4) - 2
    rewritten = check(fn, *args, memory_limit=600_000, jit_compile=jit)
    assert "TensorScatterAdd" in ops_of(rewritten, *args)


def test_the_gradient_of_a_weight_that_many_steps_use_is_added_up_as_it_comes(jit):
    def loss(x, w):
        for _ in range(20):
            x = tf.tanh(x @ w)
        return tf.reduce_sum(x)

    one = 4 * 256 * 256
    rewritten = check(
        with_gradients(loss), normal(2, 256), normal(256, 256) / 16, memory_limit=8 * one, jit_compile=jit
    )
    assert rewritten.peak < 8 * one < rewritten.report["peak_bytes_before"] / 2
    assert rewritten.flops < 1.1 * rewritten.report["flops_before"]


@pytest.fixture
def every_graph_is_large(monkeypatch):
    for module in (limits, planner):
        monkeypatch.setattr(module, "MANY_NODES", 100)


def test_the_shorter_search_of_a_large_graph_finds_checkpoints(every_graph_is_large, jit):
    assert has_checkpoints(check(*network(10), memory_limit=tight(jit), jit_compile=jit))


def test_a_large_graph_goes_back_to_the_outlines_whose_first_try_failed(every_graph_is_large, monkeypatch):
    checkpointed = Outline.checkpointed

    def only_at_leisure(outline, most_seconds=math.inf, is_patient=True):
        return checkpointed(outline, most_seconds) if is_patient and most_seconds == math.inf else None

    monkeypatch.setattr(Outline, "checkpointed", only_at_leisure)
    assert has_checkpoints(plan(*network(10), memory_limit=tight(True)))


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.slow
def test_a_large_graph_names_one_smallest_limit_that_works(every_graph_is_large):
    named = set()
    for limit in (1000, 3000):
        with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
            plan(*network(10), memory_limit=limit)
        named.add(refusal.value.smallest_limit)
    [smallest] = named
    assert check(*network(10), memory_limit=smallest).peak <= smallest < 1.2 * tight(True)


def test_tiles_on_the_executor_are_small_enough_for_the_allocator_s_waste():
    def loss(table, ids):
        logits = tf.einsum("btd,vd->btv", tf.tanh(tf.gather(table, ids)), table)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits))

    specs = tf.TensorSpec([3001, 64]), tf.TensorSpec([37, 127], tf.int32)
    rewritten = plan(with_gradients(loss), *specs, memory_limit="60MB", jit_compile=False)
    assert rewritten.flops < 1.1 * rewritten.report["flops_before"]


@pytest.mark.slow
def test_a_checkpoint_on_a_residual_path_is_behind_a_barrier(jit):
    def loss(x, w):
        for i in range(16):
            x = tf.nn.relu(x + normalised(x @ w[i]))
        return tf.reduce_sum(x[:, 0] * x[:, 1])

    args = normal(ROWS, WIDTH), normal(16, WIDTH, WIDTH) / 8
    rewritten = check(with_gradients(loss), *args, memory_limit=tight(jit) + 4 * TENSOR, jit_compile=jit)
    assert has_checkpoints(rewritten)
    graph_def = rewritten.function.get_concrete_function(*args).graph.as_graph_def()
    relus = {node.name for node in graph_def.node if node.op == "Relu"}
    readers = {node.op for node in graph_def.node if relus.intersection(node.input)}
    assert bool(readers & {"XlaOptimizationBarrier", "Div"}) == jit
