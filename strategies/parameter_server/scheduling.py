"""Keeps the threads that move tensors from interrupting those that compute."""

import contextlib
import os
from collections.abc import Iterator


def _switch(old: str, new: str) -> bool:
    """This thread's policy, unless the user chose another or the system has no such thing."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == getattr(os, old):
            os.sched_setscheduler(0, getattr(os, new), os.sched_param(0))
            return True
    return False


@contextlib.contextmanager
def without_preempting() -> Iterator[None]:
    """For this thread while inside, and for good in those that it starts there.

    They keep their share of the processor, but no longer take it from another thread each time they wake.
    """
    switched = _switch("SCHED_OTHER", "SCHED_BATCH")
    try:
        yield
    finally:
        if switched:
            _switch("SCHED_BATCH", "SCHED_OTHER")
