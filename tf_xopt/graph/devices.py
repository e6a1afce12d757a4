"""Which devices a graph is spread over."""

import functools
from collections import defaultdict

import tensorflow as tf

from tf_xopt.graph.ir import Graph


def replica_devices(graph: Graph) -> set[str]:
    """The names of the devices that ops are placed on, of the kind of which there are most."""
    kinds: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
    for name in {node.device for node in graph.nodes}:
        kind, place = _parse(name)
        if kind:
            kinds[kind][place] = min(name, kinds[kind].get(place, name))
    return set(max(kinds.values(), key=len, default={}).values())


@functools.cache
def _parse(name: str) -> tuple[str, tuple[int, int]]:
    spec = tf.DeviceSpec.from_string(name)
    return (spec.device_type or "").upper(), (spec.task or 0, spec.device_index or 0)
