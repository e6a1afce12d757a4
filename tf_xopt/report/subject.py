"""The graphs that a report is about. What it takes time to learn from them is learned when it is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tf_xopt.backends import Backend
from tf_xopt.backends.stock import stock_of
from tf_xopt.cost import stock
from tf_xopt.cost.timing import fused_values
from tf_xopt.graph.ir import Graph, Origin
from tf_xopt.passes.split.notes import main_cut
from tf_xopt.passes.split.plan.plan import Loop, Plan, Step
from tf_xopt.passes.split.plan.pricing import seconds, step_seconds
from tf_xopt.report import names, picture
from tf_xopt.report.peak import origin_of
from tf_xopt.report.trade_offs import TradeOffs
from tf_xopt.rules import traits


class Item(NamedTuple):
    """A tensor with its bytes, or a step with its seconds."""

    origin: Origin
    op: str
    amount: float
    type: str = ""
    is_fused: bool = False


class Row(NamedTuple):
    """The like items of repeated layers."""

    items: Sequence[Item]

    @property
    def amount(self) -> float:
        return sum(item.amount for item in self.items)

    @property
    def name(self) -> str:
        return names.pattern([item.origin.name for item in self.items])


@dataclass
class Subject:
    written: Graph
    written_backend: Backend
    planned: Graph
    plan: Plan
    trade_offs: TradeOffs | None

    def stock_bytes(self) -> int:
        return stock.simulated(self.written, self.written_backend).peak

    def stock_seconds(self) -> float:
        return stock_seconds(self.written, self.written_backend)

    @cached_property
    def tensors(self) -> list[Item]:
        """The temporaries of the graph as written, largest first."""
        fused = stock.fused_values(self.written, self.written_backend)
        found = [
            Item(node.origin, node.origin.op, value.nbytes, str(value.type), value in fused)
            for graph in self.written.walk()
            for node in graph.nodes
            if node.op not in traits.GIVEN and node.op not in traits.ALIAS and not node.subgraphs
            for value in node.outputs
            if value.is_static and value.contents is None and value.nbytes
        ]
        return sorted(found, key=lambda item: -item.amount)

    @cached_property
    def steps(self) -> list[Item]:
        """Those of the plan that take time, slowest first."""
        plan = self.plan
        # Without loops or checkpoints, the back end does with the graph what it would for stock.
        backend = plan.backend if plan.changes_graph else stock_of(plan.backend)
        fused = fused_values(plan.graph, backend)
        timed = ((step, step_seconds(step, fused, backend)) for step in plan.steps)
        return sorted((_step(*pair) for pair in timed if pair[1]), key=lambda item: -item.amount)

    def picture(self) -> picture.Picture:
        return picture.draw(self.written, self.written_backend, self.planned, self.plan.backend)


def stock_seconds(graph: Graph, backend: Backend) -> float:
    return seconds(Plan.as_written(graph, stock_of(backend)))


def folded(items: Sequence[Item]) -> list[Row]:
    """With the most bytes or seconds in all first."""
    groups = names.grouped(items, lambda x: (x.op, x.type, x.is_fused, names.unnumbered(x.origin.name)))
    return sorted(map(Row, groups), key=lambda row: -row.amount)


def _step(step: Step, seconds: float) -> Item:
    if isinstance(step, Loop):
        return Item(origin_of(main_cut(step)[0].node), "loop", seconds)
    origin = origin_of(step.node)
    return Item(origin, origin.op, seconds)
