"""`tf_xopt.function` behaves as `tf.function` does."""

import collections
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from harness import (
    assert_close,
    assert_computes,
    check,
    integers,
    kernel,
    kernel_arguments,
    kernel_product,
    normal,
    op_counts,
)

import tf_xopt

X, Y, V = kernel_arguments()
V = abs(V)  # nothing cancels, so each entry can be held to its own size
WANT = kernel_product(X, Y, V)
OPEN = [tf.TensorSpec([None, n]) for n in (3, 3, 2)]
limited = tf_xopt.function(memory_limit="40KB")


def has_loop(concrete):
    ops = op_counts(concrete.graph.as_graph_def())
    return ops["StatelessWhile"] + ops["While"] > 0


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda: kernel_product,
        lambda: tf.function(kernel_product),
        lambda: tf.function(kernel_product, jit_compile=False),
        lambda: tf.function(kernel_product, jit_compile=True).get_concrete_function(X, Y, V),
        lambda: tf_xopt.function(kernel_product),
    ],
    ids=["python", "tf.function", "uncompiled", "concrete", "itself"],
)
def test_what_it_wraps(wrapped):
    function = limited(wrapped())
    assert function.__name__ == "kernel_product"
    assert_close(function(X, v=V, y=Y), WANT)
    concrete = function.get_concrete_function(X, Y, V)
    assert has_loop(concrete)
    assert_close(concrete(X, Y, v=V), WANT)


def test_a_tf_function_s_own_arguments_carry_over():
    function = limited(tf.function(kernel_product, input_signature=OPEN, jit_compile=False))
    assert function.input_signature == tuple(OPEN)
    assert "ordinary executor" in str(function.explain(X, Y, V))
    assert "XLA" in str(tf_xopt.function(function, jit_compile=True).explain(X, Y, V))


def test_methods_keep_each_instance_apart():
    class Model(tf.Module):
        def __init__(self, scale):
            self.scale, self.weights = scale, None

        @limited
        def __call__(self, x):
            if self.weights is None:
                self.weights = tf.Variable(V.numpy() * self.scale)
            return kernel_product(x, Y, self.weights)

    one, two = Model(1), Model(2)
    assert_close([one(X), two(X)], [WANT, 2 * WANT])
    assert has_loop(one.__call__.get_concrete_function(X))
    assert_close(limited(two.__call__)(X), 2 * WANT)
    gone = weakref.ref(one.weights)
    del one
    gc.collect()
    assert gone() is None


def test_structures_keywords_and_python_values(jit):
    Pair = collections.namedtuple("Pair", "x y")
    traces = []

    def fn(points, extra, *, scale=1.0, label="a"):
        traces.append(scale)
        result = scale * kernel_product(*points, extra["v"])
        return {label: [result, result, None], "same": points.x, "constant": 3, "ragged": extra["ragged"] * 2}

    function = tf_xopt.function(fn, memory_limit="40KB", jit_compile=jit)
    args = Pair(X.numpy(), Y), {"v": V, "ragged": tf.ragged.constant([[1.0], [2.0, 3.0]])}
    results = [function(*args), function(*args), function(*args, scale=2.0, label="b")]
    assert traces == [1.0, 2.0]
    assert_close(results[2], tf.function(fn)(*args, scale=2.0, label="b"))


@pytest.mark.parametrize(
    "how", [{"input_signature": OPEN}, {"reduce_retracing": True}], ids=["signature", "relaxed"]
)
def test_open_sizes_are_planned_at_each_call(how, jit):
    function = tf_xopt.function(kernel_product, memory_limit="40KB", jit_compile=jit, **how)
    for n in (203, 5, 311, 0, 203):
        x = normal(n, 3)
        assert_close(function(x, Y, V), kernel_product(x, Y, V))
        assert ("tiles of" in str(function.explain(x, Y, V))) == (n > 5)
    assert 1 <= function.experimental_get_tracing_count() <= 2
    assert_close(function.get_concrete_function(*OPEN)(X, Y, V), WANT)


