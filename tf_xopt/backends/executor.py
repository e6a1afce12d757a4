"""TensorFlow's ordinary executor, which runs one kernel for each op, as soon as a thread is free."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

from tf_xopt.backends import eigen, einsum_kernel, grappler, holes, layouts
from tf_xopt.backends.backend import Backend, Collector, Lowering, Tiled
from tf_xopt.backends.scratch import Meter
from tf_xopt.backends.xla_cpu import XlaCpu
from tf_xopt.backends.xla_gpu import XlaGpu
from tf_xopt.graph.devices import replica_devices
from tf_xopt.graph.extents import Extent, derived, number, planned
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder, with_dim
from tf_xopt.graph.rewriter import map_subgraphs
from tf_xopt.graph.trip_counts import trip_bound
from tf_xopt.graph.types import INT32, INT64, VARIANT, TensorType
from tf_xopt.rules import Kind, kind_of, rule_for, traits
from tf_xopt.rules.contractions import PACKED_BYTES, is_broadcast
from tf_xopt.rules.neural import CONVOLUTIONS, IMAGE_GRADIENTS, KERNEL_GRADIENTS, Convolution

_PATCH_BYTES = 30 * 2**20  # how many bytes of image patches a gradient lays out at a time
_VOLUME_PATCH_BYTES = 2**29  # in 3-D it fills the processor's L3 cache instead, which may be this large
_PATCHES_AT_ONCE = 8 * 10**6  # a convolution too small to share out among threads lays out all of its patches
_ITEM_BYTES, _LEAST_ITEMS = 256, 512  # a shorter list's headers do not show beside a call's bookkeeping
_PLACE_BYTES = 16
_MOST_RUNS = 3  # of reduced and of kept axes


class Executor(Backend):
    is_compiled = False
    meter = Meter.EXECUTOR  # measured on a CPU
    usable_share = 0.7
    has_predictable_order = False
    chains_loops = False

    @property
    def _is_on_cpu(self) -> bool:
        return self.profile.name == "cpu"

    def compiled(self) -> Backend:
        return (XlaCpu if self._is_on_cpu else XlaGpu)(self.profile)

    def concurrent_trips(self, node: Node) -> int:
        return node.attrs.get("parallel_iterations", 1)

    def separate_memories(self, graph: Graph) -> set[str]:
        return replica_devices(graph)

    def scratch_bytes(self, node: Node) -> int:
        """A reduction first moves its axes together, if they are too mixed with those that it keeps."""
        rule = rule_for(node) if node.op in traits.REDUCES else None
        labels = [label for label, n in zip(rule.operands[0], node.inputs[0].shape) if n > 1] if rule else []
        is_mixed = rule and len(list(groupby(label in rule.free for label in labels))) > _MOST_RUNS
        return super().scratch_bytes(node) + (node.inputs[0].nbytes if is_mixed else 0)

    def copied_to_contract(self, node: Node) -> int:
        """The kernel for a batch of matrix products broadcasts by way of indices."""
        rule = rule_for(node) if node.op == "Einsum" else None
        return max(super().copied_to_contract(node), einsum_kernel.copied_bytes(node, rule)) if rule else 0

    def contraction_bytes(self, node: Node) -> int:
        """With a place in each operand for each matrix of a batch, and all that the kernel packs."""
        places = _PLACE_BYTES * planned(math.prod(node.output.shape[:-2])) if is_broadcast(node) else 0
        packed = eigen.of_product(node, folds_batch=node.op == "Einsum") if self._is_on_cpu else 0
        return super().contraction_bytes(node) + places + max(0, packed - PACKED_BYTES // 2)

    @property
    def copies_to_list(self) -> int:
        """The items leave holes that no large tensor fits."""
        return 2 * self._is_on_cpu

    def header_bytes(self, items: int) -> int:
        """An item is a tensor, with a header and an aligned block. No block on a GPU is smaller."""
        return _ITEM_BYTES * items if items >= _LEAST_ITEMS else 0

    def convolution_bytes(self, node: Node) -> int:
        if node.op == "DepthwiseConv2dNative" and self._is_on_cpu:
            return 0
        least, is_for_kernel = traits.largest_tensor(node), node.op in KERNEL_GRADIENTS
        is_gradient = is_for_kernel or node.op in IMAGE_GRADIENTS
        if not self._is_on_cpu or node.op.startswith("Depthwise"):
            return least
        convolution = Convolution.of(node)
        kernel, result = convolution.kernel, convolution.result
        if not (kernel.is_static and result.is_static and result.size):
            return least
        patches = convolution.patch_elements * result.dtype.size
        if not is_gradient:
            widened = convolution.patch_elements * result.dtype.accumulator.size
            return max(least, min(widened, _PATCHES_AT_ONCE))
        of_one_image = patches // planned(result.shape[0])
        target = _VOLUME_PATCH_BYTES if kernel.rank == 5 else _PATCH_BYTES
        at_once = min(patches, max(target, of_one_image * is_for_kernel) + of_one_image)
        channels = planned(kernel.shape[-1])
        length = planned(kernel.size) // channels  # of one patch
        count = at_once // (length * result.dtype.size)
        if is_for_kernel:  # each group of patches gives a whole kernel, which is then added to the result
            product = kernel.nbytes + eigen.packed_bytes(length, count, channels, result.dtype)
        else:
            product = eigen.packed_bytes(count, channels, length, result.dtype)
        return max(least, at_once + max(product, min(patches, 2 * PACKED_BYTES)))

    def hole_bytes(self, blocks: Iterable[tuple[Node, int]]) -> int:
        """A convolution's patches may be far larger than any tensor."""
        patches = (self.convolution_bytes(node) for node, _ in blocks if node.op in CONVOLUTIONS)
        return holes.of_library(max(patches, default=0)) if self._is_on_cpu else 0

    def waste_bytes(self, sizes: Iterable[int]) -> int:
        return holes.of_tensors(sizes) if self._is_on_cpu else 0

    def rerun_waste_bytes(self, nodes: Iterable[Node], sizes: Iterable[int]) -> int:
        """A product copies its operands on every trip, even those that no tile makes smaller."""
        if not self._is_on_cpu:
            return 0
        products = (node for node in nodes if kind_of(node) is Kind.CONTRACTION)
        copies = (self.copied_to_contract(node) + self.widened_to_contract(node) for node in products)
        return holes.of_copies(copies) + holes.of_small_tiles(sizes)

    def churn_bytes(self, size: float, trips: float) -> int:
        return holes.of_loop(size, trips) if self._is_on_cpu else 0

    def users_churn_bytes(self, loop: Node, sizes: Iterable[float]) -> int:
        if not self._is_on_cpu:
            return 0
        trips = bound.most if (bound := trip_bound(loop)) else self.open_trips
        has_lists = any(x.dtype == VARIANT for x in loop.outputs)
        return max((holes.of_users_loop(size, trips, has_lists) for size in sizes), default=0)

    def churn_ceiling(self, tile_bytes: float, trips: float, most_waste: float) -> float:
        return (
            holes.largest_tile(most_waste) if self.churn_bytes(tile_bytes, trips) > most_waste else math.inf
        )

    @property
    def launch_seconds(self) -> float:
        return 10e-6

    def collector(self, result: Tiled) -> Collector:
        return _Listed(result)

    def collection_copies(self, axis: int) -> tuple[int, int]:
        return (1, 2) if axis else (0, 1)

    def zero_after(self, builder: Builder, loop: Node | None) -> Value:
        """Control edges do that here, and the schedule pass adds them."""
        return builder.ints(0)

    def waiting_for(self, builder: Builder, inputs: list[Value], earlier: Sequence[Node]) -> list[Value]:
        builder.controls = tuple(dict.fromkeys((*builder.controls, *earlier)))
        return inputs

    @property
    def lowerings(self) -> Sequence[Lowering]:
        return [layouts.long_rows(self.profile)]

    def before_export(self, graph: Graph, is_stored: bool) -> Graph:
        """The graph may call compiled parts."""

        def exported(node: Node, subgraph: Graph) -> Graph:
            is_condition = subgraph is node.attrs.get("cond")
            guarded = grappler.with_guarded_predicate(subgraph) if is_condition else subgraph
            return self.inside(node, subgraph).before_export(guarded, is_stored)

        graph = grappler.with_guarded_brackets(grappler.with_guarded_extrema(map_subgraphs(graph, exported)))
        return grappler.without_empty_products(graph)


