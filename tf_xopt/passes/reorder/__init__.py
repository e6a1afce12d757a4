"""Contracts each network of products and sums in its cheapest order.

A result that several networks read is multiplied out into them only if the total cost falls.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass

from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Graph, Node, Value
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.passes.context import Context, everywhere
from tf_xopt.passes.reorder.emit import emit
from tf_xopt.passes.reorder.evaluation import Evaluation, best_evaluation
from tf_xopt.passes.reorder.network import Network, is_network_op, is_view, read_network
from tf_xopt.rules import Kind, rule_for
from tf_xopt.sizes import format_flops

# The search is cubic in this. Longer chains are ordered in pieces.
_MOST_FACTORS = 128
# A shared result is tried in networks up to this size, and in this many of them.
_MOST_FACTORS_ON_TRIAL = 48
_MOST_READERS_ON_TRIAL = 32


@dataclass
class _Plan:
    network: Network
    opened: frozenset[Node]  # shared nodes that it multiplies out
    written: int  # flops as written
    evaluation: Evaluation | None  # None to leave it as written

    @property
    def flops(self) -> int:
        return self.evaluation.flops if self.evaluation else self.written


def run(graph: Graph, context: Context) -> Graph:
    return everywhere(graph, context, reordered)


def reordered(graph: Graph, context: Context) -> Graph:
    """One graph, and none that is nested in it."""
    planner = _Planner(graph, context)
    for _ in range(2):  # opening one shared result can make it worth opening the one before
        if not sum(planner.try_opening(node) for node in graph.nodes):
            break
    plans = {root: plan for root, plan in planner.plans.items() if plan.evaluation}
    if not plans:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        plan = plans.get(node)
        if plan is None or plan.evaluation is None:
            return None
        count, before, after = len(plan.network.factors), format_flops(plan.written), format_flops(plan.flops)
        context.rewrote(f"reordered {count} factors of {node.output.describe()}: {before} -> {after}", node)
        rewriter.stand_for(node, plan.network.absorbed)
        return emit(rewriter, plan.network, plan.evaluation)

    return rewriter.run(visit)


class _Planner:
    """Keeps a plan for each network whose result is needed."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._context = context
        self._members = {node for node in graph.nodes if is_network_op(node)}
        self._uses = Counter(graph.outputs)
        self._needed = {*graph.awaited, *(value.node for value in graph.outputs)}
        for node in reversed(graph.nodes):
            if node in self._members:
                self._uses[node.output] += node in graph.awaited
                count = self._uses[node.output] if is_view(node) else 1
            else:
                self._needed.update(value.node for value in node.inputs)
                count = 1
            for value in node.inputs:
                self._uses[value] += count
        self.plans: dict[Node, _Plan] = {}
        self._readers: dict[Node, dict[Node, None]] = defaultdict(dict)
        for node in reversed(graph.nodes):
            if node in self._members and (node in self._needed or self._readers[node]):
                self._adopt(self._plan(node, frozenset()))

    def try_opening(self, shared: Node) -> bool:
        """Multiplies out a shared result in all of its readers, or some, if that lowers the total."""
        if shared not in self.plans:
            return False
        # A scaling stays where it is while its operand is stored, so the two can only be opened together.
        scalings = [
            root
            for root in self._readers[shared]
            if root not in self._needed and not _contracts(self.plans[root].network)
        ]
        return self._try_together([shared]) or (bool(scalings) and self._try_together([shared, *scalings]))

    def _try_together(self, shared: list[Node]) -> bool:
        own = [self.plans[node] for node in shared]
        roots = dict.fromkeys(root for node in shared for root in self._readers[node] if root not in shared)
        readers = [self.plans[root] for root in roots]
        if not 0 < len(readers) <= _MOST_READERS_ON_TRIAL or not _is_worth_trying(
            own[0], readers, self.plans
        ):
            return False
        opened = frozenset(shared).union(*(plan.opened for plan in own))
        trials = [self._plan(old.network.root, old.opened | opened) for old in readers]
        gains = [old.flops - new.flops for old, new in zip(readers, trials)]
        leaves = {factor.value.node for new in trials for factor in new.network.factors}
        if any(leaf in self._members and leaf not in self.plans for leaf in leaves):
            return False
        reached = {node for new in trials for node in new.network.absorbed}
        is_gone = self._needed.isdisjoint(shared) and leaves.isdisjoint(shared) and reached.issuperset(shared)
        if is_gone and sum(gains) + sum(plan.flops for plan in own) > sum(gain for gain in gains if gain > 0):
            for plan in own:
                self._drop(plan)
        else:
            trials = [new for new, gain in zip(trials, gains) if gain > 0]
        for plan in trials:
            self._drop(self.plans[plan.network.root])
            self._adopt(plan)
        return bool(trials)

    def _adopt(self, plan: _Plan) -> None:
        self.plans[plan.network.root] = plan
        for factor in plan.network.factors:
            if factor.value.node is not plan.network.root:  # a diagonal matrix is its own only factor
                self._readers[factor.value.node][plan.network.root] = None

    def _drop(self, plan: _Plan) -> None:
        del self.plans[plan.network.root]
        for factor in plan.network.factors:
            self._readers[factor.value.node].pop(plan.network.root, None)

    def _plan(self, root: Node, opened: frozenset[Node]) -> _Plan:
        def may_absorb(node: Node) -> bool:
            return node in self._members and (self._uses[node.output] == 1 or is_view(node) or node in opened)

        context = self._context
        network = read_network(root, may_absorb, _MOST_FACTORS if "long-chains" in context.enabled else 3)
        written = sum(planned(rule.flops) for rule in map(rule_for, network.absorbed) if rule)
        if not opened and (len(network.absorbed) < 2 or not (_contracts(network) or _sums(network))):
            return _Plan(network, opened, written, None)
        best = best_evaluation(network, written, context)
        is_wanted = opened or (
            _is_better(network, best, written) and _pays_for_float64(best, written, context)
        )
        return _Plan(network, opened, written, best if is_wanted else None)


