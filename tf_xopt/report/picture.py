"""What the report's page draws: live memory over the schedule, and the outline of the rewritten graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tf_xopt.backends import Backend
from tf_xopt.cost import stock
from tf_xopt.cost.heap import Simulation, heap_of
from tf_xopt.graph.ir import PARAMETER, Graph, Node
from tf_xopt.report import names
from tf_xopt.rules import traits
from tf_xopt.rules.traits import is_free

_MOST_BOXES = 40
_MOST_POINTS = 400
_LOOP_STEPS = 10
_SLICES = frozenset(["Slice", "XlaDynamicSlice"])


@dataclass
class Box:
    title: str
    name: str
    detail: str
    is_loop: bool
    sources: list[int] = field(default_factory=list)  # positions of the boxes that it comes after


@dataclass
class Picture:
    before: list[int]
    after: list[int]
    boxes: list[Box]
    hidden: int  # ops that are too small to be drawn, or that another stands for


def draw(before: Graph, before_backend: Backend, after: Graph, after_backend: Backend) -> Picture:
    heap = heap_of(after, after_backend)
    nodes = [n for n in after.nodes if n.op not in ("Const", "NoOp") and n.op not in traits.ALIAS]
    # Where not all can be drawn, the first of a repeated layer's ops stands for the rest.
    groups = names.grouped(nodes, _likeness if len(nodes) > _MOST_BOXES else id)
    groups.sort(key=lambda group: (not group[0].subgraphs, -heap.demand[group[0]]))
    shown = {group[0]: group for group in groups[:_MOST_BOXES]}
    boxes: list[Box] = []
    # Sets of boxes, as bits: those that each node comes after, and those that each box does.
    reached: dict[Node, int] = {}
    ancestors: list[int] = []
    for node in after.nodes:
        reached[node] = 0
        for predecessor in node.predecessors:
            reached[node] |= reached[predecessor]
        if node in shown:
            earlier = [i for i in range(len(boxes)) if reached[node] >> i & 1]
            direct = [i for i in earlier if not any(ancestors[j] >> i & 1 for j in earlier)]
            ancestors.append(reached[node])
            reached[node] |= 1 << len(boxes)
            boxes.append(_box(shown[node], direct))
    curves = _curve(stock.simulated(before, before_backend)), _curve(heap.expected())
    return Picture(*curves, boxes, len(nodes) - len(shown))


def _likeness(node: Node) -> Hashable:
    return node.op, node.trips, names.unnumbered(node.origin.name), node.outputs and node.output.type


def _box(like: Sequence[Node], sources: list[int]) -> Box:
    node, count = like[0], f"{len(like)} × " * (len(like) > 1)
    name = names.pattern([each.origin.name for each in like])
    loops = [n for sub in node.subgraphs for graph in sub.walk() for n in graph.nodes if n.trips]
    if node.trips:
        made = [v for g in node.attrs["body"].walk() for n in g.nodes if _works(n) for v in n.outputs]
        tile = max(made, key=lambda value: value.nbytes, default=node.output).type
        title = f"{'nested loop' if loops else 'loop'} of {node.trips} tiles"
        return Box(count + title, name, f"tile {tile}", True, sources)
    title = "input" if node.op == PARAMETER else node.op + " with loops" * bool(loops)
    return Box(count + title, name, ", ".join(str(v.type) for v in node.outputs[:2]), bool(loops), sources)


def _works(node: Node) -> bool:
    return not node.subgraphs and node.op not in traits.UPDATE | _SLICES and not is_free(node)


def _curve(run: Simulation) -> list[int]:
    """Live bytes, step by step. Ops that do no work take no step, and a loop takes several."""
    steps = [_LOOP_STEPS if node.subgraphs else not is_free(node) for node in run.order]
    live = [size for size, count in zip(run.live, steps) for _ in range(count)]
    step = -(-len(live) // _MOST_POINTS) or 1
    return [max(live[start : start + step]) for start in range(0, len(live), step)] or [0]
