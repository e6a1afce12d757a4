"""Nodes, values and graphs. Passes build new graphs and never change the one they were given."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tf_xopt.graph.extents import Size, has_extents
from tf_xopt.graph.types import DType, Shape, TensorType

PARAMETER = "_Parameter"
# Ops of our own, which live only within one pass, start with this.
INTERNAL = "_Xopt"
# Gives the sizes in its attribute, as a scalar or a vector. The bind-sizes pass replaces it.
EXTENTS = f"{INTERNAL}Extents"
# Starts the names of the ops that last until a graph is given to the replicas of a strategy.
FOR_REPLICAS = f"{INTERNAL}Replicas"
WHILE_OPS = ("While", "StatelessWhile")
RESIZES = "resize_if_index_out_of_bounds"  # an attribute of TensorListSetItem
BRANCH_OPS = ("If", "StatelessIf", "Case", "StatelessCase")
CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
MUST_COMPILE = "_XlaMustCompile"
# Marks a check that XLA would drop, or an op that would make it compile again for each size.
OUTSIDE_XLA = "_xopt_outside_xla"
# Marks an If whose first branch is there for rare data, and counts for no time.
SELDOM = "_xopt_seldom"
# Marks a parameter whose unknown size the caller cannot give, such as the gradient of a selection.
SIZED_BY_DATA = "_xopt_sized_by_data"
# Ops that read a variable and change nothing.
READ_OPS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")

Item = TypeVar("Item", bound=Hashable)


class Origin(NamedTuple):
    """The op, in the user's terms, that a node came from."""

    name: str = ""
    op: str = ""
    locate: Callable[[], str] = str  # finding the file and line is slow, and seldom needed


def _facts(type: TensorType) -> tuple[int, bool]:
    return int(type.nbytes), type.is_static


# Not for extents: those of one planned size share a hash, and planning makes thousands of them.
_shared_facts = functools.lru_cache(maxsize=4096)(_facts)


class Value:
    """One result of a node.

    `contents` is set if it is small and known before running, and `extents` if it holds sizes that are not.
    """

    __slots__ = ("contents", "extents", "index", "is_static", "nbytes", "node", "type")

    def __init__(self, node: Node, index: int, type: TensorType) -> None:
        self.node, self.index, self.type = node, index, type
        self.nbytes, self.is_static = (_facts if has_extents(type.shape) else _shared_facts)(type)
        self.contents: np.ndarray | None = None
        self.extents: Shape | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        if self.type.shape is None:
            raise ValueError(f"{self} has an unknown rank")
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return self.type.size

    @property
    def op(self) -> str:
        return self.node.op

    def ints(self) -> list[int] | None:
        return None if self.contents is None else [int(n) for n in self.contents.ravel()]

    def describe(self) -> str:
        origin = self.node.origin
        return f"{origin.op or self.op} {origin.name!r} ({self.type})"

    def __repr__(self) -> str:
        return f"<{self.op} {self.node.name or self.node.origin.name}:{self.index} {self.type}>"


