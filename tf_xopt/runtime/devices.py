"""Which device a function will run on, and how much memory it has."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from tf_xopt.backends import profile_for
from tf_xopt.backends.installed import installed_cards
from tf_xopt.graph.ir import Graph
from tf_xopt.rules import traits
from tf_xopt.tf_internals import Tensor, placement, pool

_CGROUPS = Path("/sys/fs/cgroup")


class Device(NamedTuple):
    name: str  # TensorFlow's
    target: str  # what to plan for, as `profile_for` takes it. All CPUs are one target
    is_local: bool = True  # whether it is a CPU or a GPU of this process, which can be asked and timed

    def planned_for(self, option: str) -> str:
        """What the `device` option means for a call on this device."""
        return self.target if not option or self.target.startswith(f"{option}:") else option

    def is_a(self, target: str) -> bool:
        if not self.is_local:
            return False
        if self.planned_for(target) == self.target:
            return True
        words = re.findall(r"[a-z]+|\d+", target.partition(":")[2])
        pattern = rf"\b{' ?'.join(words)}\b"
        return len(words) > 1 and bool(re.search(pattern, profile_for(self.target).card, re.IGNORECASE))


def current() -> Device:
    """Where a call that is made now will run."""
    return placed(placement.requested_device())


@functools.cache
def placed(requested: str) -> Device:
    """TensorFlow prefers a GPU. Asked for a device that it lacks, it chooses as if it had not been asked."""
    spec, task = tf.DeviceSpec.from_string(requested), placement.local_task()
    kind = (spec.device_type or "").upper()
    if placement.merged(task, spec.replace(device_type=None, device_index=None).to_string()) != task:
        return Device(requested, "gpu" if _is_remote_gpu(spec) else "cpu", is_local=False)
    if kind not in ("", "CPU", "GPU"):
        return Device(requested, "gpu" if "GPU" in kind else "cpu", is_local=False)
    here = local_devices()
    matching = (each for each in here if each.name == placement.merged(each.name, requested))
    return next(matching, here[0])


def _is_remote_gpu(spec: tf.DeviceSpec) -> bool:
    gpus = [gpu.name for gpu in tf.config.list_logical_devices("GPU")]
    return any(name == placement.merged(name, spec.to_string()) for name in gpus)


def local_devices() -> list[Device]:
    """In TensorFlow's order of preference."""
    task, cpus = placement.local_task(), placement.local_memories("CPU")
    return [
        *(Device(f"{task}/device:GPU:{i}", f"gpu:{i}") for i in range(len(installed_cards()))),
        *(Device(f"{task}/device:CPU:{i}", "cpu") for i in range(len(cpus))),
    ]


def chosen_by(graph: Graph, caller: Device) -> Device:
    """Where the executor does a graph's work: on the caller's device, unless all of it is put on another."""
    working = (n for n in graph.nodes if n.is_pure and n.op not in traits.GIVEN and n.op not in traits.ALIAS)
    found = [placed(placement.merged(caller.name, scope)) for scope in sorted({n.device for n in working})]
    return found[0] if len({device.target for device in found}) == 1 and caller not in found else caller


def home_of(tensors: Sequence[Tensor]) -> Device | None:
    """The device of the variables among these, if they have one in common."""
    handles = [t for t in tensors if t.dtype == tf.resource and not tf.is_symbolic_tensor(t)]
    if not all(placed(handle.device).is_local for handle in handles):
        return None
    homes = {placed(placement.device_of_handle(handle)) for handle in handles}
    return homes.pop() if len(homes) == 1 else None


@contextlib.contextmanager
def only_under(scope: str) -> Iterator[None]:
    """Like `tf.device`, but the scopes around it have no say."""
    with tf.device(None), tf.device(scope or None):  # an empty one would mean the first CPU
        yield


def memory_bytes(target: str) -> int:
    return profile_for(target).memory or _host_bytes()


def model_name(device: Device) -> str:
    return profile_for(device.target).card or _processor_name()


@functools.cache
def _processor_name() -> str:
    names = re.findall(r"model name\s*: (.*)", _read(Path("/proc/cpuinfo")))
    return f"{names[0] if names else 'CPU'} on {pool.cores()} cores"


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


_host_bytes = functools.cache(host_bytes)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
