"""Runs a program's rewritten form, and says whether it gave the right numbers.

The reference is the unrewritten function on the same back end, but compiling that costs as much as
everything else. So a result that is within the float64 bounds passes, and stock runs only for the rest.
"""

import json
import traceback
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import tensorflow as tf
from forcing import always_rewritten, eager_algebra, eager_spreading

import tf_xopt
from generator import drawing, networks
from generator.builder import UNSUITABLE
from generator.program import Program, widest
from generator.reference import Reference, UndecidableError

# Each kind of program has a million numbers.
FIRST_NETWORK, FIRST_ALGEBRA, FIRST_MASK, END = (n * 10**6 for n in (1, 2, 3, 4))
_DRAWS = {
    0: drawing.draw,
    FIRST_NETWORK: networks.draw,
    FIRST_ALGEBRA: partial(drawing.draw, themes=drawing.ALGEBRA_THEMES),
    FIRST_MASK: partial(drawing.draw, themes=drawing.MASK_THEMES),
}
_MOST_REFUSALS = 3
_MORE_PAIRS = 16


@dataclass
class Verdict:
    number: int
    back_end: str
    listing: str = ""
    features: list[str] = field(default_factory=list)
    passes: list[str] = field(default_factory=list)  # those that rewrote it
    is_split: bool = False
    was_refused: bool = False  # if so, it was tried again at the smallest limit that the refusal named
    unjudged: str = ""  # why the values say nothing
    fault: str = ""

    def __str__(self):
        outcome = self.fault or (f"not judged: {self.unjudged}" if self.unjudged else "right")
        title = f"# Program {self.number} ({self.back_end}): {', '.join(self.features)}"
        return f"{title}\n{self.listing}\n{outcome}"


def generate(number):
    """The program with this number, and its reference. Draws again until one has a single right answer."""
    rng = np.random.default_rng(number)
    is_compiled = drawing.is_compiled(rng)
    while True:
        program = _DRAWS[number - number % 10**6](rng, is_compiled)
        try:
            return program, Reference(program)
        except (UndecidableError, *UNSUITABLE):  # a tape outside may meet an op that has no gradient
            continue


def judge(number, strategy=None):
    """With a strategy, every loop is spread, and every other program is planned for separate workers."""
    program, reference = generate(number)
    verdict = Verdict(number, back_end(number), features=program.features)
    # These programs are too small for most of the algebra to pay, so seven in eight are given it anyway.
    is_eager = number >= FIRST_ALGEBRA and number % 8
    spreading = eager_spreading(as_workers=number % 2) if strategy else nullcontext()
    with warnings.catch_warnings(), eager_algebra() if is_eager else nullcontext(), spreading:
        warnings.simplefilter("ignore", tf_xopt.XoptWarning)
        check(program, reference, verdict, **{"strategy": strategy} if strategy else {})
    verdict.listing = str(program)
    return verdict


def back_end(number):
    return "xla" if drawing.is_compiled(np.random.default_rng(number)) else "executor"


def check(program, reference, verdict, **options):
    """Fills in the verdict."""
    for _ in range(_MOST_REFUSALS):
        try:
            results = _rewritten(program, verdict, options)
            return None if verdict.unjudged else compare(program, reference, results, verdict)
        except tf_xopt.MemoryLimitError as error:
            verdict.was_refused = True
            if not error.smallest_limit:
                break
            program.options["memory_limit"] = error.smallest_limit
        except Exception as error:
            if _is_wrapped_refusal(error):
                verdict.was_refused = True
                break
            if _stock(program, may_fall_back=False) is None:
                verdict.unjudged = "stock cannot run it either"
            else:
                verdict.fault = "raised " + "".join(traceback.format_exception(error, limit=-4))[-2000:]
            return None
    verdict.unjudged = "refused"
    return None


def _is_wrapped_refusal(error):
    """A plan that is made while a graph runs can only fail as one of its ops."""
    return isinstance(error, tf.errors.OpError) and "tf_xopt refusal" in str(error)


def _as_called(program, function):
    if not program.has_graph_outside:
        return function
    return tf.function(lambda *x: function(*x), program.signature, autograph=False)


def _arrays(program, results):
    if wrong := [name for name, value in results.items() if value.dtype != program.dtype]:
        raise TypeError(f"{wrong[0]} is {results[wrong[0]].dtype.name}")
    return {name: value.numpy().astype(widest(program.dtype)) for name, value in results.items()}


@always_rewritten()
def _rewritten(program, verdict, options):
    python, variables = program.instance()
    options = {"autograph": False, "strict": True, **program.options, **options}
    function = tf_xopt.function(python, program.signature, **options)
    results = program.results(_as_called(program, function), variables)
    # These arguments have a plan by now.
    planned = (
        program.signature if "max_unknown_dim" in program.options else program.arguments(program.calls[0])
    )
    entries = json.loads(function.explain(*planned).to_json())["entries"]
    verdict.passes = sorted({e["pass_name"] for e in entries if e["kind"] == "rewritten"})
    verdict.passes += ["spread"] * any("trips_per_replica" in e.get("loop", ()) for e in entries)
    verdict.is_split = any(
        "loop" in e or "checkpoints" in e["message"] or "segments of" in e["message"]
        for e in entries
        if e["kind"] == "rewritten"
    )
    if any("draws other numbers" in e["message"] for e in entries):
        verdict.unjudged = "a draw is made in tiles, and so is another one"
    return _arrays(program, results)


def _stock(program: Program, may_fall_back):
    """The unrewritten function's results, or None if it fails. The executor may stand in for XLA."""
    for is_compiled in dict.fromkeys([program.options["jit_compile"], *[False] * may_fall_back]):
        python, variables = program.instance(**{"through_strings": tf.identity} if is_compiled else {})
        function = tf.function(python, program.signature, autograph=False, jit_compile=is_compiled)
        try:
            return _arrays(program, program.results(_as_called(program, function), variables))
        except (*UNSUITABLE, AssertionError):
            continue
    return None


def compare(program, reference, results, verdict):
    for name, want in reference.values.items():
        if results[name].shape != want.shape:
            verdict.fault = f"{name} has the shape {results[name].shape}, not {want.shape}"
            return

    def misses(found):
        return {name: wrong for name, x in found.items() if (wrong := reference.misses(name, x)).any()}

    follows_stock = "sort with NaN" in program.features  # where the back ends differ
    if not follows_stock and not misses(results):
        return
    try:
        for _ in range(_MORE_PAIRS * (not follows_stock)):
            reference.refine(1)
            if not misses(results):
                return
    except UndecidableError as error:
        verdict.unjudged = str(error)
        return
    draws = any(feature.endswith(" draw") for feature in program.features)  # they differ there too
    stock = _stock(program, may_fall_back=not follows_stock and not draws)
    if stock is None:
        verdict.unjudged = "stock cannot run it"
        return
    for name, got in results.items():
        wrong = reference.misses(name, got, stock[name]) & (follows_stock | reference.misses(name, got))
        if not wrong.any():
            continue
        if not follows_stock and reference.misses(name, stock[name]).any():
            # XLA's own fusion can break x == max(x), and need not do so in the same entries twice.
            verdict.unjudged = "stock is outside the bounds too"
            continue
        at = tuple(np.argwhere(wrong)[0].tolist())
        verdict.unjudged = ""
        verdict.fault = (
            f"{name} is wrong in {wrong.sum()} of {wrong.size} entries. At {list(at)} it is {got[at]:.9g}, "
            f"where stock gives {stock[name][at]:.9g} and float64 {reference.values[name][at]:.9g} "
            f"± {reference.bound(name)[at]:.2g}"
        )
        return
