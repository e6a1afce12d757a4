"""Which values take memory of their own."""

from collections.abc import Collection, Sequence

from tf_xopt.cost.partials import is_one_reduction, partial_bytes
from tf_xopt.cost.target import Target
from tf_xopt.graph.ir import EXTENTS, PARAMETER, WHILE_OPS, Graph, Node, Value, invariant_operands
from tf_xopt.rules import Kind, Rule, rule_for
from tf_xopt.rules.elementwise import IDENTITIES, ONCE
from tf_xopt.rules.layout import RESHAPES
from tf_xopt.rules.linear_algebra import FACTORISATIONS, SOLVES
from tf_xopt.rules.neural import CONVOLUTIONS
from tf_xopt.rules.softmax import DENSE_ENTROPY, SPARSE_ENTROPY

# Their results belong to the caller, to the graph or to a variable.
GIVEN = frozenset(
    [PARAMETER, EXTENTS, "Placeholder", "PlaceholderWithDefault", "Const", "ReadVariableOp", "VariableV2"]
)
ALIASES = (
    IDENTITIES | RESHAPES | {"EnsureShape", "Bitcast", "IdentityN", "CheckNumerics", "XlaOptimizationBarrier"}
)
_BARRIERS = ("XlaOptimizationBarrier", ONCE)  # aliases that nothing is fused through
UPDATES = frozenset(["XlaDynamicUpdateSlice", "TensorListSetItem", "TensorListPushBack", "TensorListPopBack"])
_PACKING_BYTES = 2 * 10**6
_PATCH_BYTES = 30 * 2**20  # how many bytes of image patches the executor lays out at a time
CHURNED_BYTES, _MOST_HOLES = (2**17, 2**25), 32
_PACKED_DEPTH = 768  # how much of the summed axis the slower matrix kernel copies at a time
# XLA expands these ops into several, and stores this many tensors like the first operand on the way.
HIDDEN_TENSORS = {"Softmax": 1, "LogSoftmax": 1, DENSE_ENTROPY: 2, SPARSE_ENTROPY: 3}
# XLA computes these in loops of their own, which nothing is fused into. On a GPU their state is this many
# tensors like the result.
_ITERATED = {"Igamma": 17, "Igammac": 17, "Betainc": 8}

# Scratch space on the executor and under XLA, in multiples of the op's largest tensor. Where
# versions of TensorFlow differ, it is the larger figure.
_IMAGE_COPIES = {
    "MaxPoolGrad": (1, 6), "MaxPool3DGrad": (1, 7), "AvgPoolGrad": (0, 1), "AvgPool3DGrad": (0, 1),
    "LRN": (1, 1), "ExtractImagePatches": (0, 1), "ResizeBilinear": (0, 10), "DepthwiseConv2dNative": (0, 3),
}  # fmt: skip


def views(graph: Graph, target: Target) -> dict[Value, Sequence[Value]]:
    """Values that take no memory, each with the operands that it keeps alive instead.

    They are aliases and, under XLA, values that are fused into the ops that read them.
    """
    return views_among(graph.nodes, set(graph.outputs), target)


