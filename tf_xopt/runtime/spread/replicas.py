"""The replicas of a strategy, as one worker sees them."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import tensorflow as tf

from tf_xopt.backends import profile_for
from tf_xopt.backends.profiles import cluster_for
from tf_xopt.rules.exchanges import Cluster
from tf_xopt.runtime import devices
from tf_xopt.tf_internals import strategies

FIRST_KEY = 2**30  # TensorFlow counts its own up from 1
_SUPPORTED = "tf.distribute.MirroredStrategy or tf.distribute.MultiWorkerMirroredStrategy"


class Replicas(NamedTuple):
    devices: tuple[str, ...]  # this worker's
    workers: int
    worker: int  # this one's number. The chief's is 0
    peer: str  # the next worker's task
    timeout: float  # of a wait for other workers, in seconds. 0 for none
    implementation: str

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.workers * len(self.devices)

    def cluster(self, target: str) -> Cluster | None:
        """What to plan for. None if there is only one replica."""
        return cluster_for(profile_for(target), self.count, self.workers) if self.count > 1 else None

    @property
    def group_key(self) -> int:
        kinds = [tf.DeviceSpec.from_string(name).device_type for name in self.devices]
        return key_for(self.workers, sorted(kinds if self.workers > 1 else self.devices))


def key_for(*facts: object) -> int:
    """A key for collectives that all workers arrive at, whatever else each has traced."""
    return FIRST_KEY + int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:4], "big") % FIRST_KEY


def replicas_of(strategy: Any) -> Replicas:
    if not isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.MultiWorkerMirroredStrategy):
        given = (
            strategy.__name__ + " itself" if isinstance(strategy, type) else f"a {type(strategy).__name__}"
        )
        raise TypeError(f"strategy must be a {_SUPPORTED}, not {given}")
    names = tuple(strategy.extended.worker_devices)
    here = {device.name for device in devices.local_devices()}
    found = [devices.placed(name) for name in names]
    if missing := [name for name, device in zip(names, found) if not _names(name, device.name, here)]:
        raise ValueError(
            f"the strategy's devices must be CPUs or GPUs of this process, and {missing[0]} is not"
        )
    if len({device.target.partition(":")[0] for device in found}) > 1:
        raise ValueError(f"the strategy's devices must be all CPUs or all GPUs, not {', '.join(names)}")
    workers = strategy.num_replicas_in_sync // len(names)
    worker, peer = _place_in_cluster(strategy.cluster_resolver) if workers > 1 else (0, "")
    local = tuple(device.name for device in found)
    return Replicas(local, workers, worker, peer, *strategies.communication_options(strategy))


def _place_in_cluster(resolver: Any) -> tuple[int, str]:
    jobs = resolver.cluster_spec().as_dict()
    tasks = [(job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, ())))]
    own = tasks.index((resolver.task_type, resolver.task_id))
    job, index = tasks[(own + 1) % len(tasks)]
    return own, f"/job:{job}/replica:0/task:{index}"


def _names(asked: str, chosen: str, here: set[str]) -> bool:
    """TensorFlow would run on another device than one that it lacks."""
    return chosen in here and asked.upper().endswith(chosen.upper().rpartition("/")[2])
