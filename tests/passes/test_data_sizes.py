"""Sizes that depend on data are padded to their bounds under XLA, and read at run time on the executor."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from harness import (
    assert_close,
    assert_computes,
    check,
    convert,
    distances,
    kernel,
    normal,
    plan,
    split_reports,
    with_gradients,
)

import tf_xopt
from tf_xopt.pipeline import selections
from tf_xopt.runtime import devices

N, LIMIT = 200, "120KB"
X, Y, W = normal(N, 3), normal(210, 3, seed=1), normal(3, 260)
SOME, NONE, ONE, ALL = X[:, 1] > 0.3, tf.zeros(N, tf.bool), tf.range(N) == 5, tf.ones(N, tf.bool)
kept = tf.boolean_mask


def gram(a, b):
    return tf.matmul(a, b, transpose_b=True)


def pairs(x, mask):
    return tf.reduce_mean(kernel(kept(x, mask), kept(x, ~mask)))


def ids(mask):
    return tf.where(mask, tf.range(N) % 150, 0)


def centroids(x, mask):
    distinct, members = tf.unique(ids(mask))
    return tf.reduce_sum(kernel(Y, tf.math.unsorted_segment_mean(x, members, tf.size(distinct))), 1)


def weighted_by_counts(x, mask):
    distinct, _, counts = tf.unique_with_counts(ids(mask))
    return tf.reduce_sum(kernel(Y, tf.gather(x, distinct)) * tf.cast(counts, tf.float32), 1)


def counted_late(x, mask):
    """The size is needed by work that could otherwise share a loop with what decides it."""
    k = kernel(x, Y)
    s = kept(x, mask & (tf.reduce_sum(k, 1) > 0))
    return tf.reduce_sum(k / tf.cast(tf.shape(s)[0] + 1, tf.float32)), tf.reduce_sum(kernel(s, s))


def carried(x, mask):
    s = kept(x, mask)
    return tf.while_loop(lambda i, u: i < 2, lambda i, u: (i + 1, kernel(s, s) @ u / 9), (0, s * s))[1]


def chosen_on_each_trip(x, mask):
    def body(i, total):
        s = kept(x, mask & (x[:, 0] > tf.cast(i, tf.float32) - 1))
        return i + 1, total + tf.reduce_sum(kernel(s, s))

    return tf.while_loop(lambda i, _: i < 2, body, (0, 0.0), maximum_iterations=2)[1]


def in_a_branch(x, mask):
    s = kept(x, mask)
    return tf.cond(tf.shape(s)[0] > 1, lambda: tf.reduce_mean(kernel(s, s)), lambda: tf.zeros([]))


def masked_tokens(x, mask):
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(kept(tf.range(N), mask), kept(x, mask) @ W)
    return tf.reduce_sum(losses)


def extremes(x, mask):
    d = distances(Y, kept(x, mask))
    return tf.reduce_min(d, 1), tf.reduce_max(-d, 1), tf.reduce_all(d < 30, 1), tf.reduce_any(d < 0.1, 1)


PROGRAMS = {
    "gradient of a mean over two selections": with_gradients(pairs),
    "gradient of a cross-entropy": with_gradients(masked_tokens),
    "a result of that size": lambda x, m: kernel(kept(x, m), kept(x, m)) @ kept(x * x, m),
    "softmax": lambda x, m: tf.nn.softmax(gram(Y, kept(x, m))) @ kept(x * x, m),
    "extremes": extremes,
    "unique": centroids,
    "unique with counts": weighted_by_counts,
    "partition": lambda x, m: tf.reduce_sum(kernel(*tf.dynamic_partition(x, tf.cast(m, tf.int32), 2)), 1),
    "joined and sliced": lambda x, m: tf.reduce_sum(kernel(Y, tf.concat([kept(x, m)[:170], x[:2]], 0)), 1),
    "size as data": counted_late,
    "a loop's state": carried,
    "within a loop": chosen_on_each_trip,
    "within a branch": in_a_branch,
}


def assert_tiled(fn, *masks, x=X, **options):
    """One plan gives what the executor does for each mask, and no warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", tf_xopt.XoptWarning)
        rewritten = plan(fn, x, masks[0], **{"memory_limit": LIMIT, **options})
    assert rewritten.loops
    assert rewritten.messages("data-sizes")
    for mask in masks:
        assert_close(rewritten.function(x, mask), fn(x, mask), 2e-5, lambda: fn(x, mask))  # noqa: B023
    return rewritten


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_selection_gives_right_values(name, jit):
    rewritten = assert_tiled(PROGRAMS[name], SOME, NONE, ONE, ALL, jit_compile=jit)
    assert rewritten.peak <= 120_000 < rewritten.report["peak_bytes_before"]
    assert bool(rewritten.messages("partition")) == (jit and name == "unique with counts")


