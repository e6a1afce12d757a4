import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from comparison import assert_computes
from harness import kernel_arguments, kernel_product

from tf_xopt.sizes import parse_size
from tf_xopt.tf_internals import TENSORFLOW

FLAGS = ["--memory_limit=80KB", "--input_shape=x:1000x3"]
PROGRAM = """
#include <cstdio>
#include "model.h"
int main() {
  demo::Kernel kernel;
  for (int i = 0; i < 3000; ++i) kernel.arg_x_data()[i] = i / 3000.0f;
  if (!kernel.Run()) return 1;
  for (int i = 0; i < 1000; ++i) std::printf("%.7g ", kernel.result_output_0_data()[i]);
}
"""


def linked_and_run(program, folder):
    (folder / "main.cc").write_text(program)
    build = [folder / "out/build.sh", "main.cc", "-o", "program"]
    subprocess.run(build, cwd=folder, env={**os.environ, "CXXFLAGS": "-O0"}, check=True)
    return np.array(subprocess.check_output([folder / "program"]).split(), np.float32)


@pytest.mark.slow
def test_a_linked_program_gives_the_right_numbers(save, xopt, tmp_path):
    """A product with a vector needs no matrix library, which takes a minute to compile."""
    printed = xopt("aot", save(columns=1), tmp_path / "out", *FLAGS, "--cpp_class=demo::Kernel")
    before, after = map(parse_size, re.search("Temporary buffer: (.*) -> (.*)", printed).groups())
    assert after <= 80_000
    assert before > 80_000 or TENSORFLOW < (2, 22)  # older versions fuse this product
    if not shutil.which("g++"):
        pytest.skip("linking needs g++")
    got = linked_and_run(PROGRAM, tmp_path).reshape(1000, 1)
    x = (np.arange(3000, dtype=np.float32) / 3000).reshape(1000, 3)
    _, y, v = kernel_arguments()
    assert_computes(got, kernel_product, x, y, v[:, :1])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="linking needs g++")
def test_the_runtime_s_libraries_are_linked(xopt, tmp_path):
    def fn(x):
        image = tf.matmul(x, x, transpose_b=True)[None, :, :, None]
        blurred = tf.nn.conv2d(image, tf.ones([3, 3, 1, 2]), 1, "SAME")[0, :, :, 0]
        return tf.reshape(tf.math.top_k(blurred, 4).values + tf.sort(blurred)[:, :4], [-1])

    graph = tf.function(fn).get_concrete_function(tf.TensorSpec([250, 12])).graph
    (tmp_path / "in").write_bytes(graph.as_graph_def().SerializeToString())
    xopt("aot", tmp_path / "in", tmp_path / "out", "--cpp_class=demo::Kernel", "--memory_limit=400KB")
    got = linked_and_run(PROGRAM.replace("output_0", "Identity"), tmp_path)
    assert_computes(got, fn, (np.arange(3000, dtype=np.float32) / 3000).reshape(250, 12))


def test_an_abort_in_the_compiler_is_named(xopt, tmp_path, monkeypatch):
    """XLA aborts on a flag that it does not know, which is also how a flag of another version would show."""
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag")
    graph = tf.function(tf.exp).get_concrete_function(tf.TensorSpec([3])).graph
    (tmp_path / "in").write_bytes(graph.as_graph_def().SerializeToString())
    error = xopt("aot", tmp_path / "in", tmp_path / "out", fails=True)
    assert error.endswith("cannot compile it: Unknown flag in XLA_FLAGS: --xla_no_such_flag\n")


def test_the_compiler_s_input_and_what_cannot_be_compiled(save, xopt, tmp_path):
    model, out = save(), tmp_path / "out"
    for form, loop in (("hlo", " while("), ("stablehlo", "stablehlo.while")):
        xopt("aot", model, out, *FLAGS, f"--emit={form}")
        assert loop in out.read_text()
    assert "--input_shape=x:" in xopt("aot", model, tmp_path / "new", fails=True)
    assert "holds other files" in xopt("aot", model, tmp_path, *FLAGS, fails=True)
    assert not (tmp_path / "new").exists()
