import numpy as np
import pytest
import tensorflow as tf
from harness import check, distances, normal, plan, run_graph_def, with_gradients
from stored_gradients import assert_same_gradients

import tf_xopt
from tf_xopt.tf_internals import has_xla_kernel


def differences(x, y):
    return x[:, None, :] - y[None, :, :]


def tiled(x, y):
    n, m = x.shape[0], y.shape[0]
    return tf.reduce_sum(tf.square(tf.tile(x[:, None], [1, m, 1]) - tf.repeat(y[None], n, 0)), 2)


SQUARED = {
    "power": distances,
    "square": lambda x, y: tf.reduce_sum(tf.square(tf.expand_dims(x, 1) - y), axis=2, keepdims=True),
    "squared difference": lambda x, y: tf.reduce_sum(tf.math.squared_difference(x[None], y[:, None]), -1),
    "product": lambda x, y: tf.reduce_sum(differences(x, y) * differences(x, y), -1),
    "einsum": lambda x, y: tf.einsum("ijk,ijk->ij", differences(x, y), differences(x, y)),
    "norm": lambda x, y: tf.norm(differences(x, y), axis=-1),
    "mean": lambda x, y: tf.reduce_mean(tf.abs(differences(x, y)) ** 2, -1),
    "tiled": tiled,
    "length scales": lambda x, y: tf.reduce_sum((differences(x, y) / (2 + tf.abs(x[0]))) ** 2, -1),
    "signed weights": lambda x, y: tf.reduce_sum(y[0] * differences(x, y) ** 2 * -0.5, -1),
    "features first": lambda x, y: tf.reduce_sum(
        (tf.transpose(x)[..., None] - tf.transpose(y)[:, None]) ** 2, 0
    ),
    "batched": lambda x, y: tf.reduce_sum(
        (tf.stack([x, -x])[:, :, None] - tf.stack([y, y + 1])[:, None]) ** 2, -1
    ),
}
if has_xla_kernel("EuclideanNorm"):
    SQUARED["euclidean norm"] = lambda x, y: tf.math.reduce_euclidean_norm(differences(x, y), -1)
OTHERS = {
    "manhattan": lambda x, y: tf.reduce_sum(tf.abs(differences(x, y)), -1),
    "chebyshev": lambda x, y: tf.reduce_max(tf.abs(differences(x, y)), -1),
    "periodic": lambda x, y: tf.reduce_prod(tf.cos(differences(x, y)), -1),
}


@pytest.mark.parametrize("name", [*SQUARED, *OTHERS])
def test_a_short_axis_is_unrolled(name, jit):
    [message] = check({**SQUARED, **OTHERS}[name], normal(31, 3), normal(17, 3), jit_compile=jit).messages(
        "distances"
    )
    assert "unrolled the 3 features" in message


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("name", SQUARED)
def test_a_long_axis_becomes_a_product(name, fast_math):
    [message] = check(SQUARED[name], normal(31, 40), normal(17, 40), fast_math=fast_math).messages(
        "distances"
    )
    assert message.endswith("matrix product" if fast_math else "in float64")


@pytest.mark.parametrize("features", [3, 40])
def test_the_gradient_has_no_tensor_of_differences_either(features):
    def loss(x, y):
        return tf.reduce_sum(tf.exp(-distances(x, y) / features))

    rewritten = check(with_gradients(loss), normal(301, features), normal(170, features), device="gpu")
    assert rewritten.messages("distances")


@pytest.mark.parametrize("centres", [[1e4], [1e4, -1e4], [1e4, 0]], ids=str)
def test_near_duplicates_far_from_the_origin(centres, jit):
    x = tf.concat([normal(20, 64) + centre for centre in centres], 0)
    y = tf.concat([x, x + 0.5 * normal(*x.shape, seed=1)], 0)
    if len(centres) == 1:
        y = tf.concat([y, x + 2e-3 * normal(*x.shape, seed=2)], 0)
    rewritten = plan(distances, x, y, jit_compile=jit)
    assert rewritten.messages("distances")
    exact = np.sum((x.numpy()[:, None].astype(np.float64) - y.numpy()[None]) ** 2, -1)
    np.testing.assert_allclose(rewritten.function(x, y), exact, rtol=1e-6, atol=0)


def test_outliers_and_non_finite_points_affect_only_themselves(jit):
    x, y = normal(6, 40).numpy(), normal(7, 40).numpy()
    x[0, 3], x[1, 5], x[2], y[0, 3], y[1, 3], y[2, 9] = np.inf, np.nan, 1e15, np.inf, -np.inf, np.inf
    rewritten = plan(distances, x, y, jit_compile=jit)
    assert rewritten.messages("distances")
    np.testing.assert_allclose(rewritten.function(x, y), distances(x, y), rtol=1e-6)


def test_fast_math_keeps_nan(jit):
    x = normal(6, 40).numpy()
    x[1, 5] = np.nan
    assert check(distances, x, normal(7, 40), fast_math=True, jit_compile=jit).messages("distances")


def test_float64_needs_fast_math():
    x, y = normal(31, 40, dtype="float64"), normal(17, 40, dtype="float64")
    assert "needs fast_math" in check(distances, x, y).messages("distances", "left_alone")[0]
    bare = check(distances, x, y, fast_math=True)
    assert bare.messages("distances")
    assert np.min(bare.function(x, x)) >= 0


