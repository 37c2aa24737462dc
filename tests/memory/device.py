"""A small GPU for torch's real allocator: a part of a real one, or of the stand-in."""

import contextlib
import gc

import torch

from tests.gpu import standin

MIB = 1 << 20


def fail_at(number):
    """For the device that `computing` yields."""
    return standin.fail_at(number, "borrowing")


def resize(size):
    if standin.is_active():
        standin.resize(size)
    else:
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info()[1]))


@contextlib.contextmanager
def sized(size, expandable=False):
    torch.cuda.init()
    gc.collect()
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    resize(size + torch.cuda.memory_reserved())
    try:
        yield
    finally:
        resize(1 << 40)


@contextlib.contextmanager
def computing():
    """Yields a device whose kernels take all their memory, scratch included, from the CUDA allocator.

    On the stand-in that is the CPU, with borrowed blocks.
    """
    if not standin.is_active():
        yield torch.device("cuda")
        return
    torch.cuda.init()
    standin.library("borrowing").borrow(True)
    try:
        yield torch.device("cpu")
    finally:
        standin.library("borrowing").borrow(False)


if __name__ == "__main__":
    from tests.gpu.standin.__main__ import main

    main()
