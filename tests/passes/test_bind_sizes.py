"""One plan for `max_unknown_dim` gives right values for any size."""

import json

import keras
import pytest
import tensorflow as tf
from forcing import always_rewritten
from harness import (
    assert_computes,
    distances,
    integers,
    kernel,
    kernel_product,
    normal,
    with_gradients,
)

import tf_xopt

Y, V = normal(151, 3), normal(151, 2)
ROWS = tf.TensorSpec([None, 3])
PROGRAMS = {
    "rows": lambda x: kernel_product(x, Y, V),
    "columns": lambda x: kernel(Y, x) @ x,
    "both axes": lambda x: kernel(x, x) @ x,
    "mean": lambda x: tf.reduce_mean(kernel(x, Y), 0),
    "size as data": lambda x: tf.reduce_sum(kernel(x, x)) / tf.cast(tf.shape(x)[0] + 1, tf.float32),
    "softmax": lambda x: tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x,
    "nearest": lambda x: tuple(tf.math.top_k(-distances(x, Y), 3)),
    "merged axes": lambda x: tf.reduce_max(tf.reshape(kernel(x, Y[:150]), [-1, 50]), 1),
    "gradient": with_gradients(lambda x: tf.reduce_mean(kernel_product(x, Y, V) ** 2)),
    "user's loop": lambda x: tf.while_loop(
        lambda i, u: i < 2, lambda i, u: (i + 1, tf.tanh(kernel(x, x) @ u / 99)), (0, x)
    ),
}


def planned(fn, *specs, **options):
    """The function as a graph that cannot plan again, and its loops."""
    wrapped = tf_xopt.function(fn, specs, autograph=False, max_unknown_dim=400, **options)
    entries = json.loads(wrapped.explain(*specs).to_json())["entries"]
    concrete = wrapped.get_concrete_function()
    del concrete._call_flat
    return concrete, [entry["loop"] for entry in entries if "loop" in entry]


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_size_gives_right_values(name, jit):
    function, loops = planned(PROGRAMS[name], ROWS, memory_limit="150KB", jit_compile=jit)
    assert loops
    for size in (1, 523) if jit else (0, 1, 2 * loops[0]["tile"], 400, 523):
        x = normal(size, 3)
        assert_computes(function(x), PROGRAMS[name], x)


def test_an_empty_batch_under_xla():
    function, _ = planned(PROGRAMS["both axes"], ROWS, memory_limit="150KB")
    assert function(normal(0, 3)).shape == (0, 3)


def test_sizes_that_meet_in_an_op_must_be_equal(jit):
    def fn(x, y, weights):
        return tf.reduce_sum(kernel(x, y) * weights, 1)

    function, loops = planned(fn, ROWS, ROWS, tf.TensorSpec([None]), memory_limit="150KB", jit_compile=jit)
    arguments = normal(77, 3), normal(450, 3), normal(450)
    assert loops
    assert_computes(function(*arguments), fn, *arguments)
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(*arguments[:2], normal(449))


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize(
    "take",
    [
        lambda k: k[:300],
        lambda k: k[:5000],
        lambda k: k[1:],
        lambda k: k[::-1],
        lambda k: tf.concat([k, k], 0),
    ],
)
def test_offsets_along_an_unknown_axis_are_left_to_run_time(take):
    def fn(x):
        return tf.cumsum(tf.reduce_sum(take(kernel(x, Y)), 1))

    function, _ = planned(fn, ROWS, tensor_size_threshold="50KB", jit_compile=False)
    for size in (7, 5003):
        assert_computes(function(normal(size, 3)), fn, normal(size, 3))


def test_a_keras_model_with_an_unknown_batch(jit):
    tokens = keras.Input((24,), dtype="int32")
    h = keras.layers.Embedding(9, 2)(tokens)
    h = keras.layers.LayerNormalization()(keras.layers.MultiHeadAttention(2, 2)(h, h))
    model = keras.Model(tokens, keras.layers.Dense(3)(keras.layers.Flatten()(h)))
    function, loops = planned(
        model, tf.TensorSpec([None, 24], tf.int32), memory_limit="1500KB", jit_compile=jit
    )
    assert loops
    assert_computes(function(integers(9, 411, 24)), model, integers(9, 411, 24))


def test_without_the_option_the_error_names_it():
    with pytest.raises(tf_xopt.MemoryLimitError, match="--max_unknown_dim"):
        tf_xopt.function(PROGRAMS["rows"], memory_limit="150KB", autograph=False).explain(ROWS)


def masked_attention(x, mask):
    scores = tf.matmul(x, x, transpose_b=True) - 1e3 * tf.cast(mask[:, None] < 0, x.dtype)
    return tf.nn.softmax(scores) @ x


SEVERAL_AXES = {
    "difference": (lambda x, y: tf.reduce_sum(tf.reduce_max(x - y, 2), 1), [(32, 16, 64)] * 2, 3),
    "bias": (lambda q, k, b: tf.nn.softmax(q @ tf.transpose(k) + b) @ k, [(50, 8), (37, 8), (50, 37)], 2),
    "mask": (masked_attention, [(3, 41, 4), (3, 41)], 2),
    "three": (lambda *xs: tf.reduce_sum(tf.exp(tf.add_n(xs)[..., None] * Y[:, 0]), [1, 2]), [(9, 4)] * 3, 2),
    "joined": (lambda *xs: tf.reduce_sum(tf.sin(tf.concat(xs, 1)), 1), [(5, 2, 3), (5, 7, 3), (5, 4, 3)], 3),
    "broadcast": (lambda x, y: tf.reduce_max(tf.broadcast_to(x, tf.shape(y)) * y, 1), [(4, 9)] * 2, 2),
    "reshaped": (lambda x, y: tf.reduce_max(tf.reshape(x, tf.shape(y)) * y, 1), [(4, 9), (3, 12)], 2),
}


def for_any_size(name, jit):
    fn, shapes, open_axes = SEVERAL_AXES[name]
    specs = [tf.TensorSpec([None] * open_axes + list(shape[open_axes:])) for shape in shapes]
    with always_rewritten():
        function = tf_xopt.function(fn, autograph=False, max_unknown_dim=64, jit_compile=jit)
        return tf.function(lambda *xs: function(*xs), autograph=False).get_concrete_function(*specs)


@pytest.mark.parametrize("name", SEVERAL_AXES)
def test_only_the_axes_that_meet_are_taken_to_be_equal(name, jit):
    fn, shapes, _ = SEVERAL_AXES[name]
    args = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    assert_computes(for_any_size(name, jit)(*args), fn, *args)


def test_sizes_that_differ_are_an_error_even_if_the_counts_agree(jit):
    with pytest.raises(tf.errors.InvalidArgumentError):
        for_any_size("difference", jit)(normal(2, 4, 1), normal(2, 1, 4))
