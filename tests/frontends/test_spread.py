"""One function, spread over three logical CPUs. test_workers.py has what needs several processes."""

import numpy as np
import pytest
import tensorflow as tf
from forcing import eager_algebra, eager_spreading
from harness import (
    assert_close,
    distances,
    integers,
    kernel,
    kernel_arguments,
    kernel_product,
    normal,
    op_counts,
    plan,
    quietly,
    split_reports,
    with_gradients,
)

import tf_xopt
from tf_xopt.runtime.spread.digests import digest

X, Y, V = kernel_arguments()
V = abs(V)  # nothing cancels, so each entry can be held to its own size
LIMIT = "120KB"


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:2", "CPU:0", "CPU:1"])


@pytest.fixture
def forced():
    with eager_spreading():
        yield


def spread_loops(rewritten):
    return [loop for loop in rewritten.loops if "trips_per_replica" in loop]


def check(strategy, fn, *args, tolerance=None, jit_compile=True, **options):
    """The loops that were spread, of which there must be some."""
    rewritten = quietly(plan, fn, *args, strategy=strategy, jit_compile=jit_compile, **options)
    stock = tf.function(fn, autograph=False, jit_compile=jit_compile)
    assert_close(rewritten.function(*args), stock(*args), tolerance, lambda: stock(*args), jit_compile)
    assert spread_loops(rewritten)
    return spread_loops(rewritten)


@pytest.mark.parametrize("rows", [2, 4, 96, 203])
def test_any_number_of_rows(strategy, forced, jit, rows):
    def fn(x):
        terms = tf.exp(tf.cumsum(x[:, None] * Y[:, 0], 1))  # the scan leaves only the rows to cut
        return tf.reduce_sum(terms, 1), tf.reduce_sum(terms, 0), tf.reduce_max(terms, 0), tf.argmin(terms, 0)

    [loop] = check(
        strategy, fn, normal(rows) / 10, jit_compile=jit, tensor_size_threshold=min(rows, 30) * 500
    )
    assert loop["extent"] == rows and loop["trips_per_replica"] == -(-loop["trips"] // 3)


def along_the_cut(reduce, dtype="float32"):
    """Of a matrix of few distinct values, whose columns are reduced and cannot be cut."""

    def fn(a, b):
        return reduce(tf.cast(tf.cumsum((a[:, None] * b) % 3, 1) % 4, dtype))

    return fn, integers(9, 101), integers(9, 12, seed=1)


COMBINERS = {
    "sum": lambda m: tf.reduce_sum(m, 0),
    "mean": lambda m: tf.reduce_mean(m, 0),
    "product": lambda m: tf.reduce_prod(1 + m / 64, 0),
    "extrema": lambda m: (tf.reduce_max(m - 9, 0), tf.reduce_min(m + 9, 0)),
    "any and all": lambda m: (tf.reduce_any(m > 2, 0), tf.reduce_all(m < 3, 0)),
    "tied positions": lambda m: (tf.argmax(m, 0), tf.argmin(m, 0, tf.int32)),
    "tied top-k": lambda m: tuple(tf.math.top_k(tf.transpose(m), 5)),
    "running softmax": lambda m: tf.nn.softmax(tf.transpose(m)) @ tf.ones([101, 1]),
    "variance": lambda m: tf.math.reduce_variance(m, 0),
}


@pytest.mark.parametrize("name", COMBINERS)
def test_reductions_are_merged_by_their_combiners(strategy, forced, jit, name):
    loops = check(strategy, *along_the_cut(COMBINERS[name]), jit_compile=jit, tensor_size_threshold=700)
    assert any(loop["extent"] == 101 for loop in loops)


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float64", "complex64", "complex128", "int8", "int64"]
)
def test_every_width_of_type_travels(strategy, forced, dtype):
    def reduce(m):
        return tf.reduce_sum(m, 0), tf.reduce_sum(m, 1)

    check(strategy, *along_the_cut(reduce, dtype), tensor_size_threshold=1000)


def test_large_results_travel_in_pieces(strategy, forced):
    def fn(a, b):
        terms = tf.exp(tf.cumsum(a[:, None] * b, 1))
        return tf.reduce_sum(terms, 0), tf.reduce_max(terms, 0)

    args = normal(7) / 9, normal(151_151) / 999
    function = tf_xopt.function(fn, strategy=strategy, tensor_size_threshold="2MB", autograph=False)
    assert_close(function(*args), fn(*args), 1e-4)
    ops = op_counts(function.get_concrete_function(*args).graph.as_graph_def())
    assert ops["CollectiveReduceV2"] == 3 * 3 and ops["CollectiveGatherV2"] == 3 * (1 + 3)  # with the rank


