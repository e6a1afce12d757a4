"""Speeds of the kinds of device."""

import math
from dataclasses import dataclass

MB = 10**6


@dataclass(frozen=True)
class Profile:
    """Times are in seconds, for float32; only their ratios matter."""

    name: str
    matrix_flop: float
    elementwise_flop: float
    cached_byte: float  # to read or write a tensor that is at most `cache_size`
    streamed_byte: float  # to read a larger one
    fresh_byte: float  # to write a larger one, which on a CPU means faulting in its pages
    packed_byte: float  # to lay out a matrix product's operand
    cache_size: int
    parallel_size: int  # an op on smaller tensors leaves much of the device idle
    launch: float
    worth_splitting: float  # the size above which tiles can be faster than the whole tensor
    alignment: int  # matrix units want tiles that are multiples of this
    shortest_row: int  # a last axis shorter than this wastes vector instructions
    has_half_products: bool  # if not, a half-precision product copies its tensors to float32
    fuses_columns: bool  # whether one lookup for several columns is faster than one for each


CPU = Profile(
    name="cpu",
    matrix_flop=1 / 120e9,
    elementwise_flop=0.025e-9,
    cached_byte=0.015e-9,
    streamed_byte=0.06e-9,
    fresh_byte=0.4e-9,
    packed_byte=0.08e-9,
    cache_size=8 * MB,
    parallel_size=3 * MB,
    launch=2e-6,
    worth_splitting=24 * MB,
    alignment=8,
    shortest_row=256,
    has_half_products=False,
    fuses_columns=False,
)
# For an H100. The matrix product is measured by scripts/measure_gpu.py, and the rest is from its data sheet.
GPU = Profile(
    name="gpu",
    matrix_flop=1 / 370e12,
    elementwise_flop=1 / 30e12,
    cached_byte=1 / 3e12,
    streamed_byte=1 / 3e12,
    fresh_byte=1 / 3e12,
    packed_byte=0,
    cache_size=2**62,
    parallel_size=16 * MB,
    launch=6e-6,
    worth_splitting=math.inf,
    alignment=128,
    shortest_row=0,
    has_half_products=True,
    fuses_columns=True,
)
PROFILES = {profile.name: profile for profile in (CPU, GPU)}
