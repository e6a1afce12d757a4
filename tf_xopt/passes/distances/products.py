"""Squared distances over a long feature axis as a matrix product: ‖x−y‖² = ‖x‖² + ‖y‖² − 2x·y.

The right side cancels badly for points that are close together and far from the origin. So it is
computed in float64, where products of float32 numbers are exact, after moving the origin up to
the points. Where even that leaves too few bits, as for two points with the same missing-value mark,
the entry is computed again as written. `fast_math` takes the bare form in the points' own precision,
unless that would be TF32.
"""

from __future__ import annotations

from dataclasses import dataclass

from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.types import FLOAT32, FLOAT64, INT32, INT64, DType, Shape
from tf_xopt.passes.context import Context
from tf_xopt.passes.distances.unrolling import LONGEST_UNROLLED, feature_axis, is_elementwise
from tf_xopt.rules import traits
from tf_xopt.rules.distance_repair import repaired

# Over d features the product form is off by at most d·2⁻⁵²·(‖x‖² + ‖y‖²), and the written sum by
# d·2⁻²⁴ of the distance. So a distance above this share of the norms has a quarter of the written error.
_LEAST_TRUSTED_SHARE = 2.0**-26
# Odd multipliers with well-mixed bits, as int64.
_MIXERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


@dataclass
class _Distance:
    """sum over `axis` of weight · (x − y)², where the weight is a product of powers."""

    x: Value
    y: Value
    axis: int
    weights: list[tuple[Value, int]]
    absorbed: list[Node]


def use_products(graph: Graph, context: Context) -> Graph:
    found = {}
    for node in graph.nodes:
        distance = _match(node)
        if distance and node.output.dtype == FLOAT64 and not context.options.fast_math:
            context.left_alone(
                f"{node.output.describe()} stays a sum of differences: float64 has no wider type in which "
                "a matrix product would be as accurate, so that needs fast_math",
                node,
            )
        elif distance and _is_slower(context):
            context.left_alone(
                f"{node.output.describe()} stays a sum of differences, which this card computes faster than "
                "a matrix product in float64",
                node,
            )
        elif distance:
            found[node] = distance
    if not found:
        return graph
    rewriter = Rewriter(graph, context.backend.is_compiled)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in found:
            return None
        rewriter.stand_for(node, found[node].absorbed)
        dtype = FLOAT64 if _needs_float64(context) else node.output.dtype.accumulator
        precision = " in float64" if dtype != node.output.dtype.accumulator else ""
        context.rewrote(
            f"computed the distances {node.output.describe()} by a matrix product{precision}", node
        )
        return _emit(rewriter, node, found[node], dtype, context.options.fast_math)

    return rewriter.run(visit)


def _needs_float64(context: Context) -> bool:
    """TF32 would leave nothing of a small distance, and `fast_math` does not stretch to that."""
    return context.backend.profile.has_tf32 or not context.options.fast_math


def _is_slower(context: Context) -> bool:
    """Whether the product's two flops in float64 take longer than the three that XLA fuses as written."""
    profile = context.backend.profile
    is_dearer = 2 * profile.float64_matrix_flop > 3 * profile.elementwise_flop
    return context.backend.fuses_reductions and _needs_float64(context) and is_dearer


def _match(node: Node) -> _Distance | None:
    axis = feature_axis(node)
    if axis is None or traits.REDUCES_WITH[node.op] != "AddV2" or not node.output.dtype.is_float:
        return None
    shape = node.inputs[0].shape
    if shape[axis] <= LONGEST_UNROLLED:
        return None

    def padded(value: Value) -> Shape:
        return (1,) * (len(shape) - value.rank) + value.shape

    def is_weight(value: Value) -> bool:
        return value.size == padded(value)[axis]

    # Read the summand as a product of weights and of powers of one difference.
    weights: list[tuple[Value, int]] = []
    powers: dict[tuple[Value, ...], int] = {}
    absorbed: list[Node] = []
    pending = [(node.inputs[0], 2 if node.op == "EuclideanNorm" else 1)]
    while pending:
        value, power = pending.pop()
        producer, operands = value.node, value.node.inputs
        if is_weight(value):
            weights.append((value, power))
            continue
        if not is_elementwise(producer) or len(absorbed) > 16:
            return None
        absorbed.append(producer)
        if producer.op in ("Sub", "SquaredDifference"):
            powers[operands] = powers.get(operands, 0) + power * (1 if producer.op == "Sub" else 2)
        elif producer.op == "Square" or (
            producer.op == "Pow" and operands[1].size == 1 and operands[1].contents == 2
        ):
            pending.append((operands[0], 2 * power))
        elif producer.op in ("Mul", "Identity") or (producer.op == "Abs" and power % 2 == 0):
            pending += [(operand, power) for operand in operands]
        elif producer.op == "RealDiv" and is_weight(operands[1]):
            pending += [(operands[0], power), (operands[1], -power)]
        else:
            return None
    if list(powers.values()) != [2]:
        return None
    [(x, y)] = powers
    is_pairwise = (
        padded(x)[axis] == padded(y)[axis] == shape[axis] and max(x.size, y.size) < node.inputs[0].size
    )
    return _Distance(x, y, axis, weights, absorbed) if is_pairwise else None


