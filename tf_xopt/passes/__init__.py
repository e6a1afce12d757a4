"""The rewrites, each declared once. Their order, the options' choices and the manual follow this list.

A pass is a module of this package with a function `run(graph, context) -> Graph`. It is imported on first
use, so that the command line can check pass names without loading TensorFlow.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tf_xopt.graph.ir import Graph
    from tf_xopt.passes.context import Context


@dataclass(frozen=True)
class Pass:
    name: str  # also its module's, with underscores
    summary: str
    is_optional: bool = True  # whether the options can name it
    # XLA does the same by itself. If only such passes change a function, the original runs.
    is_preparatory: bool = False
    reads_limit: bool = False  # if no pass up to this one does, its result serves for every memory limit
    switches: Mapping[str, str] = field(default_factory=dict)  # its parts that the options can name

    def run(self, graph: Graph, context: Context) -> Graph:
        return importlib.import_module(f"{__name__}.{self.name.replace('-', '_')}").run(graph, context)


PIPELINE = (
    Pass(
        "simplify",
        "Folds shape arithmetic, merges duplicates, drops dead nodes and ops that cancel, and turns a sliced "
        "sort into top-k",
        is_preparatory=True,
    ),
    Pass(
        "sink-reshapes",
        "Moves reshapes past products, reductions and elementwise ops, so that they hide neither a chain nor "
        "a split",
        is_preparatory=True,
    ),
    Pass(
        "distances",
        "Unrolls pairwise differences over up to 16 features, and turns longer squared distances into a "
        "matrix product",
    ),
    Pass("sparse", "Gives [sparse lookups](sparse.md) a fixed size"),
    Pass(
        "algebra",
        "Computes only the entries that slices and gathers take, skips products with padding, and with "
        "`reorder` factors sums, multiplies them out and shares sub-chains",
        reads_limit=True,
    ),
    Pass(
        "reorder",
        "Contracts each network of products, sums and diagonals in its cheapest order",
        reads_limit=True,
    ),
    Pass(
        "symmetry",
        "Computes one triangle of a symmetric product",
        reads_limit=True,
    ),
    Pass(
        "data-sizes",
        "Pads sizes that depend on data to their bounds under XLA, and otherwise has them read at run time",
        is_optional=False,
        reads_limit=True,
    ),
    Pass(
        "partition",
        "Keeps what XLA cannot take outside the compiled parts",
        is_optional=False,
        reads_limit=True,
    ),
    Pass(
        "split",
        "Computes large tensors a tile at a time",
        reads_limit=True,
        switches={
            "merge-loops": "Lets results that need the same large tensor share a loop",
            "skip-masked": "Leaves out the blocks that a mask, a band or a piece of zeros blanks",
            "spread": "Shares the tiles of loops out among [the replicas of a strategy](spreading.md)",
        },
    ),
    Pass(
        "replicas",
        "Has the replicas of a strategy agree on draws, branches and updates, and compiles the parts between "
        "their exchanges",
        is_optional=False,
        reads_limit=True,
    ),
    Pass(
        "schedule", "Holds ops in an order that keeps memory low, if the limit needs that", reads_limit=True
    ),
    Pass(
        "bind-sizes",
        "Computes, at run time, the sizes that are unknown until then",
        is_optional=False,
        is_preparatory=True,
    ),
)

# What `disable_passes` and `enable_passes_only` take, each with its summary.
CHOICES: Mapping[str, str] = {
    name: summary
    for each in PIPELINE
    if each.is_optional
    for name, summary in {each.name: each.summary, **each.switches}.items()
}