def test_a_strided_convolution_with_halos(strategy, forced, jit):
    def fn(x, w):
        hidden = tf.nn.relu(tf.nn.conv1d(x, w, 1, "SAME"))
        return tf.reduce_sum(tf.nn.conv1d(hidden, tf.transpose(w, [0, 2, 1]), 2, "SAME"), -1)

    check(strategy, fn, normal(1, 1001, 1), normal(5, 1, 16), jit_compile=jit, tensor_size_threshold="9KB")


def test_replicas_take_turns_under_a_causal_mask(strategy, forced):
    def fn(q, k, v):
        allowed = tf.range(203)[:, None] >= tf.range(203)
        return tf.nn.softmax(tf.where(allowed, q @ tf.transpose(k), -np.inf)) @ v

    args = normal(203, 8), normal(203, 8, seed=1), abs(normal(203, 8, seed=2))
    with eager_algebra():
        rewritten = plan(fn, *args, strategy=strategy, tensor_size_threshold="9KB")
        assert_close(rewritten.function(*args), fn(*args), 1e-4)
        unmasked = plan(
            fn, *args, strategy=strategy, tensor_size_threshold="9KB", disable_passes="skip-masked"
        )
    assert spread_loops(rewritten) and rewritten.flops < 0.9 * unmasked.flops


def test_minima_and_their_gradient_have_one_set_of_bits(strategy, forced, jit):
    def chamfer(x, y):
        d = distances(x, y)
        return tf.reduce_mean(tf.reduce_min(d, 0)) + tf.reduce_mean(tf.reduce_min(d, 1))

    check(strategy, with_gradients(chamfer), X, Y, jit_compile=jit, memory_limit=LIMIT)


def test_a_subject_that_each_replica_computes_is_the_first_s(strategy, forced):
    def fn(x, y):
        scores = tf.reduce_sum(tf.cumsum(x, 0), 1)
        best = tf.reduce_max(tf.where(kernel(x, y) > 0.5, scores[:, None], -np.inf))
        return scores == best

    rewritten = plan(fn, X, Y, strategy=strategy, memory_limit=LIMIT)
    assert spread_loops(rewritten) and rewritten.messages("replicas")
    assert np.array_equal(rewritten.function(X, Y), fn(X, Y)) and fn(X, Y).numpy().any()
    assert not plan(kernel_product, X, Y, V, strategy=strategy, memory_limit=LIMIT).messages("replicas")


@pytest.mark.parametrize(
    "outer", [lambda f: f, tf.function, tf_xopt.function], ids=["eager", "plain", "ours"]
)
def test_a_tape_outside(strategy, forced, outer, tmp_path, monkeypatch):
    def loss(x, y, v):
        return tf.reduce_sum(kernel_product(x, y, v) ** 2)

    monkeypatch.setenv("XOPT_FLAGS", f"--strict --dump_to={tmp_path}")
    spread = tf_xopt.function(loss, strategy=strategy, memory_limit=LIMIT, autograph=False)
    assert_close(outer(with_gradients(spread))(X, Y, V), with_gradients(loss)(X, Y, V), 2e-3)
    assert split_reports(tmp_path) and all(report["received_bytes"] for report in split_reports(tmp_path))


@pytest.mark.parametrize("rows", [203, None])
def test_calls_in_one_graph_take_turns(strategy, forced, rows):
    spread = tf_xopt.function(kernel_product, strategy=strategy, memory_limit=LIMIT)

    def several(product):
        return lambda x: [product(x + i, Y, V) for i in range(4)]

    outer = tf.function(several(spread), [tf.TensorSpec([rows, 3])], autograph=False)
    for _ in range(5):
        assert_close(outer(X), several(kernel_product)(X), 1e-4)


def test_calls_from_a_parallel_dataset_wait_for_each_other(strategy, forced):
    spread = tf_xopt.function(kernel_product, strategy=strategy, memory_limit=LIMIT)
    shifts = tf.data.Dataset.range(12, output_type=tf.float32)
    got = list(shifts.map(lambda i: spread(X + i / 9, Y, V), num_parallel_calls=4))
    assert_close(got, [kernel_product(X + i / 9, Y, V) for i in shifts], 1e-4)


def test_a_spread_function_may_call_another_from_python(strategy, forced):
    inner = tf_xopt.function(kernel_product, strategy=strategy, memory_limit=LIMIT)

    def outer(product):
        return lambda x: kernel_product(
            x, X, tf.reshape(tf.py_function(product, [x, Y, V], x.dtype), [203, 2])
        )

    spread = tf_xopt.function(outer(inner), strategy=strategy, memory_limit=LIMIT, autograph=False)
    assert_close(quietly(spread, X), outer(kernel_product)(X), 1e-4)


