"""The holes that glibc leaves between blocks. They stay resident, so they count towards a limit on a CPU.

It cannot fit an aligned block into the hole that an equal one left, so such blocks pin hole after hole.
How many differs from run to run: these are estimates, which a back end's margin completes.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable

MAPPED_AFRESH = 2**25  # from this size on, a block goes back to the system
LEAST_BLOCK = 2**21  # the holes of a library's smaller blocks do not add up

_LEAST_TENSOR = 2**17  # with smaller ones the waste stays within two megabytes
_HOLES_OF_A_GRAPH, _HOLES_OF_A_LOOP, _HOLES_OF_SMALL_TILES, _HOLES_OF_COPIES = 8, 32, 24, 4
_HOLES_WITHOUT_LISTS = 16
_ALWAYS_REUSED, _HOLES_OF_A_LIBRARY, _MOST_OF_A_LIBRARY = 2**16, 2, 3 * 10**6
_MANY_BLOCKS, _HOLES_OF_MANY = 8, 3


def of_tensors(sizes: Iterable[int]) -> int:
    """Each is made once. One that is mapped afresh leaves no hole. A second may be the list of its tiles."""
    largest = heapq.nlargest(_HOLES_OF_A_GRAPH, sizes)
    largest = largest[1:] if largest and largest[0] >= MAPPED_AFRESH else largest
    return sum(min(size, MAPPED_AFRESH) for size in largest if size > _LEAST_TENSOR) // 2


def of_loop(size: float, trips: float) -> int:
    """Each trip makes a tensor of this size."""
    return int(min(trips, _HOLES_OF_A_LOOP) * size) if _LEAST_TENSOR < size < MAPPED_AFRESH else 0


def of_users_loop(size: float, trips: float, has_lists: bool) -> int:
    """A closer estimate, as the loop's state cannot be made smaller. A list's items pin more holes."""
    return of_loop(size, min(trips, 2 * math.sqrt(trips), math.inf if has_lists else _HOLES_WITHOUT_LISTS))


def of_small_tiles(sizes: Iterable[int]) -> int:
    """Each trip makes tensors of these sizes. Those that are too small for `of_loop` leave fewer holes."""
    largest = max((size for size in sizes if size <= _LEAST_TENSOR), default=0)
    return _HOLES_OF_SMALL_TILES * max(0, largest - _ALWAYS_REUSED)


def of_copies(sizes: Iterable[int]) -> int:
    """On each trip, ops take blocks of these sizes, and give them back before they end."""
    largest = max((size for size in sizes if size < MAPPED_AFRESH), default=0)
    return _HOLES_OF_COPIES * max(0, largest - _ALWAYS_REUSED)


def largest_tile(most_waste: float) -> float:
    """Smaller tiles mean more trips, so they leave as many holes as any loop can."""
    return max(most_waste / _HOLES_OF_A_LOOP, _LEAST_TENSOR)


def of_library(taken: int) -> int:
    """A library's blocks leave a hole or two, which only a small limit's margin does not cover."""
    return min(_HOLES_OF_A_LIBRARY * max(0, taken - _ALWAYS_REUSED), _MOST_OF_A_LIBRARY)


def of_large_blocks(sizes: Iterable[int], is_any_mapped: bool) -> int:
    """Beyond the largest. Each thread's heap keeps what it gets back: four blocks in a ResNet50's step.

    A block that is mapped afresh does not reuse the one that another left.
    """
    kept = heapq.nlargest(_MANY_BLOCKS, (size for size in sizes if LEAST_BLOCK <= size < MAPPED_AFRESH))
    if len(kept) == _MANY_BLOCKS:
        return _HOLES_OF_MANY * kept[-1]
    return kept[0] if kept and is_any_mapped else 0


def of_packed_operands(sizes: Iterable[int]) -> int:
    """Beyond the largest. No product's block may fit the hole that another's left."""
    kept = heapq.nlargest(_MANY_BLOCKS, (size for size in sizes if size >= LEAST_BLOCK))
    return sum(size for size in kept[1:] if size < MAPPED_AFRESH)
