"""Linear algebra as it is written in a textbook.

The first eight expressions follow Sankaran et al., "Benchmarking the Linear Algebra Awareness of
TensorFlow and PyTorch" (2022).
"""

import numpy as np
import tensorflow as tf

from benchmarks.catalogue import MB, Catalogue, Program, normal, with_gradients

WORKLOADS = Catalogue()
N = 3000
T = tf.transpose


def _square(n=N):
    return normal(n, n, scale=n**-0.5)


@WORKLOADS.add()
def shared_subchain():
    def by_hand(a, b):
        s = T(a) @ b
        return T(s) @ s

    return Program(lambda a, b: T(T(a) @ b) @ T(a) @ b, (_square(), _square()), by_hand)


@WORKLOADS.add()
def common_factor():
    return Program(
        lambda a, b, c: a @ b + a @ c,
        (_square(), _square(), _square()),
        lambda a, b, c: a @ (b + c),
    )


@WORKLOADS.add(limit=16 * MB)
def sum_times_vector():
    args = _square(), _square(), normal(N, 1)
    return Program(
        lambda a, h, x: (a - T(h) @ h) @ x,
        args,
        lambda a, h, x: a @ x - T(T(h @ x) @ h),
    )


@WORKLOADS.add()
def diagonal_product():
    return Program(
        lambda d, b: tf.linalg.diag(d) @ b,
        (normal(N), _square()),
        lambda d, b: d[:, None] * b,
    )


@WORKLOADS.add()
def triangular_product():
    def by_hand(a, b):
        lower = tf.linalg.band_part(a, -1, 0)
        return tf.concat([lower[i : i + 375, : i + 375] @ b[: i + 375] for i in range(0, N, 375)], 0)

    return Program(lambda a, b: tf.linalg.band_part(a, -1, 0) @ b, (_square(), _square()), by_hand)


@WORKLOADS.add()
def block_diagonal():
    def fn(a, b, c):
        zeros = tf.zeros_like(a)
        return tf.concat([tf.concat([a, zeros], 1), tf.concat([zeros, b], 1)], 0) @ c

    args = _square(N // 2), _square(N // 2), _square()
    return Program(fn, args, lambda a, b, c: tf.concat([a @ c[: N // 2], b @ c[N // 2 :]], 0))


@WORKLOADS.add(limit=16 * MB)
def one_entry():
    return Program(
        lambda a, b: (a @ b)[2, 2],
        (_square(), _square()),
        lambda a, b: tf.reduce_sum(a[2] * b[:, 2]),
    )


@WORKLOADS.add()
def gram_matrix():
    def by_hand(a):
        def band(i):
            return tf.pad(tf.matmul(a[i : i + 375], a[i:], transpose_b=True), [[0, 0], [i, 0]])

        upper = tf.concat([band(i) for i in range(0, N, 375)], 0)
        return tf.where(tf.range(N)[:, None] <= tf.range(N), upper, T(upper))

    return Program(lambda a: a @ T(a), (normal(N, 2 * N),), by_hand)


@WORKLOADS.add(limit=32 * MB, tolerance=1e-8)
def weighted_residuals():
    """(I - X (X'WX)^-1 X'W) y, with the identity, the weights and the projection all written as matrices."""
    n = 8000

    def fn(x, w, y):
        weights = tf.linalg.diag(w)
        return (tf.eye(n, dtype=x.dtype) - x @ tf.linalg.inv(T(x) @ weights @ x) @ T(x) @ weights) @ y

    def by_hand(x, w, y):
        return y - x @ tf.linalg.solve(T(x) @ (w[:, None] * x), T(x) @ (w[:, None] * y))

    x, w, y = (normal(*shape, dtype=np.float64) for shape in [(n, 20), (n,), (n, 1)])
    return Program(fn, (x, tf.exp(w), y), by_hand)


@WORKLOADS.add(limit=16 * MB)
def kronecker_product():
    def fn(a, b, v):
        return tf.reshape(a[:, None, :, None] * b[None, :, None, :], [120 * 130, 120 * 130]) @ v

    def by_hand(a, b, v):
        return tf.reshape(a @ tf.reshape(v, [120, 130]) @ T(b), [-1, 1])

    return Program(fn, (normal(120, 120), normal(130, 130), normal(120 * 130, 1)), by_hand)


@WORKLOADS.add(limit=32 * MB, tolerance=1e-3)
def low_rank_update():
    """A frozen weight with a trained low-rank correction, merged before use."""
    frozen, x = _square(4096), normal(16, 4096)
    args = normal(4096, 8, scale=0.02), normal(8, 4096, scale=0.02)
    return Program(
        with_gradients(lambda a, b: tf.reduce_sum(tf.tanh(x @ (frozen + a @ b)))),
        args,
        with_gradients(lambda a, b: tf.reduce_sum(tf.tanh(x @ frozen + x @ a @ b))),
    )
