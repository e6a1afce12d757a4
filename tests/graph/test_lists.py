"""The lengths and shapes of tensor lists, which are folded into the graph and planned with."""

import pytest
import tensorflow as tf
from harness import check, normal, with_gradients
from tensorflow.python.ops import list_ops

import tf_xopt

X = normal(300)
ON_EXECUTOR = {"jit_compile": False, "memory_limit": "4MB"}


def repeated(write, items, x, trips, first=0, step=1):
    def body(i, items, x):
        return i + step, write(items, i, x), tf.sin(x) + 0.1

    return tf.while_loop(lambda i, *_: i < trips, body, (first, items, x))[1]


def growing(size=0):
    return tf.TensorArray(tf.float32, size, dynamic_size=True, element_shape=X.shape)


def write(items, i, x):
    return items.write(i, x)


def push(items, _, x):
    return list_ops.tensor_list_push_back(items, x)


def stack(items):
    return list_ops.tensor_list_stack(items, tf.float32)


def listed(x):
    return list_ops.tensor_list_from_tensor(tf.stack([x, 2 * x, 3 * x]), X.shape)


def from_data(x):
    return tf.reduce_sum(tf.cast(x > 1, tf.int32))


def summary(rows):
    return (
        tf.shape(rows),
        tf.reduce_mean(rows, 0),
        tf.reduce_sum(tf.tanh(rows[:, :, None] - rows[:, None]), 1),
    )


@pytest.mark.parametrize(
    "rows",
    [
        lambda x: repeated(write, growing(), x, 40).stack(),
        lambda x: repeated(write, growing(7), x, 40).stack(),
        lambda x: repeated(write, growing(50), x, 40).stack(),
        lambda x: growing(40).write(0, x).write(39, 2 * x).write(5, 3 * x).stack(),
    ],
    ids=["empty", "shorter", "longer", "no loop"],
)
def test_a_list_that_grows_to_a_known_length_is_planned_with_it(rows):
    rewritten = check(lambda x: summary(rows(x)), X, **ON_EXECUTOR)
    assert rewritten.loops
    assert not [message for message in rewritten.messages("limit", "warning") if "depend on data" in message]


@pytest.mark.parametrize(
    "rows",
    [
        lambda x: repeated(write, growing(2), x, from_data(x)).stack(),
        lambda x: repeated(write, growing(2), x, 40, first=3).stack(),
        lambda x: repeated(write, growing(2), x, 40, step=3).stack(),
        lambda x: repeated(lambda items, _, x: items.write(items.size(), x), growing(2), x, 40).stack(),
        lambda x: growing(2).write(from_data(x), x).stack(),
        lambda x: growing(2).write(39, x).stack(),
        lambda x: stack(repeated(push, list_ops.empty_tensor_list(X.shape, tf.float32, 99), x, 40)),
        lambda x: stack(repeated(push, listed(x), x, 40)),
        lambda x: stack(list_ops.tensor_list_pop_back(listed(x), tf.float32)[0]),
    ],
    ids=["trips", "late", "strided", "at its end", "index", "no loop", "room to spare", "pushed", "popped"],
)
def test_a_list_of_unknown_length_keeps_its_values_and_is_warned_of(rows):
    with pytest.warns(tf_xopt.XoptWarning, match="does not cover sizes that depend on data"):
        check(lambda x: summary(rows(x)), X, **ON_EXECUTOR)


@pytest.mark.filterwarnings("ignore:.*depend on data")
@pytest.mark.parametrize(("size", "is_planned"), [(7, False), (40, True), (50, True)])
def test_under_xla_a_list_does_not_grow(size, is_planned):
    rewritten = check(lambda x: summary(repeated(write, growing(size), x, 40).stack()), X, memory_limit="4MB")
    assert bool(rewritten.loops) == is_planned


def test_a_list_whose_length_the_gradient_reads_is_left_to_grow():
    loss = with_gradients(lambda x: tf.reduce_sum(summary(repeated(write, growing(), x, 40).stack())[2] ** 2))
    with pytest.warns(tf_xopt.XoptWarning, match="the lists that the loop"):
        check(loss, X, **ON_EXECUTOR)


def test_items_may_differ_in_shape():
    def fn(x):
        items = tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x[:50]).write(1, x[:90])
        return summary(items.read(from_data(x) // 300)[None])

    with pytest.warns(tf_xopt.XoptWarning, match="does not cover sizes that depend on data"):
        check(fn, X, **ON_EXECUTOR)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: repeated(write, growing(), x, from_data(x)).read(3),
        with_gradients(
            lambda x: tf.while_loop(lambda y: tf.reduce_max(y) > 0.5, lambda y: [tf.sin(y)], [x])[0][0]
        ),
    ],
    ids=["written", "stacked for a gradient"],
)
def test_a_list_that_is_never_stacked_is_warned_of_too(fn):
    with pytest.warns(tf_xopt.XoptWarning, match="the lists that the loop 'while' fills"):
        check(fn, X, **ON_EXECUTOR)
