"""How many trips a While node makes, as far as its condition and its operands show."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tf_xopt.graph.ir import WHILE_OPS, Node, Value, behind_identities, invariant_operands, post_order

# A loop's `Bound` as integers, where its condition no longer shows that.
TRIP_BOUND = "_xopt_trip_bound"
# For each comparison: the sign with which it reads as `left < right`, and whether equality passes too.
_ORDERS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}


class Bound(NamedTuple):
    """An integer's largest possible value."""

    most: int
    is_exact: bool


def is_loop(node: Node) -> bool:
    """Whether it is a While whose functions could be imported."""
    return node.op in WHILE_OPS and bool(node.subgraphs)


def counters(loop: Node) -> dict[int, int]:
    """By position, the integer scalars that each trip adds a constant to, with that constant."""
    body, found = loop.attrs["body"], {}
    for position, (parameter, result) in enumerate(zip(body.parameters, body.outputs)):
        node = behind_identities(result).node
        if parameter.dtype not in ("int32", "int64") or parameter.type.shape != ():
            continue
        if node.op in ("Add", "AddV2", "Sub"):
            for x, step in [node.inputs] if node.op == "Sub" else [node.inputs, node.inputs[::-1]]:
                if behind_identities(x) is parameter and step.contents is not None and step.contents:
                    found[position] = int(step.contents) * (-1 if node.op == "Sub" else 1)
    return found


def trip_counter(loop: Node) -> int | None:
    """The position of a counter that holds the number of trips so far."""
    return next((i for i, step in counters(loop).items() if step == 1 and loop.inputs[i].ints() == [0]), None)


def expected_trips(loop: Node) -> int:
    """To estimate time with. A loop of which nothing is known counts as one trip."""
    bound = None if loop.trips or not is_loop(loop) else trip_bound(loop)
    return bound.most if bound else loop.trips or 1


def exact_trips(loop: Node) -> int | None:
    bound = trip_bound(loop)
    return bound.most if bound and bound.is_exact else None


def trip_bound(loop: Node, follows_loops: bool = True) -> Bound | None:
    """With `follows_loops`, a limit may be where an earlier loop's counter ended, as it is in a gradient."""
    if known := loop.attrs.get(TRIP_BOUND):
        return Bound(known[0], bool(known[1]))
    cond, steps = loop.attrs["cond"], counters(loop)
    positions = {parameter: i for i, parameter in enumerate(cond.parameters)}
    fixed = {cond.parameters[i]: loop.inputs[i] for i in invariant_operands(loop)}

    def allowed_by(test: Value) -> tuple[float, bool]:
        """The most trips that one term of the condition allows, and whether it allows all of those."""
        if test.contents is not None and test.contents.size == 1:
            return math.inf if test.contents else 0, True
        if test.op not in _ORDERS:
            return math.inf, False
        sign, slack = _ORDERS[test.op]
        counter, limit = map(behind_identities, test.node.inputs)
        if positions.get(counter) not in steps:
            counter, limit, sign = limit, counter, -sign
        if (position := positions.get(counter, -1)) not in steps:
            return math.inf, False
        start, end = loop.inputs[position].contents, _bound(fixed.get(limit, limit), follows_loops)
        if start is None or end is None or (sign < 0 and not end.is_exact):
            return math.inf, False
        distance, step = sign * (end.most - int(start)) + slack, sign * steps[position]
        if abs(end.most) + abs(step) > np.iinfo(counter.dtype.numpy).max:  # the counter could wrap around
            return math.inf, False
        return 0 if distance <= 0 else math.inf if step < 0 else -(-distance // step), end.is_exact

    terms = [value for value in post_order(cond.outputs, _conjuncts) if not _conjuncts(value)]
    allowed = [allowed_by(term) for term in terms]
    most = min(trips for trips, _ in allowed)
    return Bound(int(most), all(is_exact for _, is_exact in allowed)) if most < math.inf else None


def _conjuncts(test: Value) -> tuple[Value, ...]:
    return test.node.inputs if test.op in ("LogicalAnd", "Identity") else ()


def _bound(value: Value, follows_loops: bool) -> Bound | None:
    value = behind_identities(value)
    node = value.node
    if value.type.shape != ():
        return None
    if value.contents is not None:
        return Bound(int(value.contents), True)
    if node.op == "Minimum" and (known := [int(x.contents) for x in node.inputs if x.contents is not None]):
        return Bound(min(known), False)
    if follows_loops and is_loop(node) and value.index == trip_counter(node):
        return trip_bound(node, follows_loops=False)
    return None
