"""What a refusal says, and that it fits on one screen."""

import pickle
import re

import keras
import pytest
import tensorflow as tf
from harness import kernel

import tf_xopt
from tf_xopt.sizes import format_size, parse_size

Spec = tf.TensorSpec


def refused(fn, limit, *specs, **options):
    with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
        tf_xopt.function(fn, memory_limit=limit, **options).explain(*specs)
    lines = str(refusal.value).split("\n")
    assert len(str(refusal.value)) < 1500 and len(lines) < 24 and max(map(len, lines)) <= 100
    assert all(line.isprintable() for line in lines)
    return refusal.value


def words(error):
    return " ".join(str(error).split())


def factor(x):
    return tf.linalg.trace(tf.linalg.cholesky(kernel(x, x) + tf.eye(x.shape[0])))


def test_the_rows_add_up_to_the_limit_that_is_needed(jit):
    error = refused(factor, "10MB", Spec([1000, 3]), jit_compile=jit)
    needed = f"needs {format_size(error.smallest_limit)}, over the memory limit of 10 MB"
    assert needed in str(error).split("\n")[0]
    rows = re.findall(r"^ +([\d.]+ .?B)  (.*)", str(error), re.MULTILINE)
    assert sum(parse_size(size) for size, _ in rows) == pytest.approx(error.smallest_limit, rel=0.03)
    assert rows[-1][1] == f"a safety margin, which is {15 if jit else 30}% of any limit"
    assert "grows with axis 0 of 'x' (1,000)" in words(error) and "smaller model" not in words(error)


def test_a_smaller_batch_is_not_advised_where_a_weight_is_the_cause():
    w = tf.Variable(tf.eye(600))

    def solve(x):
        return x @ tf.linalg.cholesky(w * 2)

    said = words(refused(solve, "1MB", Spec([4, 600])))
    assert "model" in said.partition("What to do")[2] and "smaller batch" not in said


def test_a_batch_that_is_as_long_as_a_weight_is_not_taken_for_one():
    w = tf.Variable(tf.eye(600))

    def gram(x):
        return tf.linalg.trace(tf.linalg.cholesky(tf.matmul(x @ w, x, transpose_b=True)))

    assert "model" not in words(refused(gram, "1MB", Spec([600, 600])))


def test_repeated_layers_share_a_row():
    def forward(x):
        kept = []
        for block in range(12):
            with tf.name_scope(f"block_{block}"):
                kept.append(x := tf.random.shuffle(x))
        return tf.add_n([each * tf.reduce_max(x) for each in kept])

    assert re.search(r"1\d x float32\[500,500\], 'block\*/", str(refused(forward, "2MB", Spec([500, 500]))))


def test_long_and_hostile_names_stay_on_one_screen(tmp_path):
    source = "def fn(x):\n    with tf.name_scope('outer' * 200 + '/my_layer'):\n        return factor(x)"
    scope = {"tf": tf, "factor": lambda x: tf.reduce_sum(tf.linalg.cholesky(tf.reshape(x * 2, [600, 600])))}
    scope["factor"].__code__ = scope["factor"].__code__.replace(co_filename="/\x1b[2J\n" * 99 + "model.py")
    exec(source, scope)
    scope["fn"].__name__ = "name" * 200
    said = str(refused(scope["fn"], "1MB", Spec([600, *[1] * 40, 600]), autograph=False))
    assert "my_layer" in said and "model.py:" in said


def test_unknown_sizes_of_many_inputs_stay_on_one_screen():
    error = refused(lambda xs: [tf.exp(x) @ x for x in xs], "1MB", [Spec([None, None])] * 100)
    assert "97 more" in words(error) and "max_unknown_dim" in str(error) and error.smallest_limit is None


def test_the_loops_of_an_earlier_rewrite_are_not_named_as_ours():
    def fn(x):
        return tf.reduce_sum(tf.nn.softmax(kernel(x, x)) @ x)

    rewritten = tf_xopt.function(fn, memory_limit="4MB").get_concrete_function(Spec([3000, 3]))
    with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
        tf_xopt.optimize_graph_def(rewritten.graph.as_graph_def(), memory_limit=10)
    assert "xopt" not in str(refusal.value) and "PartitionedCall" not in str(refusal.value)


def test_a_refusal_can_be_pickled():
    error = refused(factor, "1MB", Spec([600, 3]))
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.smallest_limit) == (type(error), str(error), error.smallest_limit)


@pytest.mark.slow
def test_a_transformer_s_training_step():
    layers = keras.layers
    ids, embedding = keras.Input((1024,), dtype="int32"), layers.Embedding(50257, 256)
    h = embedding(ids)
    for _ in range(4):
        h = h + layers.MultiHeadAttention(4, 64)(h, h, use_causal_mask=True)
        h = h + layers.Dense(256)(layers.Dense(1024, "gelu")(layers.LayerNormalization()(h)))
    body, optimizer = keras.Model(ids, h), keras.optimizers.Adam()
    optimizer.build(body.trainable_variables)

    def step(x):
        with tf.GradientTape() as tape:
            logits = tf.matmul(body(x), embedding.embeddings, transpose_b=True)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(x, logits)
        optimizer.apply(tape.gradient(loss, body.trainable_variables))

    said = words(refused(step, "10MB", Spec([8, 1024], tf.int32)))
    assert "float32[50257,256]" in said and "model" in said.partition("What to do")[2]
