"""Times the candidates of many loops on the pooled allocator, and records them for the ranking model."""

import argparse
import contextlib
import gzip
import io
import itertools
import json
import os
import random
import tempfile
import time

if __name__ == "__main__":
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

from google.protobuf.json_format import MessageToDict, ParseDict

import tf_xopt
from benchmarks import records
from benchmarks.catalogue import MB
from benchmarks.loops import KINDS
from tf_xopt.proto.tuning_pb2 import TunedLoop
from tf_xopt.tuning import cache

RECORD = records.RESULTS / "tuning.json.gz"
DRAWS = 11  # of each kind
REPEATED = 2  # this draw is timed again at the end, to show how far two runs agree
CANDIDATES = 10


def load():
    return json.loads(gzip.decompress(RECORD.read_bytes())) if RECORD.exists() else []


def save(found):
    """Numbers keep four digits."""
    short = json.loads(json.dumps(found), parse_float=lambda text: float(f"{float(text):.4g}"))
    draft = RECORD.with_suffix(".draft")
    draft.write_bytes(gzip.compress(json.dumps(short).encode(), 6, mtime=0))
    draft.replace(RECORD)


def recorded_loops(is_repeat=False):
    """By kind, draw and position in the program. Each has its kind as its workload."""
    return {
        (r["case"]["name"], r["case"]["draw"], i): ParseDict(loop, TunedLoop(workload=r["case"]["name"]))
        for r in load()
        if r["case"]["is_repeat"] == is_repeat
        for i, loop in enumerate(r["loops"])
    }


def drawn(name, draw):
    """A program, and a limit with room for its arguments and their gradients."""
    rng = random.Random(f"{name} {draw}")
    program = KINDS[name](rng)
    return program, 3 * sum(x.numpy().nbytes for x in program.args) + rng.choice([8, 24, 72]) * MB


def measure(name, draw):
    program, limit = drawn(name, draw)
    options = {"memory_limit": limit, "autotune": True, "autotune_candidates": CANDIDATES}
    function = tf_xopt.function(program.fn, autograph=False, **options)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        os.environ["XOPT_CACHE"] = folder
        with contextlib.suppress(tf_xopt.MemoryLimitError):
            function.explain(*program.args)
        loops = [TunedLoop(measurements=loop.measurements) for loop in cache.loops().values()]
    return {"limit": limit, "loops": [MessageToDict(x, preserving_proto_field_name=True) for x in loops]}


def collect(names, resume, seconds):
    """Saves after each program, and takes the kinds in turn, so that a run can be cut short."""
    found = {tuple(r["case"].values()): r for r in load()}
    origin = {"machine": records.machine(), "source": records.source_digest()}
    runs = [*((draw, False) for draw in range(DRAWS)), (REPEATED, True)]
    deadline = time.monotonic() + seconds
    for (draw, is_repeat), name in itertools.product(runs, names or KINDS):
        key = name, draw, is_repeat
        if resume and found.get(key, {}).get("source") == origin["source"]:
            continue
        if (start := time.monotonic()) > deadline:
            break
        case = {"name": name, "draw": draw, "is_repeat": is_repeat}
        found[key] = {"case": case, **origin, **measure(name, draw)}
        save(list(found.values()))
        counts = [len(loop["measurements"]) for loop in found[key]["loops"]]
        print(f"{name} {draw} [{time.monotonic() - start:.1f} s] candidates: {counts}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these kinds")
    parser.add_argument("--resume", action="store_true", help="skip what the present code has recorded")
    parser.add_argument("--seconds", type=float, default="inf", help="start no program after this long")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in KINDS]:
        parser.error(f"there is no {unknown[0]}; there are {', '.join(KINDS)}")
    collect(**vars(arguments))
