"""Sparse lookups, against the ordinary executor, which is the only back end that runs them as written."""

import json

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, assert_computes, check, integers, normal, op_counts, plan
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tf_xopt
from benchmarks.models import wide_and_deep

TABLE = tf.Variable(normal(50, 4))
SPARSE_OPS = {"Where", "Unique", "SparseReshape", "SparseFillEmptyRows", "SparseToDense", "SegmentSum"}


def padded(seed, shape=(9, 5)):
    """Duplicates, -1 for no id and -2 for an invalid one. With seed 0 every row is empty."""
    rng = np.random.default_rng(seed)
    ids = np.where(rng.random(shape) < seed / 5, rng.integers(-2, 50 if seed % 2 else 4, shape), -1)
    return tf.constant(ids, tf.int64)


def sparse(ids, least=-2):
    at = tf.where((ids != -1) & (ids >= least))
    return tf.SparseTensor(at, tf.gather_nd(ids, at), ids.shape)


def weights_for(ids):
    return ids.with_values(tf.cast(ids.values % 4 - 1, tf.float32))


def lowered(fn, inputs, is_whole=True):
    rewritten, stock = plan(fn, inputs[0]), tf.function(fn, autograph=False)
    for x in inputs:
        assert_computes(rewritten.function(x), stock, x)
    assert rewritten.messages("sparse")
    if is_whole:
        ops = op_counts(rewritten.function.get_concrete_function(inputs[0]).graph.as_graph_def())
        assert not [op for op in ops if op in SPARSE_OPS or op.startswith("SparseSegment")]
    return rewritten


SAFE = [
    {"combiner": "mean"},
    {"combiner": "sum", "default_id": 3, "allow_fast_lookup": True},
    {"combiner": "sqrtn", "max_norm": 1.0},
    {"combiner": "mean", "is_weighted": True, "default_id": 3},
    {"combiner": "sqrtn", "is_weighted": True, "max_norm": 1.0},
    {"combiner": "sum", "is_weighted": True},
]


def safe_lookup(ids, is_weighted=False, **arguments):
    return tf.nn.safe_embedding_lookup_sparse(
        TABLE, ids, weights_for(ids) if is_weighted else None, **arguments
    )


@pytest.mark.parametrize("arguments", SAFE)
def test_safe_lookup_of_padded_ids(arguments):
    lowered(lambda ids: safe_lookup(sparse(ids), **arguments), [padded(seed) for seed in range(6)])


def test_safe_lookup_of_rank_three():
    lowered(lambda ids: safe_lookup(sparse(ids)), [padded(seed, (3, 4, 2)) for seed in range(4)])


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_plain_lookup_ends_with_its_last_row(is_weighted):
    def fn(padded_ids):
        ids = sparse(padded_ids, 0)
        return tf.nn.embedding_lookup_sparse(TABLE, ids, weights_for(ids) if is_weighted else None, "mean")

    lowered(
        fn,
        [padded(seed) for seed in (1, 2, 3)] + [tf.pad(padded(4)[:5], [[0, 4], [0, 0]], constant_values=-1)],
    )


def ragged(seed):
    return tf.ragged.boolean_mask(padded(seed), padded(seed) >= 0)


@pytest.mark.filterwarnings("ignore:.*sizes that depend on data")
@pytest.mark.parametrize(
    ("fn", "make"),
    [
        (lambda ids: safe_lookup(ids, **SAFE[0]), lambda seed: sparse(padded(seed))),
        (lambda ids: safe_lookup(ids, **SAFE[4]), lambda seed: sparse(padded(seed))),
        (
            lambda ids: tf.nn.embedding_lookup_sparse(TABLE, ids, None, "sum"),
            lambda seed: sparse(padded(seed), 0),
        ),
        (lambda ids: tf.nn.embedding_lookup_sparse(TABLE, ids, None, "sqrtn"), ragged),
    ],
    ids=["safe", "weighted", "plain", "ragged"],
)
def test_sparse_and_ragged_arguments_share_one_plan(fn, make, tmp_path):
    function = tf_xopt.function(fn, autograph=False, dump_to=tmp_path, memory_limit="1MB")
    for seed in range(6):
        assert_computes(function(make(seed)), fn, make(seed))
    [report] = tmp_path.glob("*/report.json")
    assert "sparse" in {entry["pass_name"] for entry in json.loads(report.read_text())["entries"]}


