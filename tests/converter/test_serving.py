"""A model converted with `--jit_compile=false` must run where XLA is off, as in TensorFlow Serving."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from harness import kernel_product
from tensorflow.python.framework import kernels

from tf_xopt.converter import files

Spec = tf.TensorSpec
FILTER = np.ones([3, 3, 1, 1], "float32")


def scores(x):
    return tf.matmul(x, x, transpose_b=True)


def causal(x):
    mask = tf.linalg.band_part(tf.ones_like(scores(x)), -1, 0)
    return tf.nn.softmax(tf.where(mask > 0, scores(x), -1e9)) @ x


def halo(x):
    image = tf.sin(scores(x))[None, :, :, None]
    return tf.reduce_sum(tf.nn.max_pool2d(tf.tanh(tf.nn.conv2d(image, FILTER, 1, "SAME")), 2, 2, "VALID"), 2)


def gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.reduce_min(tf.reduce_sum((x[:, None] - 2 * x[None]) ** 2, -1), 0))
    return tape.gradient(loss, x)


def loop(x):
    return tf.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, kernel_product(x, x, v)), (0, x))[1]


def drawn(draw):
    return lambda x: tf.sin(scores(x) * draw([x.shape[0]] * 2)) @ x


PROGRAMS = {
    "split": (lambda x: kernel_product(x, x, x), 601),
    "unknown batch": (lambda x: tf.nn.softmax(scores(x)) @ x, None),
    "mask": (causal, 601),
    "mask of an unknown size": (causal, None),
    "halo": (halo, 601),
    "top k": (lambda x: list(tf.math.top_k(tf.sin(scores(x)), 5)), 601),
    "sort": (lambda x: tf.sort(tf.sin(scores(x)))[:, :20], 601),
    "gradient": (gradient, 601),
    "loop": (loop, 601),
    "stateful draw": (drawn(tf.random.normal), 601),
    "stateless draw": (drawn(lambda shape: tf.random.stateless_uniform(shape, [1, 2])), 601),
}


def needs_xla(graph_def):
    """The ops that have no kernel for the executor on a CPU, and the marks that ask for XLA."""
    functions = graph_def.library.function
    nodes = [*graph_def.node, *(node for function in functions for node in function.node_def)]
    ops = {node.op for node in nodes} - {function.signature.name for function in functions}
    found = {
        op
        for op in ops
        if "Xla" in op
        or not {"CPU", "DEFAULT"} & {k.device_type for k in kernels.get_registered_kernels_for_op(op).kernel}
    }
    marks = ("_XlaMustCompile", "_XlaCompile")
    return found | {m for each in (*nodes, *functions) for m in marks if m in each.attr and each.attr[m].b}


def converted(xopt, folder, fn, rows, *flags, is_compiled=None):
    module = tf.Module()
    module.f = tf.function(fn, [Spec([rows, 4])], autograph=False, jit_compile=is_compiled)
    tf.saved_model.save(module, str(folder / "in"), module.f)
    xopt("convert", folder / "in", folder / "out", "--memory_limit=1MB", "--max_unknown_dim=601", *flags)
    [graph_def] = files.read(folder / "out").graph_defs
    return graph_def


@pytest.mark.filterwarnings("ignore:.*drawn at random")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_model_for_the_executor_needs_no_xla(name, xopt, tmp_path):
    graph_def = converted(xopt, tmp_path, *PROGRAMS[name], "--jit_compile=false", "--verify")
    assert any("While" in node.op for function in graph_def.library.function for node in function.node_def)
    assert not needs_xla(graph_def)


@pytest.mark.parametrize("is_nested", [False, True])
def test_nor_does_one_that_was_saved_compiled(is_nested, xopt, tmp_path):
    fn = tf.function(loop, autograph=False, jit_compile=is_nested or None)
    flags = "--jit_compile=false", "--verify"
    graph_def = converted(xopt, tmp_path, lambda x: fn(x), 601, *flags, is_compiled=not is_nested or None)
    assert not needs_xla(graph_def)
    assert not tf.saved_model.load(str(tmp_path / "out")).f.function_spec.jit_compile


def test_a_model_for_xla_does(xopt, tmp_path):
    assert {"_XlaMustCompile", "XlaDynamicUpdateSlice"} <= needs_xla(
        converted(xopt, tmp_path, *PROGRAMS["split"])
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names a shared library")
def test_with_xla_switched_off_as_the_server_does_it(xopt, tmp_path):
    for jit in ("true", "false"):
        converted(xopt, tmp_path / jit, *PROGRAMS["split"], f"--jit_compile={jit}")
    code = """if True:
        import ctypes, tensorflow as tf
        library = ctypes.CDLL(f"{tf.sysconfig.get_lib()}/libtensorflow_cc.so.2")
        library._ZN10tensorflow21DisableXlaCompilationEv()
        for jit in ("false", "true"):
            print(float(tf.saved_model.load(f"{jit}/out").f(tf.ones([601, 4]))[0, 0]))
    """
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout == "601.0\n"
    assert "XLA compilation disabled" in run.stderr
