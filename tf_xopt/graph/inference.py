"""The types of a node's results, and their contents where they follow from shapes and constants."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_xopt.graph import registry
from tf_xopt.graph.attributes import SMALL, FunctionRef, Literal
from tf_xopt.graph.extents import (
    Extent,
    Size,
    Symbol,
    has_extents,
    number,
    numbers,
    unknowns_in,
)
from tf_xopt.graph.false_shapes import CORRECTIONS
from tf_xopt.graph.ir import BRANCH_OPS, EXTENTS, RESIZES, WHILE_OPS, Graph, Node, Value
from tf_xopt.graph.probing import Substitute, probe
from tf_xopt.graph.types import (
    OPTIONAL,
    RESOURCE,
    UNKNOWN,
    VARIANT,
    DType,
    Shape,
    TensorType,
    known_dims,
    refined,
    relaxed,
    shape_from,
)

Attrs = Mapping[str, Any]
Contents = np.ndarray | Shape | None  # a tuple holds extents

_MOVES = frozenset([
    "Identity", "StopGradient", "Reshape", "ExpandDims", "Squeeze", "Pack", "Unpack", "ConcatV2", "Slice",
    "StridedSlice", "GatherV2", "Transpose", "ReverseV2", "Split", "SplitV", "Tile", "Fill", "BroadcastTo",
])  # fmt: skip
# These round alike on every back end, so they are folded on floats too.
_EXACT = _MOVES | {"AddV2", "Sub", "Mul", "Neg", "RealDiv", "Cast", "Ceil", "Floor"}
_SHAPE_ARITHMETIC = _EXACT | {
    "Add", "FloorDiv", "FloorMod", "Maximum", "Minimum", "Abs", "Sum", "Prod", "Max", "Min", "All", "Any",
    "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "LogicalAnd", "LogicalOr",
    "LogicalNot", "Select", "SelectV2", "Range", "Cumsum", "Cumprod", "Pad", "InvertPermutation", "ListDiff",
    "DynamicStitch", "BroadcastArgs", "BroadcastGradientArgs", "ConcatOffset", "ZerosLike", "OnesLike",
    "TensorScatterUpdate", "ScatterNd", "OneHot", "Where",
}  # fmt: skip
_ON_EXTENTS = _MOVES | {"Mul", "Prod", "Cast", "DynamicStitch", "BroadcastArgs", "BroadcastGradientArgs"}
# The size of these ops' results depends on the values in their operands.
DATA_DEPENDENT_OPS = frozenset(["Where", "ListDiff", "BroadcastGradientArgs", "Unique", "UniqueV2"])


def infer_types(
    op: str, inputs: Sequence[Value], attrs: Attrs, recorded: Sequence[Shape | None] | None = None
) -> list[TensorType]:
    """`recorded` holds what the graph's author knew about the shapes."""
    signature = registry.signature(op)
    assert signature is not None
    dtypes = signature.output_dtypes(attrs)
    if recorded is None or len(recorded) != len(dtypes):
        recorded = [None] * len(dtypes)
    types = [TensorType(dtype, shape) for dtype, shape in zip(dtypes, recorded)]
    if all(t.is_static and t.dtype not in (RESOURCE, VARIANT) for t in types):
        return types
    if op == "LookupTableFindV2":
        return [_looked_up(inputs, types[0])]
    inferred = _own_inference(op, inputs, attrs) or _shape_function(op, inputs, attrs, dtypes)
    return [i._replace(dtype=t.dtype, shape=refined(i.shape, t.shape)) for i, t in zip(inferred, types)]


def infer_contents(node: Node) -> Sequence[Contents] | None:
    op, inputs = node.op, node.inputs
    if op == EXTENTS:
        return [node.attrs["sizes"]]
    if op == "Const":
        return [node.attrs["value"].array]
    if op in ("Shape", "ShapeN", "Size", "Rank", "VariableShape"):
        return [_measure(op, value, result.dtype) for value, result in zip(inputs, node.outputs)]
    if op not in _SHAPE_ARITHMETIC:
        return None
    if op in _ON_EXTENTS and any(value.extents for value in inputs):
        return _from_extents(node)
    if any(value.contents is None for value in inputs):
        return _known_part_of_shape(node)
    if op not in _EXACT and any(value.dtype.is_inexact for value in inputs):
        return None
    if op not in DATA_DEPENDENT_OPS and not all(v.is_static and v.size <= SMALL for v in node.outputs):
        return None
    return evaluated(node, tuple(Literal(value.contents) for value in inputs))


