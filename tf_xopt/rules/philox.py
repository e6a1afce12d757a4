"""Parts of a stateless draw. Philox makes each 128-bit block from a counter, so a part can start anywhere.

One run of consecutive elements is the op itself, with its counter moved on. Several runs at once are the
generator written out in integer ops, which XLA fuses as it does its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from tf_xopt.graph.extents import Size, derived, planned
from tf_xopt.graph.ir import Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import FLOAT32, INT64, UINT64, DType, TensorType

# Marks the op that puts the words of each block side by side.
JOINS_WORDS = "_xopt_joins_words"

_UINT16, _UINT32, _FLOAT16 = DType("uint16"), DType("uint32"), DType("float16")
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def per_block(dtype: DType) -> int:
    """How many values a block gives. One of half precision takes a whole 32-bit word."""
    return 2 if dtype.size == 8 else 4


def blocks_for(length: Size, dtype: DType) -> Size:
    """Enough to hold a run of this length, wherever in a block it starts."""
    count = per_block(dtype)
    if isinstance(length, int):
        return (length + 2 * count - 2) // count
    whole = derived(planned(length) // count, "FloorDiv", length, count)
    return derived(whole.planned + 2, "AddV2", whole, 2)


def advanced(builder: Builder, counter: Value, blocks: Value) -> list[Value]:
    """The low and high halves of a 128-bit counter, moved on by each of `blocks`, which may be negative."""
    low, high = _scalars(builder, counter, 2)
    moved = builder.map("AddV2", low, builder.cast(blocks, UINT64))
    carry = builder.map(
        "AddV2", builder.cast(builder.map("Less", moved, low), INT64), builder.map("RightShift", blocks, 63)
    )
    return [moved, builder.map("AddV2", high, builder.cast(carry, UINT64))]


def uniform_runs(
    builder: Builder, key: Value, counter: Value, starts: Value, length: Size, dtype: DType, is_aligned: bool
) -> Value:
    """XLA's uniform draw, as a row of `length` elements from each of `starts`.

    `is_aligned` says that each run is a number of whole blocks.
    """
    count, rows = per_block(dtype), starts.size
    starts = builder.reshape(starts, (rows, 1))
    width = length // count if is_aligned else blocks_for(length, dtype)
    blocks = builder.map("AddV2", builder.map("FloorDiv", starts, count), builder.iota(width, INT64))
    words = _block(builder, key, advanced(builder, counter, blocks))
    if count == 2:
        words = [_joined(builder, *words[:2]), _joined(builder, *words[2:])]
    type = TensorType(words[0].dtype, (rows, width, count))
    joined = builder.add("Pack", words, [type], axis=2, **{JOINS_WORDS: True}).output
    bits = builder.reshape(joined, (rows, width * count))
    if not is_aligned:
        bits = trimmed(builder, bits, starts, length, count)
    return _unit_interval(builder, bits, dtype)


def trimmed(builder: Builder, blocks: Value, starts: Value, length: Size, count: int) -> Value:
    """The runs from `starts`, out of their blocks along the last axis. A loop can cut these slices."""
    axis, skipped = blocks.rank - 1, builder.map("FloorMod", starts, count)
    runs = builder.slice_axis(blocks, axis, 0, length)
    for shift in range(1, count):
        shifted = builder.slice_axis(blocks, axis, shift, length)
        runs = builder.select(builder.map("Equal", skipped, shift), shifted, runs)
    return runs


def truncated_to(builder: Builder, x: Value, dtype: DType) -> Value:
    """XLA draws bfloat16 as float32, and drops the low bits without rounding."""
    if x.dtype == dtype:
        return x
    kept = builder.map("BitwiseAnd", builder.bitcast(x, _UINT32), 0xFFFF0000)
    return builder.cast(builder.bitcast(kept, FLOAT32), dtype)


def drawn_as(dtype: DType) -> DType:
    """The type in which XLA computes a draw."""
    return FLOAT32 if dtype == "bfloat16" else dtype


def _block(builder: Builder, key: Value, counter: Sequence[Value]) -> list[Value]:
    """Its four 32-bit words."""
    words = [word for half in counter for word in _halves(builder, half)]
    keys = _halves(builder, *_scalars(builder, key, 1))
    for done in range(_ROUNDS):
        (low_0, high_0), (low_2, high_2) = (
            _halves(builder, builder.map("Mul", builder.cast(word, UINT64), multiplier))
            for word, multiplier in zip(words[::2], _MULTIPLIERS)
        )
        first, second = (builder.plus(part, done * step % 2**32) for part, step in zip(keys, _KEY_STEPS))
        words = [
            builder.fold("BitwiseXor", [high_2, words[1], first]),
            low_2,
            builder.fold("BitwiseXor", [high_0, words[3], second]),
            low_0,
        ]
    return words


def _unit_interval(builder: Builder, bits: Value, dtype: DType) -> Value:
    """XLA fills the mantissa from a word's high bits, and that of float16 from its low bits."""
    if dtype == _FLOAT16:
        mantissa = builder.map("BitwiseAnd", builder.cast(bits, _UINT16), 0x3FF)
        return builder.map("Sub", builder.bitcast(builder.map("BitwiseOr", mantissa, 0x3C00), dtype), 1)
    digits = 52 if dtype.size == 8 else 23
    whole = builder.cast(builder.map("RightShift", bits, 8 * bits.dtype.size - digits), drawn_as(dtype))
    return truncated_to(builder, builder.times(whole, 2.0**-digits), dtype)


def _scalars(builder: Builder, vector: Value, count: int) -> list[Value]:
    return [builder.reshape(builder.slice_axis(vector, 0, place, 1), ()) for place in range(count)]


def _halves(builder: Builder, wide: Value) -> list[Value]:
    return [builder.cast(wide, _UINT32), builder.cast(builder.map("RightShift", wide, 32), _UINT32)]


def _joined(builder: Builder, low: Value, high: Value) -> Value:
    shifted = builder.map("LeftShift", builder.cast(high, UINT64), 32)
    return builder.map("BitwiseOr", builder.cast(low, UINT64), shifted)
