"""On the executor a slice of rows keeps the whole tensor alive, unless it is copied."""

import pytest
import tensorflow as tf
from harness import check, normal, op_counts

X, V = normal(64, 1), normal(1, 4096)
ROWS = {
    "index": lambda t: t[3],
    "run": lambda t: t[:2],
    "computed in place": lambda t: -tf.abs(t[:2]),
    "slice of a slice": lambda t: t[8:40][:2],
    "split": lambda t: tf.split(t, 32)[1],
    "unstack": lambda t: tf.unstack(t)[1],
}


def copies(fn, *args, **options):
    """The values must be right too."""
    options = {"jit_compile": False, "memory_limit": "50MB", "disable_passes": "algebra"} | options
    function = check(fn, *args, **options).function
    return op_counts(function.get_concrete_function(*args).graph.as_graph_def())["GatherV2"]


def in_turn(rows):
    def fn(x, v):
        kept = []
        for _ in range(3):
            kept.append(rows(tf.sin(x * v)))
            v = v + tf.reduce_mean(kept[-1])
        return tf.stack(kept)

    return fn


@pytest.mark.parametrize("name", ROWS)
def test_rows_that_outlive_their_tensor_are_copied(name):
    assert copies(in_turn(ROWS[name]), X, V) >= 2


@pytest.mark.parametrize("name", ROWS)
def test_rows_that_a_loop_collects_are_copied(name):
    def fn(x, v):
        return tf.map_fn(lambda s: ROWS[name](tf.sin(s * x * v)), tf.range(5.0), parallel_iterations=1)

    assert copies(fn, X, V)


def test_a_result_does_not_keep_its_tensor():
    assert copies(lambda x, v: (x * v)[:1], X, V) == 1


def test_other_slices_are_not_copied():
    assert not copies(lambda t: t[:2] + 1, X * V)
    assert not copies(in_turn(lambda t: t[:, :2]), X, V)
    assert not copies(lambda x, v: tf.reduce_sum(tf.sin(x * v)[:2]), X, V)
    assert not copies(in_turn(ROWS["run"]), X, V, memory_limit="1GB")
    assert not copies(in_turn(ROWS["run"]), X, V, jit_compile=True)
