"""Speeds and sizes of a CPU and of the listed cards."""

import math
from dataclasses import dataclass, replace

from tf_xopt.rules.exchanges import Cluster, Link

MB, GB, TERA = 10**6, 10**9, 10**12
Capability = tuple[int, int]  # a CUDA compute capability


@dataclass(frozen=True)
class Profile:
    """Times are in seconds, for float32; only their ratios matter."""

    name: str  # "cpu" or "gpu"
    matrix_flop: float  # with TF32, where there is that
    full_matrix_flop: float  # at float32's full precision
    elementwise_flop: float
    float64_matrix_slowdown: float  # against `full_matrix_flop`
    float64_elementwise_slowdown: float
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
    has_tf32: bool = False
    blas_workspace: int = 0  # the most bytes that XLA gives cuBLAS for one product
    memory: int | None = None  # None for a CPU, which has the host's
    card: str = ""
    capability: Capability | None = None

    @property
    def float64_matrix_flop(self) -> float:
        return self.full_matrix_flop * self.float64_matrix_slowdown


CPU = Profile(
    name="cpu",
    matrix_flop=1 / 120e9,
    full_matrix_flop=1 / 120e9,
    elementwise_flop=0.025e-9,
    float64_matrix_slowdown=2,
    float64_elementwise_slowdown=2,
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

_AMPERE, _HOPPER = (8, 0), (9, 0)
# Float64 runs at half of float32's rate on these, and at 1/32 or 1/64 on all others.
_WITH_FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
# The shares of a data sheet's peaks that are reached. The peak counts a multiply-add as two.
_MATRIX_SHARE, _ELEMENTWISE_SHARE, _BANDWIDTH_SHARE = 0.75, 0.45, 0.9


def _with_architecture(profile: Profile, capability: Capability) -> Profile:
    """Sets all that follows from the compute capability alone."""
    has_tf32, is_recent = capability >= _AMPERE, capability >= _HOPPER
    if capability in _WITH_FAST_FLOAT64:
        elementwise, matrix = 2, 1 if has_tf32 else 2  # from Ampere on, their tensor cores take float64
    else:
        elementwise = matrix = 64 if has_tf32 else 32
    return replace(
        profile,
        capability=capability,
        has_tf32=has_tf32,
        matrix_flop=profile.matrix_flop if has_tf32 else profile.full_matrix_flop,
        float64_matrix_slowdown=matrix,
        float64_elementwise_slowdown=elementwise,
        blas_workspace=(32 if is_recent else 4) * 2**20,
    )


def _data_sheet(
    card: str, capability: Capability, memory: int, bandwidth: float, float32: float, tf32: float = 0
) -> Profile:
    """Memory is in GB, bandwidth in GB/s, and the peaks in Tflop/s without sparsity."""
    byte = 1 / (_BANDWIDTH_SHARE * bandwidth * GB)
    profile = Profile(
        name="gpu",
        matrix_flop=1 / (_MATRIX_SHARE * (tf32 or float32) * TERA),
        full_matrix_flop=1 / (_MATRIX_SHARE * float32 * TERA),
        elementwise_flop=1 / (_ELEMENTWISE_SHARE * float32 * TERA),
        float64_matrix_slowdown=1,
        float64_elementwise_slowdown=1,
        cached_byte=byte,
        streamed_byte=byte,
        fresh_byte=byte,
        packed_byte=0,
        cache_size=2**62,
        parallel_size=16 * MB,
        launch=6e-6,
        worth_splitting=math.inf,
        alignment=128,
        shortest_row=0,
        has_half_products=True,
        fuses_columns=True,
        memory=memory * GB,
        card=card,
    )
    return _with_architecture(profile, capability)


# The SXM model. Its matrix product is measured by scripts/measure_gpu.py.
H100 = replace(_data_sheet("h100", (9, 0), 80, 3350, 67, tf32=495), matrix_flop=1 / 370e12)
CARDS = {
    profile.card: profile
    for profile in (
        H100,
        _data_sheet("a100", (8, 0), 40, 1555, 19.5, tf32=156),  # the smaller of its two models
        _data_sheet("l4", (8, 9), 24, 300, 30.3, tf32=60),
        _data_sheet("t4", (7, 5), 16, 320, 8.1),
        _data_sheet("rtx4090", (8, 9), 24, 1008, 82.6, tf32=82.6),
    )
}


# By kind of device: within a process, and between processes. The CPU's are measured over the loopback
# address. The GPU's are assumed: NVLink at 200 GB/s, and a network of 100 Gbit/s for each card.
LINKS = {
    "cpu": (Link(100e-6, 0.4e-9, 2**21), Link(600e-6, 1.5e-9, 2**21)),
    "gpu": (Link(10e-6, 1 / (200 * GB)), Link(10e-6, 1 / (12.5 * GB))),
}


def cluster_for(profile: Profile, replicas: int, workers: int) -> Cluster:
    """A ring is as fast as its slowest link."""
    return Cluster(replicas, workers, LINKS[profile.name][workers > 1])


def card_profile(model: str, capability: Capability | None, memory: int) -> Profile:
    """For a card that is present. Only its speeds are those of the most similar listed card."""

    def distance(listed: Profile) -> tuple[bool, int, bool]:
        ours, theirs = listed.capability or _HOPPER, capability or _HOPPER
        return (
            (ours in _WITH_FAST_FLOAT64) != (theirs in _WITH_FAST_FLOAT64),
            abs(10 * (ours[0] - theirs[0]) + ours[1] - theirs[1]),
            ("rtx" in listed.card) != ("rtx" in model.lower()),  # tells the cards of one architecture apart
        )

    nearest = replace(min(CARDS.values(), key=distance), card=model, memory=memory)
    if capability is None or capability == nearest.capability:  # only NVIDIA's cards have one
        return nearest
    return _with_architecture(nearest, capability)
