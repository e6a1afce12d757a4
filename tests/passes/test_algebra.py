import itertools

import numpy as np
import pytest
import tensorflow as tf
from harness import check, integers, normal, plan, with_gradients

import tf_xopt
from tf_xopt.passes.algebra.regrouping import regrouped

T = tf.transpose
N = 24
A, B, C, D = (normal(N, N, seed=seed) for seed in range(4))
U, V, X = normal(N, 2), normal(2, N), normal(N, 1)
BATCH, SEQUENCE = normal(3, N, N), normal(3, 12, N)


def assert_moved(rewritten, words, most_share):
    assert any(words in message for message in rewritten.messages("algebra"))
    assert rewritten.flops <= most_share * rewritten.report["flops_before"]


FACTORED = {
    "left": (lambda a, b, c: a @ b + a @ c, A, B, C),
    "right": (lambda a, b, c: b @ a - c @ a, A, B, C),
    "three terms": (lambda a, b, c: tf.add_n([a @ b, c, a @ c, -a @ a]), A, B, C),
    "transposed": (lambda a, b, c: a @ b - T(T(c) @ T(a)), A, B, C),
    "einsum": (lambda a, b, c: tf.einsum("bik,kj->bij", a, b) + tf.einsum("jk,bik->bij", c, a), BATCH, B, C),
    "both sides": (lambda a, b, c: a @ b @ T(a) + a @ c @ T(a), A, B, C),
    "inside a chain": (lambda a, b, c, d: a @ b @ c + a @ d, *(normal(96, 96, seed=i) for i in range(4))),
    "scaled": (lambda a, b, c, s: 2 * a @ b - (a @ c) / s, *(normal(96, 96, seed=i) for i in range(3)), 3.0),
    "integers": (lambda a, b, c: a @ b - a @ c, *(integers(99, N, N, seed=i) for i in range(3))),
    "complex": (
        lambda a, b, c: tf.matmul(a, b, adjoint_a=True) + tf.math.conj(T(a)) @ c,
        *(normal(64, 64, dtype="complex64", seed=i) for i in range(3)),
    ),
    "half": (lambda a, b, c: a @ b + a @ c, *(tf.cast(x, "float16") for x in (A, B, C))),
    "terms that cancel": (lambda a, b, c: a @ b - a @ c, A, B, B + 1e-4 * C),
}


@pytest.mark.parametrize("case", FACTORED)
def test_common_factors_are_taken_out(case, eager):
    fn, *args = FACTORED[case]
    assert_moved(check(fn, *map(tf.convert_to_tensor, args)), "common factor", 0.8)


@pytest.mark.parametrize("jit_compile", [True, False])
@pytest.mark.parametrize(
    "fn", [lambda a, b, c: a @ b + a @ c, lambda a, b, c: tf.einsum("ij->i", (a @ b - a @ c) * 1e-30)]
)
def test_a_factored_sum_stays_in_range(fn, jit_compile, eager):
    rewritten = check(fn, A * 1e-6, tf.sign(B) * 3e38, tf.sign(C) * 3e38, jit_compile=jit_compile)
    assert rewritten.messages("algebra")


MULTIPLIED_OUT = {
    "gram": (lambda a, h, x: (a - T(h) @ h) @ x, A, B, X),
    "from the left": (lambda a, h, x: T(x) @ T(a + 2 * h @ a), A, B, X),
    "identity": (lambda u, v, x: (tf.eye(N) - u @ v) @ x, U, V, X),
    "centring": (lambda b: (tf.eye(N) - 1 / N) @ b, B),
    "batch": (lambda w, u, v, x: (w + u @ v) @ x, BATCH, U, V, X),
    "trace": (lambda a, b, c: tf.linalg.trace(a - b @ c), A, B, C),
    "gradients": (with_gradients(lambda x, u, v: tf.reduce_sum(tf.tanh(x @ (A + u @ v)))), T(X), U, V),
}