def test_rows_that_are_left_out_reach_no_result():
    """Padding repeats the first row."""
    x = tf.concat([[[np.nan, np.inf, 0]], X[1:]], 0)
    assert_tiled(lambda x, m: kernel(Y, kept(x, m)) @ kept(x * x, m), tf.range(N) % 3 == 1, x=x)


def test_padding_comes_after_nan_in_a_sort():
    def fn(x, mask):
        values, positions = tf.math.top_k(gram(Y, kept(x, mask)), 3)
        return values[:, 0], tf.reduce_max(positions, 1)

    x = tf.where(tf.range(N)[:, None] == 1, -np.float32("nan"), X)
    rewritten = plan(fn, x, ALL, memory_limit=LIMIT)
    assert rewritten.loops
    assert rewritten.function(x, tf.range(N) < 3)[1].numpy().tolist() == [2] * 210


def test_padding_is_not_among_the_distinct_items():
    def fn(x, mask):
        return tf.reduce_sum(kernel(Y, tf.gather(x, tf.unique(kept(tf.range(N) % 90 + 7, mask)).y)), 1)

    assert_tiled(fn, SOME, NONE, ONE)


def test_padding_is_not_selected_again():
    def fn(x, mask):
        s = kept(x, mask)
        return tf.reduce_sum(kernel(s, s)), tf.reduce_sum(kept(s, s > 0))

    assert_tiled(fn, SOME, NONE)


def test_data_that_xla_knows_when_it_compiles():
    """The gradient's DynamicStitch makes a constant of the mask, and then the parts have fixed sizes."""
    step = with_gradients(lambda x, m: tf.reduce_sum(kernel(tf.dynamic_partition(x, ids(m) % 2, 2)[1], Y)))
    with pytest.warns(tf_xopt.XoptWarning, match="depend on data: ParallelDynamicStitch"):
        assert check(step, X, SOME, memory_limit=LIMIT).loops


def test_a_tape_outside(jit, tmp_path):
    function = tf_xopt.function(pairs, memory_limit=LIMIT, jit_compile=jit, dump_to=str(tmp_path))
    for mask in (SOME, ONE):
        assert_computes(with_gradients(function)(X, mask), with_gradients(pairs), X, mask)
    assert len(split_reports(tmp_path)) == 2


def test_an_input_of_unknown_size(jit):
    specs = [tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.bool)]
    function = tf_xopt.function(pairs, specs, max_unknown_dim=N, memory_limit=LIMIT, jit_compile=jit)
    assert "cut axis" in str(function.explain(*specs))
    concrete = function.get_concrete_function()
    del concrete._call_flat
    assert_computes(concrete(X[:77], SOME[:77]), pairs, X[:77], SOME[:77])


def test_a_threshold_without_a_limit():
    assert_tiled(pairs, SOME, memory_limit=None, tensor_size_threshold="30KB", jit_compile=False)


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
def test_a_size_is_not_moved_out_of_the_loop_that_measures_it():
    step = with_gradients(chosen_on_each_trip)
    assert check(step, X, SOME, memory_limit=LIMIT, jit_compile=False).messages("data-sizes")


