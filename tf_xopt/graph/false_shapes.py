"""Ops for which TensorFlow's shape function gives a shape that the kernel's result does not have."""

from collections.abc import Callable, Mapping, Sequence

from tf_xopt.graph.extents import Symbol
from tf_xopt.graph.ir import Value
from tf_xopt.graph.types import Shape, known_dims

Shapes = list[Shape | None]


def _has_numbers(value: Value) -> bool:
    dims = known_dims(value.type.shape)
    return dims is not None and None not in dims


def _diagonal_matrix(inputs: Sequence[Value], shapes: Shapes) -> Shapes:
    """It adds the diagonal's offset to the -1 that stands for an unknown length."""
    [shape], offsets = shapes, inputs[1].ints()
    is_right = shape is None or _has_numbers(inputs[0]) or (offsets and not any(offsets))
    return shapes if is_right else [(*shape[:-2], Symbol(), Symbol())]  # type: ignore[index]


def _volume_patches(inputs: Sequence[Value], shapes: Shapes) -> Shapes:
    """It leaves an axis out if a size is unknown."""
    [shape] = shapes
    return [(*shape[:-1], Symbol(), shape[-1]) if shape and len(shape) == 4 else shape]


def _fractional_pool(inputs: Sequence[Value], shapes: Shapes) -> Shapes:
    """Its lists of boundaries are one too short."""
    return [shapes[0], (Symbol(),), (Symbol(),)]


CORRECTIONS: Mapping[str, Callable[[Sequence[Value], Shapes], Shapes]] = {
    "MatrixDiagV2": _diagonal_matrix,
    "MatrixDiagV3": _diagonal_matrix,
    "ExtractVolumePatches": _volume_patches,
    "FractionalMaxPool": _fractional_pool,
    "FractionalAvgPool": _fractional_pool,
}


def bears_out(shape: Shape | None, claim: Shape | None) -> bool:
    """Whether all that the claim says is known to be true."""
    dims, claimed = known_dims(shape), known_dims(claim)
    if dims is None or claimed is None:
        return claimed is None
    return len(dims) == len(claimed) and all(c in (None, d) for d, c in zip(dims, claimed))
