import functools
import itertools
import operator

import numpy as np
import pytest
import tensorflow as tf
from harness import check, convert, integers, normal, plan
from stored_gradients import assert_same_gradients

A, B, V = normal(40, 40), normal(40, 40, seed=1), normal(40, 1)
ADJOINT = tf.linalg.adjoint


def product(matrices):
    return functools.reduce(operator.matmul, matrices)


def every_cost(dims):
    """The flops of each bracketing. With nothing to sum, a product takes no additions."""
    if len(dims) == 2:
        yield 0
    for k in range(1, len(dims) - 1):
        last = dims[0] * dims[k] * dims[-1] * (2 if dims[k] > 1 else 1)
        yield from (last + a + b for a in every_cost(dims[: k + 1]) for b in every_cost(dims[k:]))


@pytest.mark.parametrize("seed", range(30))
def test_a_chain_gets_the_best_of_all_orders(seed):
    rng = np.random.default_rng(seed)
    dims = rng.choice([2, 3, 7, 7, 20, 50, 90, *[1] * (seed % 2)], rng.integers(4, 10)).tolist()
    flipped = rng.random(len(dims)) < 0.3
    matrices = [
        normal(*(shape[::-1] if f else shape), seed=i)
        for i, (shape, f) in enumerate(zip(itertools.pairwise(dims), flipped))
    ]
    rewritten = check(
        lambda *ms: product([tf.transpose(m) if f else m for m, f in zip(ms, flipped)]),
        *matrices,
        fast_math=True,
    )
    best = min(every_cost(dims))
    assert rewritten.flops <= best if 1 in dims else rewritten.flops == best


def test_72_matrices_get_the_textbook_cost():
    dims = np.random.default_rng(0).integers(2, 5000, 73).tolist()

    @functools.cache
    def best(i, j):
        splits = (best(i, k) + best(k, j) + 2 * dims[i] * dims[k] * dims[j] for k in range(i + 1, j))
        return min(splits, default=0)

    specs = [tf.TensorSpec(shape) for shape in itertools.pairwise(dims)]
    assert plan(lambda *ms: product(ms), *specs, disable_passes="split", fast_math=True).flops == best(0, 72)


CHEAPER = {
    "repeated operand": lambda a, b, v: a @ b @ a @ v,
    "transposes": lambda a, b, v: tf.transpose(tf.matmul(a, b, transpose_a=True)) @ v,
    "adjoints": lambda a, b, v: tf.matmul(ADJOINT(a @ ADJOINT(b)), tf.math.conj(a @ b), adjoint_a=True) @ v,
    "vector on the left": lambda a, b, v: tf.linalg.matvec(a @ b, v[:, 0], transpose_a=True),
    "einsum": lambda a, b, v: tf.einsum("ij,ik->jk", tf.einsum("ki,kj->ij", a, b), v),
    "scalars": lambda a, b, v: -(2 * (a @ b) / v[0, 0]) @ v,
    "row and column scaling": lambda a, b, v: ((a @ b) * v / tf.transpose(v * v + 1)) @ v,
    "diagonal matrix": lambda a, b, v: a @ tf.linalg.diag(v[:, 0]) @ b @ v,
    "sum": lambda a, b, v: tf.reduce_sum(a @ b, 0),
    "mean": lambda a, b, v: tf.reduce_mean(a @ b, keepdims=True),
    "sum of a broadcast": lambda a, b, v: tf.reduce_sum(tf.broadcast_to(a @ b, [3, 40, 40]), [0, 1]),
    "diagonal": lambda a, b, v: tf.linalg.diag_part(a @ b),
    "trace": lambda a, b, v: tf.linalg.trace(a @ b),
    "trace with a factor's diagonal": lambda a, b, v: tf.linalg.trace(tf.linalg.diag(v[:, 0]) @ a),
    "outer product": lambda a, b, v: a @ (v @ tf.transpose(v)) @ b,
    "elementwise product": lambda a, b, v: tf.reduce_sum((v * tf.transpose(v)) @ a * b),
    "broadcast batches": lambda a, b, v: tf.stack([a, b])[:, None] @ tf.stack([b, a, b]) @ v,
    "shared product": lambda a, b, v: [(p := a @ b) @ v, tf.transpose(v) @ p],
    "shared product under a shared scaling": lambda a, b, v: [
        (q := 3 * (p := a @ b)) @ v,
        q @ -v,
        p @ (v + 1),
    ],
    "inside a loop": lambda a, b, v: tf.while_loop(
        lambda i, _: i < 2, lambda i, u: (i + 1, a @ b @ u), (0, v)
    )[1],
}


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("name", CHEAPER)
def test_a_cheaper_order_is_found(name, dtype, jit):
    args = [normal(*x.shape, dtype=dtype, seed=i) for i, x in enumerate((A, B, V))]
    rewritten = check(CHEAPER[name], *args, jit_compile=jit)
    assert rewritten.messages("reorder")
    assert 3 * rewritten.flops < rewritten.report["flops_before"]


