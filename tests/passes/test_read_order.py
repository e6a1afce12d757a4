"""A variable's reads keep their place among its writes, also those that the graph does not show."""

import time

import numpy as np
import pytest
import tensorflow as tf
from harness import imported, plan

from tf_xopt.passes.simplify.control_flow import hoist_reads

A, B = tf.eye(50), tf.ones([50, 1])


def by_py_function(v, x):
    def write(x):
        time.sleep(0.01)  # so that a read which does not wait comes first
        v.assign_add(1.0)
        return x

    return tf.ensure_shape(tf.py_function(write, [x], x.dtype), x.shape)


def by_numpy_function(v, x):
    return tf.ensure_shape(tf.numpy_function(lambda x: (v.assign_add(1.0), x)[1], [x], x.dtype), x.shape)


def in_a_branch(v, x):
    return tf.cond(x < 99, lambda: by_py_function(v, x), lambda: x)


def in_a_loop(v, x):
    return tf.while_loop(lambda i, _: i < 1, lambda i, x: (i + 1, by_py_function(v, x)), (0, x))[1]


def in_a_call(v, x):
    return tf.function(lambda x: by_py_function(v, x), experimental_attributes={"_noinline": True})(x)


def in_a_dataset(v, x):
    return tf.data.Dataset.range(1).reduce(x, lambda x, _: by_py_function(v, x))


def run(program, jit=False):
    """What the program gives for a variable that starts at 0, where the graph is rewritten."""
    v = tf.Variable(0.0)
    arguments = tf.constant(0.0), A, B
    rewritten = plan(lambda x, a, b: (program(v, x), a @ a @ b), *arguments, jit_compile=jit)
    assert rewritten.messages("reorder")
    return np.asarray(rewritten.function(*arguments)[0]).tolist()


def stock(program):
    v = tf.Variable(0.0)
    return np.asarray(tf.function(lambda x: program(v, x), autograph=False)(tf.constant(0.0))).tolist()


def three_times(step, x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, step(x)), (0, x), parallel_iterations=1)[1]


@pytest.mark.parametrize(
    "write", [by_py_function, by_numpy_function, in_a_branch, in_a_loop, in_a_call, in_a_dataset]
)
def test_a_read_stays_in_a_loop_that_writes(write):
    def program(v, x):
        def step(seen):
            with tf.control_dependencies([write(v, seen)]):
                return seen + v.read_value()

        return three_times(step, x)

    assert run(program) == stock(program) == 1 + 2 + 3


def in_the_previous_iteration(v, x):
    return three_times(lambda seen: by_py_function(v, seen + v), x)


def before_a_branch(v, x):
    return tf.cond(by_py_function(v, x) < 1, lambda: v + 10, lambda: v + 20)


def before_a_loop(v, x):
    return tf.while_loop(lambda x: x < 0.5, lambda x: (x + 1 + v,), (by_py_function(v, x),))[0]


def within_a_branch(v, x):
    def branch():
        with tf.control_dependencies([by_py_function(v, x)]):
            return v + 10

    return tf.cond(x < 1, branch, lambda: v + 20)


def between_two_reads(v, x):
    first = v.read_value()
    with tf.control_dependencies([tf.exp(by_py_function(v, first))]):
        return first * 10 + v.read_value()


def behind_a_value_that_a_loop_hands_on(v, x):
    def body(i, same):
        by_py_function(v, same)
        return i + 1, same

    same = tf.while_loop(lambda i, _: i < 2, body, (0, x), parallel_iterations=1)[1]
    return tf.cond(same < 1, lambda: v + 10, lambda: x)


def before_a_call(v, x):
    written = by_py_function(v, x)
    with tf.control_dependencies([written]):
        return tf.function(lambda x: x + v)(x)


@pytest.mark.parametrize(
    ("program", "want"),
    [
        (in_the_previous_iteration, 0 + 1 + 2),
        (before_a_branch, 11),
        (before_a_loop, 2),
        (within_a_branch, 11),
        (between_two_reads, 1),
        (behind_a_value_that_a_loop_hands_on, 12),
        (before_a_call, 1),
    ],
)
def test_a_read_sees_a_python_write(program, want, jit):
    """With XLA, the write runs between compiled parts."""
    assert run(program, jit) == stock(program) == want


def test_a_gather_waits_for_a_write_whose_result_is_folded():
    table = tf.Variable([0.0, 0.0])

    def write(x):
        time.sleep(0.01)
        table.assign_add([1.0, 1.0])
        return x

    def program(x, a, b):
        written = tf.py_function(write, [x], tf.float32)
        return table.sparse_read(tf.shape(tf.reshape(written, tf.shape(x)))[0] - 2), a @ a @ b

    signature = [tf.TensorSpec([None]), *map(tf.TensorSpec.from_tensor, (A, B))]
    rewritten = plan(program, tf.zeros(3), A, B, input_signature=signature, jit_compile=False)
    assert float(rewritten.function(tf.zeros(3), A, B)[0]) == 1


def test_a_moved_read_waits_for_a_write_through_another_handle():
    v = tf.Variable(0.0)
    alias = tf.identity(v.handle)

    def program(x):
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=alias, value=x)]):
            is_written = x < 99
        return tf.cond(is_written, lambda: v + 1, lambda: v + 2)

    graph = hoist_reads(imported(program, tf.constant(1.0))[1])
    [read] = [node for node in graph.nodes if node.op == "ReadVariableOp"]
    assert [node.op for node in read.controls] == ["AssignVariableOp"]


def test_a_read_still_leaves_a_loop_whose_effects_touch_no_variable():
    v = tf.Variable(1.0)

    def step(x):
        tf.debugging.assert_less(x, 99.0)
        return x + v * tf.random.uniform([])

    graph = hoist_reads(imported(lambda x: three_times(step, x), tf.constant(0.0))[1])
    places = [inner is graph for inner in graph.walk() for node in inner.nodes if node.op == "ReadVariableOp"]
    assert places == [True]