class _Listed(Collector):
    """A write would copy the whole result, so the tiles go in a list, and are joined at the end."""

    def __init__(self, result: Tiled) -> None:
        value, axis, trips = result.value, result.axis, result.trips
        self._value, self._axis = value, axis
        self._skipped = int(result.has_remainder)
        self._length = (
            derived(trips.planned + 1, "AddV2", trips, 1)
            if isinstance(trips, Extent)
            else number(trips) + self._skipped
        )
        shape = (value.shape[axis], *value.shape[:axis], *value.shape[axis + 1 :])
        self._joined = TensorType(value.dtype, shape)
        self._list = TensorType(VARIANT, (), self._joined)

    def start(self, builder: Builder, zero: Value, first: Sequence[Value] | None) -> list[Value]:
        inputs = [builder.ints(-1), builder.ints(self._length)]
        attrs = {"element_dtype": self._value.dtype, "shape_type": INT32}
        empty = builder.append("TensorListReserve", inputs, attrs, [self._list])
        return [self._set(builder, empty.output, builder.ints(0), first[0]) if first else empty.output]

    def step(
        self, builder: Builder, state: list[Value], new: list[Value], trip: Value, unit: Value
    ) -> list[Value]:
        return [self._set(builder, state[0], builder.plus(trip, self._skipped), new[0])]

    def finish(self, builder: Builder, state: list[Value]) -> list[Value]:
        shape = self._joined.shape or ()
        inputs = [state[0], builder.ints(with_dim(shape, 0, -1)), builder.constant([], INT64)]
        types = [self._joined, TensorType(INT64, (self._length,))]
        joined = builder.add("TensorListConcatV2", inputs, types, element_dtype=self._value.dtype).output
        # The op's shape function does not know the length.
        shaped = builder.add("Reshape", [joined, builder.ints(shape)], [self._joined]).output
        return [builder.move_axis(shaped, 0, self._axis)]

    def _set(self, builder: Builder, items: Value, index: Value, tile: Value) -> Value:
        inputs = [items, index, builder.move_axis(tile, self._axis, 0)]
        return builder.add("TensorListSetItem", inputs, [self._list]).output
