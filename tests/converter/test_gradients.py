"""A stored model can be fine-tuned with stock TensorFlow, however it came to be rewritten."""

import functools
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, integers, normal, op_counts, quietly, run_graph_def

import tf_xopt
from tf_xopt.tf_internals import SavedModel

ROWS, LIMIT = 150, 150_000
X, U, W = (normal(*shape, dtype="float64", seed=i) for i, shape in enumerate([(ROWS, 3), (ROWS, 3), (3, 3)]))
OPEN = tf.TensorSpec([None, 3], X.dtype, "x")


def attend(x):
    return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 4) @ x


def ops_in(folder):
    return op_counts(SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def)


def gradients(fn, x, variables=()):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = tf.reduce_sum(tf.nest.flatten(fn(x))[0] ** 2)
    return value, tape.gradient(value, [x, *variables])


def save(folder, fn, wrap=tf.function, spec=OPEN, saving=None, **attributes):
    module = tf.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    module.f = wrap(fn, input_signature=[spec], autograph=False)
    tf.saved_model.save(module, str(folder), module.f, saving)
    return folder


@pytest.fixture(params=["saved", "converted"])
def stored(request, tmp_path, xopt, jit):
    """Gives a function's model as stock loads it: as it was written, and rewritten in one of the two ways."""

    def stored(fn, limit=LIMIT, spec=OPEN, options=(), **attributes):
        stock, ours = save(tmp_path / "stock", fn, spec=spec, **attributes), tmp_path / "ours"
        options = {"memory_limit": limit, "max_unknown_dim": ROWS, "jit_compile": jit, **dict(options)}
        if request.param == "saved":
            quietly(save, ours, fn, functools.partial(tf_xopt.function, **options), spec, **attributes)
        else:
            xopt("convert", stock, ours, *(f"--{name}={value}" for name, value in options.items()))
        return tf.saved_model.load(str(stock)), tf.saved_model.load(str(ours))

    stored.folder = tmp_path / "ours"
    return stored


def test_weights_lookups_and_custom_gradients(stored):
    w, rows, scale = tf.Variable(W), tf.Variable(U), tf.Variable(W[0], trainable=False)

    @tf.custom_gradient
    def clipped(x):
        y = tf.tanh(x)
        return y, lambda upstream: tf.clip_by_value(upstream, -0.5, 0.5) * y * scale

    def fn(x):
        h = clipped(x @ w + tf.gather(rows, tf.argsort(x[:, 0])))
        return attend(h) * tf.stop_gradient(h), tf.argmax(h, 1)

    models = stored(fn, w=w, rows=rows, scale=scale)
    assert ops_in(stored.folder)["StatelessWhile"] >= 2

    def tuned(model):
        model.scale.assign(W[1])
        model.w.assign_add(W)
        calls = (model.f, X), (model.f, X[:7]), (model.signatures["serving_default"], X)
        return [gradients(f, x, [model.w, model.rows]) for f, x in calls]

    want, got = map(tuned, models)
    assert isinstance(got[0][1][2], tf.IndexedSlices)
    assert_close(got, want, 1e-8)


def test_the_sizes_of_results_follow_from_those_of_inputs(stored):
    w = tf.Variable(W)

    def fn(x):
        wide = tf.reshape(tf.tanh(x @ w)[:, :, None] * tf.range(100.0, dtype=x.dtype), [tf.shape(x)[0], 300])
        return tf.concat([tf.reshape(wide @ tf.ones([300, 6], x.dtype), [-1, 3]), x[1:]], 0)

    stock, ours = stored(fn, w=w)
    for x in (X, X[:7]):
        assert_close(gradients(ours.f, x, [ours.w]), gradients(stock.f, x, [stock.w]), 1e-8)


