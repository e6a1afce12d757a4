"""Training steps whose time is measured against their memory, beside the ways to save memory by hand."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import tensorflow as tf
from keras import layers

from benchmarks.catalogue import integers, normal

ACCUMULATION = "gradient accumulation"
RECOMPUTATION = ("tf.recompute_grad", "tf.recompute_grad without XLA")


@dataclass
class Network:
    model: keras.Sequential  # each of its layers is a block that may be computed again
    args: tuple
    has_convolutions: bool = False

    def step(self, x, labels, wrap=lambda block: block):
        with tf.GradientTape() as tape:
            x = self.model.layers[0](x, training=True)
            for block in self.model.layers[1:]:
                x = wrap(lambda h, block=block: block(h, training=True))(x)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x))
        return loss, [tf.convert_to_tensor(g) for g in tape.gradient(loss, self.model.trainable_variables)]

    def recomputing_step(self, x, labels):
        return self.step(x, labels, tf.recompute_grad)

    def accumulating_step(self, size):
        """XLA's own loop is the faster, but its CPU convolutions are over ten times as slow in one."""
        count = len(self.args[0]) // size
        return (self._in_python_loop if self.has_convolutions else self._in_compiled_loop)(size, count)

    def _in_compiled_loop(self, size, count):
        @tf.function(jit_compile=True)
        def step(*args):
            def add(i, *totals):
                parts = self.step(*(tf.gather(t, i * size + tf.range(size)) for t in args))
                return i + 1, *(total + part / count for total, part in zip(totals, tf.nest.flatten(parts)))

            zeros = [tf.zeros(v.shape) for v in self.model.trainable_variables]
            return tf.while_loop(lambda i, *_: i < count, add, (0, 0.0, *zeros))[1:]

        return step

    def _in_python_loop(self, size, count):
        totals = [tf.Variable(tf.zeros(v.shape)) for v in (tf.constant(0.0), *self.model.trainable_variables)]

        @tf.function(jit_compile=True)
        def add(x, labels, kept):
            for total, part in zip(totals, tf.nest.flatten(self.step(x, labels))):
                total.assign(kept * total + part / count)

        def step(*args):
            for i in range(count):
                add(*(t[i * size : (i + 1) * size] for t in args), tf.constant(float(i > 0)))
            return totals[0]  # the gradients stay in their variables

        return step


def transformer():
    def block():
        h = start = keras.Input((512, 192))
        normed = layers.LayerNormalization()(h)
        h += layers.MultiHeadAttention(4, 48)(normed, normed, use_causal_mask=True)
        h += layers.Dense(192)(layers.Dense(768, "gelu")(layers.LayerNormalization()(h)))
        return keras.Model(start, h)

    blocks = [layers.Embedding(2000, 192), *(block() for _ in range(6)), layers.Dense(2000)]
    model = keras.Sequential([keras.Input((512,), dtype="int32"), *blocks])
    return Network(model, (integers(2000, 16, 512), integers(2000, 16, 512)))


def resnet():
    """ResNet-32, on images of twice CIFAR's side."""

    def normed(h, width, side, stride=1):
        return layers.BatchNormalization()(layers.Conv2D(width, side, stride, "same", use_bias=False)(h))

    def block(shape, width):
        start, stride = keras.Input(shape), width // shape[-1]
        inner = normed(layers.ReLU()(normed(start, width, 3, stride)), width, 3)
        return keras.Model(
            start, layers.ReLU()(inner + (normed(start, width, 1, 2) if stride > 1 else start))
        )

    model = keras.Sequential([keras.Input((64, 64, 3)), layers.Conv2D(16, 3, padding="same")])
    for width in [16] * 5 + [32] * 5 + [64] * 5:
        model.add(block(model.output_shape[1:], width))
    model.add(keras.Sequential([layers.GlobalAveragePooling2D(), layers.Dense(10)]))
    return Network(model, (normal(64, 64, 64, 3), integers(10, 64)), has_convolutions=True)


@dataclass
class Curve:
    build: Callable[[], Network]
    limits: tuple[int, ...]  # in MB
    micro_batches: tuple[int, ...]


CURVES = {
    "transformer": Curve(transformer, (40, 75, 150, 300, 600), (1, 2, 4)),
    "resnet": Curve(resnet, (150, 250, 300, 450), (8, 16, 32)),
}
