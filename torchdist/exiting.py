"""Work at the interpreter's exit, whose failure must show in the exit code."""

import atexit
import concurrent.futures.thread  # noqa: F401 - its exit hook must be registered before ours
import ctypes
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable


def before_exit(work: Callable[[], None]) -> None:
    """Call it as the main thread ends, and again after the program's own `atexit` functions.

    `atexit` alone is too late: thread pools, which fsspec's back ends need, refuse work by then, and a forked
    child of multiprocessing skips it. The earlier hook is private, but is what concurrent.futures uses.
    """
    atexit.register(work)
    if threading.main_thread().is_alive():
        threading._register_atexit(work)  # type: ignore[attr-defined]


def fail() -> None:
    """Make the exit code 1. Python prints an exception from an exit hook, but exits with 0."""
    if multiprocessing.parent_process() is not None:  # it may leave through os._exit
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(1)
    # C's exit handlers run after Python's, so with this one those still run, and files are flushed.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
