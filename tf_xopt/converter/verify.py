"""Runs a model and its converted form on the same inputs, and compares the results entry by entry."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_xopt.converter import sessions
from tf_xopt.converter.checks import Check, nodes_behind
from tf_xopt.converter.files import Model
from tf_xopt.converter.tolerance import Output, allow_for_conditioning, default_tolerance
from tf_xopt.errors import XoptWarning
from tf_xopt.graph import registry

_UNKNOWN_SIZE = 3
_ADVICE = "give real inputs with --samples=FILE"


class _CannotRun(ValueError):
    """The original fails, so nothing is known of the converted model."""


class _OutOfMemory(_CannotRun):
    pass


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
        outputs += [x.largest for x in compared if x.want.dtype != object]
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
) -> tuple[list[Output], list[str]]:
    """Unknown sizes are as large as was planned for, or as the original has memory for."""
    size, are_equal = unknown_size, False
    while True:
        try:
            with sessions.within_free_memory():
                feeds = check.random_feeds(size, are_equal) if check.feeds is None else check.feeds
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
        except _CannotRun:
            if are_equal or not check.has_free_sizes:
                raise
            are_equal = True
            continue
        note = f"  Unknown sizes were {size:,} in {check.subject}, to fit the original into memory."
        return outputs, [note] * (size != unknown_size)


def _compare(check: Check, converted: Model, feeds: sessions.Feeds, tolerance: float | None) -> list[Output]:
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
            output = Output(
                where, a, b, nodes, default_tolerance(a, nodes) if tolerance is None else tolerance
            )
            if not (is_drawn and output.wrong.any()):
                outputs[tensor] = output
                continue
        elif not is_drawn or (a.dtype, a.ndim) != (b.dtype, b.ndim):
            raise ValueError(
                f"on {check.source}, {where} is {b.dtype}{list(b.shape)}, and was {a.dtype}{list(a.shape)}"
            )
        _warn(f"{where} is drawn at random, so its values are not verified")
    allow_for_conditioning(outputs, run_original)
    for output in outputs.values():
        if output.wrong.any():
            raise ValueError(f"on {check.source}, {output.name} differs {output.describe()}")
        if output.is_inexact and output.want.size and not np.isfinite(output.want).any():
            _warn(f"{output.name} has no finite entry on {check.source}, which verifies little; {_ADVICE}")
    return list(outputs.values())


def _draws(node: Any) -> bool:
    signature = registry.signature(node.op)
    return signature is not None and "seed2" in signature.defaults


def _cause(error: Exception) -> str:
    """TensorFlow puts the stack that made a node around the reason, and the places in its source after it."""
    text = getattr(error, "message", str(error))
    text = re.split(r"\n\s*(?:\[\[|Original stack trace|=== Source Location)", text)[0]
    return ([line.strip() for line in text.splitlines() if line.strip()] or [type(error).__name__])[-1][:300]


def _warn(message: str) -> None:
    warnings.warn(f"tf_xopt: {message}", XoptWarning, stacklevel=1)
