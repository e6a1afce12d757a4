"""A short feature axis is told from the other axes by what it is, and not by its length."""

import tensorflow as tf
from harness import check, normal


def test_an_operand_that_is_unrolled_along_another_axis_of_the_same_length(jit):
    def fn(x, y, z):
        differences = x[:, None] - y[None]
        return tf.reduce_sum(differences**2, 2), tf.reduce_sum(tf.abs(differences - z), 1)

    rewritten = check(fn, normal(3, 3), normal(3, 3, seed=1), normal(5, 1, 1, 1), jit_compile=jit)
    assert len(rewritten.messages("distances")) == 2
