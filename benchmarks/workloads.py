"""Programs written the plain way, each with a version ordered and tiled by hand."""

from itertools import pairwise
from unittest import mock

import numpy as np
import tensorflow as tf

from benchmarks.catalogue import (
    MB,
    Catalogue,
    Program,
    broadcast_distances,
    by_rows,
    expanded_distances,
    integers,
    normal,
    with_gradients,
)

WORKLOADS = Catalogue()


@WORKLOADS.add(limit=16 * MB)
def einsum_pair():
    return Program(
        lambda a, b, v: tf.einsum("ij,i->j", tf.einsum("ki,kj->ij", a, b), v),
        (normal(3000, 3000), normal(3000, 3000), normal(3000)),
        lambda a, b, v: tf.einsum("kj,k->j", b, tf.einsum("ki,i->k", a, v)),
    )


@WORKLOADS.add(tolerance=1e-3)
def matrix_chain(count=24, largest=3000):
    """Matrices in groups of four; every second group is written reversed and transposed."""
    dims = np.random.default_rng(2).integers(1, largest, count + 1)
    matrices = [normal(m, n, scale=n**-0.5) for m, n in pairwise(dims)]

    def product(factors):
        result = factors[0]
        for factor in factors[1:]:
            result = result @ factor
        return result

    def chain(ms):
        groups = [ms[i : i + 4] for i in range(0, len(ms), 4)]
        return product(
            [
                tf.transpose(product([tf.transpose(m) for m in g[::-1]])) if i % 2 else product(g)
                for i, g in enumerate(groups)
            ]
        )

    def by_hand(ms):
        narrowest = int(np.argmin(dims[1:-1])) + 1
        left = ms[narrowest - 1]
        for m in ms[: narrowest - 1][::-1]:
            left = m @ left
        return left @ product(ms[narrowest:])

    return Program(chain, (matrices,), by_hand)


@WORKLOADS.add(limit=16 * MB)
def diagonal_variance():
    return Program(
        lambda a, s: tf.linalg.diag_part(a @ s @ tf.transpose(a)),
        (normal(20000, 5), normal(5, 5)),
        lambda a, s: tf.reduce_sum((a @ s) * a, 1),
    )


@WORKLOADS.add(limit=100 * MB)
def kernel_matvec():
    def by_hand(x, y, v):
        columns = tf.transpose(y)

        def block(xs):
            return tf.exp(-0.5 * sum(tf.square(xs[:, k, None] - columns[k]) for k in range(3))) @ v

        return by_rows(block, x, 100)

    return Program(
        lambda x, y, v: tf.exp(-0.5 * broadcast_distances(x, y)) @ v,
        (normal(20000, 3), normal(20011, 3), normal(20011, 1)),
        by_hand,
    )


@WORKLOADS.add(limit=100 * MB, tolerance=1e-10)
def kernel_matvec_f64(points=20000):
    def fn(x, y, v):
        return tf.exp(-0.5 * expanded_distances(x, y)) @ v

    args = tuple(normal(points, 1, dtype=np.float64) for _ in range(3))
    return Program(fn, args, lambda x, y, v: by_rows(lambda xs: fn(xs, y, v), x, 50))


@WORKLOADS.add(tolerance=5e-4)
def knn_l2():
    def by_hand(queries, points):
        def block(qs):  # the best 10 lie in the 10 groups with the best maxima
            scores = tf.reshape(-expanded_distances(qs, points), [256, 1000, 100])
            groups = tf.math.top_k(tf.reduce_max(scores, -1), 10).indices
            best = tf.math.top_k(tf.reshape(tf.gather(scores, groups, batch_dims=1), [256, -1]), 10)
            return tf.gather(groups, best.indices // 100, batch_dims=1) * 100 + best.indices % 100

        return by_rows(block, queries, 256, tf.int32)

    return Program(
        lambda queries, points: tf.math.top_k(-expanded_distances(queries, points), 10).indices,
        (normal(4096, 64), normal(100000, 64)),
        by_hand,
    )


@WORKLOADS.add(limit=100 * MB, tolerance=5e-4)
def knn_l1():
    def fn(queries, points):
        return tf.math.top_k(-tf.reduce_sum(tf.abs(queries[:, None] - points[None]), -1), 10).indices

    def by_hand(queries, points):
        columns = tf.transpose(points)

        def block(qs):
            return tf.math.top_k(-sum(tf.abs(qs[:, k, None] - columns[k]) for k in range(10)), 10).indices

        return by_rows(block, queries, 50, tf.int32)

    return Program(fn, (normal(2000, 10), normal(100000, 10)), by_hand)


def _attention(q, k, v, first_row=0):
    scores = tf.einsum("bqhd,bkhd->bhqk", q, k) / 8.0
    visible = first_row + tf.range(q.shape[1])[:, None] >= tf.range(k.shape[1])[None, :]
    return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(tf.where(visible, scores, -1e9)), v)


