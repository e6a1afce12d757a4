"""Chooses which of a loop's candidates to time on the device, and keeps the measurements."""

from __future__ import annotations

import copy
import functools
import hashlib
import platform
import sys
import time
from collections.abc import Sequence
from statistics import median

import tensorflow as tf

from tf_xopt import tf_internals
from tf_xopt.backends import Backend
from tf_xopt.graph.extents import planned
from tf_xopt.graph.ir import Graph
from tf_xopt.passes.context import Candidate
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.proto.tuning_pb2 import Measurement, Op, Ranking, TunedLoop
from tf_xopt.rules import Kind, rule_for
from tf_xopt.rules.combiners import reduced_axes
from tf_xopt.runtime import devices
from tf_xopt.runtime.devices import Device
from tf_xopt.tuning import cache, ranking, rounds, work
from tf_xopt.tuning.sample import Operands, Sample

_SAMPLE_SECONDS = 0.02  # as predicted for the analytic choice


def tuner_for(options: Options, graph: Graph, running: Device | None = None) -> Tuner | None:
    """It times on the device that will run the graph, or else on another that is of the kind planned for."""
    if not options.autotune:
        return None
    choices = [running or devices.current(), *devices.local_devices()]
    device = next((each for each in choices if each.is_a(options.device or "cpu")), None)
    # Many functions are called `step`. One program at several sizes is still one workload.
    ops = " ".join(node.op for inner in graph.walk() for node in inner.nodes)
    return Tuner(options, f"{graph.name} ({hashlib.sha256(ops.encode()).hexdigest()[:6]})", device)


class Tuner:
    def __init__(self, options: Options, workload: str, device: Device | None) -> None:
        self._options, self._workload, self._device = options, workload, device
        self._deadline = time.monotonic() + options.autotune_seconds

    def __call__(self, candidates: Sequence[Candidate], backend: Backend, limit: float) -> int | str:
        """The position of the fastest candidate, or why they were not timed."""
        if (device := self._device) is None:
            return "the device that it is planned for is not here"
        where = f"{devices.model_name(device)}, {platform.machine()}, TensorFlow {tf.__version__}"
        ops = _ops(candidates[0].trip)
        offered = [c.facts.SerializeToString(deterministic=True) for c in candidates]
        described = [where, backend.is_compiled, [op.SerializeToString() for op in ops], offered]
        key = f"loop-{hashlib.sha256(repr(described).encode()).hexdigest()[:32]}"
        loop = cache.load(key, TunedLoop) or _with_earlier_measurements(
            TunedLoop(workload=self._workload, platform=where, ops=ops), [c.facts for c in candidates]
        )
        learnt = cache.load(cache.RANKING, Ranking)
        learnt = learnt if learnt and learnt.platform == where else None
        names = [_name(c.facts) for c in candidates]
        timed = {_name(m): m for m in loop.measurements}
        for name, candidate in zip(names, candidates):
            facts = timed.get(name, candidate.facts)
            facts.work.update(work.of_loop(candidate.trip, facts.trips, backend))
        # The analytic choice always goes first, so that tuning cannot end on something slower.
        order = [
            0,
            *sorted(range(1, len(candidates)), key=lambda i: ranking.score(candidates[i].facts, learnt)),
        ]
        wanted = [candidates[i] for i in order if names[i] not in timed]
        wanted = wanted[: max(self._options.autotune_candidates - len(timed), 0)]
        # The best so far is timed again, as the yardstick between the earlier rounds and the new ones.
        known = [candidates[names.index(_name(_best(loop)))]] if timed else []
        share = _SAMPLE_SECONDS / candidates[0].facts.predicted_seconds
        reason = self._measure([*known, *wanted], share, loop, backend, limit, device) if wanted else ""
        if len(loop.measurements) > len(timed):
            cache.store(key, loop)
        return names.index(_name(_best(loop))) if loop.measurements else reason

    def _measure(
        self,
        candidates: Sequence[Candidate],
        share: float,
        loop: TunedLoop,
        backend: Backend,
        limit: float,
        device: Device,
    ) -> str:
        """Adds measurements to the loop, each from about this share of its trips, or says why it cannot."""
        if time.monotonic() > self._deadline:
            return "autotune_seconds ran out"
        operands: Operands = {}
        offered = [Sample(candidate, share, operands) for candidate in candidates]
        samples = [sample for sample in offered if sample.bytes <= limit]
        if samples[:1] != offered[:1] or len(samples) < 1 + bool(loop.measurements):
            return "made-up operands would not fit the memory limit"
        print(f"tf_xopt: tuning a loop of {self._workload}: {len(samples)} candidates", file=sys.stderr)
        clocks = [functools.partial(_seconds, sample, backend, device) for sample in samples]
        try:
            times = rounds.alternate(clocks, self._deadline)
        except tf.errors.OpError as error:
            return f"it does not run on made-up operands ({type(error).__name__})"
        is_resumed = bool(loop.measurements)
        scale = _best(loop).seconds / median(times[0]) if is_resumed else 1
        for sample, own in list(zip(samples, times))[is_resumed:]:
            loop.measurements.append(sample.facts)
            new = loop.measurements[-1]
            new.seconds, new.peak_bytes = scale * median(own), sample.peak
            new.round_seconds.extend(scale * seconds for seconds in own)
        best = _best(loop)
        print(f"tf_xopt: tile {best.tile} is the fastest of {len(loop.measurements)}", file=sys.stderr)
        return ""


