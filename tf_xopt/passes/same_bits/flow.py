"""Where a value's elements come from, followed through branches, loops, calls and variables."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tf_xopt.graph.ir import READ_OPS, WHILE_OPS, Graph, Node, Value, behind_identities
from tf_xopt.rules import continuity
from tf_xopt.rules.continuity import INSENSITIVE, Sensitivity


class Flow:
    """For a graph and all that are nested in it. With `through_blends`, any sum may pick out an element."""

    def __init__(self, graph: Graph, through_blends: bool = False) -> None:
        self.nodes: list[Node] = []
        # A value comes after its sources, unless a loop carries it back.
        self.positions: dict[Value, int] = {}
        self._handed: dict[Value, list[Value]] = defaultdict(list)  # sources that are not operands
        self._graph, self._through_blends = graph, through_blends
        self._add(graph)

    def _add(self, graph: Graph) -> None:
        written: dict[Value, list[Value]] = defaultdict(list)
        for node in graph.nodes:
            for inner in node.subgraphs:
                if inner.nodes and not any(value in self.positions for value in inner.nodes[0].outputs):
                    self._add(inner)
                self._connect(node, inner)
            if node.op == "AssignVariableOp":
                written[behind_identities(node.inputs[0])].append(node.inputs[1])
            elif node.op in READ_OPS:
                self._handed[node.output] += written[behind_identities(node.inputs[0])]
            self.nodes.append(node)
            for value in node.outputs:
                self.positions[value] = len(self.nodes)

    def _connect(self, node: Node, inner: Graph) -> None:
        pairs = list(zip(inner.parameters, node.passed_inputs))
        if node.op in WHILE_OPS:
            pairs += zip(inner.parameters, node.attrs["body"].outputs)
        if inner is not node.attrs.get("cond"):
            pairs += zip(node.outputs, inner.outputs)
        else:
            pairs += zip(node.outputs, node.inputs)
        for value, source in pairs:
            self._handed[value].append(source)

    def sources(self, value: Value) -> list[Value]:
        if value in self._handed:
            return self._handed[value]
        return continuity.carried_operands(value, self._through_blends)

    def behind(self, values: Iterable[Value], is_end: Callable[[Value], bool]) -> list[Value]:
        """These values and all that they come from, going no further than an end."""
        found = dict.fromkeys(values)
        pending = list(found)
        while pending:
            value = pending.pop()
            fresh = [] if is_end(value) else [x for x in dict.fromkeys(self.sources(value)) if x not in found]
            found.update(dict.fromkeys(fresh))
            pending += fresh
        return list(found)

    def ahead(self, source: Value, among: Iterable[Value]) -> set[Value]:
        """Those of the values that come from `source`, by way of one another."""
        readers = defaultdict(list)
        for value in among:
            for x in self.sources(value):
                readers[x].append(value)
        found: set[Value] = set()
        pending = [source]
        while pending:
            fresh = set(readers[pending.pop()]) - found
            found |= fresh
            pending += fresh
        return found

    def roundings(self, values: Iterable[Value]) -> set[Node]:
        """The last ops that rounded the elements of these values."""
        found = self.behind(values, lambda value: continuity.rounds(value.node))
        return {value.node for value in found if continuity.rounds(value.node)}

    def shared_sources(self, operands: Sequence[Value]) -> list[Value]:
        """The nearest values from which more than one of the operands comes."""
        # Latest first, so that each value is reached by all who can reach it before it is passed.
        reached = {value: {value} for value in operands}
        queue = sorted((-self.positions[value], value.index, value) for value in operands)
        waiting, shared = set(operands), []
        while len({operand for value in waiting for operand in reached[value]}) > 1:
            value = heapq.heappop(queue)[2]
            waiting.remove(value)
            if len(reached[value]) > 1:
                shared.append(value)
                continue
            for source in self.sources(value):
                known = reached.setdefault(source, set())
                if not known >= reached[value] and source not in shared:
                    known |= reached[value]
                    if source not in waiting:
                        waiting.add(source)
                        heapq.heappush(queue, (-self.positions[source], source.index, source))
        return shared

    def sensitivities(self) -> dict[Value, Sensitivity]:
        """What the discontinuous ops can tell about each value."""
        found: dict[Value, Sensitivity] = defaultdict(lambda: INSENSITIVE)
        pending = [
            pair
            for graph in self._graph.walk()
            for node in graph.nodes
            if node.outputs
            for pair in continuity.discontinuous_in(node, graph.consumers[node.output])
        ]
        while pending:
            value, sensitivity = pending.pop()
            if new := sensitivity & ~found[value]:
                found[value] |= new
                if value in self._handed:
                    pending += [(source, new) for source in self._handed[value]]
                else:
                    pending += continuity.sensitive_operands(value, new)
        return found
