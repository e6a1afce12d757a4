"""The recorded results: one record for each case, with the machine and the code that it came from."""

import hashlib
import json
import os
import platform
import re
from collections import defaultdict
from pathlib import Path

import tensorflow as tf

ROOT = Path(__file__).parents[1]
RESULTS = Path(__file__).with_name("results")


def load(suite):
    path = RESULTS / f"{suite}.json"
    return json.loads(path.read_text()) if path.exists() else []


def save(suite, records):
    (RESULTS / f"{suite}.json").write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")


def by_name(suite):
    groups = defaultdict(list)
    for record in load(suite):
        groups[record["case"]["name"]].append(record)
    return groups


def machine():
    info = Path("/proc/cpuinfo").read_text()
    model = next(iter(re.findall(r"model name\s*: (.*)", info)), "unnamed")
    vectors = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model}, {vectors}) and {memory / 2**30:.0f} GiB, "
        f"with Python {platform.python_version()} and TensorFlow {tf.__version__}"
    )


def source_digest():
    """Changes with tf_xopt or with the benchmarks."""
    patterns = "tf_xopt/**/*.py", "tf_xopt/**/*.csv", "benchmarks/*.py"
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