def evaluated(node: Node, operands: tuple[Literal, ...]) -> tuple[np.ndarray, ...] | None:
    """The node's results for these operands, or None if its kernel fails."""
    return registry.evaluate(node.op, _frozen(node.attrs), operands, len(node.outputs))


def _measure(op: str, value: Value, dtype: DType) -> Contents:
    type = value.type.holds if op == "VariableShape" else value.type
    if type is None or type.shape is None:
        return None
    if op == "Rank":
        return np.array(len(type.shape), dtype.numpy)
    if not type.is_static:
        return None
    if has_extents(type.shape):
        return (type.size,) if op == "Size" else type.shape
    sizes = np.array(type.size if op == "Size" else type.shape, np.int64)
    # The kernel raises if its result type is too narrow.
    return sizes.astype(dtype.numpy) if (sizes <= np.iinfo(dtype.numpy).max).all() else None


def _literal(value: Value, substitute: Substitute) -> Literal:
    if value.extents is None:
        return Literal(value.contents)
    # Where a size is left open, a 1 suits any other.
    sizes = [1 if isinstance(size, Extent) else size for size in map(substitute, value.extents)]
    return Literal(np.array(sizes).astype(value.dtype.numpy).reshape(numbers(value.shape)))


def _from_extents(node: Node) -> Sequence[Contents] | None:
    if any(v.contents is None and v.extents is None for v in node.inputs):
        return None
    if not all(
        v.dtype in ("int32", "int64") and v.type.shape is not None and v.rank < 2 for v in node.outputs
    ):
        return None
    if node.op == "Cast":
        return [node.inputs[0].extents]

    def trial(substitute: Substitute) -> list[list[int]]:
        operands = tuple(_literal(value, substitute) for value in node.inputs)
        results = registry.evaluate(node.op, _frozen(node.attrs), operands, len(node.outputs))
        if results is None:
            raise registry.ShapeError
        return [result.ravel().tolist() for result in results]

    def contents(value: Value, sizes: Any) -> Contents:
        if sizes is None or None in sizes:
            return None
        if has_extents(sizes):
            return tuple(sizes) if value.is_static else None
        return np.array(sizes if value.rank else sizes[0], value.dtype.numpy)

    found = probe(unknowns_in(n for value in node.inputs for n in value.extents or ()), trial)
    return list(map(contents, node.outputs, found)) if found else None


def _known_part_of_shape(node: Node) -> Sequence[np.ndarray] | None:
    """`tf.shape(x)[1]`, where another of x's dimensions is unknown."""
    whole, *where = node.inputs
    if node.op != "StridedSlice" or whole.op != "Shape" or any(value.contents is None for value in where):
        return None
    dims = known_dims(whole.node.inputs[0].type.shape)
    if dims is None:
        return None
    most = np.iinfo(whole.dtype.numpy).max
    marked = np.array([-1 if d is None or d > most else d for d in dims], whole.dtype.numpy)
    operands = (Literal(marked), *(Literal(value.contents) for value in where))
    part = registry.evaluate(node.op, _frozen(node.attrs), operands, 1)
    return part if part is not None and (part[0] >= 0).all() else None


def _frozen(attrs: Attrs) -> registry.FrozenAttrs:
    return tuple(sorted(item for item in attrs.items() if not item[0].startswith("_")))


