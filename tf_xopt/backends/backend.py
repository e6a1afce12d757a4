"""What a back end stores, how long it takes, how it runs a loop, and which forms of an op suit it."""

from __future__ import annotations

import abc
import enum
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tf_xopt.backends.profiles import Profile
from tf_xopt.backends.scratch import Meter, measured_bytes
from tf_xopt.graph.extents import Size, planned
from tf_xopt.graph.ir import MUST_COMPILE, Graph, Node, Value, invariant_operands
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import FLOAT32
from tf_xopt.rules import Kind, kind_of, rule_for, traits
from tf_xopt.rules.contractions import PACKED_BYTES, copied_operands, is_of_matrices
from tf_xopt.rules.neural import CONVOLUTIONS

# Values that take no memory, each with the operands that it keeps alive instead.
Views = dict[Value, Sequence[Value]]
# Tells the report what was done to a node.
Rewrote = Callable[[str, Node], None]


class Place(enum.Flag):
    """The graphs that a lowering can be given."""

    NO_LOOPS = enum.auto()  # any graph of a program that has no generated loop
    OUTSIDE = enum.auto()  # any graph around the generated loops, with their remainders inlined
    TRIP = enum.auto()  # what computes one tile, before it is inlined
    BODY = enum.auto()  # a generated loop's body
    FINISHED = NO_LOOPS | OUTSIDE | BODY


@dataclass(frozen=True)
class Site:
    """What a lowering may know besides the graph."""

    rewrote: Rewrote
    largest_tensor: float = math.inf  # the user's ceiling, in bytes
    is_turned: bool = True  # whether the plan has tall, narrow tiles transposed


class Lowering(NamedTuple):
    """Rewrites one graph, but none nested in it, into a form that suits the back end."""

    rewrite: Callable[[Graph, Site], Graph]
    places: Place
    takes_memory: bool = False  # if so, it is kept only where the result still fits


class Collector(abc.ABC):
    """Puts together what the trips of a loop give, by way of the loop's state."""

    @abc.abstractmethod
    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        """The state before the loop. `first` is what the remainder gave, if there is one."""

    @abc.abstractmethod
    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        """The state after the trip of this number, whose tile starts at `unit`."""

    @abc.abstractmethod
    def finish(self, builder: Builder, state: list[Value]) -> list[Value]:
        """The whole results."""


class Tiled(NamedTuple):
    """A result that a loop makes a tile at a time."""

    value: Value
    axis: int
    stride: Size  # positions on that axis for each of the loop's units
    trips: Size
    has_remainder: bool


