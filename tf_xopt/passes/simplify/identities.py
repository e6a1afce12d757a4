"""Identities that each look at one op and the producers of its operands."""

from collections.abc import Callable, Sequence

import numpy as np

from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import EXTENTS, Node, Value
from tf_xopt.graph.ops import Builder, broadcast_shape
from tf_xopt.graph.rewriter import Replacement
from tf_xopt.graph.types import DType, TensorType
from tf_xopt.rules import Kind, rule_for
from tf_xopt.rules.combiners import reduced_axes
from tf_xopt.rules.elementwise import BROADCASTING, IDENTITIES, UNARY
from tf_xopt.rules.layout import RESHAPES
from tf_xopt.rules.rule import Label, Labels, index_type
from tf_xopt.rules.slicing import is_whole_slice, lengths, slice_ranges, take_ranges

Identity = Callable[[Builder, Node, list[Value]], Replacement]
_IDENTITIES: dict[str, list[Identity]] = {}


def simpler(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """What a pure node comes to on these inputs, or None if no identity applies."""
    if node.op in IDENTITIES or node.op == "IdentityN":
        is_transfer = any(node.device not in ("", value.node.device) for value in inputs)
        forgets_shape = any(
            x.type.shape != y.type.shape and y.is_static for x, y in zip(inputs, node.outputs)
        )
        return None if is_transfer or forgets_shape else inputs
    if node.op == "EnsureShape":
        return inputs if inputs[0].is_static and inputs[0].shape == node.output.type.shape else None
    if node.op in _IDENTITIES and rule_for(node):
        for identity in _IDENTITIES[node.op]:
            replacement = identity(builder, node, inputs)
            if replacement is not None:
                return replacement
    return None


def _for(*ops: str) -> Callable[[Identity], Identity]:
    def register(identity: Identity) -> Identity:
        for op in ops:
            _IDENTITIES.setdefault(op, []).append(identity)
        return identity

    return register


def _operands_of(value: Value, op: str) -> Sequence[Value]:
    """The operands that `value` was made from, if by `op`, and if that can be skipped."""
    node = value.node
    return node.inputs if node.op == op and not node.controls and rule_for(node) else ()


def _unbroadcast(value: Value) -> Value:
    operands = _operands_of(value, "BroadcastTo")
    return operands[0] if operands else value


def _is_all(value: Value, number: int) -> bool:
    contents = _unbroadcast(value).contents
    return contents is not None and bool(np.all(contents == number))


def _reshaped(builder: Builder, x: Value, shape: tuple[Size, ...]) -> Value:
    """Keeps a broadcast outermost where the reshape only adds or drops axes of size 1."""
    source = _unbroadcast(x)
    if source is not x and source.size == 1:
        return builder.broadcast(builder.reshape(source, ()), shape)
    if source is not x and [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        padded = (1,) * (x.rank - source.rank) + source.shape
        kept = iter([m for m, n in zip(padded, x.shape) if n != 1])
        return builder.broadcast(builder.reshape(source, [1 if n == 1 else next(kept) for n in shape]), shape)
    return builder.reshape(x, shape)


@_for(*RESHAPES)
def _reshape(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """reshape(reshape(x)) = reshape(x), and reshape(x, x.shape) = x."""
    x = inputs[0]
    is_needed = (
        node.op == "Reshape" and x.op not in ("Reshape", "BroadcastTo") and x.shape != node.output.shape
    )
    return (
        None if is_needed and inputs[1].op in ("Const", EXTENTS) else _reshaped(builder, x, node.output.shape)
    )


@_for("Transpose", "ConjugateTranspose")
def _transpose(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """Two transposes are one, and one that moves only axes of size 1 is a reshape."""
    x, rule = inputs[0], rule_for(node)
    assert rule is not None
    permutation, conjugated = [axis or 0 for axis in rule.results[0]], rule.conjugated[0]
    inner = None if x.node.controls else rule_for(x.node)
    if inner and inner.kind is Kind.TRANSPOSE:
        permutation = [inner.results[0][axis] or 0 for axis in permutation]
        x, conjugated = x.node.inputs[0], conjugated != inner.conjugated[0]
    elif conjugated:
        return None
    source = _unbroadcast(x)
    moved = builder.transpose(
        builder.reshape(source, (1,) * (x.rank - source.rank) + source.shape), permutation
    )
    return builder.broadcast(builder.map("Conj", moved) if conjugated else moved, node.output.shape)


@_for("MatMul", "BatchMatMulV2")
def _product_of_transposes(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """The product takes a transpose in, as XLA and Grappler have it do. No plan then stores or tiles one."""
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    operands, attrs = list(inputs), dict(node.attrs)
    for position, (x, flag) in enumerate(zip(inputs, flags)):
        source = _operands_of(x, "Transpose")
        is_of_matrices = source and source[1].ints() == [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        if is_of_matrices and (node.op == "MatMul" or not x.dtype.is_complex):
            operands[position], attrs[flag] = source[0], not attrs[flag]
    return None if operands == inputs else builder.add(node.op, operands, [node.output.type], **attrs)


@_for("BroadcastTo", "Fill", "Tile", "ZerosLike", "OnesLike")
def _broadcast(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """Fill, and Tile of axes of size 1, are broadcasts; two broadcasts are one."""
    result = node.output
    if node.op.endswith("Like"):
        return builder.broadcast(builder.constant(node.op == "OnesLike", result.dtype), result.shape)
    x = inputs[node.op == "Fill"]
    if node.op == "Tile" and any(m not in (1, n) for m, n in zip(x.shape, result.shape)):
        return None
    return builder.broadcast(_unbroadcast(x), result.shape)


@_for("Slice", "StridedSlice")
def _slice(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """x[:, None] is a reshape, and any other constant slice is a plain slice and a reshape."""
    selection = slice_ranges(node)
    if selection is None:
        return None
    x, source = inputs[0], _unbroadcast(inputs[0])
    source = builder.reshape(source, (1,) * (x.rank - source.rank) + source.shape)
    ranges = [r if n > 1 else range(1) for r, n in zip(selection[0], source.shape)]
    part = builder.broadcast(take_ranges(builder, source, ranges), lengths(selection[0], x.shape))
    return _reshaped(builder, part, node.output.shape)


@_for("StridedSliceGrad")
def _slice_gradient(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """The gradient of x[:, None] is a reshape."""
    return _reshaped(builder, inputs[4], node.output.shape) if is_whole_slice(node) else None


@_for("Sum", "Mean", "Prod", "Max", "Min", "Any", "All")
def _reduction(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """Reducing axes of size 1 is a reshape."""
    is_idle = all(inputs[0].shape[axis] == 1 for axis in reduced_axes(node))
    return _reshaped(builder, inputs[0], node.output.shape) if is_idle else None


@_for("Cumsum")
def _count(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """A running sum of ones counts positions. Keras makes its causal mask so."""
    result, [axis] = node.output, reduced_axes(node)
    length = result.shape[axis]
    if not (_is_all(inputs[0], 1) and isinstance(length, int) and length <= result.dtype.largest_count):
        return None
    counts = builder.iota(length, index_type(length))
    if node.attrs["reverse"]:
        counts = builder.map("Sub", length - 1, counts)
    counts = builder.cast(builder.plus(counts, int(not node.attrs["exclusive"])), result.dtype)
    return builder.broadcast(builder.along(counts, axis, result.rank), result.shape)


@_for("AddN", "ConcatV2")
def _single_operand(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    if node.attrs["N"] == 1:
        return inputs[0]
    sources = [_unbroadcast(value) for value in inputs]
    if node.op == "AddN" and sources != inputs:
        return builder.broadcast(builder.fold("AddV2", sources), node.output.shape)
    return None


@_for("Cast")
def _cast(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """A cast to the same type does nothing, and one that loses nothing can be undone."""
    x, dtype = inputs[0], node.output.dtype
    if x.dtype == dtype:
        return x
    earlier = _operands_of(x, "Cast")
    return earlier[0] if earlier and earlier[0].dtype == dtype and _holds(x.dtype, dtype) else None


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` survives a trip through `wide`."""
    if narrow == "bool":
        return True
    if narrow.is_integer:
        return wide.is_integer and bool(np.can_cast(narrow.numpy, wide.numpy))
    return wide.is_inexact and wide.is_complex == narrow.is_complex and wide.size > narrow.size


@_for("Conj", "Neg", "LogicalNot")
def _involution(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    earlier = _operands_of(inputs[0], node.op)
    return earlier[0] if earlier else None


@_for("Mul", "RealDiv", "Pow")
def _unit(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """x·1 = x/1 = x¹ = x, and x² is a square. A complex product with 1 can turn infinity into NaN."""
    if node.output.dtype.is_complex:
        return None
    for x, y in (inputs, inputs[::-1])[: 2 if node.op == "Mul" else 1]:
        if _is_all(y, 1):
            return builder.broadcast(_unbroadcast(x), node.output.shape)
    if node.op == "Pow" and _is_all(inputs[1], 2):
        return builder.broadcast(builder.map("Square", _unbroadcast(inputs[0])), node.output.shape)
    return None


@_for("Select", "SelectV2")
def _constant_choice(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    for truth, chosen in ((1, inputs[1]), (0, inputs[2])):
        if _is_all(inputs[0], truth):
            return builder.broadcast(_unbroadcast(chosen), node.output.shape)
    return None


@_for(*UNARY, *BROADCASTING, "Select")
def _broadcast_last(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """f(broadcast(x), y) = broadcast(f(x, y)), and f(x[..., None], c) = f(x, c)[..., None] for a scalar c."""
    sources, rule = [_unbroadcast(value) for value in inputs], rule_for(node)
    shape = broadcast_shape(value.shape for value in sources)
    if sum(value.rank > 0 for value in sources) == 1:
        sources = [_without_new_axes(value) for value in sources]
    if sources == inputs or not rule or rule.kind is not Kind.ELEMENTWISE:
        return None
    type = TensorType(node.output.dtype, broadcast_shape(value.shape for value in sources))
    result = builder.add("SelectV2" if node.op == "Select" else node.op, sources, [type], **node.attrs).output
    return builder.broadcast(builder.reshape(result, shape), node.output.shape)


def _without_new_axes(value: Value) -> Value:
    operands = _operands_of(value, "Reshape")
    squeezed = tuple(n for n in value.shape if n != 1)
    return operands[0] if operands and operands[0].shape == squeezed and len(squeezed) > 1 else value


@_for("Einsum")
def _einsum_of_one_operand(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """It is diagonals, a sum and a transpose, which other passes recognise."""
    rule = rule_for(node)
    assert rule is not None
    if len(inputs) != 1:
        return None
    x, term = inputs[0], list(rule.operands[0])
    while repeated := [label for label in term if term.count(label) > 1]:
        pair = [axis for axis, label in enumerate(term) if label == repeated[0]][:2]
        order = [*(axis for axis in range(x.rank) if axis not in pair), *pair]
        x, term = builder.transpose(x, order), [term[axis] for axis in order[:-1]]
        x = builder.add("MatrixDiagPart", [x], [TensorType(x.dtype, x.shape[:-1])]).output
    return _summed(builder, x, term, rule.results[0])


@_for("Einsum")
def _einsum_of_like_operands(builder: Builder, node: Node, inputs: list[Value]) -> Replacement:
    """einsum("ijk,ijk->ij", x, x) = sum(x·x), which other passes recognise."""
    rule = rule_for(node)
    assert rule is not None
    term, result = rule.operands[0], rule.results[0]
    if len(inputs) != 2 or term != rule.operands[1] or None in term or len(set(term)) < len(term):
        return None
    if inputs[0] is not inputs[1] or node.output.dtype.is_half:
        return None
    return _summed(builder, builder.map("Mul", *inputs), term, result)


def _summed(builder: Builder, x: Value, term: Sequence[Label | None], result: Labels) -> Value:
    kept = [label for label in term if label in result]
    total = builder.reduce("Sum", x, [axis for axis, label in enumerate(term) if label not in result])
    return builder.transpose(total, [kept.index(label) for label in result])
