"""Two-pass statistics as single ops with a running state. The splitter uses them and expands them again."""

from collections.abc import Sequence
from dataclasses import replace

from tf_xopt.graph.ir import INTERNAL, Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import INT64, TensorType
from tf_xopt.rules import traits
from tf_xopt.rules.combiners import State, reduced_axes
from tf_xopt.rules.reductions import reduction
from tf_xopt.rules.rule import Combiner, Kind, Rule, Tile, describes

EXP_SUM = f"{INTERNAL}ExpSum"  # (x, axes) -> the maximum m, and the sum of exp(x - finite_or_zero(m))
SPREAD = f"{INTERNAL}Spread"  # (x, axes) -> the sum of squared deviations from the mean


def finite_or_zero(builder: Builder, x: Value) -> Value:
    return builder.select(builder.map("Equal", builder.map("Sub", x, x), 0), x, 0)


class _TwoPasses(Combiner):
    drifts = True
    merge_copies = 2

    def passes(self, node: Node, is_compiled: bool) -> list[bool]:
        return [False, True]


class _RunningExpSum(_TwoPasses):
    def partial(self, tile: Tile) -> State:
        builder, x, axes = tile.builder, tile.operands[0], reduced_axes(tile.node)
        top = builder.reduce("Max", x, axes, keep_dims=True)
        terms = builder.map("Exp", builder.map("Sub", x, finite_or_zero(builder, top)))
        return [top, builder.reduce("Sum", terms, axes, keep_dims=True)]

    def merge(self, builder: Builder, node: Node, old: State, new: State) -> list[Value]:
        top = builder.map("Maximum", old[0], new[0])

        def rescaled(state: State) -> Value:
            shrunk = builder.map("Mul", state[1], builder.map("Exp", builder.map("Sub", state[0], top)))
            return builder.select(builder.map("Equal", state[0], top), state[1], shrunk)

        return [top, builder.map("AddV2", rescaled(old), rescaled(new))]


class _RunningSpread(_TwoPasses):
    """The pairwise update of Chan, Golub and LeVeque."""

    def state_types(self, node: Node) -> list[TensorType]:
        return [node.output.type, node.output.type, TensorType(INT64, ())]

    def partial(self, tile: Tile) -> State:
        builder, x, axes = tile.builder, tile.operands[0], reduced_axes(tile.node)
        mean = builder.reduce("Mean", x, axes, keep_dims=True)
        spread = builder.reduce(
            "Sum", builder.map("Square", builder.map("Sub", x, mean)), axes, keep_dims=True
        )
        return [spread, mean, builder.constant(x.size // mean.size, INT64)]

    def merge(self, builder: Builder, node: Node, old: State, new: State) -> list[Value]:
        count, step = builder.map("AddV2", old[2], new[2]), builder.map("Sub", new[1], old[1])
        before, added, total = (builder.cast(n, step.dtype) for n in (old[2], new[2], count))
        shift = builder.map("Mul", step, builder.map("RealDiv", added, total))
        between = builder.fold("Mul", [step, shift, before])
        return [builder.fold("AddV2", [old[0], new[0], between]), builder.map("AddV2", old[1], shift), count]


_COMBINERS = {EXP_SUM: _RunningExpSum(), SPREAD: _RunningSpread()}
traits.needs_scratch(_COMBINERS, lambda node: node.inputs[0].nbytes)


@describes(_COMBINERS, "any axis")
def _statistic(node: Node) -> Rule | None:
    def rebuild(tile: Tile) -> Sequence[Value]:
        return _COMBINERS[node.op].partial(tile)[: len(node.outputs)]

    rule = reduction(node, _COMBINERS[node.op], Kind.OTHER)
    return rule and replace(rule, flops=4 * rule.flops, effort=4, rebuild=rebuild, tile_scratch=1)
