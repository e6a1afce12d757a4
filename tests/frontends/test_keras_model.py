"""A model that is compiled again trains as it would without tf_xopt, and within the limit."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import normal, split_reports

import tf_xopt

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
needs_saving = pytest.mark.skipif(np.__version__ < "2", reason="Keras cannot save any model with NumPy 1")
X, Y = normal(64, 2).numpy(), normal(64, 1).numpy()
OPTIONS = {"memory_limit": "100KB", "jit_compile": False}


def new_model():
    """As written, each hidden tensor of a batch takes 131 KB."""
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(512, "tanh"), keras.layers.Dense(1)])


@pytest.fixture(autouse=True)
def no_seed_afterwards():
    yield
    tf.random.set_seed(None)


def fine_tune(model, prepare=lambda model: None, **compile_arguments):
    """Trains all layers, and then the last one with another optimiser, loss and metric."""
    model.compile("sgd", "mse")
    prepare(model)
    model.train_on_batch(X, Y), model.test_on_batch(X, Y)
    first_optimizer, frozen = model.optimizer, model.layers[0].kernel.numpy()
    model.layers[0].trainable = False
    model.compile(keras.optimizers.SGD(1e-3, 0.9), "mae", metrics=["mse"], **compile_arguments)
    history = model.fit(X, Y, batch_size=64, epochs=2, shuffle=False, verbose=0).history
    np.testing.assert_array_equal(model.layers[0].kernel.numpy(), frozen)
    assert (int(first_optimizer.iterations), int(model.optimizer.iterations)) == (1, 2)
    return [*history["loss"], *history["mse"], *model.test_on_batch(X, Y)]


@pytest.fixture(scope="module")
def want():
    return fine_tune(new_model())


def test_compiling_again(want, tmp_path):
    def prepare(model):
        tf_xopt.optimize_model(model, dump_to=tmp_path, **OPTIONS)

    np.testing.assert_allclose(fine_tune(new_model(), prepare, jit_compile=True), want, rtol=1e-4)
    reports = split_reports(tmp_path)
    assert len(reports) == 4  # training and testing, for each compile
    assert all(report["peak_bytes_after"] <= 100_000 for report in reports)


def test_optimizing_twice_and_before_compiling(want, tmp_path):
    model = tf_xopt.optimize_model(tf_xopt.optimize_model(new_model(), **OPTIONS), dump_to=tmp_path)
    np.testing.assert_allclose(fine_tune(model), want, rtol=1e-4)
    assert len(split_reports(tmp_path)) == 4


def test_compiling_again_under_install(want, tmp_path):
    with tf_xopt.install(memory_limit="100KB", all_functions=True, dump_to=tmp_path):
        np.testing.assert_allclose(fine_tune(new_model()), want, rtol=1e-4)
    assert len(split_reports(tmp_path)) == 4


def test_a_step_that_is_called_directly_or_made_again():
    model = tf_xopt.optimize_model(new_model(), **OPTIONS)
    batch = tf.constant(X), tf.constant(Y)
    errors = model(X).numpy() - Y
    for loss, want in (("mse", np.mean(errors**2)), ("mae", np.mean(abs(errors)))):
        model.compile("sgd", loss)
        np.testing.assert_allclose(model.test_step(batch)["loss"], want, rtol=1e-5)
    model.predict_on_batch(X)
    model.layers[1].activation = keras.activations.relu
    model.make_predict_function(force=True)
    np.testing.assert_allclose(model.predict_on_batch(X), model(X), atol=1e-6)


@needs_saving
def test_saving_and_copying(tmp_path):
    model = tf_xopt.optimize_model(new_model(), **OPTIONS)
    model.compile("sgd", "mse", jit_compile=True)
    model.train_on_batch(X, Y), model.predict_on_batch(X)
    tf.saved_model.save(model, str(tmp_path / "saved"))
    model.save(tmp_path / "model.keras")
    model.export(str(tmp_path / "exported"), verbose=False)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    for other in (loaded, clone, exported.serve, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        np.testing.assert_allclose(other(X), model(X), atol=1e-6)
    assert loaded.jit_compile is True and loaded.run_eagerly is False
    before = model.get_weights()[0]
    loaded.train_on_batch(X, Y)
    np.testing.assert_array_equal(model.get_weights()[0], before)


@pytest.mark.parametrize(("is_compiled", "steps"), [(True, 1), (True, 2), (False, 1)])
def test_the_model_s_settings_stay_and_each_batch_size_gets_a_plan(is_compiled, steps, tmp_path):
    model, seen = new_model(), set()
    model.compile("sgd", "mse", jit_compile=not is_compiled)
    tf_xopt.optimize_model(model, dump_to=tmp_path, **OPTIONS)
    assert model.jit_compile is not is_compiled
    model.compile("sgd", "mse", jit_compile=is_compiled, steps_per_execution=steps)
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.add((model.jit_compile, model.run_eagerly))
    )
    model.fit(np.tile(X, (2, 1))[:120], np.tile(Y, (2, 1))[:120], 64, verbose=0, callbacks=[watch])
    assert seen == {(is_compiled, False)}
    assert model.get_compile_config()["jit_compile"] is is_compiled
    reports = split_reports(tmp_path)
    assert len(reports) == 2
    assert all(report["peak_bytes_after"] <= 100_000 and not report["jit_compile"] for report in reports)


@needs_saving
def test_callbacks(tmp_path):
    def fit(model, name):
        model.compile("sgd", "mse")
        path = tmp_path / f"{name}.weights.h5"
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch)),
            keras.callbacks.EarlyStopping(min_delta=9, patience=2, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
            keras.callbacks.BackupAndRestore(tmp_path / name),
        ]
        history = model.fit(X, Y, 64, 9, 0, callbacks, validation_data=(X, Y), shuffle=False).history
        restored = model.predict_on_batch(X)
        model.load_weights(path)
        return [*history["val_loss"], *restored[:3, 0], *model.predict_on_batch(X)[:3, 0]]

    got = fit(tf_xopt.optimize_model(new_model(), jit_compile=False), "ours")
    np.testing.assert_allclose(got, fit(new_model(), "stock"), rtol=1e-4, atol=1e-6)


def test_keras_2(tmp_path):
    legacy = pytest.importorskip("tf_keras")
    model = legacy.Sequential([legacy.layers.Dense(512, "tanh", input_shape=(2,)), legacy.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    want = model.evaluate(X, Y, batch_size=60, verbose=0)
    tf_xopt.optimize_model(model, dump_to=tmp_path, **OPTIONS)
    np.testing.assert_allclose(model.evaluate(X, Y, batch_size=60, verbose=0), want, rtol=1e-5)
    report = tf_xopt.explain_model(model, X, Y, 64)
    assert model.jit_compile and len(split_reports(tmp_path)) == 2 and report.peak_bytes_after <= 100_000


def test_a_mirrored_model(tmp_path):
    # Collectives would take the keys of another test's strategy.
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())

    def fit(prepare):
        with strategy.scope():
            model = prepare(new_model())
            model.compile("adam", "mse")
        history = model.fit(X, Y, batch_size=60, epochs=2, shuffle=False, verbose=0).history
        with pytest.raises(ValueError, match="one replica"):
            tf_xopt.explain_model(model, X, Y)
        return [*history["loss"], *model.predict(X, verbose=0)[:3, 0]]

    got = fit(lambda model: tf_xopt.optimize_model(model, memory_limit="10MB", dump_to=tmp_path))
    np.testing.assert_allclose(got, fit(lambda model: model), rtol=1e-3)
    assert list(tmp_path.iterdir())


class Generator(keras.Model):
    """Has the methods by which a KerasHub task generates, for where KerasHub is not installed."""

    def compile(self, pick=tf.argmax, **arguments):
        super().compile(**arguments)
        self.pick, self.generate_function = pick, None

    def generate_step(self, x, steps):
        for _ in tf.range(steps):  # needs AutoGraph
            x = tf.gather(X, self.pick(self(x)[:, 0] * X[:, :1], 0))
        return x

    def make_generate_function(self):
        if self.generate_function is None:
            compiled = tf.function(self.generate_step, jit_compile=self.jit_compile)
            self.generate_function = self.generate_step if self.run_eagerly else compiled
        return self.generate_function


def test_generating_with_one_sampler_and_then_another(tmp_path):
    def generated(prepare):
        backbone = new_model()
        model = prepare(Generator(backbone.inputs[0], backbone.outputs[0]))
        for pick in (tf.argmax, tf.argmin):
            model.compile(pick, jit_compile=False)
            yield model.make_generate_function()(X, steps=3)

    got = list(generated(lambda m: tf_xopt.optimize_model(m, memory_limit="100KB", dump_to=tmp_path)))
    np.testing.assert_array_equal(got, list(generated(lambda model: model)))
    assert len(split_reports(tmp_path)) == 2 and not np.array_equal(*got)
