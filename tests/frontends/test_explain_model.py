"""`explain_model` gives the plan that Keras's own calls use, and leaves no trace."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import normal, split_reports

import tf_xopt

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
X, Y = normal(150, 2).numpy(), normal(150, 1).numpy()


def new_model(optimizer="adam", is_built=True, **compile_arguments):
    layers = [keras.layers.Dense(512, "tanh"), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,))] * is_built + layers)
    model.compile(optimizer, "mse", metrics=["mae"], **compile_arguments)
    return model


def batch_of(report):
    """The size of the batch, as the hidden tensors show it."""
    types = [tensor["type"] for tensor in json.loads(report.to_json())["largest_tensors"]]
    return next(int(type.split("[")[1].split(",")[0]) for type in types if type.endswith(",512]"))


def plan_of(report):
    loops = [entry["loop"] for entry in report["entries"] if "loop" in entry]
    return report["peak_bytes_before"], report["peak_bytes_after"], report["flops_after"], loops


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[:50], Y[:50]


@pytest.mark.parametrize(("call", "steps"), [("fit", 1), ("fit", 2), ("predict", 1), ("install", 1)])
def test_the_plan_is_the_one_that_runs(call, steps, tmp_path):
    model, data = new_model(steps_per_execution=steps), (X,) if call == "predict" else (X, Y)
    options = {"memory_limit": "200KB", "dump_to": tmp_path}
    with tf_xopt.install(all_functions=call == "install", **options):
        if call != "install":
            tf_xopt.optimize_model(model, jit_compile=False, **options)
        report = tf_xopt.explain_model(model, *data, batch_size=128)
        (model.predict if call == "predict" else model.fit)(*data, batch_size=128, verbose=0)
    explained, run, *_ = sorted(map(plan_of, split_reports(tmp_path)), key=lambda plan: -plan[0])
    # Under `install`, Keras's release decides whether the batch size is traced, which shows before planning.
    assert explained[1:] == run[1:] and (explained[0] == run[0] or call == "install")
    assert explained[1] == report.peak_bytes_after <= 200_000


def pairs():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def doubled(x, y):
    return tf.concat([x, x], 0), tf.concat([y, y], 0)


@pytest.fixture(scope="module")
def small():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(512), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return tf_xopt.optimize_model(model, jit_compile=False, disable_passes="all")


FORMS = {
    "arrays": (lambda: (X.astype("float64"), Y), 32),
    "few": (lambda: (tf.constant(X[:9]), tf.constant(Y[:9]), 64), 9),
    "list": (lambda: ([X], None, 40), 40),
    "specs": (lambda: (tf.TensorSpec([None, 2], "float64"), tf.TensorSpec([None, 1]), 48), 48),
    "spec and array": (lambda: (tf.TensorSpec([150, 2]), Y), 32),
    "dataset": (lambda: (pairs().batch(24).prefetch(1),), 24),
    "short dataset": (lambda: (pairs().take(5).batch(24),), 5),
    "mapped dataset": (lambda: (pairs().batch(24).map(doubled),), 48),
    "filtered dataset": (lambda: (pairs().batch(140).filter(lambda x, y: len(x) < 99),), 10),
    "PyDataset": (lambda: (Batches(),), 50),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_data(small, form):
    arguments, size = FORMS[form]
    report = tf_xopt.explain_model(small, *arguments())
    assert batch_of(report) == size
    assert report.name == ("predict_step" if form == "list" else "train_step")


def test_named_inputs_and_outputs():
    inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((), dtype="int32", name="b")}
    hidden = keras.layers.Dense(512)(inputs["a"]) + keras.layers.Embedding(3, 512)(inputs["b"])
    model = keras.Model(inputs, {"y": keras.layers.Dense(1)(hidden)})
    model.compile("sgd", "mse")
    assert batch_of(tf_xopt.explain_model(model, {"a": X, "b": np.arange(150) % 3}, {"y": Y}, 20)) == 20


def test_a_generator_loses_one_batch_and_says_so(small):
    batches = ((X[:n], Y[:n]) for n in (7, 8))
    with pytest.warns(tf_xopt.XoptWarning, match="generator"):
        assert batch_of(tf_xopt.explain_model(small, batches)) == 7
    assert len(next(batches)[0]) == 8


@pytest.mark.parametrize("is_built", [True, False])
def test_training_is_the_same_afterwards(is_built):
    def trained(is_explained):
        keras.utils.set_random_seed(0)
        optimizer = keras.optimizers.AdamW(weight_decay=9.0)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        model = new_model(keras.optimizers.LossScaleOptimizer(optimizer), is_built)
        data, before = pairs().shuffle(150, seed=1).batch(75).map(doubled), len(model.optimizer.variables)
        if is_explained:
            tf_xopt.explain_model(model, data)
            assert not optimizer.built and len(model.optimizer.variables) == before
            assert "train_step" not in vars(model)
        history = model.fit(data, shuffle=False, verbose=0).history
        return [history["loss"], history["mae"], optimizer.iterations.numpy(), *model.get_weights()]

    for got, want in zip(trained(True), trained(False), strict=True):
        np.testing.assert_array_equal(got, want)
    tf.random.set_seed(None)


def test_a_trained_model_keeps_its_state():
    model = tf_xopt.optimize_model(new_model(), jit_compile=False)
    model.train_on_batch(X, Y)
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    before, function = [v.numpy() for v in variables], model.train_function
    tf_xopt.explain_model(model, X, Y)
    assert model.train_function is function
    for variable, want in zip(variables, before):
        np.testing.assert_array_equal(variable.numpy(), want)


def test_the_flags_apply_to_a_model_that_is_not_optimized(monkeypatch):
    monkeypatch.setenv("XOPT_FLAGS", "--strict --memory_limit=8")
    with pytest.raises(tf_xopt.MemoryLimitError):
        tf_xopt.explain_model(new_model(), X)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (X, Y[:9]), ValueError, "same number of samples"),
        (lambda: (tf.TensorSpec([9, 2]), Y), ValueError, "same number of samples"),
        (lambda: (tf.TensorSpec([9, None]),), ValueError, "a size on each other axis"),
        (lambda: (X, Y, 0), ValueError, "batch_size must be a positive"),
        (lambda: (X[:0], Y[:0]), ValueError, "no samples"),
        (lambda: (pairs().take(0).batch(2),), ValueError, "no samples"),
        (lambda: (pairs().batch(2), Y), ValueError, "holds its own targets"),
        (lambda: (X.tolist(),), TypeError, "must be arrays"),
    ],
)
def test_bad_data(small, arguments, error, message):
    with pytest.raises(error, match=message):
        tf_xopt.explain_model(small, *arguments())


def test_bad_models():
    with pytest.raises(TypeError, match="needs a Keras model, not Dense"):
        tf_xopt.explain_model(keras.layers.Dense(1), X)
    with pytest.raises(ValueError, match="must be compiled"):
        tf_xopt.explain_model(keras.Sequential([keras.layers.Dense(1)]), X, Y)
