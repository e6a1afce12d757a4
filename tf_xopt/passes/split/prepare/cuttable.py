"""The rewrites that give an op a form with an index to cut, where the form that was traced has none."""

from __future__ import annotations

from tf_xopt.backends import Backend
from tf_xopt.graph.ir import Graph
from tf_xopt.passes.split.prepare.dilations import with_phases_by_image
from tf_xopt.passes.split.prepare.draws import with_cuttable_draws
from tf_xopt.passes.split.prepare.maps import with_maps
from tf_xopt.passes.split.prepare.normalisation import with_plain_normalisation
from tf_xopt.passes.split.prepare.pairing import with_paired_axes


def with_cuttable_ops(graph: Graph, cap: float, budget: float, backend: Backend) -> Graph:
    """For a plan that stores no tensor above `cap`; the same object if nothing is in its way."""
    graph = with_phases_by_image(with_plain_normalisation(graph, cap), cap)
    graph = with_maps(graph, cap, budget, backend)
    graph = with_paired_axes(graph, min(cap, backend.profile.worth_splitting))
    return with_cuttable_draws(graph, cap, budget, backend.is_compiled)
