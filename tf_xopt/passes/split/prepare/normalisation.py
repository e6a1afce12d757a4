"""Spells out fused batch normalisation and its gradient, whose results share no axis to cut."""

from __future__ import annotations

from collections.abc import Container

from tf_xopt.graph.extents import has_extents, number
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.rules.sliding import channel_axis

_FORWARD = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_GRADIENTS = ("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
_PUBLIC_RESULTS = 3  # the others are for the gradient's kernel, and differ between devices


def with_plain_normalisation(graph: Graph, most_bytes: float) -> Graph:
    """All of it, if any is of a tensor above `most_bytes`."""
    chosen = {node for node in graph.nodes if node.op in _GRADIENTS and _can_be_spelled(graph, node, ())}
    chosen.update(
        [node for node in graph.nodes if node.op in _FORWARD and _can_be_spelled(graph, node, chosen)]
    )
    if not any(node.output.nbytes > most_bytes for node in chosen):
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in chosen:
            return None
        spelling = _Spelling(rewriter, node)
        results = spelling.forward(*inputs) if node.op in _FORWARD else spelling.gradient(*inputs[:5])
        return [*results, *[results[-1]] * (len(node.outputs) - _PUBLIC_RESULTS)]  # nothing reads those

    return rewriter.run(visit)


def _can_be_spelled(graph: Graph, node: Node, gradients: Container[Node]) -> bool:
    private = node.outputs[_PUBLIC_RESULTS:]
    is_hidden = all(
        x not in graph.outputs and all(n in gradients for n in graph.consumers[x]) for x in private
    )
    if not (is_hidden and node.output.is_static and node.output.nbytes):
        return False
    return not (node.attrs["is_training"] and has_extents(node.output.shape))


class _Spelling:
    """Works in the type of the statistics, as the kernels do."""

    def __init__(self, builder: Builder, node: Node) -> None:
        self._builder, self._node, self._is_training = builder, node, node.attrs["is_training"]
        self._channel = channel_axis(node, node.output)
        self._others = [axis for axis in range(node.output.rank) if axis != self._channel]

    def forward(self, x: Value, scale: Value, offset: Value, mean: Value, variance: Value) -> list[Value]:
        builder, node, running = self._builder, self._node, [mean, variance]
        centred, mean, variance = self._centred(builder.cast(x, scale.dtype), mean, variance)
        scaled = builder.map(
            "Mul", centred, self._along(builder.map("Mul", scale, self._precision(variance)))
        )
        result = builder.cast(builder.map("AddV2", scaled, self._along(offset)), x.dtype)
        if not self._is_training:
            return [result, *running]
        count, share = number(x.size // scale.size), node.attrs.get("exponential_avg_factor", 1.0)
        latest = [mean, builder.times(variance, count / max(count - 1, 1))]
        if share == 1:
            return [result, *latest]
        terms = (
            (builder.times(old, 1 - share), builder.times(new, share)) for old, new in zip(running, latest)
        )
        return [result, *(builder.fold("AddV2", pair) for pair in terms)]

    def gradient(self, upstream: Value, x: Value, scale: Value, mean: Value, variance: Value) -> list[Value]:
        builder = self._builder
        upstream = builder.cast(upstream, scale.dtype)
        centred, _, variance = self._centred(builder.cast(x, scale.dtype), mean, variance)
        precision = self._precision(variance)
        for_offset = builder.reduce("Sum", upstream, self._others)
        moment = builder.reduce("Sum", builder.map("Mul", upstream, centred), self._others)
        for_scale = builder.map("Mul", moment, precision)
        if self._is_training:  # the statistics depend on x too
            share = 1 / number(x.size // scale.size)
            slope = builder.times(builder.map("Mul", for_scale, precision), share)
            upstream = builder.map("Sub", upstream, self._along(builder.times(for_offset, share)))
            upstream = builder.map("Sub", upstream, builder.map("Mul", centred, self._along(slope)))
        for_x = builder.map("Mul", upstream, self._along(builder.map("Mul", scale, precision)))
        return [builder.cast(for_x, x.dtype), for_scale, for_offset]

    def _centred(self, x: Value, mean: Value, variance: Value) -> tuple[Value, Value, Value]:
        """x less the mean, the mean and the variance. In training those are the batch's own."""
        builder = self._builder
        if self._is_training:
            mean = builder.reduce("Mean", x, self._others)
            squares = builder.map("SquaredDifference", x, self._along(mean))
            variance = builder.reduce("Mean", squares, self._others)
        return builder.map("Sub", x, self._along(mean)), mean, variance

    def _precision(self, variance: Value) -> Value:
        return self._builder.map("Rsqrt", self._builder.map("AddV2", variance, self._node.attrs["epsilon"]))

    def _along(self, vector: Value) -> Value:
        return self._builder.along(vector, self._channel, self._node.output.rank)
