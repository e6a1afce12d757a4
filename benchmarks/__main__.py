"""Runs each case in a fresh process, records it in benchmarks/results, and updates the manual."""

import argparse
import json
import os
import subprocess
import sys
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from benchmarks import publish
from benchmarks.models import WORKLOADS
from benchmarks.networks import ACCUMULATION, CURVES, RECOMPUTATION
from benchmarks.peers import PEERS
from benchmarks.planning import GRAPHS
from benchmarks.sweeps import SWEEPS

# In MB, the lowest of three limits that are a factor of 4 apart.
LOWEST_LIMITS = {
    "einsum_pair": 4, "matrix_chain": 16, "diagonal_variance": 4, "kernel_matvec": 6, "kernel_matvec_f64": 6,
    "knn_l2": 16, "knn_l1": 6, "attention": 32, "attention_grad": 64, "vocabulary_loss": 128,
    "chamfer_grad": 6, "sgpr": 64, "vit_step": 400, "embedding_columns": 4,
}  # fmt: skip
TUNED = (
    "kernel_matvec",
    "kernel_matvec_f64",
    "knn_l2",
    "knn_l1",
    "attention",
    "attention_grad",
    "chamfer_grad",
)


def cases(suite):
    if suite == "speed":
        return [{"name": n, "engine": e} for n in WORKLOADS for e in (*publish.ENGINES, *PEERS.get(n, ()))]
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
        return [{"name": name, "engine": "tf_xopt", "autotune": True} for name in TUNED]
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


def python(*words, **environment):
    run = subprocess.run(
        [sys.executable, "-m", *words], env=os.environ | environment, capture_output=True, text=True
    )
    if run.returncode:
        print(run.stderr[-1000:], file=sys.stderr)
    return None if run.returncode else run.stdout


def run_case(suite, case, environment, is_pooled):
    """oneDNN brings a pooled allocator, which hides what a call needs from the resident set."""
    module = f"benchmarks.{suite if suite in ('planning', 'curves') else 'measure'}"
    output = python(module, json.dumps(case), TF_ENABLE_ONEDNN_OPTS=str(int(is_pooled)), **environment)
    return json.loads(output.splitlines()[-1]) if output else {"skipped": "failed"}


def run_suite(suite, names):
    path = publish.RESULTS / f"{suite}.json"
    records = {json.dumps(record["case"]): record for record in publish.load(suite)}
    with tempfile.TemporaryDirectory() as cache:
        environment = {"XOPT_CACHE": cache, "XOPT_FLAGS": "--autotune_candidates=30 --autotune_seconds=600"}
        for case in cases(suite):
            if not names or case["name"] in names:
                result = run_case(suite, case, environment, case.get("engine") == publish.POOLED)
                if suite == "curves" and "seconds" in result:
                    result["pooled_seconds"] = run_case(suite, case, environment, True).get("seconds")
                print(*case.values(), result, flush=True)
                records[json.dumps(case)] = {"case": case, **result}
                path.write_text("[\n" + ",\n".join(map(json.dumps, records.values())) + "\n]\n")
        if suite == "tuning":
            path.with_suffix(".txt").write_text(python("tf_xopt", "tune", "--fit", **environment) or "")


SUITES = ("speed", "memory", "sweeps", "curves", "tuning", "planning")
parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
parser.add_argument("suite", nargs="?", choices=[*SUITES, "publish"], help="default: all of them")
parser.add_argument("names", nargs="*", help="only these workloads or sweeps")
arguments = parser.parse_args()
for suite in SUITES:
    if arguments.suite in (None, suite):
        run_suite(suite, arguments.names)
publish.update_manual()
