"""Wrapped functions under tf.distribute."""

import pytest
import tensorflow as tf
from harness import assert_close, kernel_arguments, kernel_product, op_counts, split_reports

import tf_xopt

X, Y, V = kernel_arguments()
V = abs(V)  # nothing cancels, so each entry can be held to its own size


@pytest.fixture(scope="module")
def strategy():
    """One for all tests, since a second would hand out the same collective keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def train(strategy, wrap_loss=lambda f: f, wrap_step=lambda f: f, wrap_run=tf.function):
    with strategy.scope():
        weights = tf.Variable(V, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)
        seen = tf.Variable(
            0.0, synchronization=tf.VariableSynchronization.ON_READ, aggregation=tf.VariableAggregation.SUM
        )

    @wrap_loss
    def loss(x):
        seen.assign_add(1.0)
        return tf.reduce_sum(kernel_product(x, Y, weights) ** 2)

    @wrap_step
    def step(x):
        with tf.GradientTape() as tape:
            value = loss(x)
        total = tf.distribute.get_replica_context().all_reduce("sum", tape.gradient(value, weights))
        weights.assign_add(1e-5 * total)
        return value, kernel_product(x, Y, total)

    rows = strategy.experimental_distribute_values_from_function(lambda c: X + c.replica_id_in_sync_group)
    run = wrap_run(lambda rows: strategy.experimental_local_results(strategy.run(step, (rows,))))
    return [run(rows), run(rows), [w.numpy() for w in weights.values], seen.numpy()]


@pytest.mark.parametrize("wrapped", ["wrap_loss", "wrap_step", "wrap_run"])
def test_mirrored_training(strategy, wrapped, jit, tmp_path):
    wrap = tf_xopt.function(memory_limit="80KB", jit_compile=jit, autograph=False, dump_to=tmp_path)
    assert_close(train(strategy, **{wrapped: wrap}), train(strategy))
    assert split_reports(tmp_path)


def test_each_replica_has_the_limit_and_collectives_stay_outside_loops(strategy, jit):
    def step(x):
        return kernel_product(
            x, Y, tf.distribute.get_replica_context().all_reduce("sum", V * tf.reduce_sum(x))
        )

    def run(x):
        return strategy.experimental_local_results(strategy.run(step, (x,)))

    options = {"memory_limit": "40KB", "jit_compile": jit, "autograph": False}
    alone = tf_xopt.function(kernel_product, **options).explain(X, Y, V)
    together = tf_xopt.function(run, **options)
    assert alone.peak_bytes_after / 2 < together.explain(X).peak_bytes_after <= 40_000
    before, after = (f.get_concrete_function(X).graph.as_graph_def() for f in (tf.function(run), together))
    at_top = [node.op for node in after.node].count("CollectiveReduceV2")
    assert op_counts(before)["CollectiveReduceV2"] == op_counts(after)["CollectiveReduceV2"] == at_top == 2
