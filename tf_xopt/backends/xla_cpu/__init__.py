"""XLA on a CPU. It hands products and reductions to libraries, which allocate beside its own buffers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tf_xopt.backends import barriers, holes, layouts, loop_operands, selection
from tf_xopt.backends.backend import Lowering, Place, Views
from tf_xopt.backends.moving_slices import DYNAMIC_SLICES
from tf_xopt.backends.scratch import Meter, measured_bytes
from tf_xopt.backends.xla import Xla
from tf_xopt.backends.xla_cpu import depthwise, packing
from tf_xopt.backends.xla_cpu.convolutions import (
    fast_form_bytes,
    is_slow_as_written,
    patch_bytes,
    with_fast_convolutions,
)
from tf_xopt.backends.xla_cpu.counters import with_fenced_counters
from tf_xopt.backends.xla_cpu.fences import with_fenced_reductions
from tf_xopt.backends.xla_cpu.folding import with_folded_products
from tf_xopt.backends.xla_cpu.pooling import with_late_indices
from tf_xopt.backends.xla_cpu.products import with_fast_products, with_plain_matrices
from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.rules import Kind, kind_of, rule_for, traits
from tf_xopt.rules.neural import CONVOLUTIONS, IMAGE_GRADIENTS, KERNEL_GRADIENTS, Convolution

# A small convolution lays out all of its patches at once, and glibc keeps a few such blocks.
_PATCH_COPIES, _MOST_PATCH_BYTES = 3, 6 * 10**6
_LONGEST_FUSED = 32  # XLA reduces integers itself, and stores the operand if the axis is longer
_PACKED_CHANNELS = 16  # a kernel's are padded to a multiple of this
# A larger tile that has two readers is stored, where a smaller one would be fused into both.
_MOST_SHARED_BYTES, _UNFUSED_SLOWDOWN = 2**26, 1.2


class XlaCpu(Xla):
    meter = Meter.XLA_CPU

    def views(self, nodes: Sequence[Node], outputs: Collection[Value]) -> Views:
        found = super().views(nodes, outputs)
        found.update((node.output, node.inputs[:1]) for node in nodes if depthwise.FUSED in node.attrs)
        return found

    @property
    def copies_to_list(self) -> int:
        """It lays the tensor out afresh for the loop."""
        return 1

    def scratch_bytes(self, node: Node) -> int:
        """A sum's operand in bfloat16 is widened on the fly only if no other op reads it."""
        is_widened = node.op in traits.REDUCES and node.inputs[0].dtype == "bfloat16"
        return max(super().scratch_bytes(node), 2 * node.inputs[0].nbytes if is_widened else 0)

    def contraction_bytes(self, node: Node) -> int:
        return super().contraction_bytes(node) + packing.transposed_bytes(node)

    def convolution_bytes(self, node: Node) -> int:
        """For a kernel's gradient it moves the batch of both operands last, and then pads one."""
        moved = node.inputs[0].nbytes + 2 * node.inputs[2].nbytes if node.op in KERNEL_GRADIENTS else 0
        return max(traits.largest_tensor(node), moved)

    def rearranged_operand(self, node: Node) -> Value | None:
        if node.op in IMAGE_GRADIENTS:
            return node.inputs[1]
        return node.inputs[0] if node.op in KERNEL_GRADIENTS else None

    def library_bytes(self, node: Node, is_lowered: bool = False) -> int:
        if is_lowered:
            return 0 if node.op in IMAGE_GRADIENTS else self._packed_bytes(node)
        taken = self._packed_bytes(node) + measured_bytes(node, Meter.XLA_CPU_LIBRARY)
        return taken + (_block_bytes(node) if node.op in CONVOLUTIONS else holes.of_library(taken))

    def _packed_bytes(self, node: Node) -> int:
        rule = rule_for(node)
        if rule and node.op in IMAGE_GRADIENTS:
            return max(patch_bytes(node), node.inputs[1].nbytes)  # or it packs the kernel
        if rule is None or not node.inputs:
            return 0
        if rule.kind is Kind.REDUCTION or node.op in traits.NORMALISES_ROWS:
            return _absorbed_bytes(node)
        if rule.kind is Kind.CONTRACTION:
            return packing.of_product(node)
        if not node.inputs[0].dtype.is_inexact:
            return 0
        if node.op in CONVOLUTIONS:  # it packs the operand that slides
            convolution = Convolution.of(node)
            sliding = convolution.result if node.op in KERNEL_GRADIENTS else convolution.kernel
            channels = planned(convolution.result.shape[convolution.channel_axis])
            padding = 0 if convolution.is_depthwise else -channels % _PACKED_CHANNELS
            return sliding.nbytes * (channels + padding) // max(channels, 1)
        return packing.of_transpose(node) if node.op == "Transpose" else 0

    def hole_bytes(self, blocks: Iterable[tuple[Node, int]]) -> int:
        blocks = list(blocks)
        taken = [(node, size - _block_bytes(node)) for node, size in blocks if node.op in CONVOLUTIONS]
        is_any_mapped = any(node.op in IMAGE_GRADIENTS and n >= holes.MAPPED_AFRESH for node, n in taken)
        large = (node for node, size in blocks if size >= holes.LEAST_BLOCK)
        products = (node for node in large if kind_of(node) is Kind.CONTRACTION)
        return max(
            holes.of_large_blocks((size for _, size in taken), is_any_mapped),
            holes.of_packed_operands(map(packing.in_any_layout, products)),
        )

    def lowered_bytes(self, node: Node) -> int:
        return fast_form_bytes(node)

    def slowdown_in_loop(self, node: Node) -> float:
        """In a loop, the only fast convolution is a forward one with channels last."""
        is_slow = node.op in CONVOLUTIONS and is_slow_as_written(node) and not fast_form_bytes(node)
        return 30 if is_slow else 1

    def slowdown_of_tile(self, tile_bytes: float) -> float:
        return _UNFUSED_SLOWDOWN if tile_bytes > _MOST_SHARED_BYTES else 1

    @property
    def lowerings(self) -> Sequence[Lowering]:
        return [
            layouts.long_rows(self.profile),
            Lowering(with_fast_convolutions, Place.TRIP),
            selection.two_levels(lambda node: node.output.dtype in ("float32", "float64")),
            Lowering(with_fast_products, Place.OUTSIDE | Place.BODY, takes_memory=True),
            Lowering(with_plain_matrices, Place.BODY),
            Lowering(with_folded_products, Place.BODY),
            Lowering(with_fenced_reductions, Place.BODY),
            Lowering(with_fenced_counters, Place.OUTSIDE | Place.BODY),
            loop_operands.WITHOUT_NEW_AXES,
            DYNAMIC_SLICES,
        ]

    def before_export(self, graph: Graph, is_stored: bool) -> Graph:
        graph = super().before_export(graph, is_stored)
        graph = graph if is_stored else with_late_indices(graph, self)
        is_safe = barriers.CPU_FUSION_OBEYS_BARRIERS and not is_stored
        return graph if is_safe else barriers.with_divided_subjects(graph)


def _block_bytes(node: Node) -> int:
    """What a convolution takes for its patches."""
    patches = traits.SCRATCH_GROWS_WITH[node.op](node)
    return min(_PATCH_COPIES * max(traits.largest_tensor(node), patches), _MOST_PATCH_BYTES)


def _absorbed_bytes(node: Node) -> int:
    """A reduction takes in the ops before it, and stores some of their results."""
    reduced = node.inputs[0]
    maker = traits.behind_aliases(reduced).node
    while kind_of(maker) is Kind.TRANSPOSE:
        maker = traits.behind_aliases(maker.inputs[0]).node
    if kind_of(maker) not in (Kind.ELEMENTWISE, Kind.CONTRACTION):
        return 0
    if not reduced.dtype.is_inexact and reduced.size <= _LONGEST_FUSED * node.output.size:
        return 0
    return 3 * reduced.nbytes // 2
