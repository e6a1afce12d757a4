"""Which ops a last bit can throw off, and which ops hand a value's bits on to them.

Rounding matters only where a program can count on an exact tie: between an element and a copy of itself,
as in `x == max(x)`. A blend of many elements, such as a mean, ties with nothing.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence

from tf_xopt.graph.ir import PARAMETER, READ_OPS, Node, Value, post_order
from tf_xopt.graph.ops import COMPARISONS
from tf_xopt.graph.types import BOOL, VARIANT
from tf_xopt.rules import contractions  # noqa: F401 (it declares the products)
from tf_xopt.rules.elementwise import IDENTITIES
from tf_xopt.rules.layout import RESHAPES
from tf_xopt.rules.linear_algebra import DIAGONAL_MATRICES, FACTORISATIONS, SOLVES
from tf_xopt.rules.neural import CONVOLUTIONS
from tf_xopt.rules.random import STATEFUL_NORMALS
from tf_xopt.rules.rule import Kind, kind_of, rule_for
from tf_xopt.rules.softmax import DENSE_ENTROPY, SOFTMAXES, SPARSE_ENTROPY
from tf_xopt.rules.statistics import EXP_SUM, SPREAD
from tf_xopt.rules.traits import EXCHANGE, PRODUCT


class Sensitivity(enum.Flag):
    """What a later op can tell about a value."""

    ORDER = enum.auto()  # which of two elements is greater
    LEVEL = enum.auto()  # on which side of some number an element lies
    DOMAIN = enum.auto()  # whether an element is past the edge at which a function stops being finite
    ZERO = enum.auto()  # whether elements are exactly zero, by way of their sum


INSENSITIVE = Sensitivity(0)
# These compare their first two operands.
_COMPARING = COMPARISONS | {"ApproximateEqual", "LowerBound", "UpperBound", "MaxPoolGrad", "MaxPool3DGrad"}
_ROUNDING_DIVISIONS = ("FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod")
_DIFFERENCES = frozenset(["Sub", "SquaredDifference", "Div", "RealDiv", "DivNoNan", *_ROUNDING_DIVISIONS])
_JOINS = ("ConcatV2", "Pack", "Select", "SelectV2", "MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
# With these ops behind one operand, a sum is a difference and a product is a ratio.
_INVERSES = {
    **dict.fromkeys(["Add", "AddV2", "AddN"], ("Neg", "Sub")),
    "Mul": ("Reciprocal", "Inv", "RealDiv", "DivNoNan", "Rsqrt", "Pow"),
}


_STEPS = (
    "Sign", "Floor", "Ceil", "Round", "Rint", "Angle", "Bitcast", "Where", "Bucketize", "HistogramFixedWidth",
)  # fmt: skip
_SWITCHED = ("ReluGrad", "Relu6Grad", "LeakyReluGrad", "SeluGrad", "DivNoNan", "MulNoNan")
_RANKINGS = ("ArgMax", "ArgMin", "TopKV2", "InTopKV2", "NthElement", "Unique", "UniqueV2")
_PARTIAL = ("Sqrt", "Rsqrt", "Log", "Log1p", "Pow", "Acos", "Acosh", "Asin", "Atanh", "Reciprocal", "Inv")
# For each op: the positions of the operands that it is sensitive to, and how.
_DISCONTINUOUS: dict[str, tuple[tuple[int, ...], Sensitivity]] = {
    **dict.fromkeys([*_COMPARING, *_ROUNDING_DIVISIONS, "Atan2"], ((0, 1), Sensitivity.LEVEL)),
    **dict.fromkeys(_STEPS, ((0,), Sensitivity.LEVEL)),
    **dict.fromkeys(_SWITCHED, ((1,), Sensitivity.LEVEL)),
    **dict.fromkeys(_RANKINGS, ((0,), Sensitivity.ORDER | Sensitivity.LEVEL)),
    **dict.fromkeys(_PARTIAL, ((0,), Sensitivity.DOMAIN)),
    **dict.fromkeys(["Div", "RealDiv", "Xdivy", "Xlogy", "Xlog1py"], ((1,), Sensitivity.DOMAIN)),
}
_SUMS = ("Sum", "Mean", "EuclideanNorm", "L2Loss")
# As a rule, no element of these ops' results is a function of one element of an operand.
_BLENDS = frozenset([
    *_SUMS, *PRODUCT, *CONVOLUTIONS, *FACTORISATIONS, *SOLVES, *SOFTMAXES, DENSE_ENTROPY,
    SPARSE_ENTROPY, EXP_SUM, SPREAD, "Prod", "Cumsum", "Cumprod", "CumulativeLogsumexp", "BiasAddGrad",
    "AvgPool", "AvgPool3D", "AvgPoolGrad", "AvgPool3DGrad", "LRN", "ResizeBilinear", "FusedBatchNormV3",
    "LRNGrad", "ResizeBilinearGrad", "ResizeNearestNeighborGrad",
    "FusedBatchNormGradV3", "FFT", "IFFT", "RFFT", "IRFFT", "FFT2D", "IFFT2D", "RFFT2D", "IRFFT2D",
    "ZerosLike", "OnesLike", "Shape", "Size",
])  # fmt: skip
_CONVERSIONS = ("Cast", "Bitcast", "Complex", "ComplexAbs", "Real", "Imag")
_VIEWS = frozenset([*IDENTITIES, *RESHAPES, "Transpose", "BroadcastTo"])
# These give the same bits however they are compiled, as does any op that only moves elements.
_EXACT = frozenset([
    *IDENTITIES, "Neg", "Abs", "Relu", "Relu6", "Maximum", "Minimum", "Max", "Min", "Select", "SelectV2",
    "Cast", "Bitcast", "Sign", "Floor", "Ceil", "Round", "Rint", "Conj", "Real", "Imag", "Complex",
    "ClipByValue", "TopKV2", "MaxPool", "MaxPool3D", "UnsortedSegmentMax", "UnsortedSegmentMin", "SegmentMax",
    "SegmentMin", "ZerosLike", "OnesLike",
])  # fmt: skip
_MOSTLY_ZEROS = frozenset([
    *DIAGONAL_MATRICES, "OneHot", "MatrixBandPart", "ScatterNd", "SparseToDense", "TensorScatterUpdate",
])  # fmt: skip
_MOVING = (Kind.MOVE, Kind.RESHAPE, Kind.TRANSPOSE, Kind.BROADCAST)
_KEEP_ZERO = frozenset([*_EXACT, *_SUMS, "Square", "Sqrt", "Pow", "Mul", "RealDiv", "AddV2", "AddN", "Tanh"])
_NEVER_NEGATIVE = ("Exp", "Sigmoid", "Softplus", "Relu", "Relu6", "Abs", "Maximum", "ClipByValue")


def rounds(node: Node) -> bool:
    """Whether computing the node again may give other bits. An op without a rule is never computed again."""
    if node.op in STATEFUL_NORMALS:  # but the splitter may make a stateless draw of this one
        return True
    kind = kind_of(node)
    return kind is not None and kind not in _MOVING and node.op not in _EXACT and node.output.dtype.is_inexact


def discontinuous_in(node: Node, readers: Sequence[Node]) -> Iterator[tuple[Value, Sensitivity]]:
    """The operands that a node is sensitive to, given the readers of its first result."""
    if node.op == "Equal" and readers and all(_guards_a_root(node, reader) for reader in readers):
        return
    if node.op == "Cast" and node.inputs[0].dtype.is_inexact and not node.output.dtype.is_inexact:
        yield node.inputs[0], Sensitivity.LEVEL
    positions, sensitivity = _DISCONTINUOUS.get(node.op, ((), INSENSITIVE))
    yield from ((node.inputs[position], sensitivity) for position in positions)


def _guards_a_root(test: Node, reader: Node) -> bool:
    """where(s == 0, 0, sqrt(s)), as in tf.norm, is continuous."""
    if reader.op not in ("Select", "SelectV2") or reader.inputs[2].op != "Sqrt":
        return False
    root = reader.inputs[2].node.inputs[0]
    is_same = test.inputs[0] in (root, *(root.node.inputs if root.op == "Maximum" else ()))
    return is_same and is_zero(test.inputs[1]) and is_zero(reader.inputs[1])


def is_zero(value: Value) -> bool:
    contents = _behind_views(value).contents
    return contents is not None and not contents.any()


def carried_operands(result: Value, through_blends: bool = False) -> list[Value]:
    """The operands of which single elements may reach this result, as they are or through a function."""
    node = result.node
    if result.dtype == BOOL or result.contents is not None:
        return []
    if node.op in _BLENDS and not through_blends and not _has_one_term(node):
        return _picked_by_a_mask(node)
    if node.op in ("IdentityN", "XlaOptimizationBarrier") or (node.op in EXCHANGE and node.inputs):
        return [node.inputs[result.index]]
    containers = (VARIANT, "string")
    converts = node.op in _CONVERSIONS or result.dtype in containers
    return [
        x
        for x in node.inputs
        if x.contents is None and x.dtype != BOOL and (converts or x.dtype in (result.dtype, *containers))
    ]


def sensitive_operands(result: Value, sensitivity: Sensitivity) -> Iterator[tuple[Value, Sensitivity]]:
    """What can be told about a node's operands by one who can tell this about its result."""
    node, passed = result.node, sensitivity
    if node.op in _NEVER_NEGATIVE:
        passed &= ~Sensitivity.DOMAIN
    if node.op not in _KEEP_ZERO and rounds(node):
        passed &= ~Sensitivity.ZERO
    yield from ((x, passed) for x in carried_operands(result))
    if sensitivity & (Sensitivity.LEVEL | Sensitivity.ZERO):
        terms = node.inputs[0] if node.op in _SUMS else _added_up(node)
        if terms:
            yield terms, Sensitivity.ZERO


