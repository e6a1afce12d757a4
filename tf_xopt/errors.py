"""What tf_xopt raises and warns."""


class MemoryLimitError(RuntimeError):
    """The program cannot be held within the memory limit. Nothing has run.

    Attributes:
        smallest_limit: The smallest limit, in bytes, that would work; None if a size is unknown.
    """

    # AutoGraph and Keras's layers would each raise an error of their own in its place.
    ag_pass_through = _keras_call_info_injected = True

    def __init__(self, message: str, smallest_limit: int | None = None) -> None:
        super().__init__(message)
        self.smallest_limit = smallest_limit


class XoptWarning(UserWarning):
    """The program runs and gives right values, but not in the way that was asked for."""
