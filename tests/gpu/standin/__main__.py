"""`python -m tests.gpu.standin ARGUMENTS` runs `python ARGUMENTS` on the stand-in, unless there are GPUs."""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
SITE = Path(sysconfig.get_path("platlib"))
# Triton has the crt/ headers that the CUDA runtime's wheel lacks.
HEADERS = ("nvidia/cu13", "triton/backends/nvidia", "nvidia/nccl", "torch")
TORCH = [f"-L{SITE}/torch/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
LIBRARIES = {
    # The soname answers torch's dlopen of the driver.
    "host_gpu": ["-O2", "runtime.cpp", "nccl.cpp", "-Wl,-soname,libcuda.so.1"],
    "kernels": ["-O1", "kernels.cpp", *TORCH],
    "borrowing": ["-O1", "borrowing.cpp", *TORCH],
}


def build():
    """Returns the folder of the libraries, which is new whenever their sources or torch are."""
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]*")))
    digest = hashlib.sha256(sources + importlib.metadata.version("torch").encode()).hexdigest()
    folder = Path(sys.prefix, "host-gpu", digest[:12])
    folder.mkdir(parents=True, exist_ok=True)
    for name, arguments in LIBRARIES.items():
        if not (library := folder / f"{name}.so").exists():
            if shutil.which("g++") is None:
                sys.exit("Without a GPU, the tests need g++ 12 or later to build a stand-in. Install it.")
            scratch, headers = folder / f"{os.getpid()}.so", [f"-I{SITE / each}/include" for each in HEADERS]
            flags = ["-std=gnu++20", "-shared", "-fPIC", "-w", "-o", scratch, *headers]
            subprocess.run(["g++", *flags, *arguments], cwd=HERE, check=True)
            scratch.rename(library)
    return folder


def main():
    # Asking NVML leaves CUDA unstarted, so that the tests can still fork.
    variables = {**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    if "HOST_GPU_COUNT" in os.environ or not shutil.which("nvidia-smi"):
        folder = build()
        variables = {
            "HOST_GPU_COUNT": "4",
            "TORCHDIST_TRITON": "0",  # it cannot run compiled kernels
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            **os.environ,
            "HOST_GPU_LIBRARIES": str(folder),
            "LD_PRELOAD": str(folder / "host_gpu.so"),
        }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)


if __name__ == "__main__":
    main()