AS_WRITTEN = {
    "already best": lambda a, b, v: a @ (b @ v),
    "a nonlinearity between": lambda a, b, v: tf.tanh(a @ b) @ v,
    "a product that is returned too": lambda a, b, v: [p := a @ b, p @ v],
    "a product that is squared": lambda a, b, v: (p := a @ b) @ p,
    "a sum of squares": lambda a, b, v: tf.reduce_sum((p := a @ v @ tf.transpose(v)) * p),
    "a product that many read": lambda a, b, v: [p @ m for p in [a @ b] for m in (a, b, a + b)],
    "an offset diagonal": lambda a, b, v: tf.linalg.diag_part(a @ b, k=1),
    "a padded diagonal matrix": lambda a, b, v: tf.linalg.diag(v[:, 0], padding_value=1.0) @ v,
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_what_cannot_gain_is_left_alone(name):
    rewritten = check(AS_WRITTEN[name], A, B, V)
    assert not rewritten.messages("reorder")
    assert rewritten.flops == rewritten.report["flops_before"]


def test_a_kept_product_is_still_bypassed_where_that_is_cheaper():
    rewritten = check(lambda v, a: [p := v @ tf.transpose(v), p @ a], V, A)
    assert 10 * rewritten.flops < rewritten.report["flops_before"]


def test_memory_breaks_a_tie():
    def by_broadcasting(a, b):
        return tf.reduce_sum(a[:, :, None] * b[None], 1)

    assert convert(by_broadcasting, A, B) == {"MatMul": 1}


def test_integers_are_exact():
    rewritten = check(lambda a, b, v: a @ b @ v, *(integers(2**20, *x.shape) for x in (A, B, V)))
    assert rewritten.messages("reorder")


def test_half_precision_keeps_its_intermediates_in_float32():
    a, b, v = (
        tf.fill(shape, tf.constant(x, "float16"))
        for shape, x in [((40, 40), 1e-3), ((40, 40), 100), ((40, 1), 100)]
    )
    # b @ v is 400,000, which float16 cannot hold.
    assert check(lambda a, b, v: a @ b @ v, a, b, v).messages("reorder")


def test_a_chain_longer_than_the_search_takes_is_ordered_in_pieces():
    def fn(a, v):
        return functools.reduce(tf.matmul, [*(a + i / 1000 for i in range(140)), v])

    rewritten = check(fn, tf.eye(8, dtype="float64") / 2, normal(8, 1, dtype="float64"), fast_math=True)
    assert rewritten.flops < rewritten.report["flops_before"] / 2


def test_the_lesser_optimiser_only_flips_three_factors():
    def fn(a, b, v):
        return a @ b @ a @ b @ v

    flipped, whole = check(fn, A, B, V, disable_passes="mco"), check(fn, A, B, V)
    assert whole.flops < flipped.flops < flipped.report["flops_before"]


def positive(*shape, size=1.0, dtype="float32", seed=0):
    """Entries between `size` and twice that, so that sums do not cancel."""
    return tf.cast(size * np.random.default_rng([seed, *shape]).uniform(1, 2, shape), dtype)


def check_in_range(fn, *args, **options):
    """Asserts that the written program gives normal numbers, and the rewritten one the same."""
    want = np.asarray(tf.function(fn, jit_compile=options.get("jit_compile", True))(*args))
    assert np.all(np.isfinite(want)) and np.all(want != 0)
    rewritten = plan(fn, *args, **options)
    rtol = {"bfloat16": 3e-2, "float64": 1e-12}.get(want.dtype.name, 2e-5)
    np.testing.assert_allclose(
        *(np.asarray(x).astype(complex) for x in (rewritten.function(*args), want)), rtol
    )
    return rewritten


def row_sums(k):
    return tf.reduce_sum(k, 1, keepdims=True)


NORMALISED = {
    "divided": lambda k, v: (k / row_sums(k)) @ v,
    "times a reciprocal": lambda k, v: (k * (1 / row_sums(k))) @ v,
    "by a diagonal matrix": lambda k, v: tf.linalg.diag(1 / tf.reduce_sum(k, 1)) @ k @ v,
    "by a scalar": lambda k, v: (k / k[0, 0]) @ v,
    "by two scalars": lambda k, v: (k / tf.sqrt(k[0, 0]) / tf.sqrt(k[0, 1])) @ v,
    "before a sum": lambda k, v: tf.reduce_sum(k / row_sums(k) * tf.transpose(v), 1),
    "before a chain": lambda k, v: (k / row_sums(k)) @ (k / k[0, 0] + 1) @ v,
    "after a product": lambda k, v: ((k @ (k / k[0, 0] + 1)) / row_sums(k)) @ v,
}


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float32", 1e-30), ("float64", 1e250)])
@pytest.mark.parametrize("name", NORMALISED)
def test_a_normalised_factor_stays_in_range(name, dtype, size):
    k, v = positive(100, 100, size=size, dtype=dtype), positive(100, 1, size=size**0.5, dtype=dtype)
    check_in_range(NORMALISED[name], k, v)


def test_only_fast_math_moves_a_divisor_behind_a_product():
    fn = NORMALISED["divided"]
    assert not check(fn, tf.exp(A), V).messages("reorder")
    assert check(fn, tf.exp(A), V, fast_math=True).messages("reorder")


@pytest.mark.parametrize(
    ("fn", "sizes"),
    [
        (lambda a, b, v: tf.reduce_mean(a, 0, keepdims=True) @ b, (1e18, 1e17, 1)),
        (lambda a, b, v: tf.reduce_mean(a @ b, 0), (1e37, 1e-30, 1)),
        (lambda a, b, v: v[0, 0] * (v[1, 0] * (a @ b)), (1e-17, 1e-17, 1e25)),
        (lambda a, b, v: (a * v[0, 0]) @ (b * v[1, 0]), (1e30, 1e30, 1e-30)),
        (lambda a, b, v: tf.reduce_sum((a @ b) * v, 0), (1e-30, 1e30, 1e-20)),
    ],
    ids=["mean before", "mean after", "two scalars", "tiny scales", "weighted sum"],
)
def test_scalars_and_means_stay_in_range(fn, sizes):
    shapes = (40, 40), (40, 40), (40, 1)
    check_in_range(fn, *(positive(*s, size=n, seed=i) for i, (s, n) in enumerate(zip(shapes, sizes))))


def test_a_huge_divisor_is_not_inverted():
    a, v, s = positive(40, 40, size=1e30), positive(40, 1), positive(40, 1, size=1e38)
    check_in_range(lambda a, v, s: (a / s) @ v, a, v, s, jit_compile=False)


@pytest.mark.parametrize("n", [150, 300], ids=["small", "large"])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", 1e25), ("float32", 1e-25), ("bfloat16", 1e25), ("complex64", 1e25), ("float64", 1e-200)],
)
def test_a_reassociated_chain_stays_in_range(n, dtype, size, jit):
    a, b = positive(n, n, size=1 / size, dtype=dtype), positive(n, n, size=size, dtype=dtype, seed=1)
    v = positive(n, 1, size=size, dtype=dtype)
    rewritten = check_in_range(lambda a, b, v: a @ b @ v, a, b, v, jit_compile=jit)
    assert 10 * rewritten.flops < rewritten.report["flops_before"]


