"""The script that links compiled objects with the sources of XLA's runtime that are in TensorFlow's wheel."""

from __future__ import annotations

import shlex
from pathlib import Path

import tensorflow as tf

from tf_xopt.tf_internals import TENSORFLOW
from tf_xopt.tf_internals.ahead_of_time import HAS_THUNKS

USAGE = "# Usage: build.sh YOUR_SOURCES... -o PROGRAM"
_THUNKS, _OLDER = "xla/backends/cpu/runtime", "xla/service/cpu/runtime"
_ALWAYS = ["tensorflow/compiler/tf2xla/xla_compiled_cpu_function", "xla/executable_run_options"]
_ALWAYS += [f"{_THUNKS}/rng_state_lib"] * (TENSORFLOW >= (2, 20))
# Some take a minute to compile. So each has what the header or the object file says if it needs them.
if HAS_THUNKS:
    _ALWAYS += ["tensorflow/compiler/tf2xla/allocator"]
    _PRODUCTS = {
        "f16": "Eigen::half", "f32": "float", "f64": "double", "s8": "int8", "s32": "int32",
        "c64": "std::complex<float", "c128": "std::complex<double",
    }  # fmt: skip
    _IF_USED = {
        **{f"{_THUNKS}/dot_lib_{name}": f"TypedMatMul<{type}" for name, type in _PRODUCTS.items()},
        **{f"{_THUNKS}/convolution_lib_f32_{rank}d": f"EigenConv{rank}D" for rank in (2, 3)},
        f"{_THUNKS}/sort_lib": "sort_lib.h",
    }
else:
    _ALWAYS += ["xla/cpu_function_runtime", "xla/service/custom_call_status"]
    _IF_USED = {
        **{
            f"{_OLDER}_single_threaded_matmul_{type}": f"EigenSingleThreadedMatMul{type.upper()}"
            for type in ("f16", "f32", "f64", "c64", "c128", "s32", "u8")
        },
        **{f"{_OLDER}_single_threaded_conv{rank}d": f"EigenSingleThreadedConv{rank}D" for rank in (2, 3)},
        **{f"{_THUNKS}/convolution_thunk_{type}": "EigenSingleThreadedConv" for type in ("f16", "f32")},
        f"{_OLDER}_key_value_sort": "runtime_KeyValueSort",
        f"{_OLDER}_topk": "runtime_TopK",
        f"{_OLDER}_custom_call_status": "runtime_StatusIsSuccess",
    }
    if TENSORFLOW < (2, 20):  # whose libtensorflow_framework lacks these
        _IF_USED["xla/tsl/concurrency/async_value"] = "EigenSingleThreadedConv"
        _IF_USED["xla/tsl/concurrency/async_value_ref"] = "EigenSingleThreadedConv"


def build_script(folder: Path) -> str:
    """For the `model.h` and `model.o` in a folder."""
    caller = (folder / ("model.h" if HAS_THUNKS else "model.o")).read_bytes()
    used = [name for name, sign in _IF_USED.items() if sign.encode() in caller]
    sources = "".join(f'  "$runtime/{name}.cc" \\\n' for name in (*_ALWAYS, *used))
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
