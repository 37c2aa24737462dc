"""An exit code for failures that come to light only as the process ends."""

import contextlib
import ctypes
from collections.abc import Iterator


@contextlib.contextmanager
def failing_the_process() -> Iterator[None]:
    """Python prints an exception from an `atexit` function, but exits with 0. Inside, it means code 1."""
    try:
        yield
    except BaseException:
        # C's own exit handlers run after Python's, so those still run, and files are flushed.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
        raise
