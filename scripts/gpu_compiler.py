#!/usr/bin/env python3
"""Compiles StableHLO for a GPU, which for an H100 need not be present. Needs JAX, and no TensorFlow.

As a program, it reads one module from each line of its input, as a JSON string. It answers with a line that
holds XLA's figure for the temporary bytes, or null if the module does not compile.
"""

import json
import os
import re
import sys

H100 = """
gpu_device_info { threads_per_block_limit:1024 threads_per_warp:32 shared_memory_per_block:49152
  shared_memory_per_core:233472 threads_per_core_limit:2048 core_count:132 fpus_per_core:128
  block_dim_limit_x:2147483647 block_dim_limit_y:65535 block_dim_limit_z:65535
  memory_bandwidth:3352320000000 l2_cache_size:52428800 clock_rate_ghz:1.98
  device_memory_size:84942979072 shared_memory_per_block_optin:232448 cuda_compute_capability{major:9}
  registers_per_core_limit:65536 registers_per_block_limit:65536 }
platform_name:"CUDA" dnn_version_info{major:9 minor:10} device_description_str:"H100"
"""


def without_copies(module):
    """Updated variables go through an op from outside StableHLO, which changes nothing."""
    copy = r'"?mhlo\.copy"?[ (](%[\w#]+)\)? : \(?(tensor<\w+>).*'
    return re.sub(copy, r"stablehlo.reshape \1 : (\2) -> \2", module)


def find_device(is_imagined):
    if is_imagined:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
    import jax
    from jax.experimental import topologies

    jax.config.update("jax_enable_x64", True)
    if is_imagined:
        return topologies.get_topology_desc("t", "cuda", target_config=H100, topology="1x1x1").devices[0]
    return jax.devices()[0]


def compiled(text, device, is_imagined):
    """The executable, and what to say of how it was compiled."""
    try:
        return compiled_with({}, text, device, is_imagined), ""
    except RuntimeError as error:
        if "output tile sizes" not in str(error):
            raise
        # The compiler's Triton emitter fails on some products, in stock programs too. cuBLAS takes them.
        return compiled_with(
            {"xla_gpu_enable_triton_gemm": False}, text, device, is_imagined
        ), " without Triton"


def compiled_with(flags, text, device, is_imagined):
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jaxlib.mlir import ir

    with mlir.make_ir_context():
        build = device.client.compile if is_imagined else device.client.compile_and_load
        options = compiler.get_compile_options(1, 1, env_options_overrides=flags)
        return build(ir.Module.parse(without_copies(text)), xla_client.DeviceList((device,)), options)


def main():
    # Buffers are assigned before any code is made, and the assembler can take minutes to optimise a kernel.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"
    device = find_device(is_imagined=True)
    for line in sys.stdin:
        try:
            executable, _ = compiled(json.loads(line), device, is_imagined=True)
            print(executable.get_compiled_memory_stats().temp_size_in_bytes, flush=True)
        except Exception as error:
            print(error, file=sys.stderr)
            print("null", flush=True)


if __name__ == "__main__":
    main()
