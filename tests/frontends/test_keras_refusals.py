"""A refusal comes out of Keras as ours, and names the layer and the user's line."""

import inspect
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import normal

import tf_xopt

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
X = normal(630, 1).numpy()
LIMIT = "1MB"  # the differences of 30 rows can be sorted within it, and those of 600 cannot


class Factor(keras.layers.Layer):
    def call(self, x):
        return x * tf.reduce_mean(tf.sort(tf.reshape(tf.stop_gradient(x - tf.transpose(x)), [-1]))[::7])


def new_model(**compile_arguments):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), Factor(name="my_factor")])
    model.compile("sgd", "mse", **compile_arguments)
    return model


def growing():
    """The sizes are unknown in the graph, and the second is too large."""
    spec = tf.TensorSpec([None, 1])
    batches = [(X[:30], X[:30]), (X[30:], X[30:])]
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=(spec, spec))


CALLS = {
    "fit": lambda m: m.fit(X, X, batch_size=600, verbose=0),
    "growing": lambda m: m.fit(growing(), shuffle=False, verbose=0),
    "validation": lambda m: m.fit(
        X[:30], X[:30], validation_data=(X, X), validation_batch_size=600, verbose=0
    ),
    "evaluate": lambda m: m.evaluate(growing(), verbose=0),
    "predict": lambda m: m.predict(growing(), verbose=0),
    "train_on_batch": lambda m: m.train_on_batch(X, X),
    "predict_on_batch": lambda m: [m.predict_on_batch(X[:n]) for n in (30, 600)],
}


def assert_is_ours(call):
    with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
        call()
    message, (lines, first) = str(refusal.value), inspect.getsourcelines(Factor.call)
    assert refusal.value.smallest_limit > 10**6
    assert "my_factor" in message and "in user code" not in message and "Arguments received" not in message
    places = set(re.findall(r"(\w+\.py):(\d+)", message))
    assert {file for file, _ in places} == {"test_keras_refusals.py"}
    assert any(first < int(line) < first + len(lines) for _, line in places)
    return refusal.value


@pytest.mark.parametrize(
    ("call", "steps"), [*((call, 1) for call in CALLS), ("fit", 2), ("growing", 2), ("predict", 2)]
)
def test_an_optimized_model(call, steps):
    model = new_model(steps_per_execution=steps, jit_compile=True)
    tf_xopt.optimize_model(model, memory_limit=LIMIT, jit_compile=False)
    assert_is_ours(lambda: CALLS[call](model))


@pytest.mark.filterwarnings("ignore:.*sizes that depend on data")
@pytest.mark.parametrize(("call", "steps"), [("fit", 1), ("growing", 2), ("predict", 1)])
def test_under_install(call, steps, jit):
    with tf_xopt.install(memory_limit=LIMIT, all_functions=not jit):
        assert_is_ours(lambda: CALLS[call](new_model(steps_per_execution=steps, jit_compile=jit)))


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
def test_a_compiled_function_within_a_layer():
    inner = Factor(name="my_factor")
    compiled = tf.function(lambda x: inner(x), jit_compile=True)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: compiled(x), (1,))])
    with tf_xopt.install(memory_limit=LIMIT):
        assert_is_ours(lambda: model.predict_on_batch(X))


@pytest.mark.parametrize("steps", [1, 2])
def test_training_goes_on_with_a_higher_limit(steps):
    model, stock = new_model(steps_per_execution=steps), new_model()
    stock.set_weights(model.get_weights())
    tf_xopt.optimize_model(model, memory_limit=LIMIT, jit_compile=False)

    def fit(model):
        return model.fit(X, X, batch_size=600, shuffle=False, verbose=0).history["loss"]

    refusal = assert_is_ours(lambda: fit(model))
    tf_xopt.optimize_model(model, memory_limit=10 * refusal.smallest_limit)
    np.testing.assert_allclose(fit(model), fit(stock), rtol=1e-3)


def test_other_errors_stay_as_they_are():
    model = tf_xopt.optimize_model(new_model(), jit_compile=False)
    with pytest.raises(ValueError, match=r"incompatible|Invalid input shape"):
        model.predict_on_batch(normal(4, 2))