def _seconds(sample: Sample, backend: Backend, device: Device) -> float:
    with tf.init_scope(), tf_internals.stop_recording(), tf.device(device.name):
        return sample.seconds(backend)


def _name(candidate: Measurement) -> tuple[int, bool, bool]:
    return candidate.tile, candidate.is_nested, candidate.is_turned


def _best(loop: TunedLoop) -> Measurement:
    return min(loop.measurements, key=lambda m: m.seconds)


def _with_earlier_measurements(loop: TunedLoop, offered: Sequence[Measurement]) -> TunedLoop:
    """Another limit or release may have timed the same loop, among other candidates."""
    for stored in cache.loops().values():
        if stored.platform == loop.platform and _is_same_but_for_its_tile(stored, loop, offered[0].tile):
            usable = [each for each in stored.measurements if _without_results(each) in offered]
            if len(usable) > len(loop.measurements):
                del loop.measurements[:]
                loop.measurements.extend(usable)
    return loop


def _is_same_but_for_its_tile(stored: TunedLoop, loop: TunedLoop, tile: int) -> bool:
    """A loop's ops have the shapes of its first candidate, which also changes with limit and release."""
    theirs = stored.measurements[0].tile

    def are_alike(a: Op, b: Op) -> bool:
        reshaped = copy.copy(a)
        reshaped.shape[:] = b.shape
        sizes = (m == n or m - theirs == n - tile or m * tile == n * theirs for m, n in zip(a.shape, b.shape))
        return reshaped == b and len(a.shape) == len(b.shape) and all(sizes)

    return len(stored.ops) == len(loop.ops) and all(map(are_alike, stored.ops, loop.ops))


def _without_results(measurement: Measurement) -> Measurement:
    facts = copy.copy(measurement)
    for field in ("seconds", "peak_bytes", "round_seconds", "work"):
        facts.ClearField(field)
    return facts


def _ops(trip: Graph) -> list[Op]:
    ops, outputs = [], {value.node for value in trip.outputs}
    for node in trip.nodes:
        rule, results = rule_for(node), node.outputs
        ops.append(Op(op=node.op, is_output=node in outputs, results=len(results)))
        ops[-1].operands.extend(trip.positions[x.node] for x in node.inputs)
        if results:
            ops[-1].dtype, ops[-1].shape[:] = results[0].dtype, map(planned, results[0].type.shape or ())
        if rule and rule.kind is Kind.REDUCTION:
            ops[-1].axes.extend(reduced_axes(node))
    return ops