def _emit(builder: Rewriter, node: Node, distance: _Distance, dtype: DType, is_bare: bool) -> Value:
    shape, axis, result = node.inputs[0].shape, distance.axis, node.output

    def load(old: Value) -> Value:
        value = builder.values[old]
        return builder.reshape(value, (1,) * (len(shape) - value.rank) + value.shape)

    is_mean = node.op == "Mean"
    weight = builder.reshape(builder.constant(1 / shape[axis] if is_mean else 1, dtype), (1,) * len(shape))
    for factor, power in distance.weights:
        for _ in range(abs(power)):
            weight = builder.map("Mul" if power > 0 else "RealDiv", weight, builder.cast(load(factor), dtype))
    x, y = load(distance.x), load(distance.y)
    is_signed = any(power % 2 for _, power in distance.weights)
    if is_bare:
        total = _product_form(builder, builder.cast(x, dtype), builder.cast(y, dtype), weight, axis)
        if not is_signed:  # a select keeps NaN, which Maximum loses under some releases of XLA
            total = builder.select(builder.map("Less", total, 0), builder.constant(0, dtype), total)
    else:
        estimate = _estimate(builder, x, y, weight, axis, is_signed)
        if not distance.weights and not is_mean:  # then float32 takes the very steps that were written
            weight = builder.cast(weight, FLOAT32)
        total = repaired(builder, estimate, x, y, weight, axis)
    if node.op == "EuclideanNorm":
        total = builder.map("Sqrt", total)
    return builder.reshape(builder.cast(total, result.dtype), result.shape)


def _product_form(builder: Rewriter, x: Value, y: Value, weight: Value, axis: int) -> Value:
    product = _inner_products(builder, builder.map("Mul", x, builder.times(weight, 2)), y, axis)
    return builder.map("Sub", _norms(builder, x, y, weight, axis), product)


def _norms(builder: Rewriter, x: Value, y: Value, weight: Value, axis: int) -> Value:
    """‖x‖² + ‖y‖² for each pair."""
    squares = (builder.map("Mul", weight, builder.map("Square", points)) for points in (x, y))
    return builder.fold("AddV2", (builder.reduce("Sum", square, [axis]) for square in squares))


def _estimate(builder: Rewriter, x: Value, y: Value, weight: Value, axis: int, is_signed: bool) -> Value:
    """The distances in float32, with NaN for each that is less accurate than the written sum."""
    are_equal = builder.map("Equal", _fingerprints(builder, x, axis), _fingerprints(builder, y, axis))
    x, y = _moved_near_origin(builder, builder.cast(x, FLOAT64), builder.cast(y, FLOAT64), axis)
    total = _product_form(builder, x, y, weight, axis)
    norms = _norms(builder, x, y, builder.map("Abs", weight) if is_signed else weight, axis)
    # This is false for a point that is not finite, so the repair gives it the written infinity or NaN.
    is_trusted = builder.map("Greater", builder.map("Abs", total), builder.times(norms, _LEAST_TRUSTED_SHARE))
    # Every tile of a set's distances to itself has equal points, so they must not need the repair.
    zero_if_finite = builder.map("Sub", norms, norms)
    estimate = builder.select(is_trusted, total, builder.select(are_equal, zero_if_finite, float("nan")))
    return builder.cast(estimate, FLOAT32)


def _fingerprints(builder: Rewriter, points: Value, axis: int) -> Value:
    """A 64-bit hash of each point: the sum of a hash of each coordinate's position and bits."""
    bits = builder.bitcast(builder.cast(points, FLOAT32), INT32)
    positions = builder.along(builder.iota(points.shape[axis], INT64), axis, points.rank)
    words = builder.map("AddV2", builder.cast(bits, INT64), builder.times(builder.plus(positions, 1), 2**32))
    for mixer in _MIXERS:
        words = builder.times(words, mixer)
        words = builder.map("BitwiseXor", words, builder.map("RightShift", words, 29))
    return builder.reduce("Sum", words, [axis])


def _moved_near_origin(builder: Rewriter, x: Value, y: Value, axis: int) -> tuple[Value, Value]:
    """Moves the origin to the nearest point of the box around all points, which no outlier can drag away."""
    others = [a for a in range(x.rank) if a != axis]

    def bound(reduce: str, join: str) -> Value:
        return builder.map(join, *(builder.reduce(reduce, v, others, keep_dims=True) for v in (x, y)))

    origin = builder.map(
        "Minimum", builder.map("Maximum", bound("Min", "Minimum"), 0), bound("Max", "Maximum")
    )
    is_usable = builder.map("Less", builder.map("Abs", origin), float("inf"))
    origin = builder.select(is_usable, origin, 0)
    return builder.map("Sub", x, origin), builder.map("Sub", y, origin)


def _inner_products(builder: Rewriter, x: Value, y: Value, axis: int) -> Value:
    terms = [[a for a, n in enumerate(value.shape) if n != 1] for value in (x, y)]
    operands = [builder.reshape(value, [value.shape[a] for a in term]) for value, term in zip((x, y), terms)]
    kept = [a for a in range(x.rank) if a != axis]
    product = builder.einsum(operands, terms, [a for a in kept if a in terms[0] or a in terms[1]])
    return builder.reshape(product, [max(x.shape[a], y.shape[a]) for a in kept])
