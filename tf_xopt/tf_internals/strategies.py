"""What a `tf.distribute` strategy was told about its collectives."""

from typing import Any


def communication_options(strategy: Any) -> tuple[float, str]:
    """The timeout in seconds, or 0 for none, and the implementation that collectives are to prefer."""
    options = strategy.extended._communication_options
    return float(options.timeout_seconds or 0), options.implementation.value


def worker_number(strategy: Any) -> int:
    """Among the chief and the workers of a `MultiWorkerMirroredStrategy`."""
    return int(strategy.extended._id_in_cluster)
