"""Keeps what a batched gather says of its indices, for when only its gradient is left in the graph.

That gradient adds each row's offset to the indices, and sums into one flat list of segments. Nothing in it
shows that an index stays within its own row, and a like sum whose rows overlap is an overlap-add.
"""

from __future__ import annotations

from collections.abc import Sequence

from tf_xopt.graph.ir import Node, Value

# On a sum of integers: its first operand holds positions on an axis of this length.
POSITIONS_BELOW = "_xopt_positions_below"


def mark_batch_offsets(nodes: Sequence[Node]) -> None:
    """For the nodes of a graph that is being imported, before any is dropped."""
    lengths: dict[Value, int] = {}
    for node in nodes:
        if node.op == "GatherV2" and node.attrs["batch_dims"]:
            table, indices, where = node.inputs
            shape = table.type.shape or ()
            for axis in where.ints() or ():
                if -len(shape) <= axis < len(shape) and isinstance(length := shape[axis], int):
                    lengths[indices] = length
    for node in nodes if lengths else ():
        if node.op == "AddV2" and node.inputs[0] in lengths:
            node.attrs = {**node.attrs, POSITIONS_BELOW: lengths[node.inputs[0]]}
