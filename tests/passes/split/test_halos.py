"""Overlapping requests to one value are served by one tile with a halo."""

import pytest
import tensorflow as tf
from harness import check, integers, normal, plan

SIGNAL = normal(2400)


def repeated(step, times=6):
    def fn(signal):
        u = tf.sin(signal)
        for _ in range(times):
            u = tf.tanh(step(u))
        return tf.reduce_sum(u * u, 0)

    return fn


def zero_padded(u):
    padded = tf.pad(u, [[1, 1]], constant_values=0.5)
    return padded[:-2] - u + padded[2:]


STEPS = {
    "slices": lambda u: u[:-2] + u[1:-1] - u[2:],
    "padding": zero_padded,
    "joins": lambda u: tf.concat([tf.ones([1]), u[:-1]], 0) + u,
    "mirrored": lambda u: (u[::-1][1:] - u[::-1][:-1])[::-1],
}


@pytest.mark.parametrize("name", STEPS)
def test_a_stencil_is_computed_about_once(name, jit):
    rewritten = check(repeated(STEPS[name]), SIGNAL, tensor_size_threshold=2000, jit_compile=jit)
    assert len(rewritten.loops) == 1
    assert "halo" in rewritten.messages("split")[0]
    assert rewritten.flops < 4 * rewritten.report["flops_before"]  # the masks count too


def test_strided_windows_merge(jit):
    fn = repeated(lambda u: u[:-2:2] + u[1:-1:2] + u[2::2], times=2)
    rewritten = check(fn, normal(2403), tensor_size_threshold=1500, jit_compile=jit)
    assert "halo" in rewritten.messages("split")[0]


def test_distant_windows_get_no_halo(jit):
    fn = repeated(lambda u: u[:1200] * u[1200:], times=1)
    rewritten = check(fn, SIGNAL, tensor_size_threshold=1000, jit_compile=jit)
    assert rewritten.loops and "halo" not in rewritten.messages("split")[0]


@pytest.mark.parametrize("risky", [lambda k: 1000 // k, lambda k: tf.gather(tf.range(7), k - 1)])
def test_an_op_that_can_raise_never_sees_the_padding(risky):
    """The padding is 0, and neither op would take it."""

    def fn(signal):
        inner = tf.pad(signal % 3 + 1, [[1, 1]])[1:-1]
        padded = tf.pad(risky(inner), [[2, 2]])
        return tf.reduce_sum(padded[:-4] * padded[4:], 0)

    rewritten = check(fn, integers(9, 2400), tensor_size_threshold=4000, jit_compile=False)
    assert rewritten.loops


def test_the_work_of_a_deep_stencil_follows_its_depth():
    def fn(u):
        for _ in range(30):
            u = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u

    rewritten = plan(fn, tf.TensorSpec([8000, 8000]), memory_limit="128MB")
    assert rewritten.peak <= 128e6
    assert rewritten.flops < 1.5 * rewritten.report["flops_before"]
