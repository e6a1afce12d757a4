"""Small programs that each stress one kind of loop body."""

import tensorflow as tf

from benchmarks.catalogue import MB, Catalogue, Program, broadcast_distances, by_rows, normal

WORKLOADS = Catalogue()
WINDOW = 256


@WORKLOADS.add(limit=128 * MB)
def window_attention():
    """Each position sees itself and those just before it, `WINDOW` in all."""

    def attend(q, k, v, first_row=0):
        scores = tf.einsum("bqhd,bkhd->bhqk", q, k) / 8.0
        back = first_row + tf.range(q.shape[1])[:, None] - tf.range(k.shape[1])
        weights = tf.nn.softmax(tf.where((back >= 0) & (back < WINDOW), scores, -1e9))
        return tf.einsum("bhqk,bkhd->bqhd", weights, v)

    def by_hand(q, k, v):  # each band of rows reads only the columns that it can see
        def band(start):
            seen = slice(max(start - WINDOW, 0), start + WINDOW)
            return attend(q[:, start : seen.stop], k[:, seen], v[:, seen], start - seen.start)

        return tf.concat([band(start) for start in range(0, 4096, WINDOW)], 1)

    return Program(attend, tuple(normal(1, 4096, 8, 64) for _ in range(3)), by_hand)


@WORKLOADS.add(limit=16 * MB, tolerance=1e-3)
def long_softmax():
    """A mean that is weighted by the softmax of one row, which alone is five times the limit."""
    args = normal(1, 20_000_000), 1 + normal(1, 20_000_000)
    return Program(lambda x, v: tf.reduce_sum(tf.nn.softmax(0.5 * x) * v, 1), args)


@WORKLOADS.add(limit=100 * MB, tolerance=0.05)
def categorical_draws():
    """500 draws from each of 100 distributions. Engines draw other numbers, so the result is a mean."""

    def mean_logit(logits, draws):
        return tf.reduce_mean(tf.gather(logits, draws, batch_dims=1))

    def by_hand(logits):  # invert the distribution function
        bounds = tf.cumsum(tf.nn.softmax(logits), 1)[:, :-1]
        return mean_logit(logits, tf.searchsorted(bounds, tf.random.uniform([100, 500])))

    return Program(lambda x: mean_logit(x, tf.random.categorical(x, 500)), (normal(100, 503),), by_hand)


@WORKLOADS.add(limit=100 * MB)
def kernel_vecmat():
    """`v @ K`: the vector multiplies the kernel from the left."""

    def by_hand(x, y, v):
        columns = tf.transpose(x)

        def block(ys):
            squares = sum(tf.square(ys[:, k, None] - columns[k]) for k in range(3))
            return tf.reduce_sum(tf.exp(-0.5 * squares) * v, 1)

        return by_rows(block, y, 100)[None]

    return Program(
        lambda x, y, v: v @ tf.exp(-0.5 * broadcast_distances(x, y)),
        (normal(10007, 3), normal(10000, 3), normal(1, 10007)),
        by_hand,
    )