@pytest.mark.parametrize(
    ("fn", "features"),
    [
        (lambda x, y: tf.reduce_sum((x - y) ** 2, -1), 3),
        (lambda x, y: tf.reduce_sum((x - y[0]) ** 2, -1), 3),
        (lambda x, y: tf.reduce_sum((x - y[0]) ** 2, -1), 40),
        (OTHERS["manhattan"], 40),
        (lambda x, y: tf.reduce_sum(differences(x, y) ** 4, -1), 40),
        (lambda x, y: tf.reduce_sum(differences(x, y) * differences(y, x), -1), 40),
    ],
)
def test_what_is_no_pairwise_squared_distance_is_left_alone(fn, features):
    assert not check(fn, normal(31, features), normal(31, features, seed=1)).messages("distances")


def exact_distances(x, y, weights=1):
    return np.sum(weights * (np.asarray(x, np.float64)[:, None] - np.asarray(y, np.float64)) ** 2, -1)


def marked(marks, count=60, features=21):
    """Points of which a random half hold the first mark in their first coordinate, and so on."""
    points, rng = normal(count, features).numpy(), np.random.default_rng(0)
    for coordinate, mark in enumerate(marks):
        points[rng.random(count) < 0.5, coordinate] = mark
    return points


@pytest.mark.parametrize(
    "marks", [[-1e9], [-9999], [1.7e9, 1.7e12], [3e38, -1e30, 1e18, 1e9], [np.inf, -1e9, np.nan]], ids=str
)
def test_points_that_share_a_huge_coordinate(marks, jit):
    x = marked(marks)
    rewritten = plan(distances, x, x, jit_compile=jit)
    assert rewritten.messages("distances")
    with np.errstate(over="ignore", invalid="ignore"):
        exact = exact_distances(x, x).astype(np.float32)
    np.testing.assert_allclose(rewritten.function(x, x), exact, rtol=1e-6, atol=0)


def test_points_one_bit_apart_are_not_equal(jit):
    x = normal(24, 24).numpy()
    y = np.where(np.eye(24, dtype=bool), np.nextafter(x, np.float32(np.inf)), x)
    got = plan(distances, x, y, jit_compile=jit).function(x, y)
    np.testing.assert_allclose(got, exact_distances(x, y), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", SQUARED)
def test_every_spelling_is_repaired(name):
    x = marked([-1e9])
    x[0] = 0.5  # the weights
    assert check(SQUARED[name], x, x[:17]).messages("distances")


def test_a_tiny_length_scale_magnifies_one_coordinate():
    def fn(x, scales):
        return tf.reduce_sum((differences(x, x) / scales) ** 2, -1)

    x, scales = marked([]), np.float32([1e-12, *[1] * 20])
    x[:, 0] = np.sign(x[:, 0])
    exact = exact_distances(x, x, np.float64(scales) ** -2)
    np.testing.assert_allclose(plan(fn, x, scales).function(x, scales), exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("dtype", "mark", "size"), [("float16", 6e4, 1e-2), ("bfloat16", -1e9, 1)])
def test_marks_in_half_precision(dtype, mark, size):
    x = tf.cast(marked([mark / size]) * size, dtype)
    exact = tf.cast(exact_distances(x, x), dtype)
    got = plan(distances, x, x).function(x, x)
    np.testing.assert_allclose(tf.cast(got, "float64"), tf.cast(exact, "float64"), rtol=1e-2, atol=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_marked_points_are_repaired_tile_by_tile(axis, jit):
    def fn(x, y):
        return tf.reduce_sum(tf.exp(-distances(x, y) / 20), axis)

    x, y = marked([-1e9], 703), marked([-1e9], 901)
    rewritten = plan(fn, x, y, memory_limit="2MB", jit_compile=jit)
    assert rewritten.messages("distances") and rewritten.loops
    exact = np.sum(np.exp(-exact_distances(x, y) / 20), axis)
    np.testing.assert_allclose(rewritten.function(x, y), exact, rtol=1e-5)


def test_marked_points_of_an_unknown_number():
    def fn(x):
        return tf.reduce_sum(tf.exp(-distances(x, x) / 20), 1)

    spec, x = tf.TensorSpec([None, 21]), marked([-1e9], 333)
    concrete = tf.function(fn).get_concrete_function(spec)
    [source], [result] = ([t.name for t in tensors] for tensors in (concrete.inputs, concrete.outputs))
    graph_def, report = tf_xopt.optimize_graph_def(
        concrete.graph.as_graph_def(), [result], max_unknown_dim=1000, memory_limit="2MB", jit_compile=False
    )
    assert "matrix product" in str(report)
    [got] = run_graph_def(graph_def, {source: x}, [result])
    np.testing.assert_allclose(got, np.sum(np.exp(-exact_distances(x, x) / 20), 1), rtol=1e-5)


def test_stored_distances_can_be_differentiated():
    x = marked([-1e9])
    assert_same_gradients(lambda x, y: tf.exp(-distances(x, y) / 20), (x, x[:17] + 0.5), "distances")