def _shape_function(op: str, inputs: Sequence[Value], attrs: Attrs, dtypes: list[DType]) -> list[TensorType]:
    items = [item for attr in attrs.values() for item in (attr if type(attr) is tuple else (attr,))]
    takes_reference = any(argument.is_ref for argument in registry.signature(op).inputs)  # type: ignore[union-attr]
    if (
        takes_reference
        or any(value.dtype == UNKNOWN for value in inputs)
        or any(isinstance(item, FunctionRef) for item in items)
    ):
        return [TensorType(dtype, None) for dtype in dtypes]

    def trial(substitute: Substitute | None = None) -> Sequence[registry.Dims]:
        def operand(value: Value) -> Literal | tuple[DType, registry.Dims]:
            is_read = not value.dtype.is_inexact or op in ("Range", "LinSpace")
            if (value.contents is not None and is_read) or (substitute and value.extents):
                return _literal(value, substitute or number)
            shape = value.type.shape
            dims = known_dims(tuple(map(substitute, shape)) if substitute and shape else shape)
            return DType(value.dtype.removesuffix("_ref")), dims

        return registry.output_shapes(op, _frozen(attrs), tuple(map(operand, inputs)))

    shapes = [shape_from(dims) for dims in trial()]
    if op in CORRECTIONS:
        shapes = CORRECTIONS[op](inputs, shapes)
    unknowns = unknowns_in(n for value in inputs for n in (*(value.type.shape or ()), *(value.extents or ())))
    # A slice is clamped, so it takes a whole axis only if it does so however long that is.
    largest = 2**31 if op == "StridedSlice" else 2000
    found = probe(unknowns, trial, largest, by_axis=op != "Reshape") if unknowns else None
    is_shaped = op == "Reshape" or any(value.extents for value in inputs)
    for index, sizes in enumerate(found or ()):
        # An op may take the lesser of a size and a number, so a number counts only if it was given.
        trusted = sizes and [n if isinstance(n, Extent) or is_shaped else None for n in sizes]
        shapes[index] = refined(shapes[index], shape_from(trusted))
    return [TensorType(dtype, shape) for dtype, shape in zip(dtypes, shapes)]


def _own_inference(op: str, inputs: Sequence[Value], attrs: Attrs) -> list[TensorType] | None:
    """For ops whose shapes come from a subgraph, a large constant or what a handle holds."""
    if op in WHILE_OPS and isinstance(attrs["body"], Graph):
        return [parameter.type for parameter in attrs["body"].parameters]
    if op in BRANCH_OPS:
        branches = attrs.get("branches") or (attrs["then_branch"], attrs["else_branch"])
        if isinstance(branches[0], Graph):
            return [common_type([v.type for v in values]) for values in zip(*(g.outputs for g in branches))]
    if isinstance(attrs.get("f"), Graph):
        return [value.type for value in attrs["f"].outputs]
    if op in ("AddN", "ZerosLike") and inputs[0].dtype == VARIANT:
        return [max((x.type for x in inputs), key=lambda type: bool(type.holds and type.holds.is_static))]
    return _OWN_RULES[op](inputs, attrs) if op in _OWN_RULES else None


def common_type(types: Sequence[TensorType]) -> TensorType:
    """The most exact type that describes all of these."""
    first, *others = types
    shape = first.shape
    for other in others:
        shape = relaxed(shape, other.shape)
    # A list that nothing was written to has no element shape yet, and takes the others'.
    held = [t.holds for t in types if t.holds and t.holds.shape is not None]
    if any(t.dtype == OPTIONAL for t in held):
        return TensorType(first.dtype, shape, max(held, key=lambda t: t.nbytes))
    if any(len(t.shape or ()) > 1 for t in held):
        held = [t for t in held if t.shape is not None and (len(t.shape) > 1 or t.dtype != UNKNOWN)]
    return TensorType(first.dtype, shape, common_type(held) if held else None, any(t.has_room for t in types))


def _held_shape(handle: Value) -> Shape | None:
    holds = handle.type.holds
    return holds.shape if holds and holds.dtype != UNKNOWN else None


def _list(length: Size, element: TensorType) -> list[TensorType]:
    shape = element.shape
    holds = TensorType(UNKNOWN, (length,)) if shape is None else element._replace(shape=(length, *shape))
    return [TensorType(VARIANT, (), holds)]


def _length(handle: Value) -> Size:
    holds = handle.type.holds
    return holds.shape[0] if holds and holds.shape else Symbol()


def _reserve(inputs: Sequence[Value], attrs: Attrs) -> list[TensorType]:
    dims, length = inputs[0].ints(), inputs[1].ints()
    element = shape_from(dims) if dims is not None and inputs[0].rank and -1 not in dims else None
    return _list(
        length[0] if length and length[0] >= 0 else Symbol(), TensorType(attrs["element_dtype"], element)
    )


