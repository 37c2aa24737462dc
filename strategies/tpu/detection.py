"""Whether a TPU was asked for, and whether torch_xla is there to drive it. Nothing here imports it."""

import os
from importlib import metadata

import torch

_SIGNS_OF_LOCAL = ("PJRT_DEVICE", "TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "TPU_ACCELERATOR_TYPE")
_INSTALL = "pip install 'torch==2.9.*' 'torch_xla[tpu]==2.9.*'"


def address(setting: str | None) -> str | None:
    def variable(name: str) -> str:
        return os.environ.get(name, "").strip()

    return setting or variable("TPU_NAME") or ("local" if any(map(variable, _SIGNS_OF_LOCAL)) else None)


def require_address(setting: str | None) -> str:
    if (found := address(setting)) is None:
        raise ValueError(
            "The tpu strategy needs to know which TPU. On a TPU VM, pass --tpu=local or tpu='local', or set "
            "TORCHDIST_TPU or TPU_NAME."
        )
    return found


def require_torch_xla() -> None:
    """Before importing it, since one built for another torch fails on a missing symbol."""
    try:
        version = metadata.version("torch_xla")
    except metadata.PackageNotFoundError:
        raise ImportError(
            f"The tpu strategy needs torch_xla, which is not installed. Run: {_INSTALL}"
        ) from None
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise ImportError(
            f"torch_xla {version} does not work with torch {torch.__version__}. Run: {_INSTALL}"
        )
