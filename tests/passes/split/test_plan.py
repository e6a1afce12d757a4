"""Plans as data: what they say, what they cost, and what is emitted for them."""

import math
from dataclasses import replace

import pytest
import tensorflow as tf
from harness import (
    assert_computes,
    imported,
    kernel,
    kernel_arguments,
    kernel_product,
    normal,
    plan,
    with_gradients,
)

import tf_xopt
from tf_xopt import tf_internals
from tf_xopt.backends import backend_for
from tf_xopt.graph.builder import NodeBuilder
from tf_xopt.passes import split
from tf_xopt.passes.split.emit import Emitter
from tf_xopt.passes.split.plan.plan import Loop
from tf_xopt.passes.split.plan.planner import Planner
from tf_xopt.pipeline import Outcome

XLA = backend_for("cpu", True)
ARGUMENTS = kernel_arguments()


def emitted(plan, shares_bodies=False):
    return Emitter(math.inf, shares_bodies).graph(plan)


def run(source, graph, args, is_compiled=True):
    return tf_internals.call_raw(source.function(Outcome(graph, None, True, is_compiled)), args)


def test_plans_are_equal_by_value():
    _, graph = imported(kernel_product, *ARGUMENTS)
    first, again, tighter = (Planner(XLA).plan(graph, budget) for budget in (100_000, 100_000, 30_000))
    assert first == again != tighter
    assert first.fits and tighter.fits


def test_a_flat_loop_is_planned_without_building_a_graph(monkeypatch):
    _, graph = imported(kernel_product, *ARGUMENTS)
    built, append = [], NodeBuilder.append
    monkeypatch.setattr(NodeBuilder, "append", lambda *args: built.append(args) or append(*args))
    found = Planner(XLA).plan(graph, 100_000)
    assert [step.inner for step in found.steps if isinstance(step, Loop)] == [None]
    assert not built


def test_a_changed_tile_is_what_is_emitted(jit):
    source, graph = imported(kernel_product, *ARGUMENTS, is_compiled=jit)
    found = Planner(backend_for("cpu", jit)).plan(graph, 200_000)
    steps = [replace(step, tile=7) if isinstance(step, Loop) else step for step in found.steps]
    [units] = [step.body.units for step in steps if isinstance(step, Loop)]
    result = emitted(replace(found, steps=tuple(steps)))
    assert [node.trips for node in result.nodes if node.trips] == [units // 7]
    assert_computes(run(source, result, ARGUMENTS, jit)[0], kernel_product, *ARGUMENTS)


PROGRAMS = {
    "kernel": kernel_product,
    "gradient": with_gradients(lambda x, y, v: tf.reduce_sum(kernel_product(x, y, v) ** 2)),
    "attention": lambda x, y, v: tf.nn.softmax(tf.matmul(x, y, transpose_b=True)) @ v,
    "nearest": lambda x, y, v: tf.math.top_k(kernel(x, y), 5),
}


@pytest.mark.parametrize("options", [{}, {"jit_compile": False}, {"device": "gpu"}], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_price_is_close_to_the_peak_and_the_plan_is_emitted_once(name, options, monkeypatch):
    plans, graph = [], Emitter.graph
    monkeypatch.setattr(split.Emitter, "graph", lambda self, plan: plans.append(plan) or graph(self, plan))
    specs = [tf.TensorSpec(shape) for shape in ([40_000, 32], [30_000, 32], [30_000, 16])]
    rewritten = plan(PROGRAMS[name], *specs, memory_limit="200MB", **options)
    [only] = plans
    assert rewritten.loops
    # A price is for the order that fits, and the executor is then held to a leaner one all the same.
    assert (
        0.9 * rewritten.peak
        <= only.price.peak
        <= (1.7 if "jit_compile" in options else 1.35) * rewritten.peak
    )


def test_loops_that_do_the_same_work_share_a_body():
    def fn(x, v):
        for scale in (1.0, 1.0, 1.0, 2.0):
            v = tf.reduce_sum(tf.sin(scale + x[:, None] * v), 1)
        return v

    args = normal(200), normal(200, seed=1)
    source, graph = imported(fn, *args)
    result = emitted(Planner(XLA).plan(graph, 50_000), shares_bodies=True)
    bodies = [node.attrs["body"] for node in result.nodes if node.trips]
    assert (len(bodies), len(set(bodies))) == (4, 2)
    assert_computes(run(source, result, args)[0], fn, *args)


def test_the_smallest_limit_does_not_depend_on_the_one_asked_for(jit):
    def fn(x, y, v):
        return tf.linalg.cholesky(kernel(y, y) + tf.eye(151))[:, 0] * tf.reduce_sum(kernel_product(x, y, v))

    named = set()
    for limit in (100, "10KB", "150KB"):
        with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
            plan(fn, *ARGUMENTS, memory_limit=limit, jit_compile=jit)
        named.add(refusal.value.smallest_limit)
    [smallest] = named
    assert plan(fn, *ARGUMENTS, memory_limit=smallest, jit_compile=jit).peak < smallest
