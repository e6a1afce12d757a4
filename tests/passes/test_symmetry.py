import json

import pytest
import tensorflow as tf
from harness import check, normal, plan

import tf_xopt

T = tf.transpose
A, B, W = normal(25, 40), normal(25, 40, seed=1), normal(40)
Z = normal(25, 40, dtype="complex64")

SYMMETRIC = {
    "gram": (lambda a: a @ T(a), A),
    "weighted": (lambda a, w: a @ (w[:, None] * T(a)), A, W),
    "batch": (lambda a: tf.einsum("ibk,jbk->ibj", a, a), normal(25, 3, 40)),
    "complex": (lambda z: z @ T(z), Z),
    "hermitian": (lambda z: tf.matmul(z, z, adjoint_b=True), Z),
}
NOT_SYMMETRIC = {
    "two matrices": (lambda a, b: a @ T(b), A, B),
    "square": (lambda a: a @ a, normal(25, 25)),
    "any core": (lambda a, s: a @ s @ T(a), A, normal(40, 40)),
    "scaled rows": (lambda a, w: (w[:, None] * a) @ T(a), A, normal(25)),
    "complex weights": (lambda z, w: tf.matmul(z * w, z, adjoint_b=True), Z, normal(40, dtype="complex64")),
}


@pytest.mark.parametrize("case", SYMMETRIC)
def test_one_triangle_is_computed(case, eager):
    rewritten = check(*SYMMETRIC[case])
    assert rewritten.messages("symmetry") and rewritten.flops < 0.8 * rewritten.report["flops_before"]


@pytest.mark.parametrize("case", NOT_SYMMETRIC)
def test_other_products_are_left(case, eager):
    assert not check(*NOT_SYMMETRIC[case]).messages("symmetry")


def test_a_product_that_is_cheap_or_too_large_to_store_is_left():
    def is_mirrored(rows, columns, **options):
        spec = tf.TensorSpec([rows, columns])
        return bool(plan(lambda a: tf.reduce_sum(tf.exp(a @ T(a))), spec, **options).messages("symmetry"))

    assert is_mirrored(2000, 4000)
    assert not is_mirrored(2000, 8)
    assert not is_mirrored(2000, 4000, memory_limit="20MB")


def test_a_large_product_gets_enough_bands_to_come_near_half_of_the_arithmetic():
    rewritten = plan(lambda a: a @ T(a), tf.TensorSpec([3000, 6000]))
    assert rewritten.flops < 0.6 * rewritten.report["flops_before"]


def test_xla_does_not_slice_all_of_the_bands_at_once():
    """Each band waits for the last one, whose padded result starts with a zero that XLA can foresee."""
    function = tf_xopt.function(lambda a: a @ T(a), memory_limit="256MB", check_memory=True)
    report = json.loads(function.explain(tf.zeros([3000, 6000])).to_json())
    assert {"symmetry", "schedule"} <= {entry["pass_name"] for entry in report["entries"]}
    assert int(report["compiled_peak_bytes"]) <= int(report["peak_bytes_after"]) <= 256 * 10**6
