"""Kinds of program that the planner makes loops of. Each draws its sizes and its spelling at random.

Programs that are alike are one kind, so that a kind that is held out from fitting is really unseen.
"""

import math

import numpy as np
import tensorflow as tf

from benchmarks.catalogue import Program, broadcast_distances, expanded_distances, with_gradients

KINDS = {}


def kind(build):
    KINDS[build.__name__] = build
    return build


def size(rng, low, high):
    """Even on a log scale. Half are multiples of 64 or powers of two, as people choose them."""
    n = math.exp(rng.uniform(math.log(low), math.log(high)))
    if rng.random() < 0.5:
        return round(n)
    return 64 * round(n / 64) if n > 256 else 2 ** round(math.log2(n))


def sides(rng, elements, low, high):
    """The rows and columns of a matrix with a half to twice so many elements."""
    rows = size(rng, low, high)
    return rows, size(rng, elements / rows / 2, 2 * elements / rows)


def program(fn, *shapes, dtype=np.float32):
    """Only the loops are timed, on operands of their own, so the arguments are zeros."""
    return Program(fn, tuple(tf.zeros(shape, dtype) for shape in shapes))


def perhaps_trained(rng, fn):
    return with_gradients(lambda *args: tf.reduce_sum(fn(*args) ** 2)) if rng.random() < 0.5 else fn


def some_float(rng):
    return rng.choice([np.float32, np.float32, np.float64])


@kind
def kernel_product(rng):
    (n, m), columns = sides(rng, 6e7, 2000, 40000), rng.choice([1, 1, 8])
    distances, d = rng.choice(
        [(broadcast_distances, size(rng, 1, 4)), (expanded_distances, size(rng, 2, 32))]
    )
    kernel = rng.choice([lambda s: tf.exp(-s), lambda s: 1 / (1 + s), lambda s: tf.exp(-tf.sqrt(tf.abs(s)))])
    shapes = (n, d), (m, d), (m, columns)
    return program(lambda x, y, v: kernel(distances(x, y)) @ v, *shapes, dtype=some_float(rng))


@kind
def nearest_neighbours(rng):
    def manhattan(x, y):
        return tf.reduce_sum(tf.abs(x[:, None] - y), -1)

    (n, m), k = sides(rng, 4e7, 300, 4000), rng.choice([1, 5, 10, 32])
    distances, d = rng.choice([(manhattan, size(rng, 2, 8)), *[(expanded_distances, size(rng, 8, 128))] * 2])
    return program(lambda x, y: tf.math.top_k(-distances(x, y), k).indices, (n, d), (m, d))


@kind
def attention(rng):
    def fn(q, k, v):
        weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / 8)
        return tf.einsum("bhqk,bkhd->bqhd", weights, v)

    length, heads = size(rng, 400, 4000), rng.choice([1, 2, 4, 8])
    shape = max(1, round(2.5e7 / length**2 / heads)), length, heads, rng.choice([16, 32, 64])
    return program(perhaps_trained(rng, fn), shape, shape, shape)


@kind
def cross_entropy(rng):
    def loss(hidden, weights, labels):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, hidden @ weights))

    (n, words), d = sides(rng, 2.5e7, 800, 10000), size(rng, 16, 128)
    args = tf.zeros([n, d]), tf.zeros([d, words]), tf.zeros([n], tf.int32)
    return Program(rng.choice([loss, with_gradients(loss)]), args)


@kind
def chamfer(rng):
    def loss(x, y):
        d = distances(x, y)
        return tf.reduce_mean(tf.reduce_min(d, 0)) + tf.reduce_mean(tf.reduce_min(d, 1))

    (n, m), d = sides(rng, 3e7, 2000, 16000), rng.choice([2, 3])
    distances = rng.choice([broadcast_distances, expanded_distances])
    return program(rng.choice([loss, loss, with_gradients(loss)]), (n, d), (m, d))


@kind
def stencil(rng):
    def energy(x, y):
        u = tf.sin(x[:, None] * y)
        for _ in range(steps):
            u = u[1:-1, 1:-1] + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        return tf.reduce_sum(u * u)

    (n, m), steps = sides(rng, 3e7, 2000, 16000), rng.choice([1, 2, 3])
    return program(energy, (n,), (m,), dtype=some_float(rng))


@kind
def convolution(rng):
    def fn(images, first, second):
        hidden = tf.nn.relu(tf.nn.conv2d(images, first, 1, "SAME"))
        if pools:
            hidden = tf.nn.max_pool2d(hidden, 2, 2, "VALID")
        return tf.reduce_mean(tf.nn.relu(tf.nn.conv2d(hidden, second, 1, "SAME")), [1, 2])

    side, wide, window = 2 * size(rng, 16, 256), rng.choice([16, 32, 64]), rng.choice([1, 3])
    pools, batch = rng.random() < 0.5, max(1, round(2e7 / side**2 / wide))
    return program(fn, (batch, side, side, 3), (3, 3, 3, wide), (window, window, wide, 16))