def test_open_sizes_in_a_mapped_body_and_a_gradient():
    def fn(x, y, v):
        return tf.gradients(tf.reduce_mean(kernel_product(x, y, v)), x), tf.map_fn(tf.exp, x)

    function = tf_xopt.function(fn, OPEN, memory_limit="60KB")
    assert_computes(function(X, Y, V), tf.function(fn), X, Y, V)


def test_an_integer_that_decides_a_shape_gets_a_plan_for_each_value(jit):
    def fn(n, step):
        grid = tf.cast(tf.range(n * 2), tf.float32)[:, None] / 50
        return tf.reduce_sum(kernel(grid, grid), 0) + tf.cast(step, tf.float32)

    function = tf_xopt.function(fn, memory_limit="40KB", jit_compile=jit)
    for n in (100, 3, 131):
        assert_close(function(tf.constant(n), tf.constant(n)), fn(n, n))
    one, other = (function.explain(tf.constant(100), tf.constant(step)) for step in (1, 2))
    assert one is other
    assert one.peak_bytes_before > 4 * 200**2


def test_captures_and_variables_are_never_frozen(jit):
    weights, rows = tf.Variable(V), tf.Variable(3)

    def fn(x, bias):
        return kernel_product(x, Y, weights) * tf.cast(rows, tf.float32) + bias

    function, bias = tf_xopt.function(fn, memory_limit="40KB", jit_compile=jit), tf.Variable(0.0)
    assert_close(function(X, bias), 3 * WANT)
    weights.assign(-V), rows.assign(1), bias.assign(-2.0)
    assert_close(function(X, bias), -2 - WANT)


def test_side_effects_happen_once_and_in_order(jit):
    log = tf.Variable(0)

    @tf.function
    def note(digit):
        log.assign(log * 10 + digit)

    def fn(x):
        note(1)
        result = kernel_product(x, Y, V) * tf.cast(log, tf.float32)
        for digit in tf.range(2, 4):
            note(digit)
        if result[0, 0] < 1e9:
            note(4)
        log.assign_add(0)
        return result

    assert_close(tf_xopt.function(fn, memory_limit="40KB", jit_compile=jit)(X), WANT)
    assert log.numpy() == 1234


def test_a_function_with_only_side_effects(jit):
    total = tf.Variable(tf.zeros_like(WANT))

    @tf_xopt.function(memory_limit="40KB", jit_compile=jit)
    def accumulate():
        total.assign_add(kernel_product(X, Y, V))

    assert accumulate() is None
    tf.function(lambda: [accumulate(), accumulate()])()
    assert_close(total.read_value(), 3 * WANT)


def test_python_callbacks_strings_and_assertions_on_the_ordinary_executor():
    seen = []

    @tf_xopt.function(memory_limit="40KB", jit_compile=False)
    def fn(x, name):
        tf.py_function(seen.append, [name], [])
        with tf.control_dependencies([tf.debugging.assert_less(x[0, 0], 100.0)]):
            return kernel_product(x, Y, V), tf.strings.upper(name)

    assert_close(fn(X, tf.constant("a")), (WANT, tf.constant("A")))
    assert len(seen) == 1
    with pytest.raises(tf.errors.InvalidArgumentError):
        fn(X + 200, tf.constant("a"))


def test_functions_that_are_not_imported_still_run():
    def fn(x):
        total = tf.data.Dataset.range(4).map(lambda i: 2 * i).reduce(np.int64(0), tf.add)
        return kernel_product(x, Y, V) * tf.cast(total, tf.float32)

    assert check(fn, X, tensor_size_threshold="40KB", jit_compile=False).loops


def test_it_sees_through_nested_calls(jit):
    inner = tf_xopt.function(kernel, jit_compile=jit)
    assert check(
        lambda x, y, v: tf.function(lambda: inner(x, y))() @ v, X, Y, V, memory_limit="40KB", jit_compile=jit
    ).loops


