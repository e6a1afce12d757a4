"""Two uses of a value that meet in something discontinuous come from one computation of it."""

import itertools
import re

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, check, distances, imported, integers, normal, plan, with_gradients

import tf_xopt
from tf_xopt.backends import backend_for, barriers
from tf_xopt.graph.ir import Value
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.graph.verifier import MalformedGraphError
from tf_xopt.passes import simplify
from tf_xopt.passes.context import Context
from tf_xopt.passes.same_bits.marking import marked
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.rules.rule import Tile

N = 131
X, Y = normal(N, 5), normal(N, 5, seed=1)
LABELS = integers(N, N)
LIMIT = 30_000  # under half of the scores


@pytest.fixture(autouse=True)
def rounding_that_never_repeats(monkeypatch):
    """Each tile of a product is off by its own few last bits, as it may be on any machine."""
    build, ulps = Tile.build, itertools.cycle([1, -1, 2, -2, 3, -3, 4])

    def rounded(tile):
        results = build(tile)
        if tile.node.op == "MatMul" and tile.node.output.shape == (N, N) and tile.cuts:
            return [tile.builder.times(results[0], 1 + next(ulps) * 2**-23)]
        return results

    monkeypatch.setattr(Tile, "build", rounded)


def scores(x, y):
    return tf.matmul(x, y, transpose_b=True)


def count(mask, axis=1):
    return tf.reduce_sum(tf.cast(mask, tf.float32), axis)


def diagonal(k):
    return tf.linalg.diag_part(k)


def row_maxima(k):
    return tf.reduce_max(k, 1, keepdims=True)


def labelled(k):
    return tf.gather(k, LABELS, batch_dims=1)[:, None]


def by_mask(k):
    return tf.reduce_sum(k * tf.one_hot(LABELS, N), 1, keepdims=True)


def both_ways(by_row):
    """No tile has whole rows and whole columns, and not even a mask fits."""
    return lambda k: count((k >= by_row(k)) & tf.transpose(tf.transpose(k) >= by_row(tf.transpose(k))))