class Node:
    """One op. A pure node may be repeated, merged, moved or dropped."""

    __slots__ = (
        "attrs", "controls", "device", "inputs", "is_pure", "name", "op", "origin", "outputs", "rule",
        "trips",
    )  # fmt: skip

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        types: Iterable[TensorType],
        *,
        is_pure: bool,
        controls: tuple[Node, ...] = (),
        name: str = "",
        device: str = "",
        origin: Origin = Origin(),  # noqa: B008 (immutable)
    ) -> None:
        self.op, self.inputs, self.attrs, self.controls = op, tuple(inputs), attrs, controls
        self.is_pure, self.name, self.device, self.origin = is_pure, name, device, origin
        self.outputs = tuple([Value(self, index, type) for index, type in enumerate(types)])
        self.trips: int | None = None  # set on the loops that we generate
        self.rule: Any = NotImplemented  # filled in on first use by tf_xopt.rules

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def predecessors(self) -> list[Node]:
        return [*[value.node for value in self.inputs], *self.controls]

    @property
    def subgraphs(self) -> list[Graph]:
        """The bodies, branches or callee that this node runs, if they could be imported."""
        if self.op not in _FUNCTIONAL_OPS:
            return []
        items = (item for attr in self.attrs.values() for item in (attr if type(attr) is tuple else (attr,)))
        return [item for item in items if isinstance(item, Graph)]

    @property
    def passed_inputs(self) -> tuple[Value, ...]:
        """The inputs that become the subgraphs' parameters."""
        return self.inputs[1:] if self.op in BRANCH_OPS else self.inputs

    def attrs_with(self, transform: Callable[[Graph], Graph]) -> dict[str, Any]:
        """The attributes, with each subgraph transformed."""

        def convert(attr: Any) -> Any:
            if type(attr) is tuple:
                return tuple(map(convert, attr))
            return transform(attr) if isinstance(attr, Graph) else attr

        return {key: convert(attr) for key, attr in self.attrs.items()}

    def __repr__(self) -> str:
        return f"<{self.op} {self.name or self.origin.name}>"


_FUNCTIONAL_OPS = frozenset((*WHILE_OPS, *BRANCH_OPS, *CALL_OPS))


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    name: str
    nodes: list[Node]
    parameters: list[Value]
    outputs: list[Value]
    effects: list[Node] = field(default_factory=list)  # must run even if no output needs them
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def consumers(self) -> Mapping[Value, list[Node]]:
        """For each value, the nodes that read it, once for each time they do."""
        consumers = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                consumers[value].append(node)
        return consumers

    @cached_property
    def positions(self) -> Mapping[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def awaited(self) -> frozenset[Node]:
        """The nodes that must exist as such, since a control edge or the caller waits for them."""
        return frozenset([*self.effects, *(source for node in self.nodes for source in node.controls)])

    @cached_property
    def is_pure(self) -> bool:
        return all(node.is_pure or node.op == PARAMETER for node in self.nodes)

    def walk(self) -> Iterator[Graph]:
        """This graph and all that are nested in it. One that several nodes run comes once."""
        seen, pending = {self}, [self]
        while pending:
            graph = pending.pop()
            yield graph
            nested = dict.fromkeys(g for n in graph.nodes if n.op in _FUNCTIONAL_OPS for g in n.subgraphs)
            pending += [subgraph for subgraph in reversed(nested) if subgraph not in seen]
            seen.update(nested)

    def pruned(self) -> Graph:
        live = {value.node for value in (*self.outputs, *self.parameters)}.union(self.effects)
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.predecessors)
        return replace(self, nodes=[node for node in self.nodes if node in live])


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Graphs are many small linked objects, and with TensorFlow loaded each full collection is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(1)  # left to itself, the collector would scan the new objects once for each generation
            gc.enable()


class CycleError(ValueError):
    """Raised with an item that depends on itself."""


def post_order(roots: Iterable[Item], dependencies: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Everything that the roots depend on, dependencies first, without recursion."""
    order: list[Item] = []
    finished: dict[Item, bool] = {}
    for root in roots:
        if root in finished:
            continue
        finished[root] = False
        stack = [(root, iter(dependencies(root)))]
        while stack:
            item, pending = stack[-1]
            for dependency in pending:
                state = finished.get(dependency)
                if state is None:
                    finished[dependency] = False
                    stack.append((dependency, iter(dependencies(dependency))))
                    break
                if not state:
                    raise CycleError(dependency)
            else:
                stack.pop()
                finished[item] = True
                order.append(item)
    return order


def invariant_operands(loop: Node) -> list[int]:
    """Positions of the values that a While node's body hands on unchanged."""
    body = loop.attrs["body"]
    return [i for i, (a, b) in enumerate(zip(body.parameters, body.outputs)) if a is behind_identities(b)]


def behind_identities(value: Value) -> Value:
    while value.op == "Identity":
        value = value.node.inputs[0]
    return value
