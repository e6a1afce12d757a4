"""The holes that the trips of a user's loop leave on the executor."""

import pytest
import tensorflow as tf
from harness import check, imported, normal, plan

import tf_xopt
from tf_xopt.backends import backend_for
from tf_xopt.cost.heap import heap_of

UNIT = 2**20
SPEC = tf.TensorSpec([UNIT // 4])


def flip(x):
    return tf.reverse(x, [0])


def repeat(step, state, trips):
    return tf.while_loop(lambda i, s: i < trips, lambda i, s: (i + 1, step(s)), (0, state))[1]


def open_ended(x):
    return tf.reduce_sum(repeat(flip, tf.tanh(x), tf.cast(x[0], tf.int32) + 7))


def holes(fn, spec=SPEC, device="cpu"):
    return heap_of(imported(fn, spec, is_compiled=False)[1], backend_for(device, False)).library / UNIT


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: repeat(flip, x, 3), 3),
        (lambda x: repeat(flip, x, 25), 10),
        (lambda x: repeat(flip, x, 10_000), 16),
        (open_ended, 16),
        (lambda x: tf.map_fn(lambda t: flip(x)[t], tf.range(400)), 32),
        (lambda x: repeat(lambda t: tf.cond(t > 0, lambda: flip(x)[0], lambda: t), 1.0, 25), 10),
        (lambda x: repeat(lambda t: repeat(flip, x, 2)[0], 1.0, 25), 10),
        (lambda x: repeat(tf.tanh, x, 25), 0),
    ],
    ids=["short", "longer", "long", "open", "list", "branch", "inner loop", "in place"],
)
def test_holes_grow_with_the_trips(fn, expected):
    assert holes(fn) == expected


def test_tensors_that_are_mapped_afresh_or_on_a_gpu_leave_no_more():
    short, long = (lambda x: repeat(flip, x, 2)), (lambda x: repeat(flip, x, 25))
    assert holes(long, tf.TensorSpec([2**23])) == holes(short, tf.TensorSpec([2**23]))
    assert holes(long, device="gpu") == 0


@pytest.mark.parametrize(("limit", "is_split"), [("12MB", True), ("60MB", False)])
def test_a_body_that_fits_is_split_for_its_holes(limit, is_split):
    def fn(x):
        return tf.map_fn(lambda t: tf.reduce_sum(tf.tanh(x * t) + tf.sin(x + t)), tf.linspace(0.0, 1.0, 100))

    assert bool(check(fn, normal(70, 3721), jit_compile=False, memory_limit=limit).loops) == is_split


def test_a_loop_of_known_length_is_refused_for_its_holes():
    with pytest.raises(tf_xopt.MemoryLimitError, match="kept by libraries and the allocator"):
        plan(lambda x: repeat(flip, x, 100)[0], SPEC, jit_compile=False, memory_limit="12MB")


def test_a_loop_whose_length_depends_on_data_runs_with_a_warning():
    x = normal(UNIT // 4)
    with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
        plan(open_ended, x, jit_compile=False, memory_limit="2MB")
    for_any = refusal.value.smallest_limit
    advice = f"only 4 trips .* {for_any / 1e6:g} MB would cover any number"
    with pytest.warns(tf_xopt.XoptWarning, match=advice):
        check(open_ended, x, jit_compile=False, memory_limit="12MB")
    assert not plan(open_ended, x, jit_compile=False, memory_limit=for_any).messages("limit", "warning")


def test_the_same_holds_for_a_loop_that_xla_cannot_take():
    def fn(x):
        def step(s):
            return flip(s) + tf.strings.to_number(tf.strings.as_string(s[0]))

        return tf.reduce_sum(repeat(step, tf.tanh(x), tf.cast(x[0], tf.int32) + 7))

    with pytest.warns(tf_xopt.XoptWarning, match="only 4 trips"):
        assert plan(fn, SPEC, memory_limit="16MB").messages("partition")