IN_ONE_TILE = {
    "diagonal by rows": lambda k: count(k >= diagonal(k)[:, None]),
    "diagonal by columns": lambda k: count(k > diagonal(k), 0),
    "diagonal across the sum": lambda k: count(k >= diagonal(k)),
    "diagonal by einsum": lambda k: count(k >= tf.einsum("ii->i", k), 0),
    "diagonal in a product": lambda k: count(k >= tf.einsum("ii,i->i", k, tf.ones([N])), 0),
    "transpose by einsum": lambda k: count(k >= tf.reduce_max(tf.einsum("ij->ji", k), 1), 1),
    "scale by einsum": lambda k: count(
        2 * k >= tf.reduce_max(tf.einsum("ij,j->ij", k, tf.fill([N], 2.0)), 0)
    ),
    "masked sum by einsum": lambda k: count(k >= tf.einsum("ij->j", k * tf.eye(N))),
    "masked sum by a product": lambda k: count(k >= (k * tf.eye(N)) @ tf.ones([N, 1]), 0),
    "gather": lambda k: count(k >= labelled(k)),
    "masked sum": lambda k: count(k >= by_mask(k), 0),
    "one row": lambda k: count(k >= k[3]),
    "neighbours": lambda k: count(k[:, 1:] >= k[:, 1:2], 0),
    "top-k": lambda k: count(k >= tf.math.top_k(k, 3).values[:, -1:], 0),
    "sign of a difference": lambda k: tf.reduce_sum(tf.sign(k - row_maxima(k)), 0),
    "negated sum": lambda k: count(-row_maxima(k) + k < 0, 0),
    "sum of differences": lambda k: count(tf.reduce_sum(tf.nn.relu(k - diagonal(k)[:, None]), 1) == 0, 0),
    "root of a difference": lambda k: tf.reduce_sum(tf.sqrt(tf.reduce_max(k, 0) - k), 1),
    "argmax of a join": lambda k: tf.argmax(tf.concat([tf.reduce_max(k, 0)[None], k], 0), 0),
    "two picks": lambda k: diagonal(k) == tf.reduce_max(k, 1),
    "after a function": lambda k: count(2 * k >= 2 * diagonal(k)[:, None]),
}
BY_POSITIONS = {
    "maximum of all": lambda k: count(k == tf.reduce_max(k)),
    "one row's maximum": lambda k: count(k == tf.reduce_max(k, 1)[0]),
    "maxima along the wrong axis": lambda k: count(k >= tf.reduce_max(k, 1)),
    "rows against columns": lambda k: tf.gather(tf.reduce_max(k, 0), tf.argmax(k, 1)) == tf.reduce_max(k, 1),
    "flattened": lambda k: count(tf.reshape(k, [-1]) == tf.reduce_min(tf.reshape(k, [-1])), 0),
    "top-k of all": lambda k: count(k >= tf.math.top_k(tf.reshape(k, [-1]), 40).values[-1]),
    "a row against the columns": lambda k: count(k >= k[5][:, None]),
    "every other entry of a row": lambda k: count(k >= tf.repeat(k[6, ::2], 2)[:N, None]),
    "a row backwards": lambda k: count(k >= k[N // 2, ::-1][:, None]),
    "mutual diagonals by einsum": both_ways(lambda k: tf.einsum("ii->i", k)[:, None]),
    "mutual maxima": both_ways(row_maxima),
    "mutual diagonals": both_ways(lambda k: diagonal(k)[:, None]),
    "mutual gathers": both_ways(labelled),
    "mutual masked sums": both_ways(by_mask),
    "mutual neighbours": both_ways(lambda k: -tf.math.top_k(-k, 3).values[:, -1:]),
}
COMPARISONS = IN_ONE_TILE | BY_POSITIONS


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_tensor_ties_with_its_own_entries(name, jit):
    rewritten = check(
        lambda x, y: COMPARISONS[name](scores(x, y)),
        X,
        Y,
        memory_limit=18_000 if jit else LIMIT,
        jit_compile=jit,
    )
    assert rewritten.loops


STORED_MASK = tf.Variable(tf.one_hot(LABELS, N))
SPELLED_MASKS = {
    "where": lambda labels, n: tf.where(labels[:, None] == tf.range(n), 1.0, 0.0),
    "complement": lambda labels, n: 1 - tf.cast(labels[:, None] != tf.range(n), tf.float32),
    "product": lambda labels, n: tf.one_hot(labels, n) * tf.cast(labels >= 0, tf.float32)[:, None],
    "band": lambda labels, n: tf.linalg.band_part(tf.ones([n, n]), 0, 0),
    "rows of the identity": lambda labels, n: tf.gather(tf.eye(n), labels),
    "scattered": lambda labels, n: tf.scatter_nd(tf.stack([tf.range(n), labels], 1), tf.ones([n]), [n, n]),
    "union": lambda labels, n: tf.maximum(tf.one_hot(labels, n), tf.one_hot(labels + n, n)),
    "variable": lambda labels, n: STORED_MASK,
}


@pytest.mark.parametrize("name", SPELLED_MASKS)
def test_a_sum_picks_an_entry_however_its_mask_is_spelled(name):
    def ranks(x, y, labels):
        mask = SPELLED_MASKS[name](labels, N)
        return both_ways(lambda k: tf.reduce_sum(k * mask, 1, keepdims=True))(scores(x, y))

    assert check(ranks, X, Y, LABELS, tensor_size_threshold=4_000).loops


PICKS = {
    "one-hot": lambda k, labels, mask: tf.reduce_sum(k * tf.one_hot(labels, 7), 1, keepdims=True),
    "given": lambda k, labels, mask: tf.reduce_sum(k * mask, 1, keepdims=True),
    "one column": lambda k, labels, mask: tf.reduce_sum(k * tf.one_hot(labels[0], 7), 1, keepdims=True),
    "product": lambda k, labels, mask: k @ tf.one_hot(labels[0], 7)[:, None],
}


@pytest.mark.parametrize("name", PICKS)
def test_a_masked_sum_whose_first_tile_has_one_term(name):
    def ranks(x, labels, mask):
        k = tf.sin(x[:, None] * x)
        return count(k >= PICKS[name](k, labels, mask))

    labels = integers(7, 7)
    assert check(ranks, normal(7), labels, tf.one_hot(labels, 7), tensor_size_threshold=21).loops


@pytest.mark.parametrize("name", [name for name in IN_ONE_TILE if "einsum" in name])
def test_an_einsum_is_seen_through_without_simplify(name):
    check(lambda x, y: IN_ONE_TILE[name](scores(x, y)), X, Y, memory_limit=60_000, disable_passes="simplify")


@pytest.mark.parametrize("name", ["diagonal by rows", "diagonal by einsum", "masked sum", "two picks"])
def test_reordering_does_not_compute_an_entry_apart_from_its_matrix(name):
    x, y = normal(N, 128), normal(N, 128, seed=1)
    rewritten = check(lambda x, y: IN_ONE_TILE[name](scores(x, y)), x, x + y / 10)
    assert not rewritten.messages("reorder")


def test_xla_cannot_compute_an_unrolled_distance_once_for_each_reader():
    def first_again(x):
        d = distances(x, x)
        return count(d == d[:, :1])

    rewritten = plan(first_again, normal(24, 3))
    assert rewritten.messages("distances")
    assert "opt-barrier" in rewritten.function.experimental_get_compiler_ir(normal(24, 3))("hlo")
    np.testing.assert_array_equal(rewritten.function(normal(24, 3)), 1)


def test_a_minimum_that_is_both_returned_and_compared_reads_one_copy_of_its_tile():
    def chamfer(x, y):
        d = distances(x, y)
        return tf.reduce_mean(tf.reduce_min(d, 0)) + tf.reduce_mean(tf.reduce_min(d, 1))

    rewritten = check(with_gradients(chamfer), X, Y, memory_limit=LIMIT)
    assert rewritten.loops
    hlo = rewritten.function.experimental_get_compiler_ir(X, Y)("hlo")
    subjects = re.findall(r"opt-barrier\(.*?(%[\w.]+)\)", hlo)
    assert subjects
    for subject in subjects:
        assert re.findall(r"%[\w.]+", hlo).count(subject) == 2  # where it is made, and in its barrier


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "int32", "uint8", "complex64"]
)
def test_the_division_that_stands_in_for_a_barrier_changes_no_value(dtype, monkeypatch):
    def fn(x):
        k = tf.cast(x * 3, dtype)
        return k, k == k[:, :1], k == k[:1]

    monkeypatch.setattr(barriers, "CPU_FUSION_OBEYS_BARRIERS", False)
    odd = [0.0, 0.0, 0.0] if "int" in dtype else [np.inf, -np.inf, np.nan]
    x = tf.constant([[0.0, -0.0, 1 / 3, 0.5, 7.0, *odd]] * 500)
    ours = tf_xopt.function(fn, tensor_size_threshold=1000)
    assert " divide(" in ours.experimental_get_compiler_ir(x)("optimized_hlo")
    for got, want in zip(ours(x), tf.function(fn, jit_compile=True)(x), strict=True):
        assert got.numpy().tobytes() == want.numpy().tobytes()


