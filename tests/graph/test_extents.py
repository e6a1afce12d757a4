"""An unknown size never passes for a number."""

import numpy as np
import pytest
import tensorflow as tf
from harness import plan, quietly
from rules.samples import OTHERS

from tf_xopt.graph.extents import Bounded, Extent, Symbol, derived, number, planned
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import FLOAT32, TensorType

USES = [
    int,
    range,
    number,
    lambda n: n + 1,
    lambda n: 1 - n,
    lambda n: np.array(n, np.int64),
    lambda n: [0] * n,
]


@pytest.mark.parametrize(
    "size", [derived(8), Symbol(), Bounded(8, None)], ids=lambda size: type(size).__name__
)
@pytest.mark.parametrize("use", USES)
def test_an_unknown_size_is_not_a_number(size, use):
    assert size != planned(size)
    with pytest.raises(TypeError):
        use(size)


def test_products_and_exact_quotients_stay_extents():
    n, m = derived(8), derived(8)
    assert 6 * n * m // (2 * m) == 3 * n != 3 * m
    assert (4 * n) // n == 4
    assert TensorType(FLOAT32, (n, 3)).nbytes == 96


def test_an_inexact_quotient_cannot_reach_a_graph():
    half = derived(8) // 2
    assert planned(half) == 4 and not isinstance(half, Extent)
    with pytest.raises(TypeError):
        Builder().ints([half])


def test_a_tensor_of_unknown_shape_is_not_taken_for_a_scalar():
    assert TensorType(FLOAT32, (Symbol(),)).size != 1 != TensorType(FLOAT32, None).size
    assert TensorType(FLOAT32, (Symbol(), 0)).size == 0


@pytest.mark.parametrize(("op", "fn", "args"), OTHERS, ids=[sample[0] for sample in OTHERS])
def test_no_pass_fails_on_an_unknown_size(op, fn, args):
    """Each length in turn is unknown, wherever it occurs."""

    def between_recipes(*xs):
        results = tf.nest.flatten(fn(*(x * x if x.dtype.is_floating else x for x in xs)))
        return [tf.reduce_sum(tf.sin(x)) if x.dtype.is_floating else x for x in results]

    for length in {n for x in args for n in x.shape} - {1}:
        specs = [tf.TensorSpec([None if n == length else n for n in x.shape], x.dtype) for x in args]
        try:
            tf.function(between_recipes, autograph=False).get_concrete_function(*specs)
        except (ValueError, TypeError):  # the sample needs this length
            continue
        for options in ({}, {"max_unknown_dim": 64}):
            rewritten = quietly(plan, between_recipes, *specs, tensor_size_threshold=300, **options)
            assert not any("rolled back" in entry["message"] for entry in rewritten.report["entries"])
