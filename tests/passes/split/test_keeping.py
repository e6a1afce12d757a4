"""What XLA really keeps between a forward pass and its backward pass."""

import pytest
import tensorflow as tf
from harness import check, normal, op_counts, plan, with_gradients
from tensorflow.compiler.xla.service import hlo_pb2

ARGS = normal(4, 512, 64), *(normal(64, 64, seed=i) / 12 for i in range(12))
BARRIER = "XlaOptimizationBarrier"


def step(activation, is_centred=False):
    def loss(x, *weights):
        for w in weights:
            x = activation(tf.einsum("abc,cd->abd", x, w))
            if is_centred:
                x -= tf.reduce_mean(x, (0, 1))
        return tf.reduce_mean(x * x)

    return with_gradients(loss)


def temporary_bytes(function, args=ARGS):
    module = function.experimental_get_compiler_ir(*args)("optimized_hlo_proto_serialized")
    buffers = hlo_pb2.HloProto.FromString(module).buffer_assignment.buffer_allocations
    return sum(b.size for b in buffers if not (b.is_entry_computation_parameter or b.maybe_live_out))


def barriers(rewritten):
    return op_counts(rewritten.function.get_concrete_function(*ARGS).graph.as_graph_def())[BARRIER]


def written_peak(fn, args=ARGS):
    return plan(fn, *args, disable_passes="all").peak


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize(
    "activation", [tf.nn.relu, pytest.param(tf.nn.gelu, marks=pytest.mark.slow), tf.nn.selu, tf.asinh]
)
def test_the_compiler_s_buffers_are_within_the_limit(activation, is_centred):
    fn = step(activation, is_centred)
    limit = int(0.6 * written_peak(fn))
    rewritten = check(fn, *ARGS, memory_limit=limit)
    assert limit / 4 < temporary_bytes(rewritten.function) <= limit


def test_a_single_layer_with_checkpoints_is_within_the_limit():
    fn, args = step(tf.nn.selu, is_centred=True), ARGS[:2]
    limit = int((written_peak(fn, args) - 7e5) / 0.85)
    rewritten = check(fn, *args, memory_limit=limit)
    assert not rewritten.loops and temporary_bytes(rewritten.function, args) <= limit


def test_a_network_that_just_fits_gets_barriers_and_nothing_else():
    fn = step(tf.nn.relu)
    limit = int(1.2 * written_peak(fn))
    rewritten = check(fn, *ARGS, memory_limit=limit)
    [message] = rewritten.messages("split")
    assert "barriers" in message
    taken = temporary_bytes(rewritten.function)
    assert taken <= limit and taken < 0.8 * temporary_bytes(tf.function(fn, jit_compile=True))


@pytest.mark.parametrize("factor, jit_compile", [(6, True), (3, False)])
def test_there_are_none_with_ample_room_or_without_xla(factor, jit_compile):
    fn = step(tf.nn.relu)
    assert not barriers(plan(fn, *ARGS, memory_limit=factor * written_peak(fn), jit_compile=jit_compile))