def test_a_jacobian(strategy, forced):
    def jacobian(fn):
        with tf.GradientTape() as tape:
            tape.watch(V)
            totals = tf.reduce_sum(fn(X, Y, V), 0)
        return tape.jacobian(totals, V)

    spread = tf_xopt.function(kernel_product, strategy=strategy, memory_limit=LIMIT)
    assert_close(jacobian(spread), jacobian(kernel_product), 1e-5)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("as_workers", [False, True])
def test_variables_are_updated_once_in_a_loop_with_a_branch(strategy, jit, is_mirrored, as_workers):
    def train(wrap):
        with strategy.scope() if is_mirrored else tf.name_scope("plain"):
            weights, steps = tf.Variable(V), tf.Variable(0)

        def body(i):
            new = tf.cond(i != 1, lambda: kernel_product(Y, Y, weights) / 50, lambda: weights * 2)
            weights.assign_add(new)
            steps.assign_add(1)
            return [i + 1]

        wrap(lambda: tf.while_loop(lambda i: i < 3, body, [0]))()
        return [tf.identity(copy) for x in (weights, steps) for copy in getattr(x, "values", [x])]

    def spread(fn):
        rewritten = plan(fn, strategy=strategy, jit_compile=jit, memory_limit="60KB")
        assert spread_loops(rewritten)
        return rewritten.function

    with eager_spreading(as_workers):
        assert_close(train(spread), train(lambda fn: fn), 1e-5)


def test_the_updates_of_many_layers_travel_together(strategy):
    """Later layers do not wait for the statistics of earlier ones to come back from the chief."""
    means = [tf.Variable(tf.zeros([3])) for _ in range(4)]

    def fn(x):
        for mean in means:
            mean.assign(0.9 * mean + 0.1 * (centre := tf.reduce_mean(x, 0)))
            x = tf.exp(-((x - centre) ** 2))
        return x

    with eager_spreading(as_workers=True):
        function = tf_xopt.function(fn, strategy=strategy, disable_passes="spread", autograph=False)
        got = [function(X), *map(tf.identity, means)]
        ops = op_counts(function.get_concrete_function(X).graph.as_graph_def())
    for mean in means:
        mean.assign(tf.zeros([3]))
    assert_close(got, [fn(X), *map(tf.identity, means)], 1e-4)
    assert ops["CollectiveBcastSendV2"] == 1


def test_a_value_still_equals_the_variable_that_it_was_written_to(strategy):
    kept = tf.Variable(tf.zeros([3]))

    def fn(x):
        totals = tf.exp(tf.reduce_sum(x, 0) / 9)
        return kept.assign(totals) == totals

    with eager_spreading(as_workers=True):
        rewritten = plan(fn, X, strategy=strategy)
        assert rewritten.messages("replicas") and all(rewritten.function(X))


def test_all_replicas_see_one_draw(strategy, forced, jit):
    def fn(x):
        v = tf.random.uniform([151, 2])
        return v, kernel_product(x, Y, v)

    rewritten = plan(fn, X, strategy=strategy, jit_compile=jit, memory_limit=LIMIT)
    (first, product), (second, _) = rewritten.function(X), rewritten.function(X)
    assert_close(product, kernel_product(X, Y, first), 1e-5)
    assert spread_loops(rewritten) and not np.array_equal(first, second)


def specs(*shapes):
    return [tf.TensorSpec(shape) for shape in shapes]


def test_the_report_says_what_travels(strategy):
    args = specs([30_000, 3], [20_000, 3], [20_000, 1])
    alone, spread = (plan(kernel_product, *args, memory_limit="50MB", strategy=s) for s in (None, strategy))
    [loop] = spread_loops(spread)
    assert loop["received_bytes"] == spread.report["received_bytes"] == 2 * 10_000 * 4
    assert spread.report["replicas"] == 3 and "replicas" not in alone.report
    assert spread.flops < 0.34 * alone.flops and spread.peak <= 50e6
    assert "80 KB then travel to each" in " ".join(str(spread.function.explain(*args)).split())


@pytest.mark.parametrize("device", ["cpu", "gpu:h100"])
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (tf.matmul, [[600, 8000], [8000, 600]]),
        (lambda x, a, b: tf.reduce_sum(tf.tanh(tf.tanh(x @ a) @ b), 1), [[2000, 2000]] * 3),
    ],
)
def test_work_that_fits_gets_a_loop_to_be_spread(strategy, fn, shapes, device):
    args = specs(*np.multiply(shapes, 1 if device == "cpu" else 16).tolist())
    alone, spread = (plan(fn, *args, device=device, strategy=s) for s in (None, strategy))
    assert not alone.loops and spread_loops(spread) and spread.flops < 0.4 * alone.flops


