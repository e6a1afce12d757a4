"""What a workload is, and the helpers that workloads share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

MB = 10**6


@dataclass
class Program:
    fn: Callable  # written the plain way, as a user would
    args: tuple
    by_hand: Callable | None = None  # the same result, ordered and tiled by hand


@dataclass
class Workload:
    build: Callable[..., Program]
    limit: int = 256 * MB
    tolerance: float | None = 1e-4  # None where a call changes state, so that no two calls agree
    stock_jit: bool = True  # False where stock XLA cannot compile the program


class Catalogue(dict):
    def add(self, **targets):
        def register(build):
            self[build.__name__] = Workload(build, **targets)
            return build

        return register


_rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32, scale=1.0):
    return tf.constant((scale * _rng.standard_normal(shape)).astype(dtype))


def integers(high, *shape):
    return tf.constant(_rng.integers(0, high, shape).astype(np.int32))


def with_gradients(loss):
    """Turn loss(*args) into a function of the loss and its gradients for every float argument."""

    def step(*args):
        sources = [a for a in args if a.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            value = loss(*args)
        return value, [tf.convert_to_tensor(g) for g in tape.gradient(value, sources)]

    return step


def broadcast_distances(x, y):
    return tf.reduce_sum((x[:, None, :] - y[None, :, :]) ** 2, -1)


def expanded_distances(x, y):
    norms = tf.reduce_sum(x * x, -1)[:, None] + tf.reduce_sum(y * y, -1)[None, :]
    return norms - 2 * tf.matmul(x, y, transpose_b=True)


def by_rows(fn, x, rows, dtype=None):
    """fn over blocks of x's rows, which `rows` must divide."""
    out = tf.map_fn(fn, tf.reshape(x, [-1, rows, *x.shape[1:]]), fn_output_signature=dtype or x.dtype)
    return tf.reshape(out, [x.shape[0], *out.shape[2:]])
