"""A user's loop and its gradient, in segments of time and in tiles of the batch."""

import keras
import pytest
import tensorflow as tf
from harness import assert_close, check, integers, normal, plan, with_gradients

import tf_xopt
from tf_xopt.passes.split.prepare import user_loops

TRIPS, ROWS, WIDTH = 101, 13, 16
STACK = TRIPS * ROWS * WIDTH * 4


@pytest.fixture
def only_segments(monkeypatch):
    monkeypatch.setattr(user_loops, "with_batched_loops", lambda graph, *_: graph)


@pytest.fixture
def only_batches(monkeypatch):
    monkeypatch.setattr(user_loops, "with_segments", lambda graph, *_: graph)


def segments(rewritten):
    return [message for message in rewritten.messages("split") if " segments of " in message]


def solver(step, test=lambda i, h: i < TRIPS, most=TRIPS):
    def loss(h, w):
        loop = tf.while_loop(test, lambda i, h: (i + 1, step(i, h, w)), (0, h), maximum_iterations=most)
        return tf.reduce_sum(loop[1] ** 2)

    return with_gradients(loss)


def euler(i, h, w):
    return h + 0.02 * tf.sin(h @ w)


def arguments():
    return normal(ROWS, WIDTH), normal(WIDTH, WIDTH) / 4


def test_a_prime_number_of_trips_runs_in_segments(jit, only_segments):
    rewritten = check(solver(euler), *arguments(), memory_limit=STACK, jit_compile=jit)
    [message] = segments(rewritten)
    assert "the 101 trips" in message
    assert 1.2 < rewritten.flops / rewritten.report["flops_before"] < 1.5


def test_a_loop_that_fits_is_not_run_again(jit):
    rewritten = plan(solver(euler), *arguments(), memory_limit=8 * STACK, jit_compile=jit)
    assert not segments(rewritten) and not rewritten.loops


def test_many_tiny_items_are_cut_in_time_where_each_has_a_header(jit):
    fn = solver(euler, lambda i, h: i < 2000, most=2000)
    rewritten = check(fn, normal(1, 1), normal(1, 1) / 40, memory_limit="500KB", jit_compile=jit)
    assert len(segments(rewritten)) == (not jit)