@pytest.mark.parametrize("case", MULTIPLIED_OUT)
def test_sums_with_products_are_multiplied_out(case, eager):
    assert_moved(check(*MULTIPLIED_OUT[case]), "multiplied out", 0.7)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(
    "fn",
    [lambda a, u, v, x: (a - u @ v) @ x, lambda a, u, v, x: -T(T(x) @ T(a - u @ v)) / 2**20],
    ids=["plain", "scaled"],
)
def test_terms_cancel_before_they_could_overflow(fn, dtype, jit, eager):
    """All of these are whole numbers times powers of two, and `a @ x` passes 2¹²⁸."""
    u, v, step = (tf.cast(integers(4, *shape) + 8, dtype) for shape in ((N, 2), (2, N), (N, N)))
    x = tf.cast(integers(2, N, 1) + 1, dtype) * 2.0**58
    rewritten = check(fn, (u @ v + step / 8) * 2.0**60, u * 2.0**60, v, x, jit_compile=jit)
    assert_moved(rewritten, "multiplied out", np.inf)


def test_a_diagonal_matrix_may_be_shared_with_its_scaling(eager):
    def fn(a, b, d):
        scales = tf.eye(N) * d
        return tf.reduce_sum(T(a) @ (scales @ a), 1), tf.cumsum(tf.nn.log_softmax(scales @ b / 2), 0)[-1]

    assert check(fn, A, B, X[:, 0]).messages("reorder")


EMPTY_PARTS = {
    "slice": lambda p: p[:, 4:4],
    "reversed slice": lambda p: p[2:9:-1],
    "gather": lambda p: tf.gather(p, tf.zeros([0], tf.int32)),
    "beside a row": lambda p: tf.concat([p[9:9], p[:1]], 0),
    "padded": lambda p: tf.pad(p[3:3], [[5, 19], [0, 0]]) @ p,
    "of a mask": lambda p: (p * tf.linalg.band_part(tf.ones_like(p), -1, 0))[:0] @ p,
}


@pytest.mark.parametrize("threshold", [None, 800])
@pytest.mark.parametrize("case", EMPTY_PARTS)
def test_a_part_may_be_empty(case, threshold, jit, eager):
    def fn(a, b):
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            part = EMPTY_PARTS[case](tf.tanh(a @ b) @ C)
        return part, *map(tf.convert_to_tensor, tape.gradient(part, [a, b]))

    check(fn, A / 9, B, jit_compile=jit, tensor_size_threshold=threshold)


ONES = tf.ones([N, 1])
LEFT_AS_WRITTEN = {
    "mean": (lambda a, x: (a - tf.reduce_mean(a, 0)) @ x, A + 1e4, X),
    "mean by ones": (lambda a, m, x: (a - tf.ones([N, 1]) @ m) @ x, A + 1e4, T(ONES) * 1e4, X),
    "weighted mean": (lambda a, w, x: (a - T(w) @ a) @ x, A + 1e4, ONES / N, X),
    "masked mean": (lambda a, m, on, x: (a - m * on) @ x, A + 1e4, T(ONES) * 1e4, T(ONES), X),
    "centres": (lambda a, i, m, x: (a - tf.one_hot(i, 2) @ m) @ x, A + 1e4, integers(2, N), V + 1e4, X),
    "near equals": (lambda a, b, x: (a - 2 * b) @ x, A, A / 2 + 1e-5 * B, X),
    "shift": (lambda a, x: (a - 3 * tf.eye(N)) @ x, 3 * tf.eye(N) + 1e-5 * A, X),
    "all but oneself": (lambda b: (1 - tf.eye(N)) @ b, B + 1e6 * tf.eye(N)),
    "sum that is returned": (lambda a, b, x: [s := a - b @ b, s @ x], A, B, X),
    "terms that are returned": (lambda a, b, c: [p := a @ b, q := a @ c, p + q], A, B, C),
    "one product behind a view": (lambda a, b, c: [(p := T(a @ b)) @ c, c @ p], A, B, C),
    "no common factor": (lambda a, b, c: a @ b + c @ a, A, B, C),
    "conjugate": (
        lambda a, b, c: a @ b + tf.math.conj(a) @ c,
        *(normal(N, N, dtype="complex64", seed=i) for i in range(3)),
    ),
    "most of the rows": (lambda a, b: (a @ b)[1:], A, B),
    "slice and whole": (lambda a, b: [p := a @ b, p[0]], A, B),
    "uneven once flattened": (lambda h, w: tf.tensordot(h, w, 1)[:, -2:], SEQUENCE, A),
    "two computed positions": (lambda a, b, i: (a @ b)[i, i + 1], A, B, integers(12)),
    "compared at a computed place": (
        lambda a, b, i: (p := tf.exp(a @ b))[i] > p[:, i],
        A / 9,
        B,
        integers(9),
    ),
    "slice of a scan": (lambda a: tf.cumsum(a)[-1], A),
    "compared with its entry": (lambda a, b: (p := tf.exp(a @ b))[0, :2] > p[0, 1], A / 9, B),
}