def test_a_diagonal_that_nothing_can_tell_from_its_matrix_is_still_computed_apart():
    assert check(lambda x, y: diagonal(scores(x, y)) > 0, X, Y).messages("reorder")


def test_a_blend_of_entries_ties_with_none_so_it_binds_nothing():
    def fn(x, y):
        k = scores(x, y)
        return count(k > tf.reduce_mean(k)), tf.norm(k - tf.transpose(k))

    graph = simplify.run(
        imported(fn, X, Y)[1], Context(Options(), backend_for("cpu", True), frozenset(), LIMIT)
    )
    assert marked(graph) is graph
    assert check(fn, X, Y, memory_limit=LIMIT).loops


@pytest.mark.parametrize("name", ["maximum of all", "one row's maximum", "diagonal by rows"])
def test_ties_between_equal_entries_are_kept(name, monkeypatch):
    monkeypatch.undo()
    x, y = (integers(3, N, 5, dtype="float32", seed=seed) for seed in range(2))
    assert check(lambda x, y: COMPARISONS[name](scores(x, y)), x, y, memory_limit=LIMIT, strict=True).loops


def test_a_tensor_that_is_compared_with_its_transpose_is_stored_or_refused():
    def wins(x, y):
        k = scores(x, y)
        return count(k >= tf.transpose(k))

    with pytest.raises(tf_xopt.MemoryLimitError, match="parts of it are compared") as refusal:
        plan(wins, X, Y, memory_limit=LIMIT)
    assert "no rule" not in str(refusal.value)
    check(wins, X, Y, memory_limit=refusal.value.smallest_limit)


