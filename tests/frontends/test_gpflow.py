"""GPflow's own models. They need the environment of `scripts/test --gpflow`."""

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, check, normal, split_reports

import tf_xopt

gpflow = pytest.importorskip("gpflow")
X = normal(3001, 2, dtype="float64").numpy()
Y = np.sin(X[:, :1])
LIMIT = "800KB"  # one matrix of data by inducing points is 960 KB


def sgpr():
    return gpflow.models.SGPR((X, Y), gpflow.kernels.Matern32(), X[:40] + 0.1)


def svgp():
    model = gpflow.models.SVGP(gpflow.kernels.Matern32(), gpflow.likelihoods.Gaussian(), X[:40] + 0.1)
    model.q_mu.assign(normal(40, 1, dtype="float64"))
    return model


@pytest.mark.parametrize("build", [sgpr, svgp])
def test_loss_gradients_and_predictions(build):
    model = build()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.training_loss() if build is sgpr else model.training_loss((x, y))
        return loss, tape.gradient(loss, model.trainable_variables)

    assert check(step, X, Y, memory_limit=LIMIT).loops
    assert check(lambda x: model.predict_f(x), X + 0.5, memory_limit=LIMIT).loops


@pytest.mark.parametrize("way", ["compiled", "all_functions", "wrapped loss"])
def test_training_with_scipy(way, tmp_path):
    def train(wrap=lambda loss: loss, **arguments):
        model = sgpr()
        loss = wrap(model.training_loss)
        gpflow.optimizers.Scipy().minimize(
            loss, model.trainable_variables, options={"maxiter": 3}, **arguments
        )
        return [variable.numpy() for variable in model.trainable_variables]

    want, options = train(), {"memory_limit": "1200KB", "dump_to": tmp_path}
    if way == "wrapped loss":
        got = train(tf_xopt.function(**options))
    else:
        with tf_xopt.install(all_functions=way == "all_functions", **options):
            got = train(tf_fun_args={"jit_compile": way == "compiled"})
    assert_close(got, want, 1e-5)
    assert split_reports(tmp_path)


def test_the_default_minimize_gets_advice():
    model = sgpr()
    with tf_xopt.install(), pytest.warns(tf_xopt.XoptWarning, match="--all_functions"):
        gpflow.optimizers.Scipy().minimize(
            model.training_loss, model.trainable_variables, options={"maxiter": 1}
        )
