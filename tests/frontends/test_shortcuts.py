"""Repeated eager calls skip TensorFlow's search for their trace, and must still find the right one."""

import copy
from unittest import mock

import pytest
import tensorflow as tf
from harness import assert_close, normal

import tf_xopt

A, B = normal(3), normal(3, seed=1)


def test_a_familiar_call_skips_the_search():
    function = tf_xopt.function(lambda a, b: a - b)
    function(A, B)
    with mock.patch.object(type(tf.function(abs)), "__call__", side_effect=AssertionError):
        assert_close([function(B, A), function(A, B)], [B - A, A - B])
        with pytest.raises(AssertionError):
            function(A[:1], B)


def test_every_argument_reaches_its_own_parameter():
    def fn(x, named, scale=2, *, shift=B):
        return (x - named["b"]) * scale + 3 * named["a"] + shift

    function = tf_xopt.function(fn)
    calls = [
        ((A, {"b": A, "a": A}), {}),
        ((A, {"b": B, "a": A + 1}), {}),
        ((A, {"a": B, "b": A + 1}), {}),
        ((A, {"a": B, "b": A + 1}, 3), {}),
        ((A, {"a": B, "b": A + 1}, 3.5), {"shift": A + 2}),
        ((), {"shift": A + 2, "named": {"b": B, "a": A + 1}, "x": A}),
        ((A[:1], {"a": B, "b": A + 1}), {}),
    ]
    for args, kwargs in calls * 3:
        assert_close(function(*args, **kwargs), fn(*args, **kwargs))
        assert function.explain(*args, **kwargs).flops_before


def test_numbers_are_still_converted_for_a_signature():
    function = tf_xopt.function(lambda a, b: a * b, [tf.TensorSpec([None]), tf.TensorSpec([])])
    for _ in range(3):
        assert_close(function(A, 2.0), A * 2)


def test_running_eagerly_and_copying_still_work():
    calls = []
    function = tf_xopt.function(lambda a: calls.append(a) or a + 1)
    for _ in range(3):
        function(A)
    tf.config.run_functions_eagerly(True)
    try:
        function(A)
    finally:
        tf.config.run_functions_eagerly(False)
    assert len(calls) == 2
    assert_close(copy.copy(function)(A), A + 1)
