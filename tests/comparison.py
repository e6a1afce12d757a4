"""Compares results entry by entry. No entry's bound depends on the size of another."""

import numpy as np
import tensorflow as tf
from rounding import Reference

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "complex64": 2e-5}
NOISY_RUNS = 8
DEVIATIONS = 8  # a bound, in root mean squares of the noisy runs' distances from the reference


def assert_close(got, want, tolerance=None, source=None, is_compiled=False):
    """Each float is within `tolerance` times its wanted value, with NaN and infinities in the same places.

    That asks too much of an entry that is small because its terms cancel. Given `source`, a traceable
    function of no arguments that computes `want`, an entry may instead be as far off as rounding explains.
    """
    tf.nest.assert_same_structure(got, want)
    pairs = list(zip(tf.nest.flatten(got, True), tf.nest.flatten(want, True)))
    assert [a is None for a, _ in pairs] == [b is None for _, b in pairs]
    results = [_Result(np.asarray(a), np.asarray(b), tolerance) for a, b in pairs if b is not None]
    if source is not None and any(result.wrong.any() for result in results):
        _allow_rounding(results, Reference(source, is_compiled))
    for index, result in enumerate(results):
        if result.wrong.any():
            advice = "" if source else " If its terms cancel, use assert_computes."
            raise AssertionError(f"Result {index}: {result.describe()}{advice}")


def assert_computes(got, fn, *args):
    """`got` is what `fn(*args)` gives, up to rounding. `fn` runs eagerly, and may then be traced."""
    tensors = [tf.constant(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    assert_close(got, fn(*tensors), source=lambda: fn(*tensors))


def _allow_rounding(results, reference):
    """Bounds only grow with each run, so stopping early changes no verdict."""
    assert [value.shape for value in reference.values] == [result.want.shape for result in results]
    for seed in range(NOISY_RUNS):
        for result, exact, noisy in zip(results, reference.values, reference.with_noise(seed)):
            if result.wrong.any():
                result.widen_bound(exact, noisy)
        if not any(result.wrong.any() for result in results):
            return


class _Result:
    """One array beside the wanted one, and which of its entries are still out of bounds."""

    @np.errstate(all="ignore")
    def __init__(self, got, want, tolerance):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        self.got, self.want, self.exact = got, want, None
        self.rounding = self.bound = np.zeros(want.shape)
        if want.dtype.kind in "iubOSU":
            self.wrong = np.asarray(got != want)
            return
        share = TOLERANCES.get(want.dtype.name, 1e-12) if tolerance is None else tolerance
        got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, want))
        self.got, self.want = got, want
        self.bound = np.where(np.isfinite(want), share * np.abs(want), 0)
        is_same = (got == want) | (np.isnan(got) & np.isnan(want))
        self.wrong = ~(is_same | (np.abs(got - want) <= self.bound))

    @np.errstate(all="ignore")
    def widen_bound(self, exact, noisy):
        if self.want.dtype.kind not in "fc":
            return
        distance = np.nan_to_num(np.abs(noisy - exact), nan=0, posinf=0)
        self.exact, self.rounding = exact, np.hypot(self.rounding, DEVIATIONS * distance / NOISY_RUNS**0.5)
        # Stock's own error counts only as far as rounding explains it. Otherwise a reference that had drawn
        # other random numbers would excuse anything.
        self.bound = self.rounding + np.fmin(np.abs(self.want - exact), self.rounding)
        error = np.fmin(np.abs(self.got - exact), np.abs(self.got - self.want))
        self.wrong = self.wrong & ~(np.isfinite(self.want) & (error <= self.bound))

    def describe(self):
        at = tuple(int(i) for i in np.argwhere(self.wrong)[0])
        exact = "" if self.exact is None else f" ({self.exact[at]} in float64)"
        return (
            f"{self.wrong.sum()} of {self.wrong.size} entries differ. The first, at {list(at)}, "
            f"is {self.got[at]} and not {self.want[at]}{exact}, with a bound of {self.bound[at]:.3g}."
        )
