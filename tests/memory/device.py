"""A small GPU for torch's real allocator: a part of a real one, or else host memory that stands in.

`python -m tests.memory.device ARGUMENTS` runs `python ARGUMENTS` with the stand-in, if it is needed.
"""

import contextlib
import ctypes
import gc
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

MIB = 1 << 20
HERE = Path(__file__).parent
BUILT = Path(sys.prefix, "host-device")


def is_stand_in():
    return "HOST_DEVICE_BYTES" in os.environ


def _library(name):
    digest = hashlib.sha256((HERE / f"{name}.cpp").read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    return BUILT / f"{name}-{digest}.so"


def _build():
    site = Path(sysconfig.get_path("platlib"))
    flags = {
        # The name answers torch's dlopen of the driver. Triton has headers that the runtime's wheel lacks.
        "host_device": [
            "-Wl,-soname,libcuda.so.1",
            f"-I{site}/nvidia/cu13/include",
            f"-I{site}/triton/backends/nvidia/include",
        ],
        "borrowing": [f"-I{site}/torch/include", f"-L{site}/torch/lib", "-lc10"],
    }
    BUILT.mkdir(exist_ok=True)
    for name, own in flags.items():
        if not _library(name).exists():
            subprocess.run(
                [
                    "g++",
                    "-std=gnu++20",
                    "-O1",
                    "-shared",
                    "-fPIC",
                    HERE / f"{name}.cpp",
                    "-o",
                    _library(name),
                    *own,
                ],
                check=True,
            )


def _borrowing():
    library = ctypes.CDLL(str(_library("borrowing")))
    library.fail_at.restype, library.fail_at.argtypes = ctypes.c_long, [ctypes.c_long]
    return library


def fail_at(number):
    """On the stand-in. Returns the allocations since the last call."""
    return _borrowing().fail_at(number)


def resize(size):
    if is_stand_in():
        ctypes.CDLL(None).host_device_resize(ctypes.c_size_t(size))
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
    """Yields a device on which kernels run, and whose tensors are the CUDA allocator's."""
    if not is_stand_in():
        yield torch.device("cuda")
        return
    torch.cuda.init()
    _borrowing().borrow(True)
    try:
        yield torch.device("cpu")
    finally:
        _borrowing().borrow(False)


def main():
    variables = {**os.environ, "TORCH_CPP_LOG_LEVEL": "ERROR"}
    if not torch.cuda.is_available():
        if shutil.which("g++") is None:
            print("SKIPPED: without a GPU, the allocator's stand-in needs a C++ compiler. Install g++.")
            return
        _build()
        variables |= {
            "LD_PRELOAD": str(_library("host_device")),
            "HOST_DEVICE_BYTES": str(1 << 40),
            "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # it would ask NVML
        }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)


if __name__ == "__main__":
    main()