@WORKLOADS.add(limit=128 * MB)
def attention():
    def by_hand(q, k, v):  # each band of rows reads only the columns that it can see
        def band(start, end):
            def head(qkv):
                rows, keys, values = qkv
                visible = tf.range(start, end)[:, None] >= tf.range(end)
                scores = tf.where(visible, tf.matmul(rows / 8, keys, transpose_b=True), -1e9)
                weights = tf.exp(scores - tf.reduce_max(scores, 1, keepdims=True))
                return weights @ values / tf.reduce_sum(weights, 1, keepdims=True)

            return tf.map_fn(head, (qs[:, start:end], ks[:, :end], vs[:, :end]), fn_output_signature=q.dtype)

        qs, ks, vs = (tf.transpose(t[0], [1, 0, 2]) for t in (q, k, v))
        return tf.transpose(tf.concat([band(i, i + 768) for i in range(0, 6144, 768)], 1), [1, 0, 2])[None]

    return Program(
        lambda q, k, v: _attention(q, k, v), tuple(normal(1, 6144, 8, 64) for _ in range(3)), by_hand
    )


@WORKLOADS.add()
def attention_grad():
    def loss(q, k, v, first_row=0):
        return tf.reduce_sum(_attention(q, k, v, first_row) ** 2)

    def by_hand(q, k, v):
        def block(i, total, dq, dk, dv):
            qs = tf.slice(q, [0, i * 128, 0, 0], [1, 128, 8, 64])
            value, (a, b, c) = with_gradients(lambda *t: loss(*t, i * 128))(qs, k, v)
            return i + 1, total + value, dq.write(i, a[0]), dk + b, dv + c

        start = (0, 0.0, tf.TensorArray(q.dtype, 32), tf.zeros_like(k), tf.zeros_like(v))
        _, total, dq, dk, dv = tf.while_loop(lambda i, *_: i < 32, block, start)
        return total, [tf.reshape(dq.stack(), q.shape), dk, dv]

    return Program(with_gradients(loss), tuple(normal(1, 4096, 8, 64) for _ in range(3)), by_hand)


@WORKLOADS.add()
def vocabulary_loss():
    def loss(hidden, weights, labels):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, hidden @ weights))

    def by_hand(hidden, weights, labels):
        def block(i, total, dh, dw):
            rows = tf.slice(hidden, [i * 256, 0], [256, 128]), weights, tf.slice(labels, [i * 256], [256])
            value, (a, b) = with_gradients(lambda *t: loss(*t) / 32)(*rows)
            return i + 1, total + value, dh.write(i, a), dw + b

        start = (0, 0.0, tf.TensorArray(tf.float32, 32), tf.zeros_like(weights))
        _, total, dh, dw = tf.while_loop(lambda i, *_: i < 32, block, start)
        return total, [tf.reshape(dh.stack(), hidden.shape), dw]

    args = normal(8192, 128), normal(128, 50257, scale=0.1), integers(50257, 8192)
    return Program(with_gradients(loss), args, by_hand)


def _over_rows(block, rows, *matrices):
    """block(*tiles) gives two lists: results to put side by side, and terms to add up."""
    steps = (matrices[0].shape[0] - 1) // rows
    remainder, totals = block(*[a[steps * rows :] for a in matrices])

    def step(i, written, totals):
        results, terms = block(*[tf.slice(a, [i * rows, 0], [rows, a.shape[1]]) for a in matrices])
        return (
            i + 1,
            [w.write(i, r) for w, r in zip(written, results)],
            [a + b for a, b in zip(totals, terms)],
        )

    start = 0, [tf.TensorArray(r.dtype, steps) for r in remainder], totals
    _, written, totals = tf.while_loop(lambda i, *_: i < steps, step, start)
    return [
        tf.concat([tf.reshape(w.stack(), [-1, r.shape[1]]), r], 0) for w, r in zip(written, remainder)
    ], totals


