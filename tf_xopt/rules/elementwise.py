"""Ops that work on each element alone."""

import functools

from tf_xopt.graph.extents import has_extents
from tf_xopt.graph.ir import INTERNAL, Node
from tf_xopt.graph.ops import COMPARISONS
from tf_xopt.graph.types import TensorType
from tf_xopt.rules import traits
from tf_xopt.rules.rule import Kind, Rule, axes, broadcast_labels, describes

# Marks a value whose uses must see the same bits. No rewrite looks through it: see passes/same_bits.
ONCE = f"{INTERNAL}Once"
IDENTITIES = frozenset(["Identity", "StopGradient", "PreventGradient", "Snapshot", ONCE])
_COSTLY_UNARY = frozenset([
    "Acos", "Acosh", "Angle", "Asin", "Asinh", "Atan", "Atanh", "BesselI0", "BesselI0e", "BesselI1",
    "BesselI1e", "Cos", "Cosh", "Digamma", "Elu", "Erf", "Erfc", "Erfinv", "Exp", "Expm1", "Lgamma", "Log",
    "Log1p", "Ndtri", "Selu", "Sigmoid", "Sin", "Sinh", "Softplus", "Tan", "Tanh",
])  # fmt: skip
UNARY = IDENTITIES | _COSTLY_UNARY | {
    "Abs", "Cast", "Ceil", "ComplexAbs", "Conj", "Floor", "Imag", "Inv", "Invert", "IsFinite", "IsInf",
    "IsNan", "LeakyRelu", "LogicalNot", "Neg", "OnesLike", "PopulationCount", "Real", "Reciprocal", "Relu",
    "Relu6", "Rint", "Round", "Rsqrt", "Sign", "Softsign", "Sqrt", "Square", "ZerosLike",
}  # fmt: skip
_COSTLY_BINARY = frozenset(["Atan2", "Igamma", "Igammac", "Polygamma", "Pow", "Xlog1py", "Xlogy", "Zeta"])
# These broadcast their operands against each other.
BROADCASTING = COMPARISONS | _COSTLY_BINARY | {
    "Add", "AddV2", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Complex", "Div", "DivNoNan", "FloorDiv",
    "FloorMod", "LeftShift", "LogicalAnd", "LogicalOr", "Maximum", "Minimum", "Mod", "Mul", "MulNoNan",
    "NextAfter", "RealDiv", "RightShift", "SelectV2", "SquaredDifference", "Sub", "TruncateDiv",
    "TruncateMod", "Xdivy",
}  # fmt: skip
# These take the operand that a gradient flows through at the given position, and are linear in it.
GRADIENTS = {
    "EluGrad": 0, "LeakyReluGrad": 0, "Relu6Grad": 0, "ReluGrad": 0, "SeluGrad": 0, "SoftplusGrad": 0,
    "SoftsignGrad": 0, "InvGrad": 1, "ReciprocalGrad": 1, "RsqrtGrad": 1, "SigmoidGrad": 1, "SqrtGrad": 1,
    "TanhGrad": 1,
}  # fmt: skip
_SAME_SHAPE = frozenset([*GRADIENTS, "AddN", "ApproximateEqual", "Betainc", "ClipByValue"])
_EFFORT = {
    **dict.fromkeys(_COSTLY_UNARY, 10),
    **dict.fromkeys(_COSTLY_BINARY, 30),
    **dict.fromkeys(["Div", "DivNoNan", "RealDiv", "Reciprocal", "Rsqrt", "Sqrt", "SqrtGrad"], 4),
}

traits.ALIAS.declare(IDENTITIES)
traits.BARRIER.declare(ONCE)
traits.KEEPS_MAGNITUDES.declare([*IDENTITIES, "Neg"])
traits.ADDS.declare("Add AddV2 AddN Sub")
traits.INTEGER_DIVISION.declare("Div FloorDiv FloorMod Mod TruncateDiv TruncateMod Pow")
traits.LINEAR_IN.update(GRADIENTS, RealDiv=0, DivNoNan=0, MulNoNan=0, Cast=0)
traits.ITERATES.declare("Igamma Igammac Betainc")
traits.scratch_grows_with(
    BROADCASTING, lambda node: sum(x.nbytes for x in node.inputs if x.size < node.output.size)
)


@describes(UNARY | BROADCASTING | _SAME_SHAPE, "any axis")
def _elementwise(node: Node) -> Rule:
    types = [value.type for value in (node.output, *node.inputs)]
    is_sized = not any(has_extents(type.shape) for type in types)
    return (_shared_rule if is_sized else _broadcasting_rule)(node.op, *types)


def _broadcasting_rule(op: str, result: TensorType, *operands: TensorType) -> Rule:
    shape = result.shape or ()
    flops = 0 if op in IDENTITIES else result.size * (len(operands) - 1 if op == "AddN" else 1)
    labels = [broadcast_labels(operand.shape or (), shape) for operand in operands]
    return Rule(Kind.ELEMENTWISE, labels, [tuple(range(len(shape)))], flops, _EFFORT.get(op, 1))


_shared_rule = functools.lru_cache(4096)(_broadcasting_rule)


@describes("Select", "any axis")
def _select(node: Node) -> Rule:
    """The older select, whose condition may pick whole rows."""
    kind = Kind.ELEMENTWISE if node.inputs[0].rank in (0, node.output.rank) else Kind.OTHER
    return Rule(kind, [axes(value) for value in node.inputs], [axes(node.output)], node.output.size)


@describes("Bitcast", "any axis, between types of one width", traits.ALIAS)
def _bitcast(node: Node) -> Rule | None:
    return _elementwise(node) if node.inputs[0].shape == node.output.shape else None
