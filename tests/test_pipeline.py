"""The limit, and rollback."""

import inspect
from dataclasses import replace

import pytest
import tensorflow as tf
from harness import (
    assert_close,
    check,
    imported,
    kernel,
    kernel_arguments,
    kernel_product,
    normal,
    plan,
)

import tf_xopt
from tf_xopt.backends import backend_for
from tf_xopt.passes import CHOICES
from tf_xopt.passes.split.plan.plan import Plan, Price
from tf_xopt.passes.split.plan.planner import Planner
from tf_xopt.pipeline.runs import Run
from tf_xopt.runtime import devices

X, Y, V = kernel_arguments()


def log_determinant(x):
    return tf.linalg.trace(tf.math.log(tf.linalg.cholesky(kernel(x, x) + tf.eye(x.shape[0]))))


def test_a_refusal_names_the_cause_and_a_limit_that_works(jit):
    ran = tf.Variable(0)

    def fn(x):
        ran.assign_add(1)
        return log_determinant(x)

    with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
        tf_xopt.function(fn, memory_limit="50KB", jit_compile=jit)(X)
    line = inspect.getsourcelines(log_determinant)[1] + 1
    for part in ("float32[203,203]", f"{__file__}:{line}", "Cholesky", "smallest limit that would work is"):
        assert part in str(refusal.value)
    assert ran.numpy() == 0
    smallest = refusal.value.smallest_limit
    check(log_determinant, X, memory_limit=smallest, jit_compile=jit)
    with pytest.raises(tf_xopt.MemoryLimitError):
        plan(fn, X, memory_limit=0.9 * smallest, jit_compile=jit)


def test_a_refusal_blames_the_op_in_the_way_and_not_its_neighbour(jit):
    def fn(x):
        return tf.gather_nd(tf.sin(tf.exp(tf.matmul(x, x, transpose_b=True))), [[1, 2], [3, 4]])

    with pytest.raises(tf_xopt.MemoryLimitError, match=r"GatherNd .* needs all of it"):
        plan(fn, X, memory_limit="60KB", jit_compile=jit)


def test_missing_the_default_limit_only_warns(monkeypatch):
    monkeypatch.setattr(devices, "memory_bytes", lambda device: 100_000)
    with pytest.warns(tf_xopt.XoptWarning, match="over the memory limit of 50 KB"):
        check(log_determinant, X)
    assert check(kernel_product, X, Y, V).loops


def test_missing_a_limit_with_the_splitter_off_only_warns():
    with pytest.warns(tf_xopt.XoptWarning, match="over the memory limit"):
        check(kernel_product, X, Y, V, memory_limit="10KB", disable_passes="split")