@dataclass(frozen=True)
class Backend(abc.ABC):
    profile: Profile
    open_trips: float = math.inf  # how many a user's loop is taken to make, if nothing bounds them

    is_compiled: ClassVar[bool]
    meter: ClassVar[Meter]  # its column in the table of scratch space
    usable_share: ClassVar[float]  # of a memory limit; the rest is a margin for what the model misses
    # Whether it starts an op as soon as it can, and no later. If not, any order may come about.
    has_predictable_order: ClassVar[bool]
    chains_loops: ClassVar[bool]  # whether `zero_after` makes each loop wait for the last
    # Whether an elementwise operand of a reduction is sure to be computed on the fly.
    fuses_reductions: ClassVar[bool] = False
    # A nested loop is tried inside tiles of this many units, enough for an efficient matrix product.
    outer_tiles: ClassVar[tuple[int, ...]] = (256,)

    @property
    def name(self) -> str:
        return f"{'xla' if self.is_compiled else 'executor'}_{self.profile.name}"

    @abc.abstractmethod
    def compiled(self) -> Backend:
        """XLA on the same device."""

    def inside(self, node: Node, subgraph: Graph) -> Backend:
        """The back end of a nested graph, which may be compiled although its caller is not."""
        return self.compiled() if node.attrs.get(MUST_COMPILE) or subgraph.attrs.get(MUST_COMPILE) else self

    def usable(self, limit: float) -> float:
        """The part of a limit to plan with."""
        return limit * self.usable_share

    @property
    def largest_tile(self) -> float:
        """In bytes. Many kernels for a GPU index with 32 bits, and an element may be a single byte."""
        return 2**31 - 1 if self.profile.name == "gpu" else math.inf

    # Storage.

    def views(self, nodes: Sequence[Node], outputs: Collection[Value]) -> Views:
        """If only these nodes run, in this order, and `outputs` must be stored."""
        found: Views = {}
        for node in nodes:
            if node.op in traits.ALIAS:
                found.update((result, (x,)) for result, x in zip(node.outputs, node.inputs))
            elif node.op in traits.LOOP and node.subgraphs:
                found.update((node.outputs[i], (node.inputs[i],)) for i in invariant_operands(node))
        return found

    def hoisted(self, body: Graph) -> list[Value]:
        """The values of a loop's body that are computed before the loop, and so are stored throughout."""
        return []

    def never_overwritten(self, nodes: Sequence[Node]) -> set[Value]:
        """Values that share their buffer with no operand or result of an elementwise op."""
        return set()

    def grows_in_place(self, node: Node) -> bool:
        """Whether a result that is returned is written straight into the caller's buffer, from the start."""
        return False

    def awaited(self, node: Node) -> list[Node]:
        """The nodes that must finish before this one starts."""
        return node.predecessors

    def concurrent_trips(self, node: Node) -> int:
        return 1

    def separate_memories(self, graph: Graph) -> set[str]:
        """The devices of replicas, each of which has the limit to itself."""
        return set()

    # Scratch space.

    def scratch_bytes(self, node: Node) -> int:
        """Working memory that an op needs while it runs, beyond its operands and results."""
        if node.op in traits.SCRATCH:
            known = traits.SCRATCH[node.op](node)
        elif node.op in CONVOLUTIONS:
            known = self.convolution_bytes(node)
        elif node.op == "TensorListFromTensor":
            known = self.copies_to_list * node.inputs[0].nbytes
        else:
            known = self.contraction_bytes(node) if kind_of(node) is Kind.CONTRACTION else 0
        return known + measured_bytes(node, self.meter)

    @property
    def copies_to_list(self) -> int:
        """The scratch space for making a list of a tensor that a loop then reads, in copies of it."""
        return 0

    def header_bytes(self, items: int) -> int:
        """What a list of so many items takes beside their elements."""
        return 0

    def copied_to_contract(self, node: Node) -> int:
        """The bytes that are rearranged around the matrix product."""
        return sum(value.nbytes for value in copied_operands(node))

    def widened_to_contract(self, node: Node) -> int:
        """The float32 copies, where the device cannot multiply in half precision."""
        is_widened = node.output.dtype.is_half and not self.profile.has_half_products
        return 2 * (traits.all_operands(node) + node.output.nbytes) if is_widened else 0

    def contraction_bytes(self, node: Node) -> int:
        total = self.copied_to_contract(node) + self.widened_to_contract(node)
        if self.profile.name == "cpu" and is_of_matrices(node):
            total += min(traits.all_operands(node), PACKED_BYTES) // 2
        return total

    def convolution_bytes(self, node: Node) -> int:
        return traits.largest_tensor(node)

    def library_bytes(self, node: Node, is_lowered: bool = False) -> int:
        """What libraries allocate for an op on their own. It stays resident, so it adds to the peak."""
        return 0

    def held_bytes(self, node: Node) -> int:
        """All that an op takes beyond its operands and results."""
        return self.scratch_bytes(node) + self.library_bytes(node)

    def rearranged_operand(self, node: Node) -> Value | None:
        """The operand that the op copies to another layout in a step of its own, as soon as it is there."""
        return None

    def staged_operand(self, node: Node) -> Value | None:
        """The operand that the op reduces in stages if it is long, storing partial results between them."""
        return None

    def partial_bytes(self, node: Node, tile: Sequence[Size] | None = None) -> int:
        """Those partial results, for the whole operand or a tile of this shape. They count as scratch."""
        return 0

    def sibling_bytes(self, nodes: Sequence[Node], waits: Mapping[Node, Sequence[Node]]) -> dict[Node, int]:
        """For each op, the scratch space of others that may run in the same kernel."""
        return {}

    def lowered_bytes(self, node: Node) -> int:
        """The largest tensor that lowering must add to the op in a trip."""
        return 0

    def hole_bytes(self, blocks: Iterable[tuple[Node, int]]) -> int:
        """What the allocator keeps beyond the largest, when libraries take and return these one by one."""
        return 0

    def waste_bytes(self, sizes: Iterable[int]) -> int:
        """What the allocator wastes when a graph makes tensors of these sizes, each once."""
        return 0

    def rerun_waste_bytes(self, nodes: Iterable[Node], sizes: Iterable[int]) -> int:
        """What it wastes besides when a loop runs these ops, with tensors of these sizes, however often."""
        return 0

    def churn_bytes(self, size: float, trips: float) -> int:
        """What the allocator wastes when a loop makes a tensor of this size on every trip."""
        return 0

    def users_churn_bytes(self, loop: Node, sizes: Iterable[float]) -> int:
        """The same for a loop that the user wrote, whose trips make tensors of these sizes."""
        return 0

    def churn_ceiling(self, tile_bytes: float, trips: float, most_waste: float) -> float:
        """A size of tile at which that waste is bearable, or infinity if it is at this one."""
        return math.inf

    # Time.

    @property
    def launch_seconds(self) -> float:
        return self.profile.launch

    @property
    def nested_launch_seconds(self) -> float:
        """For each launch in a nested loop, beyond the overhead that any nesting is charged."""
        return 0

    @property
    def page_fault_seconds(self) -> float:
        """The part of the time to write a byte that a loop pays on its first trip alone."""
        return 0

    def arithmetic_seconds(self, node: Node) -> float:
        rule, profile = rule_for(node), self.profile
        if rule is None:
            return 0
        dtype = node.inputs[0].dtype if node.inputs else FLOAT32
        if dtype in ("float64", "complex128"):
            matrix = profile.float64_matrix_flop * dtype.size / 8
            elementwise = profile.elementwise_flop * profile.float64_elementwise_slowdown * dtype.size / 8
        else:
            width = max(1, dtype.size / 4)
            matrix, elementwise = profile.matrix_flop * width, profile.elementwise_flop * width
        flops = planned(rule.flops)
        if rule.kind is Kind.CONTRACTION:
            return flops * matrix
        return flops * (3 * matrix if node.op in traits.MATRIX_KERNEL else rule.effort * elementwise)

    def slowdown_in_loop(self, node: Node) -> float:
        return 1

    def slowdown_of_tile(self, tile_bytes: float) -> float:
        """For a trip whose largest tensor has this size."""
        return 1

    # Loops and order.

    @abc.abstractmethod
    def collector(self, result: Tiled) -> Collector: ...

    @abc.abstractmethod
    def collection_copies(self, axis: int) -> tuple[int, int]:
        """How often the collector copies each tile, and then the whole result, if cut on this axis."""

    @abc.abstractmethod
    def zero_after(self, builder: Builder, loop: Node | None) -> Value:
        """The integer from which a loop counts. It keeps the loop from running beside the one before."""

    @abc.abstractmethod
    def waiting_for(self, builder: Builder, inputs: list[Value], earlier: Sequence[Node]) -> list[Value]:
        """Has the builder's next node wait for the earlier ones: itself, or by way of these inputs."""

    def gated_operand(self, node: Node) -> Value | None:
        """The operand by way of which the node is made to wait, if that is how it is done."""
        return None

    def inputs_after(
        self, builder: Builder, node: Node, inputs: list[Value], earlier: Sequence[Node]
    ) -> list[Value]:
        """The inputs with which the builder's next copy of a node waits for the earlier ones, if it can."""
        if not earlier:
            return inputs
        operand = self.gated_operand(node)
        gated = self.waiting_for(builder, [inputs[node.inputs.index(operand)]] if operand else [], earlier)
        return [gated[0] if old is operand else new for old, new in zip(node.inputs, inputs)]

    def can_wait(self, node: Node) -> bool:
        return True

    def can_be_awaited(self, node: Node) -> bool:
        return True

    def copied_to_hold(self, node: Node) -> Value | None:
        """The operand that is copied if the node is made to wait."""
        return None

    # Lowering.

    @property
    @abc.abstractmethod
    def lowerings(self) -> Sequence[Lowering]:
        """In the order in which they apply."""

    def before_planning(self, graph: Graph, limit: float, rewrote: Rewrote) -> Graph:
        """The forms that decide whether a graph needs loops at all."""
        return graph

    def before_export(self, graph: Graph, is_stored: bool) -> Graph:
        """Last changes that take no memory. A stored graph may be run by any version of TensorFlow."""
        return graph
