#!/usr/bin/env python3
"""Measures what each op takes, for each type and a few shapes, and compares that with the memory model.

    scripts/sweep_ops.py executor xla_cpu xla_gpu --record ops.jsonl --jobs 2
    scripts/sweep_ops.py xla_cpu --ops Svd Qr --fit
    scripts/sweep_ops.py executor --sample 100 --seed 7

Exits with 1 if the model is under anywhere. `xla_gpu` compiles for an H100, which need not be present, and
needs the environment that scripts/check_gpu_memory sets up.
"""

import argparse
import gc
import json
import os
import random
import sys
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 " + os.environ.get("XLA_FLAGS", "")
sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import tensorflow as tf
from memory import fitting, meters, sweep
from memory.operands import TYPES
from memory.ops import USES
from workers import Ended, in_workers


def recorded(paths):
    """By case, every figure in these files. A case that cannot run has none."""
    found = {}
    for line in (line for path in paths if path.exists() for line in path.read_text().splitlines()):
        name, taken = json.loads(line)
        found.setdefault(sweep.Case(*name.split()), []).extend([sweep.Taken(*taken)] if taken else [])
    return found


def measured(cases, arguments):
    """The largest figures for each case that can run, and how many cases ended their process."""
    known, ended = recorded(arguments.record), 0
    missing = [] if arguments.recorded_only else [case for case in cases if case not in known]
    for case, taken, _ in in_workers(sweep.measure, missing, arguments.jobs):
        if isinstance(taken, Ended):
            print(f"{case}: {taken}", flush=True)
            ended += 1
            continue
        known[case] = [taken] if taken else []
        for path in arguments.record[:1]:
            with path.open("a") as file:
                print(json.dumps([str(case), taken]), file=file)
    return {case: sweep.Taken(*map(max, zip(*known[case]))) for case in cases if known.get(case)}, ended


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("back_ends", nargs="+", choices=meters.BACK_ENDS)
    parser.add_argument("--ops", nargs="+", default=list(USES), help="default: all")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES, help="default: all")
    parser.add_argument("--sample", type=int, help="measure only this many cases, chosen at random")
    parser.add_argument("--seed", type=int, default=0, help="for --sample")
    parser.add_argument("--jobs", type=int, default=1, help="how many to measure at a time")
    parser.add_argument(
        "--record",
        type=Path,
        nargs="+",
        default=[],
        help="files of earlier figures; the first gets the new ones",
    )
    parser.add_argument("--recorded_only", action="store_true", help="leave out what has no figure yet")
    parser.add_argument("--fit", action="store_true", help="fill in or raise the table's figures, and stop")
    arguments = parser.parse_args()
    if unknown := set(arguments.ops) - set(USES):
        parser.error(f"tests/memory/ops.py has no use of {min(unknown)}")
    if arguments.fit and arguments.sample:
        parser.error("--fit needs all of an op's cases, so it does not go with --sample")

    tf.get_logger().setLevel("ERROR")
    meters.expose_memory(with_holes=False)
    gc.freeze()
    gc.set_threshold(50_000)
    cases = [
        case for case in sweep.cases(arguments.back_ends, arguments.ops) if case.dtype in arguments.types
    ]
    if arguments.sample:
        cases = random.Random(arguments.seed).sample(cases, min(arguments.sample, len(cases)))
    figures, ended = measured(cases, arguments)
    if arguments.fit:
        return fitting.write_table(figures)
    under = 0
    for case, taken in figures.items():
        if taken.total > meters.SLACK and taken.total > (model := sweep.predicted(case).total) + meters.SLACK:
            print(f"{case}: predicted {model / 1e6:.1f} MB, took {taken.total / 1e6:.1f} MB")
            under += 1
    print(f"{len(figures)} of {len(cases)} cases ran, {ended} crashed, and the model is under in {under}")
    return int(under > 0)


if __name__ == "__main__":
    sys.exit(main())