def views_among(
    nodes: Sequence[Node], outputs: Collection[Value], target: Target
) -> dict[Value, Sequence[Value]]:
    """The views if only these nodes run, in this order, and `outputs` must be stored."""
    found: dict[Value, Sequence[Value]] = {}
    on_gpu = target.is_xla_on_gpu
    fusing: dict[Value, bool] = {}  # whether everything that reads the value can compute it on the fly
    readers: dict[Value, int] = {}
    kernels: dict[Value, Node | None] = {}  # the op that all of its readers are fused into, if there is one
    for node in reversed(nodes):
        if node.op in ALIASES:
            found.update((result, (x,)) for result, x in zip(node.outputs, node.inputs))
        elif node.op in WHILE_OPS and node.subgraphs:
            found.update((node.outputs[i], (node.inputs[i],)) for i in invariant_operands(node))
        if not target.is_compiled:
            continue
        rule = rule_for(node)
        stands_alone = node.op in _BARRIERS or (on_gpu and node.op in _ITERATED)
        kind = rule.kind if rule and not stands_alone else None
        can_fuse, count = False, 1
        kernel: Node | None = node
        if node.op in ALIASES and node.op not in _BARRIERS:
            result = node.output
            can_fuse, count = fusing.get(result, False) and result not in outputs, readers.get(result, 1)
            kernel = kernels.get(result)
        elif kind is Kind.ELEMENTWISE or kind is Kind.BROADCAST:
            result, can_fuse = node.output, True
            if (
                result not in outputs
                and fusing.get(result)
                and (readers[result] == 1 or kind is Kind.BROADCAST or (on_gpu and kernels[result]))
            ):
                found[result] = node.inputs
                count, kernel = readers[result], kernels[result]
        elif is_one_reduction(node):
            can_fuse = target.profile.fuses_reductions
        elif node.op == "Range" and fusing.get(node.output) and node.output not in outputs:
            found[node.output] = ()
        for x in dict.fromkeys(node.inputs):
            # A smaller operand would be computed again for each element that it is broadcast to.
            is_repeated = can_fuse and not is_one_reduction(node) and x.size < node.output.size
            fusing[x] = fusing.get(x, True) and can_fuse and not is_repeated
            readers[x] = readers.get(x, 0) + count
            kernels[x] = kernel if kernels.get(x, kernel) is kernel else None
    return found


def tied(graph: Graph) -> set[Value]:
    """Values whose buffer a loop, a branch or an update shares. XLA shares it with no elementwise op."""
    found: set[Value] = set()
    for node in graph.nodes:
        if node.op in WHILE_OPS and node.subgraphs:
            fixed = set(invariant_operands(node))
            found.update(v for i, v in enumerate(node.inputs) if i not in fixed)
        elif node.op in UPDATES:
            found.add(node.inputs[0])
        if node.subgraphs or node.op in UPDATES:
            found.update(node.outputs)
    return found


def behind_aliases(value: Value) -> Value:
    while value.op in ALIASES:
        value = value.node.inputs[value.index]
    return value


def scratch_bytes(node: Node, target: Target) -> int:
    """Working memory that an op needs while it runs, beyond its operands and results."""
    return _workspace_bytes(node, target) + partial_bytes(node, target)


def _workspace_bytes(node: Node, target: Target) -> int:
    op = node.op
    if op in FACTORISATIONS:
        return node.inputs[0].nbytes * (1 if op == "Cholesky" else 3)
    if op in SOLVES:
        return sum(value.nbytes for value in node.inputs)
    if op in _IMAGE_COPIES and target.profile.name == "cpu":
        largest = max(value.nbytes for value in (*node.inputs, *node.outputs))
        return _IMAGE_COPIES[op][target.is_compiled] * largest
    if op in _ITERATED and target.is_xla_on_gpu:
        return _ITERATED[op] * node.output.size * node.output.dtype.accumulator.size
    if op in CONVOLUTIONS:
        return _convolution_bytes(node, target)
    if op in ("Cumsum", "Cumprod", "CumulativeLogsumexp") or "FFT" in op:
        return max(value.nbytes for value in (*node.inputs, *node.outputs))
    if op in HIDDEN_TENSORS and target.is_compiled:
        x = node.inputs[0]
        return HIDDEN_TENSORS[op] * x.size * x.dtype.accumulator.size
    rule = rule_for(node)
    if rule is None:
        return 0
    if op == "TopKV2" and not rule.reduced:  # a sort, which carries the positions along
        return 2 * node.inputs[0].nbytes + 4 * node.inputs[0].size
    if rule.kind is not Kind.CONTRACTION:
        return 0
    total = min(sum(value.nbytes for value in node.inputs), _PACKING_BYTES) // 2 * _is_of_matrices(node, rule)
    values = (*node.inputs, node.output)
    if target.profile.name == "cpu" and node.output.dtype.is_half:  # computed in float32
        total += 2 * sum(value.nbytes for value in values)
    return total + sum(value.nbytes for value in copied_operands(node))