@pytest.mark.parametrize("spec", [OPEN, tf.TensorSpec(X.shape, X.dtype)], ids=["open", "known"])
def test_a_result_whose_size_depends_on_data(stored, spec):
    w = tf.Variable(W)
    stock, ours = stored(lambda x: tf.tanh(tf.boolean_mask(x @ w, x[:, 0] > 0)), "1GB", spec, w=w)
    assert_close(gradients(ours.f, X, [ours.w]), gradients(stock.f, X, [stock.w]), 1e-8)


def test_words_that_are_looked_up_in_a_table_and_an_embedding(stored):
    keys = tf.lookup.KeyValueTensorInitializer(list("abc"), tf.range(3, dtype=tf.int64))
    table, rows = tf.lookup.StaticHashTable(keys, 3), tf.Variable(U[:4])

    def fn(lines):
        ids = table.lookup(tf.strings.split(lines).to_sparse())
        return attend(tf.nn.safe_embedding_lookup_sparse(rows, ids))

    def gradient(model):
        with tf.GradientTape() as tape:
            y = model.f(["a b", "c", "", "b z a"] * 30)
        return y, tf.convert_to_tensor(tape.gradient(y, model.rows))

    stock, ours = stored(fn, "1GB", tf.TensorSpec([120], tf.string), table=table, rows=rows)
    assert_close(gradient(ours), gradient(stock), 1e-8)


def test_a_gradient_sees_the_draws_of_its_forward_pass(stored):
    _, model = stored(lambda x: tf.nn.dropout(attend(x), 0.5) * x)
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = model.f(X)
    kept = tf.cast(y != 0, X.dtype)
    want = gradients(lambda x: tf.sqrt(tf.reduce_sum(attend(x) * kept * 2 * x) + 1e3), X)[1]
    assert 0.3 < np.mean(kept) < 0.7
    assert_close([tape.gradient(y, X)], want, 1e-8)


def second_derivative(model):
    return gradients(lambda x: gradients(model.f, x)[1], X, [model.w])


def test_a_second_derivative_is_right_where_nothing_is_split(stored):
    w = tf.Variable(W)
    stock, ours = stored(lambda x: tf.sin(x @ tf.transpose(x) @ (x @ w)) * tf.stop_gradient(x), "1GB", w=w)
    assert_close(second_derivative(ours), second_derivative(stock), 1e-7)


def test_and_is_an_error_where_something_is(stored):
    w = tf.Variable(W)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"only a first derivative|StringToNumber"):
        second_derivative(stored(lambda x: attend(x @ w), w=w)[1])


def test_a_gradient_that_cannot_fit_costs_only_the_gradient(stored):
    @tf.custom_gradient
    def dear(x):
        return x + 1, lambda upstream: tf.linalg.inv(tf.exp(x @ tf.transpose(x))) @ upstream

    stock, ours = stored(lambda x: attend(dear(x)))
    assert_close(ours.f(X), stock.f(X), 1e-8)
    with pytest.raises(LookupError, match="its gradient needs a memory limit of"):
        gradients(ours.f, X)


def test_it_can_be_left_out(stored):
    stock, ours = stored(attend, options={"store_gradients": False})
    assert_close(ours.f(X), stock.f(X), 1e-8)
    assert not ops_in(stored.folder)["IdentityN"]
    with pytest.raises(LookupError, match="store_gradients is off"):
        gradients(ours.f, X)


def test_saving_says_why_it_has_no_gradient(tmp_path):
    wrap = functools.partial(tf_xopt.function, memory_limit=LIMIT, max_unknown_dim=ROWS)
    with pytest.warns(tf_xopt.XoptWarning, match="saved without a gradient: TensorFlow cannot differentiate"):
        save(tmp_path, lambda x: attend(tf.raw_ops.PreventGradient(input=x)), wrap)
    plain = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    assert not ops_in(save(tmp_path / "plain", attend, wrap, saving=plain))["IdentityN"]


def test_a_graph_that_was_traced_for_running_never_gives_a_wrong_gradient(tmp_path):
    def fn(x):
        return attend(x) * tf.stop_gradient(x)

    module = tf.Module()
    module.f = tf_xopt.function(fn, memory_limit=LIMIT, jit_compile=False).get_concrete_function(X)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.f(X), fn(X), 1e-8)
    with pytest.raises(LookupError, match=r"Save the tf_xopt\.function itself"):
        gradients(loaded.f, X)