@WORKLOADS.add(limit=100 * MB, tolerance=1e-3)
def chamfer_grad():
    def loss(x, y):
        d = broadcast_distances(x, y)
        return tf.reduce_mean(tf.reduce_min(d, 0)) + tf.reduce_mean(tf.reduce_min(d, 1))

    def one_way(x, y):
        # Min's gradient tests d == min(d), and a recomputed d can differ in its last bit.
        def nearest(xs, columns):
            d = sum(tf.square(xs[:, k, None] - columns[k]) for k in range(3))
            return tf.reduce_sum(tf.reduce_min(d, 1)) / x.shape[0]

        def block(xs):
            value, (dxs, dcolumns) = with_gradients(nearest)(xs, columns)
            return [dxs], [value, dcolumns]

        columns = tf.transpose(y)
        [dx], [value, dcolumns] = _over_rows(block, 25, x)
        return value, dx, tf.transpose(dcolumns)

    def by_hand(x, y):
        (a, dx_a, dy_a), (b, dy_b, dx_b) = one_way(x, y), one_way(y, x)
        return a + b, [dx_a + dx_b, dy_a + dy_b]

    return Program(with_gradients(loss), (normal(10007, 3), normal(9000, 3)), by_hand)


@WORKLOADS.add(tolerance=1e-9)
def sgpr(n=60000, m=600, d=8):
    """Sparse Gaussian process regression: the collapsed bound and its gradients."""
    x, y = normal(n, d, dtype=np.float64), normal(n, 1, dtype=np.float64)
    eye = tf.eye(m, dtype=tf.float64)

    def matern32(a, b, lengthscales, variance):
        r = 3**0.5 * tf.sqrt(tf.maximum(expanded_distances(a / lengthscales, b / lengthscales), 1e-36))
        return variance * (1 + r) * tf.exp(-r)

    def moments(x, y, kuu_root, z, lengthscales, variance, noise):
        a = tf.linalg.triangular_solve(kuu_root, matern32(z, x, lengthscales, variance)) / tf.sqrt(noise)
        return [tf.matmul(a, a, transpose_b=True), a @ y]

    def loss(z, lengthscales, variance, noise, moments=lambda *small: moments(x, y, *small)):
        kuu_root = tf.linalg.cholesky(matern32(z, z, lengthscales, variance) + 1e-6 * eye)
        aat, ay = moments(kuu_root, z, lengthscales, variance, noise)
        b_root = tf.linalg.cholesky(aat + eye)
        c = tf.linalg.triangular_solve(b_root, ay) / tf.sqrt(noise)
        log_det = tf.reduce_sum(tf.math.log(tf.linalg.diag_part(b_root))) + 0.5 * n * tf.math.log(noise)
        fit = tf.reduce_sum(y * y) / noise - tf.reduce_sum(c * c)
        return log_det + 0.5 * (fit + n * variance / noise - tf.linalg.trace(aat))

    @tf.custom_gradient
    def tiled_moments(*small):
        def summed(block):
            return _over_rows(lambda xs, ys: ([], block(xs, ys)), 512, x, y)[1]

        def backward(*upstream):
            def block(xs, ys):
                with tf.GradientTape() as tape:
                    tape.watch(small)
                    again = moments(xs, ys, *small)
                return tape.gradient(again, list(small), list(upstream))

            return summed(block)

        return summed(lambda xs, ys: moments(xs, ys, *small)), backward

    settings = [tf.constant(value, tf.float64) for value in (np.ones(d), 1.0, 0.1)]
    by_hand = with_gradients(lambda *args: loss(*args, tiled_moments))
    return Program(with_gradients(loss), (normal(m, d, dtype=np.float64), *settings), by_hand)


