"""Stateless random numbers. Philox makes each block of bits from a counter, so a tile can start anywhere."""

from collections.abc import Sequence

from tf_xopt.graph.extents import has_extents, number, size_of
from tf_xopt.graph.ir import Node, Value
from tf_xopt.graph.types import INT64, UINT64, TensorType
from tf_xopt.rules.rule import Kind, Rule, Tile, axes, describes

_PHILOX = ([1], [3])  # by name, and as the automatic choice on CPU and GPU
# Values from one count, for the types that both back ends draw in order.
_PER_COUNT = {"float32": 4, "float64": 2}


@describes("StatelessRandomUniformV2", "the first axis longer than 1, for Philox in float32 or float64")
def _uniform(node: Node) -> Rule | None:
    result = node.output
    major = next((axis for axis, n in enumerate(result.shape) if n > 1), None)
    if major is None or result.dtype not in _PER_COUNT or node.inputs[3].ints() not in _PHILOX:
        return None
    per_count, row = _PER_COUNT[result.dtype], size_of(result.shape[major + 1 :])
    if has_extents(result.shape) and row % per_count:
        return None

    def rebuild(tile: Tile) -> Value | Sequence[Value]:
        builder, cut, (_, key, counter, algorithm) = tile.builder, tile.cut(major), tile.operands
        if cut is None or cut.start is None:
            return tile.apply()
        offset = builder.times(builder.cast(cut.start, INT64), row)
        low, high = (builder.slice_axis(counter, 0, word, 1) for word in (0, 1))
        moved = builder.map("AddV2", low, builder.cast(builder.map("FloorDiv", offset, per_count), UINT64))
        carried = builder.map("AddV2", high, builder.cast(builder.map("Less", moved, low), UINT64))
        counter = builder.concat([moved, carried], 0)
        # TensorFlow would fold a first tile whose operands are constant, with other numbers than XLA's.
        source = [key, builder.fenced(counter) if builder.is_compiled else counter, algorithm]
        if row % per_count == 0:
            return tile.apply([builder.ints(tile.shape()), *source])
        # The tile starts within a block: draw from the block's start, and trim.
        size = number(cut.size * row)
        padded = TensorType(result.dtype, ((size // per_count + 2) * per_count,))
        draws = builder.add(node.op, [builder.ints([padded.size]), *source], [padded], **node.attrs).output
        skipped = builder.map("FloorMod", offset, per_count)
        return builder.reshape(builder.slice_axis(draws, 0, skipped, size), tile.shape())

    labels = axes(result, [axis for axis in range(result.rank) if axis != major])
    return Rule(
        Kind.OTHER,
        [],
        [labels],
        result.size,
        200,
        rebuild=rebuild,
        needs_runs=True,
        tile_scratch=row % per_count > 0,
    )
