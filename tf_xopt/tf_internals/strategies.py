"""What a `tf.distribute` strategy was told about its collectives, and how those are ordered and stopped."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils, ops

_MANAGER = 0x786F7074  # any number that no other user of collectives has


def keep_in_turn(call: Any) -> None:
    """Has automatic control edges order this call among all so marked, in calling functions too."""
    ops.set_int_list_attr(call, auto_control_deps_utils.COLLECTIVE_MANAGER_IDS, [_MANAGER])


def communication_options(strategy: Any) -> tuple[float, str]:
    """The timeout in seconds, or 0 for none, and the implementation that collectives are to prefer."""
    options = strategy.extended._communication_options
    return float(options.timeout_seconds or 0), options.implementation.value


def answers(task: str, seconds: float) -> bool:
    try:
        context.context().check_collective_ops_peer_health(task, max(1, int(1000 * seconds)))
    except tf.errors.OpError:
        return False
    return True


def abort_collectives(code: int, message: str) -> None:
    """Fails those that are under way in this process, and all later ones."""
    context.context().abort_collective_ops(code, message)