def _attention_by_heads(layer, query, key, value, *_):
    """MultiHeadAttention's own work, one head of one image at a time, with the same dropout bits."""
    b, n, h, d = query.shape
    dropout = layer._dropout_layer
    seed = tf.cast(dropout.seed_generator.next() % (tf.int32.max - 1), tf.int32)
    rng_key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)

    def head(i, q, k, v):
        offset = i * n * n  # one count gives four floats and n * n is odd: draw a few more, and slice
        advanced = counter + tf.cast([offset // 4, 0], tf.uint64)
        draws = tf.raw_ops.StatelessRandomUniformV2(
            shape=[(n * n + 6) // 4 * 4], key=rng_key, counter=advanced, alg=3
        )
        keep = tf.reshape(tf.slice(draws, [offset % 4], [n * n]), [n, n]) >= dropout.rate
        weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True))
        return tf.where(keep, weights * (1 / (1 - dropout.rate)), 0.0) @ v

    def head_gradients(i, upstream, *qkv):
        with tf.GradientTape() as tape:
            tape.watch(qkv)
            again = head(i, *qkv)
        return tape.gradient(again, qkv, upstream)

    def each_head(fn, arrays, signature):
        return tf.map_fn(lambda t: fn(*t), (tf.range(b * h), *arrays), fn_output_signature=signature)

    @tf.custom_gradient
    def attend(*qkv):
        return each_head(head, qkv, tf.float32), lambda g: each_head(
            head_gradients, (g, *qkv), (tf.float32,) * 3
        )

    heads = [tf.reshape(tf.transpose(t, [0, 2, 1, 3]), [b * h, n, d]) for t in (query * d**-0.5, key, value)]
    return tf.transpose(tf.reshape(attend(*heads), [b, h, n, d]), [0, 2, 1, 3]), None


@WORKLOADS.add(limit=500 * MB, tolerance=None)
def vit_step(size=400, blocks=4, batch=8):
    """One Keras training step of a narrow vision transformer, with dropout."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    images = keras.Input((size, size, 3))
    h = layers.Reshape(((size // 16) ** 2, 32))(layers.Conv2D(32, 16, 16)(images))
    for _ in range(blocks):
        normed = layers.LayerNormalization()(h)
        h = h + layers.MultiHeadAttention(12, 32, dropout=0.1)(normed, normed)
        h = h + layers.Dense(32)(layers.Dense(64, activation="gelu")(layers.LayerNormalization()(h)))
    model = keras.Model(images, layers.Dense(100)(layers.GlobalAveragePooling1D()(h)))
    optimizer = keras.optimizers.AdamW(1e-3, weight_decay=1e-4)
    optimizer.build(model.trainable_variables)

    def step(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return loss, gradients

    def by_hand(x, y):
        with mock.patch.object(layers.MultiHeadAttention, "_compute_attention", _attention_by_heads):
            return step(x, y)

    return Program(step, (normal(batch, size, size, 3), integers(100, batch)), by_hand)


@WORKLOADS.add(stock_jit=False)
def embedding_columns():
    """26 multi-valued embedding columns, padded with -1, into a small click model."""
    tables = [tf.Variable(normal(10000, 16)) for _ in range(26)]
    w1, w2 = normal(26 * 16, 64, scale=0.05), normal(64, 1)
    ids = [tf.cast(tf.maximum(integers(16000, 128, 4) - 6000, -1), tf.int64) for _ in tables]

    def head(columns):
        return tf.sigmoid(tf.nn.relu(tf.concat(columns, 1) @ w1) @ w2)

    def lookup(table, dense):
        at = tf.where(dense >= 0)
        sparse = tf.SparseTensor(at, tf.gather_nd(dense, at), tf.shape(dense, tf.int64))
        return tf.nn.safe_embedding_lookup_sparse(table, sparse, combiner="mean")

    def masked_mean(table, dense):
        mask = tf.cast(dense >= 0, tf.float32)[..., None]
        rows = tf.gather(table, tf.maximum(dense, 0)) * mask
        return tf.reduce_sum(rows, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1)

    return Program(
        lambda ids: head([lookup(t, i) for t, i in zip(tables, ids)]),
        (ids,),
        lambda ids: head([masked_mean(t, i) for t, i in zip(tables, ids)]),
    )