@pytest.mark.slow
def test_a_loop_may_stop_anywhere_below_its_bound(jit):
    def fn(h, w, trips):
        return solver(euler, lambda i, h: tf.cast(i, "float32") < trips)(h, w)

    rewritten = check(fn, *arguments(), tf.constant(37.0), memory_limit=STACK // 2, jit_compile=jit)
    assert "up to 101 trips" in segments(rewritten)[0]
    stock = tf.function(fn, jit_compile=jit, autograph=False)
    for trips in (0, 1, 6, 7, 8, 14, 100, 101, 200):
        args = (*arguments(), tf.constant(float(trips)))
        assert_close(rewritten.function(*args), stock(*args), 1e-5, lambda args=args: fn(*args), jit)


def test_segments_nest_under_a_low_limit(jit, only_segments):
    fn = solver(lambda i, h, w: h + 0.001 * tf.sin(h @ w), lambda i, h: i < 2003, 2003)
    rewritten = check(fn, *arguments(), memory_limit=STACK, jit_compile=jit, tolerance=1e-4)
    assert len(segments(rewritten)) == 2


def test_draws_and_updates_happen_once(jit):
    """The result is linear in h, so it equals h times its gradient only if both saw the same masks."""
    calls = tf.Variable(0)

    def fn(h, w):
        def step(i, h):
            calls.assign_add(1)
            return i + 1, tf.where(tf.random.uniform(h.shape) < 0.5, 0.97 * h, h + 0.05 * h @ w)

        def loss(h, w):
            return tf.reduce_sum(
                tf.while_loop(lambda i, h: i < TRIPS, step, (0, h), maximum_iterations=TRIPS)[1]
            )

        value, gradients = with_gradients(loss)(h, w)
        return value, tf.reduce_sum(h * gradients[0]), gradients[1]

    rewritten = plan(fn, *arguments(), memory_limit=STACK, jit_compile=jit)
    assert "cannot be computed again" in segments(rewritten)[0]
    value, expected, _ = rewritten.function(*arguments())
    assert value.numpy() == pytest.approx(expected.numpy(), rel=1e-3)
    assert calls.numpy() == TRIPS


def test_a_replay_sees_a_variable_as_each_trip_did(jit):
    rate = tf.Variable(0.0)

    def step(i, h, w):
        return h + rate.assign_add(0.0004) * tf.sin(h @ w)

    def fn(h, w):
        rate.assign(0.0)
        return solver(step)(h, w), rate.read_value()

    assert segments(check(fn, *arguments(), memory_limit=STACK // 2, jit_compile=jit))


def test_a_maximum_and_its_ties_come_from_one_run(jit):
    def step(i, h, w):
        scores = tf.sin(h @ w)
        return h + 0.02 * scores * tf.reduce_max(scores, 1, keepdims=True)

    rewritten = check(solver(step), *arguments(), memory_limit=STACK, jit_compile=jit)
    assert segments(rewritten) and not rewritten.loops


def substeps(i, h, w):
    return tf.while_loop(
        lambda j, h: j < 2, lambda j, h: (j + 1, euler(j, h, w)), (0, h), maximum_iterations=2
    )[1]


def branches(i, h, w):
    return tf.cond(i % 3 == 0, lambda: euler(i, h, w), lambda: h * tf.cos(0.1 * h))


@pytest.mark.parametrize("step", [substeps, branches])
def test_what_a_nested_graph_saves_is_in_segments_too(step, jit):
    rewritten = check(solver(step), *arguments(), memory_limit=2 * STACK, jit_compile=jit, tolerance=1e-4)
    assert rewritten.report["peak_bytes_before"] > 3 * STACK
    assert segments(rewritten)


def test_a_refusal_says_why_a_loop_is_not_cut():
    fn = solver(lambda i, h, w: w * tf.random.normal(h.shape) + tf.stop_gradient(h))
    with pytest.raises(tf_xopt.MemoryLimitError, match=r"no segments of time, as .* no tiles of a batch, as"):
        plan(fn, *[tf.TensorSpec([ROWS, WIDTH])] * 2, memory_limit=STACK // 2)


STEPS, BATCH = 9, 149  # a sequence of these is as large as a stack


def scanned(step, reverse=False):
    def loss(x, h, w):
        return tf.reduce_mean(tf.scan(lambda h, row: step(h, row, w), x, h, reverse=reverse) ** 2)

    return loss


def sequence_arguments():
    return normal(STEPS, BATCH, WIDTH), normal(BATCH, WIDTH), normal(WIDTH, WIDTH) / 4


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x, w: tf.tanh(h @ w + x),
        lambda h, x, w: tf.tanh(h @ tf.transpose(w[::-1]) * 0.5 + x * w[0]),
        lambda h, x, w: tf.reshape(tf.nn.softmax(tf.reshape(h @ w + x, [-1, 4])), h.shape),
        lambda h, x, w: tf.tanh(h @ w + x) * tf.range(BATCH, dtype="float32")[:, None] / BATCH,
    ],
    ids=["plain", "weight read in parts", "batch merged with an axis", "constant for each row"],
)
def test_a_scan_and_its_gradient_share_a_tile_of_the_batch(step, jit, only_batches):
    fn = with_gradients(scanned(step, reverse=jit))
    rewritten = check(fn, *sequence_arguments(), memory_limit=3 * STACK, jit_compile=jit)
    assert [loop["extent"] for loop in rewritten.outer_loops] == [BATCH]
    assert rewritten.flops < 1.1 * rewritten.report["flops_before"]


def test_shapes_that_a_trace_left_open_reach_the_gradient():
    """On the executor, TensorFlow stacks them for it."""
    fn = with_gradients(scanned(lambda h, x, w: tf.tanh(h @ w + x)))
    signature = [tf.TensorSpec(shape) for shape in ([STEPS, None, WIDTH], [None, WIDTH], [WIDTH, WIDTH])]
    options = {"input_signature": signature, "memory_limit": 3 * STACK, "jit_compile": False}
    assert check(fn, *sequence_arguments(), **options).loops


def test_tiles_of_the_batch_hold_segments():
    def fn(x, h, w):
        loss = scanned(lambda h, x, w: tf.tanh(0.5 * tf.sin(tf.cos(tf.sin(h @ w))) + x))
        return with_gradients(lambda h, w: loss(x, h, w))(h, w)

    args = normal(TRIPS, ROWS, WIDTH), *arguments()
    rewritten = check(fn, *args, memory_limit=3 * STACK // 2, tolerance=1e-2)
    assert segments(rewritten) and rewritten.outer_loops[0]["extent"] == ROWS


def test_a_sum_in_the_state_starts_from_its_value_once(jit):
    def fn(x, h, w):
        def step(i, h, total):
            h = tf.tanh(h @ w + wide[:, i])
            return i + 1, h, 0.9 * total + tf.reduce_mean(h)

        wide = tf.exp(tf.transpose(x, [1, 0, 2]) / 4)
        return tf.while_loop(lambda i, *_: i < STEPS, step, (0, h, 1e4 * w[0, 0]))[1:]

    rewritten = check(fn, *sequence_arguments(), memory_limit=STACK // 2, jit_compile=jit)
    assert [loop["extent"] for loop in rewritten.outer_loops] == [BATCH]


def test_a_loss_in_the_state_comes_from_the_tile_that_gives_its_gradient(jit, only_batches):
    def loss(tokens, h, table):
        def step(i, h, total):
            h = tf.tanh(0.5 * h + tf.gather(table, tokens[i]))
            return i + 1, h, total + tf.reduce_mean(h * h)

        return tf.while_loop(lambda i, *_: i < STEPS, step, (0, h, 0.0), maximum_iterations=STEPS)[2]

    args = integers(WIDTH, STEPS, BATCH), *sequence_arguments()[1:]
    rewritten = check(with_gradients(loss), *args, memory_limit=STACK, jit_compile=jit)
    assert len(rewritten.loops) == 1
    assert rewritten.flops < 1.1 * rewritten.report["flops_before"]


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x, w: tf.tanh(h @ w + x - tf.reduce_mean(h, 0)),
        lambda h, x, w: tf.tanh(h[::-1] @ w + x),
        lambda h, x, w: tf.tanh(tf.matmul(h, h, transpose_b=True) @ (x @ w)),
        lambda h, x, w: tf.tanh(h @ w + x) / tf.norm(h),
    ],
    ids=["statistic", "reversed", "pairs", "norm"],
)
def test_a_loop_that_mixes_its_rows_is_not_cut(step):
    with pytest.raises(tf_xopt.MemoryLimitError):
        plan(scanned(step), *sequence_arguments(), memory_limit=STACK)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(("form", "jit"), [("only_segments", False), ("only_batches", True)])
def test_keras_layers(form, jit, request):
    request.getfixturevalue(form)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((31,), dtype="int32"),
            layers.Embedding(20, 4, mask_zero=True),
            layers.Bidirectional(layers.SimpleRNN(WIDTH // 2, return_sequences=True)),
            layers.LSTM(WIDTH),
        ]
    )

    def step(tokens):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tokens) ** 2)
        return loss, [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.trainable_variables)]

    rewritten = check(step, integers(20, 41, 31), memory_limit=8 * STACK, jit_compile=jit, tolerance=1e-3)
    assert segments(rewritten) if form == "only_segments" else rewritten.loops


@pytest.mark.parametrize("is_called", [False, True])
def test_a_tensor_in_a_condition_is_split(jit, is_called):
    def spread(x):
        return tf.reduce_max(tf.abs(x[:, None] - x))

    def fn(x):
        measure = tf.function(spread) if is_called else spread
        return tf.while_loop(lambda x: measure(x) > 1, lambda x: [x / 2], [x])

    assert check(fn, normal(301), tensor_size_threshold="40KB", jit_compile=jit).loops


def test_a_loop_that_compares_its_trips_is_not_cut_twice():
    def loss(x, w):
        def step(z, _):
            new = tf.tanh(z @ w + x)
            return new, tf.reduce_max(tf.abs(new - z))

        start = (tf.zeros_like(x), 1.0)
        return tf.reduce_sum(tf.while_loop(lambda _, e: e > 1e-4, step, start, maximum_iterations=40)[0] ** 2)

    fn, operands = with_gradients(loss), (normal(400, WIDTH), normal(WIDTH, WIDTH) / 9)
    with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
        plan(fn, *operands, memory_limit="100KB")
    assert len(segments(check(fn, *operands, memory_limit=refusal.value.smallest_limit))) == 1