@pytest.mark.parametrize("case", LEFT_AS_WRITTEN)
def test_what_could_cancel_or_gains_nothing_is_left(case, eager):
    assert not check(*LEFT_AS_WRITTEN[case]).messages("algebra")


WIDE = [normal(96, 96, seed=seed) for seed in range(4)]
SHARED = {
    "transposed": (lambda a, b: T(T(a) @ b) @ T(a) @ b, A, B),
    "written twice": (lambda a, b: [tf.sin(a @ b), tf.cos(T(b) @ T(a))], A, B),
    "never formed": (lambda a, b, x, y: [x @ a @ b, y @ a @ b], *WIDE),
    "out of range": (
        lambda a, b, x, y: [x @ a @ b, y @ a @ b],
        *(w * s for w, s in zip(WIDE, [1e25, 1e25, 1e-25, 1e-25])),
    ),
}


@pytest.mark.parametrize("case", SHARED)
def test_sub_chains_are_shared(case, eager):
    assert_moved(check(*SHARED[case], disable_passes="symmetry"), "shared", 0.85)


def layer(h, w):
    h = h - tf.reduce_mean(h, -1, keepdims=True)
    return tf.nn.softmax(tf.nn.bias_add(h @ w, w[0]) + h)


SLICED = {
    "entry": (lambda a, b: (a @ b)[2, 3], A, B),
    "strides": (lambda a, b: tf.tanh(a @ b)[::-3, 1::4], A, B),
    "two corners": (lambda a, b: (p := a @ b)[:2, :2] + p[-2:, -2:], A, B),
    "overlap": (lambda a, b: (p := tf.sin(a @ b))[1:5] - p[2:6], A, B),
    "last position": (lambda h, w: layer(layer(h, w), w)[:, -1], SEQUENCE, A),
    "flattened layers": (lambda h, w: tf.tensordot(tf.tanh(tf.tensordot(h, w, 1)), w, 1)[:, -1], SEQUENCE, A),
    "heads": (lambda h, w: tf.reshape(h @ w, [3, 12, 4, 6])[1:, :, 2], SEQUENCE, A),
    "computed position": (lambda h, w, i: layer(h, w)[:, i - 12], SEQUENCE, A, integers(12)),
    "after an ellipsis": (lambda h, w, i: (h @ w)[..., i, :], SEQUENCE, A, integers(12, dtype="int64")),
    "computed window": (lambda a, b, i: tf.slice(a @ b, [0, i], [-1, 3]), A, B, integers(12)),
    "joined": (lambda a, b: tf.pad(tf.concat([a @ b, b @ a], 0), [[2, 0], [1, 1]])[N - 1 : N + 4], A, B),
    "band": (lambda a, b: tf.linalg.band_part(a @ b, 2, 0)[5:8], A, B),
    "gather": (lambda a, b, i: tf.gather(tf.sin(a @ b), i, axis=1), A, B, integers(N, 2, 2)),
    "own lengths": (lambda h, w, i: tf.gather(layer(h, w), i, batch_dims=1), SEQUENCE, A, integers(12, 3)),
    "gradients": (with_gradients(lambda h, w: tf.reduce_sum(layer(h, w)[:, -1] ** 2)), SEQUENCE, A),
}