@kind
def micro_batches(rng):
    def step(x, y, *weights):
        def loss(first, last):
            return tf.reduce_mean((activation(x @ first) @ last - y) ** 2)

        return with_gradients(loss)(*weights)

    (wide, n), d, out = sides(rng, 2e7, 256, 4096), size(rng, 8, 96), size(rng, 1, 32)
    activation = rng.choice([tf.nn.relu, tf.tanh, tf.sigmoid])
    return program(step, (n, d), (n, out), (d, wide), (wide, out))


@kind
def gated_layer(rng):
    (wide, n), d = sides(rng, 2e7, 512, 8192), size(rng, 16, 128)
    shapes = (n, d), (d, wide), (d, wide), (wide, d)
    return program(lambda x, a, b, c: (tf.nn.gelu(x @ a, True) * (x @ b)) @ c, *shapes)


@kind
def sinkhorn(rng):
    def update(x, y, f, g):
        return tf.reduce_logsumexp(f[:, None] + g - distances(x, y), axis)

    (n, m), axis = sides(rng, 3e7, 1500, 20000), rng.choice([0, 1])
    distances, d = rng.choice(
        [(broadcast_distances, size(rng, 2, 4)), (expanded_distances, size(rng, 4, 64))]
    )
    return program(update, (n, d), (m, d), (n,), (m,), dtype=some_float(rng))


@kind
def n_body(rng):
    def forces(x, masses):
        offsets = x[:, None] - x
        pulls = masses * tf.math.rsqrt(tf.reduce_sum(offsets**2, -1) + 0.01) ** 3
        return tf.reduce_sum(offsets * pulls[..., None], 1)

    def energy(x, masses):
        return tf.reduce_sum(masses[:, None] * masses * tf.math.rsqrt(broadcast_distances(x, x) + 0.01))

    n = size(rng, 2500, 6000)
    return program(rng.choice([forces, energy]), (n, rng.choice([2, 3])), (n,), dtype=some_float(rng))


@kind
def k_means(rng):
    def assign(x, centres):
        return tf.argmin(expanded_distances(x, centres), 1)

    def soft_update(x, centres):
        return tf.matmul(tf.nn.softmax(-expanded_distances(x, centres)), x, transpose_a=True)

    (k, n), d = sides(rng, 3e7, 100, 4000), size(rng, 4, 64)
    return program(rng.choice([assign, soft_update]), (n, d), (k, d), dtype=some_float(rng))


@kind
def gaussian_mixture(rng):
    def likelihood(x, means, scales):
        return tf.reduce_logsumexp(-tf.reduce_sum(((x[:, None] - means) * scales) ** 2, -1), 1)

    d = size(rng, 2, 32)
    k, n = sides(rng, 4e7 / d, 32, 512)
    return program(perhaps_trained(rng, likelihood), (n, d), (k, d), (k, d))


@kind
def random_features(rng):
    def moments(x, w, y):
        z = feature(x @ w)
        return tf.matmul(z, z, transpose_a=True), tf.matmul(z, y, transpose_a=True)

    (m, n), d, feature = sides(rng, 1.5e7, 64, 500), size(rng, 4, 32), rng.choice([tf.cos, tf.nn.relu])
    return program(moments, (n, d), (d, m), (n, 1), dtype=some_float(rng))


@kind
def pairwise_loss(rng):
    def loss(positive, negative):
        return tf.reduce_mean(penalty(negative - positive[:, None]))

    penalty = rng.choice([tf.sigmoid, tf.nn.softplus, lambda s: tf.nn.relu(1 + s) ** 2])
    n, m = sides(rng, 4e7, 500, 40000)
    return program(rng.choice([loss, with_gradients(loss)]), (n,), (m,))


@kind
def fourier_sum(rng):
    def spectrum(t, frequencies, y):
        phases = frequencies[:, None] * t
        return tf.reduce_sum(y * tf.cos(phases), 1) ** 2 + tf.reduce_sum(y * tf.sin(phases), 1) ** 2

    n, m = sides(rng, 2e7, 500, 40000)
    return program(spectrum, (n,), (m,), (n,), dtype=some_float(rng))


@kind
def additive_scores(rng):
    def scores(q, k, w):
        return tf.reduce_sum(tf.tanh(q[:, None] + k) * w, -1)

    d = size(rng, 32, 256)
    n, m = sides(rng, 4e7 / d, 200, 2000)
    return program(perhaps_trained(rng, scores), (n, d), (m, d), (d,))


@kind
def tropical_product(rng):
    k, reduce = size(rng, 64, 1000), rng.choice([tf.reduce_min, tf.reduce_max, tf.reduce_logsumexp])
    n, m = sides(rng, 6e7 / k, 100, 1500)
    return program(lambda a, b: reduce(a[:, :, None] + b, 1), (n, k), (k, m), dtype=some_float(rng))
