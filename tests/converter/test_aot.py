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


@pytest.mark.slow
def test_a_linked_program_gives_the_right_numbers(save, xopt, tmp_path):
    """A product with a vector needs no matrix library, which takes a minute to compile."""
    printed = xopt("aot", save(columns=1), tmp_path / "out", *FLAGS, "--cpp_class=demo::Kernel")
    before, after = map(parse_size, re.search("Temporary buffer: (.*) -> (.*)", printed).groups())
    assert after <= 80_000
    if not shutil.which("g++") or not tf.__version__.startswith("2.22"):
        pytest.skip("linking needs g++ and TensorFlow 2.22")
    assert before > 80_000
    (tmp_path / "main.cc").write_text(PROGRAM)
    build = [tmp_path / "out/build.sh", "main.cc", "-o", "program"]
    subprocess.run(build, cwd=tmp_path, env={**os.environ, "CXXFLAGS": "-O0"}, check=True)
    got = np.array(subprocess.check_output([tmp_path / "program"]).split(), np.float32).reshape(1000, 1)
    x = (np.arange(3000, dtype=np.float32) / 3000).reshape(1000, 3)
    _, y, v = kernel_arguments()
    assert_computes(got, kernel_product, x, y, v[:, :1])


def test_the_compiler_s_input_and_what_cannot_be_compiled(save, xopt, tmp_path):
    model, out = save(), tmp_path / "out"
    for form, loop in (("hlo", " while("), ("stablehlo", "stablehlo.while")):
        xopt("aot", model, out, *FLAGS, f"--emit={form}")
        assert loop in out.read_text()
    assert "--input_shape=x:" in xopt("aot", model, tmp_path / "new", fails=True)
    assert "holds other files" in xopt("aot", model, tmp_path, *FLAGS, fails=True)
    assert not (tmp_path / "new").exists()