@pytest.mark.parametrize(
    ("fn", "shapes", "options", "reason"),
    [
        (kernel_product, [[60, 3], [50, 3], [50, 1]], {"memory_limit": "9KB"}, "would save too little"),
        (tf.add, [[10**7], [10**7]], {}, "no loop was found"),
        (kernel_product, [[9000, 3], [9000, 3], [9000, 1]], {"disable_passes": "spread"}, "is off"),
        (kernel_product, [[10**5, 3], [900, 3], [900, 500]], {"memory_limit": "20MB"}, "no room for"),
    ],
)
def test_what_is_not_spread(strategy, fn, shapes, options, reason):
    rewritten = quietly(plan, fn, *specs(*shapes), strategy=strategy, **options)
    assert not spread_loops(rewritten) and not rewritten.report["received_bytes"]
    assert any(reason in message for message in rewritten.messages("split", "left_alone"))


def test_a_counted_loop_keeps_its_count_and_needs_no_agreement(strategy):
    def fn(v):
        return tf.while_loop(lambda i, v: i < 6, lambda i, v: (i + 1, kernel_product(Y, Y, v)), (0, v))[1]

    with eager_spreading(as_workers=True):
        rewritten = plan(fn, V, strategy=strategy, memory_limit=LIMIT)
    [loop] = spread_loops(rewritten)
    assert rewritten.report["received_bytes"] == 6 * loop["received_bytes"] and not rewritten.messages(
        "replicas"
    )


def test_the_exchange_counts_against_the_limit(strategy):
    tight = plan(
        kernel_product, *specs([10**5, 3], [9000, 3], [9000, 50]), strategy=strategy, memory_limit="90MB"
    )
    assert spread_loops(tight) and 4 / 3 * 20e6 < tight.peak <= 0.7 * 90e6  # a share, and all as gathered


def test_a_refusal_says_that_workers_hold_their_updates(strategy):
    weights = tf.Variable(normal(300, 300))
    function = tf_xopt.function(lambda x: weights.assign_add(x @ x), strategy=strategy, memory_limit="99KB")
    with eager_spreading(as_workers=True), pytest.raises(tf_xopt.MemoryLimitError, match="workers hold all"):
        function(normal(300, 300))


def test_xla_is_asked_about_the_compiled_parts(strategy, forced):
    function = tf_xopt.function(kernel_product, strategy=strategy, memory_limit=LIMIT, check_memory=True)
    assert 0 < function.explain(X, Y, V).compiled_peak_bytes <= 120_000
    assert_close(function(X, Y, V), kernel_product(X, Y, V), 1e-5)


def test_a_plan_s_digest_follows_its_constants_and_not_its_names():
    def of(scale, name):
        def fn(x):
            with tf.name_scope(name):
                return tf.exp(x * np.full(500, scale, "float32")) + tf.random.normal([500], seed=len(name))

        return digest(
            plan(fn, normal(500))
            .function._traced_for((normal(500),), {})[0]
            .program([normal(500)])
            .outcome.graph
        )

    assert of(2, "a") == of(2, "other") != of(3, "a")


def test_a_saved_function_is_for_one_device(strategy, forced, tmp_path):
    module = tf.Module()
    module.f = tf_xopt.function(
        lambda x: kernel_product(x, Y, V), specs([203, 3]), strategy=strategy, memory_limit=LIMIT
    )
    spread = module.f(X)
    tf.saved_model.save(module, str(tmp_path))
    assert b"Collective" not in (tmp_path / "saved_model.pb").read_bytes()
    traced = tf.function(lambda x: module.f(x)).get_concrete_function(X)
    with pytest.raises(ValueError, match=r"Save the tf\.function itself"):
        tf.saved_model.save(module, str(tmp_path / "other"), signatures=traced)
    assert_close(tf.saved_model.load(str(tmp_path)).f(X), spread, 1e-5)


@pytest.mark.parametrize(
    "other",
    [tf.distribute.get_strategy, lambda: tf.distribute.OneDeviceStrategy("CPU:0"), lambda: "mirrored"],
)
def test_other_strategies_are_refused(other):
    with pytest.raises(TypeError, match=r"MirroredStrategy or tf\.distribute\.MultiWorkerMirroredStrategy"):
        tf_xopt.function(tf.exp, strategy=other())


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="CPU:7 is not"):
        tf_xopt.function(tf.exp, strategy=tf.distribute.MirroredStrategy(["CPU:0", "CPU:7"]))


def test_it_is_called_outside_run_and_outside_xla(strategy):
    spread = tf_xopt.function(lambda x: tf.exp(x), strategy=strategy, autograph=False)
    for fn in (spread, lambda x: spread(x)):
        with pytest.raises(ValueError, match=r"outside strategy\.run"):
            strategy.run(fn, (X,))
    with pytest.raises(ValueError, match="jit_compile=True"):
        tf.function(lambda x: spread(x), jit_compile=True, autograph=False)(X)
    with strategy.scope():
        assert_close(spread(X), tf.exp(X))
