#!/usr/bin/env python3
"""Checks generated programs against their unrewritten forms. A program follows from its number alone.

    scripts/fuzz.py --first 0 --count 10000 --jobs 2
    scripts/fuzz.py --show 1234

With PYTHONPATH set to another checkout, that one is tested. Exits with 1 if any program fails.
"""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter, deque
from multiprocessing.connection import wait
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The jobs use the cores. Compiling one program in parts would only add work.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 " + os.environ.get("XLA_FLAGS", "")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import tensorflow as tf
from generator.verdict import FIRST_NETWORK, Verdict, back_end, judge

import tf_xopt

PROGRAMS_PER_WORKER = 200  # TensorFlow keeps what it has compiled
HUNG_SECONDS = 300
PATIENCE, PATIENCE_FOR_NETWORKS = 6, 40


def serve(connection, cpu_seconds):
    """Judges the numbers that arrive. Either timer ends the process: one if it is slow, one if it hangs."""
    while True:
        number = connection.recv()
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        start = time.process_time()
        connection.send((judge(number), time.process_time() - start))


class Worker:
    """A fork of this process, which has imported TensorFlow but never starts it."""

    def __init__(self, cpu_seconds):
        self.connection, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=serve, args=(theirs, cpu_seconds), daemon=True)
        self.cpu_seconds = cpu_seconds
        self.process.start()
        theirs.close()
        self.numbers = []

    def start(self, number):
        self.numbers.append(number)
        self.connection.send(number)

    def result(self):
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            verdict = Verdict(self.numbers[-1], back_end(self.numbers[-1]))
            if self.process.exitcode == -signal.SIGPROF:
                verdict.unjudged = f"over {self.cpu_seconds:g} CPU seconds"
                return verdict, self.cpu_seconds
            verdict.fault = f"the process ended with status {self.process.exitcode}"
            return verdict, 0.0

    def is_spent(self):
        return len(self.numbers) >= PROGRAMS_PER_WORKER or not self.process.is_alive()

    def stop(self):
        self.process.kill()
        self.process.join()


def verdicts(numbers, jobs, cpu_seconds):
    """Yields each program's verdict and its CPU seconds, as they come."""
    waiting, busy = deque(numbers), {}
    idle = []
    while waiting or busy:
        while waiting and len(busy) < jobs:
            worker = idle.pop() if idle else Worker(cpu_seconds)
            worker.start(waiting.popleft())
            busy[worker.connection] = worker
        for connection in wait(busy):
            worker = busy.pop(connection)
            yield worker.result()
            if worker.is_spent() or not waiting:
                worker.stop()
            else:
                idle.append(worker)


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
    arguments = parser.parse_args()
    if arguments.first < 0 or min(arguments.show or [0]) < 0 or arguments.count < 1 or arguments.jobs < 1:
        parser.error("numbers start at 0, and --count and --jobs at 1")

    tf.get_logger().setLevel("ERROR")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    gc.freeze()
    gc.set_threshold(50_000)
    print(f"Testing {Path(tf_xopt.__file__).parent} on TensorFlow {tf.__version__}", flush=True)
    numbers = arguments.show or range(arguments.first, arguments.first + arguments.count)
    patience = 0 if arguments.show else arguments.patience
    if patience is None:
        patience = PATIENCE if numbers[0] < FIRST_NETWORK else PATIENCE_FOR_NETWORKS
    results = []
    try:
        for verdict, seconds in verdicts(numbers, arguments.jobs, patience):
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
