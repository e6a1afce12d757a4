"""A tile of a stateless draw has the very bits of the whole, on every axis that its rule cuts."""

import math

import numpy as np
import pytest
import tensorflow as tf
from harness import imported

from tf_xopt import tf_internals
from tf_xopt.backends import backend_for
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.graph.verifier import verify
from tf_xopt.passes.split.emit import Emitter
from tf_xopt.passes.split.plan.plan import Loop
from tf_xopt.passes.split.prepare.draws import with_cuttable_draws
from tf_xopt.passes.split.tasks import Body, Result, Task, Tasks
from tf_xopt.pipeline import Outcome
from tf_xopt.rules import rule_for
from tf_xopt.rules.random import INTEGERS, NORMAL, TRUNCATED, UNIFORM

# The counter's low half overflows within each draw.
STATE = tf.constant([0xFEDCBA9876543210], tf.uint64), tf.constant(np.array([2**64 - 9, 5], np.uint64))
FLOATS = ["float16", "bfloat16", "float32", "float64"]


def assert_same_bits(op, shape, dtype, is_compiled, algorithm=3, tile=3):
    """Returns the axes that were cut."""

    def draw(key, counter):
        bounds = {"minval": tf.constant(3, dtype), "maxval": tf.constant(999, dtype)}
        rest = bounds if op == INTEGERS else {"dtype": dtype}
        return getattr(tf.raw_ops, op)(shape=shape, key=key, counter=counter, alg=algorithm, **rest)

    source, graph = imported(draw, *STATE, is_compiled=is_compiled)
    graph = with_cuttable_draws(graph, 0, math.inf, is_compiled)
    node = next(node for node in graph.nodes if node.op == op)
    rewriter, emitter, tiled = Rewriter(graph, is_compiled), Emitter(math.inf, shares_bodies=False), {}

    def visit(old, inputs):
        for axis in sorted(rule_for(node).free) if old is node else ():
            result = Result(Task.along(node, axis), node.outputs)
            loop = Loop(Body((result,), shape[axis], {}, Tasks()), min(tile, shape[axis] // 2))
            emitter.loop(rewriter, loop, loop.division, rewriter.ints(0), backend_for("cpu", is_compiled))
            tiled[axis] = rewriter.values.pop(node.output)

    rewriter.run(visit)
    result = rewriter.finish("tiled", tiled.values())
    verify(result, result, check_types=True)
    want = tf.function(draw, autograph=False, jit_compile=is_compiled)(*STATE).numpy()
    for got in tf_internals.call_raw(source.function(Outcome(result, None, True, is_compiled)), STATE):
        assert got.numpy().tobytes() == want.tobytes()
    return list(tiled)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", [UNIFORM, NORMAL, TRUNCATED])
def test_floats_along_the_first_axis_on_the_executor(op, dtype):
    assert assert_same_bits(op, [1, 11, 7], dtype, is_compiled=False) == [1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", [UNIFORM, NORMAL])
def test_floats_along_any_axis_under_xla(op, dtype):
    assert assert_same_bits(op, [3, 11], dtype, is_compiled=True) == [0, 1]


@pytest.mark.parametrize(("op", "shape"), [(UNIFORM, [2, 1, 6, 4]), (NORMAL, [3, 6, 1]), (NORMAL, [9])])
def test_whole_blocks_and_other_pairings(op, shape):
    long_axes = [axis for axis, n in enumerate(shape) if n > 1]
    assert assert_same_bits(op, shape, "float32", is_compiled=True, algorithm=1) == long_axes


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (TRUNCATED, "float32"),
        (INTEGERS, "int32"),
        (INTEGERS, "int64"),
        ("StatelessRandomUniformFullIntV2", "uint32"),
    ],
)
def test_the_other_draws_along_the_first_axis(op, dtype, jit):
    assert assert_same_bits(op, [9, 7], dtype, jit) == [0]


def test_threefry_has_no_rule():
    _, graph = imported(
        lambda seed: tf.random.stateless_uniform([8, 8], seed, alg="threefry"), tf.constant([1, 2])
    )
    assert not rule_for(next(node for node in graph.nodes if node.op == UNIFORM))
