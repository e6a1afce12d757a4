"""Unchanged programs: `install()`, `xopt run` and Keras."""

import os
import subprocess
import sys
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import EXAMPLES, assert_close, integers, kernel_arguments, kernel_product, normal, split_reports

import tf_xopt

X, Y, V = kernel_arguments()
V = abs(V)  # nothing cancels, so each entry can be held to its own size
WANT = kernel_product(X, Y, V)


def test_compiled_functions_are_rewritten_only_while_installed(tmp_path):
    earlier = tf.function(kernel_product, jit_compile=True)
    earlier(X, Y, V)
    with tf_xopt.install(memory_limit="40KB", dump_to=tmp_path):
        assert_close([earlier(X, Y, V), tf.function(kernel_product, jit_compile=True)(X, Y, V)], [WANT, WANT])
    assert len(split_reports(tmp_path)) == 2
    earlier(X[:200], Y, V)
    tf_xopt.install(memory_limit=1)
    with pytest.raises(tf_xopt.MemoryLimitError):
        earlier(X, Y, V)
    tf_xopt.uninstall()
    tf_xopt.uninstall()
    assert_close(earlier(X, Y, V), WANT)
    assert len(split_reports(tmp_path)) == 2


def test_uncompiled_functions_need_all_functions(tmp_path):
    with (
        tf_xopt.install(memory_limit="40KB", dump_to=tmp_path),
        pytest.warns(tf_xopt.XoptWarning, match="--all_functions"),
    ):
        tf.function(kernel_product)(X, Y, V)
    assert not split_reports(tmp_path)
    with tf_xopt.install(memory_limit="40KB", dump_to=tmp_path, all_functions=True):
        assert_close(tf.function(kernel_product)(X, Y, V), WANT)
    [report] = split_reports(tmp_path)
    assert not report["jit_compile"]


def attention_model(dropout=0.1, **compile_arguments):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((96, 2))
    attended = keras.layers.MultiHeadAttention(2, 2, dropout=dropout)(tokens, tokens)
    model = keras.Model(tokens, keras.layers.Dense(3)(keras.layers.GlobalAveragePooling1D()(attended)))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **compile_arguments)
    return model


def exercise(model):
    """With a short last batch."""
    x, y = normal(19, 96, 2).numpy(), integers(3, 19).numpy()
    losses = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0).history["loss"]
    losses += [model.train_on_batch(x[:3], y[:3]), model.evaluate(x, y, batch_size=8, verbose=0)]
    return np.array(losses, "float32"), model.predict(x, batch_size=8, verbose=0)


def test_keras(jit, tmp_path):
    want = exercise(attention_model(jit_compile=jit))
    with tf_xopt.install(all_functions=not jit, memory_limit="500KB", dump_to=tmp_path):
        assert_close(exercise(attention_model(jit_compile=jit)), want)
    assert len(split_reports(tmp_path)) >= 4


@pytest.mark.slow
def test_one_keras_model(tmp_path):
    want = exercise(attention_model(dropout=0, jit_compile=False))
    model = tf_xopt.optimize_model(attention_model(dropout=0), memory_limit="500KB", dump_to=tmp_path)
    assert_close(exercise(model), want, tolerance=1e-3)  # some logits are sums that nearly cancel
    assert len(split_reports(tmp_path)) >= 4


def test_keras_s_default_compile_gets_advice():
    with tf_xopt.install(), pytest.warns(tf_xopt.XoptWarning, match="--all_functions"):
        attention_model().predict(normal(2, 96, 2), verbose=0)


def xopt_run(*words, cwd, **environment):
    command = [sys.executable, "-m", "tf_xopt", "run", *map(str, words)]
    return subprocess.run(command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True)


@pytest.mark.slow
def test_a_transformer_follows_the_stock_loss_curve(tmp_path):
    script = [EXAMPLES / "keras_transformer.py", "--length=128", "--blocks=1"]
    stock = subprocess.run([sys.executable, *script], capture_output=True, text=True, check=True)
    ours = xopt_run("--memory_limit=4MB", "--dump_to", "dump", *script, cwd=tmp_path)
    assert ours.returncode == 0, ours.stderr
    curves = [[float(line.split()[-1]) for line in run.stdout.splitlines()] for run in (ours, stock)]
    assert len(curves[0]) == 20
    np.testing.assert_allclose(*curves, rtol=1e-3)
    assert split_reports(tmp_path / "dump")
    assert "nothing was rewritten" not in ours.stderr


def test_exla_s_flag_line_with_auto_clustering(tmp_path):
    """The kernel matrix is 1.3 GB."""
    script = """
        import sys
        import numpy as np
        import tensorflow as tf

        x = np.linspace(0, 9, 18_000, dtype="float32")[:, None]
        result = tf.function(lambda x: tf.exp(-tf.square(x - tf.transpose(x))) @ x)(tf.constant(x))
        np.testing.assert_allclose(result[::999], np.exp(-np.square(x[::999] - x.T)) @ x, rtol=1e-4)
        sys.exit(int(sys.argv[2]))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    environment = {
        "XOPT_FLAGS": "--xla_dump_hlo_as_text --xla_dump_hlo_as_dot --xla_dump_to=./xla-dump/ --strict "
        "--xla_disable_hlo_passes=tensor-splitter --xla_tensor_size_threshold=1GB "
        "--xla_tensor_split_size=100MB",
        "TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
    }
    run = xopt_run("--all_functions", "script.py", "--status", "7", cwd=tmp_path, **environment)
    assert run.returncode == 7, run.stderr
    [report] = split_reports(tmp_path / "xla-dump")
    assert report["peak_bytes_after"] < 3 * 10**8


def test_run_warns_when_it_rewrote_nothing(tmp_path):
    (tmp_path / "script.py").write_text("print(__name__)")
    run = xopt_run("script.py", cwd=tmp_path)
    assert (run.returncode, run.stdout) == (0, "__main__\n")
    assert "nothing was rewritten. Pass --all_functions" in run.stderr
