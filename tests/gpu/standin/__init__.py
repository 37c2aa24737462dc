"""GPUs and NCCL made of host memory, under torch's unchanged CUDA wheel. docs/testing.md describes them.

These functions read and steer the stand-in, in a process that has it preloaded.
"""

import collections
import contextlib
import ctypes
import gc
import os
import sys
from pathlib import Path

_process = ctypes.CDLL(None)


def is_active():
    return hasattr(_process, "host_gpu_launch")


def count(what):
    """So far in this process: syncs, launches, collectives, collective_bytes or communicators.

    "contexts" gives a bit for each device that it has used.
    """
    function = getattr(_process, f"host_gpu_{what}")
    function.restype = ctypes.c_uint64
    return function()


def resize(size):
    _process.host_gpu_resize(ctypes.c_size_t(size))


def crash():
    """From now on, asking about an event fails as it does after a kernel's assert."""
    _process.host_gpu_crash()


def library(name):
    return ctypes.CDLL(str(Path(os.environ["HOST_GPU_LIBRARIES"], f"{name}.so")))


def fail_at(number, among="kernels"):
    """Have that allocation, counted from now, run out of memory. Returns the count since the last call.

    It counts the results of the GPU's "kernels", or the tensors that the CPU is "borrowing".
    """
    function = library(among).fail_at
    function.restype, function.argtypes = ctypes.c_long, [ctypes.c_long]
    return function(number)


@contextlib.contextmanager
def _set(function, value, otherwise):
    function(value)
    try:
        yield
    finally:
        function(otherwise)


def lagging(milliseconds):
    """Each NCCL call made inside starts that late, so the device falls behind its host."""
    return _set(_process.host_gpu_delay, milliseconds, 0)


def hanging():
    """Each NCCL call made inside hangs until it is aborted."""
    return _set(_process.host_gpu_set_network, 1, 0)


def network_cut(hangs=True):
    """Each NCCL call made inside hangs or ends unwritten, and NCCL reports an error to whoever asks."""
    return _set(_process.host_gpu_set_network, 2 if hangs else 3, 0)


@contextlib.contextmanager
def nccl_calls():
    """Yields the list of (communicator, call) that this process launches inside, in order."""
    found = []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
    def note(communicator, call):
        found.append((communicator.decode(), call.decode()))

    with _set(_process.host_gpu_observe_nccl, note, None):
        yield found


@contextlib.contextmanager
def host_waits():
    """Yields a Counter of the lines, outside torch, at which the host waited for the device."""
    gc.collect()  # freeing an earlier model's growing tables waits too, whenever the collector gets to them
    found = collections.Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def note(kind):
        frame = sys._getframe().f_back
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
            frame = frame.f_back
        place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "autograd"
        found[f"{place} ({kind.decode()})"] += 1

    with _set(_process.host_gpu_observe, note, None):
        yield found
