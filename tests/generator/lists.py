"""Loops that write and read tensor lists in any order, as decoders, solvers and delay lines do."""

import contextlib
import io
import random
import traceback

import tensorflow as tf
from harness import check, normal, quietly, with_gradients

import tf_xopt
from generator.verdict import Verdict

ROWS, WIDTH = 24, 16
_WRITTEN = ["i", "i", "i", "n - 1 - i", "i // 2", "(i + 1) % n", "0"]
_READ = [*_WRITTEN, "tf.maximum(i - 1, 0)"]
_BLANK = "tf.TensorArray('float32', n, element_shape=h.shape, clear_after_read=False)"


def check_program(number):
    """Asserts that it computes what stock does. Returns what was done, or None if stock cannot run it."""
    (source, trips), (has_gradients, is_compiled, options) = _draw(number), _settings(number)
    print(source)  # which pytest shows if it fails
    scope = {"tf": tf, "zero": _zero}
    exec(source, scope)
    fn = with_gradients(scope["f"]) if has_gradients else scope["f"]
    args = normal(trips, ROWS, WIDTH), normal(ROWS, WIDTH), normal(WIDTH, WIDTH) / 6
    try:
        tf.function(fn, autograph=False, jit_compile=is_compiled)(*args)
    except (tf.errors.OpError, TypeError, ValueError):
        return None
    try:
        return quietly(check, fn, *args, jit_compile=is_compiled, **options)
    except tf_xopt.MemoryLimitError as error:
        return quietly(check, fn, *args, jit_compile=is_compiled, memory_limit=error.smallest_limit)


def judge(number):
    verdict = Verdict(number, back_end(number), _draw(number)[0], ["lists"])
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            result = check_program(number)
    except Exception as error:
        verdict.fault = "".join(traceback.format_exception(error, limit=-4))[-2000:]
    else:
        verdict.unjudged = "" if result else "stock cannot run it"
        verdict.is_split = bool(result and result.messages("split"))
    return verdict


def back_end(number):
    return "xla" if _settings(number)[1] else "executor"


def _settings(number):
    """Whether the program has gradients, whether it is compiled, and its other options."""
    rng = random.Random(number + 10**7)
    options = [{}, {"tensor_size_threshold": 4000}, *[{"memory_limit": 20000}] * 2]
    return rng.random() < 0.6, rng.random() < 0.5, rng.choice(options)


def _draw(number):
    """The source of a function `f(x, h, w)` with this number, and how many trips it makes."""
    rng = random.Random(number)
    lines = [f"{name} = {_BLANK}{rng.choice(['', '', '.unstack(x)', '.write(0, h)'])}" for name in "ab"]
    for _ in range(rng.choice([1, 1, 2])):
        body = [_statement(rng) for _ in range(rng.randint(2, 5))]
        first = rng.choice([0, 0, 0, 1])
        lines += ["def step(i, a, b, h):", "    u = h" if rng.random() < 0.6 else "    u = x[i]"]
        lines += [f"    {line}" for line in body]
        lines += [f"    return i + 1, a, b, {rng.choice(['u', 'u', 'h', 'h + u'])}"]
        lines += [
            f"_, a, b, h = tf.while_loop(lambda i, *_: i < n, step, ({first}, a, b, h), maximum_iterations=n)"
        ]
        lines += rng.choice([[], [], [f"a = {_BLANK}.unstack(b.stack())"], ["b = b.write(1, h)"]])
    results = rng.sample(
        ["h", "h", "a.stack()", "b.stack()", "a.read(1)", "b.read(n - 1)"], rng.randint(1, 2)
    )
    lines += ["return " + " + ".join(f"tf.reduce_sum(tf.sin({x}))" for x in results) + " + zero(x, h, w)"]
    return "\n    ".join(["def f(x, h, w):", "n = x.shape[0]", *lines]), rng.choice([3, 8, 30])


def _statement(rng):
    items, other = rng.sample("ab", 2)
    return rng.choice(
        [
            *[f"{items} = {items}.write({rng.choice(_WRITTEN)}, u)"] * 5,
            *[f"u = tf.sin(u + {items}.read({rng.choice(_READ)}))"] * 2,
            f"u = {items}.read({rng.choice(_READ)})",
            f"u = tf.sin(u + tf.reduce_mean({items}.stack(), 0))",
            f"u = u * tf.cos(tf.reduce_sum({items}.gather(tf.stack([0, i])), 0))",
            f"{items} = {other}",
            f"{items}, {other} = {other}, {items}",
            f"{items} = tf.cond(i % 2 > 0, lambda: {items}.write(i, u), lambda: {items})",
            "u = tf.tanh(u @ w)",
            "u = tf.reduce_mean(tf.sin(u[:, :, None] * w), 1)",
        ]
    )


def _zero(*tensors):
    """So that every argument has a gradient."""
    return sum(0 * tf.reduce_sum(x) for x in tensors)