def _contracts(network: Network) -> bool:
    return any(rule.kind is Kind.CONTRACTION for rule in map(rule_for, network.absorbed) if rule)


def _sums(network: Network) -> bool:
    return any(node.op in ("Sum", "Mean") or "DiagPart" in node.op for node in network.absorbed)


def _largest_as_written(network: Network) -> int:
    """Elements in the largest intermediate. Transposing the last result does not make it one."""
    made = [node for node in network.absorbed if not is_view(node) or "MatrixDiag" in node.op]
    return max((planned(node.output.size) for node in made[1:]), default=0)


def _is_better(network: Network, evaluation: Evaluation, written: int) -> bool:
    saves_memory = evaluation.largest < _largest_as_written(network)
    if network.root.output.dtype.is_half:  # the new order runs in float32, which has to be paid for
        return evaluation.flops < 0.8 * written
    if not _contracts(network):
        is_product = sum(factor.value.size > 1 for factor in network.factors) > 1
        return (
            is_product
            and evaluation.flops <= written
            and 2 * evaluation.largest < _largest_as_written(network)
        )
    # A matrix product that sums nothing is stored, where the same broadcast multiplication can be fused.
    can_fuse = not evaluation.summing_flops
    return evaluation.flops < written or (evaluation.flops == written and (saves_memory or can_fuse))


def _pays_for_float64(evaluation: Evaluation, written: int, context: Context) -> bool:
    """On most cards, a product that avoids TF32 takes many times as long for each flop as a fused sum."""
    profile = context.backend.profile
    seconds = evaluation.matrix_flops * profile.float64_matrix_flop
    return not evaluation.avoids_tf32 or seconds <= written * profile.elementwise_flop


def _is_worth_trying(shared: _Plan, readers: list[_Plan], plans: Container[Node]) -> bool:
    """Only a contraction, a product larger than its factors, or a scaling of another network can gain."""
    network = shared.network
    expands = all(factor.value.size < network.root.output.size for factor in network.factors)
    is_small = all(len(network.factors) + len(p.network.factors) <= _MOST_FACTORS_ON_TRIAL for p in readers)
    scales = any(factor.value.node in plans for factor in network.factors)
    return is_small and (expands or scales or _contracts(network))
