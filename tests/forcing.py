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
def eager_spreading(as_workers=False):
    """Every loop that can be spread is. `as_workers` plans as if each replica had a process of its own."""
    from tf_xopt.backends import profiles
    from tf_xopt.passes.split.plan import shares
    from tf_xopt.runtime.spread import replicas

    def cluster_for(profile, count, workers):
        return profiles.Cluster(count, count if as_workers else workers, profiles.Link(0, 0, 2**21))

    with (
        mock.patch.multiple(shares, BREAK_SECONDS=0, WORTHWHILE=1e9),
        mock.patch.object(replicas, "cluster_for", cluster_for),
    ):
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
