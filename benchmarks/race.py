"""Times tf_xopt and its rivals on one workload, in turns in one process, so that noise cancels."""

import statistics
import time

import numpy as np
import tensorflow as tf

import tf_xopt
from benchmarks.rivals import OURS, not_installed, rival
from benchmarks.speed import WORKLOADS, rivals

TURN_SECONDS = 0.05


def run(call):
    return [np.asarray(result) for result in tf.nest.flatten(call())]


def worst_error(got, want):
    """The largest relative error in norm. For integers, it is the share of entries that differ."""
    if [a.shape for a in got] != [b.shape for b in want]:
        return np.inf
    # A result that is zero in exact arithmetic is all rounding noise, and is judged by the others' size.
    floor = 1e-4 * max(np.linalg.norm(b) for b in want) + 1e-30
    errors = [
        np.linalg.norm(a - b) / max(np.linalg.norm(b), floor) if b.dtype.kind == "f" else np.mean(a != b)
        for a, b in zip(got, want)
    ]
    return float(np.max(errors))


def wait_until_idle(step=0.01):
    """A thread pool spins for a while after its work, and would take a core from the next engine."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(step)
        if time.process_time() - before < step / 10:
            return


def turn(call):
    """The seconds of one call. A short one is repeated, since the first finds cold caches and threads."""
    wait_until_idle()
    seconds = []
    while sum(seconds) < TURN_SECONDS:
        start = time.perf_counter()
        run(call)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def is_decided(theirs, ours):
    """Whether a rival has run enough rounds: 5 as a rule, up to 11 if quick, and 3 if slow or far behind."""
    is_far_behind = all(a > 3 * b for a, b in zip(theirs, ours))
    least = 3 if is_far_behind or sum(theirs) > 12 else 5
    return len(theirs) >= (least if sum(theirs) + sum(ours) > 3 else 11)


def alternate(calls):
    """Each engine's seconds, round by round."""
    rounds = {engine: [] for engine in calls}
    while undecided := [e for e in calls if e != OURS and not is_decided(rounds[e], rounds[OURS])]:
        for engine in (OURS, *undecided):
            rounds[engine].append(turn(calls[engine]))
    return rounds


def race(name):
    """A rival is timed only if its values agree with tf_xopt's. That first call also compiles it."""
    workload = WORKLOADS[name]
    program = workload.build()
    function = tf_xopt.function(program.fn, memory_limit=workload.limit, strict=True)
    calls, results = {OURS: lambda: function(*program.args)}, {OURS: {}}
    try:
        values = run(calls[OURS])
    except tf_xopt.MemoryLimitError:
        return {"skipped": "refused"}
    for engine in rivals(name):
        try:
            call = rival(name, engine, program)
        except ModuleNotFoundError as error:
            results[engine] = not_installed(error)
            continue
        if call is None:
            continue
        error = worst_error(run(call), values)
        if workload.tolerance is None:
            calls[engine], results[engine] = call, {}
        elif error <= workload.tolerance:
            calls[engine], results[engine] = call, {"error": error}
        else:
            results[engine] = {"skipped": f"values differ by {error:.0e}"}
    rounds = alternate(calls)
    if not rounds[OURS]:
        return {"skipped": "no rival's values agree"}
    for engine, seconds in rounds.items():
        ratios = [theirs / ours for theirs, ours in zip(seconds, rounds[OURS])]
        results[engine] |= {
            "seconds": statistics.median(seconds),
            "ratio": statistics.median(ratios),
            "range": [min(ratios), max(ratios)],
            "rounds": len(seconds),
        }
    return {"engines": results}
