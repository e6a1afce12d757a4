"""The lists through which a loop hands its intermediates to its gradient, and ops on tensor lists.

The forward loop pushes one element on each such *stack* in every trip, and the backward loop pops one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_xopt.graph.attributes import Literal
from tf_xopt.graph.builder import NodeBuilder
from tf_xopt.graph.extents import Size, has_extents, planned
from tf_xopt.graph.ir import RESIZES, Graph, Node, Value, behind_identities
from tf_xopt.graph.loops import is_users_loop
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.trip_counts import counters, is_loop, trip_bound
from tf_xopt.graph.types import INT32, OPTIONAL, VARIANT, TensorType

# What TensorFlow calls the stacks that it makes. A list of the user's may be pushed on after the loop.
_STACK_NAME = re.compile(r"/accumulator(_\d+)?$")
BLANK_LISTS = ("EmptyTensorList", "TensorListReserve")  # the ops that make a list with no items
NEW_LISTS = frozenset({*BLANK_LISTS, "TensorListFromTensor"})


class Stack(NamedTuple):
    filled: Value  # the forward loop's result
    position: int  # in the backward loop's state
    pushed: Value  # the element, in the forward body
    popped: Value  # and in the backward one


class Tape(NamedTuple):
    """A loop, its gradient, and the stacks between them."""

    forward: Node
    backward: Node
    stacks: list[Stack]

    @property
    def nbytes(self) -> int:
        return sum(stack.filled.nbytes for stack in self.stacks)


def tapes_into(graph: Graph, backward: Node) -> list[Tape]:
    """One for each loop whose stacks this node pops. Nothing may read what it leaves of them."""
    tapes: dict[Node, Tape] = {}
    for stack in _stacks(graph, backward) if is_users_loop(backward) else ():
        forward = stack.filled.node
        tapes.setdefault(forward, Tape(forward, backward, [])).stacks.append(stack)
    return list(tapes.values())


def _stacks(graph: Graph, backward: Node) -> Iterator[Stack]:
    for position, operand in enumerate(backward.inputs):
        filled, left = behind_identities(operand), backward.outputs[position]
        if operand.dtype != VARIANT or not is_users_loop(filled.node):
            continue
        push = sole_update(filled.node, filled.index, "TensorListPushBack")
        pop = sole_update(backward, position, "TensorListPopBack")
        is_fresh = behind_identities(filled.node.inputs[filled.index]).op == "EmptyTensorList"
        if push and pop and is_fresh and not graph.consumers[left] and left not in graph.outputs:
            yield Stack(filled, position, push.inputs[1], pop.outputs[1])


def sole_update(loop: Node, position: int, op: str) -> Node | None:
    """The node of this op that every trip applies to a list in the state, if nothing else touches that."""
    body, cond = loop.attrs["body"], loop.attrs["cond"]
    way = [body.outputs[position]]
    while way[-1].op in ("Identity", op) and not way[-1].index:
        way.append(way[-1].node.inputs[0])
    updates = [value.node for value in way if value.op == op]
    is_private = all(
        len(body.consumers[value]) + body.outputs.count(value) == 1 and value.node not in body.awaited
        for value in way
    )
    is_sole = way[-1] is body.parameters[position] and len(updates) == 1 and is_private
    return updates[0] if is_sole and not cond.consumers[cond.parameters[position]] else None


def constant_item(items: Value) -> np.ndarray | None:
    """What a loop has pushed on every trip, if that is known. It stacks the shapes that a trace left open."""
    filled = behind_identities(items)
    loop = filled.node
    if items.dtype != VARIANT or not is_loop(loop) or loop.inputs[filled.index].op != "EmptyTensorList":
        return None
    push = sole_update(loop, filled.index, "TensorListPushBack")
    return push.inputs[1].contents if push else None


def sized_stacks(builder: NodeBuilder, loop: Node) -> dict[int, Value]:
    """By position, for each stack of no stated capacity: one with room for the trips, if they are bounded.

    TensorFlow states the capacity only if it is given maximum_iterations.
    """
    unsized = [
        i
        for i, x in enumerate(loop.inputs)
        if x.op == "EmptyTensorList" and _STACK_NAME.search(x.node.name) and x.node.inputs[1].ints() == [-1]
    ]
    bound = trip_bound(loop) if unsized and is_loop(loop) else None
    if bound is None or not 0 < bound.most < 2**31:
        return {}
    pushed_on = (i for i in unsized if sole_update(loop, i, "TensorListPushBack"))
    return {i: _with_length(builder, loop.inputs[i].node, bound.most) for i in pushed_on}


def filled_lists(builder: NodeBuilder, loop: Node, may_grow: bool) -> dict[int, Value]:
    """By position, for each list that grows as the trips write it in turn: one that need not.

    A TensorArray with dynamic_size is such a list. Under XLA it does not grow, so it must be long enough.
    """
    found: dict[int, Value] = {}
    blank = [i for i, x in enumerate(loop.inputs) if x.op == "TensorListReserve"] if is_loop(loop) else []
    for position in blank:
        write, empty = sole_update(loop, position, "TensorListSetItem"), loop.inputs[position].node
        if not (write and write.attrs.get(RESIZES) and (size := empty.inputs[1].ints())):
            continue
        state, index = loop.attrs["body"].parameters, behind_identities(write.inputs[1])
        is_in_turn = any(
            state[i] is index and step == 1 and loop.inputs[i].ints() == [0]
            for i, step in counters(loop).items()
        )
        bound = trip_bound(loop) if is_in_turn else None
        if bound and bound.most <= size[0]:
            found[position] = empty.output
        elif bound and bound.is_exact and bound.most < 2**31 and may_grow:
            found[position] = _with_length(builder, empty, bound.most)
    return found


def _with_length(builder: NodeBuilder, blank: Node, count: int) -> Value:
    length = Literal(np.array(count, np.int32))
    stated = builder.add("Const", (), [length.type], dtype=INT32, value=length).output
    return builder.add(blank.op, [blank.inputs[0], stated], **blank.attrs).output


def is_list(value: Value) -> bool:
    return value.dtype == VARIANT and value.type.holds is not None and value.type.holds.dtype != OPTIONAL


def is_sized(type: TensorType) -> bool:
    """Whether it is a tensor of numbers whose sizes are all known."""
    return type.dtype.is_plain and type.is_static and not has_extents(type.shape)


def length_of(items: TensorType) -> Size:
    assert items.holds is not None and items.holds.shape
    return items.holds.shape[0]


def item_count(value: Value) -> int:
    """To plan with. 0 for what is not a list."""
    held = value.type.holds if is_list(value) else None
    return planned(held.shape[0]) if held and held.shape else 0


def items_made(node: Node) -> int:
    """The length of the list that the op starts. The type of a list of tiles counts their rows."""
    if node.op == "TensorListReserve" and (count := node.inputs[1].ints() or node.inputs[1].extents):
        return max(0, planned(count[0]))
    return item_count(node.output)


def item_type(items: TensorType) -> TensorType:
    assert items.holds is not None and items.holds.shape
    return items.holds._replace(shape=items.holds.shape[1:])


def list_type(length: Size, element: TensorType, has_room: bool) -> TensorType:
    assert element.shape is not None
    return TensorType(VARIANT, (), element._replace(shape=(length, *element.shape)), has_room)


def new_list(builder: Builder, op: str, length: Size, element: TensorType) -> Value:
    """`op` is EmptyTensorList for a list to push on, or TensorListReserve for one to set items of."""
    operands = [builder.constant(element.shape, INT32), builder.constant(length, INT32)]
    type = list_type(length, element, has_room=op == "EmptyTensorList")
    return builder.add(op, operands, [type], element_dtype=element.dtype).output


def new_stack(builder: Builder, like: Stack, capacity: int) -> Value:
    """An empty one for the same elements, which may be lists themselves."""
    empty = behind_identities(like.filled.node.inputs[like.filled.index]).node
    element = like.pushed.type
    if element.dtype != VARIANT:
        return new_list(builder, empty.op, capacity, element)
    operands = [builder.known(empty.inputs[0]), builder.constant(capacity, INT32)]
    return builder.add(
        empty.op, operands, [list_type(capacity, element, has_room=True)], **empty.attrs
    ).output


def pushed(builder: Builder, items: Value, element: Value) -> Value:
    return builder.add("TensorListPushBack", [items, element], [items.type]).output


def popped(builder: Builder, items: Value, element: TensorType) -> tuple[Value, ...]:
    """The rest of the list, and its last item."""
    operands = [items, builder.ints(-1)]
    return builder.add(
        "TensorListPopBack", operands, [items.type, element], element_dtype=element.dtype
    ).outputs


def with_item(builder: Builder, items: Value, index: Value, element: Value) -> Value:
    return builder.add("TensorListSetItem", [items, builder.cast(index, INT32), element], [items.type]).output


def item(builder: Builder, items: Value, index: Value, element: TensorType) -> Value:
    operands = [items, builder.cast(index, INT32), builder.constant(element.shape, INT32)]
    return builder.add("TensorListGetItem", operands, [element], element_dtype=element.dtype).output


def stacked(builder: Builder, items: Value, type: TensorType | None = None) -> Value:
    """A list's items as one tensor. `type` is the list's, if that says more than its own."""
    if items.op == "TensorListFromTensor":
        return items.node.inputs[0]
    type = type or items.type
    assert type.holds is not None
    operands = [items, builder.constant(item_type(type).shape, INT32)]
    attrs = {"element_dtype": type.holds.dtype, "num_elements": length_of(type)}
    return builder.add("TensorListStack", operands, [type.holds], **attrs).output


def listed(builder: Builder, tensor: Value) -> Value:
    """A list of a tensor's slices along its first axis."""
    operands = [tensor, builder.constant(tensor.shape[1:], INT32)]
    return builder.add("TensorListFromTensor", operands, [TensorType(VARIANT, (), tensor.type)]).output
