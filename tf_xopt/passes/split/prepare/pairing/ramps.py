"""Finds the integer tensors whose entries only count through their own positions, as a mesh of ranges does.

Positions are those of the flattened tensor, so a reshape changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_xopt.graph.extents import Size, number, size_of
from tf_xopt.graph.ir import Node, Value, post_order
from tf_xopt.graph.types import Shape
from tf_xopt.rules import Kind, kind_of
from tf_xopt.rules.elementwise import IDENTITIES


class Digit(NamedTuple):
    """Of a flat position p: p // stride % length."""

    stride: Size
    length: Size


class Ramp(NamedTuple):
    """Each entry is `step` times a digit of its position."""

    digit: Digit
    step: Size = 1


NO_DIGIT = Digit(1, 1)
ZEROS = Ramp(NO_DIGIT)


class Mesh(NamedTuple):
    """A tensor of components, between which one digit chooses. Those that are no ramp are None."""

    choice: Digit
    components: tuple[Ramp | None, ...]


_UNKNOWN = Mesh(NO_DIGIT, (None,))
_MOST_COMPONENTS = 8  # the indices of a gather have one for each axis


def mesh_of(value: Value) -> Mesh:
    meshes: dict[Value, Mesh] = {}
    for each in post_order([value], _sources):
        meshes[each] = _mesh(each, [meshes[x] for x in _sources(each)])
    return meshes[value]


def ramp_in(term: Value, shape: Shape) -> Ramp | None:
    """What a value is once it is broadcast to this shape."""
    mesh = _broadcast(mesh_of(term), term.shape, shape)
    return mesh.components[0] if len(mesh.components) == 1 else None


def _sources(value: Value) -> Sequence[Value]:
    node, kind = value.node, kind_of(value.node)
    if kind is None or value.contents is not None or value.dtype not in ("int32", "int64"):
        return ()
    if node.op in ("Pack", "Mul"):
        return node.inputs
    if node.op == "ConcatV2":
        return node.inputs[:-1]
    is_move = node.op in (*IDENTITIES, "BroadcastTo", "Cast") or kind in (Kind.RESHAPE, Kind.TRANSPOSE)
    return node.inputs[:1] if is_move else ()


def _mesh(value: Value, operands: list[Mesh]) -> Mesh:
    node = value.node
    if value.dtype not in ("int32", "int64") or not value.is_static:
        return _UNKNOWN
    if value.contents is not None:
        return _of_constant(value.contents)
    if node.op == "Range" and node.inputs[0].ints() == [0] and (step := _size_in(node.inputs[2])):
        return Mesh(NO_DIGIT, (Ramp(Digit(1, value.shape[0]), step),))
    if not operands:
        return _UNKNOWN
    if node.op in ("Pack", "ConcatV2"):
        return _joined(node, operands)
    if node.op == "Mul":
        for x, mesh, other in zip(node.inputs, operands, node.inputs[::-1]):
            if factor := _size_in(other):
                scaled = tuple(ramp and Ramp(ramp.digit, ramp.step * factor) for ramp in mesh.components)
                return _broadcast(Mesh(mesh.choice, scaled), x.shape, value.shape)
        return _UNKNOWN
    x = node.inputs[0]
    if kind_of(node) is Kind.TRANSPOSE:
        order = [axis % x.rank for axis in node.inputs[1].ints() or ()]
        return _moved(operands[0], x.shape, value.shape, [order.index(axis) for axis in range(x.rank)])
    return _broadcast(operands[0], x.shape, value.shape) if node.op == "BroadcastTo" else operands[0]


def _size_in(value: Value) -> Size | None:
    """What a value of one entry holds, if that is positive."""
    held = value.extents or value.ints() or ()
    return held[0] if len(held) == 1 and held[0] > 0 else None