def test_the_default_limit_respects_control_groups(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/memory.max").write_text("5000\n")
    (tmp_path / "a/b/memory.max").write_text("max\n")
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory/memory.limit_in_bytes").write_text("7000\n")
    for line, limit in [("0::/a/b", 5000), ("4:cpu,memory:/elsewhere", 7000)]:
        (tmp_path / "self").write_text(line)
        assert devices.host_bytes(tmp_path, tmp_path / "self") == limit


def test_a_size_with_no_bound_is_listed():
    def fn(x):
        return tf.reduce_sum(tf.range(tf.cast(tf.reduce_max(x), tf.int32)))

    with pytest.warns(tf_xopt.XoptWarning, match="depend on data: Range"):
        check(fn, X, memory_limit="1MB", jit_compile=False)


def test_an_unknown_size_that_matters_is_refused():
    specs = [tf.TensorSpec([None, n]) for n in (3, 3, 1)]
    with pytest.raises(tf_xopt.MemoryLimitError, match=r"unknown.*'x'"):
        plan(kernel_product, *specs, memory_limit="1MB")
    assert "unknown" in plan(kernel_product, *specs).messages("limit", "left_alone")[0]


def break_pass(monkeypatch, name):
    def truncate(graph, context):
        return type(graph)(graph.name, graph.nodes[:-1], graph.parameters, graph.outputs)

    monkeypatch.setattr(f"tf_xopt.passes.{name}.run", truncate)


def test_the_limit_is_checked_after_a_rollback_which_is_still_told(monkeypatch):
    break_pass(monkeypatch, "split")
    with pytest.warns(tf_xopt.XoptWarning, match="rolled back"), pytest.raises(tf_xopt.MemoryLimitError):
        plan(kernel_product, X, Y, V, memory_limit="40KB", strict=False)


def test_a_limit_that_the_search_misses_gets_a_roomier_plan_than_the_smallest(monkeypatch):
    original = Planner.plan

    def missing(planner, graph, budget, *role):
        found = original(planner, graph, budget, *role)
        return replace(found, price=found.price._replace(is_given_up=True)) if budget > 80_000 else found

    monkeypatch.setattr(Planner, "plan", missing)
    assert 10_000 < check(kernel_product, X, Y, V, memory_limit="120KB").peak < 40_000


def test_a_rewrite_for_time_is_given_up_if_no_plan_fits_with_it(monkeypatch, eager):
    def fn(a, b, c):
        return a @ b + a @ c

    fits, args = Run.fits, [normal(30, 30, seed=seed) for seed in range(3)]
    assert check(fn, *args, memory_limit="1MB").messages("algebra")
    monkeypatch.setattr(
        Run, "fits", lambda run, limit: fits(run, limit) and "algebra" not in run.changed_by()
    )
    rewritten = check(fn, *args, memory_limit="1MB")
    assert not rewritten.messages("algebra")
    assert rewritten.messages("algebra", "left_alone") == ["no plan with its rewrites fits the limit"]


def test_a_faulty_pass_is_rolled_back_unless_strict(monkeypatch):
    break_pass(monkeypatch, "distances")
    with pytest.raises(AssertionError, match="does not compute"):
        plan(kernel_product, X, Y, V)
    with pytest.warns(tf_xopt.XoptWarning, match="distances pass failed and was rolled back"):
        assert check(kernel_product, X, Y, V, memory_limit="40KB", strict=False).loops


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize("name", [*CHOICES, "all"])
def test_each_pass_can_be_disabled_alone(name, jit):
    def fn(x, y, v):
        return kernel(x, y) @ y @ tf.transpose(y) @ v

    rewritten = check(fn, X, Y, V, tensor_size_threshold="40KB", disable_passes=name, jit_compile=jit)
    ran = {entry["pass_name"] for entry in rewritten.report["entries"] if entry["kind"] == "rewritten"}
    assert ran == (set() if name == "all" else {"simplify", "distances", "reorder", "split"} - {name})


def test_a_graph_that_cannot_be_imported_runs_as_written(monkeypatch):
    monkeypatch.setattr("tf_xopt.graph.importer._DEEPEST_NESTING", 1)
    fn, x = tf.function(lambda x: tf.function(lambda y: tf.function(tf.exp)(y))(x)), tf.zeros(2)

    def outer(x):
        return fn(x)

    with pytest.warns(tf_xopt.XoptWarning, match="nested more than"):
        assert_close(tf_xopt.function(outer, strict=False)(x), x + 1)
        assert "nested more than" in str(tf_xopt.function(outer, strict=False).explain(x))
    with pytest.raises(tf_xopt.MemoryLimitError, match="no memory limit can be promised"):
        tf_xopt.function(outer, strict=False, memory_limit="1GB")(x)


def test_a_plan_that_the_search_gave_up_on_is_never_accepted():
    """70% of this limit is just below a whole number of bytes."""
    limit, backend, graph = 23 * 10**6, backend_for("cpu", False), imported(tf.tanh, tf.TensorSpec([3]))[1]
    written = Plan.as_written(graph, backend)
    given_up = replace(written, budget=backend.usable(limit), price=Price(1, is_given_up=True))
    run = Run({"input": graph}, [], backend, given_up)
    assert run.needed > limit
    assert not run.fits(2 * limit)