def test_a_stored_graph():
    ops = convert(PROGRAMS["a result of that size"], X, SOME, memory_limit=LIMIT, jit_compile=False)
    assert ops["StatelessWhile"] == ops["Where"] == 1


def test_a_gpu_gets_one_compiled_graph():
    specs = tf.TensorSpec([100_000, 3]), tf.TensorSpec([100_000], tf.bool)
    rewritten = plan(with_gradients(pairs), *specs, memory_limit="100MB", device="gpu")
    assert rewritten.loops
    assert rewritten.peak <= 10**8
    assert not rewritten.messages("partition")


def test_a_vast_bound_is_not_padded_to(monkeypatch):
    monkeypatch.setattr(devices, "memory_bytes", lambda device: 16 * 10**9)
    x, mask = normal(200_000, 3), tf.range(200_000) % 4000 == 0

    def fn(x, mask):
        return tf.reduce_mean(kernel(kept(x, mask), kept(x, mask)))

    rewritten = plan(fn, x, mask, memory_limit="64MB")
    assert rewritten.loops
    assert "too far" in rewritten.messages("partition")[0]
    np.testing.assert_allclose(rewritten.function(x, mask), fn(x, mask), rtol=1e-5)


@pytest.mark.filterwarnings("error::tf_xopt.XoptWarning")
def test_a_bound_that_fits_is_only_counted(jit):
    rewritten = check(
        lambda x, m: gram(Y, kept(x, m)) @ kept(x, m), X, SOME, memory_limit="9MB", jit_compile=jit
    )
    assert not rewritten.messages("data-sizes")
    assert rewritten.peak >= 4 * 210 * N


def test_the_default_limit_leaves_the_executor_alone():
    rewritten = plan(pairs, tf.TensorSpec([10**6, 3]), tf.TensorSpec([10**6], tf.bool), jit_compile=False)
    assert not rewritten.loops
    assert "depend on data" in rewritten.messages("limit", "left_alone")[0]


def test_a_bound_that_cannot_fit_is_a_warning(jit):
    def fn(x, mask):
        s = kept(x, mask)
        return tf.reduce_max(tf.cumsum(tf.cumsum(kernel(s, s), 0), 1)), tf.reduce_sum(kernel(x, Y))

    with pytest.warns(tf_xopt.XoptWarning, match="needs about" if jit else "passes 50 items"):
        rewritten = check(fn, X, ALL, memory_limit=LIMIT, jit_compile=jit)
    assert rewritten.loops


@pytest.mark.slow
def test_a_plan_for_few_items_names_a_limit_that_covers_any_number():
    fn = with_gradients(masked_tokens)
    with pytest.warns(tf_xopt.XoptWarning, match="passes [0-9]+ items") as caught:
        plan(fn, X, ALL, memory_limit="13KB", jit_compile=False)
    named = re.search("A memory limit of (.*) would cover the bounds", str(caught[0].message))[1]
    assert_tiled(fn, ALL, SOME, memory_limit=named, jit_compile=False)


def test_a_plan_for_a_higher_limit_that_fits_this_one_gives_no_warning(monkeypatch, jit):
    attempt = selections._attempt

    def missing_the_first(start, context):
        is_first = context.limit == context.options.memory_limit
        return attempt(start, replace(context, limit=context.limit * (100 if is_first else 0.5)))

    monkeypatch.setattr(selections, "_attempt", missing_the_first)
    assert assert_tiled(with_gradients(pairs), SOME, jit_compile=jit).peak <= 120_000


def test_the_report_counts_a_bound_that_does_not_fit():
    with pytest.warns(tf_xopt.XoptWarning, match="needs about"):
        assert plan(positive_entries, tf.TensorSpec([1200, 1100]), memory_limit="50MB").peak > 70e6