def can_tell_apart(node: Node, sensitivity: Sensitivity) -> bool:
    """Whether it shows if copies of one element in two operands differ, given the result's sensitivity."""
    if node.op in _COMPARING or node.op in _ROUNDING_DIVISIONS:
        return True
    if node.op in _JOINS:
        return Sensitivity.ORDER in sensitivity
    if node.op in _INVERSES and sensitivity:
        return any(_is_inverted(_behind_views(x).node, _INVERSES[node.op]) for x in node.inputs)
    return node.op in _DIFFERENCES and bool(sensitivity)


def compared_operands(node: Node) -> list[Value]:
    """The distinct operands that a node which `can_tell_apart` brings together."""
    return list(dict.fromkeys(node.inputs[:2] if node.op in _COMPARING else carried_operands(node.output)))


def _is_inverted(node: Node, inverses: tuple[str, ...]) -> bool:
    is_negated = node.op == "Mul" and any(
        x.contents is not None and not x.dtype.is_complex and (x.contents < 0).any() for x in node.inputs
    )
    return node.op in inverses or (is_negated and "Neg" in inverses)


def _behind_views(value: Value) -> Value:
    while value.op in _VIEWS:
        value = value.node.inputs[0]
    return value


def _has_one_term(node: Node) -> bool:
    """Whether a reduction or a product has nothing to add up, like einsum("ii->i") or an outer product."""
    rule = rule_for(node)
    if rule is None or rule.kind not in (Kind.CONTRACTION, Kind.REDUCTION):
        return False
    axes = (axis for labels, x in zip(rule.operands, node.inputs) for axis in zip(labels, x.shape))
    return all(label in rule.free or size == 1 for label, size in axes)


