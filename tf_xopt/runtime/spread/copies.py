"""From the graph that every replica runs to the one that this worker does.

Each of its replicas gets a copy of the pure ops. A stateful op runs once, with the first replica's operands,
and all replicas read what it gives. So does a loop or a branch that holds exchanges, whose own graphs are
copied in the same way.
"""

from __future__ import annotations

from dataclasses import replace

from tf_xopt.graph.ir import CALL_OPS, PARAMETER, WHILE_OPS, Graph, Node, Value, behind_identities
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.subgraphs import LOWERED, unplaced
from tf_xopt.graph.types import RESOURCE
from tf_xopt.rules import traits
from tf_xopt.rules.exchanges import RESERVE, communicates
from tf_xopt.runtime.spread.collectives import Exchanger
from tf_xopt.runtime.spread.replicas import Replicas
from tf_xopt.tf_internals import placement


def for_worker(graph: Graph, replicas: Replicas, plan: str, is_alone: bool) -> Graph:
    """The collectives' keys follow from `plan`. `is_alone` is for one device, and a single thread."""
    builder, locals_ = Builder(False), range(len(replicas.devices))
    parameters = {old: builder.parameter(old.type, old) for old in graph.parameters}
    values = [dict(parameters) for _ in locals_]
    stand_ins: list[dict[Node, Node]] = [
        {old.node: new.node for old, new in parameters.items()} for _ in locals_
    ]
    exchangers = [Exchanger(builder, replicas, local, plan) for local in locals_]
    collectives: list[Node] = []  # each must run, as other replicas wait for it

    def start(node: Node, local: int, *more: Node) -> list[Value]:
        waits = (stand_ins[local][source] for source in node.controls)
        builder.origin, builder.controls = node.origin, tuple(dict.fromkeys((*waits, *more)))
        return [values[local][x] for x in node.inputs if x.op != RESERVE]

    for node in graph.nodes:
        if node.op == PARAMETER:
            continue
        if node.op in traits.EXCHANGE:
            for local, exchanger in enumerate(exchangers):
                builder.device = replicas.devices[local]
                # A replica that only receives must still have finished, and freed, its own operands.
                inputs = start(node, local, *(values[local][x].node for x in node.inputs))
                values[local].update(zip(node.outputs, exchanger.results(node, inputs)))
                assert exchanger.last is not None
                stand_ins[local][node] = exchanger.last
                collectives.append(exchanger.last)
            continue
        is_shared = not node.is_pure or communicates(node) or any(x.dtype == RESOURCE for x in node.outputs)
        for local in locals_:
            if local and is_shared:
                copy = stand_ins[0][node]
            elif communicates(node):
                inputs = start(node, 0, *collectives[-len(locals_) :])
                copy = _with_copies_inside(builder, node, inputs, replicas, plan, is_alone)
                collectives.append(copy)
            elif node.op == RESERVE:  # all that is left of it is its place in the order
                start(node, local)
                copy = builder.add("NoOp", [])
            else:
                copy = builder.copy(node, start(node, local))
                if not is_shared:
                    _place(copy, replicas.devices[local], keeps_own=not local)
            values[local].update(zip(node.outputs, copy.outputs))
            stand_ins[local][node] = copy
    effects = [stand_ins[0][node] for node in graph.effects]
    return builder.finish(
        graph.name, [values[0][x] for x in graph.outputs], [*effects, *collectives], graph.attrs
    )


def _with_copies_inside(
    builder: Builder, node: Node, inputs: list[Value], replicas: Replicas, plan: str, is_alone: bool
) -> Node:
    def nested(subgraph: Graph) -> Graph:
        copied = for_worker(subgraph, replicas, plan, is_alone)
        return copied if is_alone else _as_one_call(copied)

    attrs = node.attrs_with(nested)
    attrs.pop(LOWERED, None)
    # Unless it is lowered, a loop or a branch must be on the device of every variable that it is given.
    if len(replicas.devices) > 1 and node.op not in CALL_OPS and any(x.dtype == RESOURCE for x in inputs):
        attrs[LOWERED] = True
    if node.op in WHILE_OPS:
        attrs["parallel_iterations"] = 1
    return builder.copy(node, inputs, attrs)


def _as_one_call(graph: Graph) -> Graph:
    """A call can span devices. So can Switch and Merge ops, but collectives among those can hang."""
    builder = Builder(False)
    operands = [builder.parameter(x.type, x) for x in graph.parameters]
    call = builder.add(
        "StatefulPartitionedCall",
        operands,
        [x.type for x in graph.outputs],
        f=replace(graph, attrs={"_noinline": True}),
        Tout=tuple(x.dtype for x in graph.outputs),
    )
    given = dict(zip(graph.parameters, operands))
    results = [given.get(behind_identities(old), new) for old, new in zip(graph.outputs, call.outputs)]
    return builder.finish(graph.name, results, [call])


def _place(node: Node, device: str, keeps_own: bool) -> None:
    """The first replica's ops stay where they were put, such as beside each copy of a mirrored variable."""
    node.device = placement.merged(device, node.device) if keeps_own else device
    if node.op in CALL_OPS:  # Grappler makes a broken NoOp of a compiled call that is only waited for
        node.op = "StatefulPartitionedCall"
    attrs = node.attrs if keeps_own else node.attrs_with(unplaced)
    node.attrs = {key: attr for key, attr in attrs.items() if key != "_class"}
