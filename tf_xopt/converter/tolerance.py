"""How far a converted model's result may be from the original's.

An entry may be off by the tolerance times its own size. That asks too much of one that is small because its
terms cancel, or of a near tie. So it may also be off by as much as it moves in the original, when the
original's inputs and weights are each changed by up to the tolerance. No other entry's size plays a part.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tf_xopt.converter import sessions
from tf_xopt.graph.ops import COMPARISONS
from tf_xopt.tf_internals import is_inexact

_TOLERANCES = {
    tf.bfloat16: 3e-2, tf.float16: 4e-3, tf.float32: 1e-4, tf.complex64: 1e-4,
    tf.float64: 1e-10, tf.complex128: 1e-10,
}  # fmt: skip
_NOISY_PAIRS = 8
# The noise is this much weaker than the tolerance, and a float's move is multiplied by it. That scales up the
# original's own rounding errors too, which are all there is to an entry that is zero in exact arithmetic.
_GAIN = 8
# With one of these in a model, whole numbers may be meant exactly.
_EXACTING = COMPARISONS | {"Cast", "Floor", "Ceil", "FloorMod", "FloorDiv", "Bucketize"}


@dataclass
class Output:
    """One result of both models."""

    name: str
    want: np.ndarray
    got: np.ndarray
    nodes: Sequence[Any]  # that it comes from, in the original
    tolerance: float
    error: np.ndarray = field(init=False)
    allowed: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.error = _distance(self.want, self.got)
        self._rounding = self.tolerance * _sizes(self.want) * self.is_inexact
        self.allowed = self._rounding

    @property
    def is_inexact(self) -> bool:
        return is_inexact(tf.as_dtype(self.want.dtype))

    @property
    def wrong(self) -> np.ndarray:
        return self.error > self.allowed

    @property
    def largest(self) -> tuple[float, float]:
        """Of the differences, and of the finite values."""
        return np.max(self.error, initial=0), np.max(_sizes(self.want), initial=0)

    def allow_for(self, noisy: np.ndarray) -> None:
        if noisy.shape == self.want.shape:
            moved = np.nan_to_num(_distance(self.want, noisy), posinf=0)
            self.allowed = np.maximum(
                self.allowed, self._rounding + moved * (_GAIN if self.is_inexact else 1)
            )

    def describe(self) -> str:
        at = np.unravel_index(np.argmax(np.where(self.wrong, self.error, -1)), self.want.shape)
        place = f"at {list(map(int, at))} " * bool(at)
        want, got = (repr(x[at])[:60] if x.dtype == object else str(x[at]) for x in (self.want, self.got))
        text = f"in {self.wrong.sum():,} of {self.wrong.size:,} entries: {place}it is {got}, and was {want}"
        if any(re.match("Stateless.*(Random|Normal|Multinomial|Shuffle)", node.op) for node in self.nodes):
            return f"{text}. It comes from a stateless draw, whose bits depend on --jit_compile"
        if self.is_inexact and np.isfinite(self.error[at]):
            return f"{text}, which is beyond --tolerance={self.tolerance:g}"
        return text


def allow_for_conditioning(
    outputs: dict[str, Output], run: Callable[[sessions.Noise], dict[str, np.ndarray]]
) -> None:
    """Runs come in mirrored pairs, so that a near tie or a ReLU near zero falls both ways.

    Bounds only grow, so stopping once nothing is wrong changes no verdict.
    """
    for seed, sign in ((seed, sign) for seed in range(_NOISY_PAIRS) for sign in (1, -1)):
        doubtful = [x for x in outputs.values() if x.tolerance and np.isfinite(x.error[x.wrong]).any()]
        for tolerance in {output.tolerance for output in doubtful}:
            is_exacting = any(node.op in _EXACTING for output in doubtful for node in output.nodes)
            try:
                noisy = run(sessions.Noise(seed, sign * tolerance / _GAIN, is_exacting))
            except tf.errors.OpError:  # an input was at the edge of its range
                continue
            for tensor, output in outputs.items():
                if output.tolerance == tolerance:
                    output.allow_for(noisy[tensor])


def default_tolerance(result: np.ndarray, nodes: Sequence[Any]) -> float:
    """That of the coarsest type on the way to a result."""
    types = {attr.type for node in nodes for attr in node.attr.values() if attr.type}
    types.add(tf.as_dtype(result.dtype).as_datatype_enum)
    return max(
        (tolerance for dtype, tolerance in _TOLERANCES.items() if dtype.as_datatype_enum in types), default=0
    )


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """1 between unequal strings, and infinite where only one side is NaN, or an infinity of that sign."""
    if a.dtype == object:
        return np.asarray(a != b, float)
    if a.dtype.kind in "biu":  # a float would drop the last digits of a hash
        return np.asarray(
            np.subtract(np.maximum(a, b), np.minimum(a, b), dtype=np.uint64, casting="unsafe"), float
        )
    a, b = (x.astype(complex if x.dtype.kind == "c" else float) for x in (a, b))
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gaps)


def _sizes(array: np.ndarray) -> np.ndarray:
    """0 for what is no finite number."""
    if array.dtype == object:
        return np.zeros(array.shape)
    return np.nan_to_num(np.abs(array.astype(complex if array.dtype.kind == "c" else float)), posinf=0)
