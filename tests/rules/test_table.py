"""For every op in the table and every index of it, tiled equals whole."""

import math

import pytest
import tensorflow as tf
from harness import assert_close, imported
from rules.samples import ELEMENTWISE, OTHERS

from tf_xopt import tf_internals
from tf_xopt.backends import backend_for
from tf_xopt.graph.ir import INTERNAL
from tf_xopt.graph.rewriter import Rewriter
from tf_xopt.graph.verifier import verify
from tf_xopt.passes.split.emit import Emitter
from tf_xopt.passes.split.plan.plan import Loop
from tf_xopt.passes.split.tasks import Body, Result, Task, Tasks
from tf_xopt.pipeline import Outcome
from tf_xopt.rules import FAMILIES, rule_for


def loops_over(node):
    """A loop for each index: with a remainder, and for a reduced one also without."""
    rule, tasks = rule_for(node), Tasks()
    for label in sorted(rule.free | rule.reduced):
        task = Task.along(node, label)
        scales = [window.scale for request in tasks.operands(task) for window in request.region if window]
        body = Body((Result(task, node.outputs),), math.gcd(task.cuts[0][1].scale, *scales), {}, tasks)
        units, least = body.units, body.least_tile
        for tile in {max(least, 2, units // 8), least if task.is_reducing and units < 99 else units}:
            if 2 * tile <= units:
                yield Loop(body, tile)


def assert_tiles_equal_whole(op, fn, args, is_compiled):
    source, graph = imported(fn, *args, is_compiled=is_compiled)
    node = next(node for node in graph.nodes if node.op == op)
    rewriter, emitter, tiled = Rewriter(graph, is_compiled), Emitter(math.inf, shares_bodies=False), []

    def visit(old, inputs):
        for loop in loops_over(node) if old is node else ():
            emitter.loop(rewriter, loop, loop.division, rewriter.ints(0), backend_for("cpu", is_compiled))
            tiled.extend(rewriter.values.pop(value) for value in node.outputs)

    rewriter.run(visit)
    result = rewriter.finish("tiled", [*(rewriter.values[value] for value in node.outputs), *tiled])
    verify(result, result, check_types=True)
    try:
        values = tf_internals.call_raw(source.function(Outcome(result, None, True, is_compiled)), args)
    except tf.errors.OpError:
        with pytest.raises(tf.errors.OpError):
            tf.function(fn, autograph=False, jit_compile=is_compiled)(*args)
        pytest.skip("this back end cannot run the op at all")
    count = len(node.outputs)
    assert tiled

    def whole(*xs):
        fn(*xs)
        graph = tf.compat.v1.get_default_graph()
        return next(x for x in graph.get_operations() if x.type == op).outputs * (len(tiled) // count)

    stock = tf.function(whole, autograph=False)
    assert_close(values[count:], values[:count] * (len(tiled) // count), source=lambda: stock(*args))


@pytest.mark.parametrize(("op", "fn", "args"), OTHERS, ids=[sample[0] for sample in OTHERS])
def test_tiled_equals_whole(op, fn, args, jit):
    assert_tiles_equal_whole(op, fn, args, jit)


@pytest.mark.parametrize(("op", "fn", "args"), ELEMENTWISE, ids=[sample[0] for sample in ELEMENTWISE])
def test_elementwise_tiled_equals_whole(op, fn, args):
    assert_tiles_equal_whole(op, fn, args, is_compiled=False)


def test_every_op_in_the_table_has_a_sample():
    table = {op for family in FAMILIES for op in family.ops if not op.startswith(INTERNAL)}
    assert table == {sample[0] for sample in (*ELEMENTWISE, *OTHERS)}
