"""Makes rewrites happen where they would not pay, so that small programs can show their faults."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from tf_xopt import pipeline

_optimize = pipeline.optimize


@contextmanager
def always_rewritten():
    """What is planned in this context runs in its rewritten form, whether or not that is any better."""

    def optimize(*args, **kwargs):
        return replace(_optimize(*args, **kwargs), is_worth_running=True)

    with mock.patch.object(pipeline, "optimize", optimize):
        yield


@contextmanager
def eager_algebra():
    """Algebra, symmetry and masks take any saving in the arithmetic of products, at any size."""
    # The generator also tests older releases, which lack these.
    from tf_xopt.graph.extents import planned
    from tf_xopt.passes.algebra import search
    from tf_xopt.passes.masks import layout
    from tf_xopt.passes.split.emit import skipping
    from tf_xopt.rules import Kind, rule_for

    def seconds(graph, nodes, backend):
        rules = filter(None, map(rule_for, nodes))
        return sum(planned(r.flops) if r.kind is Kind.CONTRACTION else planned(r.flops) / 64 for r in rules)

    with (
        mock.patch.multiple(search, seconds=seconds, LEAST_LAUNCHES=0, LAUNCHES_PER_OP=0),
        mock.patch.object(layout, "LEAST_BAND", 3),
        mock.patch.object(skipping, "LEAST_SHARE", 0),
    ):
        yield