def test_a_ranking_loss_in_both_directions_needs_no_stored_mask(jit):
    def loss(x, y):
        k = scores(x, y)
        return tf.reduce_mean(tf.nn.relu(k - diagonal(k)) + tf.nn.relu(k - diagonal(k)[:, None]))

    assert check(with_gradients(loss), X, Y, memory_limit=25_000, jit_compile=jit).loops


def best(k):
    return tf.reduce_sum(tf.reduce_max(k, 0))


def repeated(step):
    return tf.while_loop(lambda i, _: i < 3, lambda i, t: (i + 1, step(t)), (0, 0.0), maximum_iterations=3)[1]


NESTED = {
    "branch": lambda k, x: tf.cond(x[0, 0] < 99, lambda: best(k), lambda: tf.reduce_mean(k)),
    "case": lambda k, x: tf.switch_case(
        tf.cast(x[0, 0] < 99, tf.int32), [lambda: tf.reduce_mean(k), lambda: best(k)]
    ),
    "loop": lambda k, x: repeated(lambda total: total / 2 + best(k)),
}


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize("name", NESTED)
def test_the_gradient_of_a_maximum_in_a_branch_or_loop(name, jit):
    step = with_gradients(lambda x, y: NESTED[name](scores(x, y), x))
    assert check(step, X, Y, tensor_size_threshold=10_000, jit_compile=jit).loops


def shifted(k):
    return tf.nn.relu(k - tf.reduce_min(k)) + k / 8


def capped(k, floor):
    return tf.reduce_sum(tf.minimum(k, tf.maximum(tf.reduce_max(k, 0), floor)))


# The gradient gets both a tensor made from the scores and its maximum from the forward pass.
TWO_SUBJECTS = {
    "branch": lambda k, x: tf.cond(x[0, 0] < 99, lambda: best(shifted(k)), lambda: tf.reduce_mean(k)),
    "loop": lambda k, x: repeated(lambda total: total / 2 + best(shifted(k))),
    "maximum with the state": lambda k, x: repeated(lambda total: capped(shifted(k), tf.tanh(total) - 99)),
}


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize("name", TWO_SUBJECTS)
def test_the_gradient_of_a_branch_or_loop_that_makes_a_second_subject(name, jit):
    step = with_gradients(lambda x, y: TWO_SUBJECTS[name](scores(x, y), x))
    assert check(step, X, Y, tensor_size_threshold=10_000, jit_compile=jit).loops


@pytest.mark.parametrize(("name", "limit"), [("branch", "84MB"), ("case", "84MB"), ("loop", "150MB")])
def test_a_branch_or_loop_needs_no_room_for_the_scores_beside_their_gradient(name, limit):
    """Each of the two takes 42.05 MB."""
    step = with_gradients(lambda x, y: NESTED[name](scores(x, y), x))
    specs = [tf.TensorSpec([3001, 48]), tf.TensorSpec([3503, 48])]
    assert plan(step, *specs, memory_limit=limit).loops


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize("name", ["branch", "loop"])
def test_a_tape_outside_the_function(name):
    def loss(x, y):
        return NESTED[name](scores(x, y), x)

    ours = tf_xopt.function(loss, tensor_size_threshold=10_000, autograph=False)
    assert_close(with_gradients(ours)(X, Y), with_gradients(loss)(X, Y), 1e-4)


def test_a_maximum_that_is_handed_into_a_branch_goes_in_with_its_tensor(jit):
    def fn(x, y):
        k = scores(x, y)
        top = tf.reduce_max(k, 0)
        return tf.cond(x[0, 0] < 99, lambda: count(k == top), lambda: top)

    assert check(fn, X, Y, memory_limit=LIMIT, jit_compile=jit).loops


