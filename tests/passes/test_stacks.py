"""What a loop stacks for its gradient, and how many trips it makes."""

import re

import pytest
import tensorflow as tf
from harness import assert_computes, check, imported, normal, plan, with_gradients

from tf_xopt.graph.trip_counts import Bound, is_loop, trip_bound

TRIPS, ROWS, WIDTH = 50, 2, 64
STATE_STACK = TRIPS * ROWS * WIDTH * 4


def repeated(step, h, trips=TRIPS, most=TRIPS):
    loop = tf.while_loop(
        lambda i, h: i < trips, lambda i, h: (i + 1, step(i, h)), (0, h), maximum_iterations=most
    )
    return tf.reduce_sum(loop[1] ** 2)


def stacks_left(fn, *args, tmp_path, **options):
    check(with_gradients(fn), *args, dump_to=str(tmp_path), **options)
    text = next(tmp_path.glob("*/1-simplify.txt")).read_text()
    return text.count("= TensorListPushBack(")


@pytest.mark.parametrize(
    ("step", "stacks"),
    [
        (lambda i, h, w, x: tf.tanh(h @ w), 2),
        (lambda i, h, w, x: tf.tanh(h @ (w / tf.norm(w))), 2),
        (lambda i, h, w, x: h * x[i], 1),
        (lambda i, h, w, x: h * tf.gather(x, TRIPS - 1 - i) * tf.cast(i % 3 + 1, "float32"), 2),
        (lambda i, h, w, x: h * tf.tanh(x[i]), 2),  # it rounds, so it is not computed again
    ],
    ids=["weight", "from a weight", "slice", "from the counter", "rounded"],
)
def test_only_what_changes_is_stacked(step, stacks, jit, tmp_path):
    def loss(h, w, x):
        x = tf.stop_gradient(x)
        return repeated(lambda i, h: step(i, h, w, x), h) + tf.reduce_sum(w)

    def of_state_and_weight(h, w):
        return loss(h, w, sequence)

    sequence = 1 + 0.1 * normal(TRIPS, ROWS, WIDTH)
    args = normal(ROWS, WIDTH), normal(WIDTH, WIDTH) / 8
    assert stacks_left(of_state_and_weight, *args, tmp_path=tmp_path, jit_compile=jit) <= stacks


def test_a_variable_is_stacked_only_if_the_loop_may_change_it(jit):
    weight, count = tf.Variable(normal(WIDTH, WIDTH) / 8), tf.Variable(0)

    def peak(update):
        def step(i, h):
            update()
            return tf.tanh(h @ weight)

        def fn(h):
            weight.assign(normal(WIDTH, WIDTH) / 8)
            count.assign(0)
            return with_gradients(lambda h: repeated(step, h))(h), count.read_value()

        return check(fn, normal(ROWS, WIDTH), jit_compile=jit).peak

    assert peak(lambda: count.assign_add(1)) < TRIPS * WIDTH * WIDTH * 4
    assert peak(lambda: weight.assign(weight * 0.99)) > TRIPS * WIDTH * WIDTH * 4


def test_what_could_raise_stays_in_a_loop_that_may_not_run():
    def loss(h, a, trips):
        return repeated(
            lambda i, h: tf.transpose(tf.linalg.solve(a, tf.transpose(h))) @ tf.linalg.inv(a), h, trips
        )

    check(with_gradients(loss), normal(ROWS, 3), tf.zeros([3, 3]), tf.constant(0), jit_compile=False)


def test_second_derivatives(jit):
    def first(h, w):
        gradients = with_gradients(lambda h, w: repeated(lambda i, h: tf.tanh(h @ w), h, 5, 5))(h, w)[1]
        return tf.reduce_sum(gradients[1] ** 2)

    check(with_gradients(first), normal(ROWS, 8), normal(8, 8) / 3, jit_compile=jit)