@pytest.mark.parametrize("jit_compile", [True, False])
@pytest.mark.parametrize("case", SLICED)
def test_only_the_entries_that_are_read_are_computed(case, jit_compile, eager):
    assert_moved(check(*SLICED[case], jit_compile=jit_compile), "only the entries", 0.4)


def test_a_bad_index_does_what_it_does_in_stock(eager):
    fn, args = (lambda a, b, i: tf.gather(a @ b, i)), (A, B, tf.constant([1, N + 5]))
    assert check(fn, *args).messages("algebra")
    with pytest.raises(tf.errors.InvalidArgumentError):
        plan(fn, *args, jit_compile=False).function(*args)


@pytest.mark.parametrize("take", [lambda x, i: x[i], lambda x, i: tf.slice(x, [i, 0], [2, N])])
def test_a_bad_start_is_an_error_as_in_stock(take, jit, eager):
    args = A, B, tf.constant(N + 5)
    rewritten = plan(lambda a, b, i: take(a @ b, i), *args, jit_compile=jit)
    assert rewritten.messages("algebra")
    with pytest.raises(tf.errors.InvalidArgumentError):
        rewritten.function(*args)


@pytest.mark.parametrize(("lengths", "others"), [([4, 6], [24]), ([24], [2, 3, 4]), ([4, 6], [3, 8])])
def test_runs_are_found_again_after_a_reshape(lengths, others):
    def by_entries(lengths):
        runs = [
            {range(n)[a:b:s] for a, b, s in itertools.product(range(n + 1), repeat=3) if a < b and s}
            for n in lengths
        ]
        numbers = np.arange(24).reshape(lengths)
        return {tuple(numbers[np.ix_(*box)].flat): list(box) for box in itertools.product(*runs)}

    expected = by_entries(others)
    for entries, runs in by_entries(lengths).items():
        found = regrouped(runs, lengths, others)
        assert found == expected.get(entries) or (found is None and min(map(len, (lengths, others))) > 1)


def test_padding_is_not_multiplied(eager):
    def fn(a, b):
        return tf.concat([tf.zeros([N, 2 * N]), a], 1) @ tf.concat([b, b * 2, b * 3], 0), tf.pad(
            a, [[0, 50], [0, 0]]
        ) @ b

    assert_moved(check(fn, A, B), "skipped the zeros", 0.4)


def test_moves_need_a_clear_gain_in_time():
    def fn(a, b, c):
        return a @ b + a @ c

    def specs(n):
        return [tf.TensorSpec([n, n])] * 3

    assert not plan(fn, *specs(16)).messages("algebra")
    assert plan(fn, *specs(2000)).messages("algebra")
    assert not plan(fn, *specs(2000), disable_passes="reorder").messages("algebra")
    assert not plan(fn, *specs(2000), disable_passes="algebra").messages("algebra")


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, h, x: (a - T(h) @ h) @ x,
        lambda a, h, x: (a + x * T(x)) @ x,
        lambda a, h, x: (a @ h)[2, 2] * x,
    ],
)
def test_what_is_not_computed_takes_no_memory(fn):
    square = tf.TensorSpec([30_000, 30_000])
    rewritten = plan(fn, square, square, tf.TensorSpec([30_000, 1]), memory_limit="16MB")
    assert_moved(rewritten, "", 0.8)
    assert rewritten.flops < 1e10


def test_an_open_batch_is_no_obstacle(eager):
    def fn(h, a, b):
        return (h @ a + h @ b)[:, -1]

    specs = [tf.TensorSpec([None, 12, N]), *[tf.TensorSpec([N, N])] * 2]
    function = tf_xopt.function(fn, input_signature=specs, max_unknown_dim=8, autograph=False)
    assert "[algebra]" in str(function.explain(*specs))
    np.testing.assert_allclose(function(SEQUENCE, A, B), fn(SEQUENCE, A, B), atol=1e-4)
