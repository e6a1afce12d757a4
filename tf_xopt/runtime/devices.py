"""Which device a function will run on, and how much memory it has."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import tensorflow as tf

from tf_xopt import tf_internals

_CGROUPS = Path("/sys/fs/cgroup")
# For a GPU that cannot be asked: one that is planned for from another machine.
_ASSUMED_GPU_BYTES = 16 * 2**30


def current_device() -> str:
    kind = tf.DeviceSpec.from_string(tf_internals.requested_device()).device_type
    if kind is None:
        return "gpu" if tf.config.get_visible_devices("GPU") else "cpu"
    return "gpu" if "GPU" in kind.upper() else "cpu"


@functools.cache
def memory_bytes(device: str) -> int:
    return _gpu_bytes() if device == "gpu" else host_bytes()


@functools.cache
def model_name(device: str) -> str:
    if device == "gpu":
        return str(
            tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0]).get(
                "device_name"
            )
        )
    names = re.findall(r"model name\s*: (.*)", _read(Path("/proc/cpuinfo")))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{names[0] if names else 'CPU'} on {cores} cores"


def host_bytes(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """Physical memory, or the lowest limit on this process's control group or one above it."""
    try:
        sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    except (AttributeError, ValueError):  # Windows
        sizes = [8 * 2**30]
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, file = (
                (cgroups / "memory", "memory.limit_in_bytes") if controllers else (cgroups, "memory.max")
            )
            group = Path(path.lstrip("/"))
            limits = (_read(root / folder / file).strip() for folder in (group, *group.parents))
            sizes += [int(limit) for limit in limits if limit.isdecimal()]
    return min(sizes)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _gpu_bytes() -> int:
    gpus = tf.config.get_visible_devices("GPU")
    configured = [
        c.memory_limit for gpu in gpus for c in tf.config.get_logical_device_configuration(gpu) or ()
    ]
    if any(configured):
        return int(min(filter(None, configured)) * 2**20)
    if gpus and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        words = subprocess.run(query, capture_output=True, text=True, check=False).stdout.split()
        if words and all(word.isdecimal() for word in words):
            return min(map(int, words)) * 2**20
    return _ASSUMED_GPU_BYTES