def _convolution_bytes(node: Node, target: Target) -> int:
    least = max(value.nbytes for value in (*node.inputs, *node.outputs))
    if "Backprop" not in node.op or target.profile.name != "cpu":
        return least
    is_for_kernel = "Filter" in node.op
    kernel, gradient = node.output if is_for_kernel else node.inputs[1], node.inputs[2]
    if target.is_compiled:  # which moves the batch of both operands last, and then pads one
        return max(least, is_for_kernel * (node.inputs[0].nbytes + 2 * gradient.nbytes))
    if node.op.startswith("Depthwise") or not (kernel.is_static and gradient.is_static and gradient.size):
        return least
    patches = gradient.nbytes * kernel.size // kernel.shape[-1] ** 2
    of_one_image = patches // gradient.shape[0]
    return max(least, min(patches, max(_PATCH_BYTES, 2 * of_one_image)) if is_for_kernel else of_one_image)


def _is_of_matrices(node: Node, rule: Rule) -> bool:
    """A product with a vector reads its operands as they are."""
    return len(node.inputs) == 2 and all(rule.flops > 2 * x.size for x in node.inputs)


def library_bytes(node: Node, target: Target) -> int:
    """What XLA's CPU libraries allocate for an op on their own, beside the buffers that XLA plans."""
    rule = rule_for(node)
    if rule is None or not target.is_xla_on_cpu or not node.inputs or not node.inputs[0].dtype.is_inexact:
        return 0
    if rule.kind is Kind.CONTRACTION:
        if not _is_of_matrices(node, rule) or sums_along_rows(node, 0):
            return 0
        share = min(1, _PACKED_DEPTH * 2 * node.output.size / rule.flops)
        return int(share * sum(x.nbytes for x in node.inputs))
    # A reduction takes in the ops before it, and stores some of their results.
    maker = rule_for(behind_aliases(node.inputs[0]).node)
    is_fused = maker is not None and maker.kind in (Kind.ELEMENTWISE, Kind.CONTRACTION)
    reduces = rule.kind is Kind.REDUCTION or node.op in HIDDEN_TENSORS
    return 3 * node.inputs[0].nbytes // 2 if is_fused and reduces else 0


def churn_bytes(size: float, trips: int, target: Target) -> int:
    """What the C library wastes when the executor allocates a tensor of this size on every trip.

    glibc cannot fit an aligned block into the hole that an equal one left, so small blocks pin one hole
    after another. Above the range it maps each block afresh, and below it the waste does not show.
    """
    is_wasteful = (
        not target.is_compiled and target.profile.name == "cpu" and CHURNED_BYTES[0] < size < CHURNED_BYTES[1]
    )
    return int(min(trips, _MOST_HOLES) * size) if is_wasteful else 0


def sums_along_rows(node: Node, position: int) -> bool:
    """Whether a contraction's summed index, if it has one, is this operand's last."""
    rule = rule_for(node)
    assert rule is not None
    labels = [label for label, n in zip(rule.operands[position], node.inputs[position].shape) if n > 1]
    return rule.reduced.isdisjoint(labels) or labels[-1] in rule.reduced


def copied_operands(node: Node) -> list[Value]:
    """A contraction's operands and result that must be rearranged around a batched matrix product."""
    rule = rule_for(node)
    assert rule is not None
    values, terms = (*node.inputs, node.output), (*rule.operands, rule.results[0])
    if node.op != "Einsum":
        batch = node.output.shape[:-2]
        is_one_product = (
            not batch or node.inputs[1].size == node.inputs[1].shape[-1] * node.inputs[1].shape[-2]
        )
        return [] if is_one_product else [x for x in node.inputs if x.shape[:-2] != batch]
    copied = []
    for value, term in zip(values, terms):
        roles = [tuple(label in other for other in terms) for label, n in zip(term, value.shape) if n > 1]
        runs = [role for i, role in enumerate(roles) if i == 0 or role != roles[i - 1]]
        if len(set(runs)) < len(runs) or any(map(all, runs[1:])):
            copied.append(value)
    return copied