@pytest.mark.parametrize(
    "sizes", [(1e-10, 1e-25, 1e30, 1e30), (1e3, 1e25, 1e-30, 1e-30), (1, 1e-35, 1e30, 1e30)]
)
def test_exponents_add_up_along_a_chain(sizes, jit):
    shapes = (300, 300), (300, 300), (300, 300), (300, 1)
    args = [positive(*shape, size=size) for shape, size in zip(shapes, sizes)]
    assert check_in_range(lambda *ms: product(ms), *args, jit_compile=jit).messages("reorder")


def test_a_result_takes_an_exponent_beyond_the_range_of_its_type(jit):
    args = [positive(300, 300, size=1e-30), positive(300, 300, size=1e30), positive(300, 1, size=1e30)]
    assert check_in_range(lambda *ms: product(ms), *args, jit_compile=jit).messages("reorder")


def test_an_operand_is_scaled_before_its_own_sum(jit):
    def fn(a, b):
        return tf.reduce_sum(a @ b, -1)

    a, b = positive(1000, 100, size=1e-10), positive(100, 100, size=1e37)
    assert check_in_range(fn, a, b, jit_compile=jit).messages("reorder")


def test_scaling_keeps_small_entries_beside_large_ones(jit):
    eye, v = tf.eye(300), tf.constant(np.logspace(-30, 30, 300, dtype=np.float32)[:, None])
    assert check_in_range(lambda a, b, v: a @ b @ v, eye, 2 * eye, v, jit_compile=jit).messages("reorder")


@pytest.mark.parametrize("entry", [0, np.inf, np.nan])
def test_scaling_passes_over_what_has_no_exponent(entry):
    a, v = positive(300, 300), positive(300, 2).numpy()
    v[:, 0] = entry
    v[:, 1] *= entry == 0 or 1e20
    assert check(lambda a, v: a @ a @ v, a, v).messages("reorder")


def test_a_scaled_chain_is_still_cut_into_tiles():
    def fn(x, w, v):
        return tf.exp(-tf.abs(x - tf.transpose(x))) * 1e-25 @ w @ v

    args = normal(1000, 1), positive(1000, 200, size=1e25), positive(200, 1, size=1e25)
    rewritten = check_in_range(fn, *args, memory_limit="1MB")
    assert rewritten.messages("reorder") and rewritten.loops


def test_a_stored_scaled_chain_can_be_differentiated():
    def fn(a, v):
        return a @ a @ v

    args = positive(300, 300), positive(300, 1, size=1e10)
    assert_same_gradients(fn, args, "reorder")


@pytest.mark.parametrize("equation", ["ij,i->i", "ij,j->i", "ij,i->j", "ii,j->j", "ij,k->ik"])
def test_indices_of_one_extent_are_kept_apart(equation):
    rewritten = check(lambda a, b, v: tf.einsum(equation, a @ b, v[:, 0]), A, B, V, fast_math=True)
    assert rewritten.messages("reorder")
