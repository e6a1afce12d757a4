"""Cheaper forms of the ops with which TensorFlow takes the gradient of a tensor list."""

from __future__ import annotations

from tf_xopt.graph import stacks
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import VARIANT, TensorType


def simpler(builder: Builder, node: Node, inputs: list[Value]) -> Value | None:
    if node.op == "AddN" and node.output.dtype == VARIANT:
        return _added_in_place(builder, inputs)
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
    if items.op != "TensorListSetItem" or items.node.attrs.get(stacks.RESIZES):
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
