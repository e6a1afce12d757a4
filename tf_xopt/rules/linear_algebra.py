"""Factorisations, solves, diagonals and bands."""

from collections.abc import Sequence

from tf_xopt.graph.extents import Size, planned
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import INT64
from tf_xopt.rules import traits
from tf_xopt.rules.bounds import zeros_or_error
from tf_xopt.rules.regions import Shift
from tf_xopt.rules.rule import Kind, Rule, Tile, axes, broadcast_labels, describes

DIAGONAL_PARTS = ("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
DIAGONAL_MATRICES = ("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
# Arithmetic for an n x n matrix, in units of n³.
_FACTORISATIONS = {
    "Cholesky": 1 / 3, "Lu": 2 / 3, "MatrixDeterminant": 2 / 3, "LogMatrixDeterminant": 2 / 3, "Qr": 4 / 3,
    "MatrixInverse": 2, "SelfAdjointEigV2": 9, "Svd": 13, "MatrixSquareRoot": 28,
}  # fmt: skip
FACTORISATIONS = frozenset(_FACTORISATIONS)
SOLVES = frozenset(["MatrixTriangularSolve", "MatrixSolve"])
_FOURIER_TRANSFORMS = "FFT IFFT RFFT IRFFT FFT2D IFFT2D RFFT2D IRFFT2D"


def _square_bytes(node: Node) -> int:
    """Of a square matrix on the longer side of each of the operand's."""
    x = node.inputs[0]
    sides = [planned(n) for n in x.shape[-2:]] if x.is_static else [1]
    return x.nbytes * max(sides) // max(1, min(sides))


def _broadcast_matrix_bytes(node: Node) -> int:
    """XLA gives each member of a solve's batch its own copy of a matrix that they share."""
    matrix, result = node.inputs[0], node.output
    if not (matrix.is_static and result.is_static and result.size):
        return matrix.nbytes
    return result.nbytes * planned(matrix.shape[-1]) // planned(result.shape[-1])


def awkward_transform_bytes(node: Node) -> int:
    """Its largest tensor, if a length has a prime factor above 7. Such a transform is run as a longer one."""
    signal = node.output if node.op.startswith("IRFFT") else node.inputs[0]
    rank = int(node.op[-2]) if node.op[-2].isdecimal() else 1
    lengths = signal.shape[-rank:] if signal.is_static else ()
    if node.op.startswith("RFFT"):
        lengths = tuple(node.inputs[1].ints() or lengths)
    is_smooth = all(
        isinstance(n, int) and (2 * 3 * 5 * 7) ** n.bit_length() % max(n, 1) == 0 for n in lengths
    )
    return 0 if is_smooth else traits.largest_tensor(node)


traits.FOURIER.declare(f"{_FOURIER_TRANSFORMS} FFT3D IFFT3D RFFT3D IRFFT3D")
traits.scratch_grows_with(traits.FOURIER, awkward_transform_bytes)
traits.scratch_grows_with("Qr Svd", _square_bytes)
traits.scratch_grows_with(SOLVES, _broadcast_matrix_bytes)


def is_main_diagonal(node: Node, position: int = 1) -> bool:
    """Whether the op's diagonal offset, if it takes one at this position, is zero."""
    return len(node.inputs) <= position or node.inputs[position].ints() in ([0], [0, 0])


@describes(FACTORISATIONS, "batch axes", traits.MATRIX_KERNEL)
def _factorisation(node: Node) -> Rule | None:
    x = node.inputs[0]
    batch = x.rank - 2
    # A factor that was not asked for is an empty stand-in without the batch axes.
    if any(value.shape[:batch] != x.shape[:batch] for value in node.outputs):
        return None
    results = [axes(value, range(batch, value.rank)) for value in node.outputs]
    flops = int(_FACTORISATIONS[node.op] * planned(x.size * min(x.shape[-2:])))
    return Rule(Kind.OTHER, [axes(x, [-2, -1])], results, flops)


@describes(SOLVES, "batch axes and right-hand sides", traits.MATRIX_KERNEL)
def _solve(node: Node) -> Rule:
    result = node.output
    matrix, sides = (broadcast_labels(value.shape[:-2], result.shape[:-2]) for value in node.inputs)
    n, size, matrix_size = map(planned, (result.shape[-2], result.size, node.inputs[0].size))
    flops = n * (size if node.op == "MatrixTriangularSolve" else 2 * size + matrix_size)
    return Rule(
        Kind.OTHER, [(*matrix, None, None), (*sides, None, result.rank - 1)], [axes(result, [-2])], flops
    )


@describes(_FOURIER_TRANSFORMS, "batch axes")
def _fourier(node: Node) -> Rule:
    labels = axes(node.output, [-2, -1] if node.op.endswith("2D") else [-1])
    return Rule(
        Kind.OTHER, [labels], [labels], 5 * node.output.size * planned(node.output.shape[-1]).bit_length(), 4
    )


def _cuts_the_matrix(tile: Tile) -> bool:
    return bool(tile.cut(-2) or tile.cut(-1))


def _with_diagonal(tile: Tile, diagonal: Value, elsewhere: Value | float, is_by_row: bool = True) -> Value:
    builder = tile.builder
    shape = (*diagonal.shape, 1) if is_by_row else (*diagonal.shape[:-1], 1, diagonal.shape[-1])
    on_diagonal = builder.map("Equal", tile.positions(-2), tile.positions(-1))
    return builder.select(on_diagonal, builder.reshape(diagonal, shape), elsewhere)


@describes(DIAGONAL_PARTS, "any axis, for the main diagonal")
def _diagonal_part(node: Node) -> Rule | None:
    if not is_main_diagonal(node):
        return None
    result, (rows, columns) = axes(node.output), node.inputs[0].shape[-2:]
    maps = {} if rows == columns else {(0, node.output.rank - 1): Shift(0)}
    return Rule(Kind.MOVE, [(*result, result[-1])], [result], index_maps=maps)


@describes("DiagPart", "any axis")
def _tensor_diagonal_part(node: Node) -> Rule:
    return Rule(Kind.MOVE, [axes(node.output) * 2], [axes(node.output)])


@describes(DIAGONAL_MATRICES, "any axis, for the main diagonal of a square matrix")
def _diagonal_matrix(node: Node) -> Rule | None:
    diagonal = node.inputs[0]
    if not is_main_diagonal(node) or node.output.shape != (*diagonal.shape, diagonal.shape[-1]):
        return None

    def rebuild(tile: Tile) -> Value | Sequence[Value]:
        if not _cuts_the_matrix(tile):
            return tile.apply()
        return _with_diagonal(tile, tile.operands[0], tile.operands[4] if len(tile.operands) > 4 else 0)

    return Rule(Kind.MOVE, [axes(diagonal)], [axes(node.output)], rebuild=rebuild)


@describes("MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3", "any axis, for the main diagonal")
def _set_diagonal(node: Node) -> Rule | None:
    x, diagonal = node.inputs[:2]
    if not is_main_diagonal(node, 2):
        return None
    labels, is_by_row = axes(x), x.shape[-2] == diagonal.shape[-1]

    def rebuild(tile: Tile) -> Value | Sequence[Value]:
        if not _cuts_the_matrix(tile):
            return tile.apply()
        return _with_diagonal(tile, tile.operands[1], tile.operands[0], is_by_row)

    along = (*labels[:-2], labels[-2 if is_by_row else -1])
    return Rule(Kind.MOVE, [labels, along], [labels], rebuild=rebuild)


def _within(builder: Builder, width: Value, a: Value, b: Value, extent: Size) -> Value:
    """a - b <= width, for positions `a` on an axis of this extent. A negative width has no limit."""
    width, most = builder.cast(width, INT64), builder.constant(extent, INT64)
    is_valid = builder.map("LessEqual", width, most)
    if not builder.is_compiled and not is_valid.contents:
        width = builder.map(
            "AddV2", width, zeros_or_error(builder, width, is_valid, "band wider than matrix")
        )
    reach = builder.select(builder.map("Less", width, 0), most, builder.map("Minimum", width, most))
    return builder.map("LessEqual", builder.map("Sub", a, builder.cast(reach, a.dtype)), b)


@describes("MatrixBandPart", "any axis")
def _band_part(node: Node) -> Rule | None:
    if node.output.rank < 2:  # only the kernel rejects that
        return None

    def rebuild(tile: Tile) -> Value | Sequence[Value]:
        if not _cuts_the_matrix(tile):
            return tile.apply()
        builder, (x, below, above) = tile.builder, tile.operands
        rows, columns = tile.positions(-2), tile.positions(-1)
        height, length = node.output.shape[-2:]
        inside = [
            _within(builder, below, rows, columns, height),
            _within(builder, above, columns, rows, length),
        ]
        return builder.select(builder.fold("LogicalAnd", inside), x, 0)

    return Rule(Kind.MOVE, [axes(node.output)], [axes(node.output)], rebuild=rebuild)