def test_a_maximum_that_comes_out_of_a_branch_keeps_its_tensor_stored(jit):
    def fn(x, y):
        k = scores(x, y)
        return count(k == tf.cond(x[0, 0] < 99, lambda: tf.reduce_max(k, 0), lambda: tf.reduce_min(k, 0)))

    with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
        plan(fn, X, Y, memory_limit=LIMIT, jit_compile=jit)
    check(fn, X, Y, memory_limit=refusal.value.smallest_limit, jit_compile=jit)


def through_text(x):
    return tf.strings.to_number(tf.strings.as_string(x, precision=12))


def test_a_maximum_is_taken_again_beyond_an_op_that_xla_cannot_take():
    def fn(x, y):
        k = scores(x, y)
        top = tf.reduce_max(k, 0)
        return tf.reduce_sum(tf.where(k == top, through_text(tf.sign(tf.reduce_sum(top))), 0.0), 0)

    rewritten = plan(fn, X, Y, memory_limit=LIMIT)
    np.testing.assert_array_equal(rewritten.function(X, Y), 1)
    assert rewritten.loops
    assert rewritten.messages("partition")


@pytest.mark.parametrize("limit", ["4MB", "5MB", "6MB"])
def test_the_barriers_in_a_tile_do_not_take_a_plan_past_its_limit(limit):
    def fn(x, y):
        k = tf.exp(-distances(x, y))
        top = tf.reduce_max(k, 0)
        return tf.reduce_sum(tf.where(k == top, through_text(tf.sign(tf.reduce_sum(top))), 0.0), 0)

    rewritten = plan(fn, normal(900, 3), normal(20011, 3, seed=1), memory_limit=limit)
    assert np.min(rewritten.function(normal(900, 3), normal(20011, 3, seed=1))) == 1


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize("way", ["text", "variable"])
def test_a_maximum_that_travels_through_an_op_without_a_rule(way):
    held = tf.Variable(tf.zeros([N]))

    def fn(x, y):
        k = scores(x, y)
        top = tf.reduce_max(k, 0)
        return count(k == (through_text(top) if way == "text" else held.assign(top) + 0), 0)

    result = tf_xopt.function(fn, tensor_size_threshold=5_000, memory_limit="400kB")(X, Y)
    np.testing.assert_array_equal(result, 1)


@pytest.mark.filterwarnings("ignore:.*runs as written under a tape")
def test_a_gradient_does_not_compare_a_recomputed_tensor_with_a_saved_maximum():
    held = tf.Variable(tf.zeros([N]))

    def loss(x, y):
        k = scores(x, y)
        return tf.reduce_sum(tf.where(k == held.assign(tf.reduce_max(k, 0)) + 0, k, 0.0))

    with pytest.warns(tf_xopt.XoptWarning):
        got = with_gradients(tf_xopt.function(loss, tensor_size_threshold=5_000))(X, Y)
    assert_close(got, with_gradients(loss)(X, Y), 1e-4)


def test_unknown_sizes():
    def fn(x, y):
        k = scores(x, y)
        return count(k == tf.reduce_max(k, 0)), count(k == tf.reduce_max(k))

    specs = [tf.TensorSpec([None, 5])] * 2
    ours = tf_xopt.function(fn, input_signature=specs, max_unknown_dim=N, memory_limit=LIMIT)
    assert_close(ours.get_concrete_function()(X, Y[:100]), fn(X, Y[:100]))


def test_the_verifier_stops_any_pass_that_computes_a_subject_twice(monkeypatch):
    def recomputing(graph, context):
        """Gives each maximum its own copy of all that it comes from."""
        rewriter = Rewriter(graph)

        def again(value: Value):
            operands = value.node.inputs
            return rewriter.copy(value.node, list(map(again, operands))).output if operands else value

        return rewriter.run(
            lambda node, x: rewriter.copy(node, [again(x[0]), x[1]]) if node.op == "Max" else None
        )

    monkeypatch.setattr("tf_xopt.passes.reorder.run", recomputing)
    with pytest.raises(MalformedGraphError, match="two computations of one value"):
        plan(lambda x, y: COMPARISONS["maximum of all"](scores(x, y)), X, Y)
