"""What XLA cannot take runs outside the compiled part."""

import pytest
import tensorflow as tf
from harness import assert_computes, kernel, kernel_arguments, kernel_product, plan

X, Y, V = kernel_arguments()


def partitioned(fn, *args, **options):
    rewritten = plan(fn, *args, **options)
    assert_computes(rewritten.function(*args), tf.function(fn, autograph=False), *args)
    [message] = rewritten.messages("partition")
    return rewritten, message


def test_strings_stay_outside_and_the_rest_is_split():
    def fn(words, x):
        scale = tf.cast(tf.strings.to_hash_bucket_fast(words, 7), tf.float32)
        total = tf.reduce_sum(kernel_product(x * tf.reduce_mean(scale), Y, V))
        return tf.strings.length(tf.strings.as_string(total, precision=0)), total

    rewritten, message = partitioned(fn, tf.constant(["a", "b"]), X, memory_limit="60KB")
    assert "1 part, as XLA cannot take StringToHashBucketFast" in message
    assert rewritten.loops


def test_a_large_tensor_is_computed_again_in_a_later_part():
    def fn(x):
        k = kernel(x, Y)
        return (
            k
            @ tf.ensure_shape(tf.numpy_function(lambda s: 2 * s, [tf.reduce_sum(k, 0)], tf.float32), [151])[
                :, None
            ]
        )

    rewritten, message = partitioned(fn, X, memory_limit="60KB")
    assert "2 parts" in message
    assert len(rewritten.outer_loops) == 2


def test_updates_happen_once_and_in_order():
    count = tf.Variable(1.0)

    def fn():
        count.assign(count * 2 + 1)
        text = tf.strings.as_string(count)
        count.assign(count * tf.strings.to_number(text) + 1)
        return count + 0

    assert plan(fn).function() == count.numpy() == 10


def test_the_body_of_a_loop_with_strings_is_compiled():
    def fn(x):
        def step(i, total):
            number = tf.strings.to_number(tf.strings.as_string(i))
            return i + 1, total + tf.reduce_sum(kernel(x + number, Y))

        return tf.while_loop(lambda i, _: i < 3, step, (0, 0.0))

    assert partitioned(fn, X, memory_limit="60KB")[0].loops


@pytest.mark.parametrize("options", [{}, {"jit_compile": False}])
def test_what_compiles_whole_is_not_partitioned(options):
    def fn(x):
        tf.debugging.assert_all_finite(x, "x")
        tf.debugging.assert_less(x, 99.0)
        return tf.linalg.cholesky(kernel(x, x) + tf.eye(203))

    assert not plan(fn, X, **options).messages("partition")


def test_a_branch_that_cannot_be_taken_may_hold_anything():
    def fn(x):
        def through_text():
            return tf.strings.to_number(tf.strings.as_string(x))

        return tf.cond(tf.constant([2])[0] > 4, through_text, lambda: 2 * x)

    assert_computes(plan(fn, X).function(X), tf.function(fn, autograph=False), X)
