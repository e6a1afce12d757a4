import numpy as np
import pytest
import tensorflow as tf
from forcing import always_rewritten
from harness import check, convert, integers, normal

import tf_xopt

X = normal(4, 6, 5)
ALONE = {"enable_passes_only": "simplify"}

CASES = {
    "shape arithmetic": (lambda x: tf.reshape(x, [tf.shape(x)[0] * tf.shape(x)[1], -1]), {"Reshape": 1}),
    "duplicates": (lambda x: tf.exp(x) + tf.exp(x), {"Exp": 1, "AddV2": 1}),
    "dead nodes": (lambda x: [tf.exp(x), tf.sin(x)][1], {"Sin": 1}),
    "reshapes that cancel": (lambda x: tf.reshape(tf.reshape(x, [-1]), x.shape), {}),
    "new axes": (lambda x: tf.squeeze(x[:, None, ..., None]), {}),
    "transposes that cancel": (lambda x: tf.transpose(tf.transpose(x, [1, 2, 0]), [2, 0, 1]), {}),
    "transposes that do not": (
        lambda x: tf.transpose(tf.transpose(x, [1, 2, 0]), [1, 2, 0]),
        {"Transpose": 1},
    ),
    "transpose of a unit axis": (lambda x: tf.transpose(x[None], [1, 0, 2, 3]), {"Reshape": 1}),
    "idle broadcast": (lambda x: tf.broadcast_to(x, x.shape), {}),
    "fill": (lambda x: x + tf.fill(x.shape, x[0, 0, 0]), {"Slice": 1, "Reshape": 1, "AddV2": 1}),
    "tile of a unit axis": (lambda x: x - tf.tile(x[:1], [4, 1, 1]), {"Slice": 1, "Sub": 1}),
    "tile of a longer axis": (lambda x: x - tf.tile(x[:2], [2, 1, 1]), {"Slice": 1, "Tile": 1, "Sub": 1}),
    "lossless casts": (lambda x: tf.cast(tf.cast(x, "float64"), "float32"), {}),
    "lossy casts": (lambda x: tf.cast(tf.cast(x, "float16"), "float32"), {"Cast": 2}),
    "casts through integers": (lambda x: tf.cast(tf.cast(x, "int64"), "float32"), {"Cast": 2}),
    "units": (lambda x: (x * tf.ones_like(x) / 1) ** 1, {}),
    "square": (lambda x: x**2, {"Square": 1}),
    "zero, which would hide NaN": (lambda x: x * 0, {"Mul": 1}),
    "sum over a unit axis": (lambda x: tf.reduce_sum(x[None], 0), {}),
    "einsum that transposes": (lambda x: tf.einsum("ijk->kij", x), {"Transpose": 1}),
    "einsum that sums": (lambda x: tf.einsum("...jk->k...", x), {"Sum": 1, "Transpose": 1}),
    "einsum of a diagonal": (
        lambda x: tf.einsum("iji->ji", x[:, :, :4]),
        {"Slice": 1, "Transpose": 1, "MatrixDiagPart": 1},
    ),
    "einsum of a cube's trace": (
        lambda x: tf.einsum("iii->", x[:, :4, :4]),
        {"Slice": 1, "Transpose": 1, "MatrixDiagPart": 2, "Sum": 1},
    ),
    "einsum of two operands": (lambda x: tf.einsum("ijk,ilk->ijl", x, x), {"Einsum": 1}),
    "branch on a shape": (lambda x: tf.cond(tf.size(x) > 9, lambda: tf.exp(x), lambda: x), {"Exp": 1}),
    "nested call": (lambda x: tf.function(tf.exp)(x) * tf.exp(x), {"Exp": 1, "Mul": 1}),
    "transposes into a product": (
        lambda x: tf.matmul(tf.transpose(x, [0, 2, 1]), tf.transpose(x, [0, 2, 1]), adjoint_b=True),
        {"BatchMatMulV2": 1},
    ),
    "transpose of a batch axis": (
        lambda x: tf.transpose(x[:, :4], [1, 0, 2]) @ x[:, :5],
        {"Slice": 2, "Transpose": 1, "BatchMatMulV2": 1},
    ),
    "gradient stop": (lambda x: tf.stop_gradient(x), {"StopGradient": 1}),
}


