"""The table of scratch space, and what the planner does about an op that needs much."""

import pytest
import tensorflow as tf
from harness import check, normal, plan
from memory.fitting import Excess, fewest_copies, raised
from memory.meters import buffer_bytes
from memory.ops import USES

import tf_xopt
from tf_xopt.backends.scratch import ALLOWANCE, COPIES, Meter
from tf_xopt.graph.ir import INTERNAL
from tf_xopt.rules import FAMILIES
from tf_xopt.tf_internals import has_xla_kernel

TABLE = {op for family in FAMILIES for op in family.ops if not op.startswith(INTERNAL)}


def test_every_op_with_a_rule_was_measured():
    assert not TABLE - set(USES)
    assert TABLE - set(COPIES[Meter.EXECUTOR]) == {"SegmentSumV2"}  # which only XLA can run
    compiled = set(filter(has_xla_kernel, TABLE))
    assert not compiled - set(COPIES[Meter.XLA_CPU])
    assert not compiled - set(COPIES[Meter.XLA_GPU])


def test_an_op_that_was_not_measured_gets_an_allowance_and_a_note(jit):
    images = tf.TensorSpec([10, 1000, 100, 3])
    unknown = plan(tf.image.rgb_to_hsv, images, jit_compile=jit)
    assert unknown.peak == ALLOWANCE * 12e6
    assert "RGBToHSV has not been measured, so 36 MB" in unknown.messages("split", "left_alone")[0]
    assert not plan(tf.exp, images, jit_compile=jit).messages("split", "left_alone")
    assert not plan(tf.image.rgb_to_hsv, tf.TensorSpec([9, 3]), jit_compile=jit).messages(
        "split", "left_alone"
    )


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda a: tf.reduce_mean(a, 0), [normal(601, 500, dtype="float16")]),
        (lambda a: tf.cumsum(a, 1), [normal(601, 500)]),
        (lambda a, b: tf.math.igamma(a**2 + 1, b**2), [normal(301, 1), normal(100)]),
        (lambda a: tf.linalg.det(a), [normal(3001, 7, 7)]),
    ],
)
def test_scratch_space_is_cut_although_operands_and_results_must_exist(fn, args):
    assert buffer_bytes(tf.function(fn, jit_compile=True), *args) > 1e6
    rewritten = check(fn, *args, memory_limit="500kB")
    assert rewritten.loops
    assert buffer_bytes(rewritten.function, *args) <= 500e3
    assert not plan(fn, *args, memory_limit="100MB").loops


def test_the_singular_values_of_a_tall_matrix_take_a_square_one_under_xla_alone():
    def fn(a):
        return tf.linalg.svd(a, compute_uv=False)

    with pytest.raises(tf_xopt.MemoryLimitError, match=r"Svd .* of working memory"):
        plan(fn, tf.TensorSpec([2000, 8]), memory_limit="4MB")
    assert plan(fn, tf.TensorSpec([2000, 8]), memory_limit="4MB", jit_compile=False).peak < 2e6


@pytest.mark.parametrize(
    ("samples", "copies"),
    [
        ([(0, 100, 10)], (0, 0)),
        ([(200, 100, 10), (198, 100, 100)], (2, 0)),
        ([(30, 100, 10), (300, 100, 100)], (0, 3)),
        ([(100, 100, 0), (300, 100, 100)], (1, 2)),
    ],
)
def test_the_fit_puts_scratch_space_down_to_the_size_that_explains_it(samples, copies):
    assert fewest_copies([Excess(*sample) for sample in samples]) == copies


@pytest.mark.parametrize(
    ("sample", "copies"),
    [
        ((4.3e6, 4e6, 0), (1, 0)),
        ((8e6, 4e6, 0), (2.5, 0)),
        ((8e6, 4e6, 2e6), (1, 3)),
        ((8e6, 4e6, 64), (2.5, 0)),
        ((0, 4e6, 2e6), (1, 0)),
    ],
)
def test_a_figure_rises_only_for_more_than_noise(sample, copies):
    assert raised(Meter.EXECUTOR, (1, 0), [Excess(*sample)]) == copies