@pytest.mark.parametrize("arguments", [SAFE[1], SAFE[3]])
@pytest.mark.parametrize("is_argument", [False, True])
def test_generated_batches(arguments, is_argument):
    def fn(ids):
        return safe_lookup(ids if is_argument else sparse(ids), **arguments)

    function = tf_xopt.function(fn, autograph=False)

    @hypothesis.settings(max_examples=60, deadline=None, database=None, derandomize=True)
    @hypothesis.given(arrays("int64", st.sampled_from([(0, 3), (1, 1), (5, 3)]), elements=st.integers(-2, 3)))
    def agrees(ids):
        ids = sparse(tf.constant(ids)) if is_argument else tf.constant(ids)
        try:
            want = fn(ids)
        except tf.errors.InvalidArgumentError:
            with pytest.raises(tf.errors.InvalidArgumentError):
                function(ids)
        else:
            assert_close(function(ids), want, source=lambda: fn(ids))

    agrees()


def test_a_few_ids_are_not_taken_for_a_shape(tmp_path):
    function = tf_xopt.function(lambda ids: safe_lookup(sparse(ids)), autograph=False, dump_to=tmp_path)
    for seed in range(4):
        ids = padded(seed, (1, 4))
        assert_computes(function(ids), safe_lookup, sparse(ids))
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_columns_are_fused_where_kernels_are_dear(device):
    tables = [tf.Variable(normal(50, 4, seed=seed)) for seed in range(9)]

    def fn(columns):
        combiners = ["mean", "sum"] * 4 + ["sqrtn"]
        found = [
            tf.nn.safe_embedding_lookup_sparse(table, sparse(ids), combiner=combiner)
            for table, ids, combiner in zip(tables, columns, combiners)
        ]
        return tf.concat(found, 1), tf.concat(found[:8:2], -1), tf.stack(found[1::2], 1)

    columns = [padded(seed) for seed in range(9)]
    rewritten = plan(fn, columns, device=device)
    assert_computes(rewritten.function(columns), fn, columns)
    assert sum("fused 4 columns" in m for m in rewritten.messages("sparse")) == 4 * (device == "gpu")
    assert "gather" in rewritten.function.experimental_get_compiler_ir(columns)("hlo")


@pytest.mark.slow
def test_wide_and_deep_predictions_and_gradients():
    program = wide_and_deep(batch=6)

    def step(*columns):
        with tf.GradientTape() as tape:
            predictions = program.fn(*columns)
        return predictions, [*map(tf.convert_to_tensor, tape.gradient(predictions, tape.watched_variables()))]

    assert_computes(tf_xopt.function(step, autograph=False)(*program.args), step, *program.args)


def test_a_user_s_own_combinations():
    def fn(ids):
        kept = tf.boolean_mask(ids, ids >= 0)
        rows = tf.tanh(tf.gather(TABLE, tf.boolean_mask(kept, kept % 3 > 0)) @ normal(4, 2))
        reshaped = tf.sparse.reshape(sparse(ids), [-1, 3])
        return tf.reduce_sum(rows, 0), tf.sparse.to_dense(reshaped, 7)

    lowered(fn, [padded(seed) for seed in range(5)])


def test_what_counts_distinct_items_is_not_lowered():
    def fn(ids):
        return tf.reduce_sum(tf.gather(TABLE, tf.unique(tf.abs(tf.reshape(ids, [-1]))).y))

    assert not check(fn, padded(4)).messages("sparse")


