"""Keeps the intermediates of a reassociated product in range, by exact scaling with powers of two.

In A(Bv), Bv can overflow or underflow where AB did not. So a small tensor whose entries are all large,
or all tiny, is moved towards 1 before it is multiplied, and its exponent is applied to the result.
No entry is moved across 1. Each term of the product then lies between its unscaled value and an entry
of the other operand, so scaling never takes out of range what was in range without it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Value
from tf_xopt.graph.ops import Builder
from tf_xopt.graph.types import FLOAT32, FLOAT64, INT32, INT64, DType


class Scaled(NamedTuple):
    """value · 2^exponent."""

    value: Value
    exponent: Value | None = None  # an integer scalar


class _Format(NamedTuple):
    real: DType
    integer: DType  # of the same width
    fraction_bits: int
    bias: int


def _format(dtype: DType) -> _Format:
    is_single = dtype in ("float32", "complex64")
    return _Format(FLOAT32, INT32, 23, 127) if is_single else _Format(FLOAT64, INT64, 52, 1023)


def exponent_type(dtype: DType) -> DType:
    return _format(dtype).integer


def near_one(builder: Builder, x: Scaled) -> Scaled:
    """The same tensor, with the exponent that brings its nonzero entries nearest to [1/size, 1].

    Tiny entries stop short of 1, so that a sum of products is no larger than the other operand.
    """
    form, value = _format(x.value.dtype), x.value
    sizes = builder.fold("Maximum", (builder.map("Abs", part) for part in builder.parts(value)))
    counts = builder.map("Greater", sizes, 0)  # false for NaN too

    def exponent_of(op: str, neutral: float, offset: int) -> Value:
        size = builder.reduce(op, builder.select(counts, sizes, neutral), range(value.rank))
        biased = builder.map("RightShift", builder.bitcast(size, form.integer), form.fraction_bits)
        exponent = builder.plus(biased, offset - form.bias)
        return builder.map("AddV2", exponent, x.exponent) if x.exponent else exponent

    excess = builder.map("Maximum", exponent_of("Min", np.inf, 0), 0)
    shortfall = builder.map("Minimum", exponent_of("Max", 0, planned(value.size).bit_length() + 1), 0)
    exponent = builder.map("AddV2", excess, shortfall)
    shift = builder.map("Sub", x.exponent or 0, exponent)
    return Scaled(unscaled(builder, Scaled(value, shift)), exponent)


def unscaled(builder: Builder, x: Scaled) -> Value:
    """Applies the exponent in two halves, as the whole power of two need not be a finite number."""
    if x.exponent is None:
        return x.value
    form, value = _format(x.value.dtype), x.value
    if value.dtype.is_complex:  # a complex division squares its divisor
        parts = [unscaled(builder, Scaled(part, x.exponent)) for part in builder.parts(value)]
        return builder.op("Complex", *parts, Tout=value.dtype)
    most = 2 * (form.bias - 1)
    exponent = builder.clip(x.exponent, -most, most)
    half = builder.map("RightShift", exponent, 1)
    for part in (half, builder.map("Sub", exponent, half)):
        bits = builder.map("LeftShift", builder.map("Sub", form.bias, part), form.fraction_bits)
        value = builder.map("RealDiv", value, builder.bitcast(bits, form.real))
        value = builder.rounded(value)  # or XLA and Grappler would multiply the two divisors together
    return value


def product_exponent(builder: Builder, a: Value | None, b: Value | None) -> Value | None:
    return builder.map("AddV2", a, b) if a and b else a or b