def test_a_callee_s_limit_holds_where_the_caller_has_none():
    inner = limited(kernel_product)
    assert 0 < check(lambda x: 2 * inner(x, Y, V), X).peak <= 40_000


def test_a_compiled_callee_stays_compiled():
    inner = tf.function(kernel_product, jit_compile=True)
    rewritten = check(lambda x: 2 * inner(x, Y, V), X, memory_limit="40KB", jit_compile=False)
    graph_def = rewritten.function.get_concrete_function(X).graph.as_graph_def()
    [compiled] = [
        f for f in graph_def.library.function if "_XlaMustCompile" in f.attr and f.attr["_XlaMustCompile"].b
    ]
    assert "StatelessWhile" in {node.op for node in compiled.node_def}


def test_a_call_from_a_stock_function(jit):
    inner = limited(kernel_product)
    outer = tf.function(lambda x: 2 * inner(x, Y, V), jit_compile=jit)
    assert_close(outer(X), 2 * WANT)
    assert has_loop(outer.get_concrete_function(X))


def test_a_call_from_a_stock_function_with_open_sizes(tmp_path):
    inner = tf_xopt.function(kernel_product, memory_limit="40KB", dump_to=tmp_path)
    outer = tf.function(lambda x: 2 * inner(x, Y, V), input_signature=OPEN[:1])
    assert_close([outer(X), outer(X[:150])], [2 * WANT, 2 * WANT[:150]])
    assert [("tiles of" in path.read_text()) for path in tmp_path.glob("*/report.txt")] == [True, True]


def test_the_compiler_ir_is_the_rewritten_function_s():
    function = tf_xopt.function(kernel_product, OPEN, memory_limit="40KB")
    hlo = function.experimental_get_compiler_ir(X, Y, V)(stage="hlo")
    assert "while(" in hlo
    assert "f32[203,151" not in hlo
    specs = [tf.TensorSpec.from_tensor(t) for t in (X, Y, V)]
    assert "while(" in limited(kernel_product).experimental_get_compiler_ir(*specs)(stage="hlo")


def test_explain_runs_nothing():
    calls = tf.Variable(0)
    limited(lambda x: [calls.assign_add(1), kernel_product(x, Y, V)]).explain(x=tf.TensorSpec([203, 3]))
    assert calls.numpy() == 0


def test_flags_are_read_when_the_function_is_traced(monkeypatch):
    function = tf_xopt.function(kernel_product)
    monkeypatch.setenv("XOPT_FLAGS", "--strict --memory_limit=40KB --jit_compile=false")
    assert_close(function(X, Y, V), WANT)
    assert "ordinary executor" in str(function.explain(X, Y, V))
    assert has_loop(function.get_concrete_function(X, Y, V))


def test_a_shape_mistake_raises_what_tensorflow_would(jit):
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf_xopt.function(kernel_product, OPEN, jit_compile=jit)(X, Y, V[1:])


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="'memory_limt'; did you mean 'memory_limit'"):
        tf_xopt.function(memory_limt=1)
    with pytest.raises(TypeError, match="something callable"):
        tf_xopt.function("1GB")


def test_calls_from_many_threads():
    function = tf_xopt.function(kernel_product, OPEN, memory_limit="40KB")
    sizes = integers(3, 12).numpy() + 200
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda n: function(X[:n], Y, V), sizes)), [WANT[:n] for n in sizes])


def test_a_saved_module_holds_the_rewritten_function(tmp_path):
    module = tf.Module()
    module.weights = tf.Variable(V)
    module.apply = tf_xopt.function(
        lambda x: kernel_product(x, Y, module.weights), [tf.TensorSpec(X.shape)], memory_limit="40KB"
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.apply(X), WANT)
    assert has_loop(loaded.apply.get_concrete_function(X))
    assert_close(list(loaded.signatures["serving_default"](x=X).values()), [WANT])
