"""Draws from a categorical distribution by a binary search in its cumulative weights.

XLA adds noise to every class for every sample, and takes the largest. A stateful op has no fixed sequence
there, so nothing but the time tells the two apart.
"""

from __future__ import annotations

from tf_xopt.graph.extents import has_extents, numbers
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter, replace_where
from tf_xopt.graph.types import FLOAT64, INT32, TensorType
from tf_xopt.passes.context import Context

_LEAST_SAMPLES, _LEAST_CLASSES, _LEAST_DRAWS = 8, 16, 2**16


def with_searched_draws(graph: Graph, context: Context) -> Graph:
    def searched(rewriter: Rewriter, node: Node, inputs: list[Value]) -> Replacement:
        context.rewrote(f"drew {node.output.describe()} by a search in the cumulative weights", node)
        shape, seeds = node.output.shape, {key: node.attrs[key] for key in ("seed", "seed2")}
        uniform = rewriter.add(
            "RandomUniform", [rewriter.ints(shape)], [TensorType(FLOAT64, shape)], dtype=FLOAT64, **seeds
        )
        rewriter.forward(
            node, {0: rewriter.cast(_classes(rewriter, inputs[0], uniform.output), node.output.dtype)}
        )
        return uniform  # which takes the draw's place among the stateful ops

    return replace_where(graph, _is_slow, searched) if context.backend.is_compiled else graph


def _is_slow(node: Node) -> bool:
    if node.op != "Multinomial" or not all(x.is_static for x in (node.inputs[0], node.output)):
        return False
    logits, result = node.inputs[0], node.output
    if has_extents([*logits.shape, *result.shape]) or not logits.dtype.is_float:
        return False
    (rows, classes), (_, samples) = numbers(logits.shape), numbers(result.shape)
    is_much = (
        samples >= _LEAST_SAMPLES and classes >= _LEAST_CLASSES and rows * classes * samples >= _LEAST_DRAWS
    )
    return is_much and classes < 2**30


def _classes(builder: Rewriter, logits: Value, uniform: Value) -> Value:
    """For each uniform number, how many of the cumulative weights it is not below."""
    [_, classes] = numbers(logits.shape)
    wide = builder.cast(logits, FLOAT64)
    weights = builder.map("Exp", builder.map("Sub", wide, builder.reduce("Max", wide, [1], keep_dims=True)))
    bounds = builder.op("Cumsum", weights, builder.ints(1))
    total = builder.slice_axis(bounds, 1, classes - 1, 1)
    targets = builder.map("Mul", uniform, total)
    found = builder.zeros(TensorType(INT32, uniform.shape))
    for step in (2**power for power in reversed(range((classes - 1).bit_length()))):
        further = builder.map("Minimum", builder.plus(found, step), classes - 1)
        bound = builder.gather(bounds, builder.plus(further, -1), 1, batch_dims=1)
        found = builder.select(builder.map("LessEqual", bound, targets), further, found)
    # In a row with NaN, with +inf or with nothing but -inf, noise changes nothing.
    best = builder.along(builder.op("ArgMax", logits, builder.ints(1), output_type=INT32), 0, 2)
    return builder.select(builder.map("Greater", total, 0), found, best)
