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


@pytest.mark.skipif(np.__version__ < "2", reason="Keras cannot save any model with NumPy 1")
def test_saving_and_copying(tmp_path):
    model = tf_xopt.optimize_model(new_model(), **OPTIONS)
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    model.export(str(tmp_path / "exported"), verbose=False)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    for other in (loaded, clone, exported.serve, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        np.testing.assert_allclose(other(X), model(X), atol=1e-6)
    before = model.get_weights()[0]
    loaded.train_on_batch(X, Y)
    np.testing.assert_array_equal(model.get_weights()[0], before)
