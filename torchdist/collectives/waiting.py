"""How to pass the time until another member or thread has news."""

import contextlib
import ctypes
import os
import threading

# Unlike os.sched_yield on older Pythons, this lets go of the GIL, which a member that is a thread needs.
yield_core = ctypes.CDLL(None).sched_yield

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spin_seconds(neighbours: int) -> float:
    """Spinning wins with a core for each member, and steals the latecomer's core otherwise."""
    return 0.003 if neighbours <= _CORES else 0.0005


def nap_seconds(waited: float) -> float:
    """Naps lengthen with the wait, so they add a few percent to it and then cost almost no CPU."""
    return min(waited / 32, 0.005)


class Wakeup:
    """Wakes one waiting thread. Any other thread, or a signal handler, may ring it.

    Not a SimpleQueue, whose `get` waits for ever if the thread loses its core for the whole timeout.
    """

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        if self._silent.locked():
            with contextlib.suppress(RuntimeError):  # another thread has just rung it
                self._silent.release()

    def wait(self, seconds: float) -> bool:
        return self._silent.acquire(timeout=seconds)
