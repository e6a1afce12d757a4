#!/usr/bin/env python3
"""Checks generated programs against their unrewritten forms. A program follows from its number alone.

    scripts/fuzz.py --first 0 --count 10000 --jobs 2
    scripts/fuzz.py --show 1234

Networks start at 1000000, algebra at 2000000 and masks at 3000000. Loops over lists have their own numbers.

With PYTHONPATH set to another checkout, that one is tested. Exits with 1 if any program fails.
"""

import argparse
import functools
import gc
import os
import sys
from collections import Counter
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The jobs use the cores. Compiling one program in parts would only add work.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 " + os.environ.get("XLA_FLAGS", "")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import generator
import tensorflow as tf
from generator import END, FIRST_ALGEBRA, FIRST_NETWORK, Verdict, lists
from workers import Ended, in_workers

import tf_xopt

PATIENCE, LONG_PATIENCE = 6, 40


@functools.cache
def mirrored():
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))


def verdicts(kind, numbers, jobs, cpu_seconds, is_spread):
    """Yields each program's verdict and its CPU seconds, as they come."""
    judge = (lambda number: kind.judge(number, mirrored())) if is_spread else kind.judge
    for number, result, seconds in in_workers(judge, numbers, jobs, cpu_seconds):
        if isinstance(result, Ended):
            reason = {"unjudged" if result.is_too_slow else "fault": str(result)}
            result = Verdict(number, kind.back_end(number), **reason)
        yield result, seconds


def summarise(results):
    print(f"{'':9}{'ran':>7}{'split':>7}{'refused':>9}{'unjudged':>10}{'failed':>8}{'CPU s each':>12}")
    for name in ("xla", "executor", "all"):
        rows = [(v, seconds) for v, seconds in results if name in (v.back_end, "all")]
        split, refused, unjudged, failed = (
            sum(bool(getattr(v, field)) for v, _ in rows)
            for field in ("is_split", "was_refused", "unjudged", "fault")
        )
        each = sum(seconds for _, seconds in rows) / max(len(rows), 1)
        print(f"{name:9}{len(rows):7}{split:7}{refused:9}{unjudged:10}{failed:8}{each:12.2f}")
    if passes := Counter(name for v, _ in results for name in v.passes):
        print("rewritten by:", ", ".join(f"{name} {count}" for name, count in passes.most_common()))
    for reason, count in Counter(v.unjudged for v, _ in results if v.unjudged).most_common():
        examples = [v.number for v, _ in results if v.unjudged == reason][:8]
        print(f"{count} unjudged: {reason}, such as", *examples)
    if failures := sorted(v.number for v, _ in results if v.fault):
        print("failed:", *failures)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--first", type=int, default=0, help="the first program's number")
    parser.add_argument("--count", type=int, default=1000, help="how many programs to run")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at a time")
    parser.add_argument("--patience", type=float, help="CPU seconds for one program; 0 for any")
    parser.add_argument("--show", type=int, nargs="+", metavar="NUMBER", help="run and print only these")
    parser.add_argument("--lists", action="store_true", help="run the loops over tensor lists instead")
    parser.add_argument("--replicas", type=int, default=1, help="spread each loop over so many logical CPUs")
    arguments = parser.parse_args()
    if arguments.replicas < 1 or (arguments.replicas > 1 and arguments.lists):
        parser.error("--replicas starts at 1, and does not go with --lists")
    numbers = arguments.show or range(arguments.first, arguments.first + arguments.count)
    if not numbers or min(numbers) < 0 or max(numbers) >= END or arguments.jobs < 1:
        parser.error(f"numbers go from 0 to {END - 1}, and --count and --jobs start at 1")

    tf.get_logger().setLevel("ERROR")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    logical = [tf.config.LogicalDeviceConfiguration()] * arguments.replicas
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    gc.freeze()
    gc.set_threshold(50_000)
    print(f"Testing {Path(tf_xopt.__file__).parent} on TensorFlow {tf.__version__}", flush=True)
    patience = 0 if arguments.show else arguments.patience
    if patience is None:
        is_long = arguments.lists or FIRST_NETWORK <= numbers[0] < FIRST_ALGEBRA
        patience = LONG_PATIENCE if is_long else PATIENCE
    results = []
    try:
        for verdict, seconds in verdicts(
            lists if arguments.lists else generator, numbers, arguments.jobs, patience, arguments.replicas > 1
        ):
            results.append((verdict, seconds))
            if verdict.fault or arguments.show:
                print(f"\n{verdict}\n", flush=True)
            if len(results) % 500 == 0:
                print(f"{len(results)} of {len(numbers)} done", flush=True)
    finally:
        summarise(results)
    return int(any(verdict.fault for verdict, _ in results))


if __name__ == "__main__":
    sys.exit(main())
