"""Whatever `tf.function` can do, `tf_xopt.function` does, and with the same values.

Each behaviour runs under both, on both back ends, with known and open sizes, split and unsplit, and called
eagerly or from a plain `tf.function`.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import tensorflow as tf
from harness import assert_close, normal, split_reports

import tf_xopt

ROWS, LIMIT = 150, 150_000  # one matrix of scores is over the limit
X, U, W = (normal(*shape, dtype="float64") for shape in [(ROWS, 3), (ROWS, 3), (3, 3)])
U = U[::-1]
total = tf.reduce_sum


def attend(x):
    return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 4) @ x


def gradient(fn, x, *others):
    with tf.GradientTape() as tape:
        tape.watch([x, *others])
        value = total(fn(x) ** 2)
    return tape.gradient(value, [x, *others] if others else x)


@dataclass
class Way:
    """How a behaviour makes its function and calls it."""

    decorator: object
    is_open: bool
    is_nested: bool
    folder: object
    is_ours: bool

    @property
    def signature(self):
        return [tf.TensorSpec([None if self.is_open else ROWS, 3], X.dtype)]

    def function(self, fn, needs_executor=False):
        """Stock cannot compile a function that needs the executor. Ours compiles parts of it."""
        return self.decorator(fn, needs_executor, input_signature=self.signature)

    def caller(self, fn):
        return tf.function(fn, self.signature, autograph=False) if self.is_nested else fn

    def reloaded(self, fn, needs_executor=False, **attributes):
        module = tf.Module()
        for name, value in attributes.items():
            setattr(module, name, value)
        module.f = self.function(fn, needs_executor)
        module.outer = tf.function(lambda x: module.f(x), self.signature, autograph=False)
        tf.saved_model.save(module, str(self.folder), module.f)
        loaded = tf.saved_model.load(str(self.folder))
        return loaded.outer if self.is_nested else loaded.f, loaded


BEHAVIOURS = []


def behaviour(fn):
    BEHAVIOURS.append(fn)
    return fn


@behaviour
def two_gradients_from_one_tape(way):
    f = way.function(attend)

    def twice(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = f(x)
            a, b = total(y), total(y**2)
        return tape.gradient(a, x), tape.gradient(b, x)

    return way.caller(twice)(X)


@behaviour
def a_persistent_tape_around_the_caller(way):
    f = way.function(attend)
    outer = way.caller(lambda x: f(x) * 2)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(X)
        y, z = outer(X), outer(X + 1)
    return [tape.gradient(target, X, U) for target in (y, z, y)]


@behaviour
def nested_tapes(way):
    w = tf.Variable(W)
    f = way.function(lambda x: attend(x @ w))
    return way.caller(lambda x: gradient(lambda x: gradient(f, x), x, w))(X)


@behaviour
def nested_tapes_around_the_caller(way):
    f = way.function(attend)
    outer = way.caller(lambda x: f(x) * 2)
    return gradient(lambda x: gradient(outer, x), X)


@behaviour
def symbolic_gradients(way):
    f = way.function(attend)

    def both(x):
        y = f(x)
        return tf.gradients(total(y), x) + tf.gradients(y**2, x)

    return tf.function(both, way.signature, autograph=False)(X)


@behaviour
def jacobians(way):
    f = way.function(attend)

    def both(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = total(f(x), 0)
        return tape.jacobian(y, x), tape.jacobian(y, x, experimental_use_pfor=False)

    return way.caller(both)(X)


@behaviour
def a_hessian(way):
    w = tf.Variable(W[0])
    f = way.function(lambda x: attend(x * w))

    def hessian(x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                value = total(f(x) ** 2)
            first = inner.gradient(value, w)
        return outer.jacobian(first, w)

    return way.caller(hessian)(X)


@behaviour
def forward_mode(way):
    f = way.function(attend)

    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            y = f(x)
        return y, accumulator.jvp(y)

    return way.caller(tangent)(X)


@behaviour
def forward_over_reverse(way):
    f = way.function(attend)

    def product(x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            found = gradient(f, x)
        return accumulator.jvp(found)

    return way.caller(product)(X)


def steered(scale):
    """A function whose gradient is not its derivative."""

    @tf.custom_gradient
    def clipped(x):
        return x * 2, lambda upstream: tf.clip_by_value(upstream, -0.5, 0.5) * tf.cos(x) * scale

    return lambda x: attend(clipped(x)) * tf.stop_gradient(x)


@behaviour
def custom_gradients(way):
    f = way.function(steered(3.0))
    return way.caller(lambda x: gradient(f, x))(X)


@behaviour
def a_custom_gradient_that_reads_what_the_function_does_not(way):
    scale = tf.Variable(W[0], trainable=False)
    f = way.function(steered(scale))
    step = way.caller(lambda x: gradient(f, x))
    first = step(X)
    scale.assign(W[1])
    return first, step(X)


@behaviour
def recomputed_gradients(way):
    w = tf.Variable(W)
    f = way.function(lambda x: attend(x @ w))
    return way.caller(lambda x: gradient(tf.recompute_grad(f), x, w))(X)


@behaviour
def vectorized_maps(way):
    w = tf.Variable(W)
    f = way.function(lambda x: attend(x @ w) * tf.stop_gradient(x))

    def mapped(x):
        return tf.vectorized_map(lambda row: f(row) + f(x), tf.stack([x, x * 2]))

    return way.caller(lambda x: [mapped(x), gradient(mapped, x)])(X), gradient(way.caller(mapped), X, w)


@behaviour
def gradients_for_each_example(way):
    w = tf.Variable(W)
    f = way.function(lambda x: attend(x @ w))
    return way.caller(lambda x: tf.vectorized_map(lambda x: gradient(f, x, w), tf.stack([x, x * 2])))(X)


@behaviour
def in_a_loop_and_a_branch(way):
    w = tf.Variable(W)
    f = way.function(lambda x: attend(x @ w))

    def repeated(x):
        x = tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, f(x)), (0, x), maximum_iterations=2)[1]
        return tf.cond(total(x**2) > 0, lambda: f(x), lambda: x)

    return way.caller(lambda x: gradient(repeated, x, w))(X)


@behaviour
def unconnected_and_sparse_gradients(way):
    table, unused, counted = tf.Variable(U), tf.Variable(W), tf.Variable(W)
    f = way.function(
        lambda x: attend(tf.gather(table, tf.argsort(x[:, 0]))) * tf.cast(tf.size(counted + 1), x.dtype)
    )

    def found(x):
        return [g if g is None else tf.convert_to_tensor(g) for g in gradient(f, x, table, unused)[1:]]

    return way.caller(found)(X)


@behaviour
def updates_under_a_tape(way):
    w = tf.Variable(W)

    def fn(x):
        y = attend(x @ w)
        w.assign_add(W)
        return y @ w

    f = way.function(fn)
    return way.caller(lambda x: gradient(lambda x: f(f(x)), x, w))(X), w.read_value()


def lookup_table():
    rows = tf.lookup.KeyValueTensorInitializer(tf.range(5, dtype=tf.int64), U[:5, 0])
    table = tf.lookup.StaticHashTable(rows, 1.0)
    return table, lambda x: attend(x * table.lookup(tf.cast(x * 3, tf.int64)))


@behaviour
def lookup_tables(way):
    f = way.function(lookup_table()[1], needs_executor=True)
    return way.caller(lambda x: [f(x), gradient(f, x)])(X)


@behaviour
def first_calls_from_threads(way):
    f = way.function(attend)
    inputs = [X[: ROWS - way.is_open * (i % 2)] + i for i in range(4)]
    # TensorFlow itself is not safe when several threads differentiate one plain function at once.
    with ThreadPoolExecutor(4 if way.is_ours else 1) as pool:
        return list(pool.map(lambda x: gradient(way.caller(lambda x: f(x) * 2), x), inputs))


@behaviour
def in_a_compiled_function(way):
    f = way.function(attend)
    step = tf.function(lambda x: gradient(f, x), autograph=False, jit_compile=True)
    return way.caller(lambda x: step(tf.ensure_shape(x, X.shape)))(X)


@behaviour
def in_a_dataset(way):
    f = way.function(attend)
    data = tf.data.Dataset.from_tensor_slices(tf.concat([X, U], 0))
    return list(data.batch(ROWS, drop_remainder=not way.is_open).map(way.caller(lambda x: f(x))))


@behaviour
def saved_with_strings_and_a_table(way):
    table, fn = lookup_table()
    f, loaded = way.reloaded(lambda x: (fn(x), tf.strings.as_string(x[0])), needs_executor=True, table=table)
    return f(X), gradient(lambda x: f(x)[0], X), loaded.signatures["serving_default"](X)


@behaviour
def saved_and_fine_tuned(way):
    w, rows = tf.Variable(W), tf.Variable(U)
    custom = steered(3.0)
    f, loaded = way.reloaded(lambda x: custom(x @ w + tf.gather(rows, tf.argsort(x[:, 0]))), w=w, rows=rows)
    loaded.w.assign_add(W / 2)
    served = loaded.signatures["serving_default"]
    with tf.GradientTape(persistent=True) as tape:
        values = f(X), served(X)["output_0"]
    found = [tape.gradient(value, [loaded.w, loaded.rows], U) for value in values]
    return gradient(f, X), tf.nest.map_structure(tf.convert_to_tensor, found)


@behaviour
def saved_with_updates(way):
    w = tf.Variable(W)

    def fn(x):
        y = attend(x @ w)
        w.assign_add(W)
        return y @ w

    f, loaded = way.reloaded(fn, w=w)
    return gradient(f, X, loaded.w), loaded.w.read_value()


@behaviour
def saved_loaded_and_saved_again(way):
    w = tf.Variable(W)
    _, loaded = way.reloaded(lambda x: attend(x @ w), w=w)
    tf.saved_model.save(loaded, str(way.folder / "again"))
    again = tf.saved_model.load(str(way.folder / "again"))
    return gradient(again.outer if way.is_nested else again.f, X, again.w)


def settings():
    """CI takes five of the sixteen, in which any two choices meet."""
    usual = {(1, 1, 1, 1), (0, 0, 0, 1), (0, 0, 1, 0), (0, 1, 0, 0), (1, 0, 0, 0)}
    names = ("executor", "xla"), ("known", "open"), ("eager", "nested"), ("split", "unsplit")
    for choices in itertools.product((0, 1), repeat=4):
        marks = [] if choices in usual else [pytest.mark.slow]
        yield pytest.param(
            *map(bool, choices), id="-".join(n[c] for n, c in zip(names, choices)), marks=marks
        )


@pytest.mark.parametrize(("is_compiled", "is_open", "is_nested", "fits"), list(settings()))
@pytest.mark.parametrize("run", BEHAVIOURS, ids=lambda fn: fn.__name__)
def test_parity(run, is_compiled, is_open, is_nested, fits, tmp_path):
    def stock(fn, needs_executor, **signature):
        return tf.function(fn, autograph=False, jit_compile=is_compiled and not needs_executor, **signature)

    def ours(fn, needs_executor, **signature):
        options = {"memory_limit": "1GB" if fits else LIMIT, "dump_to": tmp_path / "plans"}
        options |= {"max_unknown_dim": ROWS} if run.__name__.startswith("saved") else {}
        return tf_xopt.function(fn, autograph=False, jit_compile=is_compiled, **options, **signature)

    want = run(Way(stock, is_open, is_nested, tmp_path / "stock", is_ours=False))
    got = run(Way(ours, is_open, is_nested, tmp_path / "ours", is_ours=True))
    assert_close(got, want, 1e-8)
    assert fits or split_reports(tmp_path / "plans")
