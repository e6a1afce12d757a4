"""XLA keeps no order but that of the data, so a wait must read something that it cannot foresee."""

import pytest
import tensorflow as tf
from harness import imported, normal

from tf_xopt.backends import backend_for
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.runtime.source import runnable

PLACED = {
    "as it is": lambda a, y: y,
    "padded": lambda a, y: tf.pad(y, [[3, 0], [3, 0]]),
    "padded with ones": lambda a, y: tf.pad(y, [[3, 0], [3, 0]], constant_values=1),
    "joined": lambda a, y: tf.concat([a, y], 0),
    "stacked": lambda a, y: tf.stack([a, y]),
    "gradient of a slice": lambda a, y: tf.raw_ops.StridedSliceGrad(
        shape=[20, 16], begin=[4], end=[20], strides=[1], dy=y
    ),
    "joined and padded": lambda a, y: tf.pad(tf.concat([a, y], 0), [[1, 0], [0, 0]]),
    "padded and sliced": lambda a, y: tf.pad(y, [[3, 0], [3, 0]])[1:, 1:],
    "joined and reversed": lambda a, y: tf.concat([y, a], 0)[::-1],
    "padded and transposed": lambda a, y: tf.transpose(tf.pad(y, [[3, 0], [3, 0]])),
}


@pytest.mark.parametrize("name", PLACED)
def test_a_wait_for_a_tensor_needs_the_product_in_it(name):
    a = normal(16, 16)
    _, graph = imported(lambda a: PLACED[name](a, a @ a), a)
    rewriter = Rewriter(graph)
    rewriter.run(lambda node, inputs: None)
    zero = backend_for("cpu", True).zero_after(rewriter, rewriter.values[graph.outputs[0]].node)
    waiting = tf.function(runnable(rewriter.finish("wait", [zero], []), False), jit_compile=True)
    assert waiting(a)[0] == 0
    assert " dot(" in waiting.experimental_get_compiler_ir(a)("optimized_hlo")
