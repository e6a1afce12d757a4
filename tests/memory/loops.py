"""Long loops as users write them, each at its smallest limit. glibc's holes take more than their tensors.

From `tests`, `python -m memory.loops ROWS NAME...` prints each one's limit and what it took.
"""

import json
import sys
import warnings

import tensorflow as tf

import tf_xopt
from memory import meters

TRIPS = 100


def _repeat(step, state, trips=TRIPS):
    return tf.while_loop(lambda i, s: i < trips, lambda i, s: (i + 1, step(s)), (0, state))[1]


def _normalised(s):
    return (s - tf.reduce_mean(s * s)) / tf.norm(tf.exp(-s) + tf.roll(s, 1, 0))


def counted(x):
    return tf.reduce_sum(_repeat(_normalised, tf.tanh(x)))


def open_ended(x):
    return tf.reduce_sum(_repeat(_normalised, tf.tanh(x), TRIPS + tf.cast(x[0, 0, 0], tf.int32)))


def mapped(x):
    return tf.reduce_sum(tf.map_fn(lambda t: _normalised(x * t)[0, 0] + 1, tf.linspace(0.0, 1.0, 2 * TRIPS)))


def in_a_branch(x):
    def step(t):
        return t + tf.cond(t > 0, lambda: tf.reduce_max(_normalised(x * t)), lambda: t)

    return _repeat(step, 1.0)


def in_a_short_loop(x):
    return _repeat(lambda t: t + tf.reduce_max(_repeat(_normalised, x * t, 2)), 1.0)


def exponential(x):
    a = x[..., :4]
    return tf.reduce_sum(tf.linalg.expm(-tf.matmul(a, a, adjoint_b=True) / 10), [1, 2])


def judge(fn, x):
    """The smallest limit, and the most that a few calls take under it."""
    try:
        tf_xopt.function(fn, jit_compile=False, memory_limit=1).explain(x)
    except tf_xopt.MemoryLimitError as error:
        limit = error.smallest_limit
    function = tf_xopt.function(fn, jit_compile=False, memory_limit=limit, strict=True)
    return limit, max(meters.resident_bytes(lambda: function(x)) for _ in range(2))


if __name__ == "__main__":
    meters.expose_memory(with_holes=True)
    warnings.simplefilter("ignore", tf_xopt.XoptWarning)
    rows, *names = sys.argv[1:]
    operand = tf.random.stateless_normal([int(rows), 61, 61], [0, 0])
    print(json.dumps({name: judge(globals()[name], operand) for name in names}))
