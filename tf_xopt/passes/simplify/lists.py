"""Cheaper forms of the ops with which TensorFlow takes the gradient of a tensor list."""

from __future__ import annotations

from dataclasses import replace

from tf_xopt.graph import stacks
from tf_xopt.graph.ir import RESIZES, Graph, Node, Value, invariant_operands
from tf_xopt.graph.loops import is_users_loop
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.rewriter import Replacement, Rewriter
from tf_xopt.graph.trip_counts import counters
from tf_xopt.graph.types import VARIANT, TensorType


def simpler(builder: Builder, node: Node, inputs: list[Value]) -> Value | None:
    if node.op == "AddN" and node.output.dtype == VARIANT:
        return _added_in_place(builder, inputs)
    if node.op == "TensorListGetItem" and stacks.is_sized(type := node.output.type):
        is_stated = inputs[2].ints() == list(node.output.shape)
        return None if is_stated else stacks.item(builder, inputs[0], inputs[1], type)
    return _reserved(builder, inputs[0]) if node.op == "ZerosLike" else None


def _added_in_place(builder: Builder, terms: list[Value]) -> Value | None:
    """a + (zeros but for x at i) = a, with a[i] + x at i.

    That is the gradient of reading one item. As written, each trip of a loop makes and adds a whole list.
    """
    others = [term for term in terms if not _has_one_item(term)]
    if len(others) != 1:
        return None
    total = others[0]
    for _, index, x in (term.node.inputs for term in terms if _has_one_item(term)):
        added = builder.map("AddV2", stacks.item(builder, total, index, x.type), x)
        total = stacks.with_item(builder, total, index, added)
    return total


def _has_one_item(items: Value) -> bool:
    if items.op != "TensorListSetItem" or items.node.attrs.get(RESIZES):
        return False
    blank, _, x = items.node.inputs
    return blank.op == "TensorListReserve" and x.is_static and x.dtype.is_inexact


def _reserved(builder: Builder, items: Value) -> Value | None:
    """An item that was never set reads as zeros, and takes no memory on the executor."""
    if items.op != "TensorListFromTensor" or not stacks.is_sized((tensor := items.node.inputs[0]).type):
        return None
    return stacks.new_list(
        builder, "TensorListReserve", tensor.shape[0], TensorType(tensor.dtype, tensor.shape[1:])
    )


def without_round_trips(graph: Graph) -> Graph:
    """A list that is stacked and listed again, only for loops to read its items, is read as it is."""
    same = {
        node: stack.inputs[0]
        for node in graph.nodes
        if node.op == "TensorListFromTensor" and (stack := node.inputs[0].node).op == "TensorListStack"
        if stack.inputs[0].type == node.output.type and _is_only_indexed(graph, node.output)
    }
    if not same:
        return graph
    rewriter = Rewriter(graph)
    return rewriter.run(lambda node, inputs: rewriter.values[same[node]] if node in same else None)


def _is_only_indexed(graph: Graph, items: Value) -> bool:
    """By ops that state the item's shape, so that one that was never set reads as the zeros of the stack."""

    def only_reads(loop: Node, position: int) -> bool:
        body, cond, final = loop.attrs["body"], loop.attrs["cond"], loop.outputs[position]
        reads = [node for g in (body, cond) for node in g.consumers[g.parameters[position]]]
        shapes = [node.inputs[2].ints() if node.op == "TensorListGetItem" else None for node in reads]
        is_handed_on = [i for i, x in enumerate(body.outputs) if x is body.parameters[position]] == [position]
        is_dead = not graph.consumers[final] and final not in graph.outputs
        return is_handed_on and is_dead and all(shape is not None and -1 not in shape for shape in shapes)

    return items not in graph.outputs and all(
        is_users_loop(node) and all(only_reads(node, i) for i, x in enumerate(node.inputs) if x is items)
        for node in graph.consumers[items]
    )


def without_idle_writes(graph: Graph) -> Graph:
    """Drops a loop's write to the item that it has just read, if nothing reads that item again.

    The gradient of setting an item reads it and then zeroes it. XLA copies the whole list on every trip for
    that, so the time grows with the square of the trips.
    """
    idle = {node: positions for node in graph.nodes if (positions := _idle_writes(graph, node))}
    if not idle:
        return graph
    rewriter = Rewriter(graph)

    def visit(node: Node, inputs: list[Value]) -> Replacement:
        if node not in idle:
            return None
        body = node.attrs["body"]
        outputs = [body.parameters[i] if i in idle[node] else x for i, x in enumerate(body.outputs)]
        return rewriter.copy(node, inputs, {**node.attrs, "body": replace(body, outputs=outputs).pruned()})

    return rewriter.run(visit)


def _idle_writes(graph: Graph, loop: Node) -> list[int]:
    if not is_users_loop(loop):
        return []
    body, cond, found = loop.attrs["body"], loop.attrs["cond"], []
    for items, result, tested, final in zip(body.parameters, body.outputs, cond.parameters, loop.outputs):
        write = result.node
        if write.op != "TensorListSetItem" or write.inputs[0] is not items or write.attrs.get(RESIZES):
            continue
        is_read_in_trip = body.consumers[result] or body.outputs.count(result) > 1
        is_read_later = graph.consumers[final] or final in graph.outputs or cond.consumers[tested]
        if is_read_in_trip or is_read_later:
            continue
        index, reads = write.inputs[1], [node for node in body.consumers[items] if node is not write]
        reads_one_item = all(node.op == "TensorListGetItem" and node.inputs[1] is index for node in reads)
        if reads_one_item and items not in body.outputs and _never_repeats(loop, index):
            found.append(final.index)
    return found


def _never_repeats(loop: Node, index: Value) -> bool:
    """Whether it is a counter of the loop, shifted by amounts that do not change."""
    parameters = loop.attrs["body"].parameters
    fixed = {parameters[i] for i in invariant_operands(loop)}
    while index.op in ("Add", "AddV2", "Sub"):
        changing = [x for x in index.node.inputs if x.contents is None and x not in fixed]
        if len(changing) != 1:
            return False
        index = changing[0]
    return any(index is parameters[i] for i in counters(loop))