def _added_up(node: Node) -> Value | None:
    """The operand of a plain sum, which may be spelled as an einsum or as a product with ones."""
    if node.op == "Sum" or (node.op == "Einsum" and len(node.inputs) == 1):
        return node.inputs[0]
    for x, other in (node.inputs, node.inputs[::-1]) if node.op in PRODUCT else ():
        weights = _behind_views(other).contents
        if weights is not None and (weights == 1).all():
            return x
    return None


def _picked_by_a_mask(node: Node) -> list[Value]:
    """A sum picks out one element if a mask has zeroed the others."""
    if terms := _added_up(node):
        term = _behind_views(terms).node
        is_masked = term.op in ("Select", "SelectV2", "MatrixBandPart") or (
            term.op in ("Mul", "MulNoNan")
            and any(_may_be_mask(x, x.type.shape == term.output.type.shape) for x in term.inputs)
        )
        return [terms] if is_masked else []
    rule = rule_for(node) if node.op in PRODUCT else None
    if rule is None:
        return []
    is_entrywise = set(rule.operands[0]) == set(rule.operands[1])
    return [x for x, other in (node.inputs, node.inputs[::-1]) if _may_be_mask(other, is_entrywise)]


def _may_be_mask(value: Value, is_entrywise: bool) -> bool:
    """An input may be one, such as one-hot labels, if it has an entry for each of the other factor's."""
    if is_entrywise and any(map(_is_given, post_order([value], _copied_operands))):
        return True
    return any(map(_makes_zeros, post_order([value], _masking_operands)))


def _copied_operands(value: Value) -> Sequence[Value]:
    """Those whose elements reach this value with no rounding."""
    node = value.node
    return () if rounds(node) else [x for x in node.inputs if x.dtype == value.dtype or node.op == "Cast"]


def _masking_operands(value: Value) -> Sequence[Value]:
    """Those that make this value a mask if they are one, as in `a * mask` and `1 - mask`."""
    operands = value.node.inputs
    is_complement = value.op == "Sub" and _behind_views(operands[0]).contents is not None
    return operands if value.op == "Mul" or is_complement else _copied_operands(value)


def _is_given(value: Value) -> bool:
    return value.op in (PARAMETER, "Placeholder", "Const", *READ_OPS) and value.size > 1


def _makes_zeros(value: Value) -> bool:
    if value.op in ("Select", "SelectV2") and any(map(is_zero, value.node.inputs[1:])):
        return True
    return value.dtype == BOOL or value.op in _MOSTLY_ZEROS