def test_no_trip_makes_or_zeroes_a_list(jit, tmp_path):
    def loss(x, h):
        return tf.reduce_sum(
            tf.scan(lambda h, row: h * row, tf.scan(lambda h, row: tf.sin(h + row), x, h), h)
        )

    check(with_gradients(loss), normal(5, ROWS, 8), normal(ROWS, 8), jit_compile=jit, dump_to=str(tmp_path))
    before, after = (next(tmp_path.glob(f"*/{name}.txt")).read_text() for name in ("0-input", "1-simplify"))
    nested = "\n      %[0-9]+ = TensorListReserve"
    assert re.search(nested, before) and not re.search(nested, after)
    # One for each loop's results, and one for the gradient of each loop's input.
    assert (before.count("= TensorListSetItem("), after.count("= TensorListSetItem(")) == (6, 4)
    assert after.count("= TensorListStack(") == 2


def test_an_item_that_is_read_again_is_still_zeroed(jit):
    def loss(x):
        def step(i, items):
            return i + 1, items.write(i // 2, tf.sin(x[i]))

        blank = tf.TensorArray("float32", 3, element_shape=x.shape[1:])
        return tf.reduce_sum(
            tf.while_loop(lambda i, _: i < 6, step, (0, blank), maximum_iterations=6)[1].stack()
        )

    check(with_gradients(loss), normal(6, WIDTH), jit_compile=jit)


@pytest.mark.parametrize(
    "read",
    [
        lambda items, i: tf.reduce_sum(items.stack(), 0),
        lambda items, i: items.read(i // 2),
        lambda items, i: items.read(i) + items.read(0),
        lambda items, i: tf.reduce_sum(items.gather(tf.stack([0, i])), 0),
    ],
    ids=["stack", "earlier item", "own and first item", "gather"],
)
def test_a_write_stays_if_its_own_trip_reads_the_list(read, jit):
    def decoded(h):
        def step(i, cache, h):
            cache = cache.write(i, h)
            return i + 1, cache, tf.sin(read(cache, i))

        blank = tf.TensorArray("float32", 6, element_shape=h.shape, clear_after_read=False)
        return tf.while_loop(lambda i, *_: i < 6, step, (0, blank, h))[2]

    check(decoded, normal(WIDTH), jit_compile=jit)


def test_a_write_stays_if_another_part_of_the_state_takes_the_list(jit):
    def copied(h):
        def step(i, items, _, h):
            items = items.write(i, h)
            return i + 1, items, items, tf.sin(h)

        blank = tf.TensorArray("float32", 6, element_shape=h.shape)
        return tf.while_loop(lambda i, *_: i < 6, step, (0, blank, blank, h))[2].stack()

    check(copied, normal(WIDTH), jit_compile=jit)


def test_stacks_of_no_stated_capacity_are_counted():
    fn = with_gradients(lambda h: repeated(lambda i, h: tf.sin(h), h, most=None))
    assert STATE_STACK <= plan(fn, normal(ROWS, WIDTH), jit_compile=False).peak < 2 * STATE_STACK


def test_stacks_of_stacks_are_counted():
    def step(i, h):
        return h * repeated(lambda j, g: tf.sin(g), h)

    fn = with_gradients(lambda h: repeated(step, h, 10, 10))
    assert plan(fn, normal(ROWS, WIDTH), jit_compile=False).peak >= 10 * STATE_STACK


@pytest.mark.parametrize(
    ("start", "step", "test", "most", "expected"),
    [
        (0, 1, lambda i, x: i < 7, None, Bound(7, True)),
        (2, 3, lambda i, x: i <= 11, None, Bound(4, True)),
        (9, -2, lambda i, x: i >= 0, None, Bound(5, True)),
        (0, 1, lambda i, x: (i >= 0) & tf.greater(6, i), 100, Bound(6, True)),
        (5, 1, lambda i, x: i < 3, None, Bound(0, True)),
        (0, 1, lambda i, x: x < 4.0, 20, Bound(20, False)),
        (0, 1, lambda i, x: i < tf.cast(x, "int32") - i, None, None),
        (0, 1, lambda i, x: (i < 2) | (x < 4.0), None, None),
    ],
)
def test_trip_bounds(start, step, test, most, expected):
    def fn(x):
        return tf.while_loop(test, lambda i, x: (i + step, x + 1), (start, x), maximum_iterations=most)[1]

    [loop] = filter(is_loop, imported(fn, tf.constant(0.0))[1].nodes)
    assert trip_bound(loop) == expected
    if expected and expected.is_exact:
        assert_computes([tf.constant(float(expected.most))], lambda: [fn(tf.constant(0.0))])
