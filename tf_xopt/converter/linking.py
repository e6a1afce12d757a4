"""The script that links compiled objects with the sources of XLA's runtime that are in TensorFlow's wheel."""

from __future__ import annotations

import shlex
from pathlib import Path

import tensorflow as tf

from tf_xopt.tf_internals.ahead_of_time import HAS_THUNKS

USAGE = "# Usage: build.sh YOUR_SOURCES... -o PROGRAM"
_ALWAYS = ("tensorflow/compiler/tf2xla/xla_compiled_cpu_function.cc", "xla/executable_run_options.cc")
# Some take a minute to compile. So each has what the header or the object file says if it needs them.
if HAS_THUNKS:
    _RUNTIME = ("tensorflow/compiler/tf2xla/allocator.cc", "xla/backends/cpu/runtime/rng_state_lib.cc")
    _LIBRARY = "xla/backends/cpu/runtime/{}.cc"
    _IF_USED = {
        "dot_lib_f32": "TypedMatMul<float", "dot_lib_f64": "TypedMatMul<double",
        "dot_lib_f16": "TypedMatMul<Eigen::half",
        "dot_lib_s32": "TypedMatMul<int32", "dot_lib_s8": "TypedMatMul<int8", "sort_lib": "sort_lib.h",
        "dot_lib_c64": "TypedMatMul<std::complex<float", "dot_lib_c128": "TypedMatMul<std::complex<double",
        "convolution_lib_f32_2d": "EigenConv2D", "convolution_lib_f32_3d": "EigenConv3D",
    }  # fmt: skip
else:
    _RUNTIME = ("xla/cpu_function_runtime.cc", "xla/service/custom_call_status.cc")
    _LIBRARY = "xla/service/cpu/runtime_{}.cc"
    _IF_USED = {
        **{
            f"single_threaded_matmul_{type}": f"EigenSingleThreadedMatMul{type.upper()}"
            for type in ("f16", "f32", "f64", "c64", "c128", "s32", "u8")
        },
        "single_threaded_conv2d": "EigenSingleThreadedConv2D", "key_value_sort": "runtime_KeyValueSort",
        "single_threaded_conv3d": "EigenSingleThreadedConv3D", "topk": "runtime_TopK",
        "custom_call_status": "StatusIsSuccess",
    }  # fmt: skip


def build_script(folder: Path) -> str:
    """For the `model.h` and `model.o` in a folder."""
    caller = (folder / ("model.h" if HAS_THUNKS else "model.o")).read_bytes()
    used = [_LIBRARY.format(name) for name, sign in _IF_USED.items() if sign.encode() in caller]
    sources = "".join(f'  "$runtime/{name}" \\\n' for name in (*_ALWAYS, *_RUNTIME, *used))
    flags = shlex.join(flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I"))
    return f"""#!/bin/sh
{USAGE}
# The program loads libtensorflow_framework from $TENSORFLOW when it runs.
set -e
here=$(dirname "$0")
[ -n "$TENSORFLOW" ] || TENSORFLOW={shlex.quote(tf.sysconfig.get_lib())}
runtime="$TENSORFLOW/xla_aot_runtime_src"
exec "${{CXX:-g++}}" ${{CXXFLAGS:--O2}} -w {flags} -I"$here" -I"$TENSORFLOW/include" -I"$runtime" \\
  "$@" "$here"/model*.o \\
{sources}  -L"$TENSORFLOW" {tf.sysconfig.get_link_flags()[-1]} -Wl,-rpath,"$TENSORFLOW"
"""