def test_a_call_that_is_planned_in_python_is_not_saved(tmp_path):
    inner = tf_xopt.function(attend)
    traced = tf.function(lambda x: inner(x)).get_concrete_function(OPEN)
    with pytest.raises(ValueError, match="Give it max_unknown_dim"):
        tf.saved_model.save(tf.Module(), str(tmp_path), traced)


def test_an_exported_keras_model_trains_without_tf_xopt(tmp_path, xopt):
    """Swish has a custom gradient, and the recurrent layer a loop."""
    layers = [keras.layers.Embedding(50, 4), keras.layers.GRU(4), keras.layers.Dense(4096, "swish")]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers, keras.layers.Dense(1)])
    model.export(str(tmp_path / "in"), verbose=False)
    for name in ("out", "again"):
        printed = xopt(
            "convert", tmp_path / "in", tmp_path / name, "--memory_limit=20MB", "--max_unknown_dim=2000"
        )
    assert ops_in(tmp_path / "out")["XlaDynamicSlice"], printed
    assert len({(tmp_path / name / "saved_model.pb").read_bytes() for name in ("out", "again")}) == 1
    np.save(tmp_path / "x.npy", integers(50, 777, 3))
    script = """if True:
        import sys, numpy as np, tensorflow as tf
        def gradients(name):
            model = tf.saved_model.load(name)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model.serve(np.load("x.npy")) - 1) ** 2)
            return list(map(tf.convert_to_tensor, tape.gradient(loss, list(model.trainable_variables))))
        for want, got in zip(gradients("in"), gradients("out"), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-6)
        assert "tf_xopt" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("limit", [LIMIT, 10**9])
def test_a_bare_graph_keeps_its_custom_gradients_unless_it_is_split(limit, jit):
    concrete = tf.function(lambda x: tf.nn.silu(x @ tf.transpose(x)) @ x).get_concrete_function(X)
    source, (result,) = concrete.inputs[0].name, [t.name for t in concrete.outputs]
    graph_def, report = tf_xopt.optimize_graph_def(
        concrete.graph.as_graph_def(), [result], memory_limit=limit, jit_compile=jit
    )
    assert report.peak_bytes_after <= limit
    ops = op_counts(graph_def)
    assert (ops["IdentityN"], ops["PreventGradient"]) == ((0, 1) if limit == LIMIT else (1, 0))
    if not jit:
        assert_close(run_graph_def(graph_def, {source: X}, [result])[0], concrete(X).numpy(), 1e-8)


@pytest.mark.parametrize("limit", ["3MB", "1GB"])
def test_a_loop_and_a_convolution_that_is_pinned_to_the_cpu_run_in_a_session(stored, limit):
    """Where Grappler sees the inside of a compiled function."""
    w = tf.Variable(normal(3, 3, 3, 32))

    def fn(x):
        x *= tf.while_loop(lambda *_: True, lambda s: [tf.cos(s)], [x[0, 0, 0]], maximum_iterations=2)[0]
        with tf.device("/CPU:0"):
            return tf.reduce_mean(
                tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, w, 1, "SAME"), tf.ones([32]))), [1, 2]
            )

    x = normal(64, 24, 24, 3)
    images = x.numpy()
    stock, ours = stored(fn, limit, tf.TensorSpec(x.shape), w=w)
    assert_close(ours.signatures["serving_default"](x), stock.signatures["serving_default"](x), 1e-4)
    assert_close(gradients(ours.f, x, [ours.w])[1][1], gradients(stock.f, x, [stock.w])[1][1], 1e-2)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(stored.folder)).signature_def
        served = signature["serving_default"]
        got = session.run(served.outputs["output_0"].name, {served.inputs["x"].name: images})
    assert_close(got, stock.f(x).numpy(), 1e-4)
