"""An op is traced to the user's line: that of its forward op if it is a gradient, and never a framework's."""

import linecache
import threading

import keras
import pytest
import tensorflow as tf

import tf_xopt
from tf_xopt.runtime.source_lines import SourceLines

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def lines_of(fn, *args, op, scope=""):
    """The text of the lines of a function's ops of one kind, in order."""
    with tf_xopt.install():
        concrete = tf.function(fn, jit_compile=True, autograph=False).get_concrete_function(*args)
    lines, graph = SourceLines(concrete), concrete.graph
    ops = [o for o in graph.get_operations() if o.type == op and o.name.startswith(scope)]
    places = [lines.locate(graph.name, o.name).rpartition(":") for o in ops]
    assert places and {file for file, _, _ in places} == {__file__}
    return [linecache.getline(file, int(line)).strip() for file, _, line in places]


@pytest.mark.parametrize("has_tape", [True, False])
def test_a_gradient_has_the_line_of_its_forward_op(has_tape):
    def step(x, a, b):
        with tf.GradientTape() as tape:
            tape.watch(x)
            first = x @ a
            second = tf.tanh(first) @ b
        return tape.gradient(second, x) if has_tape else tf.gradients(second, x)

    args = tf.zeros([4, 3]), tf.zeros([3, 3]), tf.zeros([3, 3])
    backward = lines_of(step, *args, op="MatMul", scope="gradient")
    assert [line.split()[0] for line in dict.fromkeys(backward)] == ["second", "first"]


def test_a_custom_gradient_keeps_its_own_line():
    @tf.custom_gradient
    def doubled(x):
        def gradient(upstream):
            return tf.sin(upstream)

        return 2 * x, gradient

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = doubled(x)
        return tape.gradient(y, x)

    assert lines_of(step, tf.zeros([4]), op="Sin") == ["return tf.sin(upstream)"]


def test_a_built_in_layer_has_its_own_name_and_the_line_that_made_it(monkeypatch):
    monkeypatch.setattr(SourceLines, "_own_modules", [])  # other tests make layers that could be these
    x = keras.Input((4,))
    shared = keras.layers.Dense(4, name="dense")
    h = keras.layers.Dense(77, name="dense_1")(shared(shared(x)))
    h = keras.layers.Dense(units=7771, name="last")(h)
    model = keras.Model(x, h, name="net")
    model.compile("sgd", "mse")
    batch = tf.zeros([2, 4]), tf.zeros([2, 7771])
    for prefix in ("", "gradient_tape/"):
        for name, start in (("dense", "shared = "), ("dense_1", "h = keras.layers.Dense(77,")):
            found = lines_of(model.train_step, batch, op="MatMul", scope=f"{prefix}net/{name}/")
            assert all(line.startswith(start) for line in found)
    assert len(lines_of(model.train_step, batch, op="MatMul", scope="net/dense/")) == 2


def test_a_layer_that_either_of_two_lines_could_have_made_has_the_calling_line():
    width = 3
    first = keras.layers.Conv1D(width, 1)
    second = keras.layers.Conv1D(width, 1)
    model = keras.Sequential([keras.Input((2, 2)), first, second])
    assert all("model(x)" in line for line in lines_of(lambda x: model(x), tf.zeros([1, 2, 2]), op="Conv2D"))


def test_a_layer_that_the_user_calls_has_that_line():
    layer = keras.layers.EinsumDense("ab,bc->ac", 5, activation="tanh")
    layer.build((None, 2))
    assert "layer(x)" in lines_of(lambda x: layer(x), tf.zeros([1, 2]), op="Tanh")[0]


def test_no_line_is_given_where_none_is_the_user_s():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Activation("tanh")])
    function = tf_xopt.function(model.predict_step, autograph=False)
    thread = threading.Thread(target=function.get_concrete_function, args=[tf.TensorSpec([None, 2])])
    thread.start()
    thread.join()
    concrete = function.get_concrete_function(tf.TensorSpec([None, 2]))
    graph = concrete.graph
    assert {SourceLines(concrete).locate(graph.name, op.name) for op in graph.get_operations()} == {""}
