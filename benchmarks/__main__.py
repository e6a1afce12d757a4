"""Runs each case in a fresh process, records it in benchmarks/results, and updates the manual."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # for `forks.plain`

from benchmarks import forks, publish, records, speed
from benchmarks.large import LARGE
from benchmarks.loops import KINDS
from benchmarks.markdown import megabytes, milliseconds, times
from benchmarks.measure import measure
from benchmarks.networks import ACCUMULATION, CURVES, RECOMPUTATION
from benchmarks.peers import PEERS
from benchmarks.planning import GRAPHS
from benchmarks.race import race
from benchmarks.sweeps import SWEEPS

# In MB, the lowest of three limits that are a factor of 4 apart.
LOWEST_LIMITS = {
    "einsum_pair": 4, "matrix_chain": 16, "diagonal_variance": 4, "kernel_matvec": 6, "kernel_matvec_f64": 6,
    "knn_l2": 16, "knn_l1": 6, "attention": 32, "attention_grad": 64, "vocabulary_loss": 128,
    "chamfer_grad": 6, "sgpr": 64, "vit_step": 400, "embedding_columns": 4,
}  # fmt: skip
GPFLOW_PYTHON = records.ROOT / ".venv-gpflow/bin/python"


def cases(suite):
    if suite == "speed":
        return list(speed.cases())
    if suite == "large":
        return [{"name": name} for name in LARGE]
    if suite == "memory":
        limits = [
            (name, lowest * 4**step * 10**6) for name, lowest in LOWEST_LIMITS.items() for step in range(3)
        ]
        return [{"name": name, "engine": "tf_xopt", "limit": limit} for name, limit in limits]
    if suite == "planning":
        return [{"name": name} for name in GRAPHS]
    if suite == "curves":
        return [{"name": name, **point} for name, curve in CURVES.items() for point in points(curve)]
    if suite == "tuning":
        return [{"name": name} for name in KINDS]
    return [
        {"name": name, "size": size, "engine": engine}
        for name, sweep in SWEEPS.items()
        for size in sweep.sizes
        for engine in ("tf_xopt", "unmerged", "stock XLA", *PEERS.get(name, ()))
    ]


def points(curve):
    yield from ({"engine": engine} for engine in ("stock XLA", *RECOMPUTATION))
    yield from ({"engine": ACCUMULATION, "size": size} for size in curve.micro_batches)
    yield from ({"engine": "tf_xopt", "limit": limit * 10**6} for limit in curve.limits)


def python(*words, interpreter=sys.executable, **environment):
    run = subprocess.run(
        [interpreter, "-m", *words], env=os.environ | environment, capture_output=True, text=True
    )
    if run.returncode:
        print(run.stderr[-1000:], file=sys.stderr)
    return None if run.returncode else run.stdout


def run_case(suite, case, environment, is_pooled=False):
    """oneDNN brings a pooled allocator, which hides what a call needs from the resident set."""
    if suite == "speed" and case["engine"] == speed.RACE:
        return forks.pooled(partial(race, case["name"]), environment)
    if suite == "speed":
        return forks.plain(partial(measure, **case), environment)
    module = f"benchmarks.{suite if suite in ('planning', 'curves', 'large') else 'measure'}"
    is_gpflow = case["name"] == "gpflow_sgpr" and GPFLOW_PYTHON.exists()
    output = python(
        module,
        json.dumps(case),
        interpreter=GPFLOW_PYTHON if is_gpflow else sys.executable,
        TF_ENABLE_ONEDNN_OPTS=str(int(is_pooled)),
        **environment,
    )
    return json.loads(output.splitlines()[-1]) if output else {"skipped": "failed"}


def summary(result):
    if "engines" in result:
        return "".join(f"\n    {engine}: {summary(each)}" for engine, each in result["engines"].items())
    if "seconds" not in result:
        return f"skipped: {result.get('skipped', 'it does not apply')}"
    formats = {"seconds": milliseconds, "ratio": times, "bytes": lambda size: f"{megabytes(size)} MB"}
    return ", ".join(write(result[key]) for key, write in formats.items() if key in result)


def run_suite(suite, names, resume):
    """Saves after each case, so that a run can be cut short."""
    if suite == "tuning":
        subprocess.run(
            [sys.executable, "-m", "benchmarks.tuning", *names, *["--resume"] * resume], check=True
        )
        return
    found = {json.dumps(record["case"]): record for record in records.load(suite)}
    keys = [json.dumps(case) for case in cases(suite)]
    origin = {"machine": records.machine(), "source": records.source_digest()}
    with tempfile.TemporaryDirectory() as cache:
        environment = {"XOPT_CACHE": cache, "XOPT_FLAGS": ""}
        for key, case in zip(keys, cases(suite)):
            old = found.get(key, {})
            is_done = old.get("source") == origin["source"] and old.get("skipped") != "failed"
            if (names and case["name"] not in names) or (resume and is_done):
                continue
            start = time.perf_counter()
            result = run_case(suite, case, environment)
            if suite == "curves" and "seconds" in result:
                result["pooled_seconds"] = run_case(suite, case, environment, True).get("seconds")
            label = " ".join(str(value) for field, value in case.items() if field != "least_seconds")
            print(f"{label} [{time.perf_counter() - start:.0f} s] {summary(result)}", flush=True)
            found[key] = {"case": case, **origin, **result}
            records.save(suite, [found[key] for key in keys if key in found])


SUITES = ("speed", "large", "memory", "sweeps", "curves", "tuning", "planning")
parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
parser.add_argument("suite", nargs="?", choices=[*SUITES, "publish"], help="default: all of them")
parser.add_argument("names", nargs="*", help="only these workloads or sweeps")
parser.add_argument("--resume", action="store_true", help="skip the cases that the present code has recorded")
arguments = parser.parse_intermixed_args()
if arguments.suite in SUITES:
    known = dict.fromkeys(case["name"] for case in cases(arguments.suite))
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"{arguments.suite} has no {unknown[0]}; it has {', '.join(known)}")
for suite in SUITES:
    if arguments.suite in (None, suite):
        run_suite(suite, arguments.names, arguments.resume)
publish.update_manual()