def _written(items: Value, length: Size, item: TensorType, has_room: bool) -> list[TensorType]:
    """The list's other items may have other shapes."""
    old, [new] = items.type.holds, _list(length, item)
    if old is None or old.shape is None:
        return [items.type]
    resized = items.type._replace(holds=old._replace(shape=(length, *old.shape[1:])))
    return [common_type([new, resized])._replace(has_room=has_room)]


def _set_item(inputs: Sequence[Value], attrs: Attrs) -> list[TensorType]:
    """A write past the end may lengthen the list on the executor, and never does under XLA."""
    items, index, item = inputs
    length, place = _length(items), index.ints()
    if attrs.get(RESIZES) and not (place and isinstance(length, int) and place[0] < length):
        length = Symbol()
    return _written(items, length, item.type, items.type.has_room)


def _push(inputs: Sequence[Value], attrs: Attrs) -> list[TensorType]:
    items, item = inputs
    return _written(items, _length(items) if items.type.has_room else Symbol(), item.type, True)


def _stack(inputs: Sequence[Value], attrs: Attrs) -> list[TensorType]:
    shape = _held_shape(inputs[0])
    if shape and inputs[0].type.has_room:
        shape = (Symbol(), *shape[1:])
    return [TensorType(attrs["element_dtype"], shape)]


def _resource_gather(inputs: Sequence[Value], attrs: Attrs) -> list[TensorType]:
    table, indices, batch = _held_shape(inputs[0]), inputs[1].type.shape, attrs["batch_dims"]
    known = table is not None and indices is not None and batch >= 0
    return [TensorType(attrs["dtype"], (*indices, *table[batch + 1 :]) if known else None)]  # type: ignore[misc,index]


def _looked_up(inputs: Sequence[Value], recorded: TensorType) -> TensorType:
    """A value like the default for each key, if the recorded rank shows that keys are scalars."""
    keys, default = (x.type.shape for x in inputs[1:])
    if keys is None or default is None or recorded.shape is None:
        return recorded
    return recorded._replace(shape=refined(recorded.shape, (*keys, *default)))


def _segments(inputs: Sequence[Value], attrs: Attrs) -> list[TensorType]:
    """There are as many segments as the last id says, if the ids are a constant."""
    data, ids = inputs
    shape = data.type.shape
    is_known = ids.op == "Const" and ids.size
    count = int(ids.node.attrs["value"].read()[-1]) + 1 if is_known else Symbol()
    return [TensorType(data.dtype, shape and (count, *shape[1:]))]


def _element(inputs: Sequence[Value], attrs: Attrs) -> TensorType:
    stacked, holds = _held_shape(inputs[0]), inputs[0].type.holds
    return TensorType(attrs["element_dtype"], stacked[1:] if stacked else None, holds and holds.holds)


_OWN_RULES: Mapping[str, Callable[[Sequence[Value], Attrs], list[TensorType]]] = {
    "Identity": lambda x, a: [x[0].type],
    "IdentityN": lambda x, a: [value.type for value in x],
    "VarHandleOp": lambda x, a: [
        TensorType(RESOURCE, (), TensorType(a["dtype"], shape_from(a["shape"].dims)))
    ],
    "ReadVariableOp": lambda x, a: [TensorType(a["dtype"], _held_shape(x[0]))],
    "ResourceGather": _resource_gather,
    **{f"Segment{name}": _segments for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    "OptionalFromValue": lambda x, a: [
        TensorType(VARIANT, (), TensorType(OPTIONAL, (sum(v.nbytes for v in x),)))
    ],
    "TensorListReserve": _reserve,
    "EmptyTensorList": lambda x, a: [_reserve(x, a)[0]._replace(has_room=True)],
    "TensorListFromTensor": lambda x, a: [TensorType(VARIANT, (), x[0].type)],
    "TensorListSetItem": _set_item,
    "TensorListPushBack": _push,
    "TensorListPopBack": lambda x, a: [x[0].type._replace(has_room=True), _element(x, a)],
    "TensorListGetItem": lambda x, a: [_element(x, a)],
    "TensorListStack": _stack,
}
