"""Keeps a refusal as it is on its way out of a trace."""

import contextlib
from collections.abc import Iterator

from tf_xopt.errors import MemoryLimitError


@contextlib.contextmanager
def unwrapped_refusals() -> Iterator[None]:
    """AutoGraph and Keras's layers would each raise an error of their own, without `smallest_limit`."""
    try:
        yield
    except MemoryLimitError as error:
        vars(error).update(ag_pass_through=True, _keras_call_info_injected=True)
        raise
