"""Measures one case with one engine, in the process that it is given. Needs Linux."""

import json
import statistics
import sys

import tensorflow as tf

import tf_xopt
from benchmarks.resident import watch
from benchmarks.rivals import OURS, STOCK, UNMERGED, not_installed, rival
from benchmarks.speed import WORKLOADS
from benchmarks.sweeps import SWEEPS
from tf_xopt.runtime.devices import host_bytes


def load_compiler():
    tf.function(lambda a: tf.exp(a @ a), jit_compile=True)(tf.ones([64, 64]))


def measure_calls(call, least_seconds=3):
    """After the first, it makes three calls and a second's worth, unless fewer take `least_seconds`."""
    try:
        first_seconds, _ = watch(call)
    except tf_xopt.MemoryLimitError:
        return {"skipped": "refused"}
    later, spent = [], 0
    while spent < least_seconds and (len(later) < 3 or spent < 1) and len(later) < 300:
        later.append(watch(call))
        spent += later[-1][0]
    return {
        "seconds": statistics.median(seconds for seconds, _ in later),
        "first_seconds": first_seconds,
        "bytes": max(growth for _, growth in later),
    }


def measure(name, engine, size=None, limit=None, autotune=False, least_seconds=3):
    """An empty result if the engine does not apply, or would not fit."""
    load_compiler()
    case = SWEEPS[name] if size else WORKLOADS[name]
    program = case.build(size) if size else case.build()
    if engine not in (OURS, UNMERGED):
        if size and engine == STOCK and is_too_large(program):
            return {}
        try:
            call = rival(name, engine, program)
        except ModuleNotFoundError as error:
            return not_installed(error)
        return measure_calls(call, least_seconds) if call else {}
    function = tf_xopt.function(
        program.fn,
        memory_limit=limit or case.limit,
        disable_passes=["merge-loops"] * (engine == UNMERGED),
        autotune=autotune,
        strict=True,
    )
    result = measure_calls(lambda: function(*program.args), least_seconds)
    if engine == OURS and "seconds" in result:
        result["predicted_bytes"] = function.explain(*program.args).peak_bytes_after
    return result


def is_too_large(program):
    unchanged = tf_xopt.function(program.fn, disable_passes="all")
    return unchanged.explain(*program.args).peak_bytes_after > host_bytes() / 2


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
