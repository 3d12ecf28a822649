"""Lets go of the memory that a failed request's errors still hold."""


def drop_tracebacks(error: BaseException | None) -> None:
    """Clears the tracebacks of an error and of the errors that led to it.

    Their frames are often in cycles, and would keep buffers until the garbage collector ran.
    """
    while error is not None:
        error.__traceback__, error = None, error.__context__