def test_an_id_past_the_table_raises_before_any_update():
    calls = tf.Variable(0.0)
    function = tf_xopt.function(
        lambda ids: calls.assign_add(tf.reduce_sum(safe_lookup(sparse(ids)))), autograph=False
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"an id of .* is not in \[0, 50\)"):
        function(tf.constant([[1, 50], [-1, -1]], tf.int64))
    assert calls.numpy() == 0


@pytest.mark.parametrize("arguments", [SAFE[0], SAFE[4]])
@pytest.mark.parametrize("tape_is_inside", [True, False])
def test_table_gradients_stay_sparse(arguments, tape_is_inside):
    def loss(ids):
        return tf.reduce_sum(safe_lookup(sparse(ids), **arguments) ** 3)

    def gradient(ids, loss=loss):
        with tf.GradientTape() as tape:
            value = loss(ids)
        return value, tape.gradient(value, TABLE)

    def dense(value, slices):
        return value, tf.convert_to_tensor(slices)

    wrap = tf_xopt.function(autograph=False)
    got = wrap(gradient)(padded(4)) if tape_is_inside else gradient(padded(4), wrap(loss))
    assert isinstance(got[1], tf.IndexedSlices)
    assert_computes(dense(*got), lambda: dense(*gradient(padded(4))))


def test_a_lookup_sees_the_table_as_it_was():
    table = tf.Variable(normal(50, 4))

    def fn(ids):
        before = tf.nn.safe_embedding_lookup_sparse(table, sparse(ids))
        table.assign(2 * table)
        return before, tf.nn.safe_embedding_lookup_sparse(table, sparse(ids))

    before, after = tf_xopt.function(fn, autograph=False)(padded(3))
    assert_computes([before, after / 2], lambda: [safe_lookup(sparse(padded(3)))] * 2)


def test_feature_columns_with_strings():
    legacy, columns = pytest.importorskip("tf_keras"), tf.feature_column
    layer = legacy.layers.DenseFeatures([
        columns.embedding_column(columns.categorical_column_with_hash_bucket("word", 30), 3),
        columns.embedding_column(columns.categorical_column_with_vocabulary_list("term", ["1", "2"]), 2),
        columns.indicator_column(columns.categorical_column_with_identity("id", 99, default_value=0)),
        columns.bucketized_column(columns.numeric_column("x"), [-1, 0, 1]),
    ])  # fmt: skip

    def features(ids):
        words = tf.where(ids < 0, "", tf.strings.as_string(ids))
        return {"word": words, "term": words, "id": ids, "x": normal(9, 1)}

    layer(features(padded(1)))
    lowered(lambda x: layer(x), [features(padded(seed)) for seed in range(5)])


def test_keras_preprocessing_layers():
    encode, cut = keras.layers.CategoryEncoding(99, "multi_hot"), keras.layers.Discretization([0, 1])
    check(lambda ids, x: (encode(ids), cut(x)), integers(99, 9, 5), normal(9, 2))


def test_a_sum_of_one_hots_is_a_scatter(jit):
    ids = integers(104, 9, 5) - 2
    assert check(lambda ids: tf.reduce_sum(tf.one_hot(ids, 100), 1), ids, jit_compile=jit).messages("sparse")
    assert not check(lambda ids: tf.reduce_sum(tf.one_hot(ids, 100, 1.0, 0.5), 1), ids).messages("sparse")


def test_a_product_with_a_one_hot_is_a_gather_only_with_fast_math():
    def fn(ids, w):
        return tf.one_hot(ids, 100) @ w

    ids, w = integers(104, 40) - 2, normal(100, 3)
    assert check(fn, ids, w, fast_math=True).messages("sparse")
    assert "fast_math" in check(fn, ids, w / tf.nn.relu(w)).messages("sparse", "left_alone")[0]