def test_a_plan_for_few_items_does_not_repeat_work_for_many():
    def fn(ids, x):
        distinct, members = tf.unique(ids)
        return tf.reduce_sum(tf.math.unsorted_segment_sum(tf.tanh(x), members, tf.size(distinct)) ** 2, 0)

    specs = tf.TensorSpec([600_000], tf.int64), tf.TensorSpec([600_000, 4])
    with pytest.warns(tf_xopt.XoptWarning, match="depend on data"):
        assert len(plan(fn, *specs, memory_limit="40MB", jit_compile=False).loops) < 2


def test_sizes_that_are_fixed_are_still_judged():
    def fn(x, mask):
        return pairs(x, mask), tf.reduce_sum(tf.linalg.cholesky(kernel(x, x) + tf.eye(N)))

    with pytest.raises(tf_xopt.MemoryLimitError, match="Cholesky"):
        plan(fn, X, SOME, memory_limit=LIMIT)


def test_an_axis_that_one_item_would_drop_is_left_unknown():
    def fn(x, mask):
        return tf.reduce_sum(tf.gather(x, tf.squeeze(tf.where(mask))), 0)

    with pytest.warns(tf_xopt.XoptWarning, match="depend on data: Squeeze"):
        assert check(fn, X, ONE, memory_limit=LIMIT, jit_compile=False).function(X, ONE).shape == ()


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
def test_two_sizes_that_meet_are_not_taken_for_one():
    def fn(x, mask, other):
        return tf.reduce_sum(kernel(kept(x, mask) + kept(x, other), Y), 1)

    rewritten = plan(fn, X, SOME, ONE, memory_limit=LIMIT, jit_compile=False)
    assert rewritten.loops
    for masks in ((SOME, ONE), (ONE, SOME), (SOME, SOME[::-1])):
        assert_computes(rewritten.function(X, *masks), fn, X, *masks)


def test_selected_rows_of_a_large_tensor_are_computed_alone():
    assert_tiled(lambda x, m: tf.reduce_sum(kept(kernel(x, Y), m), 0), SOME, NONE, ONE, jit_compile=False)


@pytest.mark.slow
def test_what_xla_needs_for_a_bound_is_no_ground_for_a_refusal():
    def fn(x, mask):
        return tf.reduce_max(tf.cumsum(tf.cumsum(gram(kept(x, mask), kept(x, mask)), 0), 1))

    with pytest.warns(tf_xopt.XoptWarning) as caught:
        check(fn, X, SOME, memory_limit=LIMIT, check_memory=True)
    assert any("XLA needs" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("reduce", "nothing"), [(tf.reduce_max, -np.inf), (tf.reduce_min, np.inf)])
@pytest.mark.parametrize("last", [tf.exp, tf.tanh])
def test_an_extremum_of_no_rows_is_infinite(reduce, nothing, last):
    def fn(x, mask):
        return reduce(kept(last(-distances(x, Y)), mask), 0)

    assert np.all(assert_tiled(fn, SOME, ONE, jit_compile=False).function(X, NONE) == nothing)


def positive_entries(x):
    places = tf.where(x > 0)
    entries = tf.gather_nd(x, places)
    return tf.reduce_sum(entries * entries), tf.reduce_max(places, 0), tf.reduce_max(entries)


@pytest.mark.parametrize(
    ("fn", "spec", "measured"),
    [
        (lambda i: list(map(tf.reduce_sum, tf.unique(i))), tf.TensorSpec([600_000], tf.int32), 48e6),
        (positive_entries, tf.TensorSpec([1200, 1100]), 71.3e6),
    ],
)
def test_a_selection_s_scratch_space_under_xla_counts(fn, spec, measured):
    assert measured <= plan(fn, spec, memory_limit="200MB").peak < 1.5 * measured
