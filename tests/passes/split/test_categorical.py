import numpy as np
import pytest
import tensorflow as tf
from harness import check, normal, plan

DRAWS = 20_000


def is_searched(rewritten):
    return any("by a search" in message for message in rewritten.messages("split"))


def drawn(logits):
    rewritten = plan(lambda x: tf.random.categorical(x, DRAWS), logits)
    assert is_searched(rewritten)
    return rewritten.function(logits).numpy(), rewritten.function(logits).numpy()


@pytest.mark.parametrize("classes", [16, 37])
def test_draws_follow_the_distribution(classes):
    logits = normal(3, classes).numpy() + 1000
    logits[0, :3] = logits[1, -2:] = logits[2, 5] = -np.inf
    first, second = drawn(tf.constant(logits))
    wanted = DRAWS * tf.nn.softmax(logits).numpy()
    counts = np.array([np.bincount(row, minlength=classes) for row in first])
    assert (abs(counts - wanted) <= 7 * np.sqrt(wanted)).all()
    assert (first != second).any()


def test_rows_with_no_distribution_give_what_stock_gives():
    logits = normal(2, 20).numpy()
    logits[0], logits[1, 7] = -np.inf, np.inf
    stock = tf.function(lambda x: tf.random.categorical(x, DRAWS), jit_compile=True)
    np.testing.assert_array_equal(drawn(tf.constant(logits))[0], stock(logits))


def test_seeded_and_single_draws_are_left():
    logits = normal(3, 100)
    assert not is_searched(check(lambda x: tf.random.stateless_categorical(x, 500, [1, 2]), logits))
    assert not is_searched(plan(lambda x: tf.random.categorical(x, DRAWS), logits, jit_compile=False))
    assert not is_searched(plan(lambda x: tf.random.categorical(x, 1), normal(100, 5000)))