def _of_constant(array: np.ndarray) -> Mesh:
    """Small meshes are folded into constants. Their components lie along the last axis, or the first."""
    flat = array.ravel().astype(np.int64)
    if ramp := _fitted(flat):
        return Mesh(NO_DIGIT, (ramp,))
    lengths = [n for n in array.shape if n != 1]
    for choice in (Digit(1, lengths[-1]), Digit(flat.size // lengths[0], lengths[0])) if lengths else ():
        parts = flat.reshape(-1, number(choice.length), number(choice.stride))
        ramps = [_fitted(np.broadcast_to(parts[:, [i]], parts.shape).ravel()) for i in range(parts.shape[1])]
        if any(ramp and ramp != ZEROS for ramp in ramps):
            return Mesh(choice, tuple(ramps))
    return _UNKNOWN


def _fitted(flat: np.ndarray) -> Ramp | None:
    if not flat.any():
        return ZEROS
    stride = int(np.flatnonzero(flat)[0])
    step = int(flat[stride])
    if not stride or step < 0:
        return None
    length = int(flat.max()) // step + 1
    is_ramp = (
        flat.size % (stride * length) == 0 and (flat == np.arange(flat.size) // stride % length * step).all()
    )
    return Ramp(Digit(stride, length), step) if is_ramp else None


def _joined(node: Node, operands: list[Mesh]) -> Mesh:
    shape = node.output.shape
    where = [node.attrs["axis"]] if node.op == "Pack" else node.inputs[-1].ints()
    assert where is not None
    axis = where[0] % len(shape)
    inner, components = size_of(shape[axis + 1 :]), list[Ramp | None]()
    for x, mesh in zip(node.inputs, operands):
        own = (*shape[:axis], 1, *shape[axis + 1 :]) if node.op == "Pack" else x.shape
        if not isinstance(count := own[axis], int) or count > _MOST_COMPONENTS:
            return _UNKNOWN
        if count > 1 and mesh.choice != Digit(inner, count):
            mesh = Mesh(Digit(inner, count), (None,) * count)
        ramps = [_ramp_moved(ramp, own, shape, range(len(shape)), axis) for ramp in mesh.components]
        components += ramps if len(ramps) == count else [None]
    return Mesh(Digit(inner, shape[axis]) if shape[axis] != 1 else NO_DIGIT, tuple(components))


def _broadcast(mesh: Mesh, shape: Shape, target: Shape) -> Mesh:
    return _moved(mesh, shape, target, range(len(target) - len(shape), len(target)))


def _moved(mesh: Mesh, shape: Shape, target: Shape, places: Sequence[int]) -> Mesh:
    """`places` has the axis of the target that each axis becomes."""
    choice = _digit_moved(mesh.choice, shape, target, places)
    if choice is None:
        return _UNKNOWN
    return Mesh(choice, tuple(_ramp_moved(ramp, shape, target, places) for ramp in mesh.components))


def _ramp_moved(
    ramp: Ramp | None, shape: Shape, target: Shape, places: Sequence[int], lost: int | None = None
) -> Ramp | None:
    digit = ramp and _digit_moved(ramp.digit, shape, target, places, lost)
    return ramp and digit and Ramp(digit, ramp.step)


def _digit_moved(
    digit: Digit, shape: Shape, target: Shape, places: Sequence[int], lost: int | None = None
) -> Digit | None:
    """None unless the digit lies within axes that stay side by side, and none of those is `lost`."""
    if digit.length == 1:
        return NO_DIGIT
    inner, top = [size_of(shape[axis + 1 :]) for axis in range(len(shape))], digit.stride * digit.length
    last = next((axis for axis, n in enumerate(inner) if not digit.stride % n), len(shape))
    first = max((axis for axis, n in enumerate(inner) if not (n * shape[axis]) % top), default=len(shape))
    if not first <= last < len(shape) or lost in range(first, last + 1):
        return None
    run = slice(first, last + 1)
    is_side_by_side = list(places[run]) == list(range(places[first], places[last] + 1))
    if not is_side_by_side or shape[run] != target[places[first] : places[last] + 1]:
        return None
    return Digit(digit.stride // inner[last] * size_of(target[places[last] + 1 :]), digit.length)
