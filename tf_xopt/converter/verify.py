"""Runs a model and its converted form on the same inputs, and compares the results entry by entry.

An entry may be off by the tolerance times its own size. That asks too much of one that is small because its
terms cancel, or of a near tie. So it may also be off by as much as it moves in the original, when the
original's inputs and weights are each changed by up to the tolerance. No other entry's size plays a part.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tf_xopt.converter import sessions
from tf_xopt.converter.checks import Check, nodes_behind
from tf_xopt.converter.files import Model
from tf_xopt.errors import XoptWarning
from tf_xopt.graph import registry

_TOLERANCES = {
    tf.bfloat16: 3e-2,
    tf.float16: 4e-3,
    tf.float32: 1e-4,
    tf.complex64: 1e-4,
    tf.float64: 1e-10,
    tf.complex128: 1e-10,
}
_NOISY_PAIRS = 8
_UNKNOWN_SIZE = 3
# With one of these in a model, whole numbers may be meant exactly.
_EXACTING = (
    "Cast",
    "Equal",
    "NotEqual",
    "GreaterEqual",
    "LessEqual",
    "Greater",
    "Less",
    "Floor",
    "Ceil",
    "FloorMod",
    "FloorDiv",
    "Bucketize",
)
_ADVICE = "give real inputs with --samples=FILE"


class _CannotRun(ValueError):
    """The original fails, so nothing is known of the converted model."""


class _OutOfMemory(_CannotRun):
    pass


@dataclass
class _Output:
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
        return sessions.is_inexact(tf.as_dtype(self.want.dtype))

    @property
    def wrong(self) -> np.ndarray:
        return self.error > self.allowed

    def allow_for(self, noisy: np.ndarray) -> None:
        if noisy.shape == self.want.shape:
            moved = np.nan_to_num(_distance(self.want, noisy), posinf=0)
            self.allowed = np.maximum(self.allowed, self._rounding + moved)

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


def compare(checks: Sequence[Check], converted: Model, tolerance: float | None, unknown_dim: int) -> str:
    """A few lines on what was compared. A converted SavedModel must have been written to its `file`.

    Raises ValueError if the results differ, or if the models cannot be run. Where some signature has samples,
    one that has none and cannot take random inputs is left out with a warning.
    """
    has_samples = any(check.feeds is not None for check in checks)
    lines, outputs, sources = [], [], []
    for check in checks:
        try:
            compared, notes = _compare_at_some_size(check, converted, tolerance, unknown_dim or _UNKNOWN_SIZE)
        except _CannotRun as error:
            if not has_samples or check.feeds is not None:
                raise
            _warn(str(error))
            continue
        outputs += [(_largest(x.error), _largest(_sizes(x.want))) for x in compared if x.want.dtype != object]
        sources.append(check.source)
        is_named = len(checks) > 1 and has_samples
        lines += [f"  {check.signature or 'graph'}: {check.source}"] * is_named + notes
    difference, size = np.max([(0, 0), *outputs], axis=0)
    source = ", ".join(dict.fromkeys(sources))
    return "\n".join(
        [
            f"Verified on {source}: the largest difference is {difference:.3g}, in values up to {size:.3g}.",
            *lines,
        ]
    )


def _compare_at_some_size(
    check: Check, converted: Model, tolerance: float | None, unknown_size: int
) -> tuple[list[_Output], list[str]]:
    """Unknown sizes are as large as was planned for, or as the original has memory for."""
    size = unknown_size
    while True:
        try:
            with sessions.within_free_memory():
                feeds = check.random_feeds(size) if check.feeds is None else check.feeds
            outputs = _compare(check, converted, feeds, tolerance)
        except (_OutOfMemory, MemoryError):
            if check.has_free_sizes and size > 1:
                size = max(size // 4, 1)
                continue
            is_fixed = all(each.spec.shape.is_fully_defined() for each in check.required)
            raise _CannotRun(
                f"verifying {check.subject} runs the original, which needs more memory than is free; "
                f"{'use a larger machine' if is_fixed else 'give smaller --samples'}, or do not verify"
            ) from None
        note = f"  Unknown sizes were {size:,} in {check.subject}, to fit the original into memory."
        return outputs, [note] * (size != unknown_size)


def _compare(check: Check, converted: Model, feeds: sessions.Feeds, tolerance: float | None) -> list[_Output]:
    initial: dict[str, Any] = dict.fromkeys(sessions.initialisers(converted, check.index))

    def run(model: Model, noise: sessions.Noise | None = None) -> dict[str, np.ndarray]:
        return dict(
            zip(check.outputs, sessions.run(model, check.index, list(check.outputs), feeds, initial, noise))
        )

    def run_original(noise: sessions.Noise | None = None) -> dict[str, np.ndarray]:
        with sessions.within_free_memory():
            return run(check.original, noise)

    try:
        wanted = run_original()
    except tf.errors.ResourceExhaustedError:
        raise _OutOfMemory from None
    except (tf.errors.OpError, ValueError) as error:
        advice = f"; {_ADVICE}" * (check.feeds is None and bool(check.required))
        raise _CannotRun(
            f"{check.subject} cannot be run on {check.source} to verify it ({_cause(error)}){advice}"
        ) from None
    try:
        got = run(converted)
    except (tf.errors.OpError, ValueError) as error:
        raise ValueError(
            f"once converted, {check.subject} fails on {check.source}: {_cause(error)}"
        ) from None
    outputs = {}
    for tensor, name in check.outputs.items():
        where = f"the output {name!r} of {check.subject}"
        nodes = nodes_behind(check.original.graph_defs[check.index], tensor)
        a, b, is_drawn = wanted[tensor], got[tensor], any(map(_draws, nodes))
        if (a.dtype, a.shape) == (b.dtype, b.shape):
            output = _Output(
                where, a, b, nodes, _default_tolerance(a, nodes) if tolerance is None else tolerance
            )
            if not (is_drawn and output.wrong.any()):
                outputs[tensor] = output
                continue
        elif not is_drawn or (a.dtype, a.ndim) != (b.dtype, b.ndim):
            raise ValueError(
                f"on {check.source}, {where} is {b.dtype}{list(b.shape)}, and was {a.dtype}{list(a.shape)}"
            )
        _warn(f"{where} is drawn at random, so its values are not verified")
    _allow_for_conditioning(outputs, run_original)
    for output in outputs.values():
        if output.wrong.any():
            raise ValueError(f"on {check.source}, {output.name} differs {output.describe()}")
        if output.is_inexact and output.want.size and not np.isfinite(output.want).any():
            _warn(f"{output.name} has no finite entry on {check.source}, which verifies little; {_ADVICE}")
    return list(outputs.values())


def _allow_for_conditioning(
    outputs: dict[str, _Output], run: Callable[[sessions.Noise], dict[str, np.ndarray]]
) -> None:
    """Runs come in mirrored pairs, so that a near tie or a ReLU near zero falls both ways.

    Bounds only grow, so stopping once nothing is wrong changes no verdict.
    """
    for seed, sign in ((seed, sign) for seed in range(_NOISY_PAIRS) for sign in (1, -1)):
        doubtful = [x for x in outputs.values() if x.tolerance and np.isfinite(x.error[x.wrong]).any()]
        for tolerance in {output.tolerance for output in doubtful}:
            is_exacting = any(node.op in _EXACTING for output in doubtful for node in output.nodes)
            try:
                noisy = run(sessions.Noise(seed, sign * tolerance, is_exacting))
            except tf.errors.OpError:  # an input was at the edge of its range
                continue
            for tensor, output in outputs.items():
                if output.tolerance == tolerance:
                    output.allow_for(noisy[tensor])


def _default_tolerance(result: np.ndarray, nodes: Sequence[Any]) -> float:
    """That of the coarsest type on the way to a result."""
    types = {attr.type for node in nodes for attr in node.attr.values() if attr.type}
    types.add(tf.as_dtype(result.dtype).as_datatype_enum)
    return max(
        (tolerance for dtype, tolerance in _TOLERANCES.items() if dtype.as_datatype_enum in types), default=0
    )


def _draws(node: Any) -> bool:
    signature = registry.signature(node.op)
    return signature is not None and "seed2" in signature.defaults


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


def _largest(array: np.ndarray) -> float:
    return float(np.max(array, initial=0))


def _cause(error: Exception) -> str:
    """TensorFlow puts the stack that made a node around the reason, and the places in its source after it."""
    text = getattr(error, "message", str(error))
    text = re.split(r"\n\s*(?:\[\[|Original stack trace|=== Source Location)", text)[0]
    return ([line.strip() for line in text.splitlines() if line.strip()] or [type(error).__name__])[-1][:300]


def _warn(message: str) -> None:
    warnings.warn(f"tf_xopt: {message}", XoptWarning, stacklevel=1)