@pytest.mark.parametrize("name", CASES)
def test_ops_that_remain(name):
    fn, ops = CASES[name]
    assert convert(fn, X, **ALONE) == ops


def test_conjugates_cancel_only_in_pairs():
    z = normal(3, 4, dtype="complex64")
    assert convert(lambda z: tf.linalg.adjoint(tf.linalg.adjoint(z)), z, **ALONE) == {}
    assert convert(lambda z: tf.transpose(tf.linalg.adjoint(z)), z, **ALONE) == {"Conj": 1}


def test_a_product_takes_in_no_transpose_as_an_adjoint():
    z = normal(2, 3, 3, dtype="complex64")
    assert convert(lambda z: tf.linalg.matrix_transpose(z) @ z, z, **ALONE)["Transpose"] == 1


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum_of_ones_is_a_count(exclusive, reverse):
    def counted(term):
        return lambda x: x * tf.cumsum(term * tf.ones_like(x), 1, exclusive, reverse)

    assert "Cumsum" not in convert(counted(1), X, **ALONE)
    assert "Cumsum" in convert(lambda x: counted(x[0, 0, 0])(x), X, **ALONE)


def test_narrowing_integer_casts_stay():
    ints = integers(1000, 9) - 500
    assert convert(lambda i: tf.cast(tf.cast(i, "uint32"), "int32"), ints, **ALONE) == {"Cast": 2}


def test_random_draws_are_not_merged(jit):
    def difference(a, v):
        return tf.random.normal([9]) - tf.random.normal([9]), a @ a @ v

    assert np.all(tf_xopt.function(difference, jit_compile=jit)(normal(9, 9), normal(9, 1))[0].numpy() != 0)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("direction", ["ASCENDING", "DESCENDING"])
@pytest.mark.parametrize("part", [np.s_[:3], np.s_[-4:], np.s_[1:6:2], np.s_[:-4:-1], 0, -1], ids=str)
def test_a_sliced_sort_is_a_selection(part, direction, dtype, jit):
    def fn(x):
        return tf.sort(x, 1, direction)[:, part], tf.argsort(x, 0, direction, stable=True)[part]

    rewritten = check(fn, integers(5, 31, 29, dtype=dtype), jit_compile=jit, fast_math=dtype == "float32")
    assert sum("instead of sorting" in message for message in rewritten.messages("simplify")) == 2


def test_a_sort_that_is_needed_whole_stays():
    def fn(x):
        ordered = tf.sort(x)
        return ordered[:, :2], ordered

    assert not any("sorting" in message for message in check(fn, normal(5, 20)).messages("simplify"))


BRACKETED = {
    "a constant after a difference": lambda a, small, fill: (a - (a + small)) + fill(1e-6),
    "a constant among terms that cancel": lambda a, small, fill: -a + fill(3.0) + small * small,
    "a constant after a product": lambda a, small, fill: [
        tf.exp(sign * a) * tf.exp(-sign * a) * fill(1e20) for sign in (20, -21)
    ],
}


@pytest.mark.parametrize("name", BRACKETED)
def test_grappler_keeps_the_brackets_around_what_became_a_constant(name):
    def fn(a, small):
        return BRACKETED[name](a, small, lambda value: tf.fill(tf.shape(a), value))

    args, signature = (3 + 1e-6 * normal(9, 9), 1e-4 * normal(9, 9, seed=1)), [tf.TensorSpec([None] * 2)] * 2
    with always_rewritten():
        got = tf_xopt.function(fn, jit_compile=False, autograph=False, input_signature=signature)(*args)
    np.testing.assert_allclose(got, fn(*args), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "int32", "complex64"])
def test_a_product_with_an_empty_constant_does_not_crash_grappler(dtype):
    def fn(x, y):
        return x * tf.cast(tf.ones_like(y), dtype), tf.cast(tf.zeros_like(y), dtype) * x * x

    with always_rewritten():
        results = tf_xopt.function(fn, jit_compile=False)(tf.zeros([0, 1], dtype), tf.zeros([0, 6]))
    assert [(x.shape, x.dtype) for x in results] == [((0, 6), dtype)] * 2
