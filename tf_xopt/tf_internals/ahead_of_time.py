"""Freezes a stored model, and compiles it to an object file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla import tf2xla_pb2
from tensorflow.python.framework import convert_to_constants

from tf_xopt.tf_internals import TENSORFLOW

CompileConfig: Any = tf2xla_pb2.Config
# Whether the header calls XLA's matrix, convolution and sort libraries. Before, the object file does.
HAS_THUNKS = TENSORFLOW >= (2, 21)


def freeze(saved_model: str, tags: Sequence[str], graph_def: Any, outputs: Sequence[str]) -> Any:
    """What these nodes of a SavedModel's graph need, with constants for its variables."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.load(session, tags, saved_model)
        return convert_to_constants.convert_variables_to_constants_from_session_graph(
            session, graph_def, outputs
        )


def tfcompile(graph: str, config: str, cpp_class: str, triple: str, prefix: str) -> None:
    """Must be the first use of XLA in its process. The code uses one thread, and no library fusions."""
    from tensorflow.python import _pywrap_tfcompile

    # XLA aborts on a flag that its version does not have. The wheel of 2.20 has the older runtime's sources.
    runtime = "--xla_cpu_experimental_ynn_fusion_type=" if HAS_THUNKS else "--xla_cpu_use_thunk_runtime=false"
    os.environ["XLA_FLAGS"] = (
        f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_multi_thread_eigen=false {runtime}"
    )
    _pywrap_tfcompile.Compile(
        graph=graph,
        config=config,
        cpp_class=cpp_class,
        target_triple=triple,
        entry_point=f"xopt_{cpp_class.replace(':', '_')}",
        out_header=f"{prefix}.h",
        out_function_object=f"{prefix}.o",
        out_metadata_object=f"{prefix}_metadata.o",
        gen_name_to_index=True,
        **({"out_constant_buffers_object": f"{prefix}_constants.o"} if TENSORFLOW >= (2, 20) else {}),
    )
